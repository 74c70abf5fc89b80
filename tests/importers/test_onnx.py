"""Tests `demur-train import onnx`: preprocessing against NumPy, option errors, and a torchvision export."""

import io
import shutil
import warnings

import numpy as np
import onnx
import pytest
import torch
import torchvision
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from PIL import Image
from scipy import special
from torchvision import transforms

from demur import Predictor
from demur.bundles.loading import load_bundle
from demur.imaging.reader import read_image
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from tests.samples import FINDINGS, encode_image, load_chest_pixels, make_cine, make_cine_frames
from tests.servers import run_demur_train, run_server

MEAN = [0.485, 0.456, 0.406]
DEVIATION = [0.229, 0.224, 0.225]
IMAGENET = ("--mean", ",".join(map(str, MEAN)), "--deviation", ",".join(map(str, DEVIATION)))
CLIP = ("--input", "echo-clip")


def save_linear_model(
    directory, shape, values=3, last="Identity", kind="float", opset=13, more_inputs="", more_outputs=""
):
    """Save a random linear model, whose tensor names collide with Demur's, and return its weights."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": {opset}]>
        lab ({kind}[{",".join(map(str, shape))}] pixels {more_inputs}) => (float[N, {values}] logits {more_outputs}) {{
            floats = Cast <to = 1> (pixels)
            flat = Flatten (floats)
            sums = MatMul (flat, weights)
            logits = {last} (sums)
        }}""")
    count = np.prod([8 if isinstance(length, str) else length for length in shape[1:]])
    weights = np.random.default_rng(0).normal(size=(count, values)).astype(np.float32) / np.float32(count**0.5)
    model.graph.initializer.append(numpy_helper.from_array(weights, "weights"))
    onnx.save(model, directory / "lab.onnx", save_as_external_data=True, location="lab.data", size_threshold=0)
    return weights


def run_import(directory, *options, succeeds=True):
    return run_demur_train(
        "import", "onnx", "--weights", directory / "lab.onnx", *options, "--out", directory / "out", succeeds=succeeds
    )


def run_bundle(directory):
    """Return a random input and the imported bundle's logits for it, by label."""
    bundle = load_bundle(directory / "out")
    network = bundle.card.network
    pixels = np.random.default_rng(1).integers(0, 256, network.preparation.input_shape).astype(float)
    with open_engine(bundle.model, pixels.shape, Device.CPU) as engine:
        return pixels, dict(zip(network.labels, engine.run(pixels)["logits"], strict=True))


def standardize(rgb_last):
    return (rgb_last / 255 - MEAN) / DEVIATION


@pytest.mark.parametrize(
    ("graph", "options", "preprocess"),
    [
        ({"shape": ("N", 3, 8, 8)}, IMAGENET, lambda x: standardize(x[..., None]).transpose(2, 0, 1)),
        ({"shape": (1, 8, 8, 3)}, IMAGENET, lambda x: standardize(x[..., None])),
        ({"shape": ("N", 8, 8), "opset": 9}, ("--scale", 127.5, "--mean", 1), lambda x: x / 127.5 - 1),
        ({"shape": ("N", 1, 8, 8)}, ("--layout", "NCWH"), lambda x: x.T / 255),
        ({"shape": ("N", 8, 8)}, ("--layout", "NWH"), lambda x: x.T / 255),
        ({"shape": ("N", 4, 8, 8, 3)}, (*CLIP, "--layout", "NTWHC"), lambda x: x[::-1].transpose(1, 3, 2, 0) / 255),
        ({"shape": ("N", 1, "H", "W"), "kind": "uint8"}, ("--size", 8), lambda x: x),
        ({"shape": ("N", 3, 4, 8, 8)}, (*CLIP, "--channels", "bgr"), lambda x: x / 255),
        ({"shape": ("N", 4, 3, 8, 8)}, CLIP, lambda x: x[::-1].swapaxes(0, 1) / 255),
        ({"shape": ("N", 4, 8, 8, 3)}, (*CLIP, *IMAGENET), lambda x: standardize(np.moveaxis(x[::-1], 0, -1))),
        ({"shape": ("N", 3, 3, 8, 8)}, (*CLIP, "--layout", "ntchw"), lambda x: x[::-1].swapaxes(0, 1) / 255),
        (
            {"shape": ("N", 1, 8, 8)},
            ("--input", "echo-still"),
            lambda x: np.tensordot([0.114, 0.587, 0.299], x, 1) / 255,
        ),
    ],
)
def test_options_determine_the_network_input(graph, options, preprocess, tmp_path):
    weights = save_linear_model(tmp_path, **graph)
    run_import(tmp_path, "--labels", "a,b,c", *options)
    pixels, logits = run_bundle(tmp_path)
    assert list(logits.values()) == pytest.approx(preprocess(pixels).ravel() @ weights, abs=1e-3)


