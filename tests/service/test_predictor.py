import io
import multiprocessing
import struct
import zipfile

import cv2
import numpy as np
import pytest

from demur import DemurError, InputError, NothingReadError, Predictor
from demur.bundles.loading import get_shipped_models_directory
from tests.deployment.studies import make_study_radiograph, make_study_tags
from tests.samples import (
    encode_image,
    encode_video,
    load_chest_pixels,
    make_cine,
    make_cine_frames,
    make_dicom,
    make_simulated_clip,
    make_zip,
    read_public_file,
)


def get_reasons(prediction):
    return {name: verdict.reason for name, verdict in prediction.results[0].findings.items()}


def get_skip_codes(prediction):
    return {skipped.file: skipped.code for skipped in prediction.skipped}


def test_real_radiograph_gets_verdicts_that_follow_the_card(predictor):
    (result,) = predictor.predict(read_public_file("RG1_J2KI.dcm")).results
    assert list(result.findings)[:5] == ["cardiomegaly", "edema", "consolidation", "atelectasis", "pleural_effusion"]
    for name, verdict in result.findings.items():
        rule = predictor.tasks[0].card.calibration.findings[name]
        assert (verdict.negative_below, verdict.positive_from) == (rule.negative_below, rule.positive_from)
        expected = "positive" if verdict.probability >= rule.positive_from else "abstain"
        expected = "negative" if verdict.probability < rule.negative_below else expected
        assert verdict.decision == ("abstain" if verdict.uncertainty > 0.4 else expected)
        assert (verdict.decision == "abstain") == bool(verdict.reason) == bool(verdict.detail)


def test_tau_sets_the_uncertainty_threshold(predictor):
    assert set(get_reasons(predictor.predict(encode_image(load_chest_pixels()), tau=0)).values()) == {"low_evidence"}
    assert "low_evidence" not in get_reasons(predictor.predict(encode_image(load_chest_pixels()), tau=1)).values()


@pytest.mark.parametrize("options", [{"tau": 1.5}, {"tau": float("nan")}, {"group": "patient"}, {"views": "apical"}])
def test_invalid_option_is_named_in_the_error(predictor, options):
    with pytest.raises(InputError, match=next(iter(options))):
        predictor.predict(encode_image(load_chest_pixels()), **options)


