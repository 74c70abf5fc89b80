"""The settings that every training command shares."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from demur.schemas.model_card import Provenance
from demur_training.engine.schedule import Hardware


@dataclass(frozen=True)
class TrainingConfig:
    """The paths, seed and hardware of one training run."""

    data: Path
    output_directory: Path
    work_directory: Path  # holds the resume state and the PyTorch checkpoint
    init: Path | None = None
    seed: int = 0
    hardware: Hardware = field(default_factory=Hardware)
    overwrite: bool = False
    trained_on: str | None = None  # for the card; by default, the name of the data's directory
    credits: tuple[str, ...] = ()
    licence: str | None = None

    def build_provenance(self, data_name: str, recipe: Any) -> Provenance:
        """Return the card's provenance. `recipe` is a dataclass."""
        settings = json.loads(json.dumps(asdict(recipe)))
        return Provenance(
            trained_on=self.trained_on or data_name, licence=self.licence, credits=list(self.credits), recipe=settings
        )
