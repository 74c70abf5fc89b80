"""The records' routes and settings, through the real server."""

import csv
import io
import re
import resource
import sqlite3
from contextlib import closing

import openpyxl
import pytest
import schemathesis
from hypothesis import given
from hypothesis import strategies as st
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi import checks

from demur.records import schema as store_schema
from demur.records.schema import DAY_MS
from demur.records.store import Store
from tests.programs import wait_until
from tests.records.toy import ABSTAIN, POSITIVE, list_records, make_toy_radiograph, post_files
from tests.records.trial import KEY, make_record, read_store_bytes
from tests.samples import make_simulated_clip
from tests.servers import build_environment, get_metric_values, read_audit_entries, run_demur, run_server


def get_labels(service):
    return {record["accession"]: record["labels"] for record in list_records(service, status="reported")}


def assert_unavailable(response):
    assert (response.status_code, response.json()["code"]) == (503, "unavailable")
    assert int(response.headers["Retry-After"]) > 0
    assert "results" not in response.json()


def test_a_record_holds_what_was_answered_and_a_resend_adds_nothing(service):
    (result,) = post_files(service, make_toy_radiograph(1, POSITIVE, ABSTAIN, Manufacturer="Acme"))
    post_files(service, make_toy_radiograph(1, POSITIVE, ABSTAIN, Manufacturer="Acme"), previews=True)
    (record,) = list_records(service, accession=" a1")
    assert (record["study_uid"], record["version"]) == ("1.2.3.1", result["model"]["version"])
    answered = result["findings"] | {"triage": result["triage"]}
    assert {v["finding"]: v["decision"] for v in record["verdicts"]} == {n: v["decision"] for n, v in answered.items()}
    assert record["verdicts"][0]["probability"] == pytest.approx(answered["edema"]["probability"], abs=1e-6)
    image = {"instance_uid": "1.2.4.1", "age_band": "45-49", "sex": "F", "view": "PA", "scanner": "Acme"}
    assert (record["images"], record["status"], record["attention"]) == ([image], "awaiting", "abnormal")


def test_all_negative_radiograph_is_listed_last_although_its_triage_abstains(service):
    (*_, clear) = post_files(
        service,
        make_toy_radiograph(1, ABSTAIN),
        make_toy_radiograph(2, POSITIVE),
        *map(make_toy_radiograph, range(3, 13)),
    )
    assert (clear["triage"]["decision"], clear["triage"]["reason"]) == ("abstain", "not_validated")
    order = [
        record["attention"] for record in list_records(service, status="awaiting") if record["attention"] != "sampled"
    ]
    assert (order[:2], set(order[2:])) == (["abnormal", "abstained"], {"negative"})


def test_outcomes_come_as_json_csv_or_xlsx_before_or_after_the_study_and_may_be_repeated(service):
    early = [{"accession": "A1", "labels": {"Oedema": "yes", "pleural_effusion": 0}}]
    counts = {"stored": 1, "unchanged": 0, "unmatched": 1, "ignored_columns": []}
    assert service.post("/outcomes", json=early).json().items() >= counts.items()
    post_files(
        service,
        make_toy_radiograph(1),
        make_toy_radiograph(2),
        make_toy_radiograph(3, AccessionNumber="0003"),
        make_toy_radiograph(4),
    )
    assert service.post("/outcomes", json=early).json().items() >= {"stored": 0, "unchanged": 1, "unmatched": 0}.items()
    sheet = "\ufeffAudit\r\nPatient;Accession No.;Edema;Effusion\r\nDoe;a2;?;\r\n"
    assert "?blank=" in service.post("/outcomes", content=sheet).json()["detail"]
    assert service.post("/outcomes?blank=negative", content=sheet).json()["ignored_columns"] == ["patient"]
    book = openpyxl.Workbook()
    stream = io.BytesIO()
    for row in (["Accession", "Abnormal"], [3, "No"]):
        book.active.append(row)
    book.save(stream)
    assert service.post("/outcomes", files={"file": stream.getvalue()}).json()["stored"] == 1

    assert get_labels(service) == {
        "A1": {"edema": 1, "pleural_effusion": 0},
        "A2": {"edema": -1, "pleural_effusion": 0},
        "0003": {"triage": 0},
    }
    assert [record["accession"] for record in list_records(service, status="wrong")] == ["A1"]
    assert [record["accession"] for record in list_records(service, status="awaiting")] == ["A4"]
    assert get_metric_values(service, "demur_outcomes", finding="edema", decision="negative", truth="positive") == [1]
    service.post("/outcomes", json=[{"study_uid": "1.2.3.1", "labels": {"edema": 0}}])
    assert get_metric_values(service, "demur_outcomes", finding="edema", truth="positive") == []
    assert [change["labels"]["edema"] for change in list_records(service, accession="A1")[0]["history"]] == [1, 0]


