"""No study is negative or complete while one of its images is unread, and irrelevant files change nothing."""

import csv
import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import FileMetaDataset, uid

from demur.exporters.dicom import build_dicom_objects
from tests.deployment.studies import make_study_radiograph, make_study_tags, parse_dicom_bytes
from tests.samples import (
    load_chest_pixels,
    make_sequence_item,
    make_simulated_clip,
    make_workbook,
    make_zip,
)
from tests.service.exports import deflate_dicom, make_patient_clip, write_files
from tests.service.study_files import (
    MAN,
    WOMAN,
    assert_batch_matches,
    crop_chest,
    list_decisions,
    post_files,
    retag_dicom,
)


@pytest.fixture(scope="module")
def stenotic_clip():
    return make_simulated_clip(severity=2.2, seed=11)


RADIOGRAPH_FAULTS = {
    "mirrored": lambda tags: make_study_radiograph(tags, PatientOrientation=["R", "F"]),
    "mirrored and deflated": lambda tags: deflate_dicom(make_study_radiograph(tags, PatientOrientation=["R", "F"])),
    "too small": lambda tags: make_study_radiograph(tags, np.ascontiguousarray(load_chest_pixels()[::4, ::4])),
    "raw": lambda tags: make_study_radiograph(tags, PresentationIntentType="FOR PROCESSING"),
    "bone suppressed": lambda tags: make_study_radiograph(tags, SeriesDescription="bone suppressed"),
    "animal": lambda tags: make_study_radiograph(tags, PatientSpeciesDescription="Canis lupus"),
    "two frames": lambda tags: make_study_radiograph(tags, np.stack([load_chest_pixels()] * 2), frames=2),
    "truncated": lambda tags: make_study_radiograph(tags)[:-999],
}
CLIP_FAULTS = {
    "animal": {"PatientSpeciesDescription": "Canis lupus"},
    "no rows": {"Rows": 0},
    "too many frames": {"NumberOfFrames": 20_000},
}


@pytest.mark.parametrize("fault", RADIOGRAPH_FAULTS)
@pytest.mark.parametrize("group", [None, "study"])
def test_refused_frontal_image_makes_its_study_incomplete(predictor, tmp_path, fault, group):
    tags = make_study_tags()
    images = {
        "a/1.dcm": make_study_radiograph(tags),
        "b/2.dcm": RADIOGRAPH_FAULTS[fault](tags),
        "c/3.dcm": make_study_radiograph(make_study_tags()),
    }
    prediction = assert_batch_matches(predictor, write_files(tmp_path / "in", images), group)
    affected, other = prediction.results
    assert (affected.complete, other.complete, len(prediction.skipped)) == (False, True, 1)
    assert affected.findings["edema"].reason == "incomplete_study"
    assert other.findings["edema"].decision == "negative"


@pytest.mark.parametrize("query", ["", "group=study"])
def test_every_output_format_shows_an_incomplete_study(server, query):
    tags = make_study_tags()
    images = [make_study_radiograph(tags), RADIOGRAPH_FAULTS["mirrored"](tags)]
    assert post_files(server, images, query).json()["results"][0]["complete"] is False
    rows = list(csv.DictReader(io.StringIO(post_files(server, images, query, "text/csv").text)))
    assert {row["complete"] for row in rows if row["finding"]} == {"False"}
    assert "negative" not in {row["decision"] for row in rows}
    assert parse_dicom_bytes(post_files(server, images, query, "application/dicom").content).CompletionFlag == "PARTIAL"
    report = post_files(server, images, query, "application/fhir+json").json()["entry"][0]["resource"]
    assert report["conclusionCode"][0]["coding"][0]["code"] == "incomplete_study"


def test_file_with_no_header_makes_the_report_partial_and_keeps_the_verdicts_of_a_single_image(predictor):
    image = make_study_radiograph(make_study_tags())
    prediction = predictor.predict(image, b"")
    assert prediction.results[0].findings == predictor.predict(image).results[0].findings
    assert parse_dicom_bytes(*build_dicom_objects(prediction).values()).CompletionFlag == "PARTIAL"


