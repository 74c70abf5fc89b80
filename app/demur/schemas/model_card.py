"""The schema of `card.json`: a bundle's network, calibration and provenance. Validated on construction."""

from enum import StrEnum
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, JsonValue, TypeAdapter, model_validator

from demur.schemas.preprocessing import ClipMethod, ClipPreprocessing, RadiographPreprocessing
from demur.schemas.results import ABSTAIN, TRIAGE
from demur.schemas.screening import LinearHead, ScreeningHeads

FORMAT_VERSION = 3
SHIPPED = "shipped"
VIEW_NETWORK = "views"  # the view classifier's name among an echo card's auxiliary networks
ADULT_AGE_YEARS = 18
STUDY_FEATURE_COUNT = 3  # the number of study features per grade in a `MonotoneCalibrator`

Fraction = Annotated[float, Field(ge=0, le=1)]
LabelName = Annotated[str, Field(min_length=1)]


class _StrictModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    def replace_fields(self, **fields: Any) -> Self:
        """Return a copy with `fields` replaced. Unlike `model_copy`, the result is validated."""
        return self.model_validate({**dict(self), **fields})


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


class Precision(StrEnum):
    F32 = "f32"
    BF16 = "bf16"
    BF16_AFTER_STEM = "bf16_after_stem"  # the first convolution, which is most sensitive to rounding, stays in f32
    TF32 = "tf32"


class PrecisionParity(_StrictModel):
    """The effect of a reduced precision on the decisions, compared with f32."""

    precision: Precision
    decisions: int
    unchanged: Fraction
    reversed: int  # the count of answers that became a different answer
    auc_change: float
    holds: bool  # whether the precision met the acceptance criteria
    engine: str | None = None  # the engine and graph SHA-256 that were checked; None matches any
    graph: str | None = None


class Provenance(_StrictModel):
    trained_on: str
    licence: str | None = None
    credits: list[str] = []
    recipe: dict[str, JsonValue] = {}
    sources: dict[str, str] = {}  # the SHA-256 of each file that the network was imported from
    files: dict[str, str] = {}  # the SHA-256 of each other file in the bundle


class _Network(_StrictModel):
    labels: list[LabelName] = Field(min_length=1)  # the logits, in order
    outputs: dict[
        str, tuple[int, ...]
    ]  # output name to its shape after the batch axis; axes that Demur ignores are omitted
    architecture: dict[str, JsonValue] = {}  # arguments to rebuild the network in training; empty if imported
    probe: dict[str, list[float]] = {}  # expected outputs for the engine's fixed probe input

    @model_validator(mode="after")
    def _validate_unique_labels(self) -> Self:
        _require(len(set(self.labels)) == len(self.labels), f"labels must be unique, got {self.labels}")
        return self

    def _require_features(self, counts: set[int]) -> None:
        """Require the `features` output to have the length that every head expects."""
        shape = self.outputs.get("features")
        _require({(count,) for count in counts} <= {shape}, f"heads take {sorted(counts)} features, not {shape}")


class _Calibration(_StrictModel):
    calibrated_on: str
    figures: dict[str, JsonValue] = {}
    expected_abstention: dict[str, Fraction] = {}
    parity: list[PrecisionParity] = []  # a precision is used only if its record passed


class AuxiliaryNetwork(_StrictModel):
    """A second network in a bundle. Its file is `get_auxiliary_file` of its name in the card. It runs in f32."""

    preparation: Annotated[RadiographPreprocessing | ClipPreprocessing, Field(discriminator="kind")]
    outputs: dict[str, tuple[int, ...]]  # output name to its shape after the batch axis
    labels: list[LabelName] = []
    provenance: Provenance  # the checksum of its file is in the bundle's own provenance
    figures: dict[str, JsonValue] = {}


def get_auxiliary_file(name: str) -> str:
    """Return the file name of the auxiliary network `name` within its bundle."""
    return f"{name}.onnx"


class _CardBase(_StrictModel):
    format_version: Literal[3] = 3
    name: LabelName
    provenance: Provenance
    auxiliary: dict[Annotated[str, Field(pattern=r"^[a-z_]+$")], AuxiliaryNetwork] = {}


