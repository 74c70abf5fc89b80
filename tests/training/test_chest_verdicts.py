"""Chest calibration on synthetic scores: findings, flags, triage, views and ages."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

from demur.errors import DataError, DemurError
from demur.imaging.dicom.header import ImageHeader
from demur.schemas.model_card import ChestCard, ChestNetworkSpec, Provenance
from demur.schemas.preprocessing import RadiographPreprocessing
from demur.schemas.screening import ScreeningResult
from demur.tasks.chest.decision import compute_verdicts
from demur.tasks.chest.heat_maps import compute_heat_map
from demur.tasks.chest.scores import RadiographScores
from demur_training.bundles.fingerprints import DatasetFingerprints
from demur_training.chest.card_calibration import calibrate_card
from demur_training.chest.goals import CalibrationGoal
from demur_training.chest.scoring import ScoredChestSet
from demur_training.chest.tables import ChestSet
from demur_training.datasets.cohort import add_cohort_columns

LABELS = ["cardiomegaly", "edema", "mass", "hernia", "abnormal"]
CARD = ChestCard(
    name="synthetic",
    provenance=Provenance(trained_on="nothing"),
    network=ChestNetworkSpec(
        labels=LABELS,
        outputs={"logits": (5,)},
        preparation=RadiographPreprocessing(size=320),
        findings=LABELS[:2],
        trained_views=["PA", "AP"],
    ),
)
CHEST = ScreeningResult(None)
ADULT_PA = ImageHeader(age_years=50, view="PA")


def make_site(name="first", columns=LABELS, count=400, seen=CHEST, **metadata):
    """Return a scored data set in which each label is drawn from its own logit."""
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(count, len(LABELS)))
    labels = pd.DataFrame((rng.random(logits.shape) < expit(4 * logits - 1)).astype(np.int8), columns=LABELS)
    rows = pd.DataFrame({"patient": np.arange(count).astype(str), "age": 50.0, "view": "PA"} | metadata)
    rows = add_cohort_columns(rows, rows["patient"], [ImageHeader()] * count)
    data = ChestSet(name, rows, labels[list(columns)], pd.DataFrame(index=rows.index))
    return ScoredChestSet(data, [RadiographScores({"logits": row}, seen) for row in logits])


def make_column(count, value, rest, length=400):
    return [value] * count + [rest] * (length - count)


def decide(card, header=ADULT_PA, seen=CHEST, **logits):
    return compute_verdicts(
        card, RadiographScores({"logits": np.array([logits.get(name, -3.0) for name in LABELS])}, seen), header, 0.4
    )


@pytest.fixture(scope="module")
def card():
    return calibrate_card(CARD, make_site(), CalibrationGoal(sensitivity=0.98))


def test_any_positive_finding_or_flag_makes_triage_abnormal_and_an_unraised_flag_is_omitted(card):
    clear = decide(card)
    with_mass = decide(card, mass=3)
    with_edema = decide(card, edema=3)
    assert (clear.triage.decision, clear.flags) == ("normal", {})
    assert (with_mass.triage.decision, list(with_mass.flags)) == ("abnormal", ["mass"])
    assert (with_edema.triage.decision, decide(card, abnormal=3).triage.decision) == ("abnormal", "abnormal")
    assert [(verdict.finding, verdict.decision) for verdict in with_mass.iter_verdicts()][2:] == [
        ("mass", "positive"),
        ("triage", "abnormal"),
    ]
    assert {verdict.uncertainty for verdict in clear.findings.values()} == {None}


@pytest.mark.parametrize(
    ("scored", "goal"),
    [
        (make_site(), CalibrationGoal()),
        (make_site(columns=LABELS[:2]), CalibrationGoal(sensitivity=0.98)),
        (make_site(count=60), CalibrationGoal(sensitivity=0.98)),
    ],
    ids=["not requested", "no column", "too few abnormal images"],
)
def test_normal_requires_a_validated_rule(scored, goal):
    triage = decide(calibrate_card(CARD, scored, goal)).triage
    assert (triage.decision, triage.reason) == ("abstain", "not_validated")


def test_normal_is_not_validated_for_a_view_that_the_site_lacks(card):
    on_ap = [decide(card, ImageHeader(view="AP"), abnormal=logit).triage for logit in (-3, 3)]
    assert [(verdict.decision, verdict.reason) for verdict in on_ap] == [
        ("abstain", "not_validated"),
        ("abnormal", None),
    ]


def test_what_a_table_has_no_column_for_keeps_its_rule_views_and_ages(card):
    again = calibrate_card(card, make_site("second", ["edema"], age=8.0), CalibrationGoal(sensitivity=0.98)).calibration
    before = card.calibration
    assert (again.findings["cardiomegaly"], again.flags, again.triage) == (
        before.findings["cardiomegaly"],
        before.flags,
        before.triage,
    )
    assert [(rule.calibrated_on, rule.age_years) for rule in again.findings.values()] == [
        ("first", (18, 120)),
        ("second", (8, 8)),
    ]


def test_a_finding_that_was_never_calibrated_gives_no_number():
    verdict = decide(calibrate_card(CARD, make_site(columns=["edema"]), CalibrationGoal())).findings["cardiomegaly"]
    assert (verdict.reason, verdict.probability) == ("not_calibrated", None)


def test_any_output_can_become_a_finding_and_stays_one(card):
    promoted = calibrate_card(card, make_site(), CalibrationGoal(), ("mass", "hernia"))
    for new_card in (promoted, calibrate_card(promoted, make_site(), CalibrationGoal())):
        result = decide(new_card)
        assert [result.findings[name].decision for name in ("mass", "hernia")] == ["negative"] * 2
        assert new_card.calibration.flags == {}
    with pytest.raises(DataError, match="no output fracture"):
        calibrate_card(card, make_site(), CalibrationGoal(), ("fracture",))


@pytest.mark.parametrize(
    ("metadata", "views", "ages"),
    [
        ({"view": make_column(20, "AP", "PA")}, ["PA"], (18, 120)),
        ({"view": make_column(100, "AP", "PA")}, ["PA", "AP"], (18, 120)),
        ({"view": make_column(20, "PA", "AP")}, ["AP"], (18, 120)),
        ({"view": make_column(3, "AP", "")}, ["PA"], (18, 120)),
        ({"view": "", "seen": ScreeningResult(None, is_ap=True)}, ["AP"], (18, 120)),
        ({"age": make_column(20, 4.0, 50.0)}, ["PA"], (18, 120)),
        ({"age": make_column(100, 4.0, 50.0)}, ["PA"], (4, 120)),
        ({"age": np.nan, "seen": ScreeningResult(None, is_child=True)}, ["PA"], (0, 17)),
    ],
)
def test_a_calibration_validates_a_view_or_an_age_only_with_enough_cases(metadata, views, ages):
    findings = calibrate_card(CARD, make_site(**metadata), CalibrationGoal()).calibration.findings
    assert (findings["cardiomegaly"].views, findings["cardiomegaly"].age_years) == (views, ages)
    assert findings["edema"].views == ["PA", "AP"]


def test_many_ap_radiographs_without_the_finding_do_not_validate_that_view():
    scored = make_site(view=make_column(100, "AP", "PA"))
    scored.data.labels.loc[:99, "cardiomegaly"] = 0
    assert calibrate_card(CARD, scored, CalibrationGoal()).calibration.findings["cardiomegaly"].views == ["PA"]


@pytest.mark.parametrize(
    ("header", "seen", "outside"),
    [
        (ImageHeader(), ScreeningResult(None, is_ap=True), ["cardiomegaly"]),
        (ImageHeader(view="PA"), ScreeningResult(None, is_ap=True), []),
        (ImageHeader(), ScreeningResult(None, is_child=True), ["cardiomegaly", "edema", "triage"]),
        (ImageHeader(age_years=30), ScreeningResult(None, is_child=True), []),
        (ADULT_PA, ScreeningResult("It is a hand."), ["cardiomegaly", "edema", "triage"]),
    ],
)
def test_a_valid_tag_overrules_the_pixels_on_view_and_age_and_never_the_guard(card, header, seen, outside):
    result = decide(card, header, seen, mass=3)
    assert [verdict.finding for verdict in result.iter_verdicts() if verdict.reason == "outside_domain"] == outside
    assert bool(result.flags) == ("triage" not in outside)


def test_a_heat_map_shows_the_log_odds_of_its_verdict_where_they_lie_in_the_uncropped_image(card):
    rule = card.calibration.findings["edema"].replace_fields(weights=[0, 1, -2, 0, 0], bias=0.5)
    maps = np.zeros((5, 10, 10), np.float32)
    maps[1, 8, 8] = 3
    maps[2, 2, 7] = -4  # the other output decides where the peak is
    outputs = {"maps": maps, "logits": maps.mean((1, 2)) + 1}
    uncropped, cropped = (
        compute_heat_map(RadiographScores(outputs, CHEST, box), rule) for box in ((0, 0, 1, 1), (0.5, 0, 1, 0.5))
    )
    assert np.mean(uncropped.values) == pytest.approx(0.03 + 0.08 - 1 + 0.5, abs=1e-3)
    assert uncropped.peak == pytest.approx((0.75, 0.25), abs=0.02)
    assert cropped.peak == pytest.approx((0.875, 0.125), abs=0.01)
    assert np.array(cropped.values)[:32, 32:] == pytest.approx(np.array(uncropped.values))
    assert np.array(cropped.values)[32:].max() < cropped.scale[0]


@pytest.mark.parametrize(
    "options", [(0.05, 0.8, None, None, True), (None, 0.8, 0.05, None, True), (None, None, None, 0.9, False)]
)
def test_goals_that_conflict_are_rejected(options):
    with pytest.raises(DemurError, match="mutually exclusive"):
        CalibrationGoal.from_options(*options)


def test_every_calibrations_files_stay_on_record():
    first, second = (pd.DataFrame({"file": "a.png", "fingerprint": [value]}) for value in (1, 2))
    with pytest.raises(DataError, match="is calibrated on"):
        DatasetFingerprints().add_calibration_files(first).add_calibration_files(second).reject_calibration_overlap(
            first
        )
