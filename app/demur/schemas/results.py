"""The result types, which are the same for HTTP, the CLI and Python."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field
from pydantic.json_schema import SkipJsonSchema

from demur.errors import SkippedFile
from demur.schemas.rows import ResultRow

ABSTAIN = "abstain"
ECHO_FINDING = "aortic_stenosis"
TRIAGE = "triage"
NOT_EXCLUDED_DETAIL = "Not excluded: the model can flag this finding, but cannot rule it out."


class Decision(StrEnum):
    POSITIVE = "positive"
    NEGATIVE = "negative"
    ABSTAIN = ABSTAIN


class TriageDecision(StrEnum):
    ABNORMAL = "abnormal"
    NORMAL = "normal"
    ABSTAIN = ABSTAIN


class Priority(StrEnum):
    """How soon a study should be read, from most to least urgent. `routine` does not mean normal."""

    URGENT = "urgent"
    HIGH = "high"
    ROUTINE = "routine"


class Side(StrEnum):
    """The patient's side."""

    LEFT = "left"
    RIGHT = "right"
    BILATERAL = "bilateral"


class Zone(StrEnum):
    UPPER = "upper"
    MIDDLE = "middle"
    LOWER = "lower"


class Reason(StrEnum):
    """Why a model abstained."""

    LOW_EVIDENCE = "low_evidence"
    LOW_CONFIDENCE = "low_confidence"
    CONFLICTING_CLIPS = "conflicting_clips"
    OUTSIDE_DOMAIN = "outside_domain"
    NO_CLINICAL_MODEL = "no_clinical_model"
    VIEW_UNVERIFIED = "view_unverified"
    NO_USABLE_CLIPS = "no_usable_clips"
    INCOMPLETE_STUDY = "incomplete_study"
    NOT_CALIBRATED = "not_calibrated"
    NOT_VALIDATED = "not_validated"


class ClipExclusionReason(StrEnum):
    """Why a clip is excluded from its study's grade."""

    STILL = "still"
    TOO_SHORT = "too_short"
    NO_MOTION = "no_motion"
    COLOUR_DOPPLER = "colour_doppler"
    SPECTRAL_DOPPLER = "spectral_doppler"
    M_MODE = "m_mode"
    SPLIT_SCREEN = "split_screen"
    OTHER_VIEW = "other_view"
    TRANSOESOPHAGEAL = "transoesophageal"
    VOLUME = "volume"
    STRESS = "stress"
    CONTRAST = "contrast"
    PAEDIATRIC = "paediatric"
    OUTSIDE_DOMAIN = Reason.OUTSIDE_DOMAIN.value
    NO_CLINICAL_MODEL = Reason.NO_CLINICAL_MODEL.value
    VIEW_UNVERIFIED = Reason.VIEW_UNVERIFIED.value
    NOT_CALIBRATED = Reason.NOT_CALIBRATED.value


def _is_none(value: object) -> bool:
    return value is None


Preview = Annotated[str | None, Field(description="On request: a PNG, as a data URL.", exclude_if=_is_none)]
FileHash = Annotated[str | None, Field(description="With previews: of the file, for POST /image.", exclude_if=_is_none)]


@dataclass(frozen=True)
class SourceImage:
    """An image of a result, as a DICOM report refers to it. `tags` contains patient data."""

    __pydantic_config__ = ConfigDict(arbitrary_types_allowed=True)

    tags: dict[str, str] = field(repr=False)
    digest: bytes | None  # SHA-256 of the network's input
    display_image: NDArray[np.uint8] | None = field(default=None, repr=False, compare=False)  # with `SummaryOptions`
    study_index: int = 0  # equal for the images of one study within a prediction


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class ModelIdentity(_FrozenModel):
    name: str
    version: str
    trained_on: str


class HeatMap(_FrozenModel):
    values: list[list[float]] = Field(description="Rows from the top, over the whole image, in log odds.")
    peak: tuple[float, float] = Field(description="x and y, as fractions of the image's width and height.")
    scale: tuple[float, ...] = Field(
        default=(0, 8, 20, 45, 100),
        min_length=2,
        description="The log odds at equal steps from no colour to full colour. Interpolate linearly between them.",
    )
    film: int | None = Field(
        default=None,
        description="For a study of several radiographs: the index in `films` of the one that the map is of.",
        exclude_if=_is_none,
    )


class Location(_FrozenModel):
    side: Side | None = Field(default=None, description="The patient's side. Null if the evidence is split.")
    zone: Zone | None = None


Point = tuple[float, float]  # x and y, as fractions of the whole image's width and height


class CardiothoracicRatio(_FrozenModel):
    value: float
    heart: tuple[Point, Point] = Field(description="The ends of the heart's width: x and y as fractions of the image.")
    thorax: tuple[Point, Point] = Field(description="The ends of the thorax's width.")
    film: int | None = Field(
        default=None,
        description="For a study of several radiographs: the index in `films` of the one that was measured.",
        exclude_if=_is_none,
    )


