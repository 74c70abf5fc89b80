"""An evaluation report: JSON, one self-contained HTML page, and lists of cases as CSV.

Only the lists identify a study or a file.
"""

import json
from dataclasses import dataclass, field, replace
from datetime import date
from itertools import accumulate
from typing import Any

import pandas as pd

from demur.exporters.tables import format_csv
from demur_training.datasets.cohort import Cohort, UnmatchedItem
from demur_training.evaluation import layout, sentences
from demur_training.evaluation.decisions import REPORTED_METRICS, LabelledDecisions, compare_models

CASES_FILE = "cases.csv"
UNMATCHED_FILE = "unmatched.csv"
DIFFERENCES_FILE = "differences.csv"
LIST_FILES = (CASES_FILE, UNMATCHED_FILE, DIFFERENCES_FILE)
_HEADINGS = dict(zip(REPORTED_METRICS, ("Answered", "Sensitivity", "Specificity", "PPV", "NPV", "Missed"), strict=True))
_MAX_PRINTED_UNMATCHED = 5  # of each kind
_MAX_FIRST_PAGE_NOTE_CHARACTERS = 400


@dataclass(frozen=True)
class EvaluationReport:
    """The metrics of one evaluation, and their renderings."""

    title: str
    metrics: dict[str, Any]
    sections: list[str]  # HTML, for after the first page and the groups
    card_metrics: dict[str, Any]  # the metrics that the service shows to every caller
    expected_abstention: dict[str, float]
    decisions: LabelledDecisions
    lists: dict[str, pd.DataFrame] = field(default_factory=dict)  # besides that of the cases
    report_date: str = field(default_factory=lambda: date.today().isoformat())

    def add_cohort_summary(self, cohort: Cohort | None) -> EvaluationReport:
        """Return a copy with the notes and unmatched items of `cohort`."""
        if cohort is None:
            return self
        unmatched = pd.DataFrame(cohort.unmatched, columns=list(UnmatchedItem._fields))
        counts = {"unmatched": unmatched["kind"].value_counts(sort=False).to_dict()}
        lists = self.lists | ({UNMATCHED_FILE: unmatched} if len(unmatched) else {})
        return replace(self, metrics=self.metrics | counts, lists=lists).add_notes(*cohort.notes)

    def add_notes(self, *notes: str) -> EvaluationReport:
        return replace(self, metrics=self.metrics | {"notes": [*self.metrics["notes"], *notes]})

    def add_comparison(self, name: str, other: EvaluationReport) -> EvaluationReport:
        """Return a copy with a paired comparison against `other`, the report of the bundle `name`."""
        metrics, differences = compare_models(self.decisions, other.decisions)
        metrics = self.metrics | {"against": {"bundle": name, **metrics}}
        return replace(self, metrics=metrics, lists=self.lists | {DIFFERENCES_FILE: differences})

    def format_summary(self) -> str:
        """Return the first page as plain text for a terminal."""
        summary = self.metrics["summary"]
        headings = _select_summary_headings(summary)
        lines = [
            self.title,
            sentences.describe_verdict(self.metrics),
            self._describe_period(),
            sentences.describe_counts(summary),
            f"  {'Of the studies':<24}" + "".join(f"{name:>13}" for name in headings.values()),
        ]
        for name, metrics in summary["findings"].items():
            values = (metrics.get(metric, {}).get("value") for metric in headings)
            lines.append(
                f"  {name:<24}" + "".join(f"{'-' if value is None else format(value, '.1%'):>13}" for value in values)
            )
        lines += [*sentences.describe_targets(self.metrics), *self.metrics["notes"]]
        if UNMATCHED_FILE in self.lists:
            first = self.lists[UNMATCHED_FILE].groupby("kind").head(_MAX_PRINTED_UNMATCHED)
            lines += [f"  {kind}: {name}. {detail}" for kind, name, detail in first.to_numpy()]
        if "against" in self.metrics:
            lines.append(sentences.describe_differences(self.metrics["against"]))
        return "\n".join("".join(character if character.isprintable() else "?" for character in line) for line in lines)

    def _describe_period(self) -> str:
        return sentences.describe_period(self.decisions.get_period(), self.report_date)

    def render_files(self) -> dict[str, bytes]:
        """Return the files that identify no study, and so may be stored in a bundle."""
        summary = self.metrics["summary"]
        comparison = self.metrics.get("against")
        headings = _select_summary_headings(summary)
        notes, later_notes = _split_notes(self.metrics["notes"])
        page = layout.render_template(
            "report.html",
            title=self.title,
            verdict=sentences.describe_verdict(self.metrics),
            period=self._describe_period(),
            counts=sentences.describe_counts(summary),
            findings=_build_table_rows(summary["findings"], headings),
            targets=sentences.describe_targets(self.metrics),
            notes=notes,
            later_notes=later_notes,
            comparison=comparison and sentences.describe_differences(comparison),
            comparison_tables=comparison and _build_comparison_tables(comparison),
            group_tables={
                name: _build_table_rows(groups, _HEADINGS)
                for name, groups in self.metrics["by_group"].items()
                if groups
            },
            sections=self.sections,
        )
        heading = {
            "verdict": sentences.describe_verdict(self.metrics),
            "period": self.decisions.get_period(),
            "date": self.report_date,
        }
        return {
            "report.json": json.dumps(heading | self.metrics, indent=1).encode() + b"\n",
            "report.html": page.encode(),
        }

    def render_case_files(self) -> dict[str, bytes]:
        """Return the CSV lists, which identify studies. The byte-order mark makes Excel read them as UTF-8."""
        files = {}
        for name, table in {CASES_FILE: self.decisions.list_verdicts(), **self.lists}.items():
            rows: Any = table.round(4).astype(object).where(table.notna(), None).to_dict("records")
            files[name] = format_csv(rows, list(table.columns)).encode("utf-8-sig", "replace")
        return files


def _select_summary_headings(summary: dict[str, Any]) -> dict[str, str]:
    """Return the first table's columns. Where promises state the misses, by patient, it has no second count of them."""
    states_misses = any("promise" in metrics for metrics in summary["findings"].values())
    return {
        name: heading for name, heading in _HEADINGS.items() if not (states_misses and name == "false_negative_rate")
    }


def _build_table_row(metrics: dict[str, Any], headings: dict[str, str]) -> dict[str, Any]:
    counts = {"Studies": metrics.get("studies"), "Studies with\xa0it": metrics["positives"]}
    return {name: count for name, count in counts.items() if count is not None} | {
        heading: metrics.get(metric) for metric, heading in headings.items()
    }


def _build_table_rows(metrics_by_name: dict[str, Any], headings: dict[str, str]) -> dict[str, dict[str, Any]]:
    return {name: _build_table_row(metrics, headings) for name, metrics in metrics_by_name.items()}


def _split_notes(notes: list[str]) -> tuple[list[str], list[str]]:
    """Return the leading `notes` that fit on the first page, and the rest."""
    count = sum(length <= _MAX_FIRST_PAGE_NOTE_CHARACTERS for length in accumulate(map(len, notes)))
    return notes[:count], notes[count:]


def _build_comparison_tables(comparison: dict[str, Any]) -> dict[str, Any]:
    """Return a table per finding, with a row for each model and one for their difference."""
    titles = {"this": "This model", "other": "The other", "difference": "Difference"}
    return {
        finding: {
            title: {heading: metrics.get(name, {}).get(side) for name, heading in _HEADINGS.items()}
            for side, title in titles.items()
        }
        for finding, metrics in comparison["findings"].items()
    }
