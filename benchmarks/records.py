"""Measures what recording adds to a prediction, how the records routes scale, and deletion under load.

Run directly, it takes other sizes and PostgreSQL: python -m benchmarks.records --records 1000000 --quick [--postgres]
"""

import argparse
import itertools
import json
import os
import statistics
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from sqlalchemy import insert, text

from benchmarks.files import make_enlarged_radiograph
from benchmarks.timing import (
    measure_memory_mb,
    measure_seconds,
    post,
    post_successfully,
    sample_in_background,
    time_interleaved,
)
from demur import Predictor
from demur.inputs.files import InputFile
from demur.records.outcomes import Outcome, add_outcomes
from demur.records.queries import RecordQuery, read_record_page
from demur.records.rates_cache import WINDOW_DAYS, RatesCache
from demur.records.schema import DAY_MS, get_time_ms, outcome_links, outcomes, records, tallies
from demur.records.store import Store
from demur.records.tiers import Tier
from demur.schemas.options import PredictOptions
from tests.records.postgres import run_cluster
from tests.records.trial import KEY
from tests.samples import load_chest_pixels, make_dicom
from tests.servers import build_environment, read_audit_entries, run_server

BURST_CLIENT_COUNT = 16
LOAD_CLIENT_COUNT = 2
DELETION_COUNT = 10
EXPORT_TIMEOUT_S = 60
SHEET_ROWS = 1000
SMALL_RECORD_COUNT = 5000
LARGE_RECORD_COUNT = 100_000
_TAGS = {"AccessionNumber": "B99999999", "StudyInstanceUID": "1.3.99999999", "PatientID": "P99999999"}
_study_numbers = itertools.count(10**7)


def main(directory, device, record_count=LARGE_RECORD_COUNT, request_count=48, use_postgres=False, quick=False):
    """`quick` omits the small store and the comparison with a server that has no records."""
    with ExitStack() as stack:
        predictor = stack.enter_context(Predictor("chest", device=device, fingerprints=True))
        cluster = stack.enter_context(run_cluster(fsync=True)) if use_postgres else None
        timings = {}
        for count in (record_count,) if quick else (SMALL_RECORD_COUNT, record_count):
            location = cluster.create_database() if cluster else str(directory / f"{count}.db")
            with closing(Store(location, KEY)) as store:
                fill_store(store, predictor, count)
                os.sync()  # otherwise each timed commit would wait for those pages
                with run_server(
                    "--models", "chest", "--records", location, env=build_environment(records_key=KEY)
                ) as client:
                    timings[count] = time_routes(client, store, predictor)
                    if count == record_count:
                        description = f"{count:,} records in {'PostgreSQL' if cluster else 'SQLite'}"
                        measure_deletion_under_load(client, description)
                        measure_export(client, description)
                        if not quick:
                            measure_recording_overhead(client, description, request_count)
        print(f"\nThe records routes, in ms\n  {'':<44}" + "".join(f"{f'{count:,} records':>20}" for count in timings))
        for name in timings[record_count]:
            print(f"  {name:<44}" + "".join(f"{1000 * column[name]:20.1f}" for column in timings.values()))


