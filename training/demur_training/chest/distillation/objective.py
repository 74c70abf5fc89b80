"""The student's loss: the teachers' logits and maps, the labels, consistency, and the screening classes."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from demur_training.augmentation import batches
from demur_training.chest.distillation.batches import SCREENING_CLASSES, StudentBatchBuilder, count_twins
from demur_training.chest.distillation.frozen_layers import FrozenLayers
from demur_training.chest.model.losses import compute_distillation_loss, compute_masked_bce, compute_offset_loss
from demur_training.chest.model.network import AduraNet, resize_maps
from demur_training.chest.objectives import ChestObjective
from demur_training.chest.screening import get_child_and_ap_labels
from demur_training.chest.targets import ChestTargets
from demur_training.datasets.labels import MISSING
from demur_training.engine.objective import BatchLoss

_TEMPERATURE = 2.0
_MAP_WEIGHT = 0.01  # relative to the weight of a label's logit
_SCREENING_WEIGHT = 0.12
_MAX_DEGREES = 7
_MAX_TILT_DEGREES = 30
_TILT_PROBABILITY = 0.1
_MIRROR_PROBABILITY = 0.3
_RARE_PREVALENCE = 0.05
_RARE_SAMPLING_WEIGHT = 3  # of an image that is positive for a rarer label, or shows a child
_OCTAVE_COUNT = 16
# These parameters start at zero. Scaling their outputs multiplies their effective learning rate.
_NEW_PARAMETER_SCALE = 10


@dataclass(frozen=True)
class DistillationWeights:
    """The weights of the loss terms."""

    labels: float
    teacher_findings: float
    teacher_auxiliary_labels: float
    consistency: float


class _Student(nn.Module):
    """The network with two parts that are discarded after training.

    A linear head for the screening classes, child and AP keeps those properties in the pooled features, on which the
    bundle's screening heads are fitted. A bias for each octave of source resolution absorbs the differences in
    prevalence and labelling between a table's sources.
    """

    def __init__(self, network: AduraNet) -> None:
        super().__init__()
        self.network = network
        self.screening_head = nn.Linear(network.classifier.in_features, len(SCREENING_CLASSES) + 2)
        self.resolution_biases = nn.Embedding(_OCTAVE_COUNT, network.classifier.out_features)
        for parameter in (*self.screening_head.parameters(), self.resolution_biases.weight):
            nn.init.zeros_(parameter)


class DistillationObjective(ChestObjective):
    """Trains `network` on degraded, warped radiographs against targets that were computed on the clean ones.

    The stem is frozen, and so is the evidence head, which a later step refits.

    Args:
        rows: The training table.
        predictions: The result of `compute_teacher_predictions`.
        frozen_layers: Further frozen layers of `network`, if any.
    """

    teacher_logits: Tensor
    teacher_maps: Tensor
    teacher_weights: Tensor
    child_and_ap_labels: Tensor
    octaves: Tensor

    def __init__(
        self,
        network: AduraNet,
        targets: ChestTargets,
        rows: pd.DataFrame,
        predictions: dict[str, Tensor],
        builder: StudentBatchBuilder,
        weights: DistillationWeights,
        frozen_layers: FrozenLayers | None,
    ) -> None:
        student = _Student(network)
        super().__init__(student, targets)
        self.student = student
        self.builder = builder
        self.collate = builder  # type: ignore[method-assign]
        self.weights = weights
        self.frozen_layers = frozen_layers
        for module in (network.stem, network.evidence):
            if module is not None:
                module.requires_grad_(False)
        is_finding = torch.arange(self.logit_count) < targets.evidence_labels.shape[1]
        is_predicted = predictions["logits"][0].isfinite()  # false for a label that no teacher has
        teacher_weights = torch.where(is_finding, weights.teacher_findings, weights.teacher_auxiliary_labels)
        buffers = {
            "teacher_logits": predictions["logits"].nan_to_num(),
            "teacher_maps": predictions["maps"].nan_to_num(),
            "teacher_weights": teacher_weights * is_predicted,
            "child_and_ap_labels": torch.tensor(np.nan_to_num(get_child_and_ap_labels(rows), nan=MISSING)),
            "octaves": torch.tensor(rows["source_px"].to_numpy(float)).log2().long().clamp(max=_OCTAVE_COUNT - 1),
        }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor, persistent=False)

    def augment(self, inputs: Tensor) -> Tensor:
        """Return `inputs`. `compute_loss` warps them, because the teachers' maps need the same warp."""
        return inputs

    def get_sampling_weights(self, sample_count: int) -> Tensor:
        is_positive = torch.tensor(self.targets.labels == 1)
        has_rare_label = is_positive[:, is_positive.float().mean(0) < _RARE_PREVALENCE].any(1)
        is_rare = has_rare_label | (self.child_and_ap_labels[:, 0].cpu() == 1)
        return super().get_sampling_weights(sample_count) * torch.where(is_rare, _RARE_SAMPLING_WEIGHT, 1)

    def compute_logits(self, inputs: Tensor) -> Tensor:
        feature_maps, _ = self._run_network(inputs)
        logits: Tensor = self.student.network.classifier(feature_maps.mean((2, 3)))
        return logits.float()

    def compute_loss(self, inputs: Tensor, indices: Tensor) -> BatchLoss:
        count = len(indices)
        twin_count = count_twins(count)
        warped_count = count + twin_count
        with torch.no_grad(), torch.autocast(inputs.device.type, enabled=False):
            matrices = _sample_matrices(inputs[:count])
            warped = batches.warp_images(inputs[:warped_count], torch.cat([matrices, matrices[:twin_count]]))
            teacher_maps = batches.warp_images(self.teacher_maps[indices].float(), matrices, "bilinear", "border")
        feature_maps, offsets = self._run_network(torch.cat([warped, inputs[warped_count:]]))
        features = feature_maps.mean((2, 3))
        classifier = self.student.network.classifier
        logits, twin_logits = classifier(features[:warped_count]).float().split([count, twin_count])
        maps = F.conv2d(feature_maps[:count], classifier.weight[:, :, None, None])
        biases = _NEW_PARAMETER_SCALE * self.student.resolution_biases(self.octaves[indices])
        distillation = compute_distillation_loss(
            logits, self.teacher_logits[indices], _TEMPERATURE, self.teacher_weights
        )
        terms = {
            "bce": self.weights.labels * compute_masked_bce(logits + biases, self.labels[indices]),
            "distillation": distillation,
            "maps": _MAP_WEIGHT * _compute_map_loss(maps, teacher_maps, self.teacher_weights),
            "consistency": self.weights.consistency * F.mse_loss(logits[:twin_count], twin_logits),
            "screening": _SCREENING_WEIGHT * self._compute_screening_loss(features, indices),
        }
        if offsets is not None:
            terms["offset"] = compute_offset_loss(offsets)
        return BatchLoss(terms, logits)

    def _run_network(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the final maps, and the offsets of a deformable block that is being trained."""
        if self.frozen_layers:
            return self.frozen_layers.compute_feature_maps(images), None
        self.student.network.stem.eval()
        outputs = self.student.network(images)
        return outputs.feature_maps, outputs.offsets

    def _compute_screening_loss(self, features: Tensor, indices: Tensor) -> Tensor:
        logits = _NEW_PARAMETER_SCALE * self.student.screening_head(features).float()
        classes = self.builder.get_screening_classes(indices.tolist()).to(logits.device)
        child_and_ap_loss = compute_masked_bce(logits[: len(indices), -2:], self.child_and_ap_labels[indices])
        return F.cross_entropy(logits[:, :-2], classes) + child_and_ap_loss


def _sample_matrices(images: Tensor) -> Tensor:
    """Return (batch, 2, 3) affine matrices: mostly mild, sometimes strongly tilted, and sometimes mirrored."""
    mild = batches.sample_affine_matrices(images, _MAX_DEGREES, (0.84, 1.12), 0.1)
    tilted = batches.sample_affine_matrices(images, _MAX_TILT_DEGREES, (0.9, 1.25), 0.1)
    matrices = batches.select_randomly(_TILT_PROBABILITY, tilted[:, None], mild[:, None])
    mirrored = matrices * matrices.new_tensor([[-1], [1]])
    return batches.select_randomly(_MIRROR_PROBABILITY, mirrored, matrices)[:, 0]


def _compute_map_loss(maps: Tensor, teacher_maps: Tensor, label_weights: Tensor) -> Tensor:
    """Return the Huber loss of the maps' difference, less its spatial mean, which the logits already supervise."""
    difference = maps.float() - resize_maps(teacher_maps, maps.shape[-1])
    centred = difference - difference.mean((2, 3), keepdim=True)
    return (F.huber_loss(centred, torch.zeros_like(centred), reduction="none").mean((2, 3)) * label_weights).mean()
