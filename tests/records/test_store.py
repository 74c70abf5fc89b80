"""The store, on SQLite and on PostgreSQL."""

import random
import sqlite3
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.runtime.migration import MigrationContext
from sqlalchemy import text

from demur.bundles.loading import load_bundle
from demur.errors import DataError, StoreError
from demur.inputs.files import InputFile
from demur.labels.matching import StudyDescriptor
from demur.records.cases import read_cases
from demur.records.deletion import delete_studies
from demur.records.hashing import Hasher
from demur.records.outcomes import Outcome, OutcomeCounts, add_outcomes
from demur.records.queries import RecordQuery, read_record_page
from demur.records.schema import metadata
from demur.records.store import Store
from demur.schemas.options import PredictOptions
from tests.records.trial import KEY, add_studies, get_verdict_counts, make_record, make_study_radiograph, read_records
from tests.samples import encode_image, load_chest_pixels, make_simulated_clip


def add_files(store, recorder, *contents, **option_values):
    """Predict on the files with `contents`, store the results, and return them."""
    options = PredictOptions(**option_values)
    files = [InputFile.from_bytes(f"file{index}", content) for index, content in enumerate(contents)]
    traced = recorder.trace_files(files, options)
    store.add_results(traced.results, options)
    return traced.prediction.results


def test_the_migrations_make_the_schema_that_the_code_uses(store):
    def is_not_partition(name, kind, _parents):
        return not (kind == "table" and name.startswith("identifiers_"))

    with store.database.begin_read() as connection:
        context = MigrationContext.configure(connection, opts={"include_name": is_not_partition})
        assert compare_metadata(context, metadata) == []


def test_the_hashes_are_those_of_the_first_release():
    """Stored rows are looked up by these hashes. The expected values are from `openssl dgst -sha256 -hmac key`."""
    hasher = Hasher(b"key")
    assert hasher.hash_to_text("patient", "P1") == "02bec719f0e2ccae646c0e16d643f8cf"
    assert hasher.hash_accession(" 0017") % 2**64 == 0x39A65FDD27621650
    assert hasher.hash_study_uid("1.2.3") % 2**64 == 0xB6B8EEB9F23A767D


def test_a_resend_adds_nothing_even_with_other_bytes(store, recorder):
    add_files(store, recorder, make_study_radiograph(1))
    add_files(store, recorder, make_study_radiograph(1), previews=True)
    add_files(store, recorder, make_study_radiograph(1, InstitutionName="Rewritten by a PACS"))
    assert len(read_records(store)) == 1


def test_a_later_result_supersedes_the_earlier_and_both_are_kept(store, recorder):
    def get_superseded_flags():
        return [record.superseded for record in reversed(read_records(store))]

    first = make_study_radiograph(1)
    second = make_study_radiograph(2, study=1)
    add_files(store, recorder, first, second)
    assert get_superseded_flags() == [False, False]
    add_files(store, recorder, first, tau=0.3)
    assert get_superseded_flags() == [True, False, False]
    add_files(store, recorder, first, second, group="study")
    assert get_superseded_flags() == [True, True, True, False]
    add_files(store, recorder, second, tau=0.2)  # a part of what has been answered
    assert get_superseded_flags() == [True, True, True, False, True]
    assert sum(entry.verdict_count for entry in store.read_verdict_counts(90) if entry.finding == "triage") == 1


def test_records_reproduce_the_results_of_their_files(store, location, recorder):
    clips = [make_simulated_clip(view, patient="one", seed=seed) for seed, view in enumerate(("PLAX", "PSAX"))]
    results = add_files(
        store,
        recorder,
        make_study_radiograph(1, PatientAge="006Y"),
        make_study_radiograph(2),
        encode_image(load_chest_pixels()),
        *clips,
    )
    add_outcomes(store, [Outcome("a2", None, {"edema": 1})])
    cases = [(task, case) for task in recorder.tasks for case in read_cases(location, task.card).cases]
    assert len(cases) == len(results) == 4
    for (task, case), result in zip(cases, results, strict=True):
        again = task.build_result(case.readings, [], case.options)
        assert [
            (verdict.finding, "not_excluded" if verdict.is_not_excluded else verdict.decision)
            for verdict in again.iter_reported_verdicts()
        ] == list(case.served_decisions.items())
        probabilities = [
            np.array([verdict.probability for verdict in output.iter_reported_verdicts()], float)
            for output in (again, result)
        ]
        np.testing.assert_allclose(*probabilities, rtol=1e-12)
    assert [case.labels for _, case in cases] == [{}, {"edema": 1}, {}, {}]
    assert [case.readings[0].header.age_years for _, case in cases[:3]] == [6, 45, None]


def test_the_records_of_another_network_are_refused(store, location, recorder):
    add_files(store, recorder, make_study_radiograph(1))
    card = load_bundle("chest").card
    assert len(read_cases(location, card.replace_fields(calibration=None)).cases) == 1
    with pytest.raises(DataError, match="another network"):
        read_cases(
            location, card.replace_fields(provenance=card.provenance.replace_fields(files={"model.onnx": "0" * 64}))
        )


def test_a_correction_replaces_a_label_and_keeps_the_history(store, recorder):
    first = [Outcome("A1", None, {"edema": 1, "mass": 0})]
    assert add_outcomes(store, first).counts == OutcomeCounts(stored=1, unchanged=0, unmatched=1)  # before the study
    add_studies(store, recorder, 1)
    assert add_outcomes(store, first).counts == OutcomeCounts(stored=0, unchanged=1, unmatched=0)
    assert get_verdict_counts(store) == {("negative", "positive"): 1}
    assert len(read_records(store, status="wrong")) == 1
    add_outcomes(store, [Outcome(None, "1.2.3.1", {"edema": 0})])
    (record,) = read_records(store, status="reported")
    assert record.labels == {"edema": 0, "mass": 0}
    assert [change.labels for change in record.history] == [{"edema": 1, "mass": 0}, {"edema": 0}]
    assert get_verdict_counts(store) == {("negative", "negative"): 1}
    assert not read_records(store, status="wrong")
    add_outcomes(store, [Outcome("A1", None, {"edema": None, "mass": None})])
    assert len(read_records(store, status="awaiting")) == 1


