"""Runs a batch part by part, so that each part's rows equal those of reading all files at once.

A study's files may be in any directory, so every header is read first. Files whose first bytes identify no study, such
as videos and damaged files, are then read before the rest: an unread one makes the studies in its directory
incomplete.
"""

import hashlib
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from importlib.metadata import version
from itertools import groupby, tee
from pathlib import Path

from rich.progress import Progress

from demur.cli.batch.checkpoint import BatchCheckpoint, PendingFile, get_checkpoint_path, open_checkpoint
from demur.errors import Code, DemurError, NothingReadError, SkippedFile
from demur.exporters.tables import DecisionCounts, escape_terminal_text
from demur.imaging.dicom.header import ImageHeader
from demur.imaging.dicom.peek import (
    PEEK_BYTES,
    is_irrelevant_file,
    list_rejection_keys,
    peek_rejected_instances,
    read_partial_header,
)
from demur.imaging.formats import FileFormat, detect_format
from demur.inference.job import Job
from demur.inputs.archives import ArchiveCache, expand_archives
from demur.inputs.files import InputFile, get_container, iter_source_files, read_head_or_empty
from demur.inputs.grouping import get_partition_key
from demur.inputs.unread import ANYWHERE, FileFailure, UnreadFile
from demur.predictor import Predictor
from demur.schemas.options import GroupBy, PredictOptions
from demur.schemas.results import Prediction
from demur.tasks.aggregation import FileSuccess, make_nothing_read_error, trace_results

_TYPICAL_HEADER_BYTES = 1 << 14
_LOCK_FILE_PREFIXES = ("~$", ".~lock.")  # Microsoft Office and LibreOffice
_NON_CSV_SUFFIXES = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".parquet", ".gz", ".zip", ".dcm")
# A placeholder for an unread file whose row is already written.
_UNREAD_PLACEHOLDER = UnreadFile(SkippedFile(file="", code=Code.UNREADABLE_FILE, detail=""), None)


def write_batch(
    predictor: Predictor, paths: list[Path], options: PredictOptions, output_path: Path, progress: Progress
) -> DecisionCounts:
    """Write or resume the CSV file `output_path`, and return the counts of all its rows."""
    if output_path.suffix.lower() in _NON_CSV_SUFFIXES:
        raise DemurError(f"--out writes CSV, which would not open under the name {output_path}. End the name in .csv.")
    with open_checkpoint(output_path) as checkpoint:
        run_settings = {
            "versions of Demur": version("demur"),
            "models": " ".join(sorted(task.version for task in predictor.tasks)),
            "options": options.model_dump_json(),
            "urgent findings": " ".join(sorted(predictor.urgent_findings)),
            "precisions": " ".join(sorted(task.engine.precision for task in predictor.tasks)),
            "files": _fingerprint_inputs(
                progress.track(_list_inputs(paths, output_path), description="Listing"), checkpoint
            ),
        }
        batch = _BatchRunner(predictor, options, checkpoint)
        if not checkpoint.resume(run_settings):
            batch.plan(progress.track(_list_inputs(paths, output_path), description="Finding studies"))
        for _ in progress.track(batch.read(), checkpoint.count_pending_files(), description="Reading"):
            checkpoint.save_if_due()
        checkpoint.finish()
        return checkpoint.counts


def _list_inputs(paths: list[Path], output_path: Path) -> Iterator[InputFile]:
    """Yield the files at `paths`, without the batch's own files and the lock files of spreadsheet programs."""
    output_container = get_container(output_path.parent)
    batch_file_names = {
        output_path.name,
        get_checkpoint_path(output_path).name,
        f"{get_checkpoint_path(output_path).name}-journal",
    }
    for file in iter_source_files(paths):
        name = Path(file.name).name
        is_batch_file = file.container == output_container and name in batch_file_names
        is_lock_file = name.startswith(_LOCK_FILE_PREFIXES) and not detect_format(read_head_or_empty(file, 512))
        if not (is_batch_file or is_lock_file):
            yield file


def _fingerprint_inputs(files: Iterable[InputFile], checkpoint: BatchCheckpoint) -> str:
    """Return a digest of the names, sizes and modification times of `files`, and record each in `checkpoint`."""
    digest = hashlib.sha256()
    for file in files:
        head = read_head_or_empty(file, 512)
        if _can_affect_results(file, head):
            modified_ns = file.path.stat().st_mtime_ns if file.path and head else 0
            file_digest = _compute_digest(file.name, file.in_directory, file.size, modified_ns)
            checkpoint.add_input(file_digest, file.name)
            digest.update(file_digest.encode())
    return digest.hexdigest()


def _can_affect_results(file: InputFile, head: bytes) -> bool:
    """Return False for a file such as a log or Thumbs.db, which may appear, change or vanish during a batch."""
    return bool(detect_format(head)) or not is_irrelevant_file(file.name, head)


def _compute_digest(*values: object) -> str:
    """Hash `values`, so that the checkpoint stores no DICOM attribute."""
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:32]


