"""The losses of Table 1's methods. Vanilla and the three pseudo-label methods differ only in their targets."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from demur_training.augmentation.batches import apply_random_affine
from demur_training.datasets.labels import UNKNOWN
from demur_training.echo.model.evidence import combine_opinions, compute_evidential_loss
from demur_training.echo.model.network import EchoNet
from demur_training.engine.epoch_log import compute_mean_auc
from demur_training.engine.objective import BatchLoss, Objective

# DeVries and Taylor's budget for the confidence loss, and that loss's initial weight.
_CONFIDENCE_BUDGET = 0.3
_INITIAL_CONFIDENCE_WEIGHT = 0.1
_ANNEALING_EPOCHS = 10


@dataclass(frozen=True)
class EchoTargets:
    """What a grading network is trained and validated against."""

    grades: Tensor  # (samples, grades): probabilities
    weights: Tensor  # (samples,): of the grade loss; 0 for a sample without a usable grade
    parasternal: Tensor  # (samples,): 1, 0 or UNKNOWN
    validation_grades: Tensor  # (validation samples,): indices; negative for a sample without a usable grade


class GradeObjective(Objective):
    """Cross-entropy against soft grades. If the data have other views, the last output learns to detect them."""

    grades: Tensor
    weights: Tensor
    parasternal: Tensor

    def __init__(self, network: EchoNet, targets: EchoTargets) -> None:
        super().__init__()
        is_3d = any(weight.ndim == 5 for weight in network.parameters())
        # On maps of one or two frames, the CPU's bf16 3-D convolution computes an incorrect weight gradient.
        self.supports_cpu_bf16 = not is_3d
        self.network = network.to(memory_format=torch.channels_last_3d if is_3d else torch.channels_last)
        self.logit_count = targets.grades.shape[1]
        self.has_view_output = bool((targets.parasternal == 0).any())
        self.validation_grades = targets.validation_grades
        self.register_buffer("grades", targets.grades.float(), persistent=False)
        self.register_buffer("weights", targets.weights.float(), persistent=False)
        self.register_buffer("parasternal", targets.parasternal, persistent=False)

    def augment(self, inputs: Tensor) -> Tensor:
        """Section 4.3: rotate by up to 15 degrees, and crop to at least 0.7 of the area."""
        frames = inputs.reshape(len(inputs), -1, *inputs.shape[-2:])
        frames = apply_random_affine(frames, max_degrees=15, scale_range=(0.7**0.5, 1), mode="bilinear")
        return frames.reshape(inputs.shape)

    def compute_logits(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.network(inputs)["logits"]
        return logits[:, : self.logit_count]

    def compute_validation_auc(self, logits: Tensor) -> float:
        """Return the mean one-against-rest AUC of the grades."""
        is_graded = self.validation_grades >= 0
        labels = F.one_hot(self.validation_grades[is_graded], self.logit_count)
        return compute_mean_auc(logits[is_graded].softmax(dim=1), labels)

    def compute_loss(self, inputs: Tensor, indices: Tensor) -> BatchLoss:
        logits = self.network(inputs[:, :1])["logits"]
        terms = {
            "grade": _compute_weighted_mean(self.compute_grade_losses(logits, inputs, indices), self.weights[indices])
        }
        if self.has_view_output:
            views = self.parasternal[indices]
            view_losses = F.binary_cross_entropy_with_logits(logits[:, -1], views.float(), reduction="none")
            terms["view"] = _compute_weighted_mean(view_losses, views != UNKNOWN)
        return BatchLoss(terms, logits[:, : self.logit_count])

    def compute_grade_losses(self, logits: Tensor, inputs: Tensor, indices: Tensor) -> Tensor:
        """Return each sample's unweighted grade loss."""
        return F.cross_entropy(logits[:, : self.logit_count], self.grades[indices], reduction="none")


class AbstentionObjective(GradeObjective):
    """DeVries and Taylor, 2018. The output after the grades is a confidence c.

    The prediction is interpolated towards the target by 1 - c, at a cost of -log c.
    """

    confidence_weight: Tensor

    def __init__(self, network: EchoNet, targets: EchoTargets) -> None:
        super().__init__(network, targets)
        self.register_buffer("confidence_weight", torch.tensor(_INITIAL_CONFIDENCE_WEIGHT))

    def compute_grade_losses(self, logits: Tensor, inputs: Tensor, indices: Tensor) -> Tensor:
        confidence_logits = logits[:, self.logit_count]
        target_probability = (logits[:, : self.logit_count].softmax(dim=1) * self.grades[indices]).sum(dim=1)
        # Only half of the samples are interpolated, or the network would stop learning the difficult ones.
        interpolation = (-confidence_logits).sigmoid() * (torch.rand_like(target_probability) < 0.5)
        task_losses = -(target_probability + interpolation * (1 - target_probability) + 1e-12).log()
        confidence_losses = -F.logsigmoid(confidence_logits)
        losses = task_losses + self.confidence_weight * confidence_losses
        is_within_budget = (
            _compute_weighted_mean(confidence_losses.detach(), self.weights[indices]) < _CONFIDENCE_BUDGET
        )
        self.confidence_weight = self.confidence_weight / torch.where(is_within_budget, 1.01, 0.99)
        return losses


class EvidenceObjective(GradeObjective):
    """TMC: the evidential loss of each clip, plus that of its fusion with another clip of its study.

    The other clip is the input's second channel. `is_paired` is false for a sample whose study has no other clip.
    """

    is_paired: Tensor
    elapsed_epochs: Tensor

    def __init__(self, network: EchoNet, targets: EchoTargets, is_paired: Tensor) -> None:
        super().__init__(network, targets)
        self.register_buffer("is_paired", is_paired, persistent=False)
        self.register_buffer("elapsed_epochs", torch.tensor(0.0))

    def compute_grade_losses(self, logits: Tensor, inputs: Tensor, indices: Tensor) -> Tensor:
        process_count = torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1
        self.elapsed_epochs = self.elapsed_epochs + len(indices) * process_count / len(self.grades)
        annealing = (self.elapsed_epochs / _ANNEALING_EPOCHS).clamp(max=1)
        log_alphas = logits[:, : self.logit_count]
        # The second channel runs for the whole batch, because the paired samples may be too few for batch norm.
        partner_log_alphas = self.compute_logits(inputs[:, 1:])
        fused = combine_opinions(torch.stack([log_alphas, partner_log_alphas], dim=1))
        clip_losses = compute_evidential_loss(log_alphas, self.grades[indices], annealing)
        return clip_losses + self.is_paired[indices] * compute_evidential_loss(fused, self.grades[indices], annealing)


def _compute_weighted_mean(losses: Tensor, weights: Tensor) -> Tensor:
    """Return the mean of `losses * weights` over the samples whose weight is not zero."""
    return (losses * weights).sum() / (weights != 0).sum().clamp(min=1)
