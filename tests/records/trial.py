"""Synthetic studies and records, and helpers that inspect a store."""

import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import psycopg

from demur.labels.matching import PatientAttributes, StudyDescriptor
from demur.records.queries import RecordQuery, read_record_page
from demur.records.record import NewRecord, StoredImage, StoredVerdict
from demur.schemas.results import Priority
from tests.samples import load_chest_pixels, make_dicom

KEY = "a key for the tests' stores"


def make_study_radiograph(number, study=None, **tags):
    """Return a DICOM radiograph whose pixels and instance UID follow from `number`, and its other tags from `study`."""
    study = number if study is None else study
    noise = np.random.default_rng(number).integers(-2, 3, load_chest_pixels().shape)
    default_tags = {
        "AccessionNumber": f"A{study}",
        "StudyInstanceUID": f"1.2.3.{study}",
        "SOPInstanceUID": f"1.2.4.{number}",
        "PatientID": f"P{study}",
        "PatientAge": "047Y",
        "PatientSex": "F",
        "ViewPosition": "PA",
    }
    return make_dicom((load_chest_pixels() + noise).clip(0, 255).astype(np.uint8), **default_tags | tags)


def make_record(hasher, version, number, decisions, study=None):
    """Return a record with `decisions`, by finding. Its identifiers follow from `number` unless `study` is given."""
    patient = PatientAttributes(hasher.hash_to_text("patient", number))
    study = study or StudyDescriptor(f"A{number}", f"1.2.3.{number}", patient)
    accession_hash = hasher.hash_accession(study.accession)
    is_abnormal = not {"negative", "normal", "abstain", "not_excluded"}.issuperset(decisions.values())
    priority = Priority.HIGH if is_abnormal else Priority.ROUTINE
    return NewRecord(
        identity=hasher.hash_to_text(version, number, decisions),
        version=version,
        shadow_of=None,
        study=study,
        study_hash=hasher.hash_study_uid(study.study_uid) or accession_hash,
        accession_hash=accession_hash,
        complete=True,
        options={},
        verdicts=[
            StoredVerdict(finding, "abstain", 0.5, "not_validated", False, not_excluded=True)
            if decision == "not_excluded"
            else StoredVerdict(finding, decision, 0.5, None, decision in ("negative", "normal"))
            for finding, decision in decisions.items()
        ],
        images=[StoredImage(number, None, f"1.2.4.{number}", None, None, None, None, False, {})],
        priority=Priority.URGENT if decisions.get("pneumothorax") == "positive" else priority,
    )


def add_studies(store, recorder, *numbers, decision="negative"):
    version = recorder.tasks[0].version
    store.add_records(make_record(store.hasher, version, number, {"edema": decision}) for number in numbers)


def read_records(store, **query):
    return read_record_page(store, RecordQuery(**{"limit": 1000} | query)).records


def get_verdict_counts(store):
    counts = Counter()
    for entry in store.read_verdict_counts(90):
        counts[entry.decision, entry.truth] += entry.verdict_count
    return dict(counts)


def read_store_bytes(location):
    """Return the concatenated files of an SQLite store or a PostgreSQL database, without the cluster's WAL."""
    if "://" in location:
        with psycopg.connect(location, autocommit=True) as connection:
            connection.execute("CHECKPOINT")
            query = (
                "SELECT current_setting('data_directory') || '/base/' || oid FROM pg_database "
                "WHERE datname = current_database()"
            )
            directory = Path(connection.execute(query).fetchone()[0])
    else:
        directory = Path(location).parent
    # Closing a file of SQLite's would release this process's locks on it, so another process reads them.
    output = subprocess.run(["cat", *filter(Path.is_file, directory.iterdir())], capture_output=True).stdout
    assert output  # a file that a rewrite has just removed is no error
    return output
