"""Detects from DICOM tags the acquisitions that no echo model was trained on."""

import re

from pydicom import Dataset

from demur.imaging.dicom.dataset import get_items, get_number, get_sop_class_name, get_text
from demur.imaging.terms import compile_terms, normalise_text
from demur.schemas.results import ClipExclusionReason

_TRANSOESOPHAGEAL = compile_terms("TEE TOE ETO ETE T_[EO]_E [234]_DT[EO]E", "TRANS_?(?:O?E?|Œ)SO(?:PH|F) 経食道 经食管")
_TTE_BEFORE_OR_AFTER_TEE = re.compile(r"\bTTE (?:PRE|BEFORE|POST|AFTER) T[EO]E\b")
_TRANSOESOPHAGEAL_PROBE = compile_terms("X_[0-9]+_2_T S_[0-9]+_[23]_T 6_(?:VT|TC) [VZ]_[56]_MS?")
_VOLUME = compile_terms("[34]_D FULL_VOLUME")
_VOLUME_SOP_CLASSES = ("Enhanced US Volume Storage", "1.2.840.113543.6.6.1.3.10002")  # the second is Philips's
_VOLUME_IMAGE_TYPE_BITS = 0x0440  # PS3.3 C.8.5.6.1.1: 3D rendering, and spatially related frames
_STRESS = compile_terms(
    r"EXER EXERCISE DSE DOBU\w* TREADMILL BIKE BICYCLE EFFORT ESFUERZO SFORZO ESTRES DIPYRIDAMOLE ADENOSINE",
    "(?<!DI)STRESS BELASTUNG INSPANNING 負荷",
)
_STRESS_STAGE = compile_terms("PEAK POST IMPOST RECOVERY DOSE [1-9][0-9]*_(?:MCG|UG|WATTS?)")
# Diagnoses and symptoms that contain a word of `_STRESS`.
_STRESS_INDICATION = re.compile(
    r"\bSTRESS (?:INDUCED )?CARDIOMYOPATHY|\bTAKOTSUBO STRESS INDUCED|\b(?:EXERCISE|EFFORT) INTOLERANCE"
    r"|\b(?:DYSPNO?EA|ANGINA|PAIN|SYNCOPE) ON (?:EXERCISE|EFFORT)\b"
)
_REST = compile_terms(r"REST RESTING BASE BASELINE BASAL PRE PRE(?:STRESS|EXER\w*) RUHE REPOS REPOSO RIPOSO RUST")
_CONTRAST = compile_terms(
    "LVO MCE CEUS BUBBLES? AGITATED DEFINITY LUMINITY OPTISON SONOVUE LUMASON PERFLUTREN", "[CK]ONTRAST 造影"
)
_NEGATION = re.compile(
    r"\b(?:WITHOUT|W O|WO|NO|NON|NOT|PRE|OHNE|SANS|SIN|SENZA) ?(?:[CK]ONTRAST|STRESS)\w*|\bCONTRAST NONE\b"
)
_NO_AGENT = compile_terms("NO NONE NOT NA N_A UNKNOWN KEIN KEINE AUCUN", "^0$")


def detect_unsupported_acquisition(dataset: Dataset) -> ClipExclusionReason | None:
    """Return why the tags rule out a resting, unenhanced, two-dimensional transthoracic clip, or None."""
    if _is_transoesophageal(dataset):
        return ClipExclusionReason.TRANSOESOPHAGEAL
    if _is_volume(dataset):
        return ClipExclusionReason.VOLUME
    if _is_under_stress(dataset):
        return ClipExclusionReason.STRESS
    if _has_contrast(dataset):
        return ClipExclusionReason.CONTRAST
    return None


def _is_transoesophageal(dataset: Dataset) -> bool:
    """An ImageType of TTE overrules the descriptions, which may cover a combined study."""
    image_type = _read_words(dataset, "ImageType")
    probe = _read_words(dataset, "TransducerData")
    if _TRANSOESOPHAGEAL.search(f"{image_type} {probe}") or _TRANSOESOPHAGEAL_PROBE.search(probe):
        return True
    descriptions = _read_words(dataset, "StudyDescription", "SeriesDescription", "ProtocolName")
    descriptions = _TTE_BEFORE_OR_AFTER_TEE.sub("", descriptions)
    return "TTE" not in image_type.split() and bool(_TRANSOESOPHAGEAL.search(descriptions))


def _is_volume(dataset: Dataset) -> bool:
    bit_maps = re.findall(r"^(?:[^\\]*\\){3}([0-9A-Fa-f]{4})\b", get_text(dataset, "ImageType"))
    series = _read_words(dataset, "SeriesDescription")
    has_frame_times = "FrameTime" in dataset or "FrameTimeVector" in dataset
    return bool(
        get_sop_class_name(dataset) in _VOLUME_SOP_CLASSES
        or get_text(dataset, "DimensionOrganizationType").upper().startswith("3D")
        or any(int(bit_map, 16) & _VOLUME_IMAGE_TYPE_BITS for bit_map in bit_maps)
        or (get_number(dataset, "SpacingBetweenSlices") and not has_frame_times)
        or (_VOLUME.search(series) and "2 D" not in series)
    )


def _is_under_stress(dataset: Dataset) -> bool:
    """A clip of a stress study counts as stressed unless its stage, or else its series, is named as rest."""
    stage_codes = [_read_words(code, "CodeMeaning") for code in get_items(dataset, "StageCodeSequence")]
    stage = " ".join([_read_words(dataset, "StageName"), *stage_codes]).strip()
    phase = stage or _read_words(dataset, "SeriesDescription")
    if _REST.search(phase) and not _STRESS_STAGE.search(phase) and not _STRESS.search(_remove_rest_prefix(phase)):
        return False
    descriptions = _read_words(dataset, "StudyDescription", "SeriesDescription", "ProtocolName")
    descriptions = _STRESS_INDICATION.sub("", descriptions)
    return bool(
        _STRESS.search(_NEGATION.sub("", f"{stage} {descriptions}"))
        or _STRESS_STAGE.search(stage)
        or get_number(dataset, "NumberOfStages") > 1
    )


def _remove_rest_prefix(words: str) -> str:
    """Return `words` without a phrase such as PRE STRESS, which names the rest stage."""
    return re.sub(r"\bPRE ?\w+", "", words)


def _has_contrast(dataset: Dataset) -> bool:
    """StudyDescription is not read: most clips of an exam "with contrast" are taken before the injection."""
    agent = _read_words(dataset, "ContrastBolusAgent")
    if (agent and not _NO_AGENT.search(agent)) or get_items(dataset, "ContrastBolusAgentSequence"):
        return True
    descriptions = _read_words(dataset, "ImageType", "SeriesDescription", "ProtocolName", "ProcessingFunction")
    return bool(_CONTRAST.search(_NEGATION.sub("", descriptions)))


def _read_words(dataset: Dataset, *keywords: str) -> str:
    """Return the normalised text of the tags `keywords`."""
    return normalise_text(" ".join(get_text(dataset, keyword) for keyword in keywords))
