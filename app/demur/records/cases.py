"""Records as cases to evaluate and calibrate on. Reading them needs neither the images nor the store's key."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, MetaData, Table, select

from demur.bundles.loading import MODEL_FILE, read_card
from demur.errors import DataError
from demur.imaging.dicom.header import ImageHeader
from demur.labels.matching import StudyDescriptor, StudyIndex, is_one_order
from demur.labels.vocabulary import Label
from demur.records.database import Database
from demur.records.identifiers import Identifiers, read_identifiers
from demur.records.links import read_labels
from demur.records.record import (
    StoredImage,
    StoredVerdict,
    contains_images,
    describe_patient,
    merge_labels,
    parse_images,
    parse_verdicts,
)
from demur.records.schema import models, records
from demur.records.tiers import Tier
from demur.records.upgrade import FormatUpgrader
from demur.schemas.model_card import Card
from demur.schemas.options import PredictOptions
from demur.tasks.base import FileInference
from demur.tasks.priority import DEFAULT_URGENT_FINDINGS
from demur.tasks.serialization import load_item


@dataclass(frozen=True)
class RecordedCase:
    """One result of one network, for one image or one study."""

    accession: str | None
    study_uid: str | None
    study_key: str  # equal for the cases of one patient's order
    patient: str  # a keyed hash; where the tags name no patient, the study stands for one
    options: PredictOptions
    complete: bool  # False if a file of the study was unread
    readings: list[FileInference[Any]]  # the file name of each is its instance UID or its fingerprint
    labels: dict[str, Label]  # by finding; empty until there is an outcome
    served_decisions: dict[str, str]  # by finding, what the caller received: never a shadow model's decision
    tier: Tier  # of the served record


@dataclass(frozen=True)
class RecordedCases:
    name: str  # of the store, without a password
    cases: list[RecordedCase]


@dataclass(frozen=True)
class _ServedResult:
    verdicts: list[StoredVerdict]
    tier: Tier


def read_cases(location: str, card: Card) -> RecordedCases:
    """Return the outputs of the network of `card`, served or as a shadow, once for each study and set of images.

    The store is not changed, even if it has an older format. Raises `DataError` if it has no record of that network.
    """
    with closing(Database(location, create=False)) as database, database.begin_read() as connection:
        stored_models = connection.execute(select(models)).all()
        versions = [row.version for row in stored_models if _is_same_network(card, read_card(row.card, database.name))]
        if database.revision == "0001":
            table = Table("records", MetaData(), autoload_with=connection)
            upgrader = FormatUpgrader(connection, database.name, DEFAULT_URGENT_FINDINGS)
            rows, served_rows = _read_rows(connection, table, versions)
            entries, labels = _read_format_0001(connection, table, upgrader)
            served = {
                record_id: _ServedResult(upgrader.upgrade_verdicts(row), upgrader.derive_tier(row, row.first))
                for record_id, row in served_rows.items()
            }
        else:
            rows, served_rows = _read_rows(connection, records, versions)
            served = {
                record_id: _ServedResult(parse_verdicts(row.verdicts), Tier(row.tier))
                for record_id, row in served_rows.items()
            }
            entries = read_identifiers(connection, rows)
            labels = read_labels(connection, entries)
    if not rows:
        others = ", ".join(f"{row.name} {row.version}" for row in stored_models if row.version not in versions)
        raise DataError(
            f"{database.name} holds no records of the network of {card.name}."
            + (f" Those of another network ({others}) say nothing about it." if others else "")
            + " Run it with --models or --shadow-models first."
        )
    rows = _drop_superseded(rows, entries)
    study_keys = _assign_study_keys(rows, entries)
    cases = [
        _build_case(row, entries[row.id], study_keys[row.id], labels[row.id], served[row.id], card) for row in rows
    ]
    return RecordedCases(database.name, cases)


def _is_same_network(card: Card, other: Card) -> bool:
    """Return whether weights, preprocessing and heads are equal. The probe is ignored: it varies with the machine."""
    has_same_weights = card.provenance.files.get(MODEL_FILE) == other.provenance.files.get(MODEL_FILE)
    return has_same_weights and card.network.replace_fields(probe={}) == other.network.replace_fields(probe={})


def _read_rows(connection: Connection, table: Table, versions: Sequence[str]) -> tuple[Sequence[Any], dict[int, Any]]:
    """Return the rows of `versions`, and by id the row that was served for each: itself, unless it is a shadow's."""
    has_version = table.c.version.in_(versions)
    rows = connection.execute(select(table).where(has_version).order_by(table.c.id)).all()
    shadowed = select(table).where(table.c.identity.in_(select(table.c.shadow_of).where(has_version).correlate(None)))
    rows_by_identity = {row.identity: row for row in connection.execute(shadowed)}
    return rows, {row.id: rows_by_identity.get(row.shadow_of, row) for row in rows}


