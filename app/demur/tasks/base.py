"""The task protocol: which images a model supports, how it groups them, and how it builds a result."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.bundles.loading import MODEL_FILE, Bundle
from demur.errors import BundleError
from demur.imaging.dicom.header import ImageHeader
from demur.imaging.reader import DecodedImage
from demur.inference.engine import Device, Engine
from demur.inference.factory import open_engine
from demur.inference.job import Job
from demur.inference.onnxruntime_engine import CudaEngine
from demur.inference.openvino_engine import CpuEngine
from demur.inference.probe import Probe, record_probe
from demur.inputs.files import ArchiveIndex
from demur.inputs.grouping import GroupingRule
from demur.inputs.unread import UnreadFile
from demur.schemas.model_card import Card, Precision, get_auxiliary_file
from demur.schemas.options import PredictOptions
from demur.schemas.preprocessing import Preprocessing
from demur.schemas.results import ModelIdentity, Reason, Result, SourceImage


@dataclass(frozen=True)
class FileInference[Item]:
    """What is kept of a file after inference. It holds no pixels but `display_image`."""

    file: str
    header: ImageHeader
    item: Item  # the network's outputs, in the task's own type
    digest: bytes | None = None  # SHA-256 of the network's input
    container: str | None = None  # `InputFile.container`
    fingerprint: int | None = None  # of the file's bytes, if the predictor computes fingerprints
    archive_index: ArchiveIndex = ()
    sha256: str | None = None  # of the file's bytes, for a radiograph with previews
    display_image: NDArray[np.uint8] | None = None  # for a radiograph with `SummaryOptions`


class Task[CardType: Card, Item](ABC):
    """A loaded bundle with its engines. Thread-safe."""

    reasons: tuple[Reason, ...]  # the possible abstention reasons
    engine: Engine  # the first of `engines`

    def __init__(self, bundle: Bundle[CardType], device: Device, allowed: list[Precision] | None) -> None:
        self.bundle = bundle
        self.card = bundle.card
        self.version = bundle.version
        self.preprocessings: list[Preprocessing] = [bundle.card.network.preparation]
        self.engines: list[Engine] = []
        self._bundle_engines: list[Engine] = []  # those of `engines` that run this bundle's network
        self._device = device
        self._allowed_precisions = allowed

    @abstractmethod
    def supports_image(self, image: DecodedImage) -> bool:
        """Return whether the task supports `image`."""

    def get_initial_preprocessings(self) -> list[Preprocessing]:
        """Return those of `preprocessings` that every file needs. `complete_image` applies the others on demand."""
        return self.preprocessings

    def complete_image(
        self, file: str, image: DecodedImage, options: PredictOptions, job: Job, decode: Callable[[], DecodedImage]
    ) -> DecodedImage:
        """Return the input of `infer_image` for an `image` that has only the initial preprocessings.

        `decode` decodes the file again, with all `preprocessings`.
        """
        return image

    @abstractmethod
    def infer_image(self, file: str, image: Any, options: PredictOptions, job: Job) -> Item:
        """Run the network on a supported `image`."""

    @abstractmethod
    def get_grouping_rule(self, options: PredictOptions) -> GroupingRule:
        """Return how the task combines images into results."""

    @abstractmethod
    def build_result(
        self,
        inferences: list[FileInference[Item]],
        unused: list[UnreadFile],
        options: PredictOptions,
        *,
        is_ambiguous: bool = False,
    ) -> Result:
        """Build one result from `inferences`.

        `unused` are the failed files that may belong to the study. `is_ambiguous` is True if an image of another
        result may belong to it.
        """

    @abstractmethod
    def get_possible_decisions(self) -> dict[str, list[str]]:
        """Return the possible decisions of each finding."""

    def describe(self) -> dict[str, Any]:
        """Return the card as `GET /models` shows it: flattened, and without the weights of the linear heads."""
        card = self.card
        return {
            **self.identity.model_dump(),
            "task": card.task,
            "format_version": card.format_version,
            "engine": {"name": self.engine.name, "device": self.engine.device, "precision": self.engine.precision},
            "calibrated": card.calibration is not None,
            **card.provenance.model_dump(),
            "auxiliary": {name: network.model_dump() for name, network in card.auxiliary.items()},
            **card.network.model_dump(exclude={"guard", "screening", "architecture", "probe", "findings"}),
            **(card.calibration.model_dump() if card.calibration else {}),
        }

    @property
    def identity(self) -> ModelIdentity:
        return ModelIdentity(name=self.card.name, version=self.version, trained_on=self.card.provenance.trained_on)

    def probe(self) -> Probe:
        """Return the network's outputs for the probe input, which a card records."""
        input_shape = self.card.network.preparation.input_shape
        outputs: Probe = {}
        for engine in self._bundle_engines:
            outputs |= record_probe(engine, input_shape)
        return outputs

    def close(self) -> None:
        for engine in self.engines:
            engine.close()

    def _open_engine(self, bundle: Bundle[Card], outputs: list[str]) -> Engine:
        """Open an engine for `outputs` of the network in `bundle`. Raises `BundleError` if they contradict the card."""
        network = bundle.card.network
        precisions = self._allowed_precisions
        if precisions is None:
            precisions = _get_validated_precisions(bundle.card)
        probe = {name: values for name, values in network.probe.items() if name in outputs} or None
        with self._translate_bundle_errors(f"The network of the bundle {bundle.directory}"):
            input_shape = network.preparation.input_shape
            engine = open_engine(bundle.model, input_shape, self._device, precisions, outputs, probe=probe)
            self._register_engine(engine, {name: network.outputs[name] for name in outputs})
        if bundle is self.bundle:
            self._bundle_engines.append(engine)
        return engine

    def _open_auxiliary_engine(self, bundle: Bundle[Card], name: str) -> Engine:
        """Open an f32 engine for the auxiliary network `name`. Raises `BundleError` if it contradicts the card."""
        network = bundle.card.auxiliary[name]
        model = bundle.files[get_auxiliary_file(name)]
        with self._translate_bundle_errors(f"The {name} network of the bundle {bundle.directory}"):
            engine = open_engine(model, network.preparation.input_shape, self._device, [], network.outputs)
            self._register_engine(engine, network.outputs)
        return engine

    def _register_engine(self, engine: Engine, expected_shapes: dict[str, tuple[int, ...]]) -> None:
        """Add `engine` to `engines`. Raises `BundleError` unless its outputs start with `expected_shapes`."""
        self.engines.append(engine)
        for name, expected in expected_shapes.items():
            actual = engine.output_shapes[name]
            if actual[: len(expected)] != expected:
                raise BundleError(f"Its output {name} has the shape {actual}, where the card says {expected}.")

    @contextmanager
    def _translate_bundle_errors(self, subject: str) -> Iterator[None]:
        """On a `BundleError`, close the engines that are open and re-raise it with `subject` as its prefix."""
        try:
            yield
        except BundleError as error:
            self.close()
            raise BundleError(f"{subject} does not fit its card. {error}") from error

    def _build_common_fields(self, inferences: list[FileInference[Item]], is_complete: bool) -> dict[str, Any]:
        """Return the fields that the results of all tasks have."""
        headers = [inference.header for inference in inferences]
        return {
            "files": [inference.file for inference in inferences],
            "study_uid": headers[0].study_uid,
            "accession": min((header.accession for header in headers if header.accession), default=None),
            "study_date": min((header.study_date for header in headers if header.study_date), default=None),
            "model": self.identity,
            "calibrated": self.card.calibration is not None,
            "complete": is_complete,
            "sources": tuple(
                SourceImage(dict(inference.header.tags), inference.digest, inference.display_image)
                for inference in inferences
            ),
        }


def _get_validated_precisions(card: Card) -> list[Precision]:
    """Return the precisions whose parity record holds for the card's graph and a current engine version."""
    graph_digest = card.provenance.files.get(MODEL_FILE)
    return [
        record.precision
        for record in (card.calibration.parity if card.calibration else [])
        if record.holds
        and record.graph in (None, graph_digest)
        and record.engine in (None, get_engine_id(CpuEngine), get_engine_id(CudaEngine))
    ]


def get_engine_id(engine: Engine | type[Engine]) -> str:
    """Return the name of `engine` in a parity record."""
    return f"{engine.name} {engine.graph_version}"


def describe_incomplete_study(unused: list[UnreadFile], is_ambiguous: bool) -> str | None:
    """Return the `detail` of an `incomplete_study` abstention, or None if the study is complete.

    The sentence names no file, because DICOM reports repeat it.
    """
    if unread_count := sum(file.may_affect_result for file in unused):
        subject = "A file" if unread_count == 1 else f"{unread_count} files"
        return f"{subject} that may belong to this study could not be read, and might have made the answer worse."
    if is_ambiguous:
        return "An image's tags fit both this study and a different one, so the study may be missing an image."
    return None
