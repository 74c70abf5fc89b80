"""Tests the use of the anatomy network: geometry on drawn masks, and verdicts on a real radiograph."""

import re

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur import BundleError, Predictor
from demur.bundles.loading import load_bundle
from demur.imaging.dicom.header import ImageHeader
from demur.imaging.reader import read_image
from demur.inference.job import Job
from demur.schemas.model_card import ChestCalibration, DecisionRule, RatioTerm
from demur.schemas.results import Location
from demur.schemas.screening import ScreeningResult
from demur.tasks.chest.anatomy import HIDDEN_PARTS, Anatomy, extract_anatomy
from demur.tasks.chest.decision import compute_verdicts, merge_radiograph_verdicts
from demur.tasks.chest.scores import FULL_IMAGE, RadiographScores
from demur.tasks.serialization import dump_item, load_item
from tests.bundles import write_flagging_bundle
from tests.samples import encode_image, load_chest_pixels, make_dicom
from tests.service.test_bundles import copy_shipped_bundle

PA = ImageHeader(view="PA")
ACCEPTED = ScreeningResult(None)


def draw_chest(heart_columns=(50, 90), hidden=()):
    """Return outputs and pixels for rectangular lungs in columns 14 to 114 and rows 20 to 110, and a heart."""
    masks = np.zeros((3, 128, 128), bool)
    masks[0, 20:110, 14:58] = True
    masks[1, 20:110, 70:114] = True
    masks[2, 70:105, slice(*heart_columns)] = True
    masks[:2] &= ~masks[2]
    texture = np.random.default_rng(0).normal(0, 3, (128, 128))
    pixels = np.where(masks[:2].any(0), 70, 190) + texture
    logits = np.array([5 if part in hidden else -5 for part in HIDDEN_PARTS])
    return {"masks": np.where(masks, 5, -5).astype(np.float32), "hidden": logits}, pixels


def extract(outputs, pixels, box=FULL_IMAGE, shape=(500, 500)):
    return extract_anatomy(outputs, pixels, box, shape)


@pytest.fixture(scope="module")
def card():
    """A card whose findings all have the first logit as their log odds. Cardiomegaly adds 10 * (ratio - 0.5)."""
    shipped = load_bundle("chest").card
    weights = [1] + [0] * (len(shipped.network.labels) - 1)
    rule = DecisionRule(weights=weights, bias=0, negative_below=0.1, positive_from=0.6)
    cardiomegaly = rule.replace_fields(ratio_term=RatioTerm(weights=weights, ratio_weight=10, bias=-5))
    calibration = ChestCalibration(
        calibrated_on="nothing",
        findings={"cardiomegaly": cardiomegaly, "pleural_effusion": rule},
        flags={"mass": rule.replace_fields(negative_below=0)},
        triage=rule,
    )
    return shipped.replace_fields(calibration=calibration)


def build_verdicts(card, anatomy, log_odds, cells=(), header=PA, screening=ACCEPTED, mass_cells=()):
    """Return the verdicts for a 10 x 10 map that peaks at the (row, column) `cells`.

    `mass_cells` are the peaks of the mass's own class activation map, to which the rules give no weight.
    """
    maps = np.zeros((len(card.network.labels), 10, 10), np.float32)
    for cell in cells:
        maps[0][cell] += 40
    maps[card.network.labels.index("pleural_effusion")] = maps[0]
    for cell in mass_cells or cells:
        maps[card.network.labels.index("mass")][cell] += 40
    outputs = {"logits": np.full(len(maps), log_odds), "maps": maps}
    return compute_verdicts(card, RadiographScores(outputs, screening, anatomy=anatomy), header, 1, heat_maps=True)


