"""A PACS export and the sheet that labels it. The service's own code reads the files and groups them into studies."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from demur.errors import Code, DataError, InputError, NothingReadError
from demur.imaging.dicom.header import ImageHeader
from demur.imaging.dicom.peek import PEEK_BYTES, read_partial_header
from demur.imaging.limits import MIN_SIDE_PX
from demur.imaging.radiograph.preprocessing import Radiograph
from demur.imaging.reader import DecodedImage, read_image
from demur.imaging.ultrasound.clip import ExcludedClip
from demur.inference.job import Job
from demur.inputs.archives import expand_archives
from demur.inputs.files import InputFile, compute_fingerprint, iter_path_files
from demur.inputs.identity import collect_patient_attributes
from demur.inputs.unread import FileFailure, make_file_failure
from demur.labels.cells import read_text_document
from demur.labels.matching import MatchConflict, StudyDescriptor, StudyIndex, normalise_accession
from demur.labels.spreadsheet import SheetStudy, is_study_column, read_sheet
from demur.labels.vocabulary import BlankPolicy, FindingGrades
from demur.schemas.options import EchoViews, GroupBy, PredictOptions
from demur.schemas.results import Prediction, Result
from demur.tasks.aggregation import AnyTask, FileSuccess, aggregate_results
from demur.tasks.base import FileInference
from demur_training.datasets.cohort import Cohort, CohortCase, UnmatchedItem
from demur_training.datasets.files import map_in_parallel
from demur_training.datasets.pixel_fingerprints import compute_perceptual_hash
from demur_training.datasets.splits import read_declared_splits
from demur_training.datasets.tables import LabelTable, read_table_bytes

_SKIP_DETAILS = {
    Code.DUPLICATE: "It is a copy of another file.",
    Code.REJECTED_INSTANCE: "A rejection note withdraws it.",
}
_CACHE_BYTES = 1_000_000_000  # of preprocessed pixels, for a second run in another precision
_NO_IMAGES = "rows without images"
_NO_ROW = "images without a row"
_NO_LABELS = "rows without labels"
_AMBIGUOUS = "ambiguous rows"
_UNUSED = "other views and stray files"
_UNREADABLE = "unreadable files"


class _IndexedFile(NamedTuple):
    accession: str | None
    result_index: int | None  # None if no result uses the file


class PacsExport:
    """Only the files of the sheet's studies are decoded, and each of them once."""

    def __init__(
        self, sheet: Path, images: Path, findings: FindingGrades, blank: BlankPolicy | None, views: EchoViews | None
    ) -> None:
        self._sheet_path = sheet
        self._images = images
        self._options = PredictOptions(group=GroupBy.STUDY, views=views)
        self.sheet = read_sheet(read_table_bytes(sheet), findings, blank, str(sheet))
        studies = self.sheet.studies
        row_names = [study.row_name for study in studies]
        cells = pd.DataFrame([self._get_cells(study) for study in studies], row_names, dtype=str)
        self._splits = read_declared_splits(LabelTable(sheet, cells))
        self._keys = {key for study in studies for key in _list_keys(study)}
        self._all_rows_have_uid = all(study.study_uid for study in studies)
        self._cache: dict[str, tuple[DecodedImage, int]] = {}
        self._decoded_bytes = 0
        self._perceptual_hashes: dict[str, bytes] = {}  # of each radiograph, by file name

    def build_cohort(self, served: AnyTask) -> Cohort:
        """Run `served` on the export, and return the studies that match a row of the sheet."""
        items = list(
            map_in_parallel(list(self._iter_files()), lambda file: self._read(file, served), "Reading the export")
        )
        unmatched = [item for item in items if isinstance(item, UnmatchedItem)]
        outcomes = [item for item in items if not isinstance(item, UnmatchedItem)]
        try:
            prediction = aggregate_results(outcomes, self._options) if outcomes else Prediction(results=[], skipped=[])
        except NothingReadError as error:
            prediction = Prediction(results=[], skipped=error.skipped)
        inferences = {
            outcome.inference.file: outcome.inference for outcome in outcomes if isinstance(outcome, FileSuccess)
        }
        failures = [outcome for outcome in outcomes if isinstance(outcome, FileFailure)]
        unmatched += map(_describe_failure, failures)
        unmatched += [
            UnmatchedItem(_UNUSED, _format_file_name(skip.file, inferences[skip.file].header), _SKIP_DETAILS[skip.code])
            for skip in prediction.skipped
            if skip.code in _SKIP_DETAILS and skip.file in inferences
        ]
        by_result = [[inferences[file] for file in result.files if file in inferences] for result in prediction.results]
        used_files = {inference.file for files in by_result for inference in files}
        unused_headers = [inference.header for file, inference in inferences.items() if file not in used_files]
        unused_headers += [failure.unread.header for failure in failures if failure.unread.header]
        cases, unmatched_items = self._match_rows(prediction.results, by_result, unused_headers, failures)
        unmatched += unmatched_items
        if not cases:
            examples = {item.kind: f"\n{item.kind}, such as {item.name}. {item.detail}" for item in unmatched[::-1]}
            message = f"No row of {self._sheet_path} has usable images in {self._images}."
            raise DataError(message + "".join(examples.values()))
        unmatched.sort(key=lambda item: item.kind)
        cohort = Cohort.from_cases(self._sheet_path.stem, cases, unmatched, self._build_notes(cases))
        hashes = cohort.rows["file"].map(self._perceptual_hashes)
        return replace(cohort, rows=cohort.rows.assign(perceptual_hash=hashes))

    def _match_rows(
        self,
        results: list[Result],
        inferences: list[list[FileInference[Any]]],
        unused_headers: list[ImageHeader],
        failures: list[FileFailure],
    ) -> tuple[list[CohortCase], list[UnmatchedItem]]:
        """Return a case per usable row, and the other rows and images. `inferences` has an entry per result."""
        study_index = _index_studies(
            [[inference.header for inference in files] for files in inferences], unused_headers
        )
        matches = [study_index.match(StudyDescriptor(study.accession, study.study_uid)) for study in self.sheet.studies]
        rows_by_result = defaultdict[int, list[SheetStudy]](list)
        for study, match in zip(self.sheet.studies, matches, strict=True):
            for index in _list_result_indices(match.items):
                rows_by_result[index].append(study)
        causes = {
            key: failure.unread.skipped.detail
            for failure in failures
            if failure.unread.header
            for key in _list_keys(failure.unread.header)
        }
        cases = []
        unmatched = []
        for study, match in zip(self.sheet.studies, matches, strict=True):
            indices = _list_result_indices(match.items)
            same_study_rows = [row for index in indices for row in rows_by_result[index]]
            if match.conflict:
                unmatched.append(_describe_conflict(study, match.conflict, match.candidates))
            elif rejection := _reject_row(study, same_study_rows, causes):
                unmatched.append(rejection)
            elif all(rows_by_result[index][0] is study for index in indices):
                files = [inference for index in indices for inference in inferences[index]]
                cases.append(self._build_case(study, files, all(results[index].complete for index in indices)))
        named = {entry.result_index for match in matches for entry in (*match.items, *match.candidates)}
        for index, files in enumerate(inferences):
            if index not in named:
                unmatched += [_describe_unlisted_image(inference.file, inference.header) for inference in files]
        return cases, unmatched

    def _build_case(self, study: SheetStudy, inferences: list[FileInference[Any]], is_complete: bool) -> CohortCase:
        key = f"row {study.row_name}"
        patient = collect_patient_attributes([inference.header for inference in inferences]).key
        return CohortCase(
            key,
            patient or inferences[0].header.study_uid or key,
            inferences,
            study.labels,
            is_complete,
            {},
            self._splits[study.row_name],
            self._get_cells(study),
        )

    def _get_cells(self, study: SheetStudy) -> dict[str, str]:
        return dict.fromkeys(self.sheet.columns, "") | study.cells

    def _iter_files(self) -> Iterator[InputFile]:
        """Yield the export's files without the sheet. A repeated name, as a zip may have, gets a number."""
        name_counts = Counter[str]()
        for file in expand_archives(
            file for file in iter_path_files(self._images) if Path(file.name).resolve() != self._sheet_path.resolve()
        ):
            name_counts[file.name] += 1
            yield file if name_counts[file.name] == 1 else replace(file, name=f"{file.name} ({name_counts[file.name]})")

    def _read(self, file: InputFile, served: AnyTask) -> FileSuccess | FileFailure | UnmatchedItem:
        """Run `served` on `file`, unless its header shows that no row names it."""
        try:
            if file.name in self._cache:
                image, file_fingerprint = self._cache[file.name]
            else:
                file.validate()
                header = read_partial_header(file.read_head(PEEK_BYTES))
                # A file with no accession number may share its study's UID with one that has.
                is_identified = header and (header.accession or (header.study_uid and self._all_rows_have_uid))
                if header and is_identified and not self._keys.intersection(_list_keys(header)):
                    return _describe_unlisted_image(file.name, header)
                data = file.read()
                image = read_image(data, *served.preprocessings, min_side_px=MIN_SIDE_PX)
                file_fingerprint = compute_fingerprint(data)
                self._decoded_bytes += 0 if isinstance(image, ExcludedClip) else image.pixels.nbytes
                if self._decoded_bytes <= _CACHE_BYTES:
                    self._cache[file.name] = image, file_fingerprint
        except InputError as error:
            return make_file_failure(file, error)
        digest = None if isinstance(image, ExcludedClip) else hashlib.sha256(image.pixels.tobytes()).digest()
        if isinstance(image, Radiograph):
            self._perceptual_hashes[file.name] = compute_perceptual_hash(image.pixels)
        item = served.infer_image(file.name, image, self._options, Job())
        return FileSuccess(
            served, FileInference(file.name, image.header, item, digest, file.container, file_fingerprint)
        )

    def _build_notes(self, cases: list[CohortCase]) -> list[str]:
        notes = []
        if incomplete_count := sum(not case.complete for case in cases):
            notes.append(
                f"{incomplete_count:,} of the studies may have lost a file, and so cannot be ruled out. An unreadable "
                "file that names no study counts against every study in its directory or zip."
            )
        if self.sheet.other_columns:
            notes.append(f"Columns that were not read as labels: {', '.join(self.sheet.other_columns)}.")
        if self.sheet.hidden_row_count:
            notes.append(f"Hidden rows that were read like the others: {self.sheet.hidden_row_count:,}.")
        if titles := ", ".join(self.sheet.ignored_worksheets):
            notes.append(f"Worksheets that were not read, as they are hidden or have no header: {titles}.")
        return notes


