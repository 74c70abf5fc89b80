"""AdURA-Net's loss. A label is 1, 0, UNCERTAIN (-1) or MISSING (-2); every term ignores MISSING."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demur.labels.vocabulary import UNCERTAIN
from demur_training.chest.choices import Reduction
from demur_training.chest.goals import LAMBDA_UNC
from demur_training.chest.model.network import AduraOutputs
from demur_training.datasets.labels import MISSING

_DEFAULT_LAMBDA_ORTH = {Reduction.SUM: 5e-3, Reduction.MEAN: 5e-2}


class AduraLoss(nn.Module):
    """Eq. 9: `BCE + lambda_dir * Dirichlet + offset + lambda_orth * orthogonality`.

    Call it with the outputs of `AduraNet` and a (batch, labels) integer tensor, in which 1 is positive, 0 negative,
    -1 uncertain and -2 missing. The terms of a head or block that the network lacks are omitted.

    Args:
        lambda_dir: The weight of the Dirichlet term. The default is the paper's.
        lambda_unc: The weight of the penalty on the evidence for uncertain labels (Eq. 5). The paper gives no value.
            With the default, a finding whose labels are half uncertain converges to the gate's threshold, tau = 0.4.
        orthogonality: "sum" reduces Eq. 7 as the paper does, and "mean" as its authors' code does.
        lambda_orth: The weight of the orthogonality term. By default 0.005 for "sum" and 0.05 for "mean".

    Raises:
        ValueError: If `orthogonality` is neither "sum" nor "mean".
    """

    def __init__(
        self,
        lambda_dir: float = 0.2,
        lambda_unc: float = LAMBDA_UNC,
        orthogonality: Reduction | str = Reduction.SUM,
        lambda_orth: float | None = None,
    ) -> None:
        super().__init__()
        self.lambda_dir = lambda_dir
        self.lambda_unc = lambda_unc
        self.orthogonality = Reduction(orthogonality)
        self.lambda_orth = _DEFAULT_LAMBDA_ORTH[self.orthogonality] if lambda_orth is None else lambda_orth

    def forward(self, outputs: AduraOutputs, labels: Tensor, evidence_labels: Tensor | None = None) -> Tensor:
        """Return the scalar loss: the sum of `compute_terms` for the same arguments.

        Raises:
            ValueError: If a label is not 1, 0, -1 or -2. `compute_terms` omits this check, which waits for the GPU.
        """
        _require_valid_labels("labels", labels)
        if evidence_labels is not None:
            _require_valid_labels("evidence_labels", evidence_labels)
        return torch.stack(list(self.compute_terms(outputs, labels, evidence_labels).values())).sum()

    def compute_terms(
        self, outputs: AduraOutputs, labels: Tensor, evidence_labels: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return the weighted terms of Eq. 9 by name: "bce", "dirichlet", "offset" and "orthogonality".

        Args:
            outputs: The network's outputs for a batch.
            labels: (batch, labels): the classifier's targets.
            evidence_labels: (batch, findings): the evidence head's targets. By default the first columns of `labels`.
        """
        terms = {"bce": compute_masked_bce(outputs.logits, labels)}
        if outputs.evidence is not None:
            if evidence_labels is None:
                evidence_labels = labels[:, : outputs.evidence.shape[1]]
            dirichlet = compute_dirichlet_loss(outputs.evidence, evidence_labels, self.lambda_unc)
            terms["dirichlet"] = self.lambda_dir * dirichlet
        if outputs.block_maps is not None and outputs.offsets is not None:
            terms["offset"] = compute_offset_loss(outputs.offsets)
            orthogonality = compute_orthogonality_loss(outputs.block_maps, self.orthogonality)
            terms["orthogonality"] = self.lambda_orth * orthogonality
        return terms


def _require_valid_labels(name: str, labels: Tensor) -> None:
    invalid = labels[(labels != 1) & (labels != 0) & (labels != UNCERTAIN) & (labels != MISSING)]
    if invalid.numel():
        raise ValueError(f"{name} must be 1, 0, -1 (uncertain) or -2 (missing), but holds {invalid[0].item()}.")


def compute_masked_bce(logits: Tensor, labels: Tensor) -> Tensor:
    """Eq. 1 to 3: binary cross-entropy, averaged over the labels that are 0 or 1."""
    is_definite = labels >= 0
    losses = F.binary_cross_entropy_with_logits(logits, labels.clamp(min=0).to(logits), reduction="none")
    return (losses * is_definite).sum() / is_definite.sum().clamp(min=1)


def compute_dirichlet_loss(evidence: Tensor, labels: Tensor, lambda_unc: float) -> Tensor:
    """Eq. 4 and 5: the evidential loss, summed over the findings and averaged over the batch."""
    alpha = evidence + 1
    strength = alpha.sum(-1)
    label_alpha = torch.where(labels == 1, alpha[..., 1], alpha[..., 0])
    definite_loss = (torch.digamma(strength) - torch.digamma(label_alpha)) * (labels >= 0)
    uncertain_loss = lambda_unc * strength * (labels == UNCERTAIN)
    return (definite_loss + uncertain_loss).sum(1).mean()


def compute_orthogonality_loss(maps: Tensor, reduction: Reduction) -> Tensor:
    """Eq. 6 and 7: the squared distance of the maps' Gram matrix from the identity, without lambda_orth."""
    flat = maps.flatten(2)
    gram = (flat @ flat.mT).float() / flat.shape[2]
    squared_errors = (gram - torch.eye(flat.shape[1], device=maps.device)) ** 2
    return squared_errors.sum((1, 2)).mean() if reduction is Reduction.SUM else squared_errors.mean()


def compute_offset_loss(offsets: Tensor) -> Tensor:
    """Eq. 8: the Huber loss of the offsets against zero, with delta = 1."""
    offsets = offsets.float()
    return F.huber_loss(offsets, torch.zeros_like(offsets), delta=1.0)


def compute_distillation_loss(
    logits: Tensor, teacher_logits: Tensor, temperature: float, label_weights: Tensor | None = None
) -> Tensor:
    """Return the binary cross-entropy against `teacher_logits`, with both logits divided by `temperature`."""
    targets = (teacher_logits / temperature).sigmoid()
    return F.binary_cross_entropy_with_logits(logits / temperature, targets, weight=label_weights)
