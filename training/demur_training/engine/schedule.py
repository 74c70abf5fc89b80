"""Optimiser and hardware settings. This module does not import PyTorch, so the command line can use it."""

from dataclasses import dataclass, replace

from demur.inference.engine import Device


@dataclass(frozen=True)
class Schedule:
    """The length and the AdamW settings of one fit."""

    epochs: int
    batch_size: int  # per process
    learning_rate: float  # the peak
    weight_decay: float = 0.0
    warm_up: float = 0.0  # the fraction of the steps over which the learning rate rises
    cosine_epochs: int | None = None  # T_max of the cosine decay; None keeps the learning rate constant
    weight_averaging: float = 0.0  # the final fraction of the steps over which the weights are averaged
    clip_norm: float | None = None
    sample_fraction: float = 1.0  # the fraction of the training samples that one epoch draws

    def apply_overrides(self, epochs: int | None, batch_size: int | None, learning_rate: float | None) -> Schedule:
        """Return a copy with the arguments that are not None.

        A cosine decay that spanned the run still does. Without `learning_rate`, the rate scales with the square root
        of the batch size.
        """
        epochs = epochs or self.epochs
        batch_size = batch_size or self.batch_size
        return replace(
            self,
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate or self.learning_rate * (batch_size / self.batch_size) ** 0.5,
            cosine_epochs=epochs if self.cosine_epochs == self.epochs else self.cosine_epochs,
        )


@dataclass(frozen=True)
class Hardware:
    """Where a run trains, and how often it saves a checkpoint."""

    device: Device = Device.AUTO
    devices: int = 1  # GPUs or CPU processes per node
    nodes: int = 1
    save_every_s: float = 180
