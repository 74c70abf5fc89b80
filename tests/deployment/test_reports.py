import email
import json
import subprocess
import sys

import numpy as np
import pytest
from pydicom import uid

from demur import Code, DemurError, InputError
from demur.exporters.dicom import build_dicom_objects, write_dicom_objects
from demur.schemas.results import Decision, Verdict
from tests.deployment.studies import (
    ANSWERS,
    SNOMED,
    STENOSIS,
    get_measurement_groups,
    get_predecessor_uids,
    make_study_radiograph,
    make_study_tags,
    parse_dicom_bytes,
    predict_for_captures,
)
from tests.programs import find_program, run_program
from tests.samples import (
    encode_image,
    load_chest_pixels,
    make_cine,
    make_cine_frames,
    make_simulated_clip,
    make_zip,
    read_public_file,
)
from tests.servers import run_demur

ACCEPT_DICOM = {"accept": "application/dicom"}
ACCEPT_MULTIPART = {"accept": 'multipart/related; type="application/dicom"'}
PROBABILITY = "122157"
MODEL_NAME = "111001"
MODEL_VERSION = "111003"
MODEL_PARAMETERS = "111002"
COMMENT = "121106"


def split_parts(response):
    message = email.message_from_bytes(
        f"Content-Type: {response.headers['content-type']}\n\n".encode() + response.content
    )
    return [part.get_payload(decode=True) for part in message.get_payload()]


def request_report(server, *files, **params):
    response = server.post("/predict", files=[("file", file) for file in files], params=params, headers=ACCEPT_DICOM)
    assert response.headers["content-type"] == "application/dicom", response.text
    return parse_dicom_bytes(response.content)


@pytest.mark.parametrize("tau", [0, 1])
def test_report_has_the_study_tags_and_matches_the_json(server, tau):
    tags = make_study_tags(SpecificCharacterSet="ISO_IR 100", PatientName="Müller^Zoë", PatientBirthDate="19700131")
    image = make_study_radiograph(tags, ViewPosition="PA")
    (result,) = server.post("/predict", content=image, params={"tau": tau}).json()["results"]

    report = request_report(server, image, tau=tau)

    del tags["SpecificCharacterSet"]
    assert {keyword: report.get(keyword) for keyword in tags} == tags
    assert (report.ContentTemplateSequence[0].TemplateIdentifier, report.VerificationFlag) == ("1500", "UNVERIFIED")
    *others, triage = get_measurement_groups(report)
    assert triage["triage"] == ANSWERS.get(result["triage"]["decision"], result["triage"]["decision"])
    rule_in_only = dict.fromkeys(result["flags"], "positive") | dict.fromkeys(result["not_excluded"], "abstain")
    for group, (name, decision) in zip(others[len(result["findings"]) :], rule_in_only.items(), strict=True):
        assert group[SNOMED.get(name, name)] == ANSWERS[decision]
    for group, (name, verdict) in zip(others, result["findings"].items(), strict=False):
        assert group[SNOMED.get(name, name)] == ANSWERS[verdict["decision"]]
        comment = None if verdict["reason"] in ("low_confidence", "low_evidence") else verdict["detail"]
        assert (group.get("abstention"), group.get(COMMENT)) == (verdict["reason"], comment)
        numbers = (verdict["probability"], verdict["uncertainty"])
        assert (group[PROBABILITY], group["uncertainty"]) == pytest.approx(numbers, abs=1e-4)
        assert group[MODEL_PARAMETERS].startswith(f"tau={tau}.")
        assert (group[MODEL_NAME], group[MODEL_VERSION]) == (result["model"]["name"], result["model"]["version"])
        assert group["images"] == [parse_dicom_bytes(image).SOPInstanceUID]


def test_each_decision_has_its_own_code(predictor):
    findings = {
        "edema": Verdict(decision=Decision.NEGATIVE),
        "a_finding_of_the_bundle": Verdict(decision=Decision.POSITIVE),
        "atelectasis": Verdict(decision=Decision.ABSTAIN, reason="low_confidence"),
    }
    prediction = predictor.predict(make_study_radiograph(make_study_tags()))
    result = prediction.results[0].model_copy(update={"findings": findings})

    (data,) = build_dicom_objects(prediction.model_copy(update={"results": [result]})).values()

    groups = get_measurement_groups(parse_dicom_bytes(data))
    coded = [group[SNOMED.get(name, name)] for name, group in zip(findings, groups, strict=False)]
    assert coded == [ANSWERS["negative"], ANSWERS["positive"], ANSWERS["abstain"]]


def test_image_outside_the_domain_gets_no_probability(server):
    noise = np.random.default_rng(0).integers(0, 256, (300, 300), dtype=np.uint8)
    for group in get_measurement_groups(request_report(server, make_study_radiograph(make_study_tags(), noise))):
        is_not_excluded = any(SNOMED[name] in group for name in ("pneumothorax", "mass", "nodule"))
        assert group["abstention"] == ("not_validated" if is_not_excluded else "outside_domain")
        assert PROBABILITY not in group


