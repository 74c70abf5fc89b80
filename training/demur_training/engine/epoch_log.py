"""Per-epoch metrics, written to the terminal, a CSV file and TensorBoard."""

import math
from collections.abc import Callable
from pathlib import Path

from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from sklearn.metrics import roc_auc_score
from torch import Tensor

METRICS_FILE = "metrics.csv"  # CSVLogger's file name


class EpochLog:
    """Writes the metrics of one fit to `directory`. Create it in the first process only."""

    def __init__(
        self, directory: Path, title: str, completed_epochs: list[dict[str, float]], print_line: Callable[[str], None]
    ) -> None:
        self._print_line = print_line
        self._title = title
        self._csv = CSVLogger(directory, name="", version="")
        self._tensorboard = TensorBoardLogger(directory, name="", version="", default_hp_metric=False)
        # CSVLogger starts a new file, so a resumed run rewrites the epochs that its checkpoint holds.
        for metrics in completed_epochs:
            self._csv.log_metrics(dict(metrics), step=int(metrics["epoch"]))
        self._csv.save()

    def write(self, metrics: dict[str, float]) -> None:
        """Write one epoch's metrics and flush them, so that they can be read while training runs."""
        epoch = int(metrics["epoch"])
        values = {name: value for name, value in metrics.items() if name != "epoch"}
        self._csv.log_metrics(dict(metrics), step=epoch)
        self._csv.save()
        self._tensorboard.log_metrics(values, step=epoch)
        self._tensorboard.experiment.flush()
        summary = "  ".join(f"{name} {value:.4g}" for name, value in values.items())
        self._print_line(f"{self._title} epoch {epoch}: {summary}")

    def close(self) -> None:
        self._tensorboard.experiment.close()


def compute_mean_auc(scores: Tensor, labels: Tensor) -> float:
    """Return the mean AUC over the columns that have both classes, or NaN if none has.

    Both tensors are (samples, columns). A label is 1, 0, or negative to exclude the sample from that column.
    """
    aucs = []
    for column_scores, column_labels in zip(scores.T, labels.T, strict=True):
        is_definite = column_labels >= 0
        if len(column_labels[is_definite].unique()) == 2:
            aucs.append(roc_auc_score(column_labels[is_definite].numpy(), column_scores[is_definite].numpy()))
    return float(sum(aucs) / len(aucs)) if aucs else math.nan