def fill_store(store, predictor, count):
    """Add `count` copies of one real record, spread over 90 days. Nine in ten have an outcome.

    Only the first `SHEET_ROWS` can be looked up: the others have synthetic hashes, and share their identifier rows
    with their outcomes.
    """
    store.register_tasks(predictor.tasks)
    (traced,) = predictor.trace_files(
        [InputFile.from_bytes("file", make_dicom(load_chest_pixels(), **_TAGS))], PredictOptions()
    ).results
    identifiers = [{"accession": f"A{number}", "study_uid": f"1.2.{number}"} for number in range(SHEET_ROWS)]
    copies = [replace(traced, result=traced.result.model_copy(update=values)) for values in identifiers]
    store.add_results(copies, PredictOptions())
    now_ms = get_time_ms()
    expressions = {
        "identity": "CAST(n * 2654435761 % 4294967296 AS TEXT) || '-synthetic-identity-' || n",
        "time_ms": f"{now_ms} - ({count} - n) * {WINDOW_DAYS * DAY_MS // count}",
        "study_hash": "n * 2654435761 % 4294967296 * 2000000000",
        "accession_hash": "n * 2246822519 % 4294967296 * -2000000000",
        "reported": "n % 10 > 0",
        "wrong": "n % 50 = 1",
        "finished": "n % 10 > 1",
        "tier": "CASE n % 7 WHEN 0 THEN 'high' WHEN 1 THEN 'negative' ELSE 'abstained' END",
        "tier_rank": "CASE n % 7 WHEN 0 THEN 2 WHEN 1 THEN 0 ELSE 1 END",
        "identifier_id": f"n + {SHEET_ROWS}",
    }
    columns = {name: expressions.get(name, f'"{name}"') for name in records.c.keys() if name != "id"}  # noqa: SIM118
    numbers = "WITH RECURSIVE numbers(n) AS (SELECT CAST(1 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n < :n)"
    copy_records = f"""{numbers} INSERT INTO records ("{'", "'.join(columns)}") SELECT {", ".join(columns.values())}
        FROM numbers, (SELECT * FROM records LIMIT 1) AS template"""
    uid_prefix = "1.2.826.0.1.3680043.8.498.12345678901234567890123456789"  # of a realistic length
    copy_identifiers = f"""{numbers} INSERT INTO identifiers (accession, study_uid, patient, instance_uids)
        SELECT 'S' || n, '{uid_prefix}' || n, patient, instance_uids
        FROM numbers, (SELECT * FROM identifiers LIMIT 1) AS template"""
    task = predictor.tasks[0]
    labels = json.dumps(dict.fromkeys(task.get_possible_decisions(), 0))
    add_outcome_rows = f"""INSERT INTO outcomes (time_ms, study_hash, labels, identifier_id)
        SELECT time_ms, study_hash, '{labels}', identifier_id FROM records WHERE reported ORDER BY id"""
    add_links = """INSERT INTO outcome_links (record_id, outcome_id)
        SELECT records.id, outcomes.id FROM outcomes JOIN records USING (identifier_id)"""
    tally_rows = [
        (
            now_ms // DAY_MS - age_days,
            task.version,
            finding,
            tier.value,
            decision,
            truth,
            count // WINDOW_DAYS // 45 + 1,
        )
        for age_days in range(1, WINDOW_DAYS)
        for finding, decisions in task.get_possible_decisions().items()
        for tier in Tier
        for decision in decisions
        for truth in ("", *decisions[:2])
    ]
    with store.database.begin_write() as connection:
        indexes = [*records.indexes, *outcomes.indexes, *outcome_links.indexes]
        for index in indexes:  # building an index afterwards is much faster than updating it
            index.drop(connection)
        if store.database.path:
            connection.exec_driver_sql("PRAGMA cache_size = -200000")
        for statement in (copy_records, copy_identifiers):
            connection.execute(text(statement), {"n": count - SHEET_ROWS})
        connection.exec_driver_sql(add_outcome_rows)
        for index in indexes:
            index.create(connection)
        connection.exec_driver_sql(add_links)
        connection.execute(insert(tallies), [dict(zip(tallies.c.keys(), row, strict=True)) for row in tally_rows])
        if not store.database.path:  # autovacuum does this in a store that grows at a normal rate
            connection.execute(text("ANALYZE"))


def make_new_study(template):
    """Return the DICOM file `template` with unused identifiers, since a resend would store nothing."""
    return template.replace(b"99999999", b"%d" % next(_study_numbers), len(_TAGS))


def measure_deletion_under_load(client, description):
    """Print the status codes and latencies of predictions that overlap a deletion, and of those that do not."""
    template = make_dicom(load_chest_pixels(), **_TAGS)
    predictions = []  # start time, end time and status
    deletions = []  # start time and end time, which includes the erasure
    stopped = threading.Event()

    def send_predictions():
        while not stopped.is_set():
            start = time.perf_counter()
            status, _ = post(client.base_url.port, make_new_study(template))
            predictions.append((start, time.perf_counter(), status))

    post_successfully(client.base_url.port, make_new_study(template))  # warm-up
    with ThreadPoolExecutor(LOAD_CLIENT_COUNT) as pool:
        futures = [pool.submit(send_predictions) for _ in range(LOAD_CLIENT_COUNT)]
        try:
            for number in range(DELETION_COUNT):
                time.sleep(1)
                start = time.perf_counter()
                response = client.delete("/records", params={"accession": f"A{100 + number}"}).raise_for_status()
                assert response.json()["records"] == 1
                while client.get("/erasures").json()["pending"]:
                    time.sleep(0.1)
                deletions.append((start, time.perf_counter()))
        finally:
            stopped.set()
        for future in futures:
            future.result()

    latencies_ms = {True: [], False: []}
    for start, end, _ in predictions:
        overlaps = any(start < deletion_end and deletion_start < end for deletion_start, deletion_end in deletions)
        latencies_ms[overlaps].append(1000 * (end - start))
    print(f"\n{DELETION_COUNT} deletions of one study from {description}, while {LOAD_CLIENT_COUNT} clients predict")
    print(f"  Slowest deletion, with its erasure: {1000 * max(end - start for start, end in deletions):.0f} ms")
    print(f"  Status codes of the predictions: {dict(Counter(status for *_, status in predictions))}")
    for overlaps, name in ((False, "Between deletions"), (True, "During a deletion")):
        values = latencies_ms[overlaps]
        print(f"  {name}: {len(values)} predictions, median {statistics.median(values):.0f}, max {max(values):.0f} ms")
    delay_ms = max(latencies_ms[True]) - statistics.median(latencies_ms[False])
    print(f"  Slowest prediction during a deletion, minus the median between them: {delay_ms:+.0f} ms", flush=True)


