"""Wraps a single-input ONNX classifier so that it takes Demur's pixel format and returns logits."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from pydantic import ValidationError

from demur.errors import BundleError, DemurError, InferenceError
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur.inference.probe import make_probe_input
from demur.labels.vocabulary import normalise_name
from demur.schemas.model_card import Card, ChestCard, ChestNetworkSpec, EchoCard, EchoNetworkSpec, Provenance
from demur.schemas.preprocessing import (
    ClipMethod,
    ClipPreprocessing,
    Preprocessing,
    RadiographMethod,
    RadiographPreprocessing,
)
from demur_training.importers.onnx_inspection import require_inference_mode, require_single_rescaling
from demur_training.importers.options import ChannelOrder, InputKind, OnnxImportOptions, ScoreKind
from demur_training.importers.weights import compute_sha256

_UNUSED_LABEL = "-"  # a --labels entry that drops its output
_NORMAL_NAMES = {"normal", "none", "no", "no_as", "healthy", "negative"}
_DEFAULT_STILL_COUNT = 16
_MIN_OPSET = 8  # the first in which Max broadcasts
_MIN_PROBABILITY = 1e-30
_LAYOUTS = {3: ["NHW"], 4: ["NCHW", "NHWC"], 5: ["NCTHW", "NTCHW", "NTHWC"]}
_PIXEL_TYPES = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE, TensorProto.UINT8)
# Matrices that map BGR to the network's input channels.
_CHANNEL_MATRICES = {
    ChannelOrder.GREY: [[0.114], [0.587], [0.299]],
    ChannelOrder.BGR: np.eye(3),
    ChannelOrder.RGB: np.eye(3)[::-1],
}


def convert_onnx(path: Path, description: OnnxImportOptions) -> tuple[Card, bytes]:
    """Return the model card and the wrapped graph. `card.provenance.recipe` describes the added preprocessing."""
    model = _read_model(path)
    require_inference_mode(model, path)
    graph_input = _get_single_input(model, path)
    output_name = _select_output(model, path, description.output)
    layout, declared = _infer_layout(graph_input, description)
    channels = _resolve_channels(declared.get("C") if "C" in layout else 1, description)
    scores = _infer_score_type(model, output_name, description)
    scale = description.scale or (1 if graph_input.type.tensor_type.elem_type == TensorProto.UINT8 else 255)
    require_single_rescaling(model, graph_input.name, scale * max(description.deviation), path)
    output_labels = [_normalize_label(label) for label in description.labels]
    kept_labels = [label for label in output_labels if label != _UNUSED_LABEL]
    labels = [_normalize_label(grade) for grade in description.grades] or kept_labels
    if description.grades and description.input is InputKind.CHEST:
        raise DemurError("--grades is for an echo model. Give --input echo-clip or echo-still.")
    if sorted(labels) != sorted(kept_labels):
        raise DemurError(f"--grades must list the names of --labels from normal to worst, got {labels}.")
    if description.input is not InputKind.CHEST and not description.grades and set(labels[1:]) & _NORMAL_NAMES:
        raise DemurError(
            f"The grades {', '.join(labels)} do not run from normal to worst. Give their order as --grades."
        )
    summary = (
        f"{description.fit} to a square, {channels} as {layout}, "
        f"(value / {scale:g} - {description.mean}) / {description.deviation}; "
        f"the output {output_name} is read as {scores}"
    )
    provenance = Provenance(
        trained_on=description.trained_on,
        licence=description.licence,
        credits=description.credits,
        recipe={"given": summary, "outputs": list(output_labels)},
        sources={path.name: compute_sha256(path)},
    )
    card = _build_card(description.name or path.stem, provenance, labels, declared, description)
    wrapper = _GraphWrapper(model, card.network.preparation, declared.get("N"))
    wrapper.insert_preprocessing(layout, channels, scale, description)
    output_tensor = wrapper.flatten_output(output_name)
    values = wrapper.run(output_tensor, path)
    if scores is ScoreKind.PROBABILITIES and not 0 <= values.min() <= values.max() <= 1.001:
        raise DemurError(
            f"Probabilities must be from 0 to 1, but the output {output_name} ranges "
            f"from {values.min():.3g} to {values.max():.3g}. Check --scores."
        )
    if isinstance(card, EchoCard) and len(values) == 1 and len(output_labels) == 2 and scores is not ScoreKind.SOFTMAX:
        output_tensor = wrapper.add_complement(output_tensor, scores)
    elif len(values) != len(output_labels):
        raise DemurError(
            f"The output {output_name} has {len(values)} values, but --labels has {len(output_labels)} names."
        )
    logits = wrapper.convert_to_logits(output_tensor, scores, exclusive=isinstance(card, EchoCard))
    label_indices = np.array([output_labels.index(label) for label in labels])
    return card, wrapper.serialize(wrapper.add("Gather", logits, label_indices, axis=1))


def _read_model(path: Path) -> onnx.ModelProto:
    """Load and validate a model. External data and local functions are inlined: the service reads one graph."""
    try:
        model = onnx.load(path, format="protobuf")
        onnx.checker.check_model(model)
    except Exception as error:  # protobuf, the checker and the external data loader share no base class
        cause = " ".join(str(error).split())[:300]
        raise BundleError(f"{path} is not a valid ONNX model under 2 GB: {cause}") from error
    opset = max((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), default=0)
    if opset < _MIN_OPSET:
        raise BundleError(f"{path} has opset {opset}. Export it again with {_MIN_OPSET} or later.")
    return onnx.inliner.inline_local_functions(model)


def _list_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    """Return the graph inputs, without the initializers that old exporters list among them."""
    weights = {weight.name for weight in model.graph.initializer}
    return [graph_input for graph_input in model.graph.input if graph_input.name not in weights]


def _get_single_input(model: onnx.ModelProto, path: Path) -> onnx.ValueInfoProto:
    graph_inputs = _list_inputs(model)
    if len(graph_inputs) != 1:
        raise BundleError(
            f"{path} has the inputs {[graph_input.name for graph_input in graph_inputs]}; Demur requires exactly one."
        )
    if (element_type := graph_inputs[0].type.tensor_type.elem_type) not in _PIXEL_TYPES:
        raise BundleError(
            f"{path} takes {TensorProto.DataType.Name(element_type)}; Demur requires a float type or UINT8."
        )
    return graph_inputs[0]


def _select_output(model: onnx.ModelProto, path: Path, requested_name: str | None) -> str:
    names: list[str] = [output.name for output in model.graph.output]
    if requested_name in names or (requested_name is None and len(names) == 1):
        return requested_name or names[0]
    raise DemurError(f"{path} has the outputs {', '.join(names)}. Name one of them as --output.")


def _infer_layout(graph_input: onnx.ValueInfoProto, description: OnnxImportOptions) -> tuple[str, dict[str, int]]:
    """Return the input layout, such as "NCHW", and the lengths of the axes that the graph fixes."""
    lengths = [max(axis.dim_value, 0) for axis in graph_input.type.tensor_type.shape.dim]
    shape_text = f"The input's shape is ({', '.join(str(length or '?') for length in lengths)})"
    ranks = (5,) if description.input is InputKind.ECHO_CLIP else (3, 4)
    if len(lengths) not in ranks:
        raise DemurError(f"{shape_text}, but --input {description.input} needs {' or '.join(map(str, ranks))} axes.")
    candidates = [
        layout for layout in _LAYOUTS[len(lengths)] if "C" not in layout or lengths[layout.index("C")] in (0, 1, 3)
    ]
    with_fixed_channels = [
        layout for layout in candidates if "C" not in layout or lengths[layout.index("C")]
    ] or candidates
    matches = with_fixed_channels
    if description.layout:
        candidates += [layout.replace("HW", "WH") for layout in candidates]  # a graph cannot show that it is transposed
        matches = [layout for layout in candidates if layout == description.layout.upper()]
    if len(matches) != 1:
        advice = f"Give --layout as one of {', '.join(candidates)}" if candidates else "It needs 1 or 3 channels"
        raise DemurError(f"{shape_text}. {advice}.")
    declared = {axis: length for axis, length in zip(matches[0], lengths, strict=True) if length}
    if declared.get("N", 1) != 1:
        raise DemurError(f"{shape_text}. Export it with a batch of 1, or of any size.")
    return matches[0], declared


def _resolve_axis_length(option: str, requested: int | None, *declared: int | None) -> int:
    """Return the one length on which `requested`, the value of `option`, and the `declared` axes agree."""
    lengths = {length for length in (requested, *declared) if length}
    if len(lengths) == 1:
        return lengths.pop()
    if not lengths:
        raise DemurError(f"The input axis has no fixed length, so give {option}.")
    if len(fixed_lengths := sorted(set(filter(None, declared)))) > 1:
        raise DemurError(
            f"The input is {fixed_lengths[0]} by {fixed_lengths[1]} pixels; Demur requires a square input."
        )
    raise DemurError(f"{option} is {requested}, but the graph takes {fixed_lengths[0]}.")


def _resolve_channels(declared: int | None, description: OnnxImportOptions) -> ChannelOrder:
    """Return the channel order, validated against the graph's `declared` count, --mean and --deviation."""
    if declared is None and description.channels is None:
        raise DemurError("The input has no fixed channel count, so give --channels.")
    channels = description.channels or (ChannelOrder.GREY if declared == 1 else ChannelOrder.RGB)
    count = 1 if channels is ChannelOrder.GREY else 3
    if declared not in (None, count):
        raise DemurError(f"--channels is {channels}, but the graph takes {declared}.")
    for option, values in (("--mean", description.mean), ("--deviation", description.deviation)):
        if len(values) not in (1, count):
            raise DemurError(f"{option} has {len(values)} values, for an input in {channels}.")
    return channels


