"""The part of migration 0002 that needs the stored cards and the service's logic: it derives what format 0001 lacks.

`demur-train` reads an unmigrated store through `FormatUpgrader` too, so both formats give the same cases.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import Connection, Select, bindparam, select, update

from demur.bundles.loading import read_card
from demur.labels.vocabulary import Label
from demur.records.database import Database
from demur.records.links import SELECT_RECORD_SUMMARY, relink_outcomes
from demur.records.record import StoredVerdict, classify_tier, parse_verdicts
from demur.records.schema import get_property, models, outcomes, records, set_property
from demur.records.tallies import TallyChanges
from demur.records.tiers import Tier
from demur.schemas.results import ABSTAIN, TRIAGE, FlatVerdict, Reason
from demur.tasks.priority import compute_verdicts_priority
from demur.tasks.serialization import list_card_findings

# Each property holds the last id that its step has processed. The migration sets both.
_RECOUNT_PROPERTY = "recount_after_id"
_RELINK_PROPERTY = "relink_after_id"
_BATCH_SIZE = 2000
_ABNORMAL = "abnormal"  # a network output, whose name release 0.2.0 matched before the synonym of triage


class FormatUpgrader:
    """Converts the verdicts and labels of format 0001."""

    def __init__(self, connection: Connection, store_name: str, urgent_findings: Collection[str]) -> None:
        rows = connection.execute(select(models))
        self._findings = {row.version: list_card_findings(read_card(row.card, store_name)) for row in rows}
        self._urgent_findings = urgent_findings
        self._has_abnormal_finding = any(_ABNORMAL in findings.grades for findings in self._findings.values())

    def upgrade_verdicts(self, record: Any) -> list[StoredVerdict]:
        """Return the verdicts of `record`, and one without a probability for each finding that it did not flag."""
        verdicts = parse_verdicts(record.verdicts)
        stored_findings = {verdict.finding for verdict in verdicts}
        additions = [
            StoredVerdict(finding, ABSTAIN, None, Reason.NOT_VALIDATED, rules_out=False, not_excluded=True)
            for finding in self._findings[record.version].rule_in_only
            if finding not in stored_findings
        ]
        return sorted(verdicts + additions, key=lambda verdict: verdict.finding == TRIAGE)

    def derive_tier(self, record: Any, is_sampled: bool) -> Tier:
        verdicts = parse_verdicts(record.verdicts)
        grades = self._findings[record.version].grades
        flat_verdicts = [
            FlatVerdict(finding, decision, None, grades=dict.fromkeys(grades.get(finding, ()), 0.0))
            for finding, decision, *_ in verdicts
        ]
        return classify_tier(verdicts, compute_verdicts_priority(flat_verdicts, self._urgent_findings), is_sampled)

    def upgrade_labels(self, labels: Mapping[str, Label | None]) -> dict[str, Label | None]:
        """Rename `abnormal` to `triage`, unless `labels` has both or a model answers a finding of that name."""
        if TRIAGE in labels or self._has_abnormal_finding:
            return dict(labels)
        return {TRIAGE if finding == _ABNORMAL else finding: label for finding, label in labels.items()}


def finish_upgrade(database: Database, urgent_findings: Collection[str]) -> None:
    """Convert and count the records that the migration has marked, then convert and match their outcomes."""
    with database.begin_read() as connection:
        if get_property(connection, _RELINK_PROPERTY) is None:
            return
        upgrader = FormatUpgrader(connection, database.name, urgent_findings)
    _run_step(database, upgrader, _RECOUNT_PROPERTY, SELECT_RECORD_SUMMARY, _upgrade_records)
    _run_step(database, upgrader, _RELINK_PROPERTY, select(outcomes), _upgrade_outcomes)


def _run_step(
    database: Database,
    upgrader: FormatUpgrader,
    property_name: str,
    query: Select[*tuple[Any, ...]],
    upgrade_rows: Callable[[Connection, FormatUpgrader, Sequence[Any]], None],
) -> None:
    """Pass the rows of `query` to `upgrade_rows`. Each batch stores its position, so an interrupted run resumes."""
    id_column = query.selected_columns.id
    while True:
        with database.begin_write() as connection:
            last_id = get_property(connection, property_name)
            if last_id is None:
                return
            rows = connection.execute(
                query.where(id_column > int(last_id)).order_by(id_column).limit(_BATCH_SIZE)
            ).all()
            if rows:
                upgrade_rows(connection, upgrader, rows)
            set_property(connection, property_name, str(rows[-1].id) if rows else None)


def _upgrade_records(connection: Connection, upgrader: FormatUpgrader, rows: Sequence[Any]) -> None:
    tally_changes = TallyChanges()
    changes = []
    for row in rows:
        tier = upgrader.derive_tier(row, is_sampled=row.tier == Tier.SAMPLED)
        columns = {"tier": tier.value, "tier_rank": tier.rank, "verdicts": upgrader.upgrade_verdicts(row)}
        changes.append({"record_id": row.id, **columns})
        tally_changes.add(row._asdict() | columns, {})
    connection.execute(update(records).where(records.c.id == bindparam("record_id")), changes)
    tally_changes.write(connection)


def _upgrade_outcomes(connection: Connection, upgrader: FormatUpgrader, rows: Sequence[Any]) -> None:
    changes = [
        {"outcome_id": row.id, "labels": labels}
        for row in rows
        if (labels := upgrader.upgrade_labels(row.labels)) != row.labels
    ]
    if changes:
        connection.execute(update(outcomes).where(outcomes.c.id == bindparam("outcome_id")), changes)
    relink_outcomes(connection, rows)