def test_an_echo_study_takes_a_grade_in_clinical_words(service):
    (result,) = post_files(service, make_simulated_clip(patient="one"), views="plax")
    service.post("/outcomes", json=[{"study_uid": result["study_uid"], "labels": {"AS grade": "Severe"}}])
    ((verdict,),) = (record["verdicts"] for record in list_records(service, status="reported"))
    assert (verdict["decision"], verdict["truth"]) == (result["severity"], "significant")


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ('{"accession": "A2", "labels": {"edema": 2}}', "row 2, the label of edema, 2, is not"),
        ('{"accession": "A2", "labels": {"gout": 1}}', "row 2, 'gout' is no finding"),
        ('{"accession": "A2", "labels": {}}', "row 2, there is no label"),
        ('{"accession": "a1", "labels": {"edema": 0}}', "row 2, the label of edema contradicts row 1"),
        ('{"labels": {"edema": 0}}', "row 2, there is neither"),
        ('{"accession": "A\\u0000", "labels": {"edema": 0}}', "row 2, an accession number"),
        ('{"accession": "A2", "label": {"edema": 0}}', "row 2, 'labels'"),
        ('{"accession": "A2", "labels": {"edema": 0, "edema": 1}}', "the same name twice"),
        ('{"accession": "A2", "lab', "not valid JSON"),
        ("A2,maybe", "row 3, column 'edema': 'maybe'"),
        ("1.2E+11,1", "row 3, column 'accession'"),
    ],
)
def test_a_bad_outcome_is_named_by_row_and_cause_and_nothing_is_stored(service, second, cause):
    post_files(service, make_toy_radiograph(1))
    first = '[{"accession": "A1", "labels": {"edema": 1}},%s]' if second[0] == "{" else "accession,edema\nA1,1\n%s\n"
    response = service.post("/outcomes", content=first % second)
    assert response.status_code in (400, 422)
    assert cause in response.json()["detail"]
    assert get_labels(service) == {}


def test_text_from_a_tag_stays_text_in_the_query_and_the_csv(service):
    numbers = ["=1+1", "' OR ''='", "%", 'a,"b"']
    post_files(service, *(make_toy_radiograph(index, AccessionNumber=number) for index, number in enumerate(numbers)))
    assert [[record["accession"] for record in list_records(service, accession=n)] for n in numbers] == [
        [n] for n in numbers
    ]
    rows = []
    url = "?limit=3"
    while url:
        page = service.get(f"/records{url}", headers={"Accept": "text/csv"})
        rows += csv.DictReader(io.StringIO(page.text))
        url = page.links.get("next", {}).get("url")
    assert sorted(row["accession"] for row in rows if row["finding"] == "edema") == sorted(["'=1+1", *numbers[1:]])
    assert service.delete("/records", params={"accession": "%"}).json() == {"records": 1, "outcomes": 0}
    assert service.delete("/records").status_code == 422
    assert len(list_records(service)) == 3


def test_a_limited_key_opens_only_what_predicting_needs(service):
    routes = [("GET", "/records"), ("DELETE", "/records?accession=A"), ("POST", "/outcomes")]
    routes += [("GET", path) for path in ("/rates", "/findings", "/metrics", "/erasures", "/outcomes/unresolved")]
    for key, status in (("scanner", 403), ("wrong", 401), ("", 401)):
        assert {service.request(*route, headers={"X-API-Key": key}).status_code for route in routes} == {status}
    assert service.post("/predict", content=make_toy_radiograph(1), headers={"X-API-Key": "scanner"}).status_code == 200
    assert service.get("/models", headers={"X-API-Key": "scanner"}).json()["records"] is True


def test_without_the_option_the_routes_say_that_nothing_is_stored(server):
    assert server.get("/models").json()["records"] is False
    for response in (server.get("/records"), server.post("/outcomes", json=[])):
        assert (response.status_code, "--records" in response.json()["detail"]) == (404, True)


