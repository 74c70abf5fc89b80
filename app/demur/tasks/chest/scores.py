"""The network outputs for one radiograph."""

from dataclasses import dataclass, field

from demur.imaging.dicom.header import ImageHeader
from demur.inference.engine import Tensors
from demur.schemas.screening import ScreeningResult
from demur.tasks.chest.anatomy import Anatomy, Box

FULL_IMAGE: Box = (0, 0, 1, 1)


@dataclass(frozen=True)
class RadiographScores:
    """The network outputs for one radiograph, and its screening result."""

    outputs: Tensors  # `logits`; also `evidence` and `maps` if the network has them
    screening: ScreeningResult
    box: Box = FULL_IMAGE  # the crop that the network was given
    preview: str | None = None
    anatomy: Anatomy = field(default_factory=Anatomy)

    def get_ratio(self, header: ImageHeader) -> float | None:
        """Return the cardiothoracic ratio if the view is PA. An AP view magnifies the heart."""
        is_pa = header.view == "PA" if header.view else not self.screening.is_ap
        return self.anatomy.ratio if is_pa else None
