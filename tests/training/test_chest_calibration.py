"""Calibration on synthetic cases with known probabilities, evaluated on held-out cases."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from demur.tasks import gate
from demur.tasks.gate import GateOutcome
from demur_training.chest import calibration
from demur_training.chest.calibration import calibrate_rules
from demur_training.chest.calibration_cases import CalibrationCases, CalibrationTarget, VerdictRole
from demur_training.chest.evidence_head import refit_evidence_head
from demur_training.chest.goals import CalibrationGoal
from demur_training.chest.probability_maps import fit_logit_map
from demur_training.chest.targets import (
    SplitLogits,
    apply_uncertain_policy,
    compute_prior_shifts,
    derive_evidence_labels,
)
from demur_training.datasets.labels import UncertainPolicy
from demur_training.evaluation import metrics
from demur_training.evaluation.decisions import compute_decision_metrics


@pytest.fixture(scope="module")
def few_resamples():
    """Keep the full resample count, because this module tests the intervals."""


def make_cases(count, seed, roles=(VerdictRole.FINDING, VerdictRole.FINDING)):
    """Return cases for two findings, and their true probabilities. The first also depends on the third logit."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(count, 3))
    log_odds = np.stack([2 * logits[:, 0] + 1.5 * logits[:, 2] - 1, 2.5 * logits[:, 1] - 2.5], axis=1)
    evidence = rng.exponential(3, (count, 2, 2))  # uninformative
    labels = (rng.random(log_odds.shape) < expit(log_odds)).astype(np.int8)
    targets = [CalibrationTarget(role, index, has_evidence=True) for index, role in enumerate(roles)]
    return CalibrationCases(logits, evidence, labels, labels * np.nan, np.arange(count).astype(str), targets), expit(
        log_odds
    )


HELD_OUT, TRUE_PROBABILITIES = make_cases(20_000, seed=99)


def compute_log_odds(rules):
    return np.stack([gate.compute_log_odds(HELD_OUT.logits, rule) for rule in rules], axis=1)


def compute_held_out_outcomes(rules):
    return calibration.compute_outcomes(compute_log_odds(rules), HELD_OUT, rules)


def test_the_false_negative_target_holds_for_each_finding_on_new_patients():
    fits = [calibrate_rules(make_cases(400, seed)[0], CalibrationGoal()) for seed in range(12)]
    outcomes = np.array([compute_held_out_outcomes(rules) for rules in fits])
    probabilities = expit([compute_log_odds(rules) for rules in fits])
    assert abs(probabilities - TRUE_PROBABILITIES).mean() < 0.04
    for index, labels in enumerate(HELD_OUT.labels.T):
        assert 0 < np.mean(outcomes[:, labels == 1, index] == GateOutcome.NEGATIVE) <= 0.1
    assert probabilities[outcomes == GateOutcome.NEGATIVE].max() < 0.1
    assert probabilities[outcomes == GateOutcome.POSITIVE].min() >= 0.6


def test_a_rare_finding_misses_no_more_than_a_common_one():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=(20_000, 1))
    labels = (rng.random(logits.shape) < expit(logits - 4.5)).astype(np.int8)
    (rule,) = calibrate_rules(
        CalibrationCases(logits, None, labels, labels * np.nan, np.arange(20_000).astype(str), [CalibrationTarget()]),
        CalibrationGoal(),
    )
    missed = np.mean(expit(gate.compute_log_odds(logits[labels[:, 0] == 1], rule)) < rule.negative_below)
    assert missed == pytest.approx(0.1, abs=0.01)


@pytest.mark.parametrize(("patients", "threshold"), [(8, 0), (9, 0.01), (18, 0.01), (19, 0.02)])
def test_the_threshold_is_the_kth_lowest_of_the_true_patients_lowest_scores(patients, threshold):
    scores = np.arange(1, patients + 1) / 100
    names = np.arange(patients).astype(str)
    twice = np.r_[scores, scores + 0.001, 0.0001], np.r_[np.ones(2 * patients), 0], np.r_[names, names, ["0"]]
    assert calibration.compute_negative_threshold(*twice, missed=0.1) == threshold


def test_ridge_matches_scikit_learn():
    logits = HELD_OUT.logits[:300]
    labels = HELD_OUT.labels[:300, 0]
    x = np.vstack([(logits - logits.mean(0)) / (logits.std(0) + 1e-3), np.zeros((2, 3))])
    model = LogisticRegression(alpha=10, tol=1e-8).fit(x, [*labels, 0, 1], sample_weight=[1] * 300 + [0.5] * 2)
    weights, bias = fit_logit_map(logits, labels, None, 0.1)
    assert logits @ weights + bias == pytest.approx(model.decision_function(x[:300]), abs=1e-4)


