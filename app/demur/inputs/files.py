"""Lists paths, directories and bytes as `InputFile` objects, whose content is read on demand."""

import hashlib
import io
import os
import stat
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import IO, NoReturn

from demur.errors import Code, InputError, translate_decoding_errors
from demur.imaging.formats import HEAD_BYTES, detect_format, require_format
from demur.imaging.limits import MAX_FILE_BYTES, check_bytes

InputSource = str | os.PathLike[str] | bytes
# The index of a zip in the input, then the entry index of each nested zip. Empty for a file that is in no zip.
ArchiveIndex = tuple[int, ...]

UPLOAD_NAME = "upload"  # the name of a file that was sent without one
CHUNK_BYTES = 1 << 20
_VIEW_DIRECTORY_NAMES = ("plax", "psax")
_DISC_SIGNATURE_OFFSET = 0x8001
_DISC_SIGNATURES = (b"CD001", b"BEA01")  # ISO 9660 and UDF


@dataclass(frozen=True)
class InputFile:
    """One input file. `open` returns a new binary stream on each call."""

    name: str  # a path with forward slashes, in which a zip is a directory
    size: int
    open: Callable[[], IO[bytes]]
    container: str | None = None  # identifies its directory, or the zip that contains it
    in_directory: bool = False  # True if it was found by listing a directory, False if the caller named or sent it
    path: Path | None = None  # None for an upload or a zip member
    archive_index: ArchiveIndex = ()

    @classmethod
    def from_bytes(cls, name: str, data: bytes) -> InputFile:
        """Return a file whose content is `data`."""
        return cls(name, len(data), lambda: io.BytesIO(data))

    def validate(self) -> None:
        """Raise `InputError` if the size or the signature rules the file out, without reading all of it."""
        head = self.read_head()
        if detect_format(head) is None and self._is_disc_image():
            raise InputError(
                Code.UNSUPPORTED_FORMAT,
                "The file is a disc image (ISO). Mount or extract it, and send the directory inside.",
            )
        check_bytes("file", self.size, MAX_FILE_BYTES)
        require_format(head)

    def read_head(self, size: int = HEAD_BYTES) -> bytes:
        """Return the first `size` bytes."""
        with translate_decoding_errors("file"), self.open() as stream:
            return stream.read(size)

    def read(self) -> bytes:
        """Return the whole content. Raises `InputError` if it is larger than `MAX_FILE_BYTES`."""
        check_bytes("file", self.size, MAX_FILE_BYTES)
        return b"".join(self.iter_chunks(self.size))

    def iter_chunks(self, max_chunk_bytes: int = CHUNK_BYTES) -> Iterator[bytes]:
        """Yield exactly `size` bytes in total. Raises `InputError` if the file is shorter."""
        remaining_bytes = self.size
        with translate_decoding_errors("file"), self.open() as stream:
            while remaining_bytes:
                chunk = stream.read(min(max_chunk_bytes, remaining_bytes))
                if not chunk:
                    raise InputError(Code.INCOMPLETE_FILE, "The file is incomplete: it is shorter than it was listed.")
                remaining_bytes -= len(chunk)
                yield chunk

    def _is_disc_image(self) -> bool:
        if self.size <= _DISC_SIGNATURE_OFFSET:
            return False
        head = self.read_head(_DISC_SIGNATURE_OFFSET + len(_DISC_SIGNATURES[0]))
        return head[_DISC_SIGNATURE_OFFSET:] in _DISC_SIGNATURES


def iter_source_files(sources: Iterable[InputSource]) -> Iterator[InputFile]:
    """Yield the files of `sources`, each of which is a file path, a directory path or a file's content."""
    for source in sources:
        if isinstance(source, bytes):
            yield InputFile.from_bytes(UPLOAD_NAME, source)
        else:
            yield from iter_path_files(Path(source))


def iter_path_files(path: Path) -> Iterator[InputFile]:
    """Yield the file at `path`, or all files under the directory `path` in sorted order."""
    if not path.is_dir():
        yield replace(make_disk_file(path), container=get_container(path.parent))
        return
    listing_errors: list[OSError] = []
    for directory, subdirectories, names in os.walk(path, onerror=listing_errors.append):
        subdirectories.sort()
        container = get_container(Path(directory))
        # A symbolic link to a directory is not followed, so it is reported as an unreadable file.
        links = [name for name in subdirectories if Path(directory, name).is_symlink()]
        for name in sorted(names + links):
            yield replace(make_disk_file(Path(directory, name)), container=container, in_directory=True)
    for error in listing_errors:
        unlisted = Path(error.filename)
        yield replace(make_disk_file(unlisted), container=get_container(unlisted.parent), in_directory=True)


def get_container(directory: Path) -> str:
    """Return `InputFile.container` for the files in `directory`."""
    return os.path.realpath(strip_view_directories(directory))


def strip_view_directories[PathType: PurePath](directory: PathType) -> PathType:
    """Return `directory` without trailing PLAX and PSAX components, which hold parts of one exam."""
    while directory.name.lower() in _VIEW_DIRECTORY_NAMES:
        directory = directory.parent
    return directory


def locate_upload[FileType: InputFile](file: FileType, directory_label: str | None, was_listed: bool) -> FileType:
    """Return the uploaded `file` with `container` and `in_directory` set.

    `Client` sends `directory_label` and `was_listed`. A browser sends neither, but names each file of a dropped
    directory by its relative path.
    """
    if directory_label:
        return replace(file, container=directory_label, in_directory=was_listed)
    directory = PurePosixPath(file.name).parent
    if not directory.name or PureWindowsPath(file.name).anchor:
        return file
    return replace(file, container=str(strip_view_directories(directory)), in_directory=True)


def make_disk_file(path: Path) -> InputFile:
    """Return the file at `path`. If it is no readable regular file, opening the result raises `InputError`."""
    name = os.fsencode(path.as_posix()).decode(errors="replace")  # JSON cannot encode surrogate escapes
    try:
        status = path.stat()
        if stat.S_ISREG(status.st_mode):
            return InputFile(name, status.st_size, lambda: path.open("rb"), path=path)
        if stat.S_ISDIR(status.st_mode):
            os.scandir(path).close()
        cause = "is not a regular file"
    except FileNotFoundError:
        cause = "does not exist"
    except OSError as error:
        cause = f"cannot be read: {error.strerror}"
    return replace(make_failing_file(name, InputError(Code.UNREADABLE_FILE, f"The path {cause}.")), path=path)


def make_failing_file(name: str, error: InputError) -> InputFile:
    """Return a file that raises `error` when opened, so that a listing error is reported in input order."""

    def raise_error() -> NoReturn:
        raise error

    return InputFile(name, 0, raise_error)


def read_head_or_empty(file: InputFile, size: int) -> bytes:
    """Return the first `size` bytes of `file`, or no bytes if it cannot be read."""
    try:
        return file.read_head(size)
    except InputError:
        return b""


def compute_fingerprint(content: bytes | Iterable[bytes]) -> int:
    """Return the first 64 bits of the SHA-256 of `content`, which may be given in chunks."""
    digest = hashlib.sha256()
    for chunk in [content] if isinstance(content, bytes) else content:
        digest.update(chunk)
    return int.from_bytes(digest.digest()[:8], signed=True)
