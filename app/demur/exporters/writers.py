"""The table from a media type to its writer, for HTTP and the CLI."""

import json
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from demur.errors import Code, InputError
from demur.exporters.dicom import adjust_options_for_dicom, build_dicom_objects
from demur.exporters.fhir import build_fhir_bundle
from demur.exporters.tables import format_csv
from demur.schemas.options import PredictOptions
from demur.schemas.results import Prediction

JSON = "application/json"
CSV = "text/csv"
DICOM = "application/dicom"
MULTIPART = "multipart/related"
FHIR = "application/fhir+json"
DICOM_PARTS = f'{MULTIPART}; type="{DICOM}"'


@dataclass(frozen=True)
class Document:
    body: bytes
    media_type: str
    headers: dict[str, str] = field(default_factory=dict)


def _reject_dicom_options(options: PredictOptions) -> PredictOptions:
    if options.supersedes:
        raise InputError(Code.INVALID_PARAMETER, f"supersedes: It needs a DICOM response. Send Accept: {DICOM}.")
    return options


@dataclass(frozen=True)
class Writer:
    """One output format. If either function raises `not_acceptable`, an accepted `fallback` type is tried."""

    write: Callable[[Prediction, PredictOptions], Document]
    adjust_options: Callable[[PredictOptions], PredictOptions] = _reject_dicom_options  # for the prediction
    fallback: str | None = None


def _write_json(prediction: Prediction, options: PredictOptions) -> Document:
    return Document(prediction.model_dump_json().encode(), JSON)


def _write_csv(prediction: Prediction, options: PredictOptions) -> Document:
    return Document(format_csv(prediction.rows()).encode(), f"{CSV}; charset=utf-8")


def _write_fhir(prediction: Prediction, options: PredictOptions, accession_system: str | None) -> Document:
    bundle = build_fhir_bundle(prediction, accession_system)
    return Document(json.dumps(bundle).encode(), FHIR, _build_skipped_headers(prediction))


def _write_single_report(prediction: Prediction, options: PredictOptions) -> Document:
    objects = list(build_dicom_objects(prediction, options.supersedes).values())
    if len(objects) > 1:
        raise _make_multipart_error(f"The input holds {len(objects)} studies, and each gets a report")
    return Document(objects[0], DICOM, _build_skipped_headers(prediction))


def _adjust_single_report_options(options: PredictOptions) -> PredictOptions:
    if options.heat_maps:
        raise _make_multipart_error("With heat_maps=true, each radiograph also gets a Secondary Capture")
    return adjust_options_for_dicom(options)


def _write_dicom_parts(prediction: Prediction, options: PredictOptions) -> Document:
    boundary = secrets.token_hex(16)
    objects = build_dicom_objects(prediction, options.supersedes).values()
    parts = (f"--{boundary}\r\nContent-Type: {DICOM}\r\n\r\n".encode() + data + b"\r\n" for data in objects)
    body = b"".join([*parts, f"--{boundary}--\r\n".encode()])
    return Document(body, f"{DICOM_PARTS}; boundary={boundary}", _build_skipped_headers(prediction))


def _build_skipped_headers(prediction: Prediction) -> dict[str, str]:
    """Return headers with the count and codes of the skipped files, which reports do not list."""
    codes = ", ".join(sorted({file.code for file in prediction.skipped}))
    return {"Demur-Skipped-Files": str(len(prediction.skipped))} | ({"Demur-Skipped-Codes": codes} if codes else {})


def _make_multipart_error(cause: str) -> InputError:
    return InputError(Code.NOT_ACCEPTABLE, f"{cause}. Send Accept: {DICOM_PARTS}.")


def create_writers(accession_system: str | None = None) -> dict[str, Writer]:
    """Return the writer of each media type. `accession_system` is passed to `build_fhir_bundle`."""
    return {
        JSON: Writer(_write_json),
        CSV: Writer(_write_csv),
        FHIR: Writer(partial(_write_fhir, accession_system=accession_system)),
        DICOM: Writer(_write_single_report, _adjust_single_report_options, fallback=MULTIPART),
        MULTIPART: Writer(_write_dicom_parts, adjust_options_for_dicom),
    }