class ChestNetworkSpec(_Network):
    """A chest network. `logits` is required. `evidence` covers the first labels and `maps` all; both are optional."""

    preparation: RadiographPreprocessing
    findings: list[LabelName] = Field(min_length=1)  # the labels that are calibrated as findings by default
    trained_views: list[Literal["PA", "AP"]] = []  # empty if unknown
    screening: ScreeningHeads | Literal["shipped"] = "shipped"  # "shipped" uses the shipped network and its heads

    @model_validator(mode="after")
    def _validate_outputs(self) -> Self:
        label_count = len(self.labels)
        _require(self.outputs.get("logits") == (label_count,), f"outputs.logits must have the shape ({label_count},)")
        _require(
            self.outputs.get("maps", (label_count,))[:1] == (label_count,), f"outputs.maps must have {label_count} maps"
        )
        _require(self.outputs.get("evidence", (0, 2))[1:] == (2,), "outputs.evidence must have the shape (findings, 2)")
        _require(
            set(self.findings) <= set(self.labels) - {TRIAGE},
            f"findings must be labels other than {TRIAGE!r}, got {self.findings}",
        )
        if isinstance(self.screening, ScreeningHeads):
            self._require_features(self.screening.feature_counts)
        return self

    def get_evidence_index(self, label: str) -> int | None:
        """Return the row of `label` in the `evidence` output, or None if the evidence head does not cover it."""
        covered = self.labels[: self.outputs.get("evidence", (0,))[0]]
        return covered.index(label) if label in covered else None


class EvidenceLayer(_StrictModel):
    """The last layer of the evidence head, fitted in calibration. Row 0 is negative and row 1 is positive.

    Its inputs are the finding's log odds and the logarithms of the network's two alphas.
    """

    weights: tuple[tuple[float, float, float], tuple[float, float, float]]
    bias: tuple[float, float]


class RatioTerm(_StrictModel):
    """Log odds that include the cardiothoracic ratio: `weights` . logits + `ratio_weight` * ratio + `bias`."""

    weights: list[float]
    ratio_weight: float
    bias: float


class DecisionRule(_StrictModel):
    """The decision rule of one finding, and the population that it was validated on."""

    weights: list[float]  # the log odds are `weights` . logits + `bias`
    bias: float
    ratio_term: RatioTerm | None = None  # replaces `weights` and `bias` for an image that has a ratio
    negative_below: Fraction  # 0 disables negative answers
    negative_requires: dict[LabelName, Fraction] = {}  # a negative also needs these findings' probabilities below this
    positive_from: Fraction  # 1 disables positive answers
    evidence_scale: Annotated[float, Field(gt=0)] = 1.0
    evidence_layer: EvidenceLayer | None = None
    views: list[Literal["PA", "AP"]] = ["PA", "AP"]
    age_years: tuple[float, float] | None = None
    calibrated_on: str = ""
    calibration_positives: int | None = None  # counted in patients
    prior_positives: int = 0  # the same count for the earlier calibrations that the map started from
    other_site_positives: dict[str, int] = {}  # the same count at each further site that bounds `negative_below`
    missed: Fraction | None = None  # the target: at most this fraction of true cases is answered negative
    error_bound: Fraction | None = None  # on the error rate among answers; None if the data support no bound
    caveat: str | None = None  # the reason why one of the answers is disabled

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        _require(
            self.negative_below <= self.positive_from,
            f"negative_below ({self.negative_below}) is above positive_from ({self.positive_from})",
        )
        _require(
            not self.age_years or self.age_years[0] <= self.age_years[1],
            f"age_years must be (min, max), got {self.age_years}",
        )
        return self


class ChestCalibration(_Calibration):
    findings: dict[LabelName, DecisionRule] = Field(min_length=1)
    flags: dict[LabelName, DecisionRule] = {}  # rule-in-only findings: never negative
    triage: DecisionRule | None = None
    goal: dict[str, float] = {}  # the targets that the thresholds were fitted for; empty for the paper's rule
    other_sites: list[str] = []  # the thresholds also hold there; the probabilities describe `calibrated_on`

    @property
    def rules(self) -> dict[str, DecisionRule]:
        return {**self.findings, **self.flags, **({TRIAGE: self.triage} if self.triage else {})}

    @model_validator(mode="after")
    def _validate_flags(self) -> Self:
        _require(not self.flags.keys() & self.findings.keys(), "findings and flags must not share a name")
        _require(
            all(flag.negative_below == 0 for flag in self.flags.values()), "negative_below must be 0 for every flag"
        )
        required = {name for rule in self.findings.values() for name in rule.negative_requires}
        _require(required <= self.findings.keys(), f"negative_requires must name findings, got {sorted(required)}")
        return self


class ChestCard(_CardBase):
    task: Literal["chest_xray"] = "chest_xray"
    network: ChestNetworkSpec
    calibration: ChestCalibration | None = None

    @model_validator(mode="after")
    def _validate_rule_sizes(self) -> Self:
        count = len(self.network.labels)
        for name, rule in (self.calibration.rules if self.calibration else {}).items():
            for weights in (rule.weights, (rule.ratio_term or rule).weights):
                _require(len(weights) == count, f"{name} has {len(weights)} weights for {count} logits")
        return self