def measure_export(client, description):
    """Print the export's speed and the server's memory meanwhile. It stops after `EXPORT_TIMEOUT_S`."""
    measure_server_memory = partial(measure_memory_mb, client.process.pid)
    initial_mb = measure_server_memory()
    row_count = -1  # the header
    start = time.perf_counter()
    with sample_in_background(measure_server_memory) as samples_mb, client.stream("GET", "/records/export") as response:
        for chunk in response.raise_for_status().iter_bytes():
            row_count += chunk.count(b"\n")
            if time.perf_counter() - start > EXPORT_TIMEOUT_S:
                break
    print(f"\nExport of {description}: {row_count:,} rows in {time.perf_counter() - start:.1f} s")
    samples_mb = samples_mb or [measure_server_memory()]
    first_half_mb = max(samples_mb[: len(samples_mb) // 2 + 1])
    print(
        f"  Server memory: {initial_mb:.0f} MB before; peak {first_half_mb:.0f} halfway, {max(samples_mb):.0f} in all"
    )


def measure_recording_overhead(recording_client, description, request_count):
    """Print the latency and throughput of a server without records, and of the server of `recording_client`."""
    template = make_dicom(make_enlarged_radiograph(2500, 2048), BitsStored=12, **_TAGS)

    def send_one(port):
        post_successfully(port, make_new_study(template))

    def send_burst(port):
        with ThreadPoolExecutor(BURST_CLIENT_COUNT) as pool:
            list(pool.map(send_one, [port] * request_count))

    with run_server("--models", "chest") as plain_client:
        ports = {"without": plain_client.base_url.port, "with": recording_client.base_url.port}
        latency_s = time_interleaved(
            {name: partial(send_one, port) for name, port in ports.items()}, 8, request_count // 10 + 1
        )
        stage_times = [line["ms"] for line in read_audit_entries(recording_client)]
        storing_ms = statistics.median(stages["records"] for stages in stage_times if "records" in stages)
        burst_s = time_interleaved({name: partial(send_burst, port) for name, port in ports.items()}, 1, 2)
    print(f"\nA 2500x2048 radiograph over HTTP, without records and with {description}")
    without_ms, with_ms = (1000 * latency_s[name] for name in ports)
    print(f"  Alone: {without_ms:.1f} and {with_ms:.1f} ms, {with_ms - without_ms:+.1f} ms", end="")
    print(f"; the audit line gives {storing_ms:.1f} ms for storing")
    before, after = (request_count / burst_s[name] for name in ports)
    print(f"  {BURST_CLIENT_COUNT} clients: {before:.1f} and {after:.1f} a second, {after / before - 1:+.1%}")


def time_routes(client, store, predictor):
    """Return the median seconds of each route. Each outcome changes a label, since it would not be stored otherwise."""
    labels = itertools.cycle((1, 0))
    finding = predictor.tasks[0].card.network.findings[0]

    def get(path):
        client.get(path).raise_for_status()

    def post_json():
        body = json.dumps([{"accession": "A0", "labels": {finding: next(labels)}}])
        client.post("/outcomes", content=body).raise_for_status()

    def post_sheet():
        label = next(labels)
        body = "\n".join([f"accession,{finding}", *(f"A{number},{label}" for number in range(1, SHEET_ROWS))])
        client.post("/outcomes", content=body).raise_for_status()

    last_id = read_record_page(store, RecordQuery(status="awaiting", limit=1000)).records[-1].id
    calls = {
        "GET /records, a page of the worklist": partial(get, "/records?status=unfinished"),
        "  a page of those with no outcome": partial(get, "/records?status=awaiting"),
        "  a page among the negatives": partial(get, f"/records?status=awaiting&after=0-{last_id}"),
        "  a page of wrong answers": partial(get, "/records?status=wrong"),
        "  one accession number": partial(get, "/records?accession=A7"),
        "  a search with one match": partial(get, "/records?search=A777"),
        "  a search that most records match": partial(get, "/records?search=3680043"),
        "GET /records/counts": partial(get, "/records/counts"),
        "GET /metrics": partial(get, "/metrics"),
        "GET /rates": partial(get, "/rates"),
        "POST /outcomes, one as JSON": post_json,
        f"  a sheet of {SHEET_ROWS:,} rows": post_sheet,
        "In Python: a page of the worklist": partial(read_record_page, store, RecordQuery(status="awaiting")),
        "  the rates": RatesCache(store, predictor.tasks).refresh,
        "  one outcome": lambda: add_outcomes(store, [Outcome("A0", None, {finding: next(labels)})]),
    }
    timings = time_interleaved(calls, rounds=1, calls=5)
    timings["DELETE /records, one study"] = measure_seconds(
        lambda: client.delete("/records?accession=A7").raise_for_status()
    )
    return timings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.records", description=__doc__)
    parser.add_argument(
        "--records", type=int, default=LARGE_RECORD_COUNT, help=f"in the larger store; more than {SMALL_RECORD_COUNT}"
    )
    parser.add_argument("--requests", type=int, default=48, help="in each burst")
    parser.add_argument("--postgres", action="store_true")
    parser.add_argument("--quick", action="store_true", help="only the larger store's routes, deletion and export")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(
            Path(temporary_directory), "cpu", arguments.records, arguments.requests, arguments.postgres, arguments.quick
        )
