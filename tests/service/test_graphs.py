"""The CPU engine matches ONNX Runtime on graphs that Demur did not export."""

import itertools

import numpy as np
import onnx.parser
import onnxruntime
import psutil
import pytest
from onnx import numpy_helper

from demur import BundleError
from demur.inference.deformable import rewrite as deformable
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur.schemas.model_card import Precision
from tests.programs import wait_until


def graph(text, **shapes):
    """Return the ONNX graph `text` as bytes, with a seeded random initializer for each of `shapes`."""
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 20]> g ' + text)
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        model.graph.initializer.append(numpy_helper.from_array(random.normal(0, 0.3, shape).astype(np.float32), name))
    return model.SerializeToString()


def assert_runs_as_on_onnx_runtime(model, batch_shape, dtype=np.float32, allowed=(), tolerance=1e-4):
    batch = np.random.default_rng(1).integers(4, size=batch_shape).astype(dtype)
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    expected = session.run(None, {"x": batch})
    with open_engine(model, batch_shape[1:], Device.CPU, allowed) as engine:
        actual = engine.run(batch[0])
    assert list(actual) == names
    for name, expected_output in zip(names, expected, strict=True):
        expected_output = expected_output[0] if expected_output.shape[:1] == batch_shape[:1] else expected_output
        np.testing.assert_allclose(
            actual[name], expected_output.astype(np.float32), atol=tolerance * abs(expected_output).max(), strict=True
        )
    return engine


@pytest.mark.parametrize(
    ("trans_a", "trans_b", "scales", "addend"),
    list(itertools.product([0, 1], [0, 1], ["", ", alpha = 2.0, beta = -0.5"], ["", ", c", ", one", ', ""'])),
)
def test_gemm_in_every_form(trans_a, trans_b, scales, addend):
    text = f"""(float[N, 3] x) => (float[N, 3] y) {{
        a = {"Transpose" if trans_a else "Identity"}(x)
        y = Gemm <transA = {trans_a}, transB = {trans_b} {scales}> (a, b {addend}) }}"""
    assert_runs_as_on_onnx_runtime(graph(text, b=(3, 3), c=(1, 3), one=()), (1, 3))


@pytest.mark.parametrize(
    ("text", "batch", "dtype"),
    [
        ("(float[N, 4] x) => (float[N, 2] y) { y = Gemm(x, w) }", 1, np.float32),
        ("(float[N, 4] x) => (float[N, N] y) { y = Gemm <transB = 1> (x, x) }", 1, np.float32),
        ("(float[N, 4] x) => (float[2] y) { z = MatMul(x, w) y = Squeeze(z) }", 1, np.float32),
        ("(float[N, 4] x) => (float y) { y = ReduceSum <keepdims = 0> (x) }", 1, np.float32),
        ("(float[N, 4] x) => (int64[N] y) { y = ArgMax <axis = 1, keepdims = 0> (x) }", 1, np.float32),
        ("(float[N, M] x) => (float[N, M] z, float[N, M] y) { z = Neg(x) y = Identity(z) }", 1, np.float32),
        ("(float[3, 4] x) => (float[3, 2] y) { y = Gemm(x, w) }", 3, np.float32),
        ("(uint8[N, 4] x) => (float[N, 2] y) { f = Cast <to = 1> (x) y = Gemm(f, w) }", 1, np.uint8),
        ("(double[N, 4] x) => (double[N, 2] y) { d = Cast <to = 11> (w) y = Gemm(x, d) }", 1, np.float64),
        ("(float16[N, 4] x) => (float16[N, 4] y) { y = Add(x, x) }", 1, np.float16),
        ("(float[N, 4] x) => (float[N, 4] y) { s = ReduceMax(x) y = Div(x, s) }", 1, np.float32),
    ],
)
def test_other_types_shapes_and_outputs(text, batch, dtype):
    assert_runs_as_on_onnx_runtime(graph(text, w=(4, 2)), (batch, 4), dtype)


