"""Thresholds that hold at several sites, recalibration from a bundle's own maps, and the cardiothoracic ratio."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from demur.bundles.loading import load_bundle
from demur.imaging.dicom.header import ImageHeader
from demur.schemas.model_card import ChestCard, ChestNetworkSpec, Provenance
from demur.schemas.preprocessing import RadiographPreprocessing
from demur.schemas.screening import ScreeningResult
from demur.tasks import gate
from demur.tasks.chest.anatomy import Anatomy
from demur.tasks.chest.decision import compute_verdicts
from demur.tasks.chest.scores import RadiographScores
from demur.tasks.gate import GateOutcome
from demur_training.chest import metrics
from demur_training.chest.card_calibration import calibrate_card, restrict_to_sites
from demur_training.chest.cross_validation import cross_validate_sites
from demur_training.chest.goals import CalibrationGoal
from demur_training.chest.scoring import ScoredChestSet
from demur_training.chest.tables import ChestSet
from demur_training.datasets.cohort import add_cohort_columns
from tests.servers import run_demur_train
from tests.training import site as hospital

FINDINGS = ["cardiomegaly", "consolidation", "lung_opacity"]
LABELS = [*FINDINGS, "mass"]
CARD = ChestCard(
    name="synthetic",
    provenance=Provenance(trained_on="nothing"),
    network=ChestNetworkSpec(
        labels=LABELS, outputs={"logits": (4,)}, preparation=RadiographPreprocessing(size=320), findings=FINDINGS
    ),
)
GOAL = CalibrationGoal()
CHEST = ScreeningResult(None)


def make_site(name, count, seed, prevalence=0.15, separation=2.5, names=LABELS):
    """Return a scored site in which each logit is unit normal, plus `separation` in a true case."""
    rng = np.random.default_rng(seed)
    labels = (rng.random((count, len(names))) < prevalence).astype(np.int8)
    logits = rng.normal(size=labels.shape) + separation * labels
    rows = pd.DataFrame({"patient": [f"{name}{index}" for index in range(count)], "age": 50.0, "view": "PA"})
    rows = add_cohort_columns(rows, rows["patient"], [ImageHeader()] * count)
    data = ChestSet(name, rows, pd.DataFrame(labels, columns=names), pd.DataFrame(index=rows.index))
    return ScoredChestSet(data, [RadiographScores({"logits": row}, CHEST) for row in logits])


def compute_probabilities(card, name, scored):
    return expit(
        gate.compute_log_odds(scored.stack_output("logits"), card.calibration.rules[name], scored.get_ratios())
    )


def compute_miss_rate(card, name, scored):
    probabilities = compute_probabilities(card, name, scored)[scored.data.labels[name] == 1]
    return np.mean(probabilities < card.calibration.rules[name].negative_below)


def compute_auc(card, name, scored):
    return roc_auc_score(scored.data.labels[name], compute_probabilities(card, name, scored))


@pytest.fixture(scope="module")
def first():
    return make_site("first", 600, 0)


@pytest.fixture(scope="module")
def card(first):
    return calibrate_card(CARD, first, GOAL)


def test_thresholds_hold_at_a_site_with_milder_disease_and_the_maps_stay(card):
    mild = make_site("mild", 2000, 1, separation=1.5)
    restricted = restrict_to_sites(card, (mild,))
    new_patients = make_site("new", 6000, 2, separation=1.5)
    assert restricted.calibration.other_sites == ["mild"]
    for name in FINDINGS:
        before, after = (item.calibration.rules[name] for item in (card, restricted))
        assert (after.weights, after.bias, after.positive_from) == (before.weights, before.bias, before.positive_from)
        assert after.other_site_positives == {"mild": mild.data.labels[name].sum()}
        assert compute_miss_rate(card, name, new_patients) > 0.2
        assert compute_miss_rate(restricted, name, new_patients) == pytest.approx(0.1, abs=0.04)


def test_a_site_with_more_severe_disease_raises_no_threshold(card):
    restricted = restrict_to_sites(card, (make_site("severe", 600, 1, separation=5),))
    for name in FINDINGS:
        assert restricted.calibration.rules[name].negative_below == card.calibration.rules[name].negative_below


def test_a_site_with_under_nine_true_cases_has_none_of_them_missed(card):
    small = make_site("small", 30, 3, separation=0.5)
    assert compute_miss_rate(card, "cardiomegaly", small) > 0
    assert compute_miss_rate(restrict_to_sites(card, (small,)), "cardiomegaly", small) == 0


@pytest.mark.parametrize(("positive_count", "expected"), [(28, "abstain"), (29, "negative")])
def test_with_few_cases_at_a_site_consolidation_is_negative_only_if_opacity_is_low(card, positive_count, expected):
    other = make_site("other", 200, 4)
    other.data.labels["consolidation"] = (np.arange(200) < positive_count).astype(np.int8)
    restricted = restrict_to_sites(card, (other,))
    decisions = [
        compute_verdicts(restricted, RadiographScores({"logits": np.array(logits)}, CHEST), ImageHeader(), 0.4)
        .findings["consolidation"]
        .decision
        for logits in ([0, -6, 3, 0], [0, -6, -3, 0])
    ]
    assert decisions == [expected, "negative"]


def test_recalibration_on_small_tables_keeps_the_auc_and_every_rule(card):
    new_patients = make_site("new", 2000, 5)
    for seed in range(10):
        recalibrated = calibrate_card(card, make_site("small", 120, 10 + seed, prevalence=[0.3, 0.1, 0.05, 0.01]), GOAL)
        for name, rule in recalibrated.calibration.rules.items():
            assert rule.positive_from < 1
            assert compute_auc(recalibrated, name, new_patients) >= compute_auc(card, name, new_patients) - 0.005


def test_a_thin_site_that_agrees_keeps_the_rules(card):
    assert calibrate_card(card, make_site("thin", 60, 6), GOAL).calibration.rules == card.calibration.rules


def test_a_thin_site_that_contradicts_the_promise_lowers_the_threshold(card):
    recalibrated = calibrate_card(card, make_site("mild", 140, 7, separation=1.2), GOAL)
    new_patients = make_site("new", 3000, 8, separation=1.2)
    assert np.mean([compute_miss_rate(card, name, new_patients) for name in FINDINGS]) > 0.3
    assert np.mean([compute_miss_rate(recalibrated, name, new_patients) for name in FINDINGS]) < 0.15


def test_a_thin_site_with_a_lower_prevalence_moves_the_probabilities_and_misses_no_more(card):
    rare = make_site("rare", 1500, 9, prevalence=0.01)
    recalibrated = calibrate_card(card, rare, GOAL)
    new_patients = make_site("new", 3000, 10)
    for name in FINDINGS:
        assert compute_probabilities(card, name, rare).mean() > 0.04
        assert compute_probabilities(recalibrated, name, rare).mean() == pytest.approx(0.01, abs=0.006)
        assert compute_miss_rate(recalibrated, name, new_patients) == compute_miss_rate(card, name, new_patients)


def test_other_weights_are_freed_where_another_logit_is_informative(card):
    def make_shifted_site(seed):
        scored = make_site("shifted", 800, seed, separation=1)
        for scores, label in zip(scored.scores, scored.data.labels["cardiomegaly"], strict=True):
            scores.outputs["logits"][3] += 2.5 * label
        return scored

    recalibrated = calibrate_card(card, make_shifted_site(11), GOAL)
    new_patients = make_shifted_site(12)
    assert (
        compute_auc(recalibrated, "cardiomegaly", new_patients) > compute_auc(card, "cardiomegaly", new_patients) + 0.08
    )


def test_scores_that_a_site_shows_to_be_uninformative_are_never_answered(card):
    noise = make_site("noise", 600, 13)
    noise.data.labels.iloc[300:] = 1 - noise.data.labels.iloc[:300].to_numpy()
    twice = replace(noise, scores=noise.scores[:300] * 2)  # each score has both labels, so the AUC is exactly 0.5
    rules = calibrate_card(card, twice, GOAL).calibration.rules
    assert {rule.positive_from for rule in rules.values()} == {1}


def test_the_earlier_calibrations_patients_are_fitted_and_judged_from_scratch(first, card):
    seen = replace(first.mark_seen(np.ones(600, bool)), previous=card.calibration)
    assert calibrate_card(card, seen, GOAL) == card
    (actual,) = cross_validate_sites(card, seen, 0.4, from_scratch=False)
    (expected,) = cross_validate_sites(card, first, 0.4, from_scratch=True)
    np.testing.assert_array_equal(actual.verdicts.probability, expected.verdicts.probability)


def test_a_small_part_of_the_earlier_patients_changes_no_rule(first, card):
    part = first.mark_seen(np.ones(600, bool)).select_rows(np.arange(600) < 250)
    assert calibrate_card(card, part, GOAL).calibration.rules == card.calibration.rules


def test_the_ratio_improves_cardiomegaly_and_images_without_one_stay_calibrated():
    def make_measured_site(count, seed):
        scored = make_site("measured", count, seed, separation=1)
        ratios = np.random.default_rng([1, seed]).normal(0.45 + 0.1 * scored.data.labels["cardiomegaly"], 0.04)
        anatomies = [Anatomy(ratio=ratio if index % 4 else None) for index, ratio in enumerate(ratios)]
        pairs = zip(scored.scores, anatomies, strict=True)
        return replace(scored, scores=[replace(scores, anatomy=anatomy) for scores, anatomy in pairs])

    card = calibrate_card(CARD, make_measured_site(600, 14), GOAL)
    assert [name for name, rule in card.calibration.rules.items() if rule.ratio_term] == ["cardiomegaly"]
    new_patients = make_measured_site(4000, 15)
    has_ratio = ~np.isnan(new_patients.get_ratios())
    assert compute_auc(card, "cardiomegaly", new_patients.select_rows(has_ratio)) > 0.95
    for mask in (has_ratio, ~has_ratio):
        assert compute_probabilities(card, "cardiomegaly", new_patients)[mask].mean() == pytest.approx(0.15, abs=0.04)


def test_a_hidden_lung_counts_as_an_abstention_and_in_no_auc(card):
    scored = make_site("hidden", 200, 16)
    hidden = [replace(scores, anatomy=Anatomy(hidden_detail="The base is covered.")) for scores in scored.scores]
    verdicts = metrics.compute_served_verdicts(card, replace(scored, scores=hidden), 0.4)
    assert GateOutcome.NEGATIVE in verdicts.outcome[:, 0]
    assert set(verdicts.outcome[:, 2]) == {GateOutcome.POSITIVE, GateOutcome.OUTSIDE_DOMAIN}
    assert verdicts.is_scored.any(axis=0)[:3].tolist() == [True, False, False]


def write_trial(path, predictor, numbers):
    readings, labels = hospital.simulate_trial(predictor.tasks[0].card, numbers)
    hospital.store_records(path, predictor, hospital.build_results(predictor, readings), labels)
    return path


def test_calibrate_also_reports_each_site_and_evaluate_reproduces_it(site_model, tmp_path):
    predictor, bundle = site_model
    north = write_trial(tmp_path / "north.db", predictor, range(120))
    south = write_trial(tmp_path / "south.db", predictor, range(120, 240))
    printed = run_demur_train("calibrate", bundle, north, "--also", south, "--from-scratch", "--out", tmp_path / "both")
    assert "south" in printed
    calibration = load_bundle(tmp_path / "both").card.calibration
    assert (calibration.calibrated_on, calibration.other_sites) == ("north", ["south"])
    options = ("--also", south, "--cross-validate", "--out", tmp_path / "report")
    run_demur_train("evaluate", tmp_path / "both", north, *options)
    expected, actual = (json.loads((tmp_path / name / "report.json").read_text()) for name in ("both", "report"))
    for key in ("findings", "other_sites"):
        assert actual[key] == expected[key]
    assert set(expected["other_sites"]["south"]["first_site_alone"]) == set(hospital.HEADINGS)
    change = expected["changes"]["cardiomegaly"]
    assert (change["change"], change["before"]["negative_below"]) == ("fitted from scratch", 0.1)
    assert "Before and after" in (tmp_path / "both/report.html").read_text()

    for options, message in ((["--also", north], "two sites"), (["--also", south, "--coverage", 0.8], "--coverage")):
        assert message in run_demur_train("calibrate", bundle, north, *options, "--out", tmp_path / "x", succeeds=False)
