"""`demur-train compare`: reproduces Table 1 of the Pseudo-D paper on any graded dataset."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch
from rich.table import Table
from torch import Tensor

from demur.errors import DataError
from demur.tasks.echo.fusion import compute_softmax, compute_worst_case
from demur.tasks.gate import Floats
from demur_training.echo.clips import ClipDataset
from demur_training.echo.metrics import compute_grading_metrics, compute_ideal_ece
from demur_training.echo.model.evidence import combine_opinions
from demur_training.echo.model.network import EchoNet
from demur_training.echo.plan import plan_training
from demur_training.echo.recipes import EchoRecipe, TrainingMethod
from demur_training.echo.rounds import EchoTraining
from demur_training.echo.tables import EchoSet, EchoTableOptions
from demur_training.engine.config import TrainingConfig
from demur_training.engine.trainer import is_first_process, uses_cuda

TABLE_FILE = "table.csv"
_TEST_FRACTION = 0.2
_HEADINGS = {
    "mae": "MAE",
    "accuracy": "ACC",
    "ece": "ECE",
    "aurc": "AURC",
    "pooled_ece": "Pooled ECE",
    "ideal_ece": "Ideal ECE",
}


def compare_methods(
    run: TrainingConfig, recipe: EchoRecipe, columns: EchoTableOptions, seeds: int, *, on_validation: bool
) -> pd.DataFrame | None:
    """Train every method and return one row per seed, method and level. Returns None on ranks other than 0."""
    run_plan = plan_training(run, recipe, columns, _TEST_FRACTION)
    evaluation_set = run_plan.training.validation if on_validation else run_plan.test
    if not evaluation_set.graded.any():
        raise DataError(f"The test split of {evaluation_set.name} has no parasternal clip.")
    rows = []
    for training in map(run_plan.training.replace_seed, range(seeds)):
        for method in TrainingMethod:
            network = training.run_method(method).network
            if is_first_process():
                rows += _evaluate_method(training, method, network, evaluation_set.select_rows(evaluation_set.graded))
    if not is_first_process():
        return None
    metrics = pd.DataFrame(rows)
    metrics.round(4).to_csv(run.output_directory / TABLE_FILE, index=False)
    return metrics


def build_summary_tables(metrics: pd.DataFrame) -> Iterator[Table]:
    """Yield one table per level, with the mean over seeds and, for several seeds, the standard deviation."""
    for level, rows in metrics.groupby("level"):
        table = Table(f"Per {level}", *_HEADINGS.values(), box=None, padding=(0, 2, 1, 0), collapse_padding=True)
        for method, seeds in rows.groupby("method", sort=False):
            table.add_row(str(method), *(_format_cell(seeds[name]) for name in _HEADINGS))
        yield table


def _format_cell(values: pd.Series[float]) -> str:
    return f"{values.mean():.3f}" + (f" ±{values.std():.3f}" if len(values) > 1 else "")


def _evaluate_method(
    training: EchoTraining, method: TrainingMethod, network: EchoNet, data: EchoSet
) -> list[dict[str, object]]:
    """Return the clip-level and study-level metrics of `network` on `data`."""
    logits = _predict_logits(network, ClipDataset(data, training.recipe.preprocessing), training)[
        :, : len(data.classes)
    ].double()
    grades = data.rows["grade"].to_numpy(np.int64)
    studies = [np.asarray(rows).tolist() for rows in data.rows.groupby("study").indices.values()]
    study_probabilities = np.array([_fuse_logits(logits[rows], method) for rows in studies])
    study_grades = grades[[rows[0] for rows in studies]]
    levels = {"clip": (compute_softmax(logits.numpy()), grades), "study": (study_probabilities, study_grades)}
    return [
        {"seed": training.seed, "method": method.value, "level": level}
        | compute_grading_metrics(probabilities, true_grades)
        | {"ideal_ece": compute_ideal_ece(probabilities)}
        for level, (probabilities, true_grades) in levels.items()
    ]


def _fuse_logits(logits: Tensor, method: TrainingMethod) -> Floats:
    """Fuse one study's clip logits as in the paper. A calibrator would hide the differences between methods."""
    return (
        compute_softmax(combine_opinions(logits).numpy())
        if method is TrainingMethod.TMC
        else compute_worst_case(compute_softmax(logits.numpy()))
    )


@torch.no_grad()
def _predict_logits(network: EchoNet, clips: ClipDataset, training: EchoTraining) -> Tensor:
    device = "cuda" if uses_cuda(training.hardware) else "cpu"
    network = network.to(device)
    batch_logits = []
    for rows in torch.arange(len(clips)).split(training.recipe.schedule.batch_size):
        pixels = torch.from_numpy(np.stack([clips[row][0] for row in rows.tolist()]))
        batch_logits.append(network(pixels.to(device).float())["logits"].cpu())
    return torch.cat(batch_logits)