@pytest.mark.parametrize(
    ("graph", "options", "expected"),
    [
        ({"last": "Sigmoid"}, ("Pleural Effusion,-,Edema",), lambda z: {"pleural_effusion": z[0], "edema": z[2]}),
        ({"values": 2, "last": "Softmax"}, ("-,mass",), lambda z: {"mass": z[1] - z[0]}),
        ({"values": 2, "last": "LogSoftmax"}, ("-,mass",), lambda z: {"mass": z[1] - z[0]}),
        ({"values": 2}, ("-,mass", "--scores", "softmax-logits"), lambda z: {"mass": z[1] - z[0]}),
        ({"values": 1, "more_outputs": ", float[N, F] flat"}, ("mass", "--output", "logits"), lambda z: {"mass": z[0]}),
        (
            {"last": "Softmax"},
            ("mild,normal,severe", "--grades", "normal,mild,severe", "--input", "echo-still"),
            lambda z: dict(zip(["normal", "mild", "severe"], special.log_softmax(z)[[1, 0, 2]], strict=True)),
        ),
        ({"values": 1}, ("normal,severe", "--input", "echo-still"), lambda z: {"normal": 0, "severe": z[0]}),
        (
            {"values": 1, "last": "Sigmoid"},
            ("normal,severe", "--input", "echo-still"),
            lambda z: {"normal": special.log_expit(-z[0]), "severe": special.log_expit(z[0])},
        ),
    ],
)
def test_every_score_type_is_converted_to_labelled_logits(graph, options, expected, tmp_path):
    weights = save_linear_model(tmp_path, ("N", 1, 8, 8), **graph)
    run_import(tmp_path, "--labels", *options)
    pixels, logits = run_bundle(tmp_path)
    grey = pixels if pixels.ndim == 2 else np.tensordot([0.114, 0.587, 0.299], pixels, 1)
    expected_logits = expected(grey.ravel() / 255 @ weights)
    assert (list(logits), logits) == (list(expected_logits), pytest.approx(expected_logits, abs=1e-4))


@pytest.mark.parametrize(
    ("graph", "options", "cause"),
    [
        ({}, ("--labels", "a,b"), "has 3 values, but --labels has 2"),
        ({}, ("--labels", "a,b,A"), "labels must be unique"),
        ({}, ("--size", 9), "--size is 9, but the graph takes 8"),
        ({}, ("--resize", 4), "resize (4) must be at least size (8)"),
        ({}, ("--channels", "rgb"), "the graph takes 1"),
        ({}, IMAGENET, "--mean has 3 values"),
        ({}, ("--deviation", 0), "--deviation takes numbers above 0"),
        ({}, ("--scores", "probabilities"), "Probabilities must be from 0 to 1"),
        ({}, CLIP, "needs 5 axes"),
        ({}, ("--input", "echo-still", "--labels", "mild,normal,severe"), "Give their order as --grades"),
        ({}, ("--input", "echo-still", "--grades", "a,b"), "--grades must list the names of --labels"),
        ({"last": "Sigmoid"}, ("--scores", "logits"), "ends in a Sigmoid"),
        ({"last": "Log"}, ("--mean", 3), "not finite"),
        ({"shape": ("N", 1, 8, 6)}, (), "requires a square input"),
        ({"shape": ("N", 1, "H", "W")}, (), "give --size"),
        ({"shape": ("N", 1, "H", "W")}, ("--size", 9), "does not run on the input"),
        ({"shape": ("N", 2, 8, 8)}, (), "1 or 3 channels"),
        ({"shape": (4, 1, 8, 8)}, (), "a batch of 1"),
        ({"shape": ("N", 3, 3, 8, 8)}, CLIP, "Give --layout"),
        ({"more_inputs": ", float[N] age"}, (), "'age'"),
        ({"more_outputs": ", float[N, F] flat"}, (), "logits, flat. Name one of them as --output"),
    ],
)
def test_invalid_options_are_reported_and_write_no_bundle(graph, options, cause, tmp_path):
    save_linear_model(tmp_path, **{"shape": ("N", 1, 8, 8)} | graph)
    assert cause in run_import(tmp_path, "--labels", "a,b,c", *options, succeeds=False)
    assert not (tmp_path / "out").exists()


