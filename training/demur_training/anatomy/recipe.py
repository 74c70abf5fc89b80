"""The anatomy network's objective and recipe: supervised training, then self-training on pseudo-labels."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from demur.tasks.chest.anatomy import HIDDEN_PARTS, make_network_input, select_largest_component
from demur_training.anatomy.augmentation import TrainingSample, augment_sample, join_samples
from demur_training.anatomy.data import SECONDARY_MASK_WEIGHT, AnatomyData, MaskedImage
from demur_training.anatomy.network import AnatomyNet, compute_hidden_loss, compute_mask_loss
from demur_training.engine.epoch_log import compute_mean_auc
from demur_training.engine.objective import BatchLoss, Objective
from demur_training.engine.schedule import Schedule
from demur_training.engine.steps import StepContext

_HEART_REPEATS = 4  # per epoch, for an image with a heart mask
_SIDE_BY_SIDE_FRACTION = 0.025
_HIDDEN_LOSS_WEIGHT = 0.5
_VALIDATION_VARIANTS = 4  # for each held-out image
_MIN_PSEUDO_LABEL_DICE = 0.85  # between a pseudo-label and the probabilities that it was made from


@dataclass(frozen=True)
class AnatomyState:
    network: AnatomyNet
    data: AnatomyData
    unlabelled: list[NDArray[np.uint8]]


@dataclass(frozen=True)
class _ImageDataset:
    images: list[NDArray[Any]]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[NDArray[Any], int]:
        return self.images[index], index


class AnatomyObjective(Objective):
    """Learns the masks and the hidden parts. The validation AUC is of the hidden parts, on fixed augmented images."""

    logit_count = len(HIDDEN_PARTS)

    def __init__(self, network: AnatomyNet, train: list[MaskedImage], validation: list[TrainingSample]) -> None:
        super().__init__()
        self.network = network
        self._train_images = train
        targets = torch.tensor(np.array([sample.hidden for sample in validation]))
        self._validation_labels = torch.where((targets == 0) | (targets == 1), targets, -1)

    def compute_logits(self, inputs: Tensor) -> Tensor:
        logits: Tensor = self.network(inputs[:, None])["hidden"]
        return logits

    def compute_loss(self, inputs: Tensor, indices: Tensor) -> BatchLoss:
        """Augment here, by `indices`, because the masks and targets change with the pixels."""
        rng = np.random.default_rng(int(torch.randint(1 << 62, ())))
        samples = [augment_sample(self._train_images[index], rng) for index in indices.tolist()]
        samples = [
            join_samples(sample, samples[index - 1]) if rng.random() < _SIDE_BY_SIDE_FRACTION else sample
            for index, sample in enumerate(samples)
        ]
        pixels, masks, mask_weights, hidden = (
            torch.tensor(np.array(arrays), device=inputs.device) for arrays in zip(*samples, strict=True)
        )
        outputs = self.network(pixels[:, None])
        terms = {
            "masks": compute_mask_loss(outputs["masks"].float(), masks, mask_weights),
            "hidden": _HIDDEN_LOSS_WEIGHT * compute_hidden_loss(outputs["hidden"].float(), hidden),
        }
        return BatchLoss(terms, outputs["hidden"])

    def compute_validation_auc(self, logits: Tensor) -> float:
        return compute_mean_auc(logits, self._validation_labels)


@dataclass(frozen=True)
class FitAnatomy:
    """Trains on the labelled images and, with `uses_pseudo_labels`, on the network's own confident masks."""

    name: str
    schedule: Schedule
    uses_pseudo_labels: bool

    def run(self, state: AnatomyState, context: StepContext) -> AnatomyState:
        images = _add_pseudo_labels(state) if self.uses_pseudo_labels else state.data.train
        repeated = [image for image in images for _ in range(_HEART_REPEATS if image.has_heart else 1)]
        rng = np.random.default_rng(0)
        held_out = [replace(image, masks=make_network_input(image.masks)) for image in state.data.test]
        validation = [augment_sample(image, rng) for image in held_out * _VALIDATION_VARIANTS]
        context.fit(
            AnatomyObjective(state.network, repeated, validation),
            _ImageDataset([image.pixels for image in repeated]),
            _ImageDataset([sample.pixels for sample in validation]),
            self.schedule,
        )
        state.network.cpu()
        return state


@dataclass(frozen=True)
class AnatomyRecipe:
    steps: tuple[FitAnatomy, ...]


def build_recipe(epochs: int | None) -> AnatomyRecipe:
    """Return the recipe. `epochs` replaces the length of each step."""
    supervised = Schedule(36, 16, 4e-3, weight_decay=0.05, warm_up=0.03, cosine_epochs=36, clip_norm=1)
    self_training = replace(supervised, epochs=20, cosine_epochs=20, learning_rate=2.5e-3)
    return AnatomyRecipe(
        (
            FitAnatomy("supervised", supervised.apply_overrides(epochs, None, None), uses_pseudo_labels=False),
            FitAnatomy("self-training", self_training.apply_overrides(epochs, None, None), uses_pseudo_labels=True),
        )
    )


def _add_pseudo_labels(state: AnatomyState) -> list[MaskedImage]:
    """Return the training images with their missing hearts filled in, and the confidently segmented unlabelled ones."""
    weights = np.full(3, SECONDARY_MASK_WEIGHT, np.float32)
    images = []
    for image in state.data.train:
        predicted = None if image.has_heart else _predict_masks(state.network, image.pixels)
        if predicted is None:
            images.append(image)
        else:
            images.append(MaskedImage(image.pixels, np.dstack([image.masks[..., :2], predicted[..., 2]]), weights))
    for pixels in state.unlabelled:
        if (predicted := _predict_masks(state.network, pixels)) is not None:
            images.append(MaskedImage(pixels, predicted, weights))
    return images


@torch.no_grad()
def _predict_masks(network: AnatomyNet, pixels: NDArray[np.uint8]) -> NDArray[np.uint8] | None:
    """Return (128, 128, 3) masks, averaged over two gammas, or None if the network is unsure of any of them."""
    grey = torch.tensor(make_network_input(pixels)) / 255
    probabilities = network.eval()(255 * torch.stack([grey, grey**1.4])[:, None])["masks"].mean(0).sigmoid().numpy()
    masks = np.array([select_largest_component(plane > 0.5)[0] for plane in probabilities])
    dice = 2 * (masks * probabilities).sum((1, 2)) / (masks + probabilities).sum((1, 2)).clip(1)
    if dice.min() < _MIN_PSEUDO_LABEL_DICE:
        return None
    return np.asarray(cv2.GaussianBlur(np.dstack(list(masks)).astype(np.uint8) * 255, (3, 3), 0.6), np.uint8)
