"""Writes a report's files into a directory without replacing or deleting any file that is not an earlier report's."""

import re
from collections.abc import Iterable
from pathlib import Path

from demur.atomic import write_atomically
from demur.errors import DemurError
from demur_training.evaluation.report import CASES_FILE, DIFFERENCES_FILE, LIST_FILES, UNMATCHED_FILE

_SIGNATURE_BYTES = 4096
_VERDICT_LIST_SIGNATURE = rb"\xef\xbb\xbfaccession,study_uid,[^\r\n]*,scanner,view,sex,age,files\r?\n"
# How each file starts if Demur wrote it. A list to which a user has appended a column does not match.
_SIGNATURES = {
    CASES_FILE: _VERDICT_LIST_SIGNATURE,
    DIFFERENCES_FILE: _VERDICT_LIST_SIGNATURE,
    UNMATCHED_FILE: rb"\xef\xbb\xbfkind,name,detail\r?\n",
    "report.json": rb'\{\n "',
    "report.html": rb'<!doctype html><html lang="en"><meta charset="utf-8"><title>',
}


def check_report_directory(
    directory: Path, input_paths: Iterable[Path | str | None], *, lists_only: bool = False
) -> None:
    """Raise if a report in `directory` would replace one of `input_paths` or a file that Demur did not write."""
    if directory.exists() and not directory.is_dir():
        raise DemurError(f"{directory} is a file. Choose a directory for the report.")
    inputs = [Path(path) for path in input_paths if path and Path(path).is_file()]
    for name in LIST_FILES if lists_only else _SIGNATURES:
        path = directory / name
        if not path.exists():
            continue
        if any(map(path.samefile, inputs)):
            raise DemurError(f"{path} is an input, and the report would replace it. Choose another output directory.")
        if not _has_signature(path):
            raise DemurError(f"{path} is not from an earlier report, and would be lost. Choose another directory.")


def write_report_files(directory: Path, files: dict[str, bytes]) -> None:
    """Write `files` to `directory`, and delete the lists of an earlier run, which could be mistaken for this run's."""
    check_report_directory(directory, (), lists_only=files.keys() <= set(LIST_FILES))
    try:
        for name, content in files.items():
            write_atomically(directory / name, content)
        for name in set(LIST_FILES) - files.keys():
            (directory / name).unlink(missing_ok=True)
    except OSError as error:
        raise DemurError(f"{directory} cannot be written: {error.strerror}.") from error


def _has_signature(path: Path) -> bool:
    try:
        with path.open("rb") as stream:
            return bool(re.match(_SIGNATURES[path.name], stream.read(_SIGNATURE_BYTES)))
    except OSError:
        return False
