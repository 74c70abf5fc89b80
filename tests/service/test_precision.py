"""A faster precision is used only if the model card shows that it preserves the decisions."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from demur import Predictor
from demur.bundles.loading import get_shipped_models_directory, load_bundle
from demur.imaging.reader import read_image
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur.inference.openvino_engine import CpuEngine
from demur.schemas.model_card import Precision, PrecisionParity
from demur.tasks.base import get_engine_id
from demur_training.evaluation.precision_check import ABSTAINED, NOT_SCORED, EngineDecisions, compare_precision
from tests.samples import encode_image, load_chest_pixels
from tests.servers import run_server

needs_bf16 = pytest.mark.skipif(not torch.cpu._is_avx512_bf16_supported(), reason="needs a CPU with bf16")
ECHO = load_bundle("echo").card
PASSING_CHECK = PrecisionParity(
    precision="bf16",
    decisions=3000,
    unchanged=1,
    reversed=0,
    auc_change=0,
    holds=True,
    engine=get_engine_id(CpuEngine),
    graph=ECHO.provenance.files["model.onnx"],
)


@needs_bf16
@pytest.mark.parametrize(
    ("changes", "f32", "used"),
    [
        ({}, False, "bf16"),
        ({}, True, "f32"),
        ({"precision": "tf32"}, False, "f32"),
        ({"holds": False}, False, "f32"),
        ({"graph": "another"}, False, "f32"),
        ({"engine": "openvino 0"}, False, "f32"),
    ],
)
def test_the_precision_follows_the_cards_record(tmp_path, changes, f32, used):
    card = ECHO.replace_fields(
        calibration=ECHO.calibration.replace_fields(parity=[PASSING_CHECK.replace_fields(**changes)])
    )
    (shutil.copytree(get_shipped_models_directory() / "echo", tmp_path / "echo") / "card.json").write_text(
        card.model_dump_json()
    )
    with Predictor(tmp_path, "cpu", f32=f32) as predictor:
        assert predictor.tasks[0].engine.precision == used


@needs_bf16
def test_a_stem_in_f32_keeps_the_outputs_nearer_to_f32():
    bundle = load_bundle("chest")
    model = bundle.model
    preparation = bundle.card.network.preparation
    images = [read_image(encode_image(load_chest_pixels()[5 * top :]), preparation).pixels for top in range(8)]
    engines = (
        open_engine(model, preparation.input_shape, Device.CPU, [precision]) for precision in list(Precision)[:3]
    )
    f32_features, bf16_features, mixed_features = (
        np.array([engine.run(image)["features"] for image in images]) for engine in engines
    )
    assert 0 < abs(mixed_features - f32_features).mean() < 0.9 * abs(bf16_features - f32_features).mean()


def test_concurrent_requests_get_the_same_results_as_sequential_requests():
    images = [encode_image(load_chest_pixels()[5 * top :]) for top in range(8)]
    every_core = os.sched_getaffinity(os.getppid())
    with run_server(preexec_fn=lambda: os.sched_setaffinity(0, every_core)) as client, ThreadPoolExecutor(4) as pool:
        sequential = [client.post("/predict", content=image).json() for image in images]
        concurrent = list(pool.map(lambda image: client.post("/predict", content=image).json(), images * 8))
    assert concurrent == sequential * 8


def compare_decisions(before, after, auc_change=0.0):
    return compare_precision(
        Precision.BF16,
        [EngineDecisions(np.array(before), 0.9)],
        [EngineDecisions(np.array(after), 0.9 + auc_change)],
        "",
        "",
    )


def test_a_precision_check_counts_reversals_and_abstentions_separately():
    record = compare_decisions([0, 1, 1, ABSTAINED, 0, NOT_SCORED], [0, 0, ABSTAINED, 1, 0, NOT_SCORED], -0.01)
    assert (record.decisions, record.unchanged, record.reversed) == (5, pytest.approx(0.4), 1)
    assert record.auc_change == pytest.approx(-0.01)


@pytest.mark.parametrize(
    ("count", "changed", "auc_change", "holds"),
    [
        # At a true rate of 1%, P(at most 20 of 3,000) is 3.5% and P(at most 21) is 5.4%.
        (3000, [ABSTAINED] * 20, 0.001, True),
        (3000, [ABSTAINED] * 21, 0, False),
        (2999, [], 0, False),
        (3000, [1], 0, False),
        (3000, [], -0.003, False),
    ],
)
def test_a_precision_passes_only_if_99_percent_of_decisions_are_unchanged_with_95_percent_confidence(
    count, changed, auc_change, holds
):
    unjudged = [NOT_SCORED] * 500
    after = changed + [0] * (count - len(changed))
    assert compare_decisions([0] * count + unjudged, after + unjudged, auc_change).holds == holds
