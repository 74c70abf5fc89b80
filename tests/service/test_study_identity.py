"""No result or report spans two patients."""

import time
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from demur.exporters.dicom import build_dicom_objects
from demur.imaging.dicom.header import ImageContent, ImageHeader
from demur.inputs.grouping import GroupingRule, ImageFile, group_files
from tests.deployment.studies import get_predecessor_uids, make_study_radiograph, make_study_tags, parse_dicom_bytes
from tests.samples import (
    encode_video,
    make_cine_frames,
    make_dicom,
    make_zip,
)
from tests.service.exports import make_patient_clip, write_files
from tests.service.study_files import (
    MAN,
    WOMAN,
    assert_batch_matches,
    crop_chest,
    list_decisions,
    post_files,
    retag_dicom,
)


@pytest.mark.parametrize("keyword", MAN)
def test_one_differing_attribute_splits_a_constant_patient_id_and_study_uid(predictor, server, tmp_path, keyword):
    tags = make_study_tags(**MAN)
    images = {
        "1.dcm": make_study_radiograph(tags),
        "2.dcm": make_study_radiograph(tags | {keyword: WOMAN[keyword]}, crop_chest(8)),
    }
    prediction = assert_batch_matches(predictor, write_files(tmp_path / "in", images), "study")
    assert [(len(result.files), result.complete) for result in prediction.results] == [(1, True), (1, True)]
    assert "holds 2 studies" in post_files(server, images.values(), accept="application/dicom").json()["detail"]


@pytest.mark.parametrize(
    ("patient_id", "keyword", "values", "expected_file_counts"),
    [
        ("12345", "PatientAge", ("071Y", "030Y"), [1, 1]),
        ("12345", "PatientAge", ("030Y", "031Y"), [2]),
        ("ANON", "PatientName", ("Case^One", "Case^Two"), [1, 1]),
        ("12345", "PatientName", ("Doe^Jon", "Doe^John"), [2]),
        ("ANON", "StudyDate", ("20200101", "20240229"), [1, 1]),
        ("ANON", "StudyDate", ("20240229", "20240301"), [2]),
    ],
)
def test_age_name_or_date_splits_a_constant_id_and_study_uid(
    predictor, patient_id, keyword, values, expected_file_counts
):
    tags = make_study_tags(PatientID=patient_id, AccessionNumber="")
    images = [make_study_radiograph(tags | {keyword: value}, crop_chest(index)) for index, value in enumerate(values)]
    assert [len(result.files) for result in predictor.predict(*images, group="study").results] == expected_file_counts


@pytest.mark.parametrize(
    ("accession", "expected"), [("A17", [(2, False), (1, True)]), ("ANON", [(1, True)] * 3)], ids=["real", "constant"]
)
def test_patient_id_and_accession_replace_a_missing_study_uid(predictor, tmp_path, accession, expected):
    tags = make_study_tags(StudyInstanceUID="", AccessionNumber=accession)
    images = {
        "a/1.dcm": make_study_radiograph(tags),
        "b/2.dcm": make_study_radiograph(tags, crop_chest(8)),
        "c/3.dcm": make_study_radiograph(tags, PatientOrientation=["R", "F"]),
        "d/4.dcm": make_study_radiograph(tags | {"PatientID": "P-4712"}),
    }
    prediction = assert_batch_matches(predictor, write_files(tmp_path / "in", images), "study")
    assert [(len(result.files), result.complete) for result in prediction.results] == expected


def test_missing_attribute_joins_a_study_unless_it_fits_two(predictor):
    tags = make_study_tags(AccessionNumber="")
    man = make_study_radiograph(tags | MAN)
    untagged = make_study_radiograph(tags, crop_chest(4))
    (joined,) = predictor.predict(man, untagged, group="study").results
    assert (len(joined.files), joined.complete) == (2, True)

    prediction = predictor.predict(untagged, man, make_study_radiograph(tags | WOMAN, crop_chest(8)), group="study")
    assert [(len(result.files), result.complete) for result in prediction.results] == [(1, False)] * 3
    assert "negative" not in list_decisions(prediction)


def test_unread_image_of_one_patient_leaves_another_with_the_same_study_uid_complete(predictor):
    tags = make_study_tags()
    images = [
        make_study_radiograph(tags | MAN),
        make_study_radiograph(tags | WOMAN),
        make_study_radiograph(tags | WOMAN)[:-999],
    ]
    assert [result.complete for result in predictor.predict(*images, group="study").results] == [True, False]