def test_echo_report_has_the_grade_and_the_excluded_clips(server):
    clips = [
        make_simulated_clip(seed=1),
        make_simulated_clip("PSAX", seed=2),
        make_simulated_clip(NumberOfFrames=1, seed=3),
    ]
    files = [("file", clip) for clip in clips]
    (result,) = server.post("/predict?views=parasternal", files=files).json()["results"]

    graded, left_out = get_measurement_groups(request_report(server, *clips, views="parasternal"))

    assert graded[STENOSIS] == ANSWERS.get(result["severity"], result["severity"])
    assert {name: graded[f"p_{name}"] for name in result["probabilities"]} == pytest.approx(
        result["probabilities"], abs=1e-4
    )
    assert graded["images"] + left_out["images"] == [parse_dicom_bytes(clip).SOPInstanceUID for clip in clips]
    assert left_out["left_out"] == "still"


def test_a_real_clip_is_coded_as_an_abstention(server):
    graded, _ = get_measurement_groups(
        request_report(server, make_cine(make_cine_frames(), **make_study_tags(SeriesInstanceUID="1.2.3")))
    )
    assert (graded[STENOSIS], graded["abstention"]) == (ANSWERS["abstain"], "no_clinical_model")


def test_the_same_images_give_one_report_and_a_late_image_one_that_supersedes_it(server):
    tags = make_study_tags()
    first, second, late = (make_study_radiograph(tags) for _ in range(3))
    report = request_report(server, first, second)

    again = request_report(server, second, first, first, supersedes=report.SOPInstanceUID)
    later = request_report(server, first, second, late, supersedes=report.SOPInstanceUID)

    assert (again.SOPInstanceUID, get_predecessor_uids(again)) == (report.SOPInstanceUID, [])
    assert get_predecessor_uids(later) == [(report.SeriesInstanceUID, report.SOPInstanceUID)]
    assert len(get_measurement_groups(later)) == 3 * len(get_measurement_groups(request_report(server, late)))
    assert (
        len({dataset.SOPInstanceUID for dataset in (report, later, request_report(server, first, second, tau=0))}) == 3
    )


def test_another_model_or_other_pixels_under_the_same_uids_give_another_report(predictor):
    tags = make_study_tags(SeriesInstanceUID="1.2.3", SOPInstanceUID="1.2.4")
    baseline, cropped = (
        predictor.predict(make_study_radiograph(tags, pixels), tau=0)
        for pixels in (load_chest_pixels(), load_chest_pixels()[4:])
    )
    model = baseline.results[0].model.model_copy(update={"version": "newer"})
    newer = baseline.model_copy(update={"results": [baseline.results[0].model_copy(update={"model": model})]})
    assert len({uid for prediction in (baseline, cropped, newer) for uid in build_dicom_objects(prediction)}) == 3


def test_two_patients_never_share_a_report(server):
    tags = make_study_tags()
    body = make_zip(
        {"a": make_study_radiograph(tags), "b": make_study_radiograph(tags, PatientID="other"), "notes": b"hello"}
    )

    response = server.post("/predict", content=body, headers=ACCEPT_MULTIPART)

    assert [parse_dicom_bytes(part).PatientID for part in split_parts(response)] == [tags["PatientID"], "other"]
    assert response.headers["demur-skipped-files"] == "1"
    assert server.post("/predict", content=body, headers=ACCEPT_DICOM).status_code == 406
    assert (
        server.post("/predict?supersedes=1.2", content=body, headers=ACCEPT_MULTIPART).json()["code"]
        == "invalid_parameter"
    )


def test_demur_does_not_read_its_own_output(server):
    objects = split_parts(
        server.post(
            "/predict?tau=0&heat_maps=true", content=make_study_radiograph(make_study_tags()), headers=ACCEPT_MULTIPART
        )
    )
    failure = server.post("/predict", files=[("file", data) for data in objects]).json()
    report, *heat_maps = (skipped["code"] for skipped in failure["skipped"])
    assert (report, set(heat_maps), 1 + len(heat_maps)) == ("not_an_image", {"own_output"}, len(objects))


@pytest.mark.parametrize(
    ("accept", "query", "status", "media_type"),
    [
        ("text/html,application/xml;q=0.9,*/*;q=0.8", "", 200, "application/json"),
        ("*/*, Application/DICOM", "", 200, "application/dicom"),
        ("application/dicom;q=0.5, application/json", "", 200, "application/json"),
        ("application/dicom, multipart/related;q=0.5", "heat_maps=true&tau=0", 200, "multipart/related"),
        ("application/dicom", "heat_maps=true", 406, "application/problem+json"),
        ("application/dicom;q=0, text/plain", "", 406, "application/problem+json"),
        ("application/json", "supersedes=1.2.3", 422, "application/problem+json"),
        ("application/dicom", "supersedes=latest", 422, "application/problem+json"),
    ],
)
def test_accept_header_selects_the_media_type(server, accept, query, status, media_type):
    response = server.post(
        f"/predict?{query}", content=make_study_radiograph(make_study_tags()), headers={"accept": accept}
    )
    assert (response.status_code, response.headers["content-type"].partition(";")[0]) == (status, media_type)
    assert status != 422 or response.json()["detail"].startswith("supersedes: ")


