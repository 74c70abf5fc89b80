"""Computes the student's targets: the teachers' mean logits and class activation maps for each unaugmented image."""

from collections.abc import Sequence
from typing import Any

import torch
from rich.progress import track
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import DataLoader

from demur.inference.cores import count_available_cores
from demur.inference.engine import Device
from demur.inference.factory import open_engine
from demur_training.chest.images import RadiographDataset, read_pixels
from demur_training.chest.model.network import Teacher, resize_maps
from demur_training.chest.state import ChestTrainingData, InitialChestModel
from demur_training.datasets.files import map_files
from demur_training.engine.onnx_export import to_onnx
from demur_training.engine.trainer import has_bf16

_MAP_SIZE = 14
_BATCH_SIZE = 16
_INITIAL_MODEL_WEIGHT = 0.45  # relative to one teacher


@torch.no_grad()
def compute_teacher_predictions(
    data: ChestTrainingData, teachers: Sequence[Teacher], initial_model: InitialChestModel | None, is_cuda: bool
) -> dict[str, Tensor]:
    """Return "logits" (images, labels) and "maps" (images, labels, 14, 14) for the training images.

    The initial model contributes to the logits of the labels that it has, and supplies the maps only if there is no
    teacher. A label that no model predicts is NaN.
    """
    predictions = [_run_teacher(teacher, data, is_cuda) for teacher in teachers]
    if initial_model:
        predictions.append(_run_initial_model(initial_model, data))
    weights = torch.tensor([1.0] * len(teachers) + [_INITIAL_MODEL_WEIGHT] * bool(initial_model))
    logits = torch.stack([model_logits for model_logits, _ in predictions], dim=-1)
    maps = torch.stack([model_maps for _, model_maps in predictions[: len(teachers) or 1]])
    return {"logits": (logits * weights).nansum(-1) / (logits.isfinite() * weights).sum(-1), "maps": maps.mean(0)}


def _run_teacher(teacher: Teacher, data: ChestTrainingData, is_cuda: bool) -> tuple[Tensor, Tensor]:
    """Return the logits and the fp16 maps of the training images."""
    device = "cuda" if is_cuda else "cpu"
    dataset: Any = RadiographDataset(data.train, teacher.size)
    loader = DataLoader(dataset, _BATCH_SIZE, num_workers=count_available_cores() - 1 if is_cuda else 0)
    teacher.to(device).eval()
    logits = []
    maps = []
    for pixels, _ in track(loader, f"Running {teacher.backbone}", transient=True):
        with torch.autocast(device, torch.bfloat16, enabled=has_bf16(is_cuda)):
            batch_logits, batch_maps = teacher.predict(pixels.to(device).float())
        logits.append(batch_logits.cpu())
        maps.append(resize_maps(batch_maps, _MAP_SIZE).half().cpu())
    return torch.cat(logits), torch.cat(maps)


def _run_initial_model(model: InitialChestModel, data: ChestTrainingData) -> tuple[Tensor, Tensor]:
    """Return the logits and the fp16 maps from the service's engine, with NaN for a label that `model` lacks."""
    shape = (model.input_size, model.input_size)
    with open_engine(to_onnx(model.ensemble, shape), shape, Device.AUTO) as engine:

        def run_file(content: bytes) -> tuple[Tensor, Tensor]:
            outputs = engine.run(read_pixels(content, model.input_size))
            maps = resize_maps(torch.tensor(outputs["maps"])[None], _MAP_SIZE)[0]
            return torch.tensor(outputs["logits"]), maps.half()

        results = list(map_files(list(data.train.rows["file"]), run_file, "Running the initial model"))
    columns = [model.labels.index(label) if label in model.labels else -1 for label in data.labels]
    logits = F.pad(torch.stack([logits for logits, _ in results]), (0, 1), value=torch.nan)
    maps = F.pad(torch.stack([maps for _, maps in results]), (0, 0, 0, 0, 0, 1), value=torch.nan)
    return logits[:, columns], maps[:, columns]
