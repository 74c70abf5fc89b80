"""Trusted Multi-view Classification (TMC; Han et al., 2021): each clip's prediction is a Dirichlet distribution."""

import torch
from torch import Tensor
from torch.distributions import Dirichlet, kl_divergence


def combine_opinions(log_alphas: Tensor) -> Tensor:
    """Combine (..., clips, grades) log alphas into (..., grades) with TMC's reduced Dempster rule.

    The rule multiplies the terms 1 + evidence / grades, so it is a sum of logarithms, which cannot overflow.
    """
    grade_count = log_alphas.shape[-1]
    log_product = (log_alphas.expm1() / grade_count).log1p().sum(dim=-2)
    return log_product + (grade_count - (grade_count - 1) * (-log_product).exp()).log()


def compute_evidential_loss(log_alphas: Tensor, targets: Tensor, annealing: Tensor) -> Tensor:
    """Return each sample's expected cross-entropy, plus `annealing` times the KL term on the wrong grades' evidence."""
    alphas = log_alphas.exp()
    cross_entropy = (targets * (alphas.sum(dim=1, keepdim=True).digamma() - alphas.digamma())).sum(dim=1)
    misleading = Dirichlet(targets + (1 - targets) * alphas, validate_args=False)
    return cross_entropy + annealing * kl_divergence(misleading, Dirichlet(torch.ones_like(alphas)))
