"""Preprocessing specifications. A model card declares one, and `demur.imaging` applies it."""

from enum import StrEnum
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator


class _PreprocessingBase(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    size: int = Field(gt=0, le=2048)  # the input's side in pixels
    resize: int | None = Field(default=None, le=4096)  # imported networks: the side before the centre crop

    @model_validator(mode="after")
    def _validate_resize(self) -> Self:
        if self.resize is not None and self.resize < self.size:
            raise ValueError(f"resize ({self.resize}) must be at least size ({self.size})")
        return self

    def compute_resize_and_crop(
        self, rows: int, columns: int, *, squeeze: bool
    ) -> tuple[tuple[int, int], tuple[slice, slice]]:
        """Return the (width, height) to resize an image to, and the row and column slices of the centre crop.

        Rounding matches torchvision's Resize and CenterCrop, which most networks were trained with.
        """
        side = self.resize or self.size
        shorter_side = min(rows, columns)
        height, width = (side, side) if squeeze else (side * rows // shorter_side, side * columns // shorter_side)
        top = round((height - self.size) / 2)
        left = round((width - self.size) / 2)
        return (width, height), (slice(top, top + self.size), slice(left, left + self.size))


class RadiographMethod(StrEnum):
    """A released method is immutable, because calibrations depend on it. Add a new method for any change."""

    DEMUR_1 = "demur-1"  # window at full size, squeeze, stretch the contrast
    DEMUR_2 = "demur-2"  # downsample like JPEG 2000, crop borders, window, squeeze, normalise the contrast
    TORCHXRAYVISION = "torchxrayvision"  # stored values, the central square, scikit-image's resize
    SQUEEZE = "squeeze"  # display values, resized to a square
    CROP = "crop"  # display values, resized with the aspect ratio kept, then a centre crop


class RadiographPreprocessing(_PreprocessingBase):
    kind: Literal["radiograph"] = "radiograph"
    method: RadiographMethod = RadiographMethod.DEMUR_2

    @property
    def input_shape(self) -> tuple[int, ...]:
        return (self.size, self.size)


class ClipMethod(StrEnum):
    CYCLE = "cycle"  # the sector only, in greyscale, over 1.1 cardiac cycles
    # The other methods use native BGR frames, masked to the sector.
    PANECHO = "panecho"  # as SQUEEZE; a short clip repeats its last frame
    ECHONET_AS = "echonet-as"  # one window from the first frame, the central square, a cubic resize
    SQUEEZE = "squeeze"  # up to four windows of the whole frame, resized to a square
    CROP = "crop"  # up to four windows, resized with the aspect ratio kept, then a centre crop
    VIEW_FRAMES = "view-frames"  # not masked: frames spread over the first 60, the middle of the central square


class ClipPreprocessing(_PreprocessingBase):
    """Clip preprocessing. A clip yields one or more inputs of `input_shape`, whose logits are averaged."""

    kind: Literal["clip"] = "clip"
    method: ClipMethod = ClipMethod.CYCLE
    frames: int = Field(gt=0, le=256)
    step: int = Field(default=1, gt=0, le=16)  # the frame stride within a window
    by_frame: bool = False  # the network was trained on stills, and takes one frame per input

    @property
    def input_shape(self) -> tuple[int, ...]:
        channels = () if self.method is ClipMethod.CYCLE else (3,)
        return (*channels, *(() if self.by_frame else (self.frames,)), self.size, self.size)


Preprocessing = RadiographPreprocessing | ClipPreprocessing