def test_uncertainty_ranks_wrong_answers_and_the_gate_abstains_on_even_odds_but_not_on_clear_negatives():
    rules = calibrate_rules(make_cases(800, seed=2)[0], CalibrationGoal())
    log_odds = compute_log_odds(rules)
    outcomes = compute_held_out_outcomes(rules)
    uncertainty = gate.compute_uncertainty(log_odds, HELD_OUT.evidence, rules[0].evidence_layer)
    wrong = ((log_odds >= 0) != HELD_OUT.labels).ravel()
    assert roc_auc_score(wrong, uncertainty.ravel()) > roc_auc_score(wrong, -abs(log_odds).ravel()) - 0.01
    assert np.mean(outcomes[abs(log_odds) < 0.1] == GateOutcome.LOW_EVIDENCE) > 0.9
    assert expit(log_odds[outcomes == GateOutcome.LOW_EVIDENCE]).min() > 0.05


def test_the_gate_uses_a_network_whose_evidence_is_low_where_labels_are_uncertain():
    uncertain, _ = make_cases(1500, seed=3)
    uncertain.evidence[:] = 20
    uncertain.labels[::4] = -1
    uncertain.evidence[::4] = 0
    layer = calibrate_rules(uncertain, CalibrationGoal())[0].evidence_layer
    assert gate.compute_uncertainty(1.0, [0, 0], layer) > 0.4 > gate.compute_uncertainty(1.0, [20, 20], layer)


def test_readers_votes_give_a_better_map_to_the_majoritys_label():
    def make_voted_cases(count, seed):
        few, probabilities = make_cases(count, seed)
        votes = np.random.default_rng(seed).binomial(5, probabilities) / 5
        return replace(few, labels=(votes > 0.5).astype(np.int8), votes=votes)

    truth = stats.binom.sf(2, 5, TRUE_PROBABILITIES)
    errors = [
        [
            abs(expit(compute_log_odds(calibrate_rules(variant, CalibrationGoal()))) - truth).mean()
            for variant in (few, replace(few, votes=few.votes * np.nan))
        ]
        for few in (make_voted_cases(120, seed) for seed in range(6))
    ]
    with_votes, without = np.mean(errors, axis=0)
    assert with_votes < 0.8 * without


def test_a_flag_is_never_negative_and_triage_is_normal_only_at_the_chosen_sensitivity():
    site, _ = make_cases(3000, seed=4, roles=(VerdictRole.TRIAGE, VerdictRole.FLAG))
    outcomes = compute_held_out_outcomes(calibrate_rules(site, CalibrationGoal(sensitivity=0.95)))
    assert np.mean(outcomes[HELD_OUT.labels[:, 0] == 1, 0] == GateOutcome.NEGATIVE) == pytest.approx(0.05, abs=0.012)
    assert GateOutcome.NEGATIVE not in outcomes[:, 1]
    assert HELD_OUT.labels[outcomes[:, 1] == GateOutcome.POSITIVE, 1].mean() >= 0.7
    assert GateOutcome.NEGATIVE not in compute_held_out_outcomes(
        calibrate_rules(site, CalibrationGoal(sensitivity=None))
    )


def test_uninformative_scores_are_never_answered():
    uninformative, _ = make_cases(400, seed=5)
    rules = calibrate_rules(
        replace(uninformative, logits=np.random.default_rng(0).normal(size=(400, 3))), CalibrationGoal()
    )
    assert all("no better than chance" in rule.caveat for rule in rules)
    assert set(compute_held_out_outcomes(rules).ravel()) == {GateOutcome.NOT_VALIDATED}


@pytest.mark.parametrize("coverage", [0.5, 0.85])
def test_a_chosen_coverage_is_met(coverage):
    outcomes = compute_held_out_outcomes(
        calibrate_rules(make_cases(800, seed=1)[0], CalibrationGoal(coverage=coverage))
    )
    assert np.mean(outcomes <= GateOutcome.POSITIVE) == pytest.approx(coverage, abs=0.04)


def test_a_stated_error_bound_holds():
    errors = []
    for seed in range(10):
        findings = calibrate_rules(make_cases(900, seed)[0], CalibrationGoal(error=0.07))
        for finding, labels, outcomes in zip(
            findings, HELD_OUT.labels.T, compute_held_out_outcomes(findings).T, strict=True
        ):
            if finding.error_bound:
                errors.append(1 - compute_decision_metrics(labels, outcomes)["selective_accuracy"])
    assert len(errors) >= 10
    assert np.mean(np.array(errors) > 0.07) <= 0.1


def test_too_few_patients_give_no_bound_however_many_images_they_have():
    many, _ = make_cases(900, seed=0)
    few = replace(many, patients=(np.arange(900) % 30).astype(str))
    assert [finding.error_bound for finding in calibrate_rules(few, CalibrationGoal(error=0.07))] == [None, None]


def test_a_finding_with_almost_no_cases_is_never_answered():
    rare, _ = make_cases(200, seed=0)
    rare.labels[:, 1] = np.arange(200) < 2
    assert np.all(compute_held_out_outcomes(calibrate_rules(rare, CalibrationGoal()))[:, 1] > GateOutcome.POSITIVE)