def test_reports_of_one_pacs_study_supersede_earlier_reports_but_not_each_other(predictor):
    tags = make_study_tags()
    prediction = predictor.predict(make_study_radiograph(tags | MAN), make_study_radiograph(tags | WOMAN))
    reports = build_dicom_objects(prediction, ["1.2.3", *build_dicom_objects(prediction)]).values()
    assert [[instance for _, instance in get_predecessor_uids(parse_dicom_bytes(report))] for report in reports] == [
        ["1.2.3"]
    ] * 2


def test_two_zips_with_one_name_are_two_exams(predictor, server, tmp_path):
    exams = [
        make_zip(
            {
                f"{name}.mp4": encode_video(make_cine_frames(rate), tmp_path / "a.mp4")
                for name, rate in (("1", 60), ("2", 70))
            }
        )
    ]
    exams.append(make_zip({"3.mp4": encode_video(make_cine_frames(80), tmp_path / "a.mp4")}))
    assert [len(result.clips) for result in predictor.predict(*exams, group="folder").results] == [2, 1]
    results = post_files(server, [("exam.zip", exam) for exam in exams], "group=folder").json()["results"]
    assert [len(result["clips"]) for result in results] == [2, 1]
    directory = write_files(tmp_path / "in", {"a/exam.zip": exams[0], "b/exam.zip": exams[1]})
    assert len(assert_batch_matches(predictor, directory, "folder").results) == 2


PATIENT_TAGS = st.fixed_dictionaries(
    {
        "PatientID": st.sampled_from(["ANON", "7001", "007001"]),
        "IssuerOfPatientID": st.sampled_from(["North", "South"]),
        "PatientBirthDate": st.sampled_from(["19530402", "19940817"]),
        "PatientSex": st.sampled_from("MF"),
        "StudyInstanceUID": st.sampled_from(["1.2.3", "1.2.3", "1.2.4"]),
        "AccessionNumber": st.sampled_from(["7001", "007001"]),
    }
)


@pytest.mark.slow
@settings(max_examples=12)
@given(st.lists(PATIENT_TAGS, min_size=2, max_size=3, unique_by=str), st.randoms())
def test_no_result_or_report_spans_two_patients(predictor, patients, random):
    files = []
    for index, tags in enumerate(patients):
        # All patients have the same pixels and instance UIDs, which must not make their images duplicates.
        tags = tags | {"PatientName": "ANON", "SeriesInstanceUID": "1.5"}
        files += [
            (f"{index}/pa{rows}", make_dicom(crop_chest(rows), SOPInstanceUID=f"1.{rows}", **tags)) for rows in (1, 2)
        ]
        files.append((f"{index}/clip", retag_dicom(make_patient_clip("one"), tags)))
    random.shuffle(files)

    prediction = predictor.predict(make_zip(dict(files)), group="study")

    owners = [{name.split("/")[1] for name in result.files} for result in prediction.results]
    assert sorted(map(sorted, owners)) == [[str(index)] for index in range(len(patients)) for _ in range(2)]
    assert prediction.skipped == []
    assert all(result.complete for result in prediction.results)
    assert len(build_dicom_objects(prediction)) == len(patients)


ATTRIBUTES = ("patient_id", "issuer", "birth_date", "sex", "accession")
RULE = GroupingRule(ImageContent.FRONTAL_CHEST, joins_images=True)


def group_headers(headers):
    images = [ImageFile(str(index), header, RULE, None, None, ()) for index, header in enumerate(headers)]
    return [[headers[index] for index in result.image_indices] for result in group_files(images).results]


@settings(max_examples=300)
@given(st.lists(st.fixed_dictionaries(dict.fromkeys(ATTRIBUTES, st.sampled_from([None, None, "a", "b"]))), max_size=7))
def test_grouping_with_missing_attributes_is_conflict_free_and_order_independent(attributes):
    headers = [ImageHeader(study_uid="1.2", scanner=str(index), **values) for index, values in enumerate(attributes)]
    groups = group_headers(headers)
    assert sum(map(len, groups)) == len(headers)
    for group in groups:
        assert all(len({getattr(header, name) for header in group} - {None}) <= 1 for name in ATTRIBUTES)
    assert set(map(frozenset, groups)) == set(map(frozenset, group_headers(headers[::-1])))


@pytest.mark.parametrize("attribute", ["accession", "patient_name", "study_date"])
def test_ten_thousand_patients_with_one_study_uid_are_grouped_in_seconds(attribute):
    values = [date.fromordinal(710_000 + 2 * index).isoformat() for index in range(10_000)]
    headers = [ImageHeader(study_uid="1.2", patient_id="ANON", **{attribute: value}) for value in values]
    start = time.process_time()
    assert len(group_headers(headers)) == len(headers)
    assert time.process_time() - start < 10  # comparing all pairs takes minutes