def save_prefixed_model(directory, nodes, constants="", opset=15):
    """Save a model that applies `nodes` to turn its input `x` into `y`, and returns the mean of `y`."""
    text = f"""
        <ir_version: 8, opset_import: ["": {opset}]>
        lab (float[N, 1, 8, 8] x) => (float[N, 1] score) <float[1] one = {{1}} {constants}> {{
            {nodes}
            pooled = GlobalAveragePool (y)
            score = Flatten (pooled)
        }}"""
    onnx.save(onnx.parser.parse_model(text), directory / "lab.onnx")


@pytest.mark.parametrize(
    ("nodes", "constants", "expected"),
    [
        ("y = Mul (x, k)", ", float k = {0.003921569}", lambda x: x / 255),
        ("t = Transpose <perm = [0, 1, 3, 2]> (x)  y = Mul (k, t)", ", float[1] k = {0.01712}", lambda x: x * 0.01712),
        ("k = Constant <value = float {127.5}> ()  d = Div (x, k)  y = Sub (d, one)", "", lambda x: x / 127.5 - 1),
    ],
)
def test_graph_that_rescales_its_input_needs_scale_1(nodes, constants, expected, tmp_path):
    save_prefixed_model(tmp_path, nodes, constants)
    for options in ((), ("--scale", 1, "--deviation", 255)):
        assert "Give --scale 1" in run_import(tmp_path, "--labels", "mass", *options, succeeds=False)

    run_import(tmp_path, "--labels", "mass", "--scale", 1)

    pixels, logits = run_bundle(tmp_path)
    assert logits["mass"] == pytest.approx(expected(pixels).mean(), abs=1e-4)


def test_graph_that_only_standardises_its_input_keeps_the_default_scale(tmp_path):
    save_prefixed_model(tmp_path, "y = Div (x, k)", ", float k = {0.229}")
    run_import(tmp_path, "--labels", "mass")
    pixels, logits = run_bundle(tmp_path)
    assert logits["mass"] == pytest.approx(pixels.mean() / 255 / 0.229, abs=1e-4)


@pytest.mark.parametrize(
    ("nodes", "opset", "cause"),
    [
        ("y, m, v = BatchNormalization <training_mode = 1> (x, one, one, one, one)", 15, "batch normalisation"),
        ("y, m, v, sm, sv = BatchNormalization (x, one, one, one, one)", 11, "batch normalisation"),
        (
            "r = Constant <value = float {0.5}> ()  t = Constant <value = bool {1}> ()  y = Dropout (x, r, t)",
            15,
            "dropout",
        ),
    ],
)
def test_graph_in_training_mode_is_rejected(nodes, opset, cause, tmp_path):
    save_prefixed_model(tmp_path, nodes, opset=opset)
    assert f"has {cause} in training mode" in run_import(tmp_path, "--labels", "mass", succeeds=False)


def test_real_keras_and_transposed_exports_are_imported_with_the_named_options(real_data, tmp_path):
    def import_file(name, *options, succeeds=True):
        shutil.copyfile(real_data / "faults-0.2" / name, tmp_path / "lab.onnx")
        return run_import(
            tmp_path, "--labels", "cardiomegaly,pleural_effusion", "--overwrite", *options, succeeds=succeeds
        )

    def run_original(pixels):
        evaluator = ReferenceEvaluator(str(tmp_path / "lab.onnx"))
        return evaluator.run(None, {"x": pixels.astype(np.float32)})[0][0]

    assert "--scale 1" in import_file("keras_rescales_inside.onnx", succeeds=False)
    import_file("keras_rescales_inside.onnx", "--scale", 1)
    pixels, logits = run_bundle(tmp_path)
    assert special.expit(list(logits.values())) == pytest.approx(run_original(np.dstack([pixels] * 3)[None]), abs=1e-4)

    import_file("plain_nchw.onnx", "--layout", "NCWH")
    pixels, logits = run_bundle(tmp_path)
    assert list(logits.values()) == pytest.approx(run_original(np.stack([pixels.T / 255] * 3)[None]), abs=1e-4)


@pytest.mark.parametrize("truncated_file", ["lab.onnx", "lab.data"])
def test_truncated_file_is_rejected(truncated_file, tmp_path):
    save_linear_model(tmp_path, ("N", 1, 8, 8))
    (tmp_path / truncated_file).write_bytes((tmp_path / truncated_file).read_bytes()[:-30])
    assert "is not a valid ONNX model" in run_import(tmp_path, "--labels", "a,b,c", succeeds=False)


