"""Expands zips into their members, within limits on file count, unpacked size and nesting."""

import io
import os
import weakref
import zipfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

from demur.errors import Code, InputError, translate_decoding_errors
from demur.imaging.formats import FileFormat, detect_format
from demur.imaging.limits import (
    MAX_FILE_BYTES,
    MAX_FILES,
    MAX_UNPACKED_BYTES,
    MAX_ZIP_DEPTH,
    MAX_ZIP_INDEX_BYTES,
    check_bytes,
)
from demur.inputs.files import ArchiveIndex, InputFile, make_disk_file, make_failing_file

_ZIP_TAIL_BYTES = 66_000  # covers the end records and the longest comment
_ZIP64_END_BYTES = 76  # the ZIP64 end record and its locator
_MAX_CACHED_ARCHIVES = 128  # each holds a file descriptor, of which macOS allows 256 by default
_MAX_CACHED_MEMBERS = 200_000
_ENCRYPTED_FLAG = 1
_METHOD_NAMES = {9: "Deflate64", 12: "bzip2", 14: "LZMA", 93: "Zstandard", 95: "XZ", 98: "PPMd"}
# Entries that mark an Office Open XML or an OpenDocument file.
_DOCUMENT_ENTRIES = ({"[Content_Types].xml", "_rels/.rels"}, {"mimetype", "META-INF/manifest.xml"})


def expand_archives(files: Iterable[InputFile], hold: Callable[[int], None] = lambda size: None) -> Iterator[InputFile]:
    """Yield `files`, with each zip replaced by its members.

    A zip that is damaged or exceeds a limit becomes one file that raises `InputError` when opened. A nested zip is
    unpacked into memory, and `hold` is called with its size first.
    """
    for index, file in enumerate(files):
        try:
            members = _list_members(file, (index,), _ArchiveBudget(hold))
        except InputError as error:
            members = [make_failing_file(file.name, error)]
        for member in members:
            container = file.name if member.archive_index and file.container else file.container
            yield replace(member, container=container, in_directory=file.in_directory)


@dataclass(frozen=True)
class _CachedArchive:
    members: list[InputFile]
    held_bytes: int  # of nested zips, which are unpacked into memory


class ArchiveCache:
    """Keeps recently used zips open, for a caller that reads the members of several zips in turn."""

    def __init__(self) -> None:
        self._archives: dict[Path, _CachedArchive] = {}  # the least recently used comes first

    def list_members(self, path: Path) -> list[InputFile]:
        """Return the members of the zip at `path`, or the file itself if it is no zip."""
        if archive := self._archives.pop(path, None):
            self._archives[path] = archive
            return archive.members
        held_sizes: list[int] = []
        members = list(expand_archives([make_disk_file(path)], held_sizes.append))
        if members[0].archive_index:
            self._archives[path] = _CachedArchive(members, sum(held_sizes))
            while len(self._archives) > 1 and self._is_over_limit():
                del self._archives[next(iter(self._archives))]
        return members

    def _is_over_limit(self) -> bool:
        archives = self._archives.values()
        return (
            len(archives) > _MAX_CACHED_ARCHIVES
            or sum(len(archive.members) for archive in archives) > _MAX_CACHED_MEMBERS
            or sum(archive.held_bytes for archive in archives) > MAX_FILE_BYTES
        )


@dataclass
class _ArchiveBudget:
    """The totals of a zip and its nested zips, which share the limits."""

    hold: Callable[[int], None]
    file_count: int = 0
    unpacked_bytes: int = 0

    def add_entries(self, entries: list[zipfile.ZipInfo]) -> None:
        """Add `entries` to the totals. Raises `InputError` if a total exceeds its limit."""
        self.file_count += len(entries)
        self.unpacked_bytes += sum(entry.file_size for entry in entries)
        check_bytes("unpacked zip", self.unpacked_bytes, MAX_UNPACKED_BYTES)
        if self.file_count > MAX_FILES:
            raise InputError(Code.TOO_LARGE, f"The zip holds {self.file_count:,} files; the limit is {MAX_FILES:,}.")


