"""All served records with their labels as CSV, read in batches so that memory does not grow with the store."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from sqlalchemy import Connection, select, text

from demur.bundles.loading import read_card
from demur.exporters.tables import format_csv
from demur.records.identifiers import read_identifiers
from demur.records.links import SELECT_RECORD_SUMMARY, read_history
from demur.records.record import classify_progress, merge_labels, parse_verdicts
from demur.records.schema import models, records, to_datetime
from demur.records.store import Store
from demur.records.tiers import Tier
from demur.tasks.serialization import list_card_findings

_BATCH_SIZE = 1000
_RECORD_COLUMNS = (
    *("id", "time", "accession", "study_uid", "model", "version"),
    *("priority", "tier", "progress", "superseded", "complete"),
)
_VERDICT_SUFFIXES = ("decision", "probability", "reason", "label")
_SELECT_LABELLED_FINDINGS = {
    "sqlite": text("SELECT DISTINCT entry.key FROM outcomes, json_each(outcomes.labels) AS entry"),
    "postgresql": text("SELECT DISTINCT json_object_keys(labels) FROM outcomes"),
}


class RecordExport:
    """A table with one row for each record, oldest first, and a group of columns for each finding."""

    def __init__(self, store: Store) -> None:
        """Determine the columns. It raises `StoreError` here, before a response has begun, if the store is down."""
        self._database = store.database
        self.record_count = 0  # exported so far
        with self._database.begin_read() as connection:
            model_rows = connection.execute(select(models).order_by(models.c.name, models.c.version)).all()
            labelled_findings = sorted(connection.scalars(_SELECT_LABELLED_FINDINGS[connection.dialect.name]))
        self._model_names = {row.version: row.name for row in model_rows}
        cards = [read_card(row.card, self._database.name) for row in model_rows]
        answered_findings = [finding for card in cards for finding in list_card_findings(card).grades]
        finding_columns = [f"{finding}_{suffix}" for finding in answered_findings for suffix in _VERDICT_SUFFIXES]
        finding_columns += [f"{finding}_label" for finding in labelled_findings]
        self._columns = [*_RECORD_COLUMNS, *dict.fromkeys(finding_columns), "history"]

    def iter_csv_chunks(self) -> Iterator[str]:
        """Yield the header and then the rows. Each batch is its own transaction, so a slow client delays no erasure."""
        yield format_csv([], self._columns)
        query = SELECT_RECORD_SUMMARY.where(records.c.shadow_of.is_(None)).order_by(records.c.id).limit(_BATCH_SIZE)
        last_id = 0
        while True:
            with self._database.begin_read() as connection:
                rows = connection.execute(query.where(records.c.id > last_id)).all()
                csv_rows = list(self._build_csv_rows(connection, rows))
            if not rows:
                return
            last_id = rows[-1].id
            self.record_count += len(rows)
            yield format_csv(csv_rows, self._columns, header=False)

    def _build_csv_rows(self, connection: Connection, rows: Sequence[Any]) -> Iterator[dict[str, Any]]:
        history = read_history(connection, [row.id for row in rows])
        entries = read_identifiers(connection, rows)
        empty_cells = dict.fromkeys(self._columns)
        for row in rows:
            study = entries[row.id].study
            labels = merge_labels(change.labels for change in history[row.id])
            verdicts = parse_verdicts(row.verdicts)
            cells = empty_cells | {
                "id": row.id,
                "time": _format_time(row.time_ms),
                "accession": _protect_leading_zeros(study.accession),
                "study_uid": study.study_uid,
                "model": self._model_names.get(row.version),
                "version": row.version,
                "priority": Tier(row.tier).priority,
                "tier": row.tier,
                "progress": classify_progress(verdicts, labels),
                "superseded": not row.counted,
                "complete": row.complete,
                "history": _format_history(history[row.id]),
            }
            for verdict in verdicts:
                cells[f"{verdict.finding}_decision"] = verdict.decision
                cells[f"{verdict.finding}_probability"] = verdict.probability
                cells[f"{verdict.finding}_reason"] = verdict.reason
            yield cells | {f"{finding}_label": label for finding, label in labels.items()}


def _protect_leading_zeros(accession: str | None) -> str | None:
    """Prefix an apostrophe, which `read_sheet` removes. Excel would save 007001 as 7001, which may be another study."""
    return f"'{accession}" if accession and re.fullmatch(r"0\d+", accession) else accession


def _format_time(time_ms: int) -> str:
    return to_datetime(time_ms).isoformat(timespec="seconds")


def _format_history(changes: Sequence[Any]) -> str | None:
    entries = [
        {"time": _format_time(change.time_ms), "key": change.key, "source": change.source, "labels": change.labels}
        for change in changes
    ]
    return json.dumps(entries) if entries else None
