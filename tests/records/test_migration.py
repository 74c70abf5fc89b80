"""A store that release 0.2.0 wrote opens whole. That release's own server gives the expected values."""

import os
import re
import sys

import pytest

from demur.bundles.loading import load_bundle
from demur.records.cases import read_cases
from tests.programs import extract_commit, wait_until
from tests.records.toy import list_records, post_files
from tests.records.trial import KEY, make_study_radiograph, read_store_bytes
from tests.servers import build_environment, get_metric_values, run_server

RELEASE_COMMIT = "d521416"
# Runs the released package's command line. The first argument, the path of today's script, is dropped.
RELEASED_COMMAND = (sys.executable, "-c", "import sys; from demur.cli import app; del sys.argv[1]; app()")


@pytest.fixture(scope="module")
def release_directory(tmp_path_factory):
    return extract_commit(RELEASE_COMMIT, tmp_path_factory.mktemp("release"), "app", "models")


def summarize_cases(location, card):
    cases = read_cases(location, card).cases
    return [(case.study_key, case.tier, case.labels, case.readings[0].header, case.served_decisions) for case in cases]


def select_released_fields(actual, expected):
    """Return `actual` without the keys, at any depth, that `expected` lacks."""
    if isinstance(expected, dict):
        return {name: select_released_fields(actual[name], value) for name, value in expected.items()}
    return list(map(select_released_fields, actual, expected, strict=True)) if isinstance(expected, list) else actual


def test_released_store_keeps_every_record_and_outcome(release_directory, location):
    bundle = release_directory / "models/chest"
    options = ("--models", bundle, "--records", location)
    settings = build_environment(records_key=KEY)
    radiographs = [make_study_radiograph(number) for number in range(1, 5)]
    radiographs += [make_study_radiograph(number, AccessionNumber="ANON") for number in (5, 6)]
    outcomes = [
        {"accession": "A1", "labels": {"edema": 1, "cardiomegaly": "?"}},
        {"study_uid": "1.2.3.2", "labels": {"cardiomegaly": 1}},
        {"accession": "a3", "study_uid": "1.2.3.3", "labels": {"triage": 0}},
        {"accession": "A4", "labels": {"pneumothorax": 1}},
        {"accession": "A7", "labels": {"edema": 0}},
    ]
    released_settings = settings | {"PYTHONPATH": os.fspath(release_directory / "app")}
    with run_server(*options, command_prefix=RELEASED_COMMAND, env=released_settings) as released:
        post_files(released, *radiographs)
        post_files(released, radiographs[0], tau=0.3)
        released.post("/outcomes", json=outcomes).raise_for_status()
        released.post("/outcomes", json=[{"accession": "A1", "labels": {"edema": 0}}]).raise_for_status()
        expected_records = list_records(released)
        expected_rates = released.get("/rates").json()["rates"]
        released.post("/outcomes", content="Accession,Abnormal\nA4,1").raise_for_status()
        assert list_records(released, accession="A4")[0]["labels"] == {"pneumothorax": 1, "abnormal": 1}
        released.post("/outcomes", json=[{"accession": "ANON", "labels": {"edema": 1}}]).raise_for_status()
        assert [record["labels"] for record in list_records(released, accession="ANON")] == [{"edema": 1}] * 2

    card = load_bundle(bundle).card
    cases_before = summarize_cases(location, card)
    with run_server(*options, env=settings) as client:
        assert summarize_cases(location, card) == cases_before
        (mended,) = list_records(client, accession="A4")
        assert mended["labels"] == {"pneumothorax": 1, "triage": 1}
        assert [verdict["finding"] for verdict in mended["verdicts"] if verdict["unflagged"]] == ["pneumothorax"]
        assert mended in list_records(client, status="wrong")
        for actual, expected in zip(list_records(client), expected_records, strict=True):
            verdicts = actual["verdicts"]
            assert {verdict["finding"] for verdict in verdicts} >= set(card.calibration.flags)
            assert (actual["priority"] != "routine") == (expected["attention"] == "abnormal")
            actual["verdicts"] = [verdict for verdict in verdicts if not verdict["not_excluded"]]
            if actual["id"] != mended["id"]:
                assert select_released_fields(actual, expected) == expected
        # The bundle now runs with the shipped anatomy network, under another version. This metric covers all versions.
        for expected in expected_rates:
            labels = {"version": expected["version"], "finding": expected["finding"]}
            mended_count = expected["finding"] in ("triage", "pneumothorax")
            actual_count = sum(get_metric_values(client, "demur_outcomes", **labels))
            assert actual_count == sum(expected["outcomes"].values()) + mended_count
        counts = client.get("/records/counts").json()
        assert (counts["awaiting"], counts["partial"], counts["finished"]) == (2, 4, 0)
        (unresolved,) = client.get("/outcomes/unresolved").json()["outcomes"]
        assert (unresolved["accession"], len(unresolved["candidates"])) == ("ANON", 2)

        post_files(client, radiographs[1], make_study_radiograph(7))  # a resend, and the study of a waiting outcome
        assert [record["superseded"] for record in list_records(client, accession="A2")] == [False, True]
        assert [record["labels"] for record in list_records(client, accession="A2")] == [{"cardiomegaly": 1}] * 2
        assert list_records(client, accession="A7")[0]["labels"] == {"edema": 0}
        assert client.delete("/records?study_uid=1.2.3.2").json()["outcomes"] == 1
        wait_until(lambda: client.get("/erasures").json() == {"pending": []})
        assert not re.search(rb"1\.2\.[34]\.2", read_store_bytes(location))
