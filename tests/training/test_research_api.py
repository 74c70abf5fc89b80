"""The exported research API, and the examples in docs/research.md."""

import re
import subprocess
import sys
from math import log
from pathlib import Path

import pytest
import torch

from demur_training import AduraNet, TrainingDynamics, compute_pseudo_labels

PAGE = Path(__file__).parents[2] / "docs/research.md"


def run_example(heading):
    """Run the code block under `heading`, and return its variables."""
    source = re.search(rf"## {heading}\n.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    variables = {}
    exec(source, variables)
    return variables


def test_the_adura_net_example_reduces_its_loss_and_trains_every_part():
    example = run_example("AdURA-Net")
    assert example["losses"][-1] < example["losses"][0]
    network = example["network"]
    for part in (network.stem, network.block, network.classifier, network.evidence):
        assert all(parameter.grad.any() for parameter in part.parameters())
    assert example["decisions"].shape == (4, 5)


def test_the_pseudo_d_example_softens_noisy_labels_and_learns_the_true_classes():
    example = run_example("Pseudo-D")
    true_classes = example["inputs"][:, :3].argmax(dim=1)
    labels = example["labels"][:400]
    label_probabilities = example["pseudo_labels"][torch.arange(400), labels]
    is_noisy = labels != true_classes[:400]
    assert label_probabilities[is_noisy].mean() < 0.5 < label_probabilities[~is_noisy].mean()
    predictions = example["network"](example["inputs"][400:]).argmax(dim=1)
    assert (predictions == true_classes[400:]).float().mean() > 0.85


def test_importing_the_package_does_not_import_torch():
    subprocess.run([sys.executable, "-c", "import demur_training, sys; assert 'torch' not in sys.modules"], check=True)


def test_uncertainty_is_two_over_the_dirichlet_strength():
    network = AduraNet(2, block=False).eval()
    torch.nn.init.zeros_(network.evidence.weight)
    torch.nn.init.constant_(network.evidence.bias, 49.0)  # the softplus is the identity here, so S = 100
    torch.testing.assert_close(network(torch.zeros(1, 1, 64, 64)).uncertainty, torch.full((1, 2), 0.02))


def test_dynamics_average_the_logits_and_rt4u_averages_the_probabilities():
    dynamics = TrainingDynamics(2, 2)
    dynamics.record(torch.tensor([1, 0]), torch.tensor([[log(9), 0], [0, log(3)]]))
    dynamics.record(torch.tensor([1]), torch.zeros(1, 2))
    torch.testing.assert_close(dynamics.mean_logits, torch.tensor([[0, log(3)], [log(3), 0]]))
    expected = torch.tensor([[0.25, 0.75], [(0.9 + 0.5) / 2, (0.1 + 0.5) / 2]])
    torch.testing.assert_close(compute_pseudo_labels(dynamics, method="rt4u"), expected)


def test_inconsistent_arguments_are_rejected_by_name():
    dynamics = TrainingDynamics(2, 2)
    with pytest.raises(ValueError, match=r"shape \(1, 2\), not \(1, 3\)"):
        dynamics.record(torch.tensor([0]), torch.zeros(1, 3))
    dynamics.record(torch.tensor([0]), torch.zeros(1, 2))
    with pytest.raises(ValueError, match="train has no recorded logits for 1"):
        compute_pseudo_labels(dynamics, method="rt4u")
    dynamics.record(torch.tensor([1]), torch.zeros(1, 2))
    with pytest.raises(ValueError, match="requires validation"):
        compute_pseudo_labels(dynamics)
    with pytest.raises(ValueError, match="2 class indices below 2"):
        compute_pseudo_labels(dynamics, dynamics, torch.tensor([0, 2]))
    with pytest.raises(ValueError, match="not 'other'"):
        compute_pseudo_labels(dynamics, method="other")