NOT_CHESTS = {
    "turned left": lambda: np.rot90(load_chest_pixels()),
    "turned right": lambda: np.rot90(load_chest_pixels(), -1),
    "upside down": lambda: np.rot90(load_chest_pixels(), 2),
    "flipped top to bottom": lambda: load_chest_pixels()[::-1],
    "inverted": lambda: 255 - load_chest_pixels(),
    "black": lambda: np.zeros((512, 512), np.uint8),
    "white": lambda: np.full((512, 512), 255, np.uint8),
    "noise": lambda: np.random.default_rng(0).integers(256, size=(512, 512), dtype=np.uint8),
    "a photograph's colours": lambda: np.dstack(
        [load_chest_pixels(), load_chest_pixels() // 2 + np.uint8(np.arange(470) // 4), load_chest_pixels()[::-1]]
    ),
    "an echo still": lambda: cv2.resize(make_cine_frames()[0], (640, 480)),
}


@pytest.mark.parametrize("image", NOT_CHESTS)
def test_image_that_is_no_upright_chest_gets_no_probability(predictor, image):
    (result,) = predictor.predict(encode_image(NOT_CHESTS[image]()), heat_maps=True).results
    assert result.energy is None
    for verdict in result.findings.values():
        assert (verdict.decision, verdict.reason) == ("abstain", "outside_domain")
        assert verdict.probability is verdict.uncertainty is verdict.heat_map is None


def test_coloured_annotations_keep_a_radiograph_in_the_domain(predictor):
    noted = cv2.putText(
        np.dstack([load_chest_pixels()] * 3), "PA ERECT", (10, 30), cv2.FONT_HERSHEY_SIMPLEX, 1, (255, 255, 0), 2
    )
    assert "outside_domain" not in get_reasons(predictor.predict(encode_image(noted))).values()


def test_a_child_is_outside_the_domain_and_an_old_adult_is_not(predictor):
    assert set(get_reasons(predictor.predict(make_dicom(load_chest_pixels(), PatientAge="012Y"))).values()) == {
        "outside_domain"
    }
    assert (
        "outside_domain"
        not in get_reasons(predictor.predict(make_dicom(load_chest_pixels(), PatientAge="097Y"))).values()
    )


def test_ap_view_is_outside_the_domain_only_for_cardiomegaly(predictor):
    reasons = get_reasons(predictor.predict(make_dicom(load_chest_pixels(), ViewPosition="AP")))
    assert [name for name, reason in reasons.items() if reason == "outside_domain"] == ["cardiomegaly"]


def test_screenshot_gets_no_verdict_but_a_double_border_does(predictor):
    framed = np.pad(np.pad(load_chest_pixels(), 60), 60, constant_values=50)
    screen = np.hstack([np.full((500, 120), 50, np.uint8), np.zeros((500, 120), np.uint8), load_chest_pixels()])
    screen[20:120, 10:104] = load_chest_pixels()[::5, ::5]  # a thumbnail, at which cropping stops
    screenshot, bordered = (
        predictor.predict(encode_image(pixels)).results[0].findings["edema"] for pixels in (screen, framed)
    )
    assert (screenshot.reason, "screenshot" in screenshot.detail) == ("outside_domain", True)
    assert bordered.probability is not None


def test_a_brick_wall_gets_no_verdict(predictor):
    rows, columns = np.indices((400, 400))
    mortar = (rows % 20 < 2) | ((columns + rows // 20 * 25) % 50 < 2)
    wall = 90 + 80 * mortar + np.random.default_rng(0).integers(20, size=mortar.shape)
    assert set(get_reasons(predictor.predict(encode_image(wall.astype(np.uint8)))).values()) == {"outside_domain"}


def test_heat_maps_are_optional_and_change_no_verdict(predictor):
    plain, mapped = (
        predictor.predict(encode_image(load_chest_pixels()), heat_maps=enabled).results[0] for enabled in (False, True)
    )
    assert "heat_map" not in plain.model_dump_json()
    for name, verdict in mapped.findings.items():
        values = np.array(verdict.heat_map.values)
        (x, y) = verdict.heat_map.peak
        assert values[int(len(values) * y), int(len(values[0]) * x)] >= np.quantile(values, 0.9)
        assert verdict.model_copy(update={"heat_map": None}) == plain.findings[name]


@pytest.mark.parametrize(("severity", "grade"), [(0, "normal"), (1, "early"), (2, "significant")])
def test_a_simulated_study_is_graded(predictor, severity, grade):
    clips = [
        make_simulated_clip(view, severity, seed=seed) for seed, view in enumerate(["PLAX", "PSAX", "PLAX", "PSAX"])
    ]
    (study,) = predictor.predict(*clips).results
    assert study.severity == grade
    assert study.confidence == max(study.probabilities.values())
    assert sum(study.probabilities.values()) == pytest.approx(1)


def test_other_views_order_and_duplicates_do_not_change_a_grade(predictor):
    clips = [make_simulated_clip("PLAX", 1.0, seed=1), make_simulated_clip("PSAX", 1.2, seed=2)]
    others = [make_simulated_clip(view, seed=seed) for seed, view in enumerate(["A4C", "A2C", "subcostal"] * 7)]
    (plain,) = predictor.predict(*clips).results
    crowded = predictor.predict(*others, *reversed(clips), clips[0])
    assert crowded.results[0].probabilities == plain.probabilities
    assert [clip.reason for clip in crowded.results[0].clips] == ["other_view"] * 21 + [None] * 2
    assert [skipped.code for skipped in crowded.skipped] == ["duplicate"]


def test_a_study_with_no_parasternal_clip_has_no_grade(predictor):
    (study,) = predictor.predict(make_simulated_clip("A4C")).results
    assert (study.severity, study.reason, study.probabilities) == ("abstain", "no_usable_clips", None)


def test_the_simulated_model_never_grades_a_clip_without_the_simulators_mark(predictor, tmp_path):
    same_study = make_simulated_clip(seed=1, Manufacturer="A real scanner")
    for sources in (
        [make_cine(make_cine_frames())],
        [encode_video(make_cine_frames(), tmp_path / "a.mp4")],
        [make_cine(make_cine_frames()[:1])],
        [make_simulated_clip(), same_study],
    ):
        (study,) = predictor.predict(*sources, views="parasternal").results
        assert (study.severity, study.reason) == ("abstain", "no_clinical_model")
        assert study.confidence is study.probabilities is study.worst_case is None
        assert "demur-train import panecho" in study.detail


def test_patients_are_never_pooled(predictor):
    clips = [
        make_simulated_clip(patient=patient, seed=seed, StudyInstanceUID="1.2.3") for seed, patient in enumerate("aba")
    ]
    assert [len(study.clips) for study in predictor.predict(*clips, group="folder").results] == [2, 1]


def test_videos_are_separate_studies_unless_grouped_by_directory(predictor, tmp_path):
    for name, heart_rate in (("a/1.mp4", 60), ("a/2.mp4", 70), ("b/1.mp4", 80)):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        encode_video(make_cine_frames(heart_rate), tmp_path / name)
    assert [len(study.clips) for study in predictor.predict(tmp_path).results] == [1, 1, 1]
    assert [len(study.clips) for study in predictor.predict(tmp_path, group="folder").results] == [2, 1]


def test_images_that_share_a_uid_are_duplicates_only_if_their_pixels_agree(predictor):
    first, second = (
        make_dicom(pixels, SOPInstanceUID="1.2.3") for pixels in (load_chest_pixels(), load_chest_pixels()[20:].copy())
    )
    prediction = predictor.predict(first, second, first)
    assert (len(prediction.results), get_skip_codes(prediction)) == (2, {"upload": "duplicate"})


def test_zip_members_are_identified_by_content_and_the_rest_is_skipped(predictor):
    members = {
        "Röntgen/IM1": make_dicom(load_chest_pixels()),
        "inner.zip": make_zip({"a.txt": encode_image(load_chest_pixels())}),
        "__MACOSX/._IM1": b"\x00\x05\x16\x07" * 30,
        "cut.dcm": make_dicom(load_chest_pixels())[:5000],
        "empty": b"",
    }
    prediction = predictor.predict(make_zip(members))
    assert [result.files for result in prediction.results] == [["upload/Röntgen/IM1"], ["upload/inner.zip/a.txt"]]
    assert list(get_skip_codes(prediction).values()) == ["unsupported_format", "incomplete_file", "empty_input"]


def make_zip_with_4_gb_entries():
    data = make_zip(dict.fromkeys("abc", b"0" * 12_345))
    return data.replace(struct.pack("<I", 12_345), struct.pack("<I", 4_000_000_000))


def make_corrupt_zip():
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("a.dcm", make_dicom(load_chest_pixels()))
    data = bytearray(stream.getvalue())
    data[50_000] ^= 0xFF
    return bytes(data)


@pytest.mark.parametrize(
    ("build", "code"),
    [
        (lambda: make_zip({"a": encode_image(load_chest_pixels())})[:-30], "incomplete_file"),
        (lambda: make_zip({"a": make_zip({"b": make_zip({"c": encode_image(load_chest_pixels())})})}), "too_large"),
        (make_zip_with_4_gb_entries, "too_large"),
        (lambda: make_zip({}), "empty_input"),
        (make_corrupt_zip, "unreadable_file"),
    ],
)
def test_a_bad_zip_is_refused(predictor, build, code):
    with pytest.raises(NothingReadError) as raised:
        predictor.predict(build())
    assert raised.value.code == code


def test_missing_path_is_listed_as_skipped(predictor, tmp_path):
    prediction = predictor.predict(encode_image(load_chest_pixels()), tmp_path / "gone.dcm")
    assert (len(prediction.results), prediction.skipped[0].detail) == (1, "The path does not exist.")


def test_file_with_no_model_is_refused():
    with pytest.raises(InputError, match="no chest model"):
        Predictor(get_shipped_models_directory() / "echo", "cpu").predict(encode_image(load_chest_pixels()))


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_predictor_raises_at_once_and_leaves_the_parent_working(predictor):
    image = make_study_radiograph(make_study_tags())

    def predict_in_child():
        with predictor, pytest.raises(DemurError, match="after a fork"):
            predictor.predict(image)

    child = multiprocessing.get_context("fork").Process(target=predict_in_child)
    child.start()
    child.join(20)
    child.kill()
    assert child.exitcode == 0
    assert predictor.predict(image).results
