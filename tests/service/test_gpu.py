"""The CUDA engine, with ONNX Runtime's CPU provider substituted for the CUDA provider."""

import json
import logging
import threading
from logging.handlers import BufferingHandler

import numpy as np
import pytest
from typer.testing import CliRunner

from demur import DeviceError
from demur.cli.main import app
from demur.errors import InferenceError
from demur.inference import onnxruntime_engine
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from tests.samples import encode_image, load_chest_pixels
from tests.servers import build_environment, run_server
from tests.service.test_graphs import graph

DOUBLING = graph("(float[N, 4] x) => (float[N, 4] y) { y = Add(x, x) }")
PROBE = {"y": [510.0, 508.0, 506.0, 504.0]}


@pytest.fixture(autouse=True)
def cpu_for_cuda(monkeypatch):
    monkeypatch.setattr(onnxruntime_engine, "PROVIDER", "CPUExecutionProvider")


class BlockingSession:
    """Wraps a session to record each batch size, and blocks each run until `released` is set."""

    def __init__(self, engine):
        self.session = engine._session
        engine._session = self
        self.sizes = []
        self.started = threading.Event()
        self.released = threading.Event()

    def run(self, names, feeds):
        self.sizes.append(len(feeds["x"]))
        self.started.set()
        assert self.released.wait(60)
        return self.session.run(names, feeds)


def submit_while_busy(engine, inputs, while_queued=lambda runs: None):
    """Submit `inputs` one by one while `engine` is busy. Return their futures and the batch sizes used."""
    session = BlockingSession(engine)
    engine.submit(np.ones(4))
    assert session.started.wait(60)  # a single input starts without waiting for a batch
    runs = [engine.submit(np.full(4, value, np.float32)) for value in inputs]
    while_queued(runs)
    session.released.set()
    engine.close()
    return runs, session.sizes[1:]


@pytest.mark.parametrize(("count", "sizes"), [(1, [1]), (3, [4]), (16, [16]), (37, [16, 16, 8])])
def test_queued_inputs_run_in_one_padded_batch_and_get_their_own_rows(count, sizes):
    runs, batch_sizes = submit_while_busy(open_engine(DOUBLING, (4,), Device.CUDA, probe=PROBE), range(count))
    assert [run.result()["y"].tolist() for run in runs] == [[2 * value] * 4 for value in range(count)]
    assert batch_sizes == sizes
    assert [run.started for run in runs] == sorted(run.started for run in runs)


def test_inputs_that_are_submitted_together_are_one_batch_on_an_idle_engine():
    with open_engine(DOUBLING, (4,), Device.CUDA) as engine:
        (session := BlockingSession(engine)).released.set()
        for _ in range(20):
            assert [run.result()["y"][0] for run in engine.submit_all(np.eye(4))] == [2, 0, 0, 0]
    assert session.sizes == [4] * 20


def test_a_cancelled_input_takes_no_row():
    runs, batch_sizes = submit_while_busy(
        open_engine(DOUBLING, (4,), Device.CUDA), [1, 2, 3], lambda runs: runs[1].cancel()
    )
    assert (batch_sizes, runs[0].result()["y"][0], runs[2].result()["y"][0]) == ([2], 2, 6)


@pytest.mark.parametrize(
    ("body", "error"),
    [("y = Sqrt(x)", InferenceError), ("i = Cast <to = 7> (x) y = Gather(table, i)", Exception)],
    ids=["not finite", "the run fails"],
)
def test_a_failing_input_does_not_fail_the_rest_of_its_batch(body, error):
    engine = open_engine(graph(f"(float[N, 4] x) => (float[N, 4] y) {{ {body} }}", table=(256,)), (4,), Device.CUDA)
    expected = [engine.run(np.full(4, value))["y"].tolist() for value in (4, 9)]
    (first, bad, last), _ = submit_while_busy(engine, [4, -999, 9])
    assert isinstance(bad.exception(), error)
    assert [first.result()["y"].tolist(), last.result()["y"].tolist()] == expected
    assert engine.usable


