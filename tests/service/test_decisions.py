import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from demur.schemas.model_card import DecisionRule, EchoCalibration, EvidenceLayer, MonotoneCalibrator
from demur.tasks import gate
from demur.tasks.echo import fusion
from demur.tasks.gate import GateOutcome

FINDING = DecisionRule(weights=[2, -1], bias=0.5, negative_below=0.1, positive_from=0.6)
NORMAL = [0.9, 0.08, 0.02]
EARLY = [0.3, 0.5, 0.2]
SEVERE = [0.02, 0.08, 0.9]
fractions = st.floats(0, 1)


def make_constant_calibration(probabilities, min_confidence=0.51, weights=((0, 0, 0), (0, 0, 0))):
    tail_probabilities = 1 - np.cumsum(probabilities)[:-1]
    calibrator = MonotoneCalibrator(
        weights=weights, bias=np.log(tail_probabilities / (1 - tail_probabilities)), sharpening=0
    )
    return EchoCalibration(
        calibrated_on="", calibrator=calibrator, clip_range=(1, 5), min_confidence=min_confidence, error=0.05
    )


def test_probability_and_uncertainty_match_hand_calculations():
    assert gate.compute_sigmoid(gate.compute_log_odds([1.0, 2.5], FINDING)) == 0.5
    assert gate.compute_sigmoid(gate.compute_log_odds([np.log(3), np.log(3) + 0.5], FINDING)) == pytest.approx(0.75)
    assert gate.compute_uncertainty(0, [1, 2], None) == 0.4
    assert gate.compute_uncertainty(0, [1, 2], None, scale=2) == 0.25
    layer = EvidenceLayer(weights=((-1, 0, 0), (0, 0, 1)), bias=(0, 0))
    assert gate.compute_uncertainty(-np.log(7), [5, 1], layer) == pytest.approx(2 / (2 + np.log(8) + np.log(3)))
    assert gate.compute_energy([0, np.log(3)]) == pytest.approx(-np.log(4))


@pytest.mark.parametrize(
    ("probability", "uncertainty", "outcome"),
    [
        (0.6, 0.4, GateOutcome.POSITIVE),
        (0.09, 0.4, GateOutcome.NEGATIVE),
        (0.1, 0.1, GateOutcome.LOW_CONFIDENCE),
        (0.59, 0.1, GateOutcome.LOW_CONFIDENCE),
        (0.99, 0.401, GateOutcome.LOW_EVIDENCE),
        (np.nan, 0.1, GateOutcome.LOW_CONFIDENCE),
    ],
)
def test_uncertainty_gate_precedes_the_thresholds(probability, uncertainty, outcome):
    assert gate.apply_gate(probability, uncertainty, FINDING, tau=0.4) == outcome


def test_unsupported_answer_is_not_validated():
    never_negative = FINDING.replace_fields(negative_below=0)
    assert gate.apply_gate([0.01, 0.3, 0.9], 0, never_negative, 0.4).tolist() == [4, 2, 1]
    assert set(gate.apply_gate([0, 0.3, 1], 0.9, never_negative.replace_fields(positive_from=1), 0.4)) == {
        GateOutcome.NOT_VALIDATED
    }


@given(fractions, fractions, fractions, fractions)
def test_lower_tau_only_turns_answers_into_abstentions(probability, uncertainty, first, second):
    strict, lax = (gate.apply_gate(probability, uncertainty, FINDING, tau) for tau in sorted((first, second)))
    assert strict in (lax, GateOutcome.LOW_EVIDENCE)


def test_worst_case_averages_the_abnormal_clips_or_else_all():
    assert fusion.compute_worst_case(np.array([NORMAL, EARLY, SEVERE])) == pytest.approx([0.16, 0.29, 0.55])
    assert fusion.compute_worst_case(np.array([NORMAL, [0.5, 0.4, 0.1]])) == pytest.approx([0.7, 0.24, 0.06])


@pytest.mark.parametrize("early_count", [0, 6])
def test_one_clearly_stenotic_clip_among_thirty_is_never_answered_normal(early_count):
    clips = np.array([[0.1, 0.1, 0.8]] + [EARLY] * early_count + [NORMAL] * (29 - early_count))
    assert fusion.fuse_by_mean([clips]).abstention == "conflicting_clips"
    assert (
        fusion.fuse_calibrated(clips, make_constant_calibration([0.98, 0.01, 0.01])).abstention == "conflicting_clips"
    )


def test_a_study_abstains_below_the_fitted_confidence():
    clips = np.array([EARLY])
    assert fusion.fuse_calibrated(clips, make_constant_calibration([0.1, 0.7, 0.2], 0.69)).abstention is None
    assert (
        fusion.fuse_calibrated(clips, make_constant_calibration([0.1, 0.7, 0.2], 0.71)).abstention == "low_confidence"
    )


@given(st.integers(0, 1000), st.integers(1, 30))
def test_clip_order_does_not_change_the_probabilities(seed, count):
    rng = np.random.default_rng(seed)
    clips = rng.dirichlet([1, 1, 1], count)
    calibration = make_constant_calibration([0.3, 0.3, 0.4], weights=rng.random((2, 3)).tolist())
    first, second = (fusion.fuse_calibrated(order, calibration) for order in (clips, rng.permutation(clips)))
    assert first.probabilities.tolist() == second.probabilities.tolist()
