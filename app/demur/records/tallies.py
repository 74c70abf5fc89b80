"""The verdict and worklist counts, which give the error rates and the backlog without reading the records."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

from sqlalchemy import Connection, Table, func, select, text

from demur.labels.vocabulary import Label
from demur.records.record import Progress, classify_progress, derive_truth, parse_verdicts
from demur.records.schema import DAY_MS, models, tallies, worklist_counts
from demur.records.tiers import Tier


class VerdictCount(NamedTuple):
    model: str
    version: str
    finding: str
    tier: str
    decision: str
    truth: str  # empty where there is no outcome
    verdict_count: int


class _CountTable:
    """The statements that change a table whose columns are its primary key and then `count`."""

    def __init__(self, table: Table) -> None:
        self._names = table.c.keys()
        keys = self._names[:-1]
        self._upsert = text(
            f"INSERT INTO {table.name} ({', '.join(self._names)}) VALUES (:{', :'.join(self._names)}) "
            f"ON CONFLICT ({', '.join(keys)}) DO UPDATE SET count = {table.name}.count + excluded.count"
        )
        conditions = " AND ".join(f"{name} = :{name}" for name in keys)
        self._delete_if_zero = text(f"DELETE FROM {table.name} WHERE {conditions} AND count = 0")

    def apply_deltas(self, connection: Connection, deltas: Mapping[tuple[Any, ...], int]) -> None:
        rows = [dict(zip(self._names, (*key, delta), strict=True)) for key, delta in deltas.items() if delta]
        if rows:
            connection.execute(self._upsert, rows)
        if decremented := [row for row in rows if row["count"] < 0]:
            connection.execute(self._delete_if_zero, decremented)


_TALLIES = _CountTable(tallies)
_WORKLIST_COUNTS = _CountTable(worklist_counts)


class TallyChanges:
    """Collects changes to the tables `tallies` and `worklist_counts`, so that one statement writes each."""

    def __init__(self) -> None:
        self._verdict_deltas = Counter[tuple[Any, ...]]()
        self._worklist_deltas = Counter[tuple[Any, ...]]()

    def add(self, record: Mapping[Any, Any], labels: Mapping[str, Label], delta: int = 1) -> None:
        """Count `record`, a row of `records`, and its verdicts `delta` times under `labels`, if the record counts."""
        if not record["counted"]:
            return
        day = record["time_ms"] // DAY_MS
        tier = record["tier"]
        verdicts = parse_verdicts(record["verdicts"])
        self._worklist_deltas[tier, classify_progress(verdicts, labels)] += delta
        for verdict in verdicts:
            truth = derive_truth(verdict.finding, labels.get(verdict.finding))
            key = (day, record["version"], verdict.finding, tier, verdict.counted_decision, truth)
            self._verdict_deltas[key] += delta

    def write(self, connection: Connection) -> None:
        _TALLIES.apply_deltas(connection, self._verdict_deltas)
        _WORKLIST_COUNTS.apply_deltas(connection, self._worklist_deltas)


def read_worklist_counts(connection: Connection) -> dict[Tier, dict[Progress, int]]:
    """Return the number of counted records for every tier and progress."""
    counts = {tier: dict.fromkeys(get_args(Progress), 0) for tier in Tier}
    for tier, progress, count in connection.execute(select(worklist_counts)):
        counts[Tier(tier)][progress] = count
    return counts


def read_verdict_counts(connection: Connection, first_day: int) -> list[VerdictCount]:
    """Return the verdict counts since `first_day`, in days since the Unix epoch."""
    groups = (models.c.name, tallies.c.version, tallies.c.finding, tallies.c.tier, tallies.c.decision, tallies.c.truth)
    query = (
        select(*groups, func.sum(tallies.c["count"]))
        .join_from(tallies, models, models.c.version == tallies.c.version)
        .where(tallies.c.day >= first_day)
        .group_by(*groups)
    )
    return [VerdictCount(*row) for row in connection.execute(query) if row[-1]]
