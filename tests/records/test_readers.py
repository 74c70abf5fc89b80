"""Several readers and a sheet on one store, through the real server: conflicts, lists, search and the export."""

import csv
import hashlib
import io
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from demur.labels.matching import StudyDescriptor
from demur.records import export, queries
from demur.records.outcomes import Outcome, add_outcomes
from tests.records.toy import ABSTAIN, POSITIVE, list_records, make_toy_radiograph, post_files, write_toy
from tests.records.trial import add_studies, make_record, read_records, read_store_bytes
from tests.servers import build_environment, get_metric_values, run_server

READER_KEY_NAME = hashlib.sha256(b"reader").hexdigest()[:8]


def add_study(client, number, *logits, **tags):
    post_files(client, make_toy_radiograph(number, *logits, **tags))
    return list_records(client)[0]["id"]


def save_labels(client, record_id, version, **labels):
    return client.post("/outcomes", json=[{"record_id": record_id, "version": version, "labels": labels}])


def summarize_conflicts(conflicts):
    return [(conflict["finding"], conflict["sent"], conflict["current"]["label"]) for conflict in conflicts]


def test_a_second_reader_with_an_outdated_version_sees_both_readings_and_chooses(service):
    record_id = add_study(service, 1)
    save_labels(service, record_id, 0, edema=1).raise_for_status()
    conflict_response = save_labels(service, record_id, 0, edema=0, triage=0)
    assert (conflict_response.status_code, conflict_response.json()["code"]) == (409, "conflict")
    (conflict,) = conflict_response.json()["conflicts"]
    assert summarize_conflicts([conflict]) == [("edema", 0, 1)]
    assert (conflict["record_id"], conflict["current"]["key"]) == (record_id, READER_KEY_NAME)
    assert list_records(service)[0]["labels"] == {"edema": 1}

    save_labels(service, record_id, 0, edema=1, pleural_effusion=0).raise_for_status()  # contradicts nothing
    assert save_labels(service, record_id, conflict["version"], edema=0).status_code == 409
    assert summarize_conflicts(save_labels(service, record_id, 2, edema=0).json()["replaced"]) == [("edema", 0, 1)]
    (record,) = list_records(service)
    assert (record["labels"], record["outcome_version"]) == ({"edema": 0, "pleural_effusion": 0}, 3)


def test_of_simultaneous_contradicting_saves_exactly_one_is_stored(service):
    record_id = add_study(service, 1)
    with ThreadPoolExecutor(3) as pool:
        responses = pool.map(lambda label: save_labels(service, record_id, 0, edema=label), (1, 0, "?"))
        assert sorted(response.status_code for response in responses) == [200, 409, 409]


@pytest.mark.parametrize("correction", [0, None])
def test_a_sheet_can_keep_a_correction_and_by_default_names_what_it_replaced(service, correction):
    record_id = add_study(service, 1)
    sheet = "Accession,Edema,Abnormal\nA1,1,1\nA404,0,0\n"
    first_response = service.post("/outcomes", content=sheet).json()
    assert first_response["unmatched_rows"] == [{"row": 3, "worksheet": None, "accession": "A404", "study_uid": None}]
    service.delete("/records?accession=A404").raise_for_status()
    save_labels(service, record_id, 1, edema=correction).raise_for_status()

    sheet = "Accession,Edema,Effusion\nA1,1,0\n"
    (conflict,) = service.post("/outcomes?on_conflict=keep", content=sheet).json()["conflicts"]
    (record,) = list_records(service)
    assert summarize_conflicts([conflict]) == [("edema", 1, correction)]
    assert (conflict["row"], conflict["version"]) == (2, record["outcome_version"])
    assert {"edema": None} | record["labels"] == {"edema": correction, "triage": 1, "pleural_effusion": 0}
    assert [change["source"] for change in record["history"]] == ["sheet", "json", "sheet"]

    replaced = service.post("/outcomes", content=sheet).json()["replaced"]
    assert summarize_conflicts(replaced) == ([] if correction is None else [("edema", 1, 0)])
    assert list_records(service)[0]["labels"]["edema"] == 1


def test_an_outcome_that_waits_for_its_study_is_kept_too(store):
    add_outcomes(store, [Outcome("A1", None, {"edema": 1})])
    report = add_outcomes(store, [Outcome("A1", None, {"edema": 0})], on_conflict="keep")
    assert (report.counts.stored, report.conflicts[0].record_id, report.conflicts[0].current.label) == (0, None, 1)


