"""The client, CSV and FHIR, against the real server."""

import csv
import inspect
import io
import os
import threading
import tracemalloc
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas as pd
import pytest
from fhir.resources.R4B.bundle import Bundle

from demur import Client, DemurError, InputError, Predictor, RequestError
from tests.deployment.studies import (
    ANSWERS,
    SNOMED,
    get_measurement_groups,
    make_study_radiograph,
    make_study_tags,
    parse_dicom_bytes,
)
from tests.samples import FINDINGS, encode_image, load_chest_pixels, make_dicom
from tests.servers import build_environment, find_free_port, run_server
from tests.service.exports import make_patient_clip, write_files

FHIR = {"accept": "application/fhir+json"}


@pytest.fixture
def client(server):
    with Client(str(server.base_url)) as client:
        yield client


def test_the_client_has_the_predictors_signature():
    assert inspect.signature(Client.predict) == inspect.signature(Predictor.predict)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"group": "study", "tau": 0.2, "views": "plax", "heat_maps": True}])
def test_client_matches_the_predictor_on_a_directory_with_unread_files(client, predictor, export, options):
    remote, local = (
        backend.predict(export, encode_image(load_chest_pixels()), **options) for backend in (client, predictor)
    )
    assert remote.model_dump() == local.model_dump()
    assert {result.complete for result in remote.results} == {True, False}


def test_the_client_raises_the_predictors_errors(client, predictor, tmp_path):
    (tmp_path / "empty").mkdir()
    cases = [
        ([], {}),
        ([tmp_path / "empty"], {}),
        ([tmp_path / "absent.dcm"], {}),
        ([b""], {}),
        ([b"hello", make_dicom(load_chest_pixels(), BodyPartExamined="KNEE"), str(tmp_path / "absent.dcm")], {}),
        ([b"hello"], {"tau": 2}),
    ]
    for sources, options in cases:
        errors = []
        for backend in (client, predictor):
            with pytest.raises(InputError) as caught:
                backend.predict(*sources, **options)
            errors.append((caught.type, vars(caught.value)))
        assert errors[0] == errors[1]


def test_misconfigured_client_names_the_cause(server, tmp_path):
    for arguments, message in (
        ({"url": "localhost:8000"}, "has to start with http"),
        ({"url": "http://localhost:eighty"}, "URL is not valid"),
        ({"url": "https://localhost", "ca_file": tmp_path / "absent.pem"}, "absent.pem cannot be read"),
        ({"url": "http://localhost", "api_key": "two\nlines"}, "one line of ASCII"),
    ):
        with pytest.raises(DemurError, match=message):
            Client(**arguments)
    with Client(f"{server.base_url}/predict") as client, pytest.raises(RequestError) as caught:
        client.predict(b"hello")
    assert caught.value.code == "not_found"


def test_the_client_streams_its_files(client, tmp_path):
    write_files(tmp_path, {"1.dcm": make_patient_clip("one"), "large.pdf": bytes(40_000_000)})
    tracemalloc.start()
    prediction = client.predict(tmp_path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(prediction.results), len(prediction.skipped)) == (1, 1)
    assert peak < 10_000_000


def test_client_sends_its_key_and_reports_a_wrong_key_during_an_upload():
    key = os.urandom(16).hex()
    with run_server("--models", "echo", env=build_environment(api_keys=key)) as guarded:
        with Client(str(guarded.base_url), "wrong") as client, pytest.raises(RequestError) as caught:
            client.predict(bytes(30_000_000))
        with Client(str(guarded.base_url), api_key=key) as client:
            assert client.predict(make_patient_clip("one")).results
    assert caught.value.code == "unauthorized"
    with pytest.raises(DemurError, match="closed"):
        client.predict(b"")


