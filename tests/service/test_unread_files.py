"""An unread file never gives a study a better answer than the complete study would get."""

import csv
import io
import json
import time

import pytest

from demur import Predictor
from demur.exporters.dicom import build_dicom_objects
from demur.imaging.limits import MAX_FILE_BYTES
from demur.inputs.files import InputFile
from demur.schemas.options import PredictOptions
from tests.deployment.studies import make_study_radiograph, make_study_tags, parse_dicom_bytes
from tests.samples import (
    encode_image,
    encode_video,
    load_chest_pixels,
    make_cine_frames,
    make_simulated_clip,
    make_zip,
    read_public_file,
)
from tests.servers import run_demur
from tests.service.exports import write_files

INCOMPLETE = ("abstain", "incomplete_study")


@pytest.fixture(scope="module")
def normal():
    return [make_simulated_clip(view, 0, seed=seed) for seed, view in enumerate(["PLAX", "PSAX", "PLAX"])]


@pytest.fixture(scope="module")
def stenotic():
    return make_simulated_clip("PLAX", 2.2, seed=11)


@pytest.fixture(scope="module")
def other_patient():
    return [make_simulated_clip(view, 0, "two", seed=20 + seed) for seed, view in enumerate(["PLAX", "PSAX", "PLAX"])]


def list_grades(prediction):
    return [(result.severity, result.reason) for result in prediction.results]


