"""Trains a pruned student on its teacher's cached logits, features and final maps.

The teacher runs once per image, so the method is practical on a CPU.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor, nn

from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur.schemas.preprocessing import RadiographMethod
from demur_training.augmentation import frames, postprocessing
from demur_training.augmentation.postprocessing import GreyImage
from demur_training.chest import synthetic
from demur_training.chest.images import read_pixels
from demur_training.chest.model.losses import compute_offset_loss
from demur_training.chest.model.network import AduraNet, AduraOutputs, resize_maps
from demur_training.datasets.files import map_files, map_in_parallel
from demur_training.engine.epoch_log import compute_mean_auc
from demur_training.engine.objective import BatchLoss, Objective
from demur_training.engine.onnx_export import to_onnx

# The number of additional images per radiograph.
_REFRAMED_FRACTION = 0.27
_SYNTHETIC_FRACTION = 0.32
_STORED_SCALE = 1.1  # radiographs are stored at this multiple of the teacher's input size, and preprocessed on use
_SYNTHETIC_LOGIT_WEIGHT = 0.2
_FEATURE_WEIGHT = 0.5
_MIN_VARIANCE = 1e-6


class TeacherOutputCache:
    """A data set of images with the teacher's outputs, memory-mapped from a file of `compute_teacher_outputs`."""

    def __init__(self, path: Path) -> None:
        self.path = path
        content = torch.load(path, mmap=True)
        self.images: list[Tensor] = content["images"]  # the radiographs, then the synthetic images
        self.radiograph_count: int = content["radiograph_count"]
        self.student_size: int = content["student_size"]
        self.logits: Tensor = content["logits"]  # (images, labels)
        self.features: Tensor = content["features"]  # (images, features)
        self.maps: Tensor = content["maps"]  # (images, features, student_size / 32, student_size / 32), in fp16

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the path, so that a loader process maps the file instead of receiving a copy."""
        return TeacherOutputCache, (self.path,)

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[GreyImage, int]:
        return self.images[index].numpy(), index

    def sample_batch(self, max_count: int) -> Tensor:
        """Return up to `max_count` evenly spaced images as a (images, 1, student_size, student_size) batch."""
        selected = self.images[:: len(self) // max_count + 1]
        images = np.stack([synthetic.preprocess(image.numpy(), self.student_size) for image in selected])
        return torch.tensor(images)[:, None].float()

    def collate(self, seed: int, samples: list[tuple[GreyImage, int]]) -> tuple[Tensor, Tensor]:
        """Preprocess a batch. Half of the radiographs are reprocessed with unchanged targets, for consistency."""
        indices = [index for _, index in samples]
        rng = np.random.default_rng([seed, *indices])
        images = []
        for image, index in samples:
            if index < self.radiograph_count and rng.random() < 0.5:
                image = postprocessing.apply_random_processing(image, rng)
            images.append(synthetic.preprocess(image, self.student_size))
        return torch.from_numpy(np.stack(images))[:, None], torch.tensor(indices)


def compute_teacher_outputs(
    teacher: AduraNet,
    teacher_size: int,
    student_size: int,
    high_resolution_files: list[str],
    low_resolution_files: list[str],
    seed: int,
) -> dict[str, Any]:
    """Run `teacher` on the files, on reframed copies and on synthetic images. Return a cache file's content."""
    rng = np.random.default_rng(seed)
    read = partial(read_pixels, size=round(_STORED_SCALE * teacher_size), method=RadiographMethod.SQUEEZE)
    radiographs = list(map_files(high_resolution_files + low_resolution_files, read, "Reading radiographs"))
    file_count = len(radiographs)
    source_count = len(high_resolution_files) or file_count
    sources = [synthetic.preprocess(image, teacher_size) for image in radiographs[:source_count]]
    synthetic_images = list(_generate_synthetic_images(sources, round(_SYNTHETIC_FRACTION * file_count), rng))
    for index in rng.permutation(source_count)[: int(_REFRAMED_FRACTION * file_count)]:
        radiographs.append(_reframe_and_mirror(sources[index], rng))
    images = radiographs + synthetic_images
    map_size = (student_size + 3) // 32  # the stem rounds its output size up
    return {
        "images": [torch.tensor(image) for image in images],
        "radiograph_count": len(radiographs),
        "student_size": student_size,
        **_run_teacher(teacher, images, teacher_size, map_size),
    }


def _reframe_and_mirror(image: GreyImage, rng: Generator) -> GreyImage:
    degrees = rng.normal(0, 3)
    affine = frames.sample_affine(rng, len(image), degrees, rng.uniform(0.88, 1.05), 0.04, rng.uniform(0.92, 1.08))
    return frames.apply_transform(affine, image)[:, ::-1].copy()


