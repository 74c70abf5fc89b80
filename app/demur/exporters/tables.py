"""A prediction's rows as CSV, and as tables for a terminal."""

import csv
import io
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from demur.schemas.results import ABSTAIN, FlatVerdict, Location, Prediction, Priority
from demur.schemas.rows import ResultRow

DecisionCounts = dict[str, dict[str, int]]  # of rows, by finding and decision; under "", of skipped files by code

COLUMNS = ResultRow._fields
_NOT_EXCLUDED = "not excluded"
_PRIORITY_STYLES = {Priority.URGENT: "bold red", Priority.HIGH: "yellow"}


def format_csv(rows: Iterable[dict[str, Any]], columns: Sequence[str] = COLUMNS, *, header: bool = True) -> str:
    """Return `rows` as CSV text, with formulas escaped."""
    stream = io.StringIO()
    writer = csv.writer(stream, lineterminator="\n")
    writer.writerows([columns] if header else [])
    writer.writerows([escape_formula(row[column]) for column in columns] for row in rows)
    return stream.getvalue()


def escape_formula(cell: str | float | None) -> str | float | None:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    cell = cell.replace("\r", "\n")  # the csv module leaves a lone \r unquoted, where it would start a new row
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def print_tables(prediction: Prediction, console: Console) -> None:
    """Print the impression, the priority and a table for each result, then the skipped files."""
    for result in prediction.results:
        verdicts = list(result.iter_reported_verdicts())
        console.print(escape_terminal_text("; ".join(result.files)), style="underline")
        console.print(escape_terminal_text(result.impression), style="bold")
        console.print(Text(f"Priority: {result.priority}"), style=_PRIORITY_STYLES.get(result.priority))
        console.print(_build_verdict_table(verdicts))
        # For an abstention with no probability, the detail is the only explanation.
        unscored = [verdict for verdict in verdicts if verdict.probability is None and not verdict.is_not_excluded]
        for detail in dict.fromkeys(verdict.detail for verdict in unscored if verdict.detail):
            console.print(Text(detail))
        for file, reason in zip(result.files, result.list_exclusion_reasons(), strict=True):
            if reason and all(reason != verdict.reason for verdict in verdicts):
                console.print(escape_terminal_text(f"Left out {file}: {reason}"))
        console.print()
    for skipped in prediction.skipped:
        console.print(escape_terminal_text(f"Skipped {skipped.file}: {skipped.detail}"))


def _build_verdict_table(verdicts: list[FlatVerdict]) -> Table:
    """Return a row for each verdict. The last column has a positive's location or an abstention's reason."""
    last_heading = "reason or location" if any(verdict.location for verdict in verdicts) else "reason"
    table = Table("finding", "decision", "probability", "uncertainty", last_heading, box=None, padding=(0, 2, 0, 0))
    for verdict in verdicts:
        decision = _NOT_EXCLUDED if verdict.is_not_excluded else verdict.decision
        numbers = ("" if value is None else f"{value:.2f}" for value in (verdict.probability, verdict.uncertainty))
        location = verdict.location or Location()
        table.add_row(
            Text(verdict.finding),
            Text(decision, style="yellow" if verdict.decision == ABSTAIN else "bold"),
            *numbers,
            verdict.reason or " ".join(filter(None, (location.side, location.zone))),
        )
    return table


def count_decisions(rows: Iterable[dict[str, Any]], counts: DecisionCounts) -> None:
    """Add `rows` to `counts`. A finding that is not excluded does not count as an abstention."""
    for row in rows:
        decisions = counts.setdefault(row["finding"], {})
        name = _NOT_EXCLUDED if row["not_excluded"] else row["decision" if row["finding"] else "reason"]
        decisions[name] = decisions.get(name, 0) + 1


def print_summary(counts: DecisionCounts, output_path: Path, console: Console) -> None:
    """Print the row counts of a finished batch."""
    findings = {finding: decisions for finding, decisions in counts.items() if finding}
    table = Table("finding", "decisions", box=None, padding=(0, 2, 0, 0))
    for finding, decisions in findings.items():
        table.add_row(Text(finding), Text(_format_counts(decisions)))
    if findings:
        console.print(table)
    if skipped := counts.get(""):
        console.print(Text(f"Skipped files: {_format_counts(skipped)}"))
    console.print(
        escape_terminal_text(
            f"{output_path} is complete: {sum(sum(decisions.values()) for decisions in counts.values()):,} rows."
        )
    )


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items(), key=lambda pair: -pair[1]))


def escape_terminal_text(text: str) -> Text:
    """Return `text` with markup disabled and control characters replaced, for file names and tags."""
    return Text("".join(character if character.isprintable() else "?" for character in text))
