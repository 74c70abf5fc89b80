"""The echo recipes: a backbone, an input size and the schedule that every round of a method follows."""

from dataclasses import dataclass, replace
from enum import StrEnum

from demur.schemas.preprocessing import ClipPreprocessing
from demur_training.engine.schedule import Schedule

FULL_SIZE = "r2plus1d_18"
SMALL = "r2plus1d_small"
STILLS_FULL_SIZE = "resnet18"
STILLS_SMALL = "resnet_small"
_CLIP_FRAMES = 16
_SAMPLED_FRAMES = 8


class EchoRecipeName(StrEnum):
    PAPER = "paper"
    SMALL = "small"
    STILLS = "stills"
    STILLS_SMALL = "stills-small"


class TrainingMethod(StrEnum):
    """The rows of Table 1."""

    VANILLA = "vanilla"
    ABSTENTION = "abstention"
    TMC = "tmc"
    RT4U = "rt4u"
    PSEUDO_T = "pseudo-t"
    PSEUDO_D = "pseudo-d"


@dataclass(frozen=True)
class EchoRecipe:
    backbone: str
    size: int
    schedule: Schedule
    pretrained: bool = False
    validation_share: float = 0.25

    @property
    def preprocessing(self) -> ClipPreprocessing:
        is_stills = self.backbone in (STILLS_FULL_SIZE, STILLS_SMALL)
        return ClipPreprocessing(
            frames=_SAMPLED_FRAMES if is_stills else _CLIP_FRAMES, size=self.size, by_frame=is_stills
        )

    def apply_overrides(
        self, epochs: int | None, batch_size: int | None, learning_rate: float | None, size: int | None, download: bool
    ) -> EchoRecipe:
        """Return a copy with the arguments that are not None. Without `download`, it uses no pretrained weights."""
        schedule = self.schedule.apply_overrides(epochs, batch_size, learning_rate)
        return replace(self, size=size or self.size, schedule=schedule, pretrained=self.pretrained and download)


def _make_cosine_schedule(epochs: int, batch_size: int, learning_rate: float) -> Schedule:
    return Schedule(epochs, batch_size, learning_rate, weight_decay=0.02, warm_up=0.05, cosine_epochs=epochs)


ECHO_RECIPES = {
    EchoRecipeName.PAPER: EchoRecipe(
        FULL_SIZE, 224, Schedule(20, 8, 1e-4), pretrained=True
    ),  # Section 4.3 gives no batch size
    EchoRecipeName.SMALL: EchoRecipe(SMALL, 80, _make_cosine_schedule(6, 16, 3e-3)),
    EchoRecipeName.STILLS: EchoRecipe(STILLS_FULL_SIZE, 112, _make_cosine_schedule(20, 32, 5e-4), pretrained=True),
    EchoRecipeName.STILLS_SMALL: EchoRecipe(STILLS_SMALL, 64, _make_cosine_schedule(60, 64, 3e-3)),
}