def _generate_synthetic_images(sources: list[GreyImage], count: int, rng: Generator) -> Iterator[GreyImage]:
    """Yield images of every class that screening separates, so that the student learns the features it reads."""
    generators = [*synthetic.FAULT_GENERATORS, *[synthetic.TEXTURE_GENERATOR] * 2, *[synthetic.VARIANT_GENERATOR] * 14]
    for index in range(count):
        first, second = rng.integers(len(sources), size=2)
        _, generate = generators[index % len(generators)]
        yield np.ascontiguousarray(generate(synthetic.simulate_acquisition(sources[first], rng), sources[second], rng))


class _TeacherExport(nn.Module):
    """Exposes the outputs that the student learns, for ONNX export."""

    def __init__(self, network: AduraNet) -> None:
        super().__init__()
        self.network = network

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        outputs: AduraOutputs = self.network(images)
        return {"logits": outputs.logits, "feature_maps": outputs.feature_maps}


def _run_teacher(teacher: AduraNet, images: list[GreyImage], size: int, map_size: int) -> dict[str, Tensor]:
    """Return the stacked logits, features and maps of `images`, computed on the service's engine."""
    shape = (size, size)
    with open_engine(to_onnx(_TeacherExport(teacher), shape), shape, Device.AUTO) as engine:

        def run_image(image: GreyImage) -> dict[str, Tensor]:
            outputs = engine.run(synthetic.preprocess(image, size))
            maps = torch.tensor(outputs["feature_maps"])
            return {
                "logits": torch.tensor(outputs["logits"]),
                "features": maps.mean((1, 2)),
                "maps": resize_maps(maps[None], map_size)[0].half(),
            }

        results = list(map_in_parallel(images, run_image, "Running the teacher"))
    return {name: torch.stack([result[name] for result in results]) for name in results[0]}


class FeatureDistillationObjective(Objective):
    """The squared errors against the teacher's logits, features and final maps, each divided by its variance."""

    def __init__(
        self, network: AduraNet, cache: TeacherOutputCache, validation_labels: NDArray[np.int8], seed: int
    ) -> None:
        super().__init__()
        self.network = network.to(memory_format=torch.channels_last)
        self.logit_count = cache.logits.shape[1]
        self.cache = cache
        self.validation_labels = torch.tensor(validation_labels)
        self.collate = partial(cache.collate, seed)  # type: ignore[method-assign]
        self.logit_variances = cache.logits[: cache.radiograph_count].var(0)
        self.feature_variance = cache.features.var(0).mean()
        self.map_variance = cache.maps[::10].float().var(0).mean()

    def compute_logits(self, inputs: Tensor) -> Tensor:
        return self._run_network(inputs).logits

    def compute_validation_auc(self, logits: Tensor) -> float:
        return compute_mean_auc(logits[:, : self.validation_labels.shape[1]], self.validation_labels)

    def compute_loss(self, inputs: Tensor, indices: Tensor) -> BatchLoss:
        outputs = self._run_network(inputs)
        indices = indices.cpu()
        maps = outputs.feature_maps.float()
        logit_errors = _compute_errors(outputs.logits, self.cache.logits[indices], self.logit_variances)
        feature_errors = _compute_errors(maps.mean((2, 3)), self.cache.features[indices], self.feature_variance)
        map_errors = _compute_errors(maps, self.cache.maps[indices], self.map_variance)
        image_weights = torch.where(indices < self.cache.radiograph_count, 1, _SYNTHETIC_LOGIT_WEIGHT)
        terms = {
            "logits": (image_weights.to(logit_errors)[:, None] * logit_errors).mean(),
            "features": _FEATURE_WEIGHT * feature_errors.mean(),
            "maps": _FEATURE_WEIGHT * map_errors.mean(),
        }
        if outputs.offsets is not None:
            terms["offset"] = compute_offset_loss(outputs.offsets)
        return BatchLoss(terms, outputs.logits)

    def _run_network(self, inputs: Tensor) -> AduraOutputs:
        # Evaluation mode freezes the batch-norm statistics, on which the pruning relied.
        outputs: AduraOutputs = self.network.eval()(inputs.contiguous(memory_format=torch.channels_last))
        return outputs


def _compute_errors(actual: Tensor, expected: Tensor, variance: Tensor) -> Tensor:
    return (actual - expected.to(actual)).square() / variance.clamp(min=_MIN_VARIANCE).to(actual)