class EchoNetworkSpec(_Network):
    """An echo network. `labels` are the grades, from normal to worst."""

    preparation: ClipPreprocessing
    guard: LinearHead | None = None  # the out-of-domain head; without it, any ultrasound clip is accepted
    simulated: bool = False
    knows_views: bool = False  # whether the last logit classifies the view as parasternal
    view_outputs: dict[Literal["plax", "psax"], str] = {}  # per-view outputs that replace `logits`
    fusion: Literal["mean"] | None = None  # the authors' fusion, used until there is a calibration
    severe_from: int = -1  # grades from this index count as the worst grade for `conflicting_clips`
    min_age_years: Annotated[int, Field(ge=0)] = ADULT_AGE_YEARS  # a younger patient is outside the domain

    @model_validator(mode="after")
    def _validate_outputs(self) -> Self:
        grade_count = len(self.labels)
        _require(
            grade_count >= 2 and ABSTAIN not in self.labels,
            f"labels must be two or more grades other than {ABSTAIN!r}, got {self.labels}",
        )
        _require(
            self.severe_from == -1 or 0 < self.severe_from < grade_count,
            f"severe_from must be -1 or 1 to {grade_count - 1}, got {self.severe_from}",
        )
        for name in self.view_outputs.values() or ["logits"]:
            shape = self.outputs.get(name, ())
            min_length = grade_count + self.knows_views
            _require(len(shape) == 1 and shape[0] >= min_length, f"the output {name} needs {min_length} values")
        self._require_features({len(self.guard.weights)} if self.guard else set())
        return self


class MonotoneCalibrator(_StrictModel):
    """An ordinal calibrator: per abnormal grade, a logistic model of P(that grade or worse)."""

    kind: Literal["monotone"] = "monotone"
    weights: list[list[Annotated[float, Field(ge=0)]]]  # (grades - 1, STUDY_FEATURES)
    bias: list[float]
    sharpening: float  # the log odds are multiplied by the number of clips to this power

    def matches_grade_count(self, grades: int) -> bool:
        """Return whether the parameter shapes match a model with `grades` grades."""
        return [len(row) for row in self.weights] == [STUDY_FEATURE_COUNT] * (grades - 1) and len(
            self.bias
        ) == grades - 1


class MultinomialCalibrator(_StrictModel):
    """The calibrator of format 1: one multinomial logistic model over all grades."""

    kind: Literal["multinomial"] = "multinomial"
    weights: list[list[float]]  # (grades, features)
    bias: list[float]

    def matches_grade_count(self, grades: int) -> bool:
        """Return whether the parameter shapes match a model with `grades` grades."""
        return [len(row) for row in self.weights] == [3 * grades + 3] * grades and len(self.bias) == grades


class EchoCalibration(_Calibration):
    calibrator: Annotated[MonotoneCalibrator | MultinomialCalibrator, Field(discriminator="kind")]
    clip_range: tuple[int, int]  # the minimum and maximum clips per study in the calibration data
    min_confidence: Annotated[float, Field(gt=0.5, le=1)]  # 1 disables all answers
    error: Fraction  # the target error rate among answered studies
    caveat: str | None = None  # the reason why all answers are disabled


class EchoCard(_CardBase):
    task: Literal["echo_study"] = "echo_study"
    network: EchoNetworkSpec
    calibration: EchoCalibration | None = None

    @model_validator(mode="after")
    def _validate_view_classifier(self) -> Self:
        if classifier := self.auxiliary.get(VIEW_NETWORK):
            labels = classifier.labels
            _require({"plax", "psax"} <= set(labels), f"the view classifier needs plax and psax, got {labels}")
            _require(
                classifier.outputs == {"probabilities": (len(labels),)},
                f"the view classifier's only output must be probabilities, of shape ({len(labels)},)",
            )
            _require(
                classifier.preparation.method is ClipMethod.VIEW_FRAMES,
                f"the view classifier's method must be {ClipMethod.VIEW_FRAMES}",
            )
        return self

    @model_validator(mode="after")
    def _validate_calibrator(self) -> Self:
        if self.calibration:
            grade_count = len(self.network.labels)
            min_clips, max_clips = self.calibration.clip_range
            _require(
                self.calibration.calibrator.matches_grade_count(grade_count),
                f"the calibrator's shape does not match {grade_count} grades",
            )
            _require(
                1 <= min_clips <= max_clips, f"clip_range must be (min, max) from 1, got {self.calibration.clip_range}"
            )
        return self


Card = ChestCard | EchoCard
CARD_ADAPTER: TypeAdapter[Card] = TypeAdapter(Annotated[Card, Field(discriminator="task")])