def test_clip_truncated_at_any_offset_makes_its_study_abstain(predictor, normal, stenotic):
    assert list_grades(predictor.predict(*normal)) == [("normal", None)]
    assert predictor.predict(*normal, stenotic).results[0].severity != "normal"
    for length in (0, 60, *range(130, stenotic.index(b"\xe0\x7f\x10\x00") + 40, 23), len(stenotic) // 2):
        (result,) = predictor.predict(normal[0], stenotic[:length]).results
        assert (result.severity, result.reason, result.complete) == (*INCOMPLETE, False), length
        assert result.probabilities is result.confidence is None


def test_unread_clip_with_a_header_affects_only_its_study(predictor, normal, stenotic, other_patient):
    with_header = stenotic[:-500]
    without_header = stenotic[:150]
    assert list_grades(predictor.predict(*normal, *other_patient, with_header)) == [INCOMPLETE, ("normal", None)]
    assert list_grades(predictor.predict(*normal, *other_patient, without_header)) == [INCOMPLETE] * 2


def test_headerless_file_in_a_directory_affects_the_studies_of_its_directory_or_zip(
    predictor, normal, stenotic, other_patient, tmp_path
):
    first, second = ({f"{number}.dcm": clip for number, clip in enumerate(clips)} for clips in (normal, other_patient))
    with_truncated = first | {"lost.dcm": stenotic[:150]}
    write_files(tmp_path / "plain/a", with_truncated)
    write_files(tmp_path / "plain/b", second)
    write_files(
        tmp_path / "zips", {"a.zip": make_zip({f"{name}/{name}": data for name, data in with_truncated.items()})}
    )
    write_files(tmp_path / "zips", {"b.zip": make_zip(second)})
    for directory in ("plain", "zips"):
        assert list_grades(predictor.predict(tmp_path / directory)) == [INCOMPLETE, ("normal", None)]
    assert list_grades(predictor.predict(*sorted((tmp_path / "zips").iterdir()))) == [INCOMPLETE] * 2


def test_unread_clip_affects_its_study_in_another_directory(predictor, normal, stenotic, tmp_path):
    write_files(tmp_path, {"series1/IM1": normal[0], "series2/IM1": stenotic[:-500]})
    assert list_grades(predictor.predict(tmp_path)) == [INCOMPLETE]


def test_files_that_are_not_images_affect_no_study(predictor, normal, tmp_path):
    report = read_public_file("SC_rgb.dcm").replace(b"1.2.840.10008.5.1.4.1.1.7\0", b"1.2.840.10008.5.1.4.1.1.66")
    others = {
        "Thumbs.db": bytes(600),
        "report.pdf": b"%PDF-1.7\n",
        "README": b"Open index.htm\n",
        "._0.dcm": b"\0\5\x16\7" * 40,
        "empty.txt": b"",
        "cut.png": encode_image(load_chest_pixels())[:300],
        "SR1": build_report(predictor, normal[0]),
        "SR2": build_report(predictor, normal[0])[:900],
        "raw": report[:400],
    }
    prediction = predictor.predict(
        write_files(tmp_path, {**others, **{f"{n}.dcm": clip for n, clip in enumerate(normal)}})
    )
    assert list_grades(prediction) == [("normal", None)]
    assert (prediction.results[0].complete, len(prediction.skipped)) == (True, len(others))


def build_report(predictor, clip):
    return next(iter(build_dicom_objects(predictor.predict(clip)).values()))


@pytest.mark.parametrize("name", ["clip.wmv", "rest.7z", "IM0002", "1.2.840.113.55", "4.dcm"])
def test_unknown_format_that_may_be_a_clip_makes_its_study_incomplete(predictor, normal, tmp_path, name):
    assert list_grades(predictor.predict(write_files(tmp_path, {"1.dcm": normal[0], name: bytes(range(256))}))) == [
        INCOMPLETE
    ]


def test_truncated_video_or_zip_and_missing_path_affect_the_request(predictor, normal, stenotic, tmp_path):
    for unread in (
        encode_video(make_cine_frames(), tmp_path / "a.mp4")[:-900],
        make_zip({"a": stenotic})[:-40],
        tmp_path / "gone.dcm",
    ):
        assert list_grades(predictor.predict(normal[0], unread)) == [INCOMPLETE]


def test_oversized_clip_makes_its_study_incomplete(predictor, normal, stenotic):
    huge = InputFile("huge", MAX_FILE_BYTES + 1, lambda: io.BytesIO(stenotic))
    prediction = predictor.predict_files([InputFile.from_bytes("1", normal[0]), huge], PredictOptions())
    assert (list_grades(prediction), prediction.skipped[0].code) == ([INCOMPLETE], "too_large")


def test_decoding_timeout_makes_its_study_incomplete(normal):
    slow = make_simulated_clip("PLAX", 2.2, seed=11)

    class StallingStream(io.BytesIO):
        def read(self, size=-1):
            if self.tell() == 0 and size == len(slow):
                time.sleep(3)
            return super().read(size)

    with Predictor("echo", "cpu", decoding_timeout_s=2) as predictor:
        files = [InputFile.from_bytes("1", normal[0]), InputFile("slow", len(slow), lambda: StallingStream(slow))]
        prediction = predictor.predict_files(files, PredictOptions())
    assert (list_grades(prediction), prediction.skipped[0].code) == ([INCOMPLETE], "decoding_timeout")


def test_incomplete_study_keeps_the_worst_grade_and_gets_a_partial_report(server, normal, stenotic):
    severe = [stenotic, make_simulated_clip("PSAX", 2.2, seed=12)]
    for clips, unread, severity in (
        (severe, [], "significant"),
        (severe, [b"\0"], "significant"),
        (normal, [b"\0"], "abstain"),
    ):
        files = [("file", clip) for clip in (*clips, *unread)]
        assert server.post("/predict", files=files).json()["results"][0]["severity"] == severity
        report = parse_dicom_bytes(
            server.post("/predict", files=files, headers={"accept": "application/dicom"}).content
        )
        assert report.CompletionFlag == ("PARTIAL" if unread else "COMPLETE")


def test_cli_reports_an_incomplete_study(normal, stenotic, tmp_path):
    printed = run_demur("predict", write_files(tmp_path, {"1": normal[0], "2": stenotic[:-500]}), "--csv").stdout
    rows = [(row["decision"], row["reason"]) for row in csv.DictReader(io.StringIO(printed))]
    assert rows == [INCOMPLETE, ("skipped", "incomplete_file")]


def test_chest_study_is_one_result_that_lists_its_lateral(server):
    tags = make_study_tags()
    images = [
        make_study_radiograph(tags),
        make_study_radiograph(tags, load_chest_pixels()[10:].copy()),
        make_study_radiograph(tags | {"ViewPosition": "LL"}),
    ]
    files = [("file", (f"{number}.dcm", image)) for number, image in enumerate(images)]
    single_results = server.post("/predict", files=files).json()["results"]
    answer = server.post("/predict?group=study", files=files).json()

    (result,) = answer["results"]
    assert (answer["skipped"], result["complete"]) == ([], True)
    assert [(entry["used"], entry["reason"]) for entry in result["films"]] == [(True, None)] * 2 + [
        (False, "unsupported_view")
    ]
    for name, verdict in result["findings"].items():
        decisions = {single["findings"][name]["decision"] for single in single_results}
        assert verdict["decision"] == (
            "positive" if "positive" in decisions else "negative" if decisions == {"negative"} else "abstain"
        )
    assert "PatientName" not in json.dumps(answer)


@pytest.mark.parametrize("group", [None, "study"])
def test_unread_radiograph_turns_negatives_of_its_study_into_abstentions(predictor, group):
    tags = make_study_tags()
    intact = make_study_radiograph(tags)
    (baseline,) = predictor.predict(intact).results
    (result,) = predictor.predict(intact, make_study_radiograph(tags)[:-999], group=group).results
    negatives = [name for name, verdict in baseline.findings.items() if verdict.decision == "negative"]
    assert negatives
    assert (baseline.complete, result.complete) == (True, False)
    for name, verdict in result.findings.items():
        if name in negatives:
            assert (verdict.decision, verdict.reason, verdict.probability) == (*INCOMPLETE, None)
        else:
            assert verdict == baseline.findings[name]