def _infer_score_type(model: onnx.ModelProto, output: str, description: OnnxImportOptions) -> ScoreKind:
    """Return the score type of `output`. Sigmoid and Softmax give probabilities, even if reshaped afterwards."""
    producers = {name: node for node in model.graph.node for name in node.output}
    while output in producers and producers[output].op_type in ("Identity", "Cast", "Flatten", "Reshape", "Squeeze"):
        output = producers[output].input[0]
    last_operator = producers[output].op_type if output in producers else None
    if last_operator not in ("Sigmoid", "Softmax"):
        return description.scores or (ScoreKind.SOFTMAX if last_operator == "LogSoftmax" else ScoreKind.LOGITS)
    if description.scores not in (None, ScoreKind.PROBABILITIES):
        raise DemurError(
            f"--scores is {description.scores}, but the graph ends in a {last_operator}, which gives probabilities."
        )
    return ScoreKind.PROBABILITIES


def _normalize_label(label: str) -> str:
    """Normalize a label like a label table's column: `Pleural Effusion` becomes `pleural_effusion`."""
    return label if label == _UNUSED_LABEL else normalise_name(label)


def _build_card(
    name: str, provenance: Provenance, labels: list[str], declared: dict[str, int], description: OnnxImportOptions
) -> Card:
    size = _resolve_axis_length("--size", description.size, declared.get("H"), declared.get("W"))
    network: dict[str, Any] = {"labels": labels, "outputs": {"logits": (len(labels),)}}
    try:
        if description.input is InputKind.CHEST:
            preparation = RadiographPreprocessing(
                method=RadiographMethod(description.fit), size=size, resize=description.resize
            )
            chest = ChestNetworkSpec(preparation=preparation, findings=labels, **network)
            return ChestCard(name=name, provenance=provenance, network=chest)
        uses_stills = description.input is InputKind.ECHO_STILL
        frames = (
            (description.frames or _DEFAULT_STILL_COUNT)
            if uses_stills
            else _resolve_axis_length("--frames", description.frames, declared.get("T"))
        )
        clip = ClipPreprocessing(
            method=ClipMethod(description.fit),
            size=size,
            resize=description.resize,
            frames=frames,
            step=description.step,
            by_frame=uses_stills,
        )
        return EchoCard(name=name, provenance=provenance, network=EchoNetworkSpec(preparation=clip, **network))
    except ValidationError as error:
        first_error = error.errors()[0]
        cause = ": ".join([*map(str, first_error["loc"][:1]), first_error["msg"].removeprefix("Value error, ")])
        raise DemurError(f"These options give an invalid model card: {cause}.") from error


