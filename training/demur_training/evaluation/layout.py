"""Renders the tables and plots of an HTML report."""

import base64
import io
import re
from collections.abc import Mapping
from functools import cache
from itertools import batched
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import NDArray

from demur.tasks.gate import Floats
from demur_training.evaluation.metrics import Mask, compute_reliability_curve, compute_risk_coverage

_MAX_COLUMNS = 6
_ACRONYMS = re.compile(r"\b(auc|auroc|aurc|ece|mae|npv|ppv)\b")


def render_template(template_name: str, **context: Any) -> str:
    """Render a file of templates/ with HTML autoescaping."""
    return _create_environment().get_template(template_name).render(context)


@cache
def _create_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters.update(label=_format_label, value=_format_value)
    return environment


def render_metrics_table(heading: str, explanation: str, columns: Mapping[str, Mapping[str, Any]]) -> str:
    """Render a section with a column per group and a row per metric. Columns beyond six continue in a new table."""
    tables = []
    for groups in batched(columns, _MAX_COLUMNS, strict=False):
        names = dict.fromkeys(name for group in groups for name, metric in columns[group].items() if _is_known(metric))
        tables.append({name: {group: columns[group].get(name) for group in groups} for name in names})
    return render_template("metrics_section.html", heading=heading, explanation=explanation, tables=tables)


def _is_known(metric: Any) -> bool:
    return (metric["value"] if isinstance(metric, dict) else metric) is not None


def _format_label(name: str) -> str:
    return _ACRONYMS.sub(lambda match: match[0].upper(), name.replace("_", " "))


def _format_value(value: str | float | None, number_format: str) -> str:
    if isinstance(value, str):
        return _format_label(value)
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,}" if isinstance(value, int) else number_format.format(value).replace("100.0%", "100%")


def create_subplots(count: int) -> tuple[Figure, list[Axes]]:
    """Return a figure with `count` axes, at most three to a row."""
    column_count = min(count, 3)
    row_count = -(-count // column_count)
    figure = Figure(
        figsize=(max(3.0, 11 / column_count if count > 1 else 5.5) * column_count, 3.6 * row_count),
        layout="constrained",
    )
    return figure, [figure.add_subplot(row_count, column_count, index + 1) for index in range(count)]


def render_plot(heading: str, figure: Figure) -> str:
    """Render a section with `figure` as an inline PNG."""
    stream = io.BytesIO()
    figure.savefig(stream, format="png", dpi=80, metadata={"Software": None})
    return render_template(
        "plot_section.html", heading=heading, png_base64=base64.b64encode(stream.getvalue()).decode()
    )


def draw_risk_coverage(axes: Axes, name: str, confidence: Floats, is_correct: Mask, weights: Floats) -> None:
    axes.plot(*compute_risk_coverage(confidence, is_correct, weights), label=_escape_plot_text(name))
    axes.set(xlabel="fraction answered", ylabel="error among answers", xlim=(0, 1))
    axes.legend()


def draw_reliability(axes: Axes, name: str, probabilities: Floats, truth: Mask, weights: Floats) -> None:
    predicted, observed, counts = compute_reliability_curve(probabilities, truth, weights)
    axes.axline((0, 0), slope=1, color="0.8", zorder=0)
    axes.scatter(predicted, observed, s=12 * counts**0.5, alpha=0.7, label=_escape_plot_text(name))
    axes.set(
        xlabel="stated probability (larger dots hold more cases)",
        ylabel="fraction that came true",
        xlim=(0, 1),
        ylim=(-0.03, 1.03),
    )


def draw_confidence(axes: Axes, name: str, confidence: Floats, is_correct: Mask) -> None:
    """Draw the confidence histograms of correct and incorrect cases, with a dotted line at each mean."""
    for label, values, colour in (("right", confidence[is_correct], "C0"), ("wrong", confidence[~is_correct], "C3")):
        if len(values):
            axes.hist(
                values, 20, range=(0, 1), density=True, alpha=0.45, color=colour, label=f"{label} ({len(values):,})"
            )
            axes.axvline(values.mean(), color=colour, linestyle=":")
    axes.set(title=_escape_plot_text(name), xlabel="confidence", ylabel="density", xlim=(0, 1))
    axes.legend(loc="upper left")


def draw_confusion(axes: Axes, name: str, counts: NDArray[Any], truths: list[str], answers: list[str]) -> None:
    axes.imshow(counts / counts.sum(axis=1, keepdims=True).clip(min=1), cmap="Blues", vmin=0, vmax=1.6)
    for row, line in enumerate(counts):
        for column, count in enumerate(line):
            axes.text(column, row, str(count), ha="center", va="center")
    axes.set_xticks(range(len(answers)), map(_escape_plot_text, answers))
    axes.set_yticks(range(len(truths)), map(_escape_plot_text, truths))
    axes.set(title=_escape_plot_text(name), xlabel="answer", ylabel="label")


def _escape_plot_text(name: str) -> str:
    """Format `name` as a label. Matplotlib would parse text between dollar signs as mathematics."""
    return name.replace("_", " ").replace("$", r"\$")
