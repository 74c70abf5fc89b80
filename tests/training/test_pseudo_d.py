from functools import reduce
from math import log

import numpy as np
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from demur_training import TrainingDynamics, compute_pseudo_labels
from demur_training.echo.metrics import compute_grading_metrics, compute_ideal_ece
from demur_training.echo.model.evidence import combine_opinions, compute_evidential_loss
from demur_training.echo.model.network import EchoNet
from demur_training.echo.objectives import AbstentionObjective, EchoTargets, EvidenceObjective, GradeObjective
from demur_training.echo.pseudo_labels import fit_dirichlet
from demur_training.echo.simulator.anatomy import Valve, draw_view
from demur_training.echo.simulator.studies import simulate_studies


def make_overconfident_logits(count):
    rng = np.random.default_rng(0)
    calibrated = rng.normal(scale=1.5, size=(count, 3))
    return (
        calibrated * [4, 2, 3],
        (calibrated + rng.gumbel(size=calibrated.shape)).argmax(axis=1),
        torch.tensor(calibrated).softmax(1).numpy(),
    )


def test_the_dirichlet_fit_is_the_minimum_of_equation_6_with_every_grade_weighing_the_same():
    logits, grades, _ = make_overconfident_logits(60)
    matrix, bias = (torch.tensor(part, requires_grad=True) for part in fit_dirichlet(logits, grades))
    scaled = torch.tensor(logits) @ matrix.T + bias
    weights = torch.tensor(1 / np.bincount(grades))
    cross_entropy = torch.nn.functional.cross_entropy(scaled, torch.tensor(grades), weights)
    (cross_entropy + bias.square().sum() / 3 + (matrix - matrix.diag().diag()).square().sum() / 9).backward()
    assert max(matrix.grad.abs().max(), bias.grad.abs().max()) < 1e-3


def record_dynamics(logits):
    dynamics = TrainingDynamics(*logits.shape)
    dynamics.record(torch.arange(len(logits)), torch.tensor(logits))
    return dynamics


def test_pseudo_d_undoes_an_overconfidence_that_differs_by_class_and_pseudo_t_only_one_that_does_not():
    logits, grades, calibrated = make_overconfident_logits(6000)

    def compute_error(method, logits):
        train = record_dynamics(logits[:100])
        labels = compute_pseudo_labels(train, record_dynamics(logits[100:]), torch.tensor(grades[100:]), method=method)
        return abs(labels.numpy() - calibrated[:100]).mean()

    assert compute_error("pseudo-d", logits) < 0.02 < compute_error("pseudo-t", logits)
    assert compute_error("pseudo-t", logits / [4, 2, 3] * 3) < 0.01


class IdentityNetwork(torch.nn.Module):
    """A network whose logits are its inputs."""

    def forward(self, inputs):
        return {"logits": inputs[:, 0]}


def make_targets(grades, weights, parasternal):
    return EchoTargets(*map(torch.tensor, (grades, weights, parasternal, [])))


def test_the_loss_is_weighted_soft_cross_entropy_plus_the_view_loss():
    objective = GradeObjective(IdentityNetwork(), make_targets([[0.5, 0.5, 0], [0, 0, 1]], [3, 0], [1, 0]))
    loss = objective.compute_loss(torch.tensor([[[log(2), 0, 0, 0]], [[9, 0, 0, log(3)]]]), torch.tensor([0, 1]))
    assert loss.total.item() == pytest.approx(3 * (log(2) + log(4)) / 2 + (log(2) + log(4)) / 2)
    assert loss.logits[0].tolist() == pytest.approx([log(2), 0, 0])


def test_the_validation_auc_is_one_against_rest_over_the_graded_clips():
    objective = GradeObjective(
        IdentityNetwork(), EchoTargets(*map(torch.tensor, ([[1, 0]], [1], [1], [0, 0, 1, 1, -1])))
    )
    logits = torch.tensor([[0, 1.0], [0, 3], [0, 2], [0, 4], [0, 9]])
    assert objective.compute_validation_auc(logits) == pytest.approx(3 / 4)  # one of four pairs is out of order


def test_abstention_interpolates_half_of_the_samples_and_raises_its_weight_when_over_budget():
    torch.manual_seed(0)
    objective = AbstentionObjective(IdentityNetwork(), make_targets([[1, 0]] * 400, [1] * 400, [1] * 400))
    losses = objective.compute_grade_losses(torch.tensor([[0, log(3), 0]] * 400), None, torch.arange(400)) - 0.1 * log(
        2
    )
    is_interpolated = losses.isclose(torch.tensor(-log(0.5 * 0.25 + 0.5)))
    assert (is_interpolated | losses.isclose(torch.tensor(log(4)))).all()
    assert 160 < is_interpolated.sum() < 240
    assert objective.confidence_weight > 0.1


