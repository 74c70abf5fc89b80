"""Every file in `$DEMUR_DATA/faults` gives the result that the directory's index expects."""

import csv
import io

import cv2
import numpy as np
import pydicom
import pytest

from demur import InputError
from demur.imaging.reader import read_image
from demur.schemas.preprocessing import ClipPreprocessing, RadiographPreprocessing
from tests.samples import make_cine, make_dicom

BORDERED = ["black_border.png", "declared_padding.dcm", "display_shutter.dcm", "letterbox.png"]
AS_CLEAN = [
    "age_000y_with_adult_dates.dcm",
    "age_placeholder.dcm",
    "bits_stored_too_small.dcm",
    "blue_film.png",
    "empty_lut_items.dcm",
    "high_bit_15.dcm",
    "modality_dr.dcm",
    "png_48_bit_with_12_bit_values.png",
    "still_gif.gif",
    "trailing_ff.dcm",
    "white_is_zero_tiff_16.tif",
    "window_off_the_data.dcm",
    "wrong_inverse_shape.dcm",
    "ycbcr_jpeg_tagged_rgb.dcm",
]
AS_AP = ["ap_only_in_description.dcm", "ap_only_in_view_code.dcm", "ap_spelled_out.dcm"]
PARTIAL = ["lower_half.png", "lung_bases_cut_off.png", "upper_half.png"]
NO_VERDICT = ["child_without_study_date.dcm", "cd_preview_of_a_child.zip"]
EXPECTED_ERRORS = {
    "animal.dcm": ("unsupported_species", "Canis lupus"),
    "bone_suppressed.dcm": ("unsupported_series", "bone suppressed"),
    "decubitus_only_in_description.dcm": ("unsupported_view", "DECUBITUS"),
    "dual_energy_bone.dcm": ("unsupported_series", "Bone"),
    "header_only.dcm": ("incomplete_file", "no pixel data"),
    "lateral_only_in_view_code.dcm": ("unsupported_view", "lateral"),
    "lateral_with_underscore.dcm": ("unsupported_view", "LEFT_LATERAL"),
    "mirrored_and_tagged.dcm": ("unsupported_view", "mirrored"),
    "thoracic_spine.dcm": ("unsupported_body_part", "THORACIC SPINE"),
    "thumbnail.png": ("too_small", "too small"),
    "two_frame_secondary_capture.dcm": ("unsupported_modality", "2 frames"),
}
SPLIT = ["echo_biplane_with_regions.dcm", "echo_quad_screen.dcm"]
SATURATED = "padding_value_is_also_saturated_white.dcm"
SCREENSHOT = "viewer_screenshot.png"
TALL_PIXELS = "echo_pixel_shape_only_in_region.dcm"
YCBCR = "echo_ycbcr_jpeg_tagged_rgb.dcm"


@pytest.fixture(scope="module")
def faults(real_data):
    return real_data / "faults"


@pytest.fixture(scope="module")
def findings(predictor, faults):
    def predict_findings(source):
        (result,) = predictor.predict(faults / source if isinstance(source, str) else source).results
        return result.findings

    return predict_findings


def assert_same_verdicts(actual, expected):
    """A probability within 0.001 of its negative threshold may cross it, so it must agree more closely instead."""
    for name, verdict in expected.items():
        if verdict.probability == pytest.approx(verdict.negative_below, abs=0.001):
            assert actual[name].probability == pytest.approx(verdict.probability, abs=0.002)
        else:
            assert (actual[name].decision, actual[name].reason) == (verdict.decision, verdict.reason)
            assert actual[name].probability == pytest.approx(verdict.probability, abs=0.03)


def get_reasons(actual):
    return {verdict.reason for verdict in actual.values()}


def encode_dataset(dataset):
    stream = io.BytesIO()
    dataset.save_as(stream)
    return stream.getvalue()


def test_every_row_of_the_index_is_tested(faults):
    tested = [*BORDERED, *AS_CLEAN, *AS_AP, *PARTIAL, *NO_VERDICT, *EXPECTED_ERRORS, *SPLIT]
    tested += ["clean.png", SATURATED, SCREENSHOT, TALL_PIXELS, YCBCR]
    rows = csv.DictReader((faults / "index.csv").read_text().splitlines())
    assert sorted(row["file"] for row in rows) == sorted(tested)


@pytest.mark.parametrize("name", AS_CLEAN + BORDERED)
def test_file_gives_the_verdicts_of_the_clean_radiograph(predictor, findings, faults, name):
    """A view tag overrides the AP head, so a tagged file is compared with the clean pixels under the same tag."""
    tagged_clean = make_dicom(cv2.imread(str(faults / "clean.png"), cv2.IMREAD_GRAYSCALE), ViewPosition="PA")
    assert "outside_domain" not in get_reasons(findings(tagged_clean))
    (result,) = predictor.predict(faults / name).results
    assert_same_verdicts(result.findings, findings(tagged_clean if result.view == "PA" else "clean.png"))


@pytest.mark.parametrize("name", BORDERED)
def test_bordered_radiograph_gives_the_clean_pixels(faults, name):
    actual, clean = (
        read_image((faults / file_name).read_bytes(), RadiographPreprocessing(size=320))
        for file_name in (name, "clean.png")
    )
    assert abs(actual.pixels.astype(float) - clean.pixels).max() <= 1


@pytest.mark.parametrize("name", AS_AP)
def test_cardiomegaly_is_outside_the_domain_on_an_ap_view(findings, name):
    actual = findings(name)
    assert actual["cardiomegaly"].reason == "outside_domain"
    assert "The view is AP" in actual["cardiomegaly"].detail


@pytest.mark.parametrize("name", NO_VERDICT + PARTIAL)
def test_child_or_partial_chest_gets_no_verdict(findings, name):
    assert get_reasons(findings(name)) == {"outside_domain"}


@pytest.mark.parametrize("name", EXPECTED_ERRORS)
def test_file_is_refused_with_its_cause(findings, name):
    code, message = EXPECTED_ERRORS[name]
    with pytest.raises(InputError, match=message) as raised:
        findings(name)
    assert raised.value.code == code


def test_screenshot_gets_the_clean_verdicts_or_none(findings):
    if get_reasons(actual := findings(SCREENSHOT)) != {"outside_domain"}:
        assert_same_verdicts(actual, findings("clean.png"))


def test_saturated_anatomy_is_not_taken_for_padding(findings, faults):
    untagged = pydicom.dcmread(faults / SATURATED)
    del untagged.PixelPaddingValue
    assert findings(SATURATED) == findings(encode_dataset(untagged))


@pytest.mark.parametrize("name", SPLIT)
def test_split_screen_is_excluded(faults, name):
    assert read_image((faults / name).read_bytes(), ClipPreprocessing(frames=16, size=64)).reason == "split_screen"


@pytest.mark.parametrize("name", [TALL_PIXELS, YCBCR])
def test_clip_gives_the_frames_of_the_clean_clip(faults, name):
    tall = pydicom.dcmread(faults / TALL_PIXELS).pixel_array
    clean = make_cine(np.stack([cv2.resize(frame, (280, 200)) for frame in tall]), FrameTime=33.3, HeartRate=60)
    actual, expected = (
        read_image(data, ClipPreprocessing(frames=16, size=64)) for data in ((faults / name).read_bytes(), clean)
    )
    assert abs(actual.pixels.astype(float) - expected.pixels).mean() < 4