def test_the_tallies_equal_a_plain_count_after_any_history(store, recorder):
    rng = random.Random(0)
    version = recorder.tasks[0].version
    sent = set()
    answers = {}
    labels = {}
    for _ in range(150):
        study = rng.randrange(12)
        step = rng.random()
        if step < 0.5:
            decision = rng.choice(["positive", "negative", "abstain"])
            add_studies(store, recorder, study, decision=decision)
            if (study, decision) not in sent:
                answers[study] = decision
            sent.add((study, decision))
        elif step < 0.96:
            labels[study] = rng.choice([1, 0, -1, None])
            keys = rng.choice([(f"A{study}", None), (f"a{study}", f"1.2.3.{study}")])
            keys = (None, f"1.2.3.{study}") if study in answers and rng.random() < 0.3 else keys
            add_outcomes(store, [Outcome(*keys, {"edema": labels[study]})])
        else:
            delete_studies(store, [StudyDescriptor(f"A{study}", None)])
            sent = {pair for pair in sent if pair[0] != study}
            answers.pop(study, None)
            labels.pop(study, None)
        truths = {1: "positive", 0: "negative", -1: "uncertain", None: ""}
        assert get_verdict_counts(store) == Counter((answers[key], truths[labels.get(key)]) for key in answers)
    assert {entry.version for entry in store.read_verdict_counts(90)} == {version}


def test_results_and_outcomes_that_race_on_two_replicas_are_all_matched(store, location, recorder):
    with closing(Store(location, KEY)) as other, ThreadPoolExecutor(4) as pool:
        futures = [
            pool.submit(step, study)
            for study in range(40)
            for step in (
                lambda study: add_studies(store, recorder, study),
                lambda study: add_studies(other, recorder, study),
                lambda study: add_outcomes(other, [Outcome(f"A{study}", None, {"edema": 0})]),
            )
        ]
        for future in futures:
            future.result()
        assert get_verdict_counts(store) == get_verdict_counts(other) == {("negative", "negative"): 40}
    assert len(read_records(store, status="reported")) == 40


def test_the_worklist_mixes_a_tenth_of_the_negatives_into_the_abstained_and_pages_without_a_gap(store, recorder):
    decisions = ["positive", "abstain", *["negative"] * 8] * 60
    version = recorder.tasks[0].version
    store.add_records(
        make_record(store.hasher, version, study, {"edema": value}) for study, value in enumerate(decisions)
    )
    records = []
    after = None
    while not records or after:
        page = read_record_page(store, RecordQuery(status="awaiting", limit=70, after=after))
        records += page.records
        after = page.next
    assert sorted(record.accession for record in records) == sorted(f"A{study}" for study in range(600))
    order = [record.attention for record in records]
    assert set(order[order.index("negative") :]) == {"negative"}
    assert 25 < order.count("sampled") < 75  # of 480
    assert (set(order[:60]), set(order[60:100])) == ({"abnormal"}, {"abstained", "sampled"})


def test_a_newer_schema_and_another_key_are_refused(store, location):
    with pytest.raises(StoreError, match="made with another key") as error:
        Store(location, "another key, just as long")
    assert "secret-password" not in str(error.value)
    with store.database.begin_write() as connection:
        connection.execute(text("UPDATE alembic_version SET version_num = '0099'"))
    with pytest.raises(StoreError, match=r"has the schema 0099; this Demur reads up to \d{4}. Upgrade"):
        Store(location, KEY)


def test_postgresql_needs_a_key(postgres):
    with pytest.raises(StoreError, match="DEMUR_RECORDS_KEY"):
        Store(postgres.create_database())


def test_sqlite_makes_its_key_once_and_only_the_owner_reads_its_files(tmp_path):
    with closing(Store(tmp_path / "a.db")) as first, closing(Store(f"sqlite:///{tmp_path}/a.db")) as second:
        assert first.hasher == second.hasher
        modes = {file.name: file.stat().st_mode & 0o777 for file in tmp_path.iterdir()}
    assert modes == dict.fromkeys(["a.db", "a.db.key", "a.db-wal", "a.db-shm"], 0o600)
    (tmp_path / "a.db.key").unlink()
    with pytest.raises(StoreError, match="Restore it"):
        Store(tmp_path / "a.db")


def test_invalid_location_is_rejected_with_its_cause_and_left_unchanged(tmp_path):
    Path(tmp_path / "notes.txt").write_text("Not a database. " * 100)
    with closing(sqlite3.connect(tmp_path / "other.db")) as other:
        other.execute("CREATE TABLE mine (id)")
    before = {file: (file.read_bytes(), file.stat().st_mode) for file in tmp_path.iterdir()}
    for location, cause in (
        (tmp_path / "notes.txt", "not a database"),
        (tmp_path / "other.db", "not a records store"),
        (tmp_path / "missing" / "a.db", "No such file"),
        (tmp_path, "is not a file"),
        ("sqlite://", "is a path, or a URL"),
        ("mysql://localhost/a", "is a path, or a URL"),
    ):
        with pytest.raises(StoreError, match=cause):
            Store(location)
    assert {file: (file.read_bytes(), file.stat().st_mode) for file in tmp_path.iterdir()} == before
