"""Selects the samples that each process trains on in each epoch."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor


class EpochBatchSampler:
    """Draws `fraction` of the samples by weight, without replacement, and divides them among the processes.

    The draw depends only on `seed` and the epoch, so a resumed run sees the same batches.
    """

    def __init__(
        self, weights: Tensor, fraction: float, batch_size: int, seed: int, rank: int, process_count: int
    ) -> None:
        self.weights = weights
        self.seed = seed
        self.rank = rank
        self.process_count = process_count
        self.sample_count = math.ceil(fraction * len(weights))
        self.samples_per_process = math.ceil(self.sample_count / process_count)
        self.batch_count = math.ceil(self.samples_per_process / batch_size)
        self.epoch = 0
        self.completed_batches: dict[int, int] = {}  # by epoch: the batches that a resumed run skips
        self.sampler = self  # Lightning calls `set_epoch` on this attribute

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.batch_count

    def __iter__(self) -> Iterator[list[int]]:
        generator = torch.Generator().manual_seed(hash((self.seed, self.epoch)))
        indices = torch.multinomial(self.weights, self.sample_count, generator=generator)
        indices = indices[torch.randperm(self.sample_count, generator=generator)]
        # All processes must take the same number of steps, so the last positions may wrap around.
        positions = (self.rank + self.process_count * torch.arange(self.samples_per_process)) % self.sample_count
        # The batches have nearly equal sizes: a final batch of one or two would corrupt the batch-norm statistics.
        batches = indices[positions].tensor_split(self.batch_count)
        for batch in batches[self.completed_batches.get(self.epoch, 0) :]:
            yield batch.tolist()
