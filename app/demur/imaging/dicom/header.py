"""Reads the patient, study and image attributes from DICOM tags, and rejects images that the tags rule out."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from enum import Enum, auto
from functools import cache

from pydicom import Dataset
from pydicom.sr.codedict import Collection
from pydicom.sr.coding import snomed_mapping  # type: ignore[attr-defined]

from demur.errors import Code, InputError
from demur.imaging import terms
from demur.imaging.body_parts import is_other_body_part
from demur.imaging.dicom.dataset import get_frame_count, get_items, get_number, get_sop_class_name, get_text
from demur.imaging.terms import RadiographView

# Demur's simulator writes this as the Manufacturer of every clip.
SIMULATOR_MARK = "Demur echo simulator"
# Demur writes this as the Manufacturer of its reports and heat maps.
OUTPUT_MARK = "Demur"
# The tags that assign an object to a patient and a study. A report copies them.
STUDY_TAGS = (
    "PatientID",
    "IssuerOfPatientID",
    "PatientName",
    "PatientBirthDate",
    "PatientSex",
    "StudyInstanceUID",
    "StudyID",
    "StudyDate",
    "StudyTime",
    "StudyDescription",
    "AccessionNumber",
    "ReferringPhysicianName",
)
_IMAGE_TAGS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "Rows", "Columns")
_MAX_TAG_LENGTH = 3 * 64 + 2  # a person name with three component groups
_IMAGE_DATE_TAGS = (
    "StudyDate",
    "SeriesDate",
    "AcquisitionDate",
    "AcquisitionDateTime",
    "ContentDate",
    "PerformedProcedureStepStartDate",
    "DateOfSecondaryCapture",
    "InstanceCreationDate",
)
_ADULT_YEARS = 18
_RADIOGRAPHY_MODALITIES = {"CR", "DX", "RG", "DR", "XR", "RX", "XRAY", "X-RAY"}
_UNSPECIFIED_MODALITIES = {"", "OT", "SC"}
_MIN_CINE_FRAMES = 8
_DIRECTION = re.compile("[LRAPHF]{1,3}|LEFT|RIGHT|ANTERIOR|POSTERIOR|HEAD|FOOT|FEET")
_SAGITTAL_DIRECTIONS = frozenset("AP")
# PS3.16's context groups of views, radiographic and common anatomy, the heart's parts, and species.
_CONTEXT_GROUPS = ("CID4010", "CID4009", "CID4031", "CID4", "CID7454")
_RETIRED_CODES = {"R-10214": "postero-anterior", "51185008": "Chest"}  # from earlier editions of those groups


class ImageContent(Enum):
    """What the tags say that an image shows, whether or not it can be decoded."""

    FRONTAL_CHEST = auto()  # a radiograph whose tags do not rule out a frontal view of the chest
    ULTRASOUND = auto()
    OTHER = auto()  # another modality, body part or view
    UNKNOWN = auto()


@dataclass(frozen=True)
class ImageHeader:
    """The attributes of one image. Raster images and videos have no tags, and use the defaults."""

    patient: str | None = None
    study_uid: str | None = None
    instance_uid: str | None = None
    accession: str | None = None
    study_date: str | None = None  # as 2020-06-14
    age_years: float | None = None
    sex: str | None = None  # "F", "M" or "O"
    view: str | None = None  # "PA" or "AP"
    scanner: str | None = None  # manufacturer and model
    simulated: bool = False
    is_cardiac: bool = False  # the tags name the heart or echocardiography
    is_other_organ: bool = False  # the tags name a subject of sonography other than the heart
    is_paediatric: bool = False  # the tags name a fetus, or give no age and name a paediatric exam
    patient_id: str | None = None
    patient_name: str | None = None
    issuer: str | None = None  # of `patient_id`
    birth_date: date | None = None
    content: ImageContent = ImageContent.UNKNOWN
    exposure_keys: frozenset[str] = frozenset()  # two images of one exposure share at least one key
    tags: tuple[tuple[str, str], ...] = field(default=(), repr=False, compare=False)  # keywords and values


def read_header(dataset: Dataset) -> ImageHeader:
    """Read the header attributes. Raises `InputError` for Demur's own output or a damaged required tag."""
    manufacturer = get_text(dataset, "Manufacturer")
    if manufacturer == OUTPUT_MARK:
        raise InputError(Code.OWN_OUTPUT, "The image is a heat map that Demur made. Send the radiograph itself.")
    view, _ = _read_view(dataset)
    study_date = _read_date(dataset, "StudyDate")
    sex = _read_optional_text(dataset, "PatientSex")[:1].upper()
    description_tags = ("ImageType", "StudyDescription", "SeriesDescription", "ProtocolName")
    descriptions = [*_read_body_parts(dataset), *(get_text(dataset, keyword) for keyword in description_tags)]
    age_years = _read_age_years(dataset)
    return ImageHeader(
        patient=get_text(dataset, "PatientID") or get_text(dataset, "PatientName") or None,
        study_uid=get_text(dataset, "StudyInstanceUID") or None,
        instance_uid=get_text(dataset, "SOPInstanceUID") or None,
        accession=_read_optional_text(dataset, "AccessionNumber") or None,
        study_date=study_date.isoformat() if study_date else None,
        age_years=age_years,
        sex=sex if sex in ("F", "M", "O") else None,
        view=view.value if view in (RadiographView.PA, RadiographView.AP) else None,
        scanner=" ".join(
            _read_optional_text(dataset, keyword) for keyword in ("Manufacturer", "ManufacturerModelName")
        ).strip()
        or None,
        simulated=manufacturer == SIMULATOR_MARK,
        is_cardiac=terms.matches_heart(*descriptions),
        is_other_organ=terms.matches_other_organ(*descriptions),
        is_paediatric=terms.matches_fetus(*descriptions) or (age_years is None and terms.matches_child(*descriptions)),
        patient_id=get_text(dataset, "PatientID") or None,
        patient_name=_read_optional_text(dataset, "PatientName").rstrip("^") or None,
        issuer=_read_optional_text(dataset, "IssuerOfPatientID") or None,
        birth_date=_read_date(dataset, "PatientBirthDate"),
        content=_classify_content(dataset),
        exposure_keys=_read_exposure_keys(dataset),
        tags=tuple((keyword, _read_optional_text(dataset, keyword)) for keyword in (*STUDY_TAGS, *_IMAGE_TAGS)),
    )