@given(left=st.floats(0, 0.2), top=st.floats(0, 0.2), heart_width=st.integers(30, 50))
def test_ratio_is_the_heart_width_over_the_thorax_width_with_lines_in_image_coordinates(left, top, heart_width):
    anatomy = extract(*draw_chest((50, 50 + heart_width)), box=(left, top, 1, 1))
    assert anatomy.ratio == pytest.approx(heart_width / 100)
    heart, thorax = np.array(anatomy.ratio_lines)
    assert heart[:, 0] == pytest.approx(left + (1 - left) * np.array([50, 50 + heart_width]) / 128)
    assert thorax[:, 0] == pytest.approx(left + (1 - left) * np.array([14, 114]) / 128)
    assert 70 / 128 < (heart[0, 1] - top) / (1 - top) < 105 / 128


def test_ratio_is_null_where_a_heart_border_or_a_wall_is_hidden_or_the_shape_is_implausible():
    outputs, pixels = draw_chest()
    opaque = pixels.copy()
    opaque[60:110, 90:114] += 120
    assert (extract(outputs, opaque).ratio, extract(outputs, opaque).hidden_detail) == (None, None)
    assert extract(*draw_chest(hidden=[("cut off", "left", "lateral wall")])).ratio is None
    assert extract(outputs, pixels, shape=(1000, 400)).ratio is None
    at_edge = extract(outputs | {"masks": np.roll(outputs["masks"], 13, axis=2)}, np.roll(pixels, 13, axis=1))
    assert at_edge.ratio is None
    assert "the lateral wall of the lung on the image's right is cut off" in at_edge.hidden_detail
    assert extract(outputs | {"masks": np.full((3, 128, 128), -5.0)}, pixels) == Anatomy()


@pytest.mark.parametrize("columns", [slice(14, 50), slice(90, 114)])
def test_ratio_is_null_beside_an_effusion_that_is_darker_than_the_heart(columns):
    outputs, pixels = draw_chest()
    pixels[75:110, columns] += 95  # leaves a contrast of 25 grey levels
    assert extract(outputs, pixels).ratio == pytest.approx(0.4)
    outputs["masks"][:2, 75:, columns] = -5
    assert extract(outputs, pixels).ratio is None


def test_ratio_is_null_where_the_network_is_unsure_of_the_hearts_edge():
    outputs, pixels = draw_chest()
    outputs["masks"][2, 70:105, 80:100] = np.linspace(3, -3, 20)
    assert extract(outputs, pixels).ratio is None


def test_ratio_is_given_with_a_dark_area_inside_the_apex_or_a_base_cut_off_below_the_heart():
    outputs, pixels = draw_chest()
    pixels[87:105, 80:90] -= 120
    assert extract(outputs, pixels).ratio == pytest.approx(0.4)
    outputs, pixels = draw_chest(hidden=[("cut off", "left", "base")])
    assert extract(outputs, pixels).ratio == pytest.approx(0.4)
    outputs["masks"][:, 105:] = outputs["masks"][:, 104:105]
    assert extract(outputs, pixels).ratio is None


@pytest.mark.parametrize(("row_count", "logit", "is_hidden"), [(5, -5, False), (5, -3, True), (30, -9, True)])
def test_lung_at_the_images_edge_is_cut_off_if_the_contact_is_long_or_the_network_agrees(row_count, logit, is_hidden):
    outputs, pixels = draw_chest()
    outputs["masks"][0, 110 - row_count : 110, :14] = 5
    outputs["hidden"][HIDDEN_PARTS.index(("cut off", "right", "lateral wall"))] = logit
    assert bool(extract(outputs, pixels).hidden_detail) is is_hidden


@given(seed=st.integers(0, 1000), cell_count=st.integers(2, 12))
def test_arbitrary_masks_give_valid_verdicts(card, seed, cell_count):
    noise = np.random.default_rng(seed).normal(size=(cell_count, cell_count, 3))
    outputs, pixels = draw_chest()
    anatomy = extract(outputs | {"masks": cv2.resize(noise, (128, 128)).transpose(2, 0, 1)}, pixels)
    assert anatomy.ratio is None or 0.25 <= anatomy.ratio <= 0.85
    assert build_verdicts(card, anatomy, 3, [(5, 5)]).findings["pleural_effusion"].decision == "positive"