def reject_study_sheet(path: Path) -> None:
    """Raise if `path`, which was given without --images, is a sheet of studies and not a table of files."""
    try:
        columns = read_text_document(read_table_bytes(path), "", is_study_column, "").tables[0].columns
    except DataError:
        return
    if not {"file", "path"}.intersection(columns):
        raise DataError(f"{path} names studies, and no files. Give the directory of their images with --images.")


def _list_keys(study: SheetStudy | ImageHeader) -> list[str]:
    return [key for key in (study.accession and normalise_accession(study.accession), study.study_uid) if key]


def _index_studies(
    headers_by_result: list[list[ImageHeader]], unused_headers: list[ImageHeader]
) -> StudyIndex[_IndexedFile]:
    """Index the files of each result, and the unused files of other studies.

    Without the latter, the row 007001 of a study that has no usable file would label the study 7001.
    """
    used_keys = {(header.accession, header.study_uid) for headers in headers_by_result for header in headers}
    groups: list[tuple[int | None, list[ImageHeader]]] = list(enumerate(headers_by_result))
    groups += [(None, [header]) for header in unused_headers if (header.accession, header.study_uid) not in used_keys]
    entries = []
    for result_index, headers in groups:
        patient = collect_patient_attributes(headers)
        for header in headers:
            study = StudyDescriptor(header.accession, header.study_uid, patient)
            entries.append((study, _IndexedFile(header.accession, result_index)))
    return StudyIndex(entries)


