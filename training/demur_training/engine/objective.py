"""The interface between the training loop and a task."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import default_collate


class IndexedDataset(Protocol):
    """A data set whose items carry their own index, by which an objective looks up its targets."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> tuple[NDArray[Any], int]:
        """Return the network input and `index`."""


@dataclass(frozen=True)
class BatchLoss:
    """The result of one training batch."""

    terms: dict[str, Tensor]  # weighted scalars; the loop logs them by name and minimises their sum
    logits: Tensor  # (batch, logit_count)

    @property
    def total(self) -> Tensor:
        return torch.stack(list(self.terms.values())).sum()


class Objective(nn.Module, ABC):
    """A network with its augmentation, loss and validation metric. Only `network` is optimised and saved."""

    network: nn.Module
    logit_count: int
    supports_cpu_bf16 = True

    @staticmethod
    def collate(samples: list[tuple[NDArray[np.uint8], int]]) -> tuple[Tensor, Tensor]:
        """Stack samples into a batch's inputs and indices. It runs in loader processes, so CPU work belongs here."""
        inputs, indices = default_collate(samples)
        return inputs, indices

    def augment(self, inputs: Tensor) -> Tensor:
        """Return a randomly transformed training batch. It runs on the training device."""
        return inputs

    def get_sampling_weights(self, sample_count: int) -> Tensor:
        """Return each training sample's relative probability, for schedules with `sample_fraction` below 1."""
        return torch.ones(sample_count)

    @abstractmethod
    def compute_logits(self, inputs: Tensor) -> Tensor:
        """Return the (batch, logit_count) logits of a validation batch."""

    @abstractmethod
    def compute_loss(self, inputs: Tensor, indices: Tensor) -> BatchLoss:
        """Return the loss terms and logits of an augmented training batch."""

    @abstractmethod
    def compute_validation_auc(self, logits: Tensor) -> float:
        """Return the mean AUC of the whole validation set's `logits`, or NaN if no label has both classes."""