def test_ratio_term_applies_on_pa_views_and_falls_back_elsewhere(card):
    anatomy = extract(*draw_chest())
    with_ratio = build_verdicts(card, anatomy, 1)
    assert with_ratio.measurements.cardiothoracic_ratio.value == 0.4
    assert with_ratio.findings["cardiomegaly"].probability == pytest.approx(0.5)
    for verdicts in (
        build_verdicts(card, anatomy, 1, header=ImageHeader(view="AP")),
        build_verdicts(card, anatomy, 1, header=ImageHeader(), screening=ScreeningResult(None, is_ap=True)),
        build_verdicts(card, Anatomy(), 1),
    ):
        assert verdicts.measurements.cardiothoracic_ratio is None
        assert verdicts.findings["cardiomegaly"].probability == pytest.approx(1 / (1 + np.exp(-1)))


def test_hidden_part_withholds_lung_negatives_and_normal_but_no_positive(card):
    anatomy = extract(*draw_chest(hidden=[("cut off", "left", "lateral wall"), ("cut off", "left", "base")]))
    verdicts = build_verdicts(card, anatomy, -5)
    for verdict in (verdicts.findings["pleural_effusion"], verdicts.triage):
        assert (verdict.reason, verdict.probability) == ("outside_domain", None)
        assert "the lateral wall and base of the lung on the image's right are cut off" in verdict.detail
    assert verdicts.not_excluded["mass"].probability is None
    assert verdicts.findings["cardiomegaly"].decision == "negative"
    positive = build_verdicts(card, anatomy, 5)
    assert (positive.findings["pleural_effusion"].decision, list(positive.flags)) == ("positive", ["mass"])


@pytest.mark.parametrize(
    ("cells", "log_odds", "side", "zone"),
    [
        ([(7, 2)], 1, "right", "lower"),
        ([(2, 7)], 1, "left", "upper"),
        ([(5, 2), (5, 7)], 0.5, None, "middle"),  # neither lung alone is convincing
        ([(2, 2), (7, 7)], 3, "bilateral", None),
        ([(5, 4), (5, 5)], 5, None, "middle"),
        ([(2, 2), (7, 2)], 1, "right", None),
        ([(5, 2), (5, 7)], 3, "bilateral", "middle"),
        ([(5, 4), (5, 5)], 0.5, None, "middle"),
        ([(0, 9), (7, 2)], 1, "right", "lower"),  # the first cell is outside the thorax
        ([], 1, None, None),
    ],
)
def test_location_is_the_patients_side_and_zone(card, cells, log_odds, side, zone):
    verdicts = build_verdicts(card, extract(*draw_chest()), log_odds, cells)
    assert verdicts.flags["mass"].location == Location(side=side, zone=zone)
    effusion_zone = zone if zone == "lower" else None
    assert verdicts.findings["pleural_effusion"].location == Location(side=side, zone=effusion_zone)
    assert verdicts.findings["cardiomegaly"].location is None


def test_extreme_peak_does_not_hide_a_lesion_in_the_other_lung(card):
    verdicts = build_verdicts(card, extract(*draw_chest()), 3, [(5, 2), (5, 7), (5, 7), (5, 7)])
    assert verdicts.flags["mass"].location.side == "bilateral"


def test_no_side_is_given_when_the_findings_own_map_peaks_in_the_other_lung(card):
    verdicts = build_verdicts(card, extract(*draw_chest()), 1, [(7, 2)], mass_cells=[(7, 7)])
    assert verdicts.flags["mass"].location.side is None


@pytest.mark.parametrize(
    ("cells", "effusion_side", "mass_side"), [([(7, 7)], None, "left"), ([(7, 2)] * 3 + [(7, 7)] * 2, "right", None)]
)
def test_raised_right_base_contradicts_or_confirms_an_effusions_side_only(card, cells, effusion_side, mass_side):
    outputs, pixels = draw_chest()
    outputs["masks"][0, 90:] = -5
    verdicts = build_verdicts(card, extract(outputs, pixels), 1, cells)
    assert verdicts.findings["pleural_effusion"].location.side == effusion_side
    assert verdicts.flags["mass"].location.side == mass_side


