"""The error rates that a chest calibration must meet."""

from dataclasses import dataclass, fields

from demur.errors import DemurError

DEFAULT_FALSE_NEGATIVE_RATE = 0.10
DEFAULT_SENSITIVITY = 0.98
# If half of the labels are uncertain, Eq. 5 is minimal at S = 1 + lambda_unc ** -0.5. This gives the gate's S = 5.
LAMBDA_UNC = 1 / 16


@dataclass(frozen=True)
class CalibrationGoal:
    """The targets of a calibration. Without `coverage` and `error`, the other fields determine the thresholds."""

    missed: float = DEFAULT_FALSE_NEGATIVE_RATE  # the largest false-negative rate of each finding
    positive_from: float = 0.6
    sensitivity: float | None = None  # of triage; with None, triage never answers normal
    coverage: float | None = None  # the fraction of all verdicts to answer
    error: float | None = None  # the largest fraction of each finding's answers that may be wrong

    def __post_init__(self) -> None:
        if self.coverage is not None and self.error is not None:
            raise DemurError("--coverage and --error are mutually exclusive: each determines the other.")
        for name, value in self.to_dict().items():
            if not 0 < value < 1:
                raise DemurError(f"The goal's {name} is a fraction between 0 and 1, such as 0.05; it is {value:g}.")

    @classmethod
    def from_options(
        cls,
        missed: float | None,
        coverage: float | None,
        error: float | None,
        sensitivity: float | None,
        normal: bool | None,
    ) -> CalibrationGoal:
        """Return the goal for the command-line options, where None means omitted. Conflicts raise `DemurError`."""
        if missed is not None and coverage is not None:
            raise DemurError(
                "--missed and --coverage are mutually exclusive: --coverage determines the false-negative rate."
            )
        if sensitivity is not None and normal is False:
            raise DemurError(
                "--sensitivity and --no-normal are mutually exclusive: --sensitivity sets the normal threshold."
            )
        if normal and sensitivity is None:
            sensitivity = DEFAULT_SENSITIVITY
        return cls(
            DEFAULT_FALSE_NEGATIVE_RATE if missed is None else missed,
            sensitivity=sensitivity,
            coverage=coverage,
            error=error,
        )

    @classmethod
    def from_dict(cls, stated: dict[str, float]) -> CalibrationGoal | None:
        """Return the goal that a card stores, or None for the paper's rule."""
        values = {field.name: stated[field.name] for field in fields(cls) if field.name in stated}
        return cls(**values) if stated else None

    def to_dict(self) -> dict[str, float]:
        """Return the fields that are not None, as a card stores them."""
        return {name: value for name, value in vars(self).items() if value is not None}