def test_no_name_reaches_the_store_or_the_log_and_a_deleted_study_leaves_no_trace(service):
    patient = {"PatientName": "Planted^Name", "PatientID": "PLANTED-4711", "PatientBirthDate": "19370615"}
    image = make_toy_radiograph(
        1, AccessionNumber="GONE4711", StudyInstanceUID="1.2.47114711", StudyDate="20200101", **patient
    )
    assert service.post("/predict", files={"file": ("planted-file.dcm", image)}).status_code == 200
    service.post(
        "/outcomes", content="Name,Born,Accession,Edema\nPlanted Name,1937-06-15,GONE4711,1"
    ).raise_for_status()
    assert service.post("/outcomes", content="Accession,Edema\nGONE4711,Planted").status_code == 422
    assert len(list_records(service, accession="GONE4711")) == 1
    assert not re.search(rb"(?i)planted|1937-?06-?15", read_store_bytes(str(service.store)))
    assert b"GONE4711" in read_store_bytes(str(service.store))

    assert service.delete("/records?accession=GONE4711").json() == {"records": 1, "outcomes": 1}
    assert not re.search(rb"GONE4711|1\.2\.47114711", read_store_bytes(str(service.store)))
    wait_until(lambda: read_audit_entries(service)[-1].get("records") == {"deleted_records": 1, "deleted_outcomes": 1})
    assert not re.search(r"(?i)planted|GONE4711", service.log() + service.get("/metrics").text)


def test_no_verdict_is_given_while_the_store_is_locked_or_full(service):
    with closing(sqlite3.connect(service.store, isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        assert_unavailable(service.post("/predict", content=make_toy_radiograph(1)))
        assert list_records(service) == []
    # Simulate a full disk: no file of the server process may grow.
    limits = resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        assert_unavailable(service.post("/predict", content=make_toy_radiograph(2)))
        assert_unavailable(service.post("/outcomes", json=[{"accession": "A3", "labels": {"edema": 1}}]))
    finally:
        resource.prlimit(service.process.pid, resource.RLIMIT_FSIZE, limits)
    post_files(service, make_toy_radiograph(3))
    assert [(record["accession"], record["status"]) for record in list_records(service)] == [("A3", "awaiting")]


def test_old_records_expire_and_the_service_survives_a_postgresql_restart(postgres, toy, recorder, monkeypatch):
    location = postgres.create_database()
    today = store_schema.get_time_ms()
    with closing(Store(location, KEY)) as store:
        store.register_tasks(recorder.tasks)
        for study, age_days in ((4711, 32), (2, 29)):
            monkeypatch.setattr(store_schema, "get_time_ms", lambda age_days=age_days: today - age_days * DAY_MS)
            store.add_records([make_record(store.hasher, recorder.tasks[0].version, study, {"edema": "negative"})])
    with run_server(
        "--models", toy, "--records", location, "--records-days", 30, env=build_environment(records_key=KEY)
    ) as client:
        wait_until(lambda: len(list_records(client)) == 1 and b"A4711" not in read_store_bytes(location))
        postgres.stop()
        try:
            responses = [
                client.post("/predict", content=make_toy_radiograph(1)),
                client.get("/records"),
                client.get("/rates"),
            ]
            assert client.get("/metrics").status_code == 200
        finally:
            postgres.start()
        for response in responses:
            assert_unavailable(response)
        post_files(client, make_toy_radiograph(3))
        assert [record["accession"] for record in list_records(client)] == ["A3", "A2"]
        assert "Expired 1 records and 0 outcomes" in client.log()
        assert "cannot be used" in client.log()
        assert "secret-password" not in client.log()


def test_a_shadow_needs_records():
    assert "--shadow-models needs --records" in run_demur("serve", "--shadow-models", "chest").stderr


def test_every_response_conforms_to_the_openapi_schema(service):
    post_files(service, make_toy_radiograph(1))
    schema = schemathesis.openapi.from_dict(service.get("/openapi.json").json())
    paths = ("/records", "/outcomes", "/outcomes/unresolved", "/erasures", "/rates", "/findings")
    routes = [route for path in paths for route in schema[path].values()]
    conforms = [checks.status_code_conformance, checks.content_type_conformance, checks.response_schema_conformance]

    @given(st.one_of(route.as_strategy() for route in routes))
    def check(case):
        call_options = {"base_url": str(service.base_url), "headers": {"X-API-Key": "reader"}}
        case.call_and_validate(**call_options, checks=[not_a_server_error, *conforms])

    check()
