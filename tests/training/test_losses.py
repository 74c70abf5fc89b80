"""Each term of AdURA-Net's loss against a calculation by hand."""

from math import log

import numpy as np
import pytest
import torch
from torch import tensor

from demur.labels.vocabulary import UNCERTAIN
from demur_training import AduraLoss
from demur_training.chest.choices import Reduction
from demur_training.chest.model import losses
from demur_training.chest.model.network import AduraOutputs
from demur_training.chest.objectives import AduraObjective, LossSettings
from demur_training.chest.recipes import CHEST_RECIPES
from demur_training.chest.targets import ChestTargets
from demur_training.datasets.labels import MISSING

LOGITS = tensor([[0.0, log(3), 5.0, -5.0]])
LABELS = tensor([[1, 0, UNCERTAIN, MISSING]])
BCE = (log(2) + log(4)) / 2
EVIDENCE = tensor([[[0.0, 2.0], [1.0, 1.0], [3.0, 1.0], [9.0, 9.0]]])
# digamma(n + 1) - digamma(n) = 1 / n. S is 4, 4 and 6; the labels' alphas are 3 and 2.
DEFINITE = 1 / 3 + (1 / 2 + 1 / 3)
MAPS = tensor([[[[1.0, 1.0]], [[2.0, 0.0]]]])  # G = [[1, 1], [1, 2]], so G - I has three ones
OFFSETS = tensor([0.5, -3.0])
HUBER = (0.125 + 2.5) / 2


def test_masked_bce_averages_over_the_definite_labels():
    assert losses.compute_masked_bce(LOGITS, LABELS).item() == pytest.approx(BCE)
    assert losses.compute_masked_bce(LOGITS, torch.full((1, 4), UNCERTAIN)).item() == 0


def test_dirichlet_loss_sums_over_findings_and_averages_over_the_batch():
    loss = losses.compute_dirichlet_loss(EVIDENCE.repeat(3, 1, 1), LABELS.repeat(3, 1), lambda_unc=0.5)
    assert loss.item() == pytest.approx(DEFINITE + 0.5 * 6)


def test_orthogonality_loss_in_both_forms():
    assert losses.compute_orthogonality_loss(MAPS, Reduction.SUM).item() == 3
    assert losses.compute_orthogonality_loss(MAPS, Reduction.MEAN).item() == 0.75


def test_offset_loss_is_huber():
    assert losses.compute_offset_loss(OFFSETS).item() == HUBER


class ConstantModule(torch.nn.Module):
    def __init__(self, output):
        super().__init__()
        self.output = output

    def forward(self, _):
        return self.output


def compute_objective_loss(settings, outputs, labels, teachers=()):
    """Return the loss of `AduraObjective` with `settings` for one image."""
    labels = labels.numpy()
    targets = ChestTargets(labels, labels, np.zeros(labels.shape, np.float32), np.array([False]), labels)
    return (
        AduraObjective(ConstantModule(outputs), targets, settings, teachers)
        .compute_loss(MAPS, tensor([0]))
        .total.item()
    )


def test_distillation_targets_the_teachers_mean_logit_at_the_given_temperature():
    logits = tensor([[2 * log(3)]])
    teachers = [ConstantModule(-3 * logits), ConstantModule(logits)]
    settings = LossSettings(0, Reduction.MEAN, distillation_weight=0.7, temperature=2)
    loss = compute_objective_loss(settings, AduraOutputs(logits, None, None, None, MAPS), tensor([[1]]), teachers)
    # The network's probability is 0.9. At half the logits it is 0.75, and the teachers' is 0.25.
    assert loss == pytest.approx(0.3 * -log(0.9) + 0.7 * -(0.25 * log(0.75) + 0.75 * log(0.25)))


def test_the_default_loss_and_the_paper_recipe_are_equation_9():
    outputs = AduraOutputs(LOGITS, EVIDENCE, MAPS, OFFSETS, MAPS)
    expected = BCE + 0.2 * (DEFINITE + 6 / 16) + HUBER + 0.005 * 3
    assert AduraLoss()(outputs, LABELS).item() == pytest.approx(expected)
    assert compute_objective_loss(CHEST_RECIPES["paper"].training_steps[-1].loss, outputs, LABELS) == pytest.approx(
        expected
    )


@pytest.mark.parametrize("value", [float("nan"), 2.0, 0.5])
@pytest.mark.parametrize("argument", ["labels", "evidence_labels"])
def test_adura_loss_rejects_an_invalid_label(argument, value):
    arguments = {"labels": LABELS, argument: tensor([[1, 0, value, MISSING]])}
    with pytest.raises(ValueError, match=f"^{argument} must be .* holds {value}"):
        AduraLoss()(AduraOutputs(LOGITS, EVIDENCE, MAPS, OFFSETS, MAPS), **arguments)
