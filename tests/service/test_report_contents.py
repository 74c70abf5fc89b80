"""Locations, the ratio and heat maps in each report format, from results with known values."""

import io
import subprocess

import highdicom
import numpy as np
import pytest
from fhir.resources.R4B.bundle import Bundle
from pydicom import filewriter, uid
from pydicom.filebase import DicomBytesIO
from rich.console import Console

from demur import Predictor
from demur.exporters.dicom import build_dicom_objects
from demur.exporters.fhir import build_fhir_bundle
from demur.exporters.tables import print_tables
from demur.schemas.results import ChestVerdicts
from demur.tasks.impression import build_impression
from tests.deployment.studies import (
    get_impressions,
    make_study_radiograph,
    make_study_tags,
    parse_dicom_bytes,
    predict_for_captures,
)
from tests.programs import find_program, run_program
from tests.samples import encode_image, load_chest_pixels, make_simulated_clip

CYAN = (0, 229, 255)
HEART = [[0.4, 0.6], [0.7, 0.6]]
THORAX = [[0.2, 0.7], [0.8, 0.7]]


def make_heat_map(row, column, height=100):
    """Return a 4 x 4 map on the default scale, with one cell of `height`."""
    values = np.full((4, 4), -1.0)
    values[row, column] = height
    return {"values": values.tolist(), "peak": ((column + 0.5) / 4, (row + 0.5) / 4)}


EFFUSION = ChestVerdicts(
    triage={"decision": "abnormal"},
    findings={
        "pleural_effusion": {
            "decision": "positive",
            "probability": 0.9,
            "location": {"side": "right", "zone": "lower"},
            "heat_map": make_heat_map(3, 0),
        },
        "edema": {"decision": "negative", "probability": 0.01, "heat_map": make_heat_map(0, 0)},
        "atelectasis": {"decision": "abstain", "reason": "low_confidence", "heat_map": make_heat_map(0, 3)},
    },
    flags={"pneumothorax": {"probability": 0.8, "location": {"side": "left"}}},
    not_excluded={"mass": {"probability": 0.1}},
    measurements={"cardiothoracic_ratio": {"value": 0.5, "heart": HEART, "thorax": THORAX}},
)
UNDECIDED = ChestVerdicts(
    triage={"decision": "abstain", "reason": "low_confidence"},
    findings={"atelectasis": EFFUSION.findings["atelectasis"]},
)


def replace_verdicts(prediction, *verdict_sets):
    """Return `prediction` with the verdicts of each result replaced."""
    results = []
    for result, verdicts in zip(prediction.results, verdict_sets, strict=True):
        result = result.model_copy(update=dict(verdicts))
        priority = "urgent" if verdicts.flags else "routine"
        results.append(result.model_copy(update={"impression": build_impression(result), "priority": priority}))
    return prediction.model_copy(update={"results": results})


@pytest.fixture(scope="module")
def prediction(predictor):
    image = make_study_radiograph(make_study_tags(), load_chest_pixels()[:, 20:])
    return replace_verdicts(predict_for_captures(predictor, image), EFFUSION)


def get_image_area(capture, rows, columns):
    """Return the part of a summary capture that shows its source image of `rows` by `columns`."""
    pixels = capture.pixel_array
    top = np.flatnonzero(pixels[:, :15].any(axis=(1, 2)) | pixels[:, -15:].any(axis=(1, 2)))[0]  # text has a margin
    return pixels[top : top + round(capture.Columns * rows / columns)].astype(int)


