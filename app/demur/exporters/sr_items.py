"""Content items of a Structured Report (PS3.3 C.17.3), encoded in explicit VR little endian with UTF-8 text.

An item is the bytes of its data elements, in tag order. A tree of highdicom or pydicom data sets takes longer to build
and write than the inference does, so pydicom encodes single elements, and each code is encoded once.
"""

import struct
from collections.abc import Iterable, Sequence
from enum import StrEnum
from functools import cache, lru_cache

from pydicom import DataElement, config, datadict, filewriter
from pydicom.filebase import DicomBytesIO
from pydicom.sr.coding import Code
from pydicom.tag import ItemTag, Tag

_MAX_SHORT_CODE_LENGTH = 16
_get_tag = cache(Tag)


class Relationship(StrEnum):
    CONTAINS = "CONTAINS"
    CONCEPT_MODIFIER = "HAS CONCEPT MOD"
    OBSERVATION_CONTEXT = "HAS OBS CONTEXT"
    INFERRED_FROM = "INFERRED FROM"
    SELECTED_FROM = "SELECTED FROM"


def encode_container(name: Code, children: Sequence[bytes]) -> bytes:
    continuity = _encode_constant("ContinuityOfContent", "SEPARATE")
    return _encode_head(Relationship.CONTAINS, "CONTAINER", name) + continuity + encode_children(children)


def encode_text(relationship: Relationship, name: Code, text: str, children: Sequence[bytes] = ()) -> bytes:
    return _encode_head(relationship, "TEXT", name) + _encode_element("TextValue", text) + encode_children(children)


def encode_uid(relationship: Relationship, name: Code, uid: str) -> bytes:
    return _encode_head(relationship, "UIDREF", name) + _encode_element("UID", uid)


def encode_code(relationship: Relationship, name: Code, value: Code, children: Sequence[bytes] = ()) -> bytes:
    concept = _encode_code_sequence("ConceptCodeSequence", *value[:3])
    return _encode_head(relationship, "CODE", name) + concept + encode_children(children)


def encode_number(name: Code, value: float, unit: Code, children: Sequence[bytes] = ()) -> bytes:
    units = _encode_code_sequence("MeasurementUnitsCodeSequence", *unit[:3])
    measured = _encode_sequence("MeasuredValueSequence", [units + _encode_element("NumericValue", f"{value:g}")])
    return _encode_head(Relationship.CONTAINS, "NUM", name) + measured + encode_children(children)


def encode_image(relationship: Relationship, name: Code, class_uid: str, instance_uid: str) -> bytes:
    reference = _encode_element("ReferencedSOPClassUID", class_uid)
    reference += _encode_element("ReferencedSOPInstanceUID", instance_uid)
    return _encode_sequence("ReferencedSOPSequence", [reference]) + _encode_head(relationship, "IMAGE", name)


def encode_polyline(name: Code, points_px: Iterable[tuple[float, float]], image: bytes) -> bytes:
    """Return the line that a measurement is inferred from. `image` is the SELECTED FROM item."""
    return (
        _encode_head(Relationship.INFERRED_FROM, "SCOORD", name)
        + encode_children([image])
        + _encode_element("GraphicData", [coordinate for point in points_px for coordinate in point])
        + _encode_constant("GraphicType", "POLYLINE")
    )


def encode_children(children: Sequence[bytes]) -> bytes:
    """Return the Content Sequence of `children`, or nothing if there are none."""
    return _encode_sequence("ContentSequence", children) if children else b""


def _encode_head(relationship: Relationship, value_type: str, name: Code) -> bytes:
    return (
        _encode_constant("RelationshipType", relationship)
        + _encode_constant("ValueType", value_type)
        + _encode_code_sequence("ConceptNameCodeSequence", *name[:3])
    )


@lru_cache(maxsize=1024)
def _encode_code_sequence(keyword: str, value: str, scheme: str, meaning: str) -> bytes:
    elements = [_encode_element("CodingSchemeDesignator", scheme), _encode_element("CodeMeaning", meaning)]
    if len(value.encode()) > _MAX_SHORT_CODE_LENGTH:
        elements.append(_encode_element("LongCodeValue", value))
    else:
        elements.insert(0, _encode_element("CodeValue", value))
    return _encode_sequence(keyword, [b"".join(elements)])


def _encode_sequence(keyword: str, items: Iterable[bytes]) -> bytes:
    """Return a sequence of defined length (PS3.5 7.5)."""
    tag = _get_tag(keyword)
    body = b"".join(struct.pack("<HHI", ItemTag.group, ItemTag.element, len(item)) + item for item in items)
    return struct.pack("<HH2s2xI", tag.group, tag.element, b"SQ", len(body)) + body


def _encode_element(keyword: str, value: str | list[float]) -> bytes:
    tag = _get_tag(keyword)
    # A source's invalid UID is copied unchanged, and a validation warning would quote it.
    element = DataElement(tag, datadict.dictionary_VR(tag), value, validation_mode=config.IGNORE)
    stream = DicomBytesIO()
    stream.is_implicit_VR = False
    stream.is_little_endian = True
    filewriter.write_data_element(stream, element, ["utf_8"])
    return stream.getvalue()


_encode_constant = cache(_encode_element)  # for defined terms only, never for a patient's data
