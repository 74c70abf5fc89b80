"""No outcome or deletion reaches two patients, however their identifiers collide."""

import random
from collections import Counter

import pytest

from demur.errors import InputError
from demur.labels.matching import PatientAttributes, StudyDescriptor
from demur.records.deletion import delete_studies
from demur.records.outcomes import Outcome, add_outcomes
from demur.records.queries import read_unresolved_page
from tests.records.toy import list_records, make_toy_radiograph, post_files
from tests.records.trial import get_verdict_counts, make_record, read_records
from tests.servers import get_metric_values


def add_patients(service, *tag_sets, first_number=1):
    for number, tags in enumerate(tag_sets, first_number):
        post_files(service, make_toy_radiograph(number, **tags))


def get_labels(service):
    """Return the labels of the labelled records, by the number of their radiograph."""
    records = list_records(service, status="reported")
    return {int(record["images"][0]["instance_uid"].split(".")[-1]): record["labels"] for record in records}


def post_outcome(service, **reference):
    return service.post("/outcomes", json=[reference | {"labels": {"edema": 1}}])


def list_unresolved(service):
    return service.get("/outcomes/unresolved").json()["outcomes"]


def test_exact_accession_number_takes_precedence_and_an_inexact_one_must_fit_one_patient(service):
    add_patients(service, {"AccessionNumber": "007001"}, {"AccessionNumber": "7001"})
    response = service.post("/outcomes", content="Accession,Edema\n7001,0\n07001,1\n")
    assert response.status_code == 422
    assert "row 3" in response.json()["detail"]
    assert get_labels(service) == {}
    service.post("/outcomes", content="Accession,Edema\n007001,1\n7001,0\n").raise_for_status()
    assert get_labels(service) == {1: {"edema": 1}, 2: {"edema": 0}}
    assert service.delete("/records?study_uid=1.2.3.2").json() == {"records": 1, "outcomes": 1}
    assert get_labels(service) == {1: {"edema": 1}}


@pytest.mark.parametrize("tags", [{}, {"PatientID": "ANON"}, {"PatientID": "", "PatientName": ""}])
def test_shared_accession_number_is_refused_and_a_uid_reaches_one_study(service, tags):
    add_patients(service, *[tags | {"AccessionNumber": "ANON"}] * 3)
    assert "row 1" in post_outcome(service, accession="ANON").json()["detail"]
    assert service.delete("/records?accession=ANON").status_code == 422
    post_outcome(service, accession="ANON", study_uid="1.2.3.2").raise_for_status()
    assert service.delete("/records?study_uid=1.2.3.1").json() == {"records": 1, "outcomes": 0}
    assert get_labels(service) == {2: {"edema": 1}}
    assert len(list_records(service)) == 2


def test_one_patients_accession_number_with_anothers_uid_is_refused(service):
    add_patients(service, {}, {}, {"AccessionNumber": ""})
    for study_uid in ("1.2.3.2", "1.2.3.3"):
        assert "different studies" in post_outcome(service, accession="A1", study_uid=study_uid).json()["detail"]
        assert service.delete("/records", params={"accession": "A1", "study_uid": study_uid}).status_code == 422
    assert get_labels(service) == {}
    assert len(list_records(service)) == 3


@pytest.mark.parametrize("difference", [{"PatientSex": "M"}, {"PatientBirthDate": "19730102"}, {"PatientAge": "071Y"}])
def test_patients_with_constant_identifiers_are_reached_only_by_record_id(service, difference):
    tags = {"AccessionNumber": "A1", "StudyInstanceUID": "1.2.3.1", "PatientID": "P1", "PatientBirthDate": "19730101"}
    add_patients(service, tags, tags | difference)
    second, first = list_records(service)
    assert first["study_key"] != second["study_key"]
    assert post_outcome(service, accession="A1", study_uid="1.2.3.1").status_code == 422
    assert service.delete("/records?study_uid=1.2.3.1").status_code == 422
    post_outcome(service, record_id=first["id"]).raise_for_status()
    assert get_labels(service) == {1: {"edema": 1}}
    assert service.delete("/records", params={"record_id": first["id"]}).json() == {"records": 1, "outcomes": 1}
    assert "does not exist" in post_outcome(service, record_id=first["id"]).json()["detail"]
    assert get_labels(service) == {}


def test_accession_number_reaches_all_studies_and_images_of_one_patients_order(service):
    order = {"AccessionNumber": "A1", "PatientID": "P1"}
    add_patients(service, order, order, order | {"AccessionNumber": "", "StudyInstanceUID": "1.2.3.1"})
    post_outcome(service, accession="A1").raise_for_status()
    assert set(get_labels(service)) == {1, 2, 3}
    assert service.delete("/records?study_uid=1.2.3.2").json() == {"records": 1, "outcomes": 0}
    assert service.delete("/records?accession=A1").json() == {"records": 2, "outcomes": 1}