@pytest.mark.parametrize(
    "text",
    [
        "(float[N, 4] x) => (float[N, 4] y) { a = Constant <value_ints = [0]> () m = ReduceMean(x, a) y = Sub(x, m) }",
        "(float[N, 4] x) => (float[1, 4] y) { s = Constant <value_ints = [1, 4]> () y = Reshape(x, s) }",
        "(float[1, 4] x) => (float[1, 4] y) { y = Neg(x) }",
    ],
    ids=["rows mix", "reshaped to one", "declared as one"],
)
def test_a_network_that_is_only_right_for_one_input_is_never_batched(text):
    assert submit_while_busy(open_engine(graph(text), (4,), Device.CUDA), [1, 2, 3])[1] == [1, 1, 1]


def raise_cudnn_error(engine, batch):
    raise RuntimeError("CUDNN_STATUS_NOT_INITIALIZED")


@pytest.mark.parametrize(
    ("patch_arguments", "probe", "cause"),
    [
        (None, {"y": [510.0, 508.0, 506.0, 500.0]}, "its y differ by"),
        ((onnxruntime_engine.CudaEngine, "_run", lambda engine, batch: {"y": 2.01 * batch}), None, "its y differ by"),
        (
            (onnxruntime_engine.CudaEngine, "_run", lambda engine, batch: {"y": np.nan * batch}),
            PROBE,
            "its y differ by nan",
        ),
        ((onnxruntime_engine.CudaEngine, "_run", raise_cudnn_error), PROBE, "first run.*CUDNN_STATUS"),
    ],
    ids=["the card's probe", "no probe", "not finite", "the first run"],
)
def test_a_failed_probe_raises_for_cuda_and_falls_back_to_the_cpu_for_auto(monkeypatch, patch_arguments, probe, cause):
    if patch_arguments:
        monkeypatch.setattr(*patch_arguments)
    monkeypatch.setattr(logging.getLogger("demur"), "handlers", [log_handler := BufferingHandler(9)])
    with pytest.raises(DeviceError, match=cause) as raised:
        open_engine(DOUBLING, (4,), Device.CUDA, probe=probe)
    assert open_engine(DOUBLING, (4,), Device.AUTO, probe=probe).device == "cpu"
    assert [record.getMessage() for record in log_handler.buffer] == [
        f"Demur runs this model on the CPU. {raised.value}"
    ]


def test_a_heavy_node_that_the_provider_leaves_to_the_cpu_is_named(monkeypatch):
    monkeypatch.setattr(
        onnxruntime_engine, "PROVIDER", "AzureExecutionProvider"
    )  # it is in every build, and has no standard kernel
    assert open_engine(DOUBLING, (4,), Device.CUDA).device == "cuda"
    with pytest.raises(DeviceError, match="on the CPU: Gemm"):
        open_engine(graph("(float[N, 4] x) => (float[N, 2] y) { y = Gemm(x, w) }", w=(4, 2)), (4,), Device.CUDA)


def test_the_shipped_networks_are_served_until_the_context_is_lost_and_then_the_probes_fail(server, tmp_path):
    failure_trigger = tmp_path / "lost"
    image = encode_image(load_chest_pixels())
    with run_server(
        "--device", "cuda", env=build_environment(faults=True) | {"GPU_LOST": str(failure_trigger)}
    ) as client:
        assert {model["engine"]["name"] for model in client.get("/models").json()["models"]} == {"onnxruntime"}
        actual, expected = (api.post("/predict", content=image).json()["results"][0] for api in (client, server))
        for name, verdict in expected["findings"].items():
            assert actual["findings"][name]["probability"] == pytest.approx(verdict["probability"], abs=0.02)
        assert client.get("/healthz").status_code == 200
        failure_trigger.touch()
        responses = [client.post("/predict", content=image), client.get("/healthz"), client.get("/readyz")]
    assert [(response.status_code, response.json()["code"]) for response in responses] == [(503, "unavailable")] * 3
    assert "retry-after" in responses[0].headers


def test_missing_cuda_libraries_are_reported_on_stderr_and_not_in_the_json_output(monkeypatch, tmp_path):
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: print("Failed to load libcudnn.so.9"))
    (tmp_path / "chest.png").write_bytes(encode_image(load_chest_pixels()))
    arguments = ["predict", str(tmp_path / "chest.png"), "--json", "--models", "chest"]
    result = CliRunner().invoke(app, arguments, env={"DEMUR_DEVICE": "cuda"})
    assert len(json.loads(result.stdout)["results"]) == 1
    assert "Failed to load libcudnn.so.9" in result.stderr