@contextmanager
def run_faulty_proxy(server, *faults):
    """Run a proxy for `server` that answers its first requests with `faults`: a status, or None to disconnect."""
    remaining_faults = list(faults)

    class ProxyHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = b"".join(iter(lambda: self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2], b""))
            status = remaining_faults.pop(0) if remaining_faults else 200
            answer = b"<html>"
            if status == 200:
                answer = server.post(self.path, content=body, headers={"content-type": self.headers["content-type"]})
                answer = answer.content
            if status:
                self.send_response_only(status)
                self.send_header("Retry-After", "7")
                self.end_headers()
                self.wfile.write(answer)

    with HTTPServer(("127.0.0.1", 0), ProxyHandler) as listener:
        threading.Thread(target=listener.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{listener.server_port}"
        finally:
            listener.shutdown()


def test_client_honours_retry_after_and_retries_only_transient_errors(server, monkeypatch):
    waits = []
    monkeypatch.setattr("demur.client.sleep", waits.append)
    monkeypatch.setattr("demur.client.monotonic", lambda: sum(waits))
    with run_faulty_proxy(server, 429, None, 503) as url, Client(url) as client:
        assert client.predict(make_patient_clip("one")).results
    assert [int(wait) for wait in waits] == [7, 0, 7]

    for faults, retries in (([500], 0), ([504], 0), ([429] * 9, 2)):
        waits.clear()
        with (
            run_faulty_proxy(server, *faults) as url,
            Client(url, retry_for_s=20) as client,
            pytest.raises(RequestError),
        ):
            client.predict(make_patient_clip("one"))
        assert len(waits) == retries
    with Client(f"http://127.0.0.1:{find_free_port()}") as client, pytest.raises(RequestError, match="did not answer"):
        client.predict(make_patient_clip("one"))


def test_csv_and_rows_have_each_verdict_with_join_keys_and_no_patient_data(server, client):
    tags = make_study_tags(AccessionNumber="=1+1")
    files = [make_study_radiograph(tags, ViewPosition="PA"), make_patient_clip("one"), b"hello"]
    answer = server.post(
        "/predict", files=[("file", ("upload", file)) for file in files], headers={"accept": "text/csv"}
    )
    prediction = client.predict(*files)
    result = prediction.results[0]
    frame = pd.DataFrame(prediction.rows())

    assert answer.headers["content-type"] == "text/csv; charset=utf-8"
    assert answer.text.replace("'=", "=") == frame.to_csv(index=False)
    assert list(frame.finding) == [
        *result.findings,
        *result.flags,
        *result.not_excluded,
        "triage",
        "aortic_stenosis",
        "",
    ]
    first = next(csv.DictReader(io.StringIO(answer.text)))
    joined = [first[name] for name in ("accession", "study_date", "study_uid", "instance_uid", "view")]
    assert joined == ["'=1+1", "2024-02-29", tags["StudyInstanceUID"], parse_dicom_bytes(files[0]).SOPInstanceUID, "PA"]
    assert not any(word in answer.text for word in ("Testname", "P-4711"))


def list_resources(answer, kind):
    return [entry["resource"] for entry in answer.json()["entry"] if entry["resource"]["resourceType"] == kind]


def get_code(concept):
    return concept["coding"][-1]["code"]


def list_verdict_observations(answer):
    """Return the Observations other than those of the priority and the cardiothoracic ratio."""
    other_codes = ("260870009", "cardiothoracic_ratio")
    observations = list_resources(answer, "Observation")
    return [observation for observation in observations if get_code(observation["code"]) not in other_codes]


@pytest.mark.parametrize("tau", [0, 1])
def test_fhir_is_valid_and_matches_the_structured_report(server, tau):
    tags = make_study_tags(PatientBirthDate="19510317")
    image = make_study_radiograph(tags)
    url = f"/predict?tau={tau}"
    answer = server.post(url, files=[("file", ("Testname.dcm", data)) for data in (image, b"hello")], headers=FHIR)
    report_groups = get_measurement_groups(
        parse_dicom_bytes(server.post(url, content=image, headers={"accept": "application/dicom"}).content)
    )

    assert answer.headers["content-type"] == FHIR["accept"]
    bundle = Bundle.model_validate_json(answer.content)
    (report,) = list_resources(answer, "DiagnosticReport")
    observations = list_resources(answer, "Observation")
    assert [link["reference"] for link in report["result"]] == [entry.fullUrl for entry in bundle.entry[1:]]
    assert report["identifier"][0]["value"] == tags["AccessionNumber"]
    assert report["basedOn"][0]["identifier"]["value"] == tags["AccessionNumber"]
    assert {resource["status"] for resource in (report, *observations)} == {"preliminary"}
    for observation, group in zip(list_verdict_observations(answer), report_groups, strict=True):
        if "abstention" in group:
            assert not any(name.startswith("value") for name in observation)
            assert [coding["code"] for coding in observation["dataAbsentReason"]["coding"]] == [
                "unknown",
                group["abstention"],
            ]
        else:
            assert get_code(observation["valueCodeableConcept"]) == group[get_code(observation["code"])]
        numbers = {
            get_code(component["code"]): component["valueQuantity"]["value"]
            for component in observation.get("component", [])
            if "valueQuantity" in component
        }
        assert numbers.pop("tau", None) == (tau if "uncertainty" in group else None)
        assert numbers == {name: value for name, value in group.items() if isinstance(value, float)}
    assert any("abstention" in group for group in report_groups) or tau
    assert answer.headers["demur-skipped-codes"] == "unsupported_format"
    assert not any(word in answer.text for word in ("Testname", "P-4711", "19510317", "1951-03", "null", "[]"))


def test_fhir_supports_a_png_a_grade_and_an_incomplete_study(server):
    files = [
        encode_image(load_chest_pixels()),
        make_patient_clip("whole"),
        make_patient_clip("whole", 1),
        make_patient_clip("cut"),
        make_patient_clip("cut", 1)[:-500],
    ]
    answer = server.post("/predict?views=parasternal", files=[("file", file) for file in files], headers=FHIR)
    Bundle.model_validate_json(answer.content)

    *_, complete, incomplete = list_verdict_observations(answer)
    assert (get_code(complete["code"]), get_code(complete["valueCodeableConcept"])) == ("60573004", "normal")
    assert (get_code(incomplete["dataAbsentReason"]), "component" in incomplete) == ("incomplete_study", False)
    assert ["conclusionCode" in report for report in list_resources(answer, "DiagnosticReport")] == [False, False, True]


@pytest.mark.parametrize(("view", "flags", "triage"), [("PA", [], "normal"), ("AP", ["mass"], "abnormal")])
def test_triage_and_flags_reach_the_csv_the_structured_report_and_fhir(flagging_server, view, flags, triage):
    image = make_study_radiograph(make_study_tags(), ViewPosition=view)
    table, report, bundle = (
        flagging_server.post("/predict?tau=1", content=image, headers={"accept": media_type})
        for media_type in ("text/csv", "application/dicom", FHIR["accept"])
    )
    rows = [row for row in csv.DictReader(io.StringIO(table.text)) if row["not_excluded"] == "False"][len(FINDINGS) :]
    assert [(row["finding"], row["decision"]) for row in rows] == [
        *((name, "positive") for name in flags),
        ("triage", triage),
    ]
    coded = [*((SNOMED[name], ANSWERS["positive"]) for name in flags), ("triage", triage)]
    groups = get_measurement_groups(parse_dicom_bytes(report.content))[len(FINDINGS) :]
    for group, (name, value) in zip([group for group in groups if "abstention" not in group], coded, strict=True):
        assert group[name] == value
    Bundle.model_validate_json(bundle.content)
    observations = list_verdict_observations(bundle)[len(FINDINGS) :]
    assert [
        (get_code(observation["code"]), get_code(observation["valueCodeableConcept"]))
        for observation in observations
        if "dataAbsentReason" not in observation
    ] == coded