class _GraphWrapper:
    """Adds nodes before and after a graph. Uses only operators whose signature is unchanged since opset 8."""

    def __init__(self, model: onnx.ModelProto, preparation: Preprocessing, batch: int | None) -> None:
        self._model = onnx.compose.add_prefix(model, "network/")
        self._model.ir_version = max(self._model.ir_version, 4)  # from IR 4, an initializer need not be a graph input
        self._graph = self._model.graph
        self._shape = preparation.input_shape
        self._batch = batch or "batch"
        self._is_clip = isinstance(preparation, ClipPreprocessing)
        self._node_count = 0

    def add(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Append a node and return its output name. Array inputs become initializers."""
        self._node_count += 1
        output_name = f"demur/{self._node_count}"
        input_names = []
        for index, node_input in enumerate(inputs):
            if isinstance(node_input, str):
                input_names.append(node_input)
                continue
            constant_name = f"{output_name}.{index}"
            values = node_input.astype(np.float32 if node_input.dtype.kind == "f" else np.int64)
            self._graph.initializer.append(numpy_helper.from_array(values, constant_name))
            input_names.append(constant_name)
        self._graph.node.append(helper.make_node(operator, input_names, [output_name], **attributes))
        return output_name

    def insert_preprocessing(
        self, layout: str, channels: ChannelOrder, scale: float, description: OnnxImportOptions
    ) -> None:
        """Insert channel conversion, normalization and the transpose to `layout` before the network."""
        (graph_input,) = _list_inputs(self._model)
        original_nodes = list(self._graph.node)
        element_type = graph_input.type.tensor_type.elem_type
        axes = "NTHWC" if "T" in layout else "NHWC"
        del self._graph.node[:]
        if self._is_clip:
            channel_matrix = np.array(_CHANNEL_MATRICES[channels])
            channels_last = self.add("Transpose", "pixels", perm=[0, *range(2, len(axes)), 1])
        else:
            channel_matrix = np.ones((1, 1 if channels is ChannelOrder.GREY else 3))
            channels_last = self.add("Reshape", "pixels", np.array([-1, *self._shape, 1]))
        deviation = np.array(description.deviation, float)
        rounding = 0.5 if element_type == TensorProto.UINT8 else 0
        mixed = self.add("MatMul", channels_last, channel_matrix / scale / deviation)
        scaled = self.add("Add", mixed, rounding - description.mean / deviation)
        layout_with_channels = layout if "C" in layout else f"{layout}C"
        network_input = self.add("Transpose", scaled, perm=[axes.index(axis) for axis in layout_with_channels])
        if "C" not in layout:
            network_input = self.add("Reshape", network_input, np.array([-1, *self._shape[-2:]]))
        self._graph.node.extend(
            [helper.make_node("Cast", [network_input], [graph_input.name], to=element_type), *original_nodes]
        )
        del self._graph.input[:], self._graph.value_info[:]
        self._graph.input.append(self._make_value_info("pixels", *self._shape))

    def flatten_output(self, output: str) -> str:
        """Reshape `output` to (batch, values), even if it has no batch axis."""
        floats = self.add("Cast", f"network/{output}", to=TensorProto.FLOAT)
        batch = self.add("Gather", self.add("Shape", "pixels"), np.array([0]), axis=0)
        return self.add("Reshape", floats, self.add("Concat", batch, np.array([-1]), axis=0))

    def add_complement(self, score: str, scores: ScoreKind) -> str:
        """Expand a binary classifier's single score, which belongs to the second label, to two scores."""
        complement = ("Sub", np.ones(1), score) if scores is ScoreKind.PROBABILITIES else ("Mul", np.zeros(1), score)
        return self.add("Concat", self.add(*complement), score, axis=1)

    def convert_to_logits(self, values: str, scores: ScoreKind, *, exclusive: bool) -> str:
        """Convert `values` to softmax logits if the labels are `exclusive`, otherwise to per-label log odds."""
        if scores is ScoreKind.LOGITS or (scores is ScoreKind.SOFTMAX and exclusive):
            return values
        probability = self.add("Softmax", values, axis=1) if scores is ScoreKind.SOFTMAX else values
        log_probability = self.add("Log", self.add("Max", probability, np.array([_MIN_PROBABILITY])))
        if exclusive:
            return log_probability
        complement = self.add("Max", self.add("Sub", np.ones(1), probability), np.array([np.finfo(np.float32).epsneg]))
        return self.add("Sub", log_probability, self.add("Log", complement))

    def run(self, values: str, path: Path) -> NDArray[np.float32]:
        """Run the graph on the probe input and return the tensor named `values`."""
        try:
            with open_engine(self.serialize(values), self._shape, Device.CPU) as engine:
                return engine.run(make_probe_input(self._shape))["logits"]
        except (BundleError, InferenceError) as error:
            raise BundleError(f"{path} does not run on the input that these options describe. {error}") from error

    def serialize(self, logits: str) -> bytes:
        """Serialize the current graph with the tensor `logits` as its only output."""
        del self._graph.output[:]
        self._graph.output.append(self._make_value_info("logits", "labels"))
        self._graph.node.append(helper.make_node("Identity", [logits], ["logits"]))
        data: bytes = self._model.SerializeToString()
        self._graph.node.pop()
        return data

    def _make_value_info(self, name: str, *shape: int | str) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [self._batch, *shape])