def test_highdicom_reads_the_location_and_the_ratio(prediction):
    data, _ = build_dicom_objects(prediction).values()

    report = highdicom.sr.srread(io.BytesIO(data))

    assert report.SOPClassUID == uid.Comprehensive3DSRStorage
    groups = {group.tracking_identifier: group for group in report.content.get_image_measurement_groups()}
    assert list(groups) == [*EFFUSION.findings, "pneumothorax", "mass", "triage", "cardiothoracic_ratio"]
    sites = {
        name: [(site.value.meaning, site.laterality.meaning) for site in group.finding_sites]
        for name, group in groups.items()
        if group.finding_sites
    }
    assert sites == {"pleural_effusion": [("Lower zone of lung", "Right")], "pneumothorax": [("Pleura", "Left")]}
    (ratio,) = groups["cardiothoracic_ratio"].get_measurements()
    rows, columns = load_chest_pixels()[:, 20:].shape
    assert ratio.value == 0.5
    lines = [item.value for item in ratio[0].ContentSequence]
    np.testing.assert_allclose(lines, np.array([HEART, THORAX]) * (columns, rows), rtol=1e-6)


def test_content_tree_has_the_bytes_that_pydicom_writes(prediction):
    data, _ = build_dicom_objects(prediction).values()
    report = parse_dicom_bytes(data)
    list(report.iterall())  # parses every element, so that none is copied raw
    stream = DicomBytesIO()
    stream.is_implicit_VR = False
    stream.is_little_endian = True

    filewriter.write_data_element(stream, report["ContentSequence"], ["utf_8"])

    assert data.endswith(stream.getvalue())


def test_report_and_capture_name_each_algorithm_and_are_valid(predictor, prediction, tmp_path):
    tags = make_study_tags()
    mixed = predictor.predict(make_study_radiograph(tags), make_simulated_clip(**tags))
    chest, echo = (result.model for result in mixed.results)
    chest = chest.model_copy(update={"name": "名前\\" * 30})
    renamed = mixed.model_copy(update={"results": [mixed.results[0].model_copy(update={"model": chest})]})
    files = [data for source in (prediction, mixed, renamed) for data in build_dicom_objects(source).values()]

    expected_versions = [[chest.version], [chest.version], [chest.version, echo.version], [chest.version]]
    for data, versions in zip(files, expected_versions, strict=True):
        dataset = parse_dicom_bytes(data)
        equipment = dataset.ContributingEquipmentSequence
        assert [item.SoftwareVersions for item in equipment] == versions
        assert {item.PurposeOfReferenceCodeSequence[0].CodeMeaning for item in equipment} == {"Processing Algorithm"}
        path = tmp_path / "object.dcm"
        path.write_bytes(data)
        messages = subprocess.run([find_program("dciodvfy"), path], capture_output=True, errors="replace").stderr
        assert "Error" not in messages
        assert dataset.Modality != "SR" or "Impression" in run_program("dsrdump", path)
    assert parse_dicom_bytes(files[2]).ContributingEquipmentSequence[1].ManufacturerModelName == echo.name


def test_report_on_several_results_opens_with_the_most_urgent(predictor):
    tags = make_study_tags()
    two_images = predictor.predict(make_study_radiograph(tags), make_study_radiograph(tags))
    two_images = replace_verdicts(two_images, UNDECIDED, EFFUSION)

    (data,) = build_dicom_objects(two_images).values()

    assert get_impressions(parse_dicom_bytes(data)) == [result.impression for result in reversed(two_images.results)]


