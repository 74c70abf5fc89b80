"""Writes the pseudo-labels as a CSV table, for reviewing the labels that were hardest to learn."""

from pathlib import Path

import numpy as np
import pandas as pd

from demur.exporters.tables import escape_formula
from demur.tasks.gate import Floats
from demur_training.echo.tables import EchoSet

REVIEW_FILE = "pseudo_labels.csv"


def write_review(path: Path, train: EchoSet, pseudo_labels: Floats) -> None:
    """Write one row per graded clip, by descending difficulty: the pseudo-label's probability of the other grades."""
    rows = train.rows[train.graded]
    probabilities = pseudo_labels[train.graded]
    grades = rows["grade"].to_numpy()
    names = np.array(train.classes)
    table = pd.DataFrame(
        {
            "file": rows["file"],
            "label": names[grades],
            "likeliest": names[probabilities.argmax(axis=1)],
            "difficulty": 1 - probabilities[np.arange(len(probabilities)), grades],
            **{f"p_{name}": column for name, column in zip(train.classes, probabilities.T, strict=True)},
        }
    )
    table = table.sort_values("difficulty", ascending=False, kind="stable")
    # Without the byte-order mark, Excel misreads file names that are not ASCII.
    table.map(escape_formula).to_csv(path, index=False, float_format="%.4f", encoding="utf-8-sig")