class _BatchRunner:
    def __init__(self, predictor: Predictor, options: PredictOptions, checkpoint: BatchCheckpoint) -> None:
        self._predictor = predictor
        self._options = options
        self._checkpoint = checkpoint
        self._archives = ArchiveCache()

    def plan(self, files: Iterable[InputFile]) -> None:
        """Add every file and zip member to the checkpoint, each under its part."""
        members = ((listed, *member) for listed in files for member in enumerate(expand_archives([listed])))
        affects_all_studies = False
        for index, (listed, member, file) in enumerate(members):
            head = read_head_or_empty(file, _TYPICAL_HEADER_BYTES)
            header = read_partial_header(head)
            is_irrelevant = not header and is_irrelevant_file(file.name, head)
            if not header and detect_format(head) is FileFormat.DICOM:
                long_head = read_head_or_empty(file, PEEK_BYTES)
                header = read_partial_header(long_head)
                for instance in peek_rejected_instances(long_head):
                    self._checkpoint.add_rejection(_compute_digest(instance))
            key = None if is_irrelevant else self._get_part_key(header)
            named = bool(key or is_irrelevant)
            path = os.fsencode(listed.path or "")
            size = file.size if _can_affect_results(file, head) else None
            entry = PendingFile(
                index, named, index, path, member, _compute_digest(file.container), file.in_directory, size
            )
            self._checkpoint.add(entry, key if named else _compute_digest("container", file.container))
            affects_all_studies |= not (named or file.in_directory)
        if not self._checkpoint.count_pending_files():
            raise make_nothing_read_error([])
        if affects_all_studies:
            self._checkpoint.merge_unidentified_files()
        self._checkpoint.save()

    def _get_part_key(self, header: ImageHeader | None) -> str | None:
        """Return the key of the part for a file with `header`, or None if it must stay with its directory or zip."""
        key = get_partition_key(header, groups_by_directory=self._options.group is GroupBy.FOLDER)
        return _compute_digest(*key) if key else None

    def read(self) -> Iterator[None]:
        """Read the pending files and write their rows. Yields once per file."""
        for named in (False, True):
            entries, entries_to_read = tee(self._checkpoint.iter_pending_files(named))
            outcomes = self._predictor.read_files(map(self._open_pending_file, entries_to_read), self._options, Job())
            for _, part in groupby(zip(entries, outcomes, strict=True), key=lambda pair: pair[0].part):
                part_outcomes = []
                for entry, outcome in part:
                    if named or not self._resolve_unidentified(entry, outcome):
                        part_outcomes.append((entry, outcome))
                    yield
                self._write_part(part_outcomes)

    def _open_pending_file(self, entry: PendingFile) -> InputFile:
        """Return the file of `entry`. Raises if it changed or vanished, since skipping it would look like success."""
        members = self._archives.list_members(Path(os.fsdecode(entry.path)))
        file = members[min(entry.member, len(members) - 1)]
        if entry.size not in (None, file.size):
            raise DemurError(
                f"{escape_terminal_text(file.name)} has changed or gone since the batch began. "
                "Once it is back as it was, the same command resumes."
            )
        # The index of a zip's first member identifies the zip among all the inputs.
        archive_index = (entry.listing_index - entry.member, *file.archive_index[1:]) if file.archive_index else ()
        return replace(
            file, container=entry.container, in_directory=bool(entry.in_directory), archive_index=archive_index
        )

    def _resolve_unidentified(self, entry: PendingFile, outcome: FileSuccess | FileFailure) -> bool:
        """Requeue or skip a file that does not depend on the rest of its part, and return whether it did."""
        header = _get_header(outcome)
        if key := self._get_part_key(header):  # decoding identified its study; reread it with that
            self._checkpoint.add(entry._replace(named=True), key)
        elif isinstance(outcome, FileFailure) and not header:
            if outcome.scope:
                self._checkpoint.record_unread_file(outcome.scope)
            self._write_skipped(entry, outcome.unread.skipped)
        else:
            return False
        return True

    def _write_skipped(self, entry: PendingFile, skipped: SkippedFile) -> None:
        self._checkpoint.write([entry], Prediction(results=[], skipped=[skipped]).rows())

    def _write_part(self, part_outcomes: list[tuple[PendingFile, FileSuccess | FileFailure]]) -> None:
        """Aggregate the outcomes of one part, and write their rows."""
        if not part_outcomes:
            return
        scopes = {ANYWHERE, *(entry.container for entry, outcome in part_outcomes if _get_header(outcome))}
        earlier_failures = [
            outcome
            for scope in scopes
            for outcome in [FileFailure(_UNREAD_PLACEHOLDER, scope)] * self._checkpoint.count_unread_files(scope)
        ]
        # A file that has lost its header since the plan was made is still known to be of this part.
        outcomes = [
            replace(outcome, scope=ANYWHERE) if isinstance(outcome, FileFailure) and outcome.scope else outcome
            for _, outcome in part_outcomes
        ]
        keys = {key for outcome in outcomes for key in list_rejection_keys(_get_header(outcome))}
        rejected = [key for key in keys if self._checkpoint.is_rejected(_compute_digest(key))]
        try:
            prediction = trace_results(
                outcomes, self._options, earlier_failures, rejected, urgent_findings=self._predictor.urgent_findings
            ).prediction
        except NothingReadError as error:
            prediction = Prediction(results=[], skipped=error.skipped)
        self._checkpoint.write([entry for entry, _ in part_outcomes], prediction.rows())


def _get_header(outcome: FileSuccess | FileFailure) -> ImageHeader | None:
    return outcome.inference.header if isinstance(outcome, FileSuccess) else outcome.unread.header
