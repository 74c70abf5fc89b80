"""Parsing the body of `POST /outcomes`, as JSON or as a spreadsheet. Each error names the row."""

import json
import re
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from demur.errors import Code, DataError, InputError
from demur.labels.spreadsheet import read_sheet
from demur.labels.vocabulary import BlankPolicy, FindingGrades, Label, match_finding, parse_label
from demur.records.outcomes import Outcome, build_outcome_error

MAX_OUTCOMES = 10_000  # in one request, during which no result can be stored
MAX_BODY_MB = 20
_MAX_IDENTIFIER_LENGTH = 64


class OutcomeBody(BaseModel):
    """What a reader found in one study."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, str_strip_whitespace=True)

    accession: str | None = None
    study_uid: str | None = None
    record_id: int | None = Field(
        default=None, ge=1, lt=2**63, strict=True, description="Instead of both: the id of a record of the study."
    )
    version: int | None = Field(
        default=None, ge=0, strict=True, description="The record's `outcome_version`, to detect a concurrent change."
    )
    labels: dict[str, Any] = Field(description='By finding: 1, 0, "?" or a grade. null withdraws a label.')


@dataclass(frozen=True)
class ParsedOutcomes:
    source: Literal["json", "sheet"]
    outcomes: list[Outcome]
    # Of a spreadsheet:
    ignored_columns: list[str] = field(default_factory=list)
    ignored_worksheets: list[str] = field(default_factory=list)
    hidden_row_count: int = 0


def parse_outcomes(body: bytes, findings: FindingGrades, blank: BlankPolicy | None) -> ParsedOutcomes:
    """Parse `body`, which is JSON if it begins with a bracket or a brace, and else a spreadsheet.

    `blank` is the meaning of an empty cell. Raises `InputError` for the first invalid row.
    """
    if not body.strip():
        raise InputError(Code.EMPTY_INPUT, "The body is empty. Send outcomes as JSON, CSV or xlsx.")
    if re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", body):
        return ParsedOutcomes("json", _validate_outcomes(_parse_json(body, findings)))
    try:
        sheet = read_sheet(body, findings, blank, max_rows=MAX_OUTCOMES)
    except DataError as error:
        raise build_outcome_error(str(error).replace("--blank ", "?blank=")) from None
    outcomes = [
        Outcome(study.accession, study.study_uid, study.labels, row=study.row, worksheet=study.worksheet)
        for study in sheet.studies
    ]
    return ParsedOutcomes(
        "sheet", _validate_outcomes(outcomes), sheet.other_columns, sheet.ignored_worksheets, sheet.hidden_row_count
    )


def _parse_json(body: bytes, findings: FindingGrades) -> list[Outcome]:
    try:
        entries = json.loads(body, object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(Code.MALFORMED_REQUEST, f"The body is not valid JSON: {error}.") from None
    if not isinstance(entries, list):
        raise build_outcome_error('The outcomes are a list, such as [{"accession": "A17", "labels": {"edema": 1}}].')
    _check_count(len(entries))
    return [_parse_entry(row, entry, findings) for row, entry in enumerate(entries, 1)]


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        raise ValueError("an object has the same name twice")
    return mapping


def _parse_entry(row: int, entry: object, findings: FindingGrades) -> Outcome:
    try:
        body = OutcomeBody.model_validate(entry)
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = "the entry is not an object with labels"
        if first_error["loc"]:
            cause = f"{first_error['loc'][0]!r:.80}: {first_error['msg']}"
        raise build_outcome_error(f"In row {row}, {cause}.") from None
    labels: dict[str, Label | None] = {}
    for name, value in body.labels.items():
        finding = match_finding(name, findings)
        if finding is None:
            known = ", ".join(findings)
            raise build_outcome_error(f"In row {row}, {name[:80]!r} is no finding. The models have: {known}.")
        if finding in labels:
            raise build_outcome_error(f"In row {row}, two labels mean {finding}. Keep one.")
        try:
            labels[finding] = None if value is None else parse_label(str(value), findings[finding])
        except ValueError as error:
            raise build_outcome_error(f"In row {row}, the label of {finding}, {value!r:.80}, {error}.") from None
    if not labels:
        raise build_outcome_error(f"In row {row}, there is no label.")
    return Outcome(body.accession or None, body.study_uid or None, labels, body.record_id, row, version=body.version)


def _validate_outcomes(outcomes: list[Outcome]) -> list[Outcome]:
    """Check the identifiers of `outcomes`, and return those that have labels."""
    _check_count(len(outcomes))
    for outcome in outcomes:
        identifiers = [text for text in (outcome.accession, outcome.study_uid) if text]
        if identifiers and outcome.record_id:
            raise build_outcome_error(f"In row {outcome.row_name}, record_id excludes accession and study_uid.")
        if not (identifiers or outcome.record_id):
            raise build_outcome_error(
                f"In row {outcome.row_name}, there is neither an accession number nor a study UID."
            )
        if not all(len(text) <= _MAX_IDENTIFIER_LENGTH and text.isprintable() for text in identifiers):
            raise build_outcome_error(
                f"In row {outcome.row_name}, an accession number or UID is longer than {_MAX_IDENTIFIER_LENGTH} "
                "characters, or has a non-printable one."
            )
    return [outcome for outcome in outcomes if outcome.labels]


def _check_count(count: int) -> None:
    if count > MAX_OUTCOMES:
        raise InputError(Code.TOO_LARGE, f"There are {count:,} outcomes; the limit is {MAX_OUTCOMES:,} in a request.")
