"""Trains, calibrates and evaluates the model bundles that `demur` serves.

The package also exports the two papers' methods for use in any PyTorch training loop (see docs/research.md).
They are imported on first use, because calibration and evaluation must run without PyTorch.
"""

from typing import TYPE_CHECKING

import demur  # noqa: F401  (disables telemetry before any dependency loads)

if TYPE_CHECKING:
    from demur_training.chest.model.losses import AduraLoss
    from demur_training.chest.model.network import AduraNet
    from demur_training.echo.pseudo_labels import compute_pseudo_labels
    from demur_training.engine.dynamics import TrainingDynamics

__all__ = ["AduraLoss", "AduraNet", "TrainingDynamics", "compute_pseudo_labels"]


def __getattr__(name: str) -> object:
    """Import the research API, and with it PyTorch, when one of its names is first requested."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from demur_training.chest.model.losses import AduraLoss
    from demur_training.chest.model.network import AduraNet
    from demur_training.echo.pseudo_labels import compute_pseudo_labels
    from demur_training.engine.dynamics import TrainingDynamics

    exports = (AduraLoss, AduraNet, TrainingDynamics, compute_pseudo_labels)
    return next(export for export in exports if export.__name__ == name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