def test_saving_a_deleted_study_writes_nothing(service):
    record_id = add_study(service, 1, AccessionNumber="GONE77")
    service.delete("/records?accession=GONE77").raise_for_status()
    by_accession = service.post("/outcomes", json=[{"accession": "GONE77", "version": 0, "labels": {"edema": 1}}])
    assert (save_labels(service, record_id, 0, edema=1).status_code, by_accession.status_code) == (404, 404)
    assert b"GONE77" not in read_store_bytes(str(service.store))


@pytest.mark.parametrize(("deleted", "similar"), [("7001", "007001"), ("ab1", "AB1")])
def test_a_repeated_deletion_does_not_reach_a_similar_accession_number(service, deleted, similar):
    add_study(service, 1, AccessionNumber=deleted)
    add_study(service, 2, AccessionNumber=similar)
    assert service.delete("/records", params={"accession": deleted}).json()["records"] == 1
    repeated = service.delete("/records", params={"accession": deleted})
    assert (repeated.status_code, "needs the exact accession number" in repeated.json()["detail"]) == (422, True)
    assert [record["accession"] for record in list_records(service)] == [similar]

    service.delete("/records", params={"accession": similar}).raise_for_status()
    service.post("/outcomes", json=[{"accession": similar, "labels": {"edema": 1}}]).raise_for_status()
    assert service.delete("/records", params={"accession": deleted}).status_code == 422
    assert service.delete("/records", params={"accession": similar}).json()["outcomes"] == 1


@pytest.mark.parametrize("other_tags", [{"PatientName": "Second"}, {"StudyDate": "20240301"}])
def test_an_outcome_does_not_reach_two_patients_who_share_a_placeholder_id(service, other_tags):
    tags = {"PatientID": "ANON", "AccessionNumber": "ANON", "StudyInstanceUID": "1.2.9"}
    tags |= {"PatientName": "First", "StudyDate": "20240101"}
    add_study(service, 1, **tags)
    add_study(service, 2, **tags | other_tags)
    response = service.post("/outcomes", json=[{"study_uid": "1.2.9", "labels": {"edema": 1}}])
    assert (response.status_code, "is ambiguous" in response.json()["detail"]) == (422, True)


def test_a_partly_read_study_is_unfinished_but_not_awaiting(service):
    def list_ids(status):
        return [record["id"] for record in list_records(service, status=status)]

    def get_totals():
        counts = service.get("/records/counts").json()
        return counts["awaiting"], counts["partial"], counts["finished"], counts["tiers"]["high"]["partial"]

    high_id = add_study(service, 1, POSITIVE)
    abstained_id = add_study(service, 2, ABSTAIN)
    save_labels(service, high_id, 0, edema=1).raise_for_status()
    assert (list_ids("awaiting"), list_ids("unfinished")) == ([abstained_id], [high_id, abstained_id])
    assert list_records(service, status="unfinished")[0]["unread_findings"] == ["pleural_effusion", "triage"]
    assert get_totals() == (1, 1, 0, 1)
    save_labels(service, high_id, 1, pleural_effusion="?", triage=1).raise_for_status()
    assert (list_ids("unfinished"), get_totals()) == ([abstained_id], (1, 0, 1, 0))
    service.delete("/records", params={"record_id": high_id}).raise_for_status()
    assert get_totals() == (1, 0, 0, 0)


def test_unflagged_true_cases_are_listed_and_count_in_the_sensitivity_but_in_no_abstention(tmp_path):
    bundle = write_toy(tmp_path / "bundle", rule_in_only="pleural_effusion")
    settings = build_environment(urgent_findings="pleural_effusion")
    with run_server("--models", bundle, "--records", tmp_path / "trial.db", env=settings) as client:
        post_files(client, make_toy_radiograph(1, effusion=POSITIVE), *map(make_toy_radiograph, (2, 3, 4)))
        worklist = list_records(client, status="awaiting")
        assert (worklist[0]["accession"], worklist[0]["priority"]) == ("A1", "urgent")
        assert {record["tier"] for record in worklist[1:]} <= {"sampled", "negative"}
        client.post("/outcomes", content="Accession,Effusion\nA1,1\nA2,1\nA3,1\nA4,0").raise_for_status()
        wrong = list_records(client, status="wrong")
        assert [record["accession"] for record in wrong] == ["A3", "A2"]
        verdict = wrong[0]["verdicts"][1]
        assert (verdict["decision"], verdict["reason"]) == ("abstain", "not_validated")
        assert (verdict["not_excluded"], verdict["unflagged"], verdict["wrong"]) == (True, True, False)
        rates = client.get("/rates").json()["rates"][1]
        assert (rates["verdicts"], rates["true_cases"]) == ({"positive": 1, "not_excluded": 3}, 3)
        assert rates["rates"] == pytest.approx({"ppv": 1, "sensitivity": 1 / 3})
        assert not get_metric_values(client, "demur_outcomes", finding="pleural_effusion", decision="abstain")