@settings(max_examples=20)
@given(st.data())
def test_refusing_any_frontal_image_never_improves_the_answer(predictor, data):
    tags = make_study_tags()
    views = data.draw(st.lists(st.sampled_from(["PA", "AP"]), min_size=2, max_size=3))
    images = [make_study_radiograph(tags, crop_chest(index), ViewPosition=view) for index, view in enumerate(views)]
    index = data.draw(st.integers(0, len(images) - 1))
    if fault := data.draw(st.sampled_from([None, *RADIOGRAPH_FAULTS])):
        images[index] = RADIOGRAPH_FAULTS[fault](tags | {"ViewPosition": views[index]})
    else:
        images[index] = images[index][: data.draw(st.integers(0, 1500))]
    prediction = predictor.predict(*images, group="study")
    assert [result.complete for result in prediction.results] == [False]
    assert list_decisions(prediction).isdisjoint({"negative", "normal"})


@settings(max_examples=20)
@given(st.data())
def test_refusing_any_clip_never_improves_the_grade(predictor, stenotic_clip, data):
    clips = [make_patient_clip("one", seed) for seed in range(data.draw(st.integers(1, 2)))]
    if fault := data.draw(st.sampled_from([None, *CLIP_FAULTS])):
        unread_clip = retag_dicom(stenotic_clip, CLIP_FAULTS[fault])
    else:
        unread_clip = stenotic_clip[: data.draw(st.integers(0, 3000))]
    clips.insert(data.draw(st.integers(0, len(clips))), unread_clip)
    (result,) = predictor.predict(*clips).results
    assert (result.severity, result.reason, result.complete) == ("abstain", "incomplete_study", False)


RAW = {"PresentationIntentType": "FOR PROCESSING", "SOPInstanceUID": "1.2.77"}
EXPOSURE_TIME = {"AcquisitionDate": "20240229", "AcquisitionTime": "101500"}
IRRELEVANT_TAGS = {
    "lateral": ({}, {"ViewPosition": "LL"}),
    "coded lateral": (
        {},
        {"ViewCodeSequence": [make_sequence_item(CodeValue="399173006", CodingSchemeDesignator="SCT")]},
    ),
    "knee": ({}, {"BodyPartExamined": "KNEE"}),
    "CT": ({}, {"Modality": "CT"}),
    "raw source": ({"SourceImageSequence": [make_sequence_item(ReferencedSOPInstanceUID="1.2.77")]}, RAW),
    "raw of one event": ({"IrradiationEventUID": "1.9"}, RAW | {"IrradiationEventUID": "1.9"}),
    "raw of one time": (EXPOSURE_TIME, RAW | EXPOSURE_TIME),
    "derived twin": (EXPOSURE_TIME, EXPOSURE_TIME | {"SeriesDescription": "bone suppressed"}),
}


@pytest.mark.parametrize("case", IRRELEVANT_TAGS)
def test_irrelevant_image_leaves_its_study_complete(predictor, case):
    tags = make_study_tags()
    images = [make_study_radiograph(tags | extra_tags) for extra_tags in IRRELEVANT_TAGS[case]]
    (result,) = predictor.predict(*images, group="study").results
    assert (result.complete, [entry.used for entry in result.films]) == (True, [True, False])
    assert result.findings["edema"].decision == "negative"


@pytest.mark.parametrize(("acquisition_time", "raw_count"), [("000000", 1), ("101500", 2)])
def test_anonymised_time_or_second_raw_image_is_no_twin(predictor, acquisition_time, raw_count):
    tags = make_study_tags(AcquisitionDate="20240229", AcquisitionTime=acquisition_time)
    images = [make_study_radiograph(tags), *[make_study_radiograph(tags | RAW)] * raw_count]
    assert not predictor.predict(*images, group="study").results[0].complete