BLOCK = """(float[N, 8, 8, 8] x) => (float[N, 8, 8, 8] y, float[N, 8] m0) {
    axes = Constant <value_ints = [2, 3]> ()
    BRANCHES
    two = Add(p0, p1) three = Add(two, p2) y = Add(three, p3)
    m01 = Add(n0, n1) m23 = Add(n2, n3) m0 = Add(m01, m23) }""".replace(
    "BRANCHES",
    "".join(
        f"""b{i} = DeformConv <dilations = [{d}, {d}], pads = [{d}, {d}, {d}, {d}]> (x, w{i}, offsets)
        n{i} = ReduceMean <keepdims = 0> (b{i}, axes) p{i} = Mul(b{i}, s{i}) """
        for i, d in enumerate((1, 3, 5, 7))
    ),
)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("[7, 7], pads = [7, 7, 7, 7]", "[6, 6], pads = [6, 6, 6, 6]"),
        ("pads = [3, 3, 3, 3]", "pads = [2, 2, 4, 4]"),
        ("(x, w2, offsets)", "(x, w2, offsets, bias)"),
        ("(x, w2, offsets)", '(x, w2, offsets, "", mask)'),
        ("(x, w2, offsets)", "(other, w2, offsets)"),
        ("[2, 3]> ()", "[1, 3]> ()"),
        ("Mul(b1, s1)", "Mul(b1, bias)"),
        ("Mul(b1, s1)", "Relu(b1)"),
        ("Add(two, p2)", "Sub(two, p2)"),
        ("Add(p0, p1)", "Add(x, p1)"),
    ],
)
def test_deformable_convolutions_are_rewritten_only_where_they_form_the_block(old, new, monkeypatch):
    rewrite = deformable._rewrite
    rewritten = []
    monkeypatch.setattr(deformable, "_rewrite", lambda *block: rewritten.append(rewrite(*block)))
    weights = {f"w{i}": (8, 8, 3, 3) for i in range(4)} | {f"s{i}": (1, 1, 1, 1) for i in range(4)}
    others = {"offsets": (1, 18, 8, 8), "mask": (1, 9, 8, 8), "bias": (8,), "other": (1, 8, 8, 8)}
    assert old in BLOCK
    assert_runs_as_on_onnx_runtime(graph(BLOCK.replace(old, new), **weights, **others), (1, 8, 8, 8))
    assert len(rewritten) == (not old)


@pytest.mark.parametrize(
    ("body", "has_stem"),
    [
        ("c = Conv(x, w) p = POOL(c) d = Conv(p, w) y = POOL(d)", True),
        ("c = Conv(x, w) p = POOL(c) a = AveragePool <kernel_shape = [2, 2]> (c) y = Add(p, a)", False),
        ("y = Conv(x, w)", False),
    ],
)
def test_a_network_is_split_only_after_a_stem_that_every_path_passes(body, has_stem):
    text = f"(float[N, 2, 12, 12] x) => (float[N, 2, H, W] y) {{ {body} }}"
    model = graph(text.replace("POOL", "MaxPool <kernel_shape = [2, 2]>"), w=(2, 2, 3, 3))
    split_engine, bf16_engine = (
        assert_runs_as_on_onnx_runtime(model, (1, 2, 12, 12), allowed=[precision], tolerance=0.03)
        for precision in (Precision.BF16_AFTER_STEM, Precision.BF16)
    )
    assert (split_engine.precision is Precision.BF16_AFTER_STEM) == (
        has_stem and bf16_engine.precision is Precision.BF16
    )


NEGATION = graph("(float[N, 4] x) => (float[N, 4] y) { y = Neg(x) }")


@pytest.mark.parametrize(
    ("model", "shape", "outputs", "cause"),
    [
        (b"not a network", (4,), [], "cannot run"),
        (NEGATION[:-9], (4,), [], "cannot run"),
        (graph("(float[N, 4] x) => (float[N, 4] y) { y = Unheard(x) }"), (4,), [], "Unheard"),
        (graph("(float[N, M] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=(5, 2)), (4,), [], "MatMul"),
        (graph("(float[N, 4] x, float[N, 4] z) => (float[N, 4] y) { y = Add(x, z) }"), (4,), [], "2 inputs"),
        (NEGATION, (5,), [], r"\(any, 4\).*\(5,\)"),
        (NEGATION, (4,), ["logits"], "no output named logits. It has y"),
    ],
    ids=["no ONNX", "cut off", "operator", "inner shape", "inputs", "shape", "output"],
)
def test_a_network_that_cannot_run_is_refused_with_the_cause(model, shape, outputs, cause):
    with pytest.raises(BundleError, match=cause):
        open_engine(model, shape, Device.CPU, outputs=outputs)


def test_closing_an_engine_ends_its_threads():
    def run_and_close_engine():
        with open_engine(NEGATION, (4,), Device.CPU) as engine:
            runs = engine.submit_all(np.ones((40, 4)))
        assert all(run.result(0)["y"].tolist() == [-1] * 4 for run in runs)
        return engine

    closed_engines = [run_and_close_engine()]  # OpenVINO's pool for the process starts with the first
    initial_thread_count = psutil.Process().num_threads()
    closed_engines += [run_and_close_engine() for _ in range(8)]
    wait_until(lambda: psutil.Process().num_threads() <= initial_thread_count + 2)
    with pytest.raises(RuntimeError):
        closed_engines[0].submit(np.ones(4))
