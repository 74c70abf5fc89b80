"""What a task provides to calibration and evaluation, and the options that it receives."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.errors import DemurError
from demur.labels.vocabulary import BlankPolicy, FindingGrades
from demur.schemas.model_card import Card
from demur.schemas.options import DEFAULT_TAU, EchoViews
from demur_training.bundles.fingerprints import DatasetFingerprints
from demur_training.datasets.cohort import Cohort
from demur_training.evaluation import precision_check
from demur_training.evaluation.report import EvaluationReport

if TYPE_CHECKING:
    from torch import nn


@dataclass(frozen=True)
class WorkflowOptions:
    """The options of `calibrate` and `evaluate`. A task rejects those that do not apply to it."""

    split: str | None = None
    blank: BlankPolicy | None = None
    finding: tuple[str, ...] = ()
    coverage: float | None = None
    error: float | None = None
    missed: float | None = None
    sensitivity: float | None = None
    normal: bool | None = None  # whether triage may answer normal; with None, `sensitivity` decides
    also: tuple[str, ...] = ()  # further sites' data, at which the thresholds must hold as well
    from_scratch: bool = False  # ignore the bundle's own probability maps
    as_published: bool = False  # the paper's rule, in place of a calibration
    tau: float = DEFAULT_TAU
    boxes: Path | None = None
    subgroup: tuple[str, ...] = ()
    images: Path | None = None  # the export that a sheet labels
    views: EchoViews | None = None

    def reject_options(self, reason: str, *options: str) -> None:
        """Raise with `reason` if any of the fields `options` differs from its default."""
        values = {
            name: getattr(self, name) for name in options if getattr(self, name) != getattr(WorkflowOptions, name)
        }
        if flags := [f"--{'no-' * (value is False)}{name.replace('_', '-')}" for name, value in values.items()]:
            raise DemurError(f"{reason}: leave out {' and '.join(flags)}.")


class LabelledDataset(Protocol):
    """A labelled data set with one row per file: file, patient, split and, after validation, fingerprint."""

    @property
    def name(self) -> str: ...

    @property
    def rows(self) -> pd.DataFrame: ...

    def select_rows(self, mask: NDArray[np.bool_]) -> Self: ...


class TrainingTask[CardType: Card, Data: LabelledDataset, Scored](ABC):
    """The task-specific steps of the workflow. Only `build_network` needs torch."""

    @abstractmethod
    def get_findings(self, card: CardType, request: WorkflowOptions) -> FindingGrades:
        """Return the findings that can be labelled. Raises for a `request` that the task cannot meet."""

    @abstractmethod
    def read_dataset(self, card: CardType, data: Path, request: WorkflowOptions) -> Data:
        """Read the label table at `data` without opening its files."""

    @abstractmethod
    def validate_dataset(self, card: CardType, data: Data) -> Data:
        """Return `data` with fingerprints. Raises with the names of all missing files."""

    @abstractmethod
    def require_minimum_size(self, data: Data) -> None:
        """Raise if `data` is too small to calibrate on."""

    @abstractmethod
    def score_dataset(self, served: Any, data: Data, request: WorkflowOptions) -> Scored:
        """Run `served`, the service's task, on each file of `data`."""

    @abstractmethod
    def score_cohort(self, card: CardType, cohort: Cohort, request: WorkflowOptions) -> Scored:
        """Return the result of `score` for a cohort that already has network outputs."""

    def get_scoring_card(self, card: CardType) -> CardType:
        """Return a card with which the service runs the network on every file, even without a calibration."""
        return card

    def join_sites(self, card: CardType, sites: list[Scored], fingerprints: DatasetFingerprints) -> Scored:
        """Return the first of `sites`, with whatever the task uses of the others and of the source bundle."""
        return sites[0]

    @abstractmethod
    def calibrate_card(self, card: CardType, scored: Scored, request: WorkflowOptions) -> CardType: ...

    @abstractmethod
    def compute_decisions(self, card: CardType, scored: Scored) -> precision_check.EngineDecisions: ...

    @abstractmethod
    def build_report(
        self, card: CardType, scored: Scored, request: WorkflowOptions, *, cross_validate: bool
    ) -> EvaluationReport:
        """Build the report. `cross_validate` refits the calibration in folds by patient, for the card's goal."""

    @abstractmethod
    def build_network(self, card: CardType) -> nn.Module:
        """Build the card's architecture with random weights."""


AnyTrainingTask = TrainingTask[Any, Any, Any]