def make_key_object(tags, title_code, instance_uid):
    note = make_sequence_item(
        SOPClassUID=uid.KeyObjectSelectionDocumentStorage,
        SOPInstanceUID=uid.generate_uid(),
        Modality="KO",
        ConceptNameCodeSequence=[make_sequence_item(CodeValue=title_code, CodingSchemeDesignator="DCM")],
        ContentSequence=[
            make_sequence_item(
                ValueType="IMAGE", ReferencedSOPSequence=[make_sequence_item(ReferencedSOPInstanceUID=instance_uid)]
            )
        ],
        **tags,
    )
    note.file_meta = FileMetaDataset()
    note.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    stream = io.BytesIO()
    note.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("title_code", "group"), [("113001", None), ("113037", "study"), ("113038", "study"), ("113039", None)]
)
def test_rejection_note_removes_only_the_image_that_it_names(predictor, tmp_path, title_code, group):
    tags = make_study_tags()
    files = {
        "a/kept.dcm": make_study_radiograph(tags),
        "a/rejected.dcm": make_study_radiograph(tags, crop_chest(8), SOPInstanceUID="1.2.8", ViewPosition="AP"),
        "a/rejected_and_truncated.dcm": make_study_radiograph(tags, SOPInstanceUID="1.2.8")[:-999],
        "b/other_patient.dcm": make_study_radiograph(tags | {"PatientID": "other"}, SOPInstanceUID="1.2.8"),
        "c/note.dcm": make_key_object(tags, title_code, "1.2.8"),
    }
    prediction = assert_batch_matches(predictor, write_files(tmp_path / "in", files), group)
    assert [skipped.code for skipped in prediction.skipped] == ["rejected_instance"] * 2 + ["not_an_image"]
    verdicts = [(len(result.files), result.findings["cardiomegaly"].decision) for result in prediction.results]
    assert verdicts == [(1, "negative")] * 2


@pytest.mark.parametrize("keyword", ["PatientSex", "PatientBirthDate", "AccessionNumber"])
def test_rejection_note_keeps_the_image_of_another_patient_with_equal_id_and_uids(predictor, tmp_path, keyword):
    tags = make_study_tags(**MAN)
    files = {
        "man.dcm": make_study_radiograph(tags, SOPInstanceUID="1.2.8"),
        "note.dcm": make_key_object(tags, "113037", "1.2.8"),
        "untagged.dcm": make_study_radiograph(tags | {keyword: ""}, SOPInstanceUID="1.2.8"),
        "woman.dcm": make_study_radiograph(tags | {keyword: WOMAN[keyword]}, SOPInstanceUID="1.2.8"),
    }
    directory = write_files(tmp_path / "in", files)
    (result,) = assert_batch_matches(predictor, directory, "study").results
    assert result.files == [str(directory / "woman.dcm")]


def test_key_object_of_interest_rejects_nothing(predictor):
    tags = make_study_tags()
    assert predictor.predict(
        make_study_radiograph(tags, SOPInstanceUID="1.2.8"), make_key_object(tags, "113000", "1.2.8")
    ).results


def test_grouped_study_keeps_the_heat_map_of_the_deciding_image(predictor):
    tags = make_study_tags()
    images = [
        make_study_radiograph(tags, ViewPosition="LL"),
        make_study_radiograph(tags),
        make_study_radiograph(tags, crop_chest(30)),
    ]
    singles = predictor.predict(*images, heat_maps=True).results
    prediction = predictor.predict(*images, group="study", heat_maps=True)

    source_uids = set()
    for verdict in prediction.results[0].iter_verdicts():
        if verdict.heat_map:
            single = singles[verdict.heat_map.film]
            (original,) = (other for other in single.iter_verdicts() if other.finding == verdict.finding)
            assert (verdict.probability, verdict.heat_map.values) == (original.probability, original.heat_map.values)
            source_uids.add(single.instance_uid)
    assert len(source_uids) == 2


def test_empty_file_in_an_uploaded_directory_affects_only_its_own_exam(server):
    files = [
        ("export/a/1.dcm", make_patient_clip("one")),
        ("export/a/2.dcm", b""),
        ("export/b/1.dcm", make_patient_clip("two")),
    ]
    assert [result["complete"] for result in post_files(server, files).json()["results"]] == [False, True]


def test_empty_file_in_a_view_directory_affects_the_exam(predictor, tmp_path):
    directory = write_files(
        tmp_path / "in",
        {"a/PLAX/1.dcm": make_patient_clip("one"), "a/PSAX/1.dcm": b"", "b/1.dcm": make_patient_clip("two")},
    )
    assert [result.complete for result in assert_batch_matches(predictor, directory, None).results] == [False, True]


def test_office_document_is_one_skipped_file_and_affects_no_study(predictor):
    document = make_workbook([["a"]])
    for source in (document, make_zip({"inner.zip": make_zip({"letter.docx": document})})):
        prediction = predictor.predict(make_patient_clip("one"), source)
        assert [skipped.code for skipped in prediction.skipped] == ["not_an_image"]
        assert prediction.results[0].complete
