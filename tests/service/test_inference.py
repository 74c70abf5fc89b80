import numpy as np
import onnx.parser
import pytest

from demur import DeviceError, Predictor
from demur.bundles.loading import get_shipped_models_directory
from demur.errors import InferenceError
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from tests.samples import encode_image, load_chest_pixels, make_simulated_clip


def test_an_output_that_is_not_finite_is_an_error():
    model = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 20]>
        root (float[N, 1, 2, 2] pixels) => (float[N, 1, 2, 2] logits) { negative = Neg(pixels) logits = Sqrt(negative) }
    """)
    engine = open_engine(model.SerializeToString(), (2, 2), Device.CPU)
    with pytest.raises(InferenceError):
        engine.run(np.ones((2, 2), np.uint8))


def test_the_shipped_models_fit_their_budget():
    assert sum(path.stat().st_size for path in get_shipped_models_directory().glob("*/*")) < 25e6


def test_cuda_gives_the_verdicts_of_the_cpu():
    try:
        on_gpu = Predictor(device="cuda", f32=True)
    except DeviceError as error:
        pytest.skip(f"needs a GPU: {error}")
    on_cpu = Predictor(device="cpu", f32=True)
    (gpu_chest, gpu_echo), (cpu_chest, cpu_echo) = (
        predictor.predict(encode_image(load_chest_pixels()), make_simulated_clip()).results
        for predictor in (on_gpu, on_cpu)
    )
    assert on_gpu.tasks[0].engine.device == "cuda"
    assert gpu_echo.probabilities == pytest.approx(cpu_echo.probabilities, abs=1e-3)
    for name, verdict in cpu_chest.findings.items():
        assert gpu_chest.findings[name].decision == verdict.decision
        assert gpu_chest.findings[name].probability == pytest.approx(verdict.probability, abs=1e-3)