def test_no_side_is_given_when_the_heart_is_on_the_patients_right(card):
    mirrored = extract(*draw_chest((38, 78), hidden=[("covered", "right", "apex")]))
    location = build_verdicts(card, mirrored, 1, [(7, 2)]).flags["mass"].location
    assert (location.side, location.zone) == (None, "lower")
    assert "the apex of the lung on the image's left is covered" in mirrored.hidden_detail


def test_study_drops_a_contradicted_side_and_reports_the_largest_ratio(card):
    first = build_verdicts(card, extract(*draw_chest()), 2, [(7, 2)])
    second = build_verdicts(card, extract(*draw_chest((50, 95))), 1, [(7, 7)])
    study = merge_radiograph_verdicts([first, second], None)
    for answer in (study.findings["pleural_effusion"], study.flags["mass"]):
        assert (answer.location.side, answer.location.zone) == (None, "lower")
    assert (study.measurements.cardiothoracic_ratio.value, study.measurements.cardiothoracic_ratio.film) == (0.45, 1)


def test_heat_map_has_colour_only_inside_the_thorax(card):
    heat_map = build_verdicts(card, extract(*draw_chest()), 3, [(0, 9), (7, 2)]).flags["mass"].heat_map
    is_coloured = np.array(heat_map.values) > heat_map.scale[0]
    assert is_coloured[6:27, 4:28].all()
    assert is_coloured.sum() == is_coloured[3:30, 2:30].sum()
    assert heat_map.peak == pytest.approx((0.25, 0.75), abs=0.02)


def test_stored_scores_keep_the_ratio_and_the_hidden_part_and_older_ones_have_neither(card):
    anatomy = extract(*draw_chest(hidden=[("covered", "left", "apex")]))
    stored = dump_item(RadiographScores({"logits": np.zeros(3)}, ACCEPTED, anatomy=anatomy))
    assert load_item(card, "", stored).anatomy == Anatomy(anatomy.hidden_detail, pytest.approx(0.4))
    released = {key: stored[key] for key in ("outputs", "objection", "child", "ap")}
    assert load_item(card, "", released).anatomy == Anatomy()


@pytest.fixture(scope="module")
def negative_predictor(tmp_path_factory):
    with Predictor(write_flagging_bundle(tmp_path_factory.mktemp("negative")), "cpu") as predictor:
        yield predictor


def predict(predictor, pixels):
    return predictor.predict(make_dicom(np.ascontiguousarray(pixels), ViewPosition="PA"), tau=1).results[0]


def make_covered_chest(rows, columns, grey=0):
    pixels = load_chest_pixels().copy()
    pixels[rows, columns] = grey
    return pixels


def test_complete_radiograph_keeps_its_negatives_and_its_ratio_in_any_frame(negative_predictor):
    original = predict(negative_predictor, load_chest_pixels())
    padded = predict(negative_predictor, np.pad(load_chest_pixels(), ((0, 0), (235, 0))))
    assert (original.findings["pleural_effusion"].decision, original.triage.decision) == ("negative", "normal")
    expected = original.measurements.cardiothoracic_ratio
    actual = padded.measurements.cardiothoracic_ratio
    assert actual.value == pytest.approx(expected.value, abs=0.02)
    assert np.array(actual.heart)[:, 0] == pytest.approx((235 + 470 * np.array(expected.heart)[:, 0]) / 705, abs=0.02)


@pytest.mark.parametrize(("row_factor", "column_factor"), [(1, 3), (3, 1)])
def test_ratio_is_independent_of_the_pixel_aspect(negative_predictor, row_factor, column_factor):
    pixels = load_chest_pixels().repeat(row_factor, axis=0).repeat(column_factor, axis=1)
    image = make_dicom(pixels, ViewPosition="PA", PixelSpacing=[0.75 / row_factor, 0.75 / column_factor])
    (result,) = negative_predictor.predict(image).results
    expected = predict(negative_predictor, load_chest_pixels()).measurements.cardiothoracic_ratio
    assert result.measurements.cardiothoracic_ratio.value == pytest.approx(expected.value, abs=0.02)


