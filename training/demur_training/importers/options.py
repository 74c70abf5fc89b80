"""Options that describe an ONNX classifier's input and output, where the graph does not."""

from dataclasses import dataclass
from enum import StrEnum


class InputKind(StrEnum):
    CHEST = "chest"
    ECHO_CLIP = "echo-clip"
    ECHO_STILL = "echo-still"


class ResizeMode(StrEnum):
    SQUEEZE = "squeeze"
    CROP = "crop"


class ChannelOrder(StrEnum):
    GREY = "grey"
    RGB = "rgb"
    BGR = "bgr"


class ScoreKind(StrEnum):
    LOGITS = "logits"
    SOFTMAX = "softmax-logits"  # of mutually exclusive classes, as in every echo model
    PROBABILITIES = "probabilities"


@dataclass(frozen=True)
class OnnxImportOptions:
    """The options of `demur-train import onnx`. A field that is None is inferred from the graph."""

    input: InputKind
    labels: list[str]  # in the order of the output
    grades: list[str]  # the labels from normal to worst; empty if `labels` is in that order
    output: str | None
    scores: ScoreKind | None
    size: int | None
    resize: int | None
    fit: ResizeMode
    frames: int | None
    step: int
    channels: ChannelOrder | None
    layout: str | None
    scale: float | None
    mean: list[float]
    deviation: list[float]
    name: str | None
    trained_on: str
    licence: str | None
    credits: list[str]
