"""Builds the student's batches on the CPU: degraded radiographs, their clean twins, and screening examples."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from demur.schemas.screening import ImageFault
from demur_training.augmentation import artefacts, postprocessing
from demur_training.augmentation.postprocessing import GreyImage
from demur_training.chest import synthetic
from demur_training.chest.images import read_pixels

SCREENING_CLASSES = (synthetic.VALID_CHEST, synthetic.NOT_CHEST, *ImageFault)

_TWIN_FRACTION = 0.28
_SCREENING_FRACTION = 0.22
_SCREEN_PHOTOGRAPH_PERIOD = 13  # every 13th radiograph is shown as a photograph of a screen
_SYNTHETIC_GENERATORS = (
    *synthetic.FAULT_GENERATORS,
    synthetic.TEXTURE_GENERATOR,
    *[synthetic.VARIANT_GENERATOR] * 8,
)
_LATERAL_SLOTS = 5  # beside one slot per synthetic generator
_NEGATIVE_SLOTS = 4


def count_twins(radiograph_count: int) -> int:
    """Return how many of a batch's first radiographs also appear without degradation."""
    return math.ceil(_TWIN_FRACTION * radiograph_count)


@dataclass(frozen=True)
class StudentBatchBuilder:
    """Turns n radiographs into n degraded ones, then `count_twins(n)` clean ones, then the screening examples.

    Each image's screening class is a function of the batch's indices, so the objective can derive it again.
    """

    size: int
    seed: int
    lateral_files: list[str]
    negative_files: list[str]  # neither frontal nor lateral chests

    def __call__(self, samples: list[tuple[GreyImage, int]]) -> tuple[Tensor, Tensor]:
        radiographs = [pixels[0] for pixels, _ in samples]
        indices = [index for _, index in samples]
        rng = np.random.default_rng([self.seed, *indices])
        images = [
            self._degrade_radiograph(radiograph, is_photograph, rng)
            for radiograph, is_photograph in zip(radiographs, _select_photographs(indices), strict=True)
        ]
        images += radiographs[: count_twins(len(indices))]
        for position, slot in enumerate(self._select_slots(indices)):
            images.append(self._make_screening_example(slot, radiographs[-1 - position], radiographs[position], rng))
        return torch.from_numpy(np.stack(images))[:, None], torch.tensor(indices)

    def get_screening_classes(self, indices: list[int]) -> Tensor:
        """Return the index in `SCREENING_CLASSES` of each image in the batch of `indices`."""
        classes = [
            ImageFault.SCREEN_PHOTOGRAPH if is_photograph else synthetic.VALID_CHEST
            for is_photograph in _select_photographs(indices)
        ]
        classes += [synthetic.VALID_CHEST] * count_twins(len(indices))
        slot_classes = self._list_slot_classes()
        classes += [slot_classes[slot] for slot in self._select_slots(indices)]
        return torch.tensor([SCREENING_CLASSES.index(name) for name in classes])

    def _list_slot_classes(self) -> list[str]:
        classes = [name for name, _ in _SYNTHETIC_GENERATORS]
        classes += [ImageFault.LATERAL] * _LATERAL_SLOTS * bool(self.lateral_files)
        return classes + [synthetic.NOT_CHEST] * _NEGATIVE_SLOTS * bool(self.negative_files)

    def _select_slots(self, indices: list[int]) -> list[int]:
        example_count = math.ceil(_SCREENING_FRACTION * len(indices))
        slots = np.random.default_rng(indices).integers(len(self._list_slot_classes()), size=example_count)
        return [int(slot) for slot in slots]

    def _degrade_radiograph(self, radiograph: GreyImage, is_photograph: bool, rng: Generator) -> GreyImage:
        draw = rng.random()
        if is_photograph:
            degraded = artefacts.simulate_screen_photograph(radiograph, rng)
        elif draw < 0.1:
            degraded = artefacts.draw_annotations(radiograph, rng)
        elif draw < 0.6:
            degraded = postprocessing.apply_random_processing(radiograph, rng)
        else:
            return radiograph
        return synthetic.preprocess(degraded, self.size)

    def _make_screening_example(self, slot: int, radiograph: GreyImage, other: GreyImage, rng: Generator) -> GreyImage:
        if slot < len(_SYNTHETIC_GENERATORS):
            _, generate = _SYNTHETIC_GENERATORS[slot]
            example = generate(synthetic.simulate_acquisition(radiograph, rng), other, rng)
        else:
            is_lateral = self._list_slot_classes()[slot] == ImageFault.LATERAL
            files = self.lateral_files if is_lateral else self.negative_files
            content = Path(files[rng.integers(len(files))]).read_bytes()
            example = synthetic.simulate_site_variation(read_pixels(content, self.size), rng)
        return synthetic.preprocess(np.ascontiguousarray(example), self.size)


def _select_photographs(indices: list[int]) -> list[bool]:
    """Return which radiographs become photographs. The choice for one radiograph differs between batches."""
    return [(sum(indices) + position) % _SCREEN_PHOTOGRAPH_PERIOD == 0 for position in range(len(indices))]
