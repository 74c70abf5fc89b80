"""The policy on files that were not used.

Such a file is *irrelevant* if it could not have changed an answer: a lateral view, another body part, a report, a
rejected instance, or a raw or derived twin of an image that was read. Every other one is *unread*, whatever the
cause, and makes its study incomplete.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from demur.errors import Code, InputError, SkippedFile
from demur.imaging.dicom.header import ImageContent, ImageHeader
from demur.imaging.dicom.peek import (
    PEEK_BYTES,
    RejectedInstance,
    is_irrelevant_file,
    peek_rejected_instances,
    read_partial_header,
)
from demur.inputs.files import ArchiveIndex, InputFile, read_head_or_empty

ANYWHERE = "\0anywhere"  # a value of `FileFailure.scope` that equals no container

# These codes prove that a file is irrelevant. `unsupported_view` does not: it also covers a mirrored frontal view.
_IRRELEVANT_CODES = {Code.NOT_AN_IMAGE, Code.UNSUPPORTED_BODY_PART, Code.OWN_OUTPUT, Code.NO_MODEL}
_TWIN_CODES = {Code.FOR_PROCESSING, Code.UNSUPPORTED_SERIES}


@dataclass(frozen=True)
class UnreadFile:
    """A file that was not used."""

    skipped: SkippedFile
    header: ImageHeader | None  # None if the header cannot be read either
    may_affect_result: bool = True  # True if it is unread, False if it is irrelevant


@dataclass(frozen=True)
class FileFailure:
    """A file that failed, with what is needed to find its study."""

    unread: UnreadFile
    scope: str | None  # for an unread file with no header: the container of the studies that it affects, or ANYWHERE
    container: str | None = None
    archive_index: ArchiveIndex = ()
    rejected_instances: frozenset[RejectedInstance] = frozenset()  # not empty if the file is a rejection note


def make_file_failure(file: InputFile, error: InputError) -> FileFailure:
    """Classify `file`, which failed with `error`, as unread or irrelevant.

    An unread file with no header affects every study of the input. If it was found by listing a directory, it affects
    only the studies with a file in the same directory or zip.
    """
    head = read_head_or_empty(file, PEEK_BYTES)
    is_unrelated = is_irrelevant_file(file.name, head)
    header = None if is_unrelated else read_partial_header(head)
    is_other_content = header is not None and header.content is ImageContent.OTHER
    is_unread = not (is_unrelated or is_other_content or error.code in _IRRELEVANT_CODES)
    scope = None
    if is_unread and header is None:
        scope = file.container if file.in_directory else ANYWHERE
    return FileFailure(
        UnreadFile(SkippedFile(file=file.name, code=error.code, detail=error.detail), header, is_unread),
        scope,
        file.container,
        file.archive_index,
        peek_rejected_instances(head) if header is None else frozenset(),
    )


def resolve_relevance(
    files: Sequence[UnreadFile], content: ImageContent, read_headers: Sequence[ImageHeader]
) -> list[UnreadFile]:
    """Return the unused `files` of one study, with `may_affect_result` set for a result on images of `content`.

    Unread images of another task are dropped. `read_headers` are the headers of the images that were read. Each
    excuses at most one raw twin.
    """
    without_raw_twin = list(read_headers)
    resolved = []
    for file in files:
        is_unread = file.may_affect_result
        if is_unread and file.header and file.header.content not in (content, ImageContent.UNKNOWN):
            continue
        if is_unread and file.header and file.skipped.code in _TWIN_CODES:
            is_raw = file.skipped.code is Code.FOR_PROCESSING
            candidates = without_raw_twin if is_raw else read_headers
            twin = next((header for header in candidates if _is_same_exposure(file.header, header)), None)
            is_unread = twin is None
            if twin and is_raw:
                without_raw_twin.remove(twin)
        resolved.append(replace(file, may_affect_result=is_unread))
    return resolved


def _is_same_exposure(first: ImageHeader, second: ImageHeader) -> bool:
    if first.view and second.view and first.view != second.view:
        return False
    return (
        first.instance_uid in second.exposure_keys
        or second.instance_uid in first.exposure_keys
        or not first.exposure_keys.isdisjoint(second.exposure_keys)
    )
