"""The supervised objectives of chest training."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from demur_training.augmentation import batches
from demur_training.chest.choices import Reduction
from demur_training.chest.goals import LAMBDA_UNC
from demur_training.chest.model.losses import AduraLoss, compute_distillation_loss, compute_masked_bce
from demur_training.chest.model.network import AduraNet, AduraOutputs
from demur_training.chest.targets import ChestTargets
from demur_training.engine.epoch_log import compute_mean_auc
from demur_training.engine.objective import BatchLoss, Objective

_BLUR_RESOLUTION_PX = 128
_HIGH_RESOLUTION_SAMPLING_WEIGHT = 5.0
_MAX_NOISE_STD = 4.0  # in grey levels


@dataclass(frozen=True)
class LossSettings:
    """The arguments of `AduraLoss`, and the distillation settings for a run that has teachers."""

    lambda_dir: float
    orthogonality: Reduction
    lambda_unc: float = LAMBDA_UNC
    distillation_weight: float = 0.0  # the fraction of the cross-entropy whose target is the teachers' mean logit
    temperature: float = 1.0  # above 1, small probabilities contribute nearly as much as large ones


class ChestObjective(Objective):
    """The targets, augmentation, sampling weights and validation metric that the supervised objectives share."""

    labels: Tensor
    evidence_labels: Tensor
    prior_shifts: Tensor

    def __init__(self, network: nn.Module, targets: ChestTargets) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self.targets = targets
        self.logit_count = targets.labels.shape[1]
        for name in ("labels", "evidence_labels", "prior_shifts"):
            self.register_buffer(name, torch.tensor(getattr(targets, name)), persistent=False)

    def augment(self, inputs: Tensor) -> Tensor:
        images = batches.select_randomly(0.25, batches.blur_images(inputs, _BLUR_RESOLUTION_PX), inputs)
        images = batches.select_randomly(0.5, images.flip(-1), images)
        images = batches.apply_random_affine(images, max_degrees=12, scale_range=(0.72, 1.08), max_log_aspect=0.1)
        return batches.apply_intensity_jitter(images, 0.4)

    def get_sampling_weights(self, sample_count: int) -> Tensor:
        """Favour high-resolution images, which the service receives. Using only those overfits if they are few."""
        return torch.where(torch.tensor(self.targets.is_low_resolution), 1.0, _HIGH_RESOLUTION_SAMPLING_WEIGHT)

    def compute_validation_auc(self, logits: Tensor) -> float:
        labels = torch.tensor(self.targets.validation_labels)
        return compute_mean_auc(logits[:, : labels.shape[1]], labels)


class TeacherObjective(ChestObjective):
    """Masked binary cross-entropy for a plain classifier."""

    def compute_logits(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.network(inputs)
        return logits

    def compute_loss(self, inputs: Tensor, indices: Tensor) -> BatchLoss:
        logits = self.compute_logits(inputs)
        bce = compute_masked_bce(logits + self.prior_shifts[indices], self.labels[indices])
        return BatchLoss({"bce": bce}, logits)


class AduraObjective(ChestObjective):
    """Eq. 9. If there are `teachers`, distillation from their mean logit replaces a fraction of the cross-entropy."""

    def __init__(
        self, network: AduraNet, targets: ChestTargets, settings: LossSettings, teachers: Sequence[nn.Module] = ()
    ) -> None:
        super().__init__(network, targets)
        self.settings = settings
        self.loss = AduraLoss(settings.lambda_dir, settings.lambda_unc, settings.orthogonality)
        self.teachers = nn.ModuleList(teachers).requires_grad_(False).eval()

    def augment(self, inputs: Tensor) -> Tensor:
        """Also add noise: a network trained only on smooth, resampled images is sensitive to slight noise."""
        return batches.add_noise(super().augment(inputs), _MAX_NOISE_STD)

    def compute_logits(self, inputs: Tensor) -> Tensor:
        outputs: AduraOutputs = self.network(inputs)
        return outputs.logits

    def compute_loss(self, inputs: Tensor, indices: Tensor) -> BatchLoss:
        outputs: AduraOutputs = self.network(inputs)
        shifted_outputs = replace(outputs, logits=outputs.logits + self.prior_shifts[indices])
        terms = self.loss.compute_terms(shifted_outputs, self.labels[indices], self.evidence_labels[indices])
        if self.teachers:
            with torch.no_grad():
                teacher_logits = torch.stack([teacher(inputs) for teacher in self.teachers]).mean(0)
            distillation = compute_distillation_loss(outputs.logits, teacher_logits, self.settings.temperature)
            terms["bce"] = (1 - self.settings.distillation_weight) * terms["bce"]
            terms["distillation"] = self.settings.distillation_weight * distillation
        return BatchLoss(terms, outputs.logits)