def is_ultrasound(dataset: Dataset) -> bool:
    """Return True for ultrasound and False for radiography. Raises `InputError` for any other modality."""
    modality = get_text(dataset, "Modality").upper()
    if modality in _UNSPECIFIED_MODALITIES:
        return "Ultrasound" in get_sop_class_name(dataset) or _is_captured_cine(dataset)
    if modality != "US" and modality not in _RADIOGRAPHY_MODALITIES:
        raise InputError(
            Code.UNSUPPORTED_MODALITY,
            f"The modality is {modality}. Demur reads chest radiographs (CR, DX) and echo clips (US).",
        )
    return modality == "US"


def require_human(dataset: Dataset) -> None:
    """Raise `InputError` if the species tags, or else the breed, name an animal."""
    names = [
        get_text(dataset, "PatientSpeciesDescription"),
        *_read_code_meanings(dataset, "PatientSpeciesCodeSequence"),
    ]
    if not any(names):
        names = [get_text(dataset, "PatientBreedDescription")]
    for species in filter(terms.matches_animal, names):
        raise InputError(Code.UNSUPPORTED_SPECIES, f"The species or breed is {species}. Demur reads humans only.")


def require_frontal_chest(dataset: Dataset) -> None:
    """Raise `InputError` if the tags rule out a standard frontal chest radiograph. Absent tags rule out nothing."""
    if body_part := _find_other_body_part(dataset):
        raise InputError(Code.UNSUPPORTED_BODY_PART, f"The body part is {body_part}. Demur reads the chest only.")
    view, view_description = _read_view(dataset)
    if view and not view.is_frontal:
        raise InputError(
            Code.UNSUPPORTED_VIEW, f"The view is {view_description}. Demur reads frontal views (PA, AP) only."
        )
    _require_upright_frontal_orientation(dataset)
    if "FOR PROCESSING" in (get_text(dataset, "PresentationIntentType") + get_sop_class_name(dataset)).upper():
        raise InputError(
            Code.FOR_PROCESSING, "The image is raw detector data. Send the FOR PRESENTATION image of the same exposure."
        )
    descriptions = [
        get_text(dataset, keyword) for keyword in ("SeriesDescription", "ImageType", "DerivationDescription")
    ]
    for series in filter(
        terms.matches_processed_series, descriptions + _read_code_meanings(dataset, "DerivationCodeSequence")
    ):
        raise InputError(
            Code.UNSUPPORTED_SERIES,
            f"The series is '{series}': a dual-energy, bone-suppressed or other derived image. Send the standard one.",
        )
    if (frames := get_frame_count(dataset)) > 1:
        raise InputError(Code.UNSUPPORTED_MODALITY, f"A radiograph has one frame; this file has {frames} frames.")


