"""The input of a chest calibration: network outputs, labels, and the kind of rule to fit for each label column."""

from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.schemas.model_card import DecisionRule
from demur.tasks.gate import Floats
from demur_training.datasets.splits import assign_patient_folds

MIN_PATIENTS = 3  # with a finding, and again without it; with fewer, a new rule always abstains
# With fewer true cases, even no miss at all cannot show a false-negative rate under 10% at 95% confidence.
MIN_CONCLUSIVE_PATIENTS = 29
_ROW_FIELDS = ("logits", "evidence", "labels", "votes", "patients", "sample_weights", "ratios")


class VerdictRole(Enum):
    FINDING = auto()
    FLAG = auto()
    TRIAGE = auto()


@dataclass(frozen=True)
class CalibrationTarget:
    """One label column, and the kind of rule to fit for it."""

    role: VerdictRole = VerdictRole.FINDING
    logit_index: int | None = None
    has_evidence: bool = False  # the network's evidence head covers it
    unproven: bool = False  # too few of its negative answers have an outcome
    uses_ratio: bool = False  # the cardiothoracic ratio is an input of its map
    prior: DecisionRule | None = None  # the earlier rule whose map is the starting point
    keeps_threshold: bool = False  # the negative threshold stays at the score at which `prior` has it


@dataclass(frozen=True)
class CalibrationCases:
    """The network outputs and labels on which the rules are fitted."""

    logits: Floats  # (images, logits)
    evidence: Floats | None  # (images, targets, 2)
    labels: NDArray[np.int8]  # (images, targets)
    votes: Floats  # (images, targets): the fraction of readers who voted positive; NaN if unknown
    patients: NDArray[np.str_]
    targets: list[CalibrationTarget]
    sample_weights: Floats | None = None  # (images, targets): inverse sampling probabilities, if labels are a sample
    ratios: Floats | None = None  # (images,): the cardiothoracic ratio; NaN where there is none

    def select_rows(self, mask: NDArray[np.bool_]) -> CalibrationCases:
        return replace(
            self,
            **{name: array[mask] for name, array in vars(self).items() if name in _ROW_FIELDS and array is not None},
        )

    @cached_property
    def weights(self) -> Floats:
        """Sample weights with a mean of 1 over each target's labelled images, so that they correct only bias."""
        if self.sample_weights is None:
            return np.ones(self.labels.shape)
        known = self.labels >= 0
        return np.asarray(
            self.sample_weights * (known.sum(axis=0) + 1e-9) / ((self.sample_weights * known).sum(axis=0) + 1e-9)
        )

    def is_weighted(self, target: int) -> bool:
        return len(set(self.weights[self.labels[:, target] >= 0, target])) > 1

    def assign_folds(self, count: int) -> NDArray[np.int64]:
        return assign_patient_folds(pd.Series(self.patients), count)

    def count_patients(self, target: int, label: int) -> int:
        return len(set(self.patients[self.labels[:, target] == label]))

    @cached_property
    def soft_labels(self) -> Floats:
        """The labels, replaced by the readers' vote fractions where those exist, which are more informative."""
        return np.where(np.isnan(self.votes) | (self.labels < 0), self.labels, self.votes)

    @property
    def findings(self) -> list[int]:
        return [index for index, target in enumerate(self.targets) if target.role is VerdictRole.FINDING]