def test_capture_marks_positives_and_the_ratio_and_nothing_else(prediction):
    _, capture = map(parse_dicom_bytes, build_dicom_objects(prediction).values())

    image = get_image_area(capture, *load_chest_pixels()[:, 20:].shape)

    height, width, _ = image.shape
    assert capture.ImageComments == prediction.results[0].impression
    rows, columns = np.nonzero(np.ptp(image, axis=2))
    assert rows.min() > 0.6 * height
    assert columns.max() < 0.4 * width
    assert (image == CYAN).all(axis=2).sum() > 500
    assert tuple(image[height * 7 // 8, width // 8]) == CYAN  # the peak marker, inside the outline
    red, _, blue = image[height * 15 // 16, width // 16]
    assert red - blue == pytest.approx(0.6 * 0.62 * (255 - 60), abs=4)  # the ramp's last colour, at 60% of its opacity
    assert (image[round(0.7 * height), round(0.25 * width) : round(0.75 * width)] == 255).all()


def test_grouped_study_gets_one_capture_for_each_frontal_image_with_its_own_verdicts(predictor):
    tags = make_study_tags()
    pixels = load_chest_pixels()
    images = [
        make_study_radiograph(tags, ViewPosition="LL"),
        make_study_radiograph(tags, pixels),
        make_study_radiograph(tags, pixels[4:]),
    ]
    study = predict_for_captures(predictor, *images, group="study")
    (result,) = study.results
    assert [bool(entry.verdicts) for entry in result.films] == [True, True, False]
    entries = [
        entry.model_copy(update={"verdicts": verdicts})
        for entry, verdicts in zip(result.films, (UNDECIDED, EFFUSION, None), strict=True)
    ]
    study = study.model_copy(update={"results": [result.model_copy(update={"films": entries})]})

    _, *captures = map(parse_dicom_bytes, build_dicom_objects(study).values())

    assert [capture.SourceImageSequence[0].ReferencedSOPInstanceUID for capture in captures] == [
        parse_dicom_bytes(image).SOPInstanceUID for image in images[1:]
    ]
    assert [(capture.pixel_array == CYAN).all(axis=2).any() for capture in captures] == [False, True]


def test_radiograph_without_a_chest_model_gets_no_capture():
    image = make_study_radiograph(make_study_tags())
    with Predictor("echo", "cpu") as predictor:
        assert [file.code for file in predict_for_captures(predictor, image, make_simulated_clip()).skipped] == [
            "no_model"
        ]


def test_rows_and_text_have_the_location_and_the_ratio(prediction):
    console = Console(file=io.StringIO(), width=200)
    print_tables(prediction, console)

    assert {row["finding"]: (row["side"], row["zone"]) for row in prediction.rows() if row["side"]} == {
        "pleural_effusion": ("right", "lower"),
        "pneumothorax": ("left", None),
    }
    assert {row["cardiothoracic_ratio"] for row in prediction.rows()} == {0.5}
    assert "right lower" in console.file.getvalue()


def test_fhir_has_the_location_and_the_ratio(prediction):
    bundle = Bundle.model_validate(build_fhir_bundle(prediction))

    observations = {entry.resource.code.coding[0].display: entry.resource for entry in bundle.entry[1:]}
    effusion = observations["Pleural effusion"]
    laterality = effusion.component[-1]
    assert effusion.bodySite.coding[0].code == "281394001"
    assert (laterality.code.coding[0].code, laterality.valueCodeableConcept.coding[0].code) == ("272741003", "24028007")
    assert observations["Cardiothoracic ratio"].valueQuantity.value == 0.5


def test_fhir_transaction_creates_each_resource_once(predictor):
    def list_conditions(*files, **options):
        bundle = build_fhir_bundle(predictor.predict(*files, **options))
        assert bundle["type"] == "transaction"
        for entry in bundle["entry"]:
            resource = entry["resource"]
            identifier = resource["identifier"][-1]
            condition = f"identifier={identifier['system']}|{identifier['value']}"
            assert entry["request"] == {"method": "POST", "url": resource["resourceType"], "ifNoneExist": condition}
        conditions = [entry["request"]["ifNoneExist"] for entry in bundle["entry"]]
        assert len(set(conditions)) == len({entry["fullUrl"] for entry in bundle["entry"]}) == len(conditions)
        return set(conditions)

    tags = make_study_tags(SeriesInstanceUID="1.2.3", SOPInstanceUID="1.2.4")
    image = make_study_radiograph(tags)
    png = encode_image(load_chest_pixels())
    first = list_conditions(image)

    assert list_conditions(image) == first
    assert first.isdisjoint(list_conditions(image, tau=0))
    assert first.isdisjoint(list_conditions(make_study_radiograph(tags, PatientID="other")))
    assert list_conditions(png, png) == list_conditions(png)