def _list_members(file: InputFile, archive_index: ArchiveIndex, budget: _ArchiveBudget) -> list[InputFile]:
    """Return the members of `file` if it is a zip, or else `file` itself. Members get `archive_index`."""
    try:
        if detect_format(file.read_head()) is not FileFormat.ZIP:
            return [file]
    except InputError as error:
        return [_replace_with_error(file, error)]
    depth = len(archive_index)
    if depth > 1:
        check_bytes("zip inside the zip", file.size, MAX_FILE_BYTES)
        budget.hold(file.size)
    with translate_decoding_errors("zip"):
        stream = file.open() if depth == 1 else io.BytesIO(file.read())
        archive = _open_zip(stream)
        weakref.finalize(archive, stream.close)
    if any(names.issubset(archive.namelist()) for names in _DOCUMENT_ENTRIES):
        return [_replace_with_error(file, InputError(Code.NOT_AN_IMAGE, "The file is an Office document."))]
    if depth > MAX_ZIP_DEPTH:
        raise InputError(Code.TOO_LARGE, f"Zips are nested more than {MAX_ZIP_DEPTH} deep.")
    entries = [entry for entry in archive.infolist() if not entry.is_dir()]
    if not entries:
        raise InputError(Code.EMPTY_INPUT, "The zip holds no files.")
    budget.add_entries(entries)
    members = []
    for entry_index, entry in enumerate(entries):
        name = f"{file.name}/" + entry.filename.replace("\\", "/")
        member = InputFile(name, entry.file_size, partial(archive.open, entry), archive_index=archive_index)
        if entry_error := _get_entry_error(entry):
            members.append(_replace_with_error(member, entry_error))
        else:
            members += _list_members(member, (*archive_index, entry_index), budget)
    return members


def _replace_with_error(file: InputFile, error: InputError) -> InputFile:
    return replace(make_failing_file(file.name, error), archive_index=file.archive_index)


def _get_entry_error(entry: zipfile.ZipInfo) -> InputError | None:
    """Return the reason why `entry` cannot be unpacked, or None if it can."""
    if entry.flag_bits & _ENCRYPTED_FLAG:
        return InputError(Code.UNREADABLE_FILE, "The file is protected by a password.")
    if entry.compress_type in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        return None
    # zipfile lacks Deflate64, and unpacks the other methods with no bound on memory.
    method = _METHOD_NAMES.get(entry.compress_type, f"method {entry.compress_type}")
    return InputError(
        Code.UNSUPPORTED_ENCODING,
        f"The zip compresses this file with {method}; Demur reads only stored and Deflate entries. "
        "Extract the zip, for example with 7-Zip, and send the extracted directory.",
    )


def _open_zip(stream: IO[bytes]) -> zipfile.ZipFile:
    """Return the archive in `stream`. Closes `stream` on any error."""
    try:
        # ZipFile builds an object for every entry, so the size of the index is checked first.
        if _read_index_size(stream) > MAX_ZIP_INDEX_BYTES:
            raise InputError(Code.TOO_LARGE, f"The zip holds more than the limit of {MAX_FILES:,} files.")
        return zipfile.ZipFile(stream)
    except Exception as error:
        stream.close()
        if isinstance(error, zipfile.BadZipFile):
            raise InputError(Code.INCOMPLETE_FILE, "The zip is incomplete: the index at its end is missing.") from error
        raise


def _read_index_size(stream: IO[bytes]) -> int:
    """Return the size in bytes of the central directory, or 0 if there is no end record."""
    stream.seek(max(0, stream.seek(0, os.SEEK_END) - _ZIP_TAIL_BYTES))
    preceding, signature, end_record = stream.read().rpartition(b"PK\x05\x06")
    if not signature:
        return 0
    zip64_record = preceding[-_ZIP64_END_BYTES:]
    size_field = zip64_record[40:48] if zip64_record.startswith(b"PK\x06\x06") else end_record[8:12]
    return int.from_bytes(size_field, "little")