def require_known_age_unit(dataset: Dataset) -> None:
    """Raise `InputError` if PatientAge could be a child's or an adult's, and the dates do not give the age."""
    age = get_text(dataset, "PatientAge")
    if terms.has_unknown_age_unit(age) and _read_age_years(dataset) is None:
        raise InputError(
            Code.UNREADABLE_FILE,
            f"PatientAge is '{age}', whose unit is unknown or ambiguous. Write three digits and D, W, M or Y.",
        )


def _require_upright_frontal_orientation(dataset: Dataset) -> None:
    """Raise `InputError` unless rows run to the patient's left and columns to the feet, as far as the tag says."""
    row_direction, column_direction = _read_orientation(dataset)
    if row_direction in ("L", "") and column_direction in ("F", ""):
        return
    stated = f"PatientOrientation is {row_direction}\\{column_direction}"
    if _SAGITTAL_DIRECTIONS.intersection((row_direction, column_direction)):
        detail = f"{stated}: a lateral or axial view. Demur reads frontal views (L\\F) only."
    else:
        detail = (
            f"{stated}: the image is mirrored or rotated. Send it upright, with the patient's left on the right "
            "(L\\F), or correct the tag."
        )
    raise InputError(Code.UNSUPPORTED_VIEW, detail)


def _read_orientation(dataset: Dataset) -> tuple[str, str]:
    """Return the principal row and column directions (PS3.3 C.7.6.1.1.1). An absent or invalid one is ""."""
    values = [*re.split(r" *[\\/,] *| +", get_text(dataset, "PatientOrientation").upper()), ""]
    row_direction, column_direction = (value[0] if _DIRECTION.fullmatch(value) else "" for value in values[:2])
    return row_direction, column_direction


def _classify_content(dataset: Dataset) -> ImageContent:
    """Return what the tags say that the image shows.

    A mirrored, rotated, decubitus or lordotic view is refused, but is still FRONTAL_CHEST: it can show a finding.
    """
    try:
        if is_ultrasound(dataset):
            return ImageContent.ULTRASOUND
        if "Rows" not in dataset:  # truncated, possibly before the NumberOfFrames that marks a captured cine
            return ImageContent.UNKNOWN
        view, _ = _read_view(dataset)
        is_lateral_orientation = not _SAGITTAL_DIRECTIONS.isdisjoint(_read_orientation(dataset))
        is_other_view = view in (RadiographView.LATERAL, RadiographView.OBLIQUE) if view else is_lateral_orientation
        if is_other_view or _find_other_body_part(dataset):
            return ImageContent.OTHER
        return ImageContent.FRONTAL_CHEST if get_frame_count(dataset) == 1 else ImageContent.UNKNOWN
    except InputError as error:
        return ImageContent.OTHER if error.code is Code.UNSUPPORTED_MODALITY else ImageContent.UNKNOWN


def _read_exposure_keys(dataset: Dataset) -> frozenset[str]:
    """Return the values that link an image to its exposure: its source image, irradiation event and acquisition time.

    The image's own UID is not included, because anonymisers give one UID to unrelated images.
    """
    keys = [_read_optional_text(dataset, "IrradiationEventUID")]
    with suppress(InputError):
        keys += [
            _read_optional_text(source, "ReferencedSOPInstanceUID")
            for source in get_items(dataset, "SourceImageSequence")
        ]
    date_and_time = _read_optional_text(dataset, "AcquisitionDate").rjust(8) + _read_optional_text(
        dataset, "AcquisitionTime"
    )
    acquired_at = _read_optional_text(dataset, "AcquisitionDateTime") or date_and_time
    # A time counts only if it has seconds, and is not the midnight that anonymisers write.
    if re.match(r".{8}(?!000000)\d{6}", acquired_at):
        keys.append(acquired_at)
    return frozenset(filter(None, keys))


def _is_captured_cine(dataset: Dataset) -> bool:
    """Return whether a multi-frame secondary capture is a cine, and not a stack of radiographs."""
    if get_items(dataset, "SequenceOfUltrasoundRegions"):
        return get_frame_count(dataset) > 1
    has_frame_timing = (
        any(get_number(dataset, keyword) for keyword in ("FrameTime", "CineRate")) or "FrameTimeVector" in dataset
    )
    has_radiograph_tags = get_text(dataset, "ViewPosition") or any(map(terms.matches_chest, _read_body_parts(dataset)))
    return get_frame_count(dataset) >= _MIN_CINE_FRAMES and (has_frame_timing or not has_radiograph_tags)


