"""Expiry of old records, guarded against a system clock that jumps."""

import json
import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from datetime import date, timedelta

from sqlalchemy import Connection, func, select

from demur.errors import StoreError
from demur.records import schema
from demur.records.deletion import HAS_NO_CANDIDATE, IS_UNLINKED, remove_outcomes, remove_records
from demur.records.erasure import WRITER_PAUSE_S, prune_erased_identifiers
from demur.records.schema import DAY_MS, get_property, outcomes, records, set_property
from demur.records.store import Store

MAX_DOWNTIME_DAYS = 31  # a longer gap at startup, or one longer than the retention period, counts as a clock jump
MAX_DRIFT_DAYS = 1  # between the system clock and the monotonic clock, while the service runs
_BATCH_SIZE = 100  # rows in one transaction; predictions are stored between two
_CLOCK_PROPERTY = "retention_clock"
_logger = logging.getLogger("demur")


@dataclass(frozen=True)
class _ClockState:
    trusted_ms: int
    disputed_since_ms: int | None = None  # the trusted time at which the system clock began to disagree


class Retention:
    """Deletes records after `days` days, or never if `days` is None.

    The store keeps a trusted time, which normally is the system time. When the system clock jumps, the trusted time
    advances only with the service's running time. The new clock is accepted after `days` days of that, by when every
    record from before the jump has expired anyway.
    """

    def __init__(self, store: Store, days: int | None) -> None:
        """Check the clock at once, before a record with a wrong time can be stored."""
        self._store = store
        self._days = days
        self._offset_ms: int | None = None  # the trusted time minus the monotonic time
        self._update_trusted_time()

    def expire(self) -> None:
        """Delete the records of the days (UTC) that ended `days` days ago, with their outcomes, and log the counts.

        Outcomes of that age that fit no record are deleted too. A `StoreError` is logged; the next call retries.
        """
        try:
            trusted_ms = self._update_trusted_time()
            if self._days:
                self._delete_before(trusted_ms // DAY_MS - self._days)
            self._repeat_in_transactions(prune_erased_identifiers)
        except StoreError as error:
            _logger.warning("Expiry failed, and will be retried. %s", error)

    def _delete_before(self, first_day: int) -> None:
        record_count = 0
        outcome_count = 0

        def delete_records(connection: Connection) -> int:
            nonlocal record_count, outcome_count
            query = select(records.c.id).where(records.c.time_ms < first_day * DAY_MS).order_by(records.c.time_ms)
            counts = remove_records(connection, connection.scalars(query.limit(_BATCH_SIZE)).all())
            record_count += counts.records
            outcome_count += counts.outcomes
            return counts.records

        def delete_outcomes(connection: Connection) -> int:
            nonlocal outcome_count
            query = select(outcomes).where(outcomes.c.time_ms < first_day * DAY_MS, IS_UNLINKED, HAS_NO_CANDIDATE)
            rows = connection.execute(query.limit(_BATCH_SIZE)).all()
            remove_outcomes(connection, rows)
            outcome_count += len(rows)
            return len(rows)

        try:
            self._repeat_in_transactions(delete_records)
            self._repeat_in_transactions(delete_outcomes)
        finally:
            if record_count or outcome_count:
                cutoff = date(1970, 1, 1) + timedelta(days=first_day)
                _logger.info("Expired %d records and %d outcomes from before %s", record_count, outcome_count, cutoff)

    def _repeat_in_transactions(self, delete_batch: Callable[[Connection], int]) -> None:
        """Call `delete_batch` in one write transaction after another, until it returns 0."""
        while True:
            with self._store.database.begin_write() as connection:
                if not delete_batch(connection):
                    return
            time.sleep(WRITER_PAUSE_S)

    def _update_trusted_time(self) -> int:
        """Compare the system clock with the store's history, and return the time to expire by."""
        with self._store.database.begin_write() as connection:
            system_ms = schema.get_time_ms()
            monotonic_ms = round(1000 * time.monotonic())
            state = _read_clock_state(connection, system_ms)
            expected_ms = state.trusted_ms
            tolerance_days = MAX_DRIFT_DAYS
            if self._offset_ms is not None:
                expected_ms = max(expected_ms, monotonic_ms + self._offset_ms)
            elif state.disputed_since_ms is None:
                tolerance_days = min(self._days or MAX_DOWNTIME_DAYS, MAX_DOWNTIME_DAYS)
            disputed_since_ms = state.disputed_since_ms or expected_ms
            is_plausible = abs(system_ms - expected_ms) <= tolerance_days * DAY_MS
            has_persisted = expected_ms - disputed_since_ms > (self._days or MAX_DOWNTIME_DAYS) * DAY_MS
            if is_plausible or has_persisted:
                state = _ClockState(system_ms)
            else:
                state = _ClockState(expected_ms, disputed_since_ms)
            set_property(connection, _CLOCK_PROPERTY, json.dumps(asdict(state)))
        self._offset_ms = state.trusted_ms - monotonic_ms
        if self._days and state.disputed_since_ms is not None:
            _logger.warning(
                "The system clock differs from the records store's history by %+.0f days. Check the clock. "
                "Records expire by the service's running time, not by this clock.",
                (system_ms - expected_ms) / DAY_MS,
            )
        return min(state.trusted_ms, system_ms)


def _read_clock_state(connection: Connection, system_ms: int) -> _ClockState:
    """Return the stored state. A store that has none trusts the time of its newest record."""
    if stored := get_property(connection, _CLOCK_PROPERTY):
        return _ClockState(**json.loads(stored))
    return _ClockState(connection.scalar(select(func.max(records.c.time_ms))) or system_ms)
