"""Per-sample training dynamics: what a network predicted for each sample in the course of training."""

from dataclasses import dataclass

import torch
from torch import Tensor


class TrainingDynamics:
    """Records each sample's logits in every epoch, and averages them (Pseudo-D, Eq. 1 and 2).

    Call `record` with the logits of every forward pass. Use one instance for the training set and another for the
    validation set, then pass both to `compute_pseudo_labels`. Only running sums are stored, so memory does not grow
    with the number of epochs.

    Args:
        sample_count: The number of samples in the data set.
        class_count: The number of logits per sample.
        device: Where the sums are stored. `record` accepts tensors on any device.

    Attributes:
        totals: (samples, 2 * classes + 1): the summed logits, the summed probabilities and the record count.
            Save this tensor to resume a run, or sum it across processes in distributed training.
    """

    def __init__(self, sample_count: int, class_count: int, device: torch.device | str = "cpu") -> None:
        self.class_count = class_count
        self.totals = torch.zeros(sample_count, 2 * class_count + 1, device=device)

    @classmethod
    def from_totals(cls, totals: Tensor) -> TrainingDynamics:
        """Restore an instance from its saved `totals`."""
        dynamics = cls(len(totals), totals.shape[1] // 2, totals.device)
        dynamics.totals += totals
        return dynamics

    def record(self, indices: Tensor, logits: Tensor) -> None:
        """Add one batch's predictions for the current epoch. No gradient is retained.

        Args:
            indices: (batch,) integers: each sample's index in the data set.
            logits: (batch, classes): the network's outputs before the softmax.

        Raises:
            ValueError: If `logits` does not have one row per index and one column per class.
        """
        expected_shape = (len(indices), self.class_count)
        if logits.shape != expected_shape:
            raise ValueError(f"logits must have the shape {expected_shape}, not {tuple(logits.shape)}.")
        logits = logits.detach().to(self.totals)
        rows = torch.cat([logits, logits.softmax(dim=1), logits.new_ones(len(logits), 1)], dim=1)
        self.totals.index_add_(0, indices.to(self.totals.device), rows)

    @property
    def record_counts(self) -> Tensor:
        """(samples,): the number of epochs in which each sample was recorded."""
        return self.totals[:, -1]

    @property
    def mean_logits(self) -> Tensor:
        """Eq. 2: (samples, classes) logits averaged over the epochs. NaN for a sample that was never recorded."""
        return self.totals[:, : self.class_count] / self.totals[:, -1:]

    @property
    def mean_probabilities(self) -> Tensor:
        """Eq. 1: (samples, classes) softmax outputs averaged over the epochs. NaN for a sample never recorded."""
        return self.totals[:, self.class_count : -1] / self.totals[:, -1:]


@dataclass(frozen=True)
class SplitDynamics:
    """The dynamics that one call of `fit` recorded."""

    train: TrainingDynamics  # from the augmented training batches
    validation: TrainingDynamics  # from inputs without augmentation
