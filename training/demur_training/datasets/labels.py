"""Label values shared by the chest and echo tables."""

from enum import StrEnum

import numpy as np
from numpy.typing import NDArray

from demur.labels.vocabulary import UNCERTAIN as UNCERTAIN
from demur.labels.vocabulary import BlankPolicy as BlankPolicy

MISSING = -2  # a chest label, besides 1, 0 and UNCERTAIN
UNKNOWN = -1  # a clip's grade or view, where its table gives none
GRADES = ("normal", "early", "significant")
PARASTERNAL = ("PLAX", "PSAX")


def has_reader_disagreement(yes_fractions: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return where at least a third of the readers dissent: 2 to 1 of three, or 3 to 2 of five."""
    return np.asarray(np.minimum(yes_fractions, 1 - yes_fractions) > 0.33)


class UncertainPolicy(StrEnum):
    """The policy for uncertain labels. The last three are U-Zero, U-One and U-Ignore."""

    KEEP = "keep"
    ZERO = "zero"
    ONE = "one"
    IGNORE = "ignore"
