"""The store as the service opens it, and the writing of results to it."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any

from sqlalchemy import Connection, bindparam, insert, or_, select, update

from demur.errors import Code, InputError
from demur.labels.matching import StudyDescriptor, is_one_order
from demur.records import DEFAULT_SAMPLE_FRACTION, schema
from demur.records.database import Database
from demur.records.erasure import Eraser
from demur.records.hashing import load_hasher
from demur.records.identifiers import Identifiers, insert_identifiers, read_identifiers
from demur.records.links import StudyReference, read_labels, relink_for_record
from demur.records.record import NewRecord, build_record, classify_tier, contains_images, parse_images
from demur.records.schema import DAY_MS, models, records
from demur.records.tallies import TallyChanges, VerdictCount, read_verdict_counts
from demur.records.upgrade import finish_upgrade
from demur.schemas.options import PredictOptions
from demur.tasks.aggregation import AnyTask, TracedResult
from demur.tasks.priority import DEFAULT_URGENT_FINDINGS

_SAMPLE_BUCKETS = 10_000

# The statements that every prediction runs are built once: building one costs more than running it.
_SELECT_TIME = select(records.c.time_ms).where(records.c.identity == bindparam("identity"))
_ACCESSION_HASH = bindparam("accession_hash", type_=records.c.accession_hash.type)
_SELECT_COUNTED_IN_STUDY = select(records).where(
    records.c.study_hash == bindparam("study_hash"),
    records.c.counted,
    or_(records.c.accession_hash.is_(None), _ACCESSION_HASH.is_(None), records.c.accession_hash == _ACCESSION_HASH),
)
_INSERT_RECORD = insert(records)


class Store:
    """An open records store. It is thread-safe, and any number of replicas may share its database."""

    def __init__(
        self,
        location: str | Path,
        key: str | None = None,
        sample_fraction: float = DEFAULT_SAMPLE_FRACTION,
        urgent_findings: Collection[str] = DEFAULT_URGENT_FINDINGS,
    ) -> None:
        """Open, create or migrate the store at `location`.

        `sample_fraction` is the fraction of negative studies that the worklist mixes into the abstained ones.
        `urgent_findings` gives migrated records their priority.
        """
        self.database = Database(str(location), create=True)
        self.eraser = Eraser(self.database)
        self._sample_fraction = sample_fraction
        try:
            self.hasher = load_hasher(self.database, key)
            finish_upgrade(self.database, urgent_findings)
            self.eraser.erase_at_startup()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.database.close()

    def register_tasks(self, tasks: Iterable[AnyTask]) -> None:
        """Store each task's model card. A model must be registered before its first result is added."""
        for task in tasks:
            self.register_card(task.version, task.card.model_dump(mode="json"))

    def register_card(self, version: str, card: dict[str, Any]) -> None:
        with self.database.begin_write() as connection:
            if not connection.scalar(select(models.c.version).where(models.c.version == version)):
                connection.execute(insert(models), {"version": version, "name": card["name"], "card": card})

    def add_results(self, results: Sequence[TracedResult], options: PredictOptions) -> list[str]:
        """Store the results of one prediction in one transaction, and return the identities of their records."""
        new_records = [build_record(result, options, self.hasher) for result in results]
        self.add_records(new_records)
        return [record.identity for record in new_records]

    def add_records(self, new_records: Iterable[NewRecord]) -> None:
        """Store `new_records` in one transaction, except those that are stored already.

        A shadow record gets the time of its served record, so that both expire together. It is skipped if the served
        record has been deleted.
        """
        tally_changes = TallyChanges()
        with self.database.begin_write() as connection:
            for record in new_records:
                if connection.scalar(_SELECT_TIME, {"identity": record.identity}) is not None:
                    continue
                time_ms: int | None = schema.get_time_ms()
                if record.shadow_of:
                    time_ms = connection.scalar(_SELECT_TIME, {"identity": record.shadow_of})
                if time_ms is not None:
                    self._insert_record(connection, record, time_ms, tally_changes)
                    relink_for_record(connection, record)
            tally_changes.write(connection)

    def read_verdict_counts(self, days: int) -> list[VerdictCount]:
        """Return the verdict counts of the last `days` days (UTC), without shadow and superseded records."""
        with self.database.begin_read() as connection:
            return read_verdict_counts(connection, schema.get_time_ms() // DAY_MS - days + 1)

    def build_reference(self, descriptor: StudyDescriptor) -> StudyReference:
        study_hash = self.hasher.hash_study_uid(descriptor.study_uid)
        return StudyReference(descriptor, study_hash, self.hasher.hash_accession(descriptor.accession))

    def _insert_record(
        self, connection: Connection, record: NewRecord, time_ms: int, tally_changes: TallyChanges
    ) -> None:
        is_sampled = record.study_hash % _SAMPLE_BUCKETS < _SAMPLE_BUCKETS * self._sample_fraction
        tier = classify_tier(record.verdicts, record.priority, is_sampled)
        instance_uids = [image.instance_uid for image in record.images]
        (identifier_id,) = insert_identifiers(connection, [Identifiers(record.study, instance_uids)])
        row = {
            "identity": record.identity,
            "time_ms": time_ms,
            "version": record.version,
            "shadow_of": record.shadow_of,
            "study_hash": record.study_hash,
            "accession_hash": record.accession_hash,
            "counted": not record.shadow_of and _supersede_records(connection, record, tally_changes),
            "reported": False,
            "finished": False,
            "wrong": False,
            "tier": tier.value,
            "tier_rank": tier.rank,
            "complete": record.complete,
            "options": record.options,
            "verdicts": record.verdicts,
            "images": [image._replace(instance_uid=None) for image in record.images],
            "identifier_id": identifier_id,
        }
        connection.execute(_INSERT_RECORD, row)
        tally_changes.add(row, {})


def read_study(connection: Connection, record_id: int) -> StudyDescriptor:
    """Return the descriptor of the study of a record.

    Raises `InputError` if the record does not exist (`NOT_FOUND`), or has no identifier.
    """
    rows = connection.execute(select(records.c.id, records.c.identifier_id).where(records.c.id == record_id)).all()
    if not rows:
        raise InputError(Code.NOT_FOUND, f"record {record_id} does not exist; it may have been deleted")
    study = read_identifiers(connection, rows)[record_id].study
    if not (study.accession or study.study_uid):
        raise InputError(Code.INVALID_PARAMETER, f"record {record_id} has neither an accession number nor a study UID")
    return study


def _supersede_records(connection: Connection, record: NewRecord, tally_changes: TallyChanges) -> bool:
    """Stop counting the study's earlier records whose images `record` contains. Return whether `record` counts.

    It does not count if the same model has already answered for a superset of its images.
    """
    hashes = {"study_hash": record.study_hash, "accession_hash": record.accession_hash}
    rows = connection.execute(_SELECT_COUNTED_IN_STUDY, hashes).all()
    entries = read_identifiers(connection, rows)
    is_counted = True
    for row in rows:
        if not is_one_order([entries[row.id].study, record.study]):
            continue
        images = parse_images(row.images, entries[row.id].instance_uids)
        if contains_images(record.images, images):
            connection.execute(update(records).where(records.c.id == row.id).values(counted=False))
            tally_changes.add(row._mapping, read_labels(connection, [row.id])[row.id], -1)
        elif row.version == record.version and contains_images(images, record.images):
            is_counted = False
    return is_counted