def _list_result_indices(files: Sequence[_IndexedFile]) -> list[int]:
    return sorted({file.result_index for file in files if file.result_index is not None})


def _format_file_name(path: str, header: ImageHeader | None) -> str:
    """Return the accession number or study UID, else `path`, which often contains a patient id."""
    return (header.accession or header.study_uid or path) if header else path


def _format_row_name(study: SheetStudy) -> str:
    return f"row {study.row_name}: {study.accession or study.study_uid}"


def _describe_failure(failure: FileFailure) -> UnmatchedItem:
    unread = failure.unread
    affects_study = unread.may_affect_result and (unread.header or failure.scope)
    name = _format_file_name(unread.skipped.file, unread.header)
    return UnmatchedItem(_UNREADABLE if affects_study else _UNUSED, name, unread.skipped.detail)


def _describe_unlisted_image(path: str, header: ImageHeader) -> UnmatchedItem:
    if not _list_keys(header):
        return UnmatchedItem(_NO_ROW, path, "It has neither an accession number nor a study UID.")
    detail = f"Its accession number is {header.accession or 'empty'}; study {header.study_uid}."
    return UnmatchedItem(_NO_ROW, _format_file_name(path, header), detail)


def _describe_conflict(study: SheetStudy, conflict: MatchConflict, candidates: Sequence[_IndexedFile]) -> UnmatchedItem:
    accessions = ", ".join(sorted({file.accession for file in candidates if file.accession}))
    advice = "" if study.study_uid else " Add a column Study UID."
    return UnmatchedItem(_AMBIGUOUS, _format_row_name(study), f"It {conflict.explanation} ({accessions}).{advice}")


def _reject_row(study: SheetStudy, same_study_rows: list[SheetStudy], causes: dict[str, str]) -> UnmatchedItem | None:
    """Return why a row cannot be counted, or None. `same_study_rows` is empty if the row matched no result."""
    name = _format_row_name(study)
    if not same_study_rows:
        cause = next((causes[key] for key in _list_keys(study) if key in causes), None)
        detail = f"None of its files can be used. {cause}" if cause else "No file has its number."
        return UnmatchedItem(_NO_IMAGES, name, detail)
    if not study.labels:
        return UnmatchedItem(_NO_LABELS, name, "No finding was assessed.")
    if other := next((other for other in same_study_rows if other.labels != study.labels), None):
        return UnmatchedItem(_AMBIGUOUS, name, f"Row {other.row_name} gives the same study other labels.")
    return None
