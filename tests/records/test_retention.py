"""Expiry, under a system clock and a monotonic clock that the tests set."""

import io
import logging
import re
import time
from types import SimpleNamespace

import pytest

from demur.records import retention, schema
from demur.records.outcomes import Outcome, add_outcomes
from demur.records.retention import Retention
from demur.records.schema import DAY_MS
from tests.records.trial import add_studies, get_verdict_counts, read_records, read_store_bytes


@pytest.fixture
def clock(monkeypatch):
    """`elapsed_days` moves both clocks. `error_days` moves only the system clock."""
    state = SimpleNamespace(elapsed_days=0, error_days=0)
    start_ms = schema.get_time_ms()
    monkeypatch.setattr(schema, "get_time_ms", lambda: start_ms + (state.elapsed_days + state.error_days) * DAY_MS)
    fake_time = SimpleNamespace(monotonic=lambda: state.elapsed_days * 86_400, sleep=time.sleep)
    monkeypatch.setattr(retention, "time", fake_time)
    return state


@pytest.fixture
def log():
    """The output of the service's logger."""
    logger = logging.getLogger("demur")
    handler = logging.StreamHandler(io.StringIO())
    previous_level = logger.level
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    yield handler.stream
    logger.removeHandler(handler)
    logger.setLevel(previous_level)


def list_accessions(store):
    return [record.accession for record in read_records(store)]


def test_old_records_leave_the_rates_and_then_the_store_with_a_log_line(store, location, recorder, clock, log):
    policy = Retention(store, 100)
    for study, age_days in ((1001, 101), (1002, 100), (1003, 90), (1004, 89)):
        clock.elapsed_days = 101 - age_days
        add_studies(store, recorder, study)
        add_outcomes(store, [Outcome(f"A{number}", None, {"edema": 0}) for number in (study, study + 3, study + 1000)])
    clock.elapsed_days = 101
    assert get_verdict_counts(store) == {("negative", "negative"): 1}
    policy.expire()
    assert "Expired 1 records and 2 outcomes" in log.getvalue()
    assert list_accessions(store) == ["A1004", "A1003", "A1002"]
    assert {record.status for record in read_records(store)} == {"reported"}
    assert store.eraser.erase_within(60)
    content = read_store_bytes(location)
    assert b"A2002" in content
    assert not re.search(rb"A[12]001", content)


@pytest.mark.parametrize(("jump_days", "is_running"), [(3650, True), (3650, False), (20, True)])
def test_forward_clock_jump_expires_nothing_and_is_logged(store, recorder, clock, log, jump_days, is_running):
    policy = Retention(store, 30)
    add_studies(store, recorder, 1)
    clock.elapsed_days = 15
    policy.expire()
    clock.error_days = jump_days
    policy = policy if is_running else Retention(store, 30)
    add_studies(store, recorder, 2)  # a record with the wrong time is no evidence for the clock
    policy.expire()
    Retention(store, 30).expire()  # nor is a restart
    assert list_accessions(store) == ["A2", "A1"]
    assert f"history by +{jump_days} days" in log.getvalue()

    clock.error_days = 0
    clock.elapsed_days = 32
    policy.expire()
    assert list_accessions(store) == ["A2"]


def test_clock_after_a_long_downtime_is_accepted_after_one_retention_period(store, recorder, clock):
    add_studies(store, recorder, 1)
    clock.elapsed_days = 400
    policy = Retention(store, 30)
    add_studies(store, recorder, 2)
    policy.expire()
    assert list_accessions(store) == ["A2", "A1"]
    clock.elapsed_days = 431
    add_studies(store, recorder, 3)
    policy.expire()
    assert list_accessions(store) == ["A3"]


def test_outcome_expires_with_its_study_and_never_passes_to_a_later_one(store, recorder, clock):
    policy = Retention(store, 30)
    add_studies(store, recorder, 1)
    clock.elapsed_days = 29
    add_outcomes(store, [Outcome("A1", None, {"edema": 1})])
    clock.elapsed_days = 32
    policy.expire()
    add_studies(store, recorder, 1)
    assert [record.labels for record in read_records(store)] == [{}]
