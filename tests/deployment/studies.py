"""Builds radiographs with study tags, and reads the content of a DICOM report."""

import io

import pydicom
from pydicom import uid

from demur.inputs.files import iter_source_files
from demur.schemas.options import SummaryOptions
from tests.samples import load_chest_pixels, make_dicom

SNOMED = {
    "cardiomegaly": "8186001",
    "edema": "19242006",
    "consolidation": "95436008",
    "atelectasis": "46621007",
    "pleural_effusion": "60046008",
    "pneumothorax": "36118008",
    "mass": "4147007",
    "nodule": "27925004",
}
ANSWERS = {"positive": "52101004", "negative": "272519000", "abstain": "373068000"}
STENOSIS = "60573004"


def make_study_tags(**tags):
    return {
        "PatientID": "P-4711",
        "PatientName": "Testname^Given",
        "AccessionNumber": "ACC-815",
        "StudyDate": "20240229",
        "StudyInstanceUID": uid.generate_uid(),
    } | tags


def make_study_radiograph(tags, pixels=None, **overrides):
    return make_dicom(
        load_chest_pixels() if pixels is None else pixels,
        **{"SeriesInstanceUID": uid.generate_uid()} | tags | overrides,
    )


def predict_for_captures(predictor, *files, **options):
    """Return a prediction whose DICOM objects include the summary captures."""
    return predictor.predict_files(iter_source_files(files), SummaryOptions(heat_maps=True, **options))


def parse_dicom_bytes(data):
    return pydicom.dcmread(io.BytesIO(data))


def get_measurement_groups(report):
    """Return a dict for each measurement group but the ratio's: values by concept code, and instance UIDs as `images`.

    A group inherits the algorithm from its container and, if it names no image, the images of the impression.
    """
    impression, *_ = report.ContentSequence[-2].ContentSequence
    children = report.ContentSequence[-1].ContentSequence
    groups = [
        _map_values(children)
        | _map_values(group.ContentSequence)
        | {"images": _list_image_uids(group) or _list_image_uids(impression)}
        for group in children
        if group.ValueType == "CONTAINER"
    ]
    return [group for group in groups if "cardiothoracic_ratio" not in group]


def get_impressions(report):
    return [item.TextValue for item in report.ContentSequence[-2].ContentSequence[:-1]]


def get_priority_code(report):
    return _map_values(report.ContentSequence[-2].ContentSequence)["260870009"]


def get_predecessor_uids(report):
    """Return the (series UID, instance UID) of each report that `report` supersedes."""
    return [
        (series.SeriesInstanceUID, instance.ReferencedSOPInstanceUID)
        for study_reference in report.get("PredecessorDocumentsSequence", [])
        for series in study_reference.ReferencedSeriesSequence
        for instance in series.ReferencedSOPSequence
    ]


def _map_values(items):
    leaves = (item for item in items if item.ValueType not in ("CONTAINER", "IMAGE"))
    return {_get_code(item.ConceptNameCodeSequence): _get_value(item) for item in leaves}


def _list_image_uids(parent):
    images = (item for item in parent.get("ContentSequence", []) if item.ValueType == "IMAGE")
    return [image.ReferencedSOPSequence[0].ReferencedSOPInstanceUID for image in images]


def _get_code(sequence):
    return sequence[0].get("CodeValue") or sequence[0].LongCodeValue


def _get_value(item):
    match item.ValueType:
        case "CODE":
            return _get_code(item.ConceptCodeSequence)
        case "NUM":
            return float(item.MeasuredValueSequence[0].NumericValue)
        case _:
            return item.get("TextValue")
