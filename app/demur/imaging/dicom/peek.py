"""Reads study attributes from the first bytes of a file whose pixels are not or cannot be decoded."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import PurePosixPath

from pydicom import Dataset, filereader, uid

from demur.errors import InputError, translate_decoding_errors
from demur.imaging.dicom.dataset import get_items, get_text
from demur.imaging.dicom.header import ImageHeader, read_header
from demur.imaging.formats import FileFormat, detect_format

PEEK_BYTES = 1 << 20
_IMAGE_PIXEL_GROUP = 0x0028
_IMAGE_TAGS_END = 0x00280100
_PIXEL_GROUP_START = 0x7FE00000
# Rejected for quality reasons, for patient safety reasons, incorrect worklist entry, and retention period expired.
_REJECTION_TITLES = {"113001", "113037", "113038", "113039"}
# Any other extension rules out a clip, radiograph or archive. DICOM names often end in a number or have none.
_OTHER_EXTENSION = re.compile(
    r"\.(?!(dcm|dic|dicom|ima|img|us|cr|dx|mp4|m4v|mov|avi|webm|mkv|gif|wmv|asf|flv|mpe?g|ts|mts|m2ts|ogv|h26[45]"
    r"|zip|rar|tar|t?gz|bz2|xz|iso|part|partial|filepart|tmp|crdownload)$)[a-z][a-z0-9]{0,9}"
)
# PDF, Office and Thumbs.db, Apple's two kinds of metadata, programs, and text in UTF-16.
_OTHER_DOCUMENT = re.compile(rb"%PDF|\xd0\xcf\x11\xe0|\0\x05\x16\x07|\0\0\0\x01Bud1|MZ|\x7fELF|\xff\xfe|\xfe\xff")
_TEXT = re.compile(rb"[^\0-\x08\x0e-\x1f]+")


def is_irrelevant_file(name: str, head: bytes) -> bool:
    """Return whether the file is certainly not part of a study: a document, raster image, report or index."""
    match detect_format(head):
        case None:
            path = PurePosixPath(name.lower())
            if path.name.startswith(("._", ".ds_store", ".~lock.")) or path.name in ("dicomdir", "lockfile", "version"):
                return True
            is_other = _OTHER_DOCUMENT.match(head) or _TEXT.fullmatch(head[:512])
            return bool((is_other and not path.suffix) or _OTHER_EXTENSION.fullmatch(path.suffix))
        case FileFormat.DICOM:
            class_name = _read_storage_class(head).name
            return "Storage" in class_name and not any(word in class_name for word in ("Image", "Volume"))
        case file_format:
            return file_format is FileFormat.RASTER


@dataclass(frozen=True)
class RejectedInstance:
    """A key that a rejection note and an image share if the note withdraws the image."""

    study_uid: str | None
    instance_uid: str | None
    attributes: tuple[str | None, ...]  # in the order of `_list_patient_attributes`; None matches any value


def list_rejection_keys(header: ImageHeader | None) -> set[RejectedInstance]:
    """Return the keys by which a rejection note can name the image with `header`.

    UIDs alone are not enough, because anonymisers give the same ones to several patients. So a note shares a key with
    an image only if no patient attribute that both have differs.
    """
    if header is None or header.instance_uid is None:
        return set()
    combinations = product(*((value, None) for value in _list_patient_attributes(header)))
    return {RejectedInstance(header.study_uid, header.instance_uid, attributes) for attributes in combinations}


def _list_patient_attributes(header: ImageHeader) -> list[str]:
    """Return the attributes that tell patients with equal UIDs apart. A missing one is ""."""
    return [str(value or "") for value in (header.patient_id, header.birth_date, header.sex, header.accession)]


def read_partial_header(head: bytes) -> ImageHeader | None:
    """Return the header in `head`, the first bytes of a file.

    Returns None unless the elements reach group 0028, because a truncated UID would name another study.
    """
    if detect_format(head) is not FileFormat.DICOM:
        return None
    # ViewCodeSequence follows the image pixel module. If `head` ends inside a sequence, parse only up to that module.
    for end_tag in (_PIXEL_GROUP_START, _IMAGE_TAGS_END):
        with suppress(InputError), translate_decoding_errors("DICOM file"):
            dataset = _parse_until(head, end_tag)
            if any(tag.group == _IMAGE_PIXEL_GROUP for tag in dataset.keys()):  # noqa: SIM118
                return read_header(dataset)
    return None


def peek_rejected_instances(head: bytes) -> frozenset[RejectedInstance]:
    """Return the images that the file withdraws, if it is an IHE rejection note (a Key Object Selection)."""
    if detect_format(head) is not FileFormat.DICOM or _read_storage_class(head) not in (
        "",
        uid.KeyObjectSelectionDocumentStorage,
    ):
        return frozenset()
    with suppress(InputError), translate_decoding_errors("DICOM file"):
        note = _parse_until(head, _PIXEL_GROUP_START)
        titles = [get_text(title, "CodeValue") for title in get_items(note, "ConceptNameCodeSequence")]
        if _REJECTION_TITLES.intersection(titles):
            return frozenset(_list_references(note))
    return frozenset()


def _list_references(note: Dataset) -> Iterator[RejectedInstance]:
    """Yield the instances in the content tree and in the evidence sequence of a Key Object Selection."""
    parents = [(note, item) for item in get_items(note, "ContentSequence")]
    for study in get_items(note, "CurrentRequestedProcedureEvidenceSequence"):
        parents += [(study, series) for series in get_items(study, "ReferencedSeriesSequence")]
    # An attribute of the note matches an image with the same value or with none.
    options = [(value, "") if value else (None,) for value in _list_patient_attributes(read_header(note))]
    for study, parent in parents:
        for reference in get_items(parent, "ReferencedSOPSequence"):
            if instance_uid := get_text(reference, "ReferencedSOPInstanceUID"):
                study_uid = get_text(study, "StudyInstanceUID") or None
                yield from (RejectedInstance(study_uid, instance_uid, attributes) for attributes in product(*options))


def _parse_until(head: bytes, end_tag: int) -> Dataset:
    """Parse the elements before `end_tag`. A deflated data set is inflated to at most `PEEK_BYTES`."""

    def is_at_end(tag: int, *_: object) -> bool:
        return tag >= end_tag

    stream = io.BytesIO(head)
    if _read_meta_text(head, "TransferSyntaxUID") != uid.DeflatedExplicitVRLittleEndian:
        return filereader.read_partial(stream, stop_when=is_at_end, force=True)
    filereader.read_preamble(stream, force=True)
    filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2)
    inflated = zlib.decompressobj(-zlib.MAX_WBITS).decompress(stream.read(), PEEK_BYTES)
    return filereader.read_dataset(io.BytesIO(inflated), False, True, stop_when=is_at_end)


def _read_storage_class(head: bytes) -> uid.UID:
    return uid.UID(_read_meta_text(head, "MediaStorageSOPClassUID"), validation_mode=0)


def _read_meta_text(head: bytes, keyword: str) -> str:
    """Return a file meta element from `head` as text, or "" if it cannot be read."""
    try:
        with translate_decoding_errors("DICOM file"):
            filereader.read_preamble(stream := io.BytesIO(head), force=True)
            return get_text(
                filereader.read_dataset(stream, False, True, stop_when=lambda tag, *_: tag.group != 2), keyword
            )
    except InputError:
        return ""
