"""The learning curves in a training run's report."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from demur_training.evaluation import layout
from demur_training.evaluation.report import EvaluationReport


def add_learning_curves(report: EvaluationReport, metrics_files: Mapping[str, Path]) -> EvaluationReport:
    """Return `report` with a plot of the loss terms and the validation AUC of each fit's CSV file, by title."""
    figure = Figure(figsize=(11, 3 * len(metrics_files)), layout="constrained")
    axes_rows = figure.subplots(len(metrics_files), 2, squeeze=False)
    for (loss_axes, auc_axes), (title, path) in zip(axes_rows, metrics_files.items(), strict=True):
        metrics = pd.read_csv(path, index_col="epoch")
        for name, values in metrics.filter(like="loss/").items():
            loss_axes.plot(values, marker=".", label=str(name).removeprefix("loss/"))
        loss_axes.set(title=title, ylabel="training loss")
        loss_axes.legend()
        auc_axes.plot(metrics["validation_auc"], marker=".")
        auc_axes.set(title=title, ylabel="validation AUC")
        for axes in (loss_axes, auc_axes):
            axes.set_xlabel("epoch")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return replace(report, sections=[*report.sections, layout.render_plot("Learning curves", figure)])