def test_ambiguous_means_near_the_operating_point_not_near_one_half():
    rng = np.random.default_rng(0)
    truth = (rng.random(20_000) < 0.05).astype(np.int8)
    # Normal scores 2 apart with unit spread have a likelihood ratio of exp(2 * (score + 4)).
    scores = rng.normal(np.where(truth, -3, -5))
    probes = np.array([-5, -4.05, -3.4, -3.05, 0, np.nan])
    labels = np.array([1, 0, 1, 0, 0, 0], np.int8)[:, None]
    derived = derive_evidence_labels(labels, SplitLogits(probes[:, None], scores[:, None]), truth[:, None])
    assert derived[:, 0].tolist() == [1, -1, -1, 1, 1, 0]


def test_a_refitted_evidence_head_gives_least_evidence_to_uncertain_labels_and_keeps_its_other_rows():
    torch.manual_seed(0)
    severity = torch.randn(600, 1)
    head = torch.nn.Linear(200, 4)
    features = 10 + 3 * severity * torch.randn(200) + torch.randn(600, 200)
    labels = torch.bucketize(severity, torch.tensor([-0.5, 0.5])).expand(-1, 2)
    labels = torch.tensor([0, -1, 1])[labels]
    before = head.weight.clone()
    classifier = torch.nn.Linear(200, 3).requires_grad_(False)
    refit_evidence_head(head, classifier, classifier(features), labels, torch.tensor([True, False]), lambda_unc=1 / 16)
    total = torch.nn.functional.softplus(head(features))[:, :2].sum(1).detach()
    assert roc_auc_score(labels[:, 0] >= 0, total) > 0.9
    assert torch.equal(head.weight[2:], before[2:])


def test_the_uncertain_policies():
    labels = np.array([1, 0, -1, -2], np.int8)
    assert [apply_uncertain_policy(labels, policy).tolist() for policy in UncertainPolicy] == [
        [1, 0, value, -2] for value in (-1, 0, 1, -2)
    ]


def test_prior_shifts_are_the_gap_in_log_odds_between_resolution_groups():
    labels = (np.arange(20_000) % 10 < np.repeat([1, 5], 10_000)).astype(np.int8)[:, None]
    shifts = compute_prior_shifts(labels, is_low_resolution=np.arange(20_000) < 10_000)
    assert shifts[[0, -1], 0] == pytest.approx(np.log([1 / 9, 1]) - np.log(3 / 7), abs=0.002)


def test_answer_metrics_match_a_count_by_hand():
    labels = np.array([1, 1, 1, 1, 0, 0, 0, 0, -1, -1])
    outcomes = np.array([1, 1, 0, 3, 0, 0, 0, 1, 2, 1])
    assert compute_decision_metrics(labels, outcomes) == pytest.approx(
        {
            "coverage": 0.8,
            "selective_accuracy": 5 / 7,
            "ppv": 2 / 3,
            "npv": 3 / 4,
            "sensitivity": 0.5,
            "specificity": 0.75,
            "false_negative_rate": 0.25,
            "uncertainty_recall": 0.5,
        }
    )


def test_auc_matches_scikit_learn_with_ties_and_ece_a_hand_calculation():
    scores = TRUE_PROBABILITIES[:500, 0].round(1)
    truth = HELD_OUT.labels[:500, 0] == 1
    assert metrics.compute_auc(scores, truth) == pytest.approx(roc_auc_score(truth, scores))
    assert metrics.compute_ece(np.array([0.1, 0.1, 0.9, 1]), np.array([0, 1, 1, 1], bool)) == pytest.approx(
        (0.4 + 0.05) / 2
    )


def test_copies_of_a_patients_image_do_not_narrow_an_interval():
    values = np.random.default_rng(0).normal(size=100)
    once = metrics.bootstrap_intervals(lambda rows: {"mean": values[rows].mean()}, np.arange(100))["mean"]
    copied = metrics.bootstrap_intervals(lambda rows: {"mean": values.repeat(9)[rows].mean()}, np.arange(100).repeat(9))
    assert copied["mean"] == pytest.approx(once)
    assert once["high"] - once["low"] == pytest.approx(2 * 1.96 * values.std() / 10, rel=0.15)


def test_no_interval_has_zero_width():
    def compute_metrics(rows):
        scores = np.arange(10.0)[rows]
        truth = (np.arange(10) >= 5)[rows]
        return {
            "none": metrics.compute_fraction(scores < 0),
            "auc": metrics.compute_auc(scores, truth),
            "constant": 0.0,
        }

    outcomes = metrics.bootstrap_intervals(compute_metrics, np.arange(10))
    assert outcomes["none"] == pytest.approx({"value": 0, "low": 0, "high": 1 - 0.025**0.1}, abs=1e-4)
    assert outcomes["auc"] == pytest.approx({"value": 1, "low": 0.025**0.2, "high": 1}, abs=1e-4)
    assert outcomes["constant"] == {"value": 0, "low": None, "high": None}