def test_echo_classifier_abstains_until_calibrated(tmp_path):
    """The network predicts the grade from the sector's brightness, and is strongly underconfident."""
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13]>
        lab (float[N, 3, 8, 8] still) => (float[N, 1] score) <float[1] gain = {18}, float[1] middle = {0.067}> {
            flat = Flatten (still)
            mean = ReduceMean <axes = [1]> (flat)
            above = Sub (mean, middle)
            score = Mul (above, gain)
        }""")
    onnx.save(model, tmp_path / "lab.onnx")
    run_import(tmp_path, "--input", "echo-still", "--frames", 2, "--labels", "normal,severe")
    rows = ["file,study_id,patient_id,view,label"]
    rng = np.random.default_rng(0)

    def make_clip(grade):
        gain = {"normal": 0.3, "severe": 0.8}[grade] + rng.uniform(0, 0.2)
        return make_cine((make_cine_frames()[:24, ::3, ::3] * gain).astype(np.uint8))

    for index, grade in enumerate(["normal", "severe"] * 50):
        (tmp_path / f"{index}.dcm").write_bytes(make_clip(grade))
        rows.append(f"{index}.dcm,{index},{index},PLAX,{grade}")
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    run_demur_train("calibrate", tmp_path / "out", tmp_path / "labels.csv", "--out", tmp_path / "site")

    with Predictor(tmp_path / "out", device="cpu") as before, Predictor(tmp_path / "site", device="cpu") as after:
        for grade in ("normal", "severe"):
            (raw,), (study,) = (
                predictor.predict(make_clip(grade), views="parasternal").results for predictor in (before, after)
            )
            assert (raw.severity, raw.reason, raw.probabilities) == ("abstain", "not_calibrated", None)
            assert (study.severity, study.calibrated) == (grade, True)

    (tmp_path / "0.dcm").write_bytes(encode_image(make_cine_frames()[0]))
    output = run_demur_train(
        "calibrate", tmp_path / "out", tmp_path / "labels.csv", "--out", tmp_path / "x", succeeds=False
    )
    assert "an imported model takes only clips" in output


@pytest.fixture(scope="module")
def torchvision_import(tmp_path_factory):
    """A ResNet-18 with random weights, and the bundle imported from its ONNX export."""
    directory = tmp_path_factory.mktemp("torchvision")
    torch.manual_seed(0)
    network = torchvision.models.resnet18(num_classes=len(FINDINGS)).eval()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(network, (torch.zeros(1, 3, 96, 96),), directory / "lab.onnx", verbose=False)
    run_import(directory, "--labels", ",".join(FINDINGS), "--fit", "crop", "--resize", 110, *IMAGENET)
    return network, directory / "out"


def test_imported_model_matches_torchvision_end_to_end(torchvision_import):
    (network, directory) = torchvision_import
    data = encode_image(load_chest_pixels())
    steps = [
        transforms.Resize(110),
        transforms.CenterCrop(96),
        transforms.ToTensor(),
        transforms.Normalize(MEAN, DEVIATION),
    ]
    expected = network(transforms.Compose(steps)(Image.open(io.BytesIO(data)).convert("RGB"))[None])[0]
    bundle = load_bundle(directory)
    with open_engine(bundle.model, (96, 96), Device.CPU) as engine:
        actual = engine.run(read_image(data, bundle.card.network.preparation).pixels)["logits"]
    np.testing.assert_allclose(actual, expected.detach(), atol=0.01)  # torchvision rounds the resized image to 8 bits


def test_chance_level_model_calibrates_and_always_abstains(torchvision_import, real_data, tmp_path):
    dataset = real_data / "nih-radiologists"
    output = run_demur_train(
        "calibrate", torchvision_import[1], dataset / "all-findings.csv", "--out", tmp_path / "calibrated"
    )
    assert "no better than chance" in output
    noise = encode_image(np.random.default_rng(0).integers(0, 256, (300, 300), dtype=np.uint8))
    with run_server("--models", tmp_path / "calibrated") as client:
        files = [("file", path.read_bytes()) for path in sorted(dataset.glob("images/*"))[:12]]
        results = client.post("/predict", files=files).json()["results"]
        (screened,) = client.post("/predict", content=noise).json()["results"]
    assert len(results) == 12
    assert all(result["calibrated"] and list(result["findings"]) == FINDINGS for result in results)
    assert {verdict["decision"] for result in results for verdict in result["findings"].values()} == {"abstain"}
    assert {verdict["reason"] for verdict in screened["findings"].values()} == {"outside_domain"}
