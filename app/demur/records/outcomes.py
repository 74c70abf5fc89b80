"""Storing outcomes, and resolving those that fit several patients."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from sqlalchemy import Connection, exists, func, insert, select, update

from demur.errors import Code, InputError
from demur.labels.cells import format_row_name
from demur.labels.matching import StudyDescriptor, StudyMatch
from demur.labels.vocabulary import Label
from demur.records import schema
from demur.records.conflicts import ConflictError, LabelConflict, NormalWithFindings, OutcomeRow, OutcomeState, Reading
from demur.records.database import fetch_rows_in
from demur.records.deletion import remove_outcomes
from demur.records.erasure import erase_identifiers
from demur.records.identifiers import Identifiers, insert_identifiers
from demur.records.links import StudyReference, load_study_index, read_history, read_references, relink_outcomes
from demur.records.schema import HAS_CONFLICT, outcome_links, outcomes, records
from demur.records.store import Store, read_study

ConflictPolicy = Literal["replace", "keep"]


@dataclass(frozen=True)
class Outcome:
    """What a reader found in the study with `accession`, `study_uid` or both, or in that of record `record_id`."""

    accession: str | None
    study_uid: str | None
    labels: Mapping[str, Label | None]  # None withdraws a label
    record_id: int | None = None
    row: int = 1  # in the request
    worksheet: str | None = None  # only where a workbook has several
    version: int | None = None  # the `outcome_version` that the sender saw

    @property
    def row_name(self) -> str:
        return format_row_name(self.row, self.worksheet)


@dataclass(frozen=True)
class OutcomeCounts:
    stored: int
    unchanged: int
    unmatched: int  # of both kinds: those whose study has no record yet


@dataclass(frozen=True)
class OutcomeReport:
    counts: OutcomeCounts
    replaced: list[LabelConflict]  # stored labels that were overwritten
    conflicts: list[LabelConflict]  # sent labels that were not stored
    unmatched_rows: list[OutcomeRow]
    normal_with_findings: list[NormalWithFindings]


@dataclass(frozen=True)
class _MatchedOutcome:
    outcome: Outcome
    reference: StudyReference
    record_id: int | None  # the named record, else the study's newest; None if it has none
    states: Sequence[OutcomeState]  # of each record that it applies to, with that of `record_id` first

    def describe_row(self) -> OutcomeRow:
        outcome = self.outcome
        study = self.reference.descriptor
        return OutcomeRow(
            row=outcome.row, worksheet=outcome.worksheet, accession=study.accession, study_uid=study.study_uid
        )

    def describe_conflicts(self, readings: Mapping[str, Reading]) -> Iterator[LabelConflict]:
        for finding, reading in readings.items():
            yield LabelConflict(
                **dict(self.describe_row()),
                record_id=self.record_id,
                version=self.states[0].version,
                finding=finding,
                sent=self.outcome.labels[finding],
                current=reading,
            )

    def find_contradicted(self) -> dict[str, Reading]:
        """Return by finding the stored readings that the outcome would change."""
        return dict(pair for state in reversed(self.states) for pair in state.find_contradicted(self.outcome.labels))


def build_outcome_error(detail: str) -> InputError:
    return InputError(Code.INVALID_OUTCOME, f"{detail} Nothing was stored.")


def add_outcomes(
    store: Store,
    new_outcomes: Sequence[Outcome],
    key: str | None = None,
    *,
    source: Literal["json", "sheet"] = "json",
    on_conflict: ConflictPolicy = "replace",
) -> OutcomeReport:
    """Store `new_outcomes` in one transaction, except those that change no label. `key` names the sender's API key.

    A label that contradicts a stored one replaces it if its outcome names the current version, or names none and
    `on_conflict` is `replace`. Otherwise it is left out if `on_conflict` is `keep`.

    Raises `ConflictError` in the remaining case, an outdated version, and `InputError` if a row is ambiguous or
    contradicts itself or another row. Nothing is stored then.
    """
    with store.database.begin_write() as connection:
        references = [store.build_reference(_describe_study(connection, outcome)) for outcome in new_outcomes]
        index = load_study_index(connection, references)
        matches = [index.match(reference.descriptor) for reference in references]
        _check_consistency(new_outcomes, matches)
        entries = _load_states(connection, new_outcomes, references, matches)
        contradicted = [entry.find_contradicted() for entry in entries]
        is_blocked = [
            on_conflict == "keep" if entry.outcome.version is None else entry.outcome.version != entry.states[0].version
            for entry in entries
        ]
        rows = list(zip(entries, contradicted, is_blocked, strict=True))
        if on_conflict == "replace" and (conflicts := _list_conflicts(rows, blocked=True)):
            raise ConflictError(conflicts)

        changes = []
        for entry, readings, blocked in rows:
            labels = {name: label for name, label in entry.outcome.labels.items() if not (blocked and name in readings)}
            if any(state.is_changed_by(labels) for state in entry.states):
                changes.append((labels, entry.reference))
                for state in entry.states:
                    state.pending_labels.update(labels)
                    state.version += 1
        if changes:
            relink_outcomes(connection, _insert_outcomes(connection, changes, key, source), index)
    unmatched_rows = [entry.describe_row() for entry in entries if entry.record_id is None]
    return OutcomeReport(
        counts=OutcomeCounts(len(changes), len(new_outcomes) - len(changes), len(unmatched_rows)),
        replaced=[conflict for conflict in _list_conflicts(rows, blocked=False) if conflict.current.label is not None],
        conflicts=_list_conflicts(rows, blocked=True),
        unmatched_rows=unmatched_rows,
        normal_with_findings=[
            NormalWithFindings(**dict(entry.describe_row()), findings=findings)
            for entry in entries
            if (findings := entry.states[0].list_findings_contradicting_normal())
        ],
    )


def assign_outcome(store: Store, outcome_id: int, record_id: int) -> None:
    """Apply the unresolved outcome `outcome_id` to the study of record `record_id`, which must be one that it fits.

    The outcome keeps its time and its position in the history, so it replaces no later label.
    """
    with store.database.begin_write() as connection:
        row = _read_unresolved(connection, outcome_id)
        old_reference = read_references(connection, [row])[outcome_id]
        match = load_study_index(connection, [old_reference]).match(old_reference.descriptor)
        if record_id not in (*match.items, *match.candidates):
            raise build_outcome_error(f"Record {record_id} is not among the candidates of outcome {outcome_id}.")
        reference = store.build_reference(read_study(connection, record_id))
        (identifier_id,) = insert_identifiers(connection, [Identifiers(reference.descriptor)])
        erase_identifiers(connection, [row.identifier_id])
        statement = update(outcomes).where(outcomes.c.id == outcome_id)
        statement = statement.values(
            identifier_id=identifier_id, study_hash=reference.study_hash, accession_hash=reference.accession_hash
        )
        relink_outcomes(connection, connection.execute(statement.returning(outcomes)).all())


def discard_outcome(store: Store, outcome_id: int) -> None:
    """Delete the unresolved outcome `outcome_id`."""
    with store.database.begin_write() as connection:
        remove_outcomes(connection, [_read_unresolved(connection, outcome_id)])


def _read_unresolved(connection: Connection, outcome_id: int) -> Any:
    row = connection.execute(select(outcomes).where(outcomes.c.id == outcome_id, HAS_CONFLICT)).first()
    if row is None:
        raise InputError(
            Code.NOT_FOUND, f"Outcome {outcome_id} is not unresolved. Another reader may have resolved it."
        )
    return row


def _describe_study(connection: Connection, outcome: Outcome) -> StudyDescriptor:
    if outcome.record_id is None:
        return StudyDescriptor(outcome.accession, outcome.study_uid)
    try:
        return read_study(connection, outcome.record_id)
    except InputError as error:
        code = Code.NOT_FOUND if error.code is Code.NOT_FOUND else Code.INVALID_OUTCOME
        raise InputError(code, f"In row {outcome.row_name}, {error.detail}. Nothing was stored.") from None


def _load_states(
    connection: Connection,
    new_outcomes: Sequence[Outcome],
    references: Sequence[StudyReference],
    matches: Sequence[StudyMatch[int]],
) -> list[_MatchedOutcome]:
    """Pair each outcome with the stored state of its study. Outcomes of one study share their state objects."""
    record_ids = {record_id for match in matches for record_id in match.items}
    history = read_history(connection, record_ids)
    states = {record_id: OutcomeState.from_history(history[record_id]) for record_id in record_ids}
    served_query = select(records.c.id).where(records.c.shadow_of.is_(None))
    served_ids = {row.id for row in fetch_rows_in(connection, served_query, records.c.id, record_ids)}
    unmatched = [reference for reference, match in zip(references, matches, strict=True) if not match.items]
    unmatched_states = _read_unmatched_states(connection, unmatched)
    entries = []
    for outcome, reference, match in zip(new_outcomes, references, matches, strict=True):
        if not match.items:
            entries.append(_MatchedOutcome(outcome, reference, None, [unmatched_states[reference.descriptor]]))
            continue
        record_id = outcome.record_id or max(served_ids.intersection(match.items) or match.items)
        ordered_ids = dict.fromkeys([record_id, *match.items])
        entries.append(_MatchedOutcome(outcome, reference, record_id, [states[item] for item in ordered_ids]))
    return entries


def _list_conflicts(
    rows: Iterable[tuple[_MatchedOutcome, Mapping[str, Reading], bool]], *, blocked: bool
) -> list[LabelConflict]:
    """Return the conflicts of those `rows` whose last member equals `blocked`."""
    return [
        conflict
        for entry, readings, is_blocked in rows
        if is_blocked == blocked
        for conflict in entry.describe_conflicts(readings)
    ]


def _check_consistency(new_outcomes: Sequence[Outcome], matches: Sequence[StudyMatch[int]]) -> None:
    """Raise `InputError` for the first row with a conflict, or with a label that another row contradicts."""
    first_rows: dict[tuple[Hashable, str], Outcome] = {}
    for outcome, match in zip(new_outcomes, matches, strict=True):
        if outcome.version is not None and not (match.items or match.conflict):
            detail = f"In row {outcome.row_name}, the outcome has a version, but its study has no record"
            raise InputError(Code.NOT_FOUND, f"{detail}; it may have been deleted. Nothing was stored.")
        if match.conflict:
            subject = "outcome" if outcome.study_uid else f"accession number {outcome.accession!r}"
            remedy = "Check both, or use the worklist" if outcome.study_uid else "Add the study UID"
            raise build_outcome_error(
                f"In row {outcome.row_name}, the {subject} is {match.conflict}: it {match.conflict.explanation}. "
                f"{remedy}."
            )
        targets: Sequence[Hashable] = match.items or [((outcome.accession or "").upper(), outcome.study_uid)]
        for target in targets:
            for finding, label in outcome.labels.items():
                earlier = first_rows.setdefault((target, finding), outcome)
                if earlier.labels[finding] != label:
                    raise build_outcome_error(
                        f"In row {outcome.row_name}, the label of {finding} contradicts row {earlier.row_name}, "
                        "of the same study."
                    )


def _read_unmatched_states(
    connection: Connection, references: Sequence[StudyReference]
) -> dict[StudyDescriptor, OutcomeState]:
    """Return the stored outcome of each of `references`, which have no record yet."""
    query = select(outcomes).where(~exists().where(outcome_links.c.outcome_id == outcomes.c.id), ~HAS_CONFLICT)
    rows = fetch_rows_in(connection, query, outcomes.c.study_hash, [item.study_hash for item in references])
    rows += fetch_rows_in(connection, query, outcomes.c.accession_hash, [item.accession_hash for item in references])
    stored_references = read_references(connection, rows)
    # An outcome under other identifiers with the same hash may turn out to be the same study's. Its labels are marked
    # as unknown, so that repeating an earlier outcome after it is stored as a change.
    rows_by_hash = defaultdict[int | None, dict[int, Any]](dict)
    for row in rows:
        for study_key in {row.study_hash, row.accession_hash} - {None}:
            rows_by_hash[study_key][row.id] = row
    states = {}
    for reference in references:
        related = rows_by_hash[reference.study_hash] | rows_by_hash[reference.accession_hash]
        state = states[reference.descriptor] = OutcomeState()
        for outcome_id, row in sorted(related.items()):
            other = stored_references[outcome_id].descriptor
            if other == reference.descriptor:
                state.last_rows |= dict.fromkeys(row.labels, row)
            elif not (other.study_uid and reference.study_hash) or other.study_uid == reference.descriptor.study_uid:
                state.last_rows |= dict.fromkeys(row.labels)
    return states


def _insert_outcomes(
    connection: Connection,
    changes: Sequence[tuple[Mapping[str, Label | None], StudyReference]],
    key: str | None,
    source: str,
) -> Sequence[Any]:
    """Insert `changes`, and return their rows."""
    last_id = connection.scalar(select(func.max(outcomes.c.id))) or 0
    identifier_ids = insert_identifiers(connection, [Identifiers(reference.descriptor) for _, reference in changes])
    rows = [
        {
            "time_ms": schema.get_time_ms(),
            "study_hash": reference.study_hash,
            "accession_hash": reference.accession_hash,
            "labels": labels,
            "source": source,
            "key": key,
            "identifier_id": identifier_id,
        }
        for (labels, reference), identifier_id in zip(changes, identifier_ids, strict=True)
    ]
    connection.execute(insert(outcomes), rows)
    return connection.execute(select(outcomes).where(outcomes.c.id > last_id)).all()