def _read_format_0001(
    connection: Connection, table: Table, upgrader: FormatUpgrader
) -> tuple[dict[int, Identifiers], dict[int, dict[str, Label]]]:
    """Return the identifiers and labels of all records in `table`, by id, as the migration would give them."""
    entries = {}
    for row in connection.execute(select(table)):
        images = [StoredImage(*entry) for entry in row.images]
        patient = describe_patient(images)._replace(identifier=row.patient)
        study = StudyDescriptor(row.accession, row.study_uid, patient)
        entries[row.id] = Identifiers(study, [image.instance_uid for image in images])
    index = StudyIndex((entry.study, record_id) for record_id, entry in entries.items())
    outcomes = Table("outcomes", MetaData(), autoload_with=connection)
    history = defaultdict[int, list[Any]](list)
    for outcome in connection.execute(select(outcomes).order_by(outcomes.c.id)):
        for record_id in index.match(StudyDescriptor(outcome.accession, outcome.study_uid)).items:
            history[record_id].append(upgrader.upgrade_labels(outcome.labels))
    return entries, {record_id: merge_labels(history[record_id]) for record_id in entries}


def _drop_superseded(rows: Sequence[Any], entries: dict[int, Identifiers]) -> list[Any]:
    """Return `rows` without those whose images another row of the same study contains. Of equals, the last stays."""
    images = {row.id: parse_images(row.images, entries[row.id].instance_uids) for row in rows}
    kept_by_study = defaultdict[int, dict[int, Any]](dict)
    for row in rows:
        kept = kept_by_study[row.study_hash]
        is_contained = False
        for earlier_id in list(kept):
            if not is_one_order([entries[earlier_id].study, entries[row.id].study]):
                continue
            if contains_images(images[row.id], images[earlier_id]):
                del kept[earlier_id]
            elif contains_images(images[earlier_id], images[row.id]):
                is_contained = True
        if not is_contained:
            kept[row.id] = row
    return [row for row in rows if row.id in kept_by_study[row.study_hash]]


def _assign_study_keys(rows: Sequence[Any], entries: dict[int, Identifiers]) -> dict[int, str]:
    """Return a key for each row, equal where rows share their accession number, else their UID, and their patient."""
    groups_by_identifier = defaultdict[Hashable, list[list[StudyDescriptor]]](list)
    keys = {}
    for row in rows:
        study = entries[row.id].study
        identifier = study.accession or study.study_uid or row.shadow_of or row.identity
        patient = study.patient.identifier if study.patient else None
        groups = groups_by_identifier[patient, identifier]
        index = next((index for index, group in enumerate(groups) if is_one_order([*group, study])), len(groups))
        if index == len(groups):
            groups.append([])
        groups[index].append(study)
        keys[row.id] = f"{patient} {identifier} {index}"
    return keys


def _build_case(
    row: Any, entry: Identifiers, study_key: str, labels: dict[str, Label], served: _ServedResult, card: Card
) -> RecordedCase:
    study = entry.study
    patient = (study.patient.key if study.patient else None) or f"study {row.study_hash}"
    images = parse_images(row.images, entry.instance_uids)
    received_on = datetime.fromtimestamp(row.time_ms / 1000, UTC).date().isoformat()
    return RecordedCase(
        accession=study.accession,
        study_uid=study.study_uid,
        study_key=study_key,
        patient=patient,
        options=PredictOptions.model_validate(row.options),
        complete=row.complete,
        readings=[_build_inference(image, study, patient, received_on, card) for image in images],
        labels=labels,
        served_decisions={verdict.finding: verdict.counted_decision for verdict in served.verdicts},
        tier=served.tier,
    )


def _build_inference(
    image: StoredImage, study: StudyDescriptor, patient: str, received_on: str, card: Card
) -> FileInference[Any]:
    header = ImageHeader(
        study_date=received_on,  # records do not keep the tag
        patient=patient,
        study_uid=study.study_uid,
        instance_uid=image.instance_uid,
        accession=study.accession,
        age_years=image.age_band_start,
        sex=image.sex,
        view=image.view,
        scanner=image.scanner,
        simulated=image.simulated,
    )
    file_name = image.instance_uid or f"{image.fingerprint % (1 << 64):016x}"
    digest = bytes.fromhex(image.digest) if image.digest else None
    item = load_item(card, file_name, image.network_output)
    return FileInference(file_name, header, item, digest, fingerprint=image.fingerprint)