def combine_as_published(first, second):
    """Combine two clips' alphas through their beliefs, uncertainties and conflict, as the TMC paper does."""
    grades = len(first)
    (b1, u1), (b2, u2) = (((alphas - 1) / alphas.sum(), grades / alphas.sum()) for alphas in (first, second))
    agreement = 1 - (np.outer(b1, b2).sum() - b1 @ b2)
    belief = (b1 * b2 + b1 * u2 + b2 * u1) / agreement
    uncertainty = u1 * u2 / agreement
    return belief * grades / uncertainty + 1


@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(2, 4))
def test_tmc_fuses_by_dempsters_rule(seed, clips, grades):
    alphas = 1 + np.random.default_rng(seed).exponential(5, (clips, grades))
    assert combine_opinions(torch.tensor(alphas).log()).exp().numpy() == pytest.approx(
        reduce(combine_as_published, alphas)
    )


def test_tmc_fuses_a_thousand_sure_clips_without_overflow():
    assert combine_opinions(torch.tensor([[1.0, 500.0]] * 1000).log()).softmax(0).tolist() == [0, 1]


def test_tmcs_loss_is_the_expected_cross_entropy_and_the_annealed_divergence():
    """digamma(4) - digamma(2) = 1/2 + 1/3, and the divergence of Beta(1, 2) from uniform is log 2 - 1/2."""
    loss = compute_evidential_loss(torch.tensor([[2.0, 2.0]]).log(), torch.tensor([[1.0, 0.0]]), torch.tensor(0.5))
    assert loss.item() == pytest.approx(1 / 2 + 1 / 3 + (log(2) - 1 / 2) / 2)


def test_tmc_learns_from_the_fusion_only_where_a_study_has_another_clip():
    objective = EvidenceObjective(
        IdentityNetwork(), make_targets([[1, 0]] * 2, [1, 1], [1, 1]), torch.tensor([False, True])
    )
    pairs = torch.tensor([[[3.0, 1.0], [3.0, 1.0]]] * 2).log()
    # Alphas of (3, 1) fuse to (7, 1), and hold no misleading evidence.
    assert objective.compute_grade_losses(pairs[:, 0], pairs, torch.arange(2)).tolist() == pytest.approx(
        [1 / 3, 1 / 3 + 1 / 7]
    )


def test_table_1s_measures_are_balanced_over_the_true_grades():
    probabilities = np.array([[0.95, 0.05, 0], [0.85, 0.15, 0], [0.45, 0, 0.55], [0.25, 0, 0.75]])
    metrics = compute_grading_metrics(probabilities, np.array([0, 0, 0, 2]))
    assert metrics["accuracy"] == pytest.approx((2 / 3 + 1) / 2)
    assert metrics["mae"] == pytest.approx((2 / 3 + 0) / 2)
    assert metrics["ece"] == pytest.approx(((0.05 + 0.15 + 0.55) / 3 + 0.25) / 2)
    assert metrics["pooled_ece"] == pytest.approx((0.05 + 0.15 + 0.55 + 0.25) / 4)
    # The one error is the least confident, so it counts only above a coverage of 75%.
    all_right = sum(range(50, 76))
    with_error = sum(range(76, 101))
    assert metrics["aurc"] == pytest.approx((all_right + with_error * 5 / 6) / (all_right + with_error))


def test_exactly_calibrated_predictions_still_have_a_balanced_ece():
    """At a confidence of 0.7, all cases of the first grade are answered rightly, and none of the second."""
    assert compute_ideal_ece(np.array([[0.7, 0.3]] * 100)) == pytest.approx((0.3 + 0.7) / 2)
    assert compute_ideal_ece(np.eye(3)) == 0


def test_the_full_size_network_is_r2plus1d_18():
    network = EchoNet("r2plus1d_18", 400).eval()
    assert sum(weight.numel() for weight in network.parameters()) == 31_505_325  # torchvision's own figure
    assert network(torch.zeros(1, 1, 4, 32, 32))["logits"].shape == (1, 400)


def test_a_worse_valve_is_brighter_and_opens_less():
    def render_valve(phase, severity):
        return draw_view("PSAX", phase, Valve(severity)).astype(int) - draw_view("PSAX", phase, None)

    brightness = [render_valve(0.7, severity).max() for severity in (0, 1, 2)]
    distances = np.hypot(*(np.indices((160, 160)) - np.array([0.53, 0.5])[:, None, None] * 160))
    opening = [distances[render_valve(0.2, severity) > 40].min() for severity in (0, 1, 2)]
    assert brightness[0] < brightness[1] < brightness[2]
    assert opening[0] > opening[1] > opening[2]


def test_the_simulator_is_seeded_and_its_manifest_describes_its_files(tmp_path):
    for name, seed in (("a", 3), ("b", 3), ("c", 4)):
        simulate_studies(tmp_path / name, 2, seed)
    a, b, c = ((tmp_path / name / "study0002/1.dcm").read_bytes() for name in "abc")
    assert a == b != c
    header, *rows = (line.split(",") for line in (tmp_path / "a/manifest.csv").read_text().splitlines())
    assert header == ["file", "study_id", "patient_id", "view", "label"]
    assert [pydicom.dcmread(tmp_path / "a" / row[0]).PatientID for row in rows] == [row[2] for row in rows]