@pytest.mark.parametrize("max_listed_matches", [1000, 0])
def test_search_takes_any_part_of_an_identifier(store, recorder, monkeypatch, max_listed_matches):
    monkeypatch.setattr(queries, "_MAX_LISTED_SEARCH_MATCHES", max_listed_matches)
    studies = [("CR-2024-77", "1.2.840.5"), ("50%_off", "1.2.999.6"), ("7001", None)]
    store.add_records(
        make_record(store.hasher, recorder.tasks[0].version, number, {"edema": "negative"}, StudyDescriptor(*study))
        for number, study in enumerate(studies)
    )
    add_outcomes(store, [Outcome("7001", None, {"edema": 1})])
    expected = {" cr-20 ": ["CR-2024-77"], "999.": ["50%_off"], "%": ["50%_off"], "_": ["50%_off"], "zz": []}
    expected |= {"7": ["7001", "CR-2024-77"], "007001": ["7001"]}
    assert {text: [record.accession for record in read_records(store, search=text)] for text in expected} == expected
    assert [record.accession for record in read_records(store, search="7", status="awaiting")] == ["CR-2024-77"]
    first_matches = {
        text: [record.accession for record in read_records(store, search=text, limit=1)] for text in expected
    }
    assert first_matches == {text: accessions[:1] for text, accessions in expected.items()}


def test_the_export_has_every_record_and_label_across_batches(store, recorder, monkeypatch):
    monkeypatch.setattr(export, "_BATCH_SIZE", 4)
    add_studies(store, recorder, *range(10))
    add_outcomes(store, [Outcome("A9", None, {"edema": 1, "hernia": -1})], "abcd")
    add_outcomes(store, [Outcome("A9", None, {"edema": 0})], "ef01")
    rows = list(csv.DictReader(io.StringIO("".join(export.RecordExport(store).iter_csv_chunks()))))
    assert [row["accession"] for row in rows] == [f"A{number}" for number in range(10)]
    assert [rows[9][name] for name in ("edema_decision", "edema_label", "hernia_label")] == ["negative", "0", "-1"]
    assert [change["key"] for change in json.loads(rows[9]["history"])] == ["abcd", "ef01"]
    assert (rows[8]["edema_label"], rows[8]["history"]) == ("", "")


def test_the_export_needs_a_readers_key_and_escapes_formulas(service):
    add_study(service, 1, POSITIVE, AccessionNumber="=1+1")
    assert service.get("/records/export", headers={"X-API-Key": "scanner"}).status_code == 403
    response = service.get("/records/export")
    (row,) = [row for row in csv.DictReader(io.StringIO(response.text)) if row["study_uid"]]
    assert (row["accession"], row["priority"], row["edema_decision"]) == ("'=1+1", "high", "positive")
    assert response.headers["Cache-Control"] == "no-store"


@pytest.mark.parametrize("has_uid", [True, False])
def test_an_export_that_excel_saved_again_labels_the_same_study(service, has_uid):
    for number, accession in enumerate(("007001", "7001"), 1):
        add_study(service, number, POSITIVE, AccessionNumber=accession)
    rows = [row for row in csv.DictReader(io.StringIO(service.get("/records/export").text)) if row["study_uid"]]
    # Excel keeps text, and parses a cell of digits as a number.
    accession = int(rows[0]["accession"]) if rows[0]["accession"].isdigit() else rows[0]["accession"]
    sheet = f"accession,study_uid,edema\n{accession},{rows[0]['study_uid'] if has_uid else ''},yes\n"
    service.post("/outcomes", content=sheet).raise_for_status()
    labels = {record["accession"]: record["labels"] for record in list_records(service) if record["study_uid"]}
    assert labels == {"007001": {"edema": 1}, "7001": {}}
