"""Deterministic identifiers, so that a PACS or a FHIR server keeps one copy of a report from all replicas."""

import json
import uuid
from importlib.metadata import version

from demur.schemas.results import Result, SourceImage

SOFTWARE_VERSION = version("demur")
NAMESPACE = uuid.UUID("5d0c3c7e-6f0b-4f5e-9a55-1b7de3a0c942")


def derive_uuid(*parts: object) -> uuid.UUID:
    """Return a UUID that depends only on `parts`, which must be JSON data."""
    return uuid.uuid5(NAMESPACE, json.dumps(parts))


def derive_uid(*parts: object) -> str:
    """Return `derive_uuid` as a DICOM UID (PS3.5 B.2)."""
    return f"2.25.{derive_uuid(*parts).int}"


def derive_result_uid(result: Result) -> str:
    """Return a UID for the images, model and decisions. It ignores probabilities, whose last digits vary by CPU."""
    images = sorted([*source.tags.values(), (source.digest or b"").hex()] for source in result.sources)
    decisions = [
        (verdict.finding, verdict.decision, verdict.reason, verdict.location and verdict.location.model_dump())
        for verdict in result.iter_reported_verdicts()
    ]
    outcome = [
        result.get_settings(),
        decisions,
        sorted(reason or "" for reason in result.list_exclusion_reasons()),
        result.complete,
        result.priority,
        result.get_cardiothoracic_ratio() is not None,
    ]
    return derive_uid(SOFTWARE_VERSION, result.model.version, images, outcome)


def derive_report_uid(results: list[Result]) -> str:
    """Return the SOPInstanceUID of the report on `results`, whatever their order."""
    return derive_uid(*sorted(map(derive_result_uid, results)))


def derive_series_uid(source: SourceImage, series_number: int) -> str:
    """Return the UID of Demur's series `series_number` in the study of `source`."""
    return derive_uid(source.tags["PatientID"], source.tags["StudyInstanceUID"], series_number)


def get_image_reference(source: SourceImage) -> tuple[str, str]:
    """Return the SOP class UID and the SOP instance UID of `source`."""
    return source.tags["SOPClassUID"], source.tags["SOPInstanceUID"]