def test_impression_names_the_hidden_lung_part_once(negative_predictor):
    result = predict(negative_predictor, make_covered_chest(slice(370, None), slice(330, None)))
    detail = result.findings["pleural_effusion"].detail
    assert "base of the left lung" in detail
    assert result.impression.startswith(detail)
    assert result.impression.count(detail) == 1


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (load_chest_pixels()[:, 103:], "lung on the image's left .* cut off"),
        (load_chest_pixels()[:, :-103], "lung on the image's right .* cut off"),
        (make_covered_chest(slice(370, None), slice(330, None)), "base of the left lung .* covered"),
        (make_covered_chest(slice(120), slice(60, 235), 255), "apex .*of the right lung .* covered"),
        (make_covered_chest(slice(190, 260), slice(110, 180)), "of the right lung .* covered"),
    ],
    ids=["right-cut", "left-cut", "base-covered", "apex-covered", "middle-covered"],
)
def test_partial_radiograph_gets_no_lung_negative(negative_predictor, pixels, expected):
    result = predict(negative_predictor, pixels)
    effusion = result.findings["pleural_effusion"]
    assert (effusion.reason, result.triage.reason) == ("outside_domain", "outside_domain")
    (task,) = negative_predictor.tasks  # screening may reject the image first, so the part is checked directly
    assert re.search(
        expected, task.infer_anatomy(read_image(encode_image(pixels), *task.preprocessings), Job()).hidden_detail
    )


def test_white_lung_is_not_a_missing_lung(negative_predictor):
    pixels = load_chest_pixels().astype(np.float32)
    opacity = np.zeros_like(pixels)
    opacity[150:450, 20:215] = 0.7
    pixels += cv2.GaussianBlur(opacity, (0, 0), 15) * (np.quantile(pixels, 0.8) - pixels).clip(0)
    assert predict(negative_predictor, pixels.astype(np.uint8)).findings["pleural_effusion"].reason is None


@pytest.mark.parametrize("radius", [28, 35])
def test_sharp_edged_mass_is_not_a_cover(negative_predictor, radius):
    pixels = load_chest_pixels().astype(np.float32)
    opacity = cv2.circle(np.zeros_like(pixels), (130, 90), radius, 0.7, -1)
    pixels += opacity * (np.quantile(pixels, 0.97) - pixels).clip(0)
    (task,) = negative_predictor.tasks
    image = read_image(encode_image(pixels.astype(np.uint8)), *task.preprocessings)
    assert task.infer_anatomy(image, Job()).hidden_detail is None


def test_two_chests_side_by_side_are_detected_by_the_anatomy_network(negative_predictor):
    (task,) = negative_predictor.tasks
    image = read_image(encode_image(np.tile(load_chest_pixels(), 2)), *task.preprocessings)
    assert task.infer_anatomy(image, Job()).has_several_chests


def test_bundle_without_anatomy_uses_the_shipped_network_and_includes_it_in_its_version(tmp_path, predictor):
    bundle = copy_shipped_bundle("chest", tmp_path, ("auxiliary", {}))
    with Predictor(bundle, "cpu") as borrowing:
        actual = predict(borrowing, load_chest_pixels())
    expected = predict(predictor, load_chest_pixels())
    assert (actual.findings, actual.measurements) == (expected.findings, expected.measurements)
    assert actual.model.version != load_bundle(bundle).version


def test_changed_anatomy_file_is_rejected(tmp_path):
    bundle = copy_shipped_bundle("chest", tmp_path)
    (bundle / "anatomy.onnx").write_bytes(b"cut")
    with pytest.raises(BundleError, match=r"anatomy\.onnx does not match its checksum"):
        Predictor(bundle)


@pytest.mark.parametrize("name", ["right_chest_wall_cut_off.png", "left_base_blacked_out.png"])
def test_real_partial_radiographs_get_no_effusion_negative(real_data, negative_predictor, name):
    (result,) = negative_predictor.predict(real_data / "faults-0.2" / name, tau=1).results
    assert result.findings["pleural_effusion"].reason == "outside_domain"