class Measurements(_FrozenModel):
    cardiothoracic_ratio: CardiothoracicRatio | None = Field(default=None, description="Null if not measurable.")


@dataclass(frozen=True)
class FlatVerdict:
    """One verdict of any result type. Metrics, the audit log, tables and reports iterate over these."""

    finding: str
    decision: str
    probability: float | None  # of the finding; for a graded finding, of the most probable grade
    reason: Reason | None = None
    detail: str | None = None
    uncertainty: float | None = None
    grades: dict[str, float] | None = None  # the probability of each grade, for a graded finding
    heat_map: HeatMap | None = None
    location: Location | None = None
    is_not_excluded: bool = False  # True for an entry of `not_excluded`, which counts in no abstention rate

    @property
    def confidence(self) -> float | None:
        """The probability of the most probable answer."""
        return self.probability if self.grades or self.probability is None else 0.5 + abs(self.probability - 0.5)

    @property
    def rules_in(self) -> bool:
        """Whether the decision says that the finding is present: positive, abnormal, or any grade but the first."""
        return self.decision != ABSTAIN and not self.rules_out

    @property
    def rules_out(self) -> bool:
        """Whether the decision says that the finding is absent: negative, normal, or the first grade."""
        return self.decision in (list(self.grades)[:1] if self.grades else (Decision.NEGATIVE, TriageDecision.NORMAL))


class _ResultBase(_FrozenModel):
    impression: str = Field(default="", description="The result in plain clinical words, the same in every output.")
    priority: Priority = Field(default=Priority.ROUTINE, description="`routine` does not mean normal.")
    files: list[str]
    study_uid: str | None
    accession: str | None = None
    study_date: str | None = None
    model: ModelIdentity
    calibrated: bool = Field(default=True, description="Whether the bundle has a calibration.")
    complete: bool = Field(default=True, description="False if a file that may belong to the study was not read.")
    # One for each of `files`. Excluded from JSON, the schema and repr.
    sources: Annotated[SkipJsonSchema[tuple[SourceImage, ...]], Field(exclude=True, repr=False)] = ()

    def __eq__(self, other: object) -> bool:
        """Compare without `sources`, so that a result equals itself after a JSON round trip."""
        return isinstance(other, type(self)) and self.model_dump() == other.model_dump()

    @abstractmethod
    def iter_verdicts(self) -> Iterator[FlatVerdict]:
        """Yield the verdicts that count in decision and abstention rates."""

    def iter_reported_verdicts(self) -> Iterator[FlatVerdict]:
        """Yield the verdicts that rows, reports and records list: also those of `not_excluded`, as abstentions."""
        return self.iter_verdicts()

    def get_cardiothoracic_ratio(self) -> CardiothoracicRatio | None:
        return None

    @abstractmethod
    def list_exclusion_reasons(self) -> list[str | None]:
        """Return for each of `files` why it was excluded from the verdicts, or None if it was used."""

    def get_settings(self) -> dict[str, float]:
        """Return the caller's numeric options that the verdicts depend on."""
        return {}

    def get_image_fields(self) -> tuple[str | None, str | None, str | None]:
        """Return the instance UID, view and preview of a single-image result, or three times None."""
        return None, None, None

    def get_image_verdicts(self, file_index: int) -> ChestVerdicts | None:
        """Return the verdicts on `files[file_index]` alone, if it is a radiograph that was read."""
        return None


class Verdict(_FrozenModel):
    decision: Decision
    probability: float | None = None
    uncertainty: float | None = None
    reason: Reason | None = None
    detail: str | None = None
    negative_below: float | None = Field(default=None, description="0 if the finding is never answered negative.")
    positive_from: float | None = Field(default=None, description="1 if the finding is never answered positive.")
    location: Location | None = Field(default=None, description="Of a positive finding.", exclude_if=_is_none)
    heat_map: HeatMap | None = Field(default=None, exclude_if=_is_none)


class Triage(_FrozenModel):
    decision: TriageDecision
    probability: float | None = Field(default=None, description="The probability that the radiograph is abnormal.")
    reason: Reason | None = None
    detail: str | None = None


class Flag(_FrozenModel):
    probability: float
    location: Location | None = Field(default=None, exclude_if=_is_none)
    heat_map: HeatMap | None = Field(default=None, exclude_if=_is_none)


class NotExcluded(_FrozenModel):
    probability: float | None = Field(description="Null if the image is outside the finding's domain.")


