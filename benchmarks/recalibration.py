"""Measures how recalibrating on a small table affects other patients: `python -m benchmarks.recalibration`."""

from pathlib import Path
from typing import Annotated

import numpy as np
import pandas as pd
import typer

from demur.bundles.loading import load_bundle
from demur.labels.vocabulary import BlankPolicy
from demur.schemas.model_card import ChestCard
from demur.schemas.options import DEFAULT_TAU
from demur.tasks import gate
from demur_training.chest import metrics, scoring
from demur_training.chest.card_calibration import calibrate_card
from demur_training.chest.goals import CalibrationGoal
from demur_training.chest.scoring import ScoredChestSet
from demur_training.chest.task import ChestTrainingTask
from demur_training.evaluation.decisions import compute_decision_metrics
from demur_training.evaluation.metrics import compute_auc, compute_nan_mean
from demur_training.workflow import WorkflowOptions, open_temporary_task

MIN_STUDIES = 100
MAX_STUDIES = 150
METHODS = {"recalibrated": False, "from scratch": True}


def draw_site_table(scored: ScoredChestSet, rng: np.random.Generator) -> np.ndarray:
    """Return a mask of 100 to 150 images, made of whole patients."""
    sizes = scored.data.rows["patient"].value_counts().sort_index().sample(frac=1, random_state=rng)
    selected = sizes.index[sizes.cumsum() <= rng.integers(MIN_STUDIES + sizes.max(), MAX_STUDIES + 1)]
    return scored.data.rows["patient"].isin(selected).to_numpy()


def measure_card(card: ChestCard, scored: ScoredChestSet, is_judged: np.ndarray) -> dict[str, float]:
    """Return the mean AUC of all findings and flags, the findings' decision metrics, and counts of disabled rules.

    `is_judged` is (images, rules): the verdicts to score. Each rule's own two thresholds decide alone.
    """
    calibration = card.calibration
    rules = calibration.findings | calibration.flags
    logits = scored.stack_output("logits")
    ratios = scored.get_ratios()
    labels = scored.get_labels(list(rules))
    known = is_judged[:, : len(rules)] & (labels >= 0)
    probabilities = {
        name: gate.compute_sigmoid(gate.compute_log_odds(logits, rule, ratios)) for name, rule in rules.items()
    }
    aucs = [
        compute_auc(scores[mask], column[mask] == 1)
        for scores, column, mask in zip(probabilities.values(), labels.T, known.T, strict=True)
    ]
    outcomes = np.stack([gate.apply_gate(probabilities[name], 0, rule, 1) for name, rule in rules.items()], axis=1)
    known[:, len(calibration.findings) :] = False
    decisions = compute_decision_metrics(labels[known], outcomes[known])
    return {
        "mean_auc": compute_nan_mean(aucs),
        **{name: decisions[name] for name in ("coverage", "selective_accuracy", "false_negative_rate")},
        "never_answered": sum(rule.positive_from == 1 for rule in calibration.rules.values()),
        "never_negative": sum(rule.negative_below == 0 for rule in calibration.findings.values()),
    }


def measure_tables(card: ChestCard, site: ScoredChestSet, table_count: int) -> pd.DataFrame:
    """Return the metrics on the patients outside each random table of `site`, before and after each method."""
    rng = np.random.default_rng(0)
    is_scored = metrics.compute_served_verdicts(card, site, DEFAULT_TAU).is_scored
    rows = []
    for table in range(table_count):
        is_drawn = draw_site_table(site, rng)
        cards = {"before": card} | {
            method: calibrate_card(card, site.select_rows(is_drawn), CalibrationGoal(), from_scratch=from_scratch)
            for method, from_scratch in METHODS.items()
        }
        is_judged = is_scored & ~is_drawn[:, None]
        rows += [{"table": table, "method": method, **measure_card(cards[method], site, is_judged)} for method in cards]
    return pd.DataFrame(rows)


def print_results(results: pd.DataFrame) -> None:
    print(results.drop(columns="table").groupby("method", sort=False).mean().round(4).to_string())
    auc = results.pivot(index="table", columns="method", values="mean_auc")
    for method in METHODS:
        change = auc[method] - auc["before"]
        print(f"{method}: the mean AUC changes by {change.mean():+.4f} on average, and by {change.min():+.4f} at worst")


def main(
    first: Annotated[Path, typer.Argument(help="The label table that the starting calibration is fitted on.")],
    site: Annotated[Path, typer.Argument(help="Other patients' label table, from which the site tables are drawn.")],
    bundle: str = "chest",
    tables: int = 20,
) -> None:
    """Calibrate from scratch on FIRST, recalibrate on random tables of SITE, and score the rest of SITE.

    The network runs once on each image. Empty labels are ignored.
    """
    source = load_bundle(bundle)
    task = ChestTrainingTask()
    request = WorkflowOptions(blank=BlankPolicy.IGNORE)
    with open_temporary_task(source.card, source.networks, None) as served:
        first_scored, site_scored = (
            scoring.score_dataset(
                served, task.validate_dataset(source.card, task.read_dataset(source.card, path, request))
            )
            for path in (first, site)
        )
    card = calibrate_card(source.card, first_scored, CalibrationGoal(), from_scratch=True)
    print_results(measure_tables(card, site_scored, tables))


if __name__ == "__main__":
    typer.run(main)