def test_later_study_makes_an_outcome_unresolved_until_a_reader_assigns_or_discards_it(service):
    add_patients(service, {"AccessionNumber": "B7"})
    post_outcome(service, accession="B7").raise_for_status()
    service.post("/outcomes", json=[{"accession": "B7", "labels": {"pleural_effusion": 1}}]).raise_for_status()
    add_patients(service, {"AccessionNumber": "B7"}, {"AccessionNumber": "B7"}, first_number=2)
    assert get_labels(service) == {}
    service.get("/rates")
    assert get_metric_values(service, "demur_outcomes") == []
    first, second = list_unresolved(service)
    assert [record["study_uid"] for record in first["candidates"]] == ["1.2.3.1", "1.2.3.2", "1.2.3.3"]

    # The outcomes may be those of a deleted patient, so the remaining patient does not inherit them.
    assert service.delete("/records?study_uid=1.2.3.1&study_uid=1.2.3.3").json() == {"records": 2, "outcomes": 0}
    add_patients(service, {"AccessionNumber": "B7", "PatientID": "P2", "StudyInstanceUID": "1.2.3.2"}, first_number=4)
    assert get_labels(service) == {}

    assignment = {"outcome_id": first["id"], "record_id": first["candidates"][1]["id"]}
    assert service.post("/outcomes/unresolved", params=assignment).status_code == 204
    assert service.post("/outcomes/unresolved", params=assignment).status_code == 404
    assert service.delete("/outcomes/unresolved", params={"outcome_id": second["id"]}).status_code == 204
    assert get_labels(service) == {2: {"edema": 1}, 4: {"edema": 1}}
    assert list_unresolved(service) == []


@pytest.mark.slow
def test_no_outcome_or_deletion_spans_two_patients_in_random_histories(store, recorder):
    """Each patient differs from every other in id or sex, and identifiers are drawn from small colliding sets."""
    rng = random.Random(0)
    version = recorder.tasks[0].version
    owners = {}  # from an instance UID to its patient
    events = Counter()

    def get_owner(record):
        return owners[record.images[0].instance_uid]

    for trial in range(10):
        accessions = [f"{trial + 1}7", f"00{trial + 1}7", f"0{trial + 1}7", "ANON", "anon", f"B{trial}", None]
        uids = [*(f"1.{trial}.{index}" for index in range(6)), None]
        patients = [PatientAttributes(f"P{index // 2}", sex="FM"[index % 2]) for index in range(4)]
        for _ in range(40):
            accession = rng.choice(accessions)
            study_uid = rng.choice(uids if accession else uids[:-1])
            reference = rng.choice([(accession, study_uid), (accession, None), (None, study_uid)])
            reference = reference if any(reference) else (accession, study_uid)
            action = rng.choices(["record", "outcome", "deletion"], [4, 5, 2])[0]
            number = events.total()
            before = read_records(store)
            try:
                if action == "record":
                    owners[f"1.2.4.{number}"] = rng.choice(patients)
                    study = StudyDescriptor(accession, study_uid, owners[f"1.2.4.{number}"])
                    store.add_records([make_record(store.hasher, version, number, {"edema": "negative"}, study)])
                elif action == "outcome":
                    add_outcomes(store, [Outcome(*reference, {"edema": rng.choice([0, 1]), f"marker{number}": 1})])
                else:
                    delete_studies(store, [StudyDescriptor(*reference)])
                events[action] += 1
            except InputError:
                assert read_records(store) == before
                events["refused"] += 1
            after = read_records(store)
            remaining_ids = {record.id for record in after}
            deleted = [record for record in before if record.id not in remaining_ids]
            assert len(set(map(get_owner, deleted))) <= 1
            assert all(record.study_uid == reference[1] for record in deleted if reference[1])
            markers = {(name, get_owner(record)) for record in after for name in record.labels if name != "edema"}
            assert len(markers) == len({name for name, _ in markers})
            truths = [record.verdicts[0].truth or "" for record in after if not record.superseded]
            assert get_verdict_counts(store) == Counter(("negative", truth) for truth in truths)
        assert all(outcome.candidates for outcome in read_unresolved_page(store).outcomes)
        events["labelled"] += len(markers)
        events["unresolved"] += len(read_unresolved_page(store).outcomes)
        delete_studies(store, [], [record.id for record in after])
        assert read_records(store) == []
    assert min(events[name] for name in ("deletion", "refused", "labelled", "unresolved")) >= 10