def test_image_without_uids_is_not_acceptable_and_nothing_is_written(predictor, tmp_path):
    with pytest.raises(InputError, match="has no StudyInstanceUID") as failure:
        write_dicom_objects(
            predictor.predict(make_study_radiograph(make_study_tags()), encode_image(load_chest_pixels())),
            tmp_path / "out",
        )
    assert (failure.value.code, list(tmp_path.iterdir())) == (Code.NOT_ACCEPTABLE, [])


def test_unwritable_directory_is_named_in_the_error(predictor, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(DemurError, match="file cannot be written to"):
        write_dicom_objects(predictor.predict(make_study_radiograph(make_study_tags())), tmp_path / "file")


def test_patient_data_appears_only_in_the_report(server, predictor):
    image = make_study_radiograph(make_study_tags(PatientName="Onlyname", PatientSex="Unknown"))
    assert request_report(server, image).PatientName == "Onlyname"
    prediction = predictor.predict(image)
    answers = [server.post("/predict", content=image).text, server.get("/metrics").text, server.log()]
    seen = "".join([*answers, repr(prediction), json.dumps(prediction.model_dump(mode="json"))])
    assert [value for value in ("Onlyname", "P-4711") if value in seen] == []
    assert ["ACC-815" in answer for answer in answers] == [True, False, False]
    assert '"sources"' not in server.get("/openapi.json").text


def test_the_cli_writes_the_report_that_http_gives(server, tmp_path):
    (tmp_path / "pa.dcm").write_bytes(image := make_study_radiograph(make_study_tags()))
    assert run_demur("predict", tmp_path / "pa.dcm", "--dicom", tmp_path / "out", "--heat-maps").returncode == 0
    written = {path.stem for path in (tmp_path / "out").iterdir()}
    assert request_report(server, image).SOPInstanceUID in written
    assert len(written) == 2


def test_dciodvfy_and_dcmtk_find_no_error_in_what_demur_writes(predictor, tmp_path):
    legacy_tags = make_study_tags(
        PatientBirthDate="1970.01.31", StudyDate="unknown", StudyTime="08:15:00", PatientSex="U", StudyID=["1", "2"]
    )
    inputs = [
        read_public_file("RG1_J2KI.dcm"),
        make_study_radiograph(legacy_tags),
        make_study_radiograph(
            make_study_tags(SpecificCharacterSet="ISO_IR 192", PatientName="Yamada^Tarou=山田^太郎"),
            255 - load_chest_pixels()[::-1],
        ),
        make_simulated_clip(),
        make_simulated_clip(seed=1, NumberOfFrames=1),
        make_cine(make_cine_frames(), **make_study_tags(SeriesInstanceUID="1.2.3")),
    ]
    paths = write_dicom_objects(predict_for_captures(predictor, *inputs, tau=0), tmp_path)
    late = build_dicom_objects(predictor.predict(inputs[0], tau=1), [paths[0].stem])
    paths.append(tmp_path / "late.dcm")
    paths[-1].write_bytes(*late.values())

    kinds = []
    for path in paths:
        lines = subprocess.run([find_program("dciodvfy"), path], capture_output=True, text=True).stderr.splitlines()
        assert [line for line in lines if "Error" in line] == []
        kinds += [line for line in lines if line in ("Comprehensive3DSR", "SCImage")]
        if kinds[-1] == "Comprehensive3DSR":
            assert "Imaging Measurement Report" in run_program("dsrdump", path)
    assert (kinds.count("Comprehensive3DSR"), len(kinds)) == (6, len(paths))
    assert kinds.count("SCImage") == 3


def test_invalid_tags_are_normalised_or_emptied_and_a_retired_class_is_supported(server):
    retired = "1.2.840.10008.5.1.4.1.1.3"
    tags = make_study_tags(
        PatientBirthDate="1970.01.31", StudyDate="unknown", StudyInstanceUID="1.02.3", SOPClassUID=retired
    )
    report = request_report(server, make_cine(make_cine_frames(), SeriesInstanceUID=uid.generate_uid(), **tags))
    assert (report.PatientBirthDate, report.StudyDate, report.StudyInstanceUID) == ("19700131", "", "1.02.3")
    assert "1.02.3" not in server.log()


def test_highdicom_is_loaded_only_for_a_report_and_leaves_pydicom_as_it_was():
    script = """
import sys, warnings, demur.api.app, demur.cli.main, pydicom
state = lambda: (dict(vars(pydicom.config)), dict(vars(pydicom.config.settings)), list(warnings.filters))
assert "highdicom" not in sys.modules
before = state()
import demur.exporters.secondary_capture, demur.exporters.dicom_sr
print(state() == before)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True\n"
