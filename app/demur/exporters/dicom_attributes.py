"""The attributes that all of Demur's DICOM objects have: patient, study, series, equipment and algorithm."""

import io
import re
from collections.abc import Iterable
from typing import Any

from highdicom import sr
from pydicom import Dataset, uid

from demur.exporters import codes
from demur.exporters.identifiers import SOFTWARE_VERSION, derive_series_uid, derive_uid
from demur.imaging.dicom.header import OUTPUT_MARK, STUDY_TAGS
from demur.schemas.results import ModelIdentity, SourceImage

_MAX_LONG_STRING_BYTES = 64
_DATE = r"[12]\d{3}(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
# For each tag: the pattern of a valid value, and the separators that older equipment inserts.
_VALUE_FORMATS = {
    "PatientBirthDate": (_DATE, "[-./]"),
    "StudyDate": (_DATE, "[-./]"),
    "StudyTime": (r"([01]\d|2[0-3])([0-5]\d([0-5]\d(\.\d{1,6})?)?)?", ":"),
    "PatientSex": ("[MFO]", " "),
}


def build_series_arguments(source: SourceImage, series_number: int, description: str) -> dict[str, Any]:
    """Return highdicom's arguments for an object in the study of `source`."""
    return {
        "study_instance_uid": source.tags["StudyInstanceUID"],
        "series_instance_uid": derive_series_uid(source, series_number),
        "series_number": series_number,
        "series_description": description,
        "manufacturer": OUTPUT_MARK,
        "manufacturer_model_name": OUTPUT_MARK,
        "software_versions": SOFTWARE_VERSION,
        "content_qualification": "RESEARCH",
        "specific_character_set": "ISO_IR 192",
        "transfer_syntax_uid": uid.ExplicitVRLittleEndian,
    }


def set_origin_attributes(dataset: Dataset, source: SourceImage, models: Iterable[ModelIdentity]) -> None:
    """Copy the patient and study attributes of `source` to `dataset`, and list `models` as contributing equipment.

    An invalid value is normalised or emptied. highdicom's own copy rejects an invalid date or sex, fails on a retired
    SOP class, and quotes an invalid name in a warning.
    """
    for keyword in STUDY_TAGS:
        value = source.tags[keyword]
        if keyword in _VALUE_FORMATS:
            pattern, separators = _VALUE_FORMATS[keyword]
            value = re.sub(separators, "", value)
            value = value if re.fullmatch(pattern, value, re.ASCII) else ""
        setattr(dataset, keyword, value)
    dataset.ContributingEquipmentSequence = [_build_equipment_item(model) for model in dict.fromkeys(models)]


def _build_equipment_item(model: ModelIdentity) -> Dataset:
    """Return the item by which IHE AI Results identifies an algorithm."""
    item = Dataset()
    item.PurposeOfReferenceCodeSequence = [sr.CodedConcept.from_code(codes.PROCESSING_ALGORITHM)]
    item.Manufacturer = OUTPUT_MARK
    # A bundle's name is free text, and a backslash would separate values.
    item.ManufacturerModelName = model.name.replace("\\", "/").encode()[:_MAX_LONG_STRING_BYTES].decode(errors="ignore")
    item.SoftwareVersions = model.version
    item.DeviceUID = derive_uid(model.name, model.version)
    return item


def encode_dataset(dataset: Dataset) -> bytes:
    """Return `dataset` as a DICOM file."""
    stream = io.BytesIO()
    dataset.save_as(stream, enforce_file_format=True)
    return stream.getvalue()
