"""The store on PostgreSQL as sites run it: pooled, with several hosts, and in other encodings."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from demur.labels.matching import StudyDescriptor
from demur.records.deletion import delete_studies
from demur.records.outcomes import Outcome, add_outcomes
from demur.records.store import Store
from tests.records.postgres import run_pgbouncer
from tests.records.trial import KEY, add_studies, get_verdict_counts, make_record, read_records
from tests.servers import find_free_port


def test_store_works_behind_pgbouncer_in_transaction_mode(postgres, recorder):
    def add_and_label(number):
        add_studies(store, recorder, number)
        add_outcomes(store, [Outcome(f"A{number}", None, {"edema": 0})])
        return read_records(store, accession=f"A{number}")[0].labels

    with run_pgbouncer(postgres, postgres.create_database()) as location, closing(Store(location, KEY)) as store:
        store.register_tasks(recorder.tasks)
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(add_and_label, range(40))) == [{"edema": 0}] * 40
        delete_studies(store, [StudyDescriptor("A1", None)])
        assert store.eraser.erase_within(60)
        assert get_verdict_counts(store) == {("negative", "negative"): 39}


def test_multi_host_url_skips_a_host_that_is_down(postgres):
    location = postgres.create_database().replace("@", f"@127.0.0.1:{find_free_port()},")
    with closing(Store(location, KEY)) as store:
        assert read_records(store) == []
        assert "secret-password" not in store.database.name


def test_sql_ascii_database_keeps_non_ascii_text(postgres, recorder):
    location = postgres.create_database("ENCODING 'SQL_ASCII' TEMPLATE template0")
    with closing(Store(location, KEY)) as store:
        store.register_tasks(recorder.tasks)
        study = StudyDescriptor("Ä\u4e2d1", "1.2.3")
        store.add_records([make_record(store.hasher, recorder.tasks[0].version, 1, {"edema": "negative"}, study)])
        add_outcomes(store, [Outcome(study.accession, None, {"edema": 1})])
        (record,) = read_records(store)
    assert (record.accession, record.labels) == (study.accession, {"edema": 1})
