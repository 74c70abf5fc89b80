"""Times a four-clip study on R(2+1)D-18 or PanEcho with random weights, against pydicom and eager PyTorch."""

import io

import cv2
import numpy as np
import pydicom
import torch

from benchmarks.timing import encode_multipart, post_successfully, print_timings, time_interleaved
from demur.bundles.loading import MODEL_FILE, get_shipped_models_directory, load_bundle
from demur.schemas.preprocessing import ClipPreprocessing
from demur.schemas.screening import LinearHead
from demur_training.bundles.writer import write_bundle
from demur_training.echo.model.network import EchoNet
from demur_training.echo.recipes import FULL_SIZE
from demur_training.engine.onnx_export import to_onnx
from demur_training.importers import panecho
from demur_training.workflow import write_imported_bundle
from tests.importers.weights import make_panecho_weights
from tests.samples import make_cine, make_cine_frames, make_simulated_clip
from tests.servers import run_server

SHAPE = ClipPreprocessing(frames=16, size=224)


def main(directory, device):
    torch.manual_seed(0)
    network = EchoNet(FULL_SIZE, outputs=4).eval()
    network.head.bias.data[-1] = 100  # classifies every clip as parasternal
    # Reusing the shipped parity records selects a precision that the trained bundle validated.
    card = load_bundle(get_shipped_models_directory() / "echo").card
    feature_count = network.head.in_features
    changes = {
        "guard": LinearHead(weights=[0] * feature_count, bias=1),
        "outputs": {"logits": (4,), "features": (feature_count,)},
    }
    parity = [record.replace_fields(engine=None, graph=None) for record in card.calibration.parity]
    card = card.replace_fields(
        network=card.network.replace_fields(preparation=SHAPE, probe={}, **changes),
        calibration=card.calibration.replace_fields(parity=parity),
    )
    write_bundle(directory / "full", card, {MODEL_FILE: to_onnx(network, SHAPE.input_shape)}, {}, overwrite=False)
    clips = [make_simulated_clip(seed=seed) for seed in range(4)]
    network = network.to(device)

    @torch.inference_mode()
    def run_baseline():
        for clip in clips:
            frames = pydicom.dcmread(io.BytesIO(clip)).pixel_array
            sampled_frames = frames[np.linspace(0, len(frames) // 2, SHAPE.frames).astype(int)]
            pixels = np.stack([cv2.resize(frame, (SHAPE.size, SHAPE.size)) for frame in sampled_frames])
            network(torch.tensor(pixels, device=device).float()[None, None])["logits"].cpu()

    _compare_with_server("R(2+1)D-18", run_baseline, directory / "full", clips)


def measure_panecho(directory, device):
    """Both implementations run four windows per clip. Only Demur detects the sector and Doppler."""
    torch.save({"weights": make_panecho_weights()}, directory / "panecho.pt")
    panecho_card, panecho_model = panecho.convert_panecho(directory / "panecho.pt")
    write_imported_bundle(directory / "panecho", panecho_card, {MODEL_FILE: panecho_model}, overwrite=False)
    network = panecho.load_panecho(directory / "panecho.pt").to(device)
    clips = [
        make_cine(make_cine_frames(rate), BodyPartExamined="HEART", StudyInstanceUID="1.2.3")
        for rate in (60, 70, 80, 90)
    ]
    _compare_with_server("PanEcho", lambda: run_eager_panecho(network, clips, device), directory / "panecho", clips)


@torch.inference_mode()
def run_eager_panecho(network, clips, device):
    """Decode each of `clips` with pydicom, and run `network` on four windows of 16 frames."""
    for clip in clips:
        frames = pydicom.dcmread(io.BytesIO(clip)).pixel_array
        squares = np.stack([np.atleast_3d(cv2.resize(frame, (256, 256)))[16:240, 16:240] for frame in frames])
        for start in np.linspace(0, len(frames) - 16, 4).astype(int):
            window = torch.tensor(squares[start : start + 16], device=device).float().permute(3, 0, 1, 2)
            network(window.expand(1, 3, -1, -1, -1))["logits"].cpu()


def _compare_with_server(name, run_baseline, bundle, clips):
    with run_server("--models", bundle) as client:

        def post_study():
            (study,) = post_successfully(client.base_url.port, *encode_multipart(*clips))["results"]
            assert [clip["used"] for clip in study["clips"]] == [True] * 4

        precision = client.get("/models").json()["models"][0]["engine"]["precision"]
        implementations = {"pydicom and eager PyTorch, f32": run_baseline, f"POST /predict, {precision}": post_study}
        print_timings(f"A study of four clips on {name}", time_interleaved(implementations, rounds=2, calls=2))