def _read_view(dataset: Dataset) -> tuple[RadiographView | None, str]:
    """Return the view from the most reliable tag that names one, and that tag's text."""
    code_meanings = [
        *_read_code_meanings(dataset, "ViewCodeSequence"),
        *(
            name
            for view in get_items(dataset, "ViewCodeSequence")
            for name in _read_code_meanings(view, "ViewModifierCodeSequence")
        ),
    ]
    sources = [get_text(dataset, "ViewPosition"), " ".join(code_meanings)]
    sources += [get_text(dataset, keyword) for keyword in ("SeriesDescription", "ProtocolName")]
    candidates = [(view, description) for description in sources if (view := terms.parse_view(description))]
    if not candidates:
        return None, ""
    # A decubitus or lordotic view is also AP or PA, so AP or PA in a preferred tag does not contradict it.
    for view, description in candidates:
        if view in (RadiographView.DECUBITUS, RadiographView.AXIAL):
            return view, description
    preferred_view, _ = candidates[0]
    for view, description in candidates:
        if preferred_view.is_frontal and view in (RadiographView.PA, RadiographView.AP):
            return view, description
    return candidates[0]


def _read_body_parts(dataset: Dataset) -> list[str]:
    """Return the non-empty values of BodyPartExamined and AnatomicRegionSequence."""
    names = [
        get_text(dataset, "BodyPartExamined"),
        " and ".join(_read_code_meanings(dataset, "AnatomicRegionSequence")),
    ]
    return [part for part in names if part]


def _find_other_body_part(dataset: Dataset) -> str | None:
    """Return the tag text that names a body part other than the chest. Descriptions count only without a part tag."""
    body_parts = _read_body_parts(dataset)
    coded_regions = _read_code_meanings(dataset, "AnatomicRegionSequence")
    for body_part in body_parts:
        is_standard_code = body_part in coded_regions and body_part in _load_snomed_meanings().values()
        if is_other_body_part(body_part, is_standard_code=is_standard_code):
            return body_part
    if body_parts:
        return None
    keywords = ("SeriesDescription", "ProtocolName", "StudyDescription")
    description = " ".join(get_text(dataset, keyword) for keyword in keywords).strip()
    return description if terms.matches_other_body_part(description) else None


def _read_code_meanings(dataset: Dataset, keyword: str) -> list[str]:
    """Return the meaning of each code in a sequence. The standard's is preferred: a file's can be translated."""
    meanings = []
    for item in get_items(dataset, keyword):
        code = get_text(item, "CodeValue")
        scheme = get_text(item, "CodingSchemeDesignator").upper()
        standard_meaning = (
            _load_snomed_meanings().get(snomed_mapping["SRT"].get(code, code)) if scheme[:1] in ("S", "") else None
        )
        meanings.append(standard_meaning or get_text(item, "CodeMeaning"))
    return meanings


@cache
def _load_snomed_meanings() -> dict[str, str]:
    codes = [code for group in reversed(_CONTEXT_GROUPS) for code in Collection(group).concepts.values()]
    return {code.value: code.meaning for code in codes if code.scheme_designator == "SCT"} | _RETIRED_CODES


def _read_optional_text(dataset: Dataset, keyword: str) -> str:
    """Return a single-valued tag as text, or "" if it is damaged. Use it for tags that no verdict depends on."""
    with suppress(InputError):
        if "\\" not in (tag_text := get_text(dataset, keyword)):
            return tag_text[:_MAX_TAG_LENGTH]
    return ""


def _read_date(dataset: Dataset, keyword: str) -> date | None:
    """Return a date tag, or None if it is invalid or a placeholder: 1901 or earlier, or 1970-01-01."""
    with suppress(ValueError):
        parsed_date = date.fromisoformat(re.sub(r"[./-]", "", _read_optional_text(dataset, keyword))[:8])
        if parsed_date.year > 1901 and parsed_date != date(1970, 1, 1):
            return parsed_date
    return None


def _read_age_years(dataset: Dataset) -> float | None:
    """Return the age from PatientAge, else from the birth date and the image date, else None."""
    tagged_age = terms.parse_age_years(get_text(dataset, "PatientAge"))
    birth_date = _read_date(dataset, "PatientBirthDate")
    image_date = next(filter(None, (_read_date(dataset, keyword) for keyword in _IMAGE_DATE_TAGS)), None)
    reference_date = image_date or date.today()
    if tagged_age or not birth_date or birth_date >= reference_date:  # anonymisers set the birth date to the study date
        return tagged_age
    years = (
        reference_date.year
        - birth_date.year
        - ((reference_date.month, reference_date.day) < (birth_date.month, birth_date.day))
    )
    # Without an image date, today's age is only an upper bound, which suffices to identify a child.
    return years if image_date or years < _ADULT_YEARS else tagged_age
