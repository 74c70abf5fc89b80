"""Linear heads on a network's pooled features, which screen an image before any verdict is computed."""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import BaseModel, ConfigDict


class LinearHead(BaseModel):
    """A linear head on the pooled features."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    weights: list[float]
    bias: float

    def compute_log_odds(self, features: ArrayLike) -> NDArray[np.float64]:
        """Return the log odds for `features`: (..., features) to (...)."""
        return np.asarray(np.asarray(features) @ np.array(self.weights) + self.bias)

    def is_positive(self, features: ArrayLike) -> NDArray[np.bool_]:
        """Return whether the log odds are at least 0."""
        return np.asarray(self.compute_log_odds(features) >= 0)


class ImageFault(StrEnum):
    """A defect by which a chest image is not one complete frontal radiograph."""

    LATERAL = "lateral"
    BASES_CUT_OFF = "bases_cut_off"
    APICES_CUT_OFF = "apices_cut_off"
    ONE_LUNG = "one_lung"
    SEVERAL_RADIOGRAPHS = "several_films"
    TURNED = "turned"
    INVERTED = "inverted"
    SCREEN_PHOTOGRAPH = "screen_photograph"


NOT_A_CHEST = "The image does not look like an upright frontal chest radiograph."
REJECTION_REASONS = {
    ImageFault.LATERAL: "The image looks like a lateral view, not a frontal chest radiograph.",
    ImageFault.BASES_CUT_OFF: "The image looks like a partial chest: the lung bases are cut off.",
    ImageFault.APICES_CUT_OFF: "The image looks like a partial chest: the upper lungs are cut off.",
    ImageFault.ONE_LUNG: "The image looks like a partial chest: only one lung is in view.",
    ImageFault.SEVERAL_RADIOGRAPHS: "The image looks like two or more films in one picture. Send each by itself.",
    ImageFault.TURNED: "The image does not look like an upright frontal chest radiograph: it seems to be turned.",
    ImageFault.INVERTED: (
        "The image does not look like an upright frontal chest radiograph: its greys seem to be inverted."
    ),
    ImageFault.SCREEN_PHOTOGRAPH: "The image looks like a photograph of a screen, with glare or stripes.",
}


@dataclass(frozen=True)
class ScreeningResult:
    """The screening result of one radiograph."""

    rejection_reason: str | None  # the reason, if the image is not a complete, upright, frontal chest
    is_child: bool = False
    is_ap: bool = False


class ScreeningHeads(BaseModel):
    """The screening heads of a chest bundle. A format 1 bundle has only `guard`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    guard: LinearHead  # positive for a frontal chest, negative for an image that is no chest
    faults: dict[ImageFault, LinearHead] = {}  # positive for a frontal chest, negative for one with that defect
    child: LinearHead | None = None
    ap: LinearHead | None = None

    @property
    def feature_counts(self) -> set[int]:
        """The input sizes of the heads, which must match the network's feature count."""
        return {len(head.weights) for head in (self.guard, *self.faults.values(), self.child, self.ap) if head}

    def screen(self, features: ArrayLike) -> ScreeningResult:
        """Return the screening result. If any head rejects the image, the lowest log odds gives the reason."""
        heads = {NOT_A_CHEST: self.guard} | {REJECTION_REASONS[fault]: head for fault, head in self.faults.items()}
        log_odds, reason = min((float(head.compute_log_odds(features)), reason) for reason, head in heads.items())
        if not log_odds >= 0:  # also rejects NaN
            return ScreeningResult(reason)
        is_child = bool(self.child and self.child.is_positive(features))
        is_ap = bool(self.ap and self.ap.is_positive(features))
        return ScreeningResult(None, is_child, is_ap)