class ChestVerdicts(_FrozenModel):
    triage: Triage
    flags: dict[str, Flag] = Field(default={}, description="Findings that are ruled in. An absent one says nothing.")
    not_excluded: dict[str, NotExcluded] = Field(
        default={}, description="Rule-in-only findings that are not in `flags`. They may be present."
    )
    measurements: Measurements = Measurements()
    findings: dict[str, Verdict]

    def iter_verdicts(self) -> Iterator[FlatVerdict]:
        for name, verdict in self.findings.items():
            yield FlatVerdict(
                name,
                verdict.decision,
                verdict.probability,
                verdict.reason,
                verdict.detail,
                verdict.uncertainty,
                heat_map=verdict.heat_map,
                location=verdict.location,
            )
        for name, flag in self.flags.items():
            yield FlatVerdict(name, Decision.POSITIVE, flag.probability, heat_map=flag.heat_map, location=flag.location)
        yield FlatVerdict(TRIAGE, self.triage.decision, self.triage.probability, self.triage.reason, self.triage.detail)

    def iter_reported_verdicts(self) -> Iterator[FlatVerdict]:
        *findings, triage = self.iter_verdicts()
        yield from findings
        for name, entry in self.not_excluded.items():
            yield FlatVerdict(
                name,
                Decision.ABSTAIN,
                entry.probability,
                Reason.NOT_VALIDATED,
                NOT_EXCLUDED_DETAIL,
                is_not_excluded=True,
            )
        yield triage

    def get_cardiothoracic_ratio(self) -> CardiothoracicRatio | None:
        return self.measurements.cardiothoracic_ratio


class RadiographResult(_FrozenModel):
    file: str
    used: bool
    reason: str | None = Field(default=None, description="The skip code of an image that was not used.")
    instance_uid: str | None = None
    view: str | None = None
    preview: Preview = None  # only in a study of several radiographs
    sha256: FileHash = None
    # This image's own verdicts, which its summary capture shows. Excluded from JSON, the schema and repr.
    verdicts: Annotated[SkipJsonSchema[ChestVerdicts | None], Field(exclude=True, repr=False)] = None


class ChestResult(ChestVerdicts, _ResultBase):
    kind: Literal["chest_xray"] = "chest_xray"
    instance_uid: str | None = None
    view: str | None = Field(default=None, description="PA or AP, as the tags give it.")
    tau: float
    energy: float | None = Field(default=None, description="The paper's energy score. Lower is more confident.")
    films: list[RadiographResult] | None = Field(default=None, description="With group=study.", exclude_if=_is_none)
    preview: Preview = None
    sha256: FileHash = None

    def list_exclusion_reasons(self) -> list[str | None]:
        return [radiograph.reason for radiograph in self.films] if self.films else [None]

    def get_settings(self) -> dict[str, float]:
        return {"tau": self.tau}

    def get_image_fields(self) -> tuple[str | None, str | None, str | None]:
        return self.instance_uid, self.view, self.preview

    def get_image_verdicts(self, file_index: int) -> ChestVerdicts | None:
        return self.films[file_index].verdicts if self.films else self


class ClipResult(_FrozenModel):
    file: str
    used: bool
    reason: ClipExclusionReason | None = None
    view: str | None = Field(default=None, description="The view classifier's, or as declared.", exclude_if=_is_none)
    view_probability: float | None = Field(default=None, description="The view classifier's.", exclude_if=_is_none)
    probabilities: dict[str, float] | None = None
    preview: Preview = None


class EchoResult(_ResultBase):
    kind: Literal["echo_study"] = "echo_study"
    severity: str = Field(description="normal, early, significant (or the bundle's own grades), or abstain.")
    confidence: float | None = None
    reason: Reason | None = None
    detail: str | None = None
    probabilities: dict[str, float] | None = None
    worst_case: dict[str, float] | None = None
    clips: list[ClipResult]

    def iter_verdicts(self) -> Iterator[FlatVerdict]:
        yield FlatVerdict(
            ECHO_FINDING, self.severity, self.confidence, self.reason, self.detail, grades=self.probabilities
        )

    def list_exclusion_reasons(self) -> list[str | None]:
        return [clip.reason for clip in self.clips]


Result = Annotated[ChestResult | EchoResult, Field(discriminator="kind")]


class Prediction(_FrozenModel):
    results: list[Result]
    skipped: list[SkippedFile]

    def rows(self) -> list[dict[str, Any]]:
        """Return a flat dict for each verdict and each skipped file, as `pandas.DataFrame` accepts them."""
        rows = [row for result in self.results for row in _iter_rows(result)]
        rows += [ResultRow(file.file, "", "skipped", None, None, str(file.code), file.detail) for file in self.skipped]
        return [row._asdict() for row in rows]


def _iter_rows(result: Result) -> Iterator[ResultRow]:
    instance_uid, view, _ = result.get_image_fields()
    ratio = result.get_cardiothoracic_ratio()
    for verdict in result.iter_reported_verdicts():
        location = verdict.location or Location()
        yield ResultRow(
            files="; ".join(result.files),
            finding=verdict.finding,
            decision=str(verdict.decision),
            probability=verdict.probability,
            uncertainty=verdict.uncertainty,
            reason=verdict.reason and str(verdict.reason),
            detail=verdict.detail,
            study_uid=result.study_uid,
            model_version=result.model.version,
            accession=result.accession,
            study_date=result.study_date,
            instance_uid=instance_uid,
            view=view,
            complete=result.complete,
            priority=str(result.priority),
            impression=result.impression,
            not_excluded=verdict.is_not_excluded,
            side=location.side and str(location.side),
            zone=location.zone and str(location.zone),
            cardiothoracic_ratio=ratio.value if ratio else None,
        )
