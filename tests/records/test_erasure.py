"""Deleted identifiers leave the database's files, and predictions continue meanwhile."""

import random
import re
import shutil
import sqlite3
from contextlib import closing, contextmanager

import psycopg

from demur.labels.matching import StudyDescriptor
from demur.records.deletion import delete_studies
from demur.records.outcomes import Outcome, add_outcomes
from demur.records.store import Store
from tests.programs import wait_until
from tests.records.toy import make_toy_radiograph, post_files
from tests.records.trial import KEY, add_studies, read_store_bytes
from tests.servers import build_environment, get_metric_values, run_server


@contextmanager
def hold_snapshot(location):
    """Keep a read transaction open, as a backup does."""
    if "://" in location:
        connection = psycopg.connect(location, autocommit=True)
        connection.execute("BEGIN ISOLATION LEVEL REPEATABLE READ")
    else:
        connection = sqlite3.connect(location, isolation_level=None)
        connection.execute("BEGIN")
    with closing(connection):
        connection.execute("SELECT count(*) FROM records").fetchall()
        yield


def test_deleted_studies_leave_no_identifier_in_the_files(store, location, recorder):
    """Uses several rounds over many pages, because SQLite leaves copies wherever it moves a row between pages."""
    rng = random.Random(1)
    kept = set()
    for start in range(10_000, 11_500, 500):
        numbers = range(start, start + 500)
        add_studies(store, recorder, *numbers)
        add_outcomes(store, [Outcome(f"A{number}", None, {"edema": 0}) for number in numbers])
        kept.update(numbers)
        deleted = rng.sample(sorted(kept), 400)
        kept.difference_update(deleted)
        counts = delete_studies(store, [StudyDescriptor(f"A{number}", None) for number in deleted])
        assert (counts.records, counts.outcomes) == (400, 400)
    assert store.eraser.erase_within(60)
    content = read_store_bytes(location)
    for prefix in (rb"A", rb"1\.2\.3\.", rb"1\.2\.4\."):
        assert set(map(int, re.findall(prefix + rb"(1[01]\d{3})", content))) == kept


def test_erasure_behind_an_open_snapshot_is_shown_as_pending_and_retried(location, toy):
    with run_server("--models", toy, "--records", location, env=build_environment(records_key=KEY)) as client:
        post_files(client, make_toy_radiograph(1, AccessionNumber="GONE4711"))
        with hold_snapshot(location):
            response = client.delete("/records?accession=GONE4711")
            assert response.json() == {"records": 1, "outcomes": 0, "erasure_pending": True}
            post_files(client, make_toy_radiograph(2))
            (entry,) = client.get("/erasures").json()["pending"]
            assert re.search("still open|reading", entry["cause"])
            assert get_metric_values(client, "demur_pending_erasures") == [1]
        wait_until(lambda: client.get("/erasures").json() == {"pending": []})
        assert b"GONE4711" not in read_store_bytes(location)


def test_erasure_by_a_role_that_owns_no_table_is_pending_until_the_owner_vacuums(postgres, recorder):
    location = postgres.create_database()
    with closing(Store(location, KEY)) as store:
        store.register_tasks(recorder.tasks)
        add_studies(store, recorder, 47114711)
    with psycopg.connect(location, autocommit=True) as owner:
        owner.execute("CREATE ROLE service LOGIN; GRANT ALL ON ALL TABLES IN SCHEMA public TO service")
        owner.execute("GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO service")
        with closing(Store(location.replace("//demur:", "//service:"), KEY)) as store:
            delete_studies(store, [StudyDescriptor("A47114711", None)])
            assert not store.eraser.erase_pending()
            (entry,) = store.eraser.list_pending()
            assert f"owner can run VACUUM FULL {entry.target}" in entry.cause
            assert b"A47114711" in read_store_bytes(location)
            owner.execute(f"VACUUM FULL {entry.target}")
            assert store.eraser.erase_pending()
    assert not re.search(rb"(A|1\.2\.[34]\.)47114711", read_store_bytes(location))


def test_idle_service_checkpoints_so_that_the_main_sqlite_file_holds_every_record(service, tmp_path):
    def count_records_in_copy():
        with closing(sqlite3.connect(shutil.copy(service.store, tmp_path / "copy.db"))) as connection:
            return connection.execute("SELECT count(*) FROM records").fetchone()[0]

    post_files(service, *map(make_toy_radiograph, range(3)))
    wait_until(lambda: count_records_in_copy() == 3)
