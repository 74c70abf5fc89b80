"""Builds the report of a chest bundle on a labelled set."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from demur.errors import DataError
from demur.labels.vocabulary import UNCERTAIN, normalise_name
from demur.schemas.model_card import ChestCalibration, ChestCard
from demur.schemas.results import ABSTAIN, TRIAGE, Reason
from demur.tasks.chest.decision import compute_finding_energy
from demur.tasks.chest.heat_maps import compute_heat_map
from demur.tasks.gate import GateOutcome
from demur_training.chest import metrics as verdict_metrics
from demur_training.chest import site_report
from demur_training.chest.calibration import CONFIDENCE
from demur_training.chest.cross_validation import FOLD_COUNT, SiteVerdicts
from demur_training.chest.metrics import VerdictArrays, measure_with_intervals
from demur_training.chest.scoring import ScoredChestSet, get_label_column, get_verdict_roles
from demur_training.chest.tables import FIVE_FINDINGS
from demur_training.datasets.labels import MISSING
from demur_training.datasets.tables import read_table
from demur_training.evaluation import layout
from demur_training.evaluation.decisions import (
    BinaryDecisions,
    LabelledDecisions,
    aggregate_cases,
    build_group_masks,
    classify_results,
)
from demur_training.evaluation.metrics import compute_fraction, round_metrics
from demur_training.evaluation.report import EvaluationReport

_LABELS = {1: "positive", 0: "negative", UNCERTAIN: "uncertain", MISSING: ""}
_TRIAGE_LABELS = {"positive": "abnormal", "negative": "normal"}
_CARD_METRICS = (
    *("data", "images", "patients", "tau", "cross_validated", "notes"),
    *("overall", "findings", "flags", "triage", "gate", "other_sites"),
)


def build_chest_report(
    card: ChestCard,
    sites: list[SiteVerdicts],
    *,
    tau: float,
    cross_validated: bool,
    boxes: Path | None = None,
) -> EvaluationReport:
    """Return the report on the first of `sites`, with sections for the others.

    Metrics over all findings include only those for which the table has labels.
    """
    assert card.calibration is not None
    calibration = card.calibration
    scored = sites[0].scored
    all_verdicts = sites[0].verdicts
    rows = scored.data.rows
    order = verdict_metrics.list_verdict_names(card)
    cases = aggregate_cases(rows)
    patients = cases["patient"].to_numpy(str)
    by_name = {name: all_verdicts[:, index] for index, name in enumerate(order)}
    names = [name for name in calibration.findings if get_label_column(name) in scored.data.labels]
    verdicts = all_verdicts[:, [order.index(name) for name in names]]

    promises = {
        name: verdict_metrics.check_false_negative_rate(calibration.rules.get(name), by_name[name], patients)
        for name in by_name
    }
    answers = _build_answers(calibration, cases, by_name, promises)

    def summarise_verdict(name: str) -> dict[str, Any]:
        return verdict_metrics.summarise_verdict(calibration, name, by_name[name], patients)

    refitted = None
    if cross_validated and calibration.goal and not {"coverage", "error"} & set(calibration.goal):
        refitted = verdict_metrics.apply_pooled_thresholds(card, all_verdicts, patients, tau)

    def summarise_findings(findings: Sequence[str]) -> dict[str, Any]:
        columns = (slice(None), [order.index(name) for name in findings])
        return _summarise_pooled(all_verdicts[columns], refitted and refitted[columns], patients)

    metrics: dict[str, Any] = {
        "data": scored.data.name,
        "images": len(rows),
        "patients": rows["patient"].nunique(),
        "tau": tau,
        "cross_validated": cross_validated,
        "notes": _build_notes(card, scored, by_name, cross_validated),
        **summarise_findings(names),
        "findings": {name: summarise_verdict(name) for name in calibration.findings},
        "flags": {name: summarise_verdict(name) for name in calibration.flags},
        "triage": summarise_verdict(TRIAGE),
        "groups": {
            group: {
                "images": int(members.sum()),
                **round_metrics(verdict_metrics.compute_overall_metrics(verdicts[members])),
            }
            for group, members in build_group_masks(cases).items()
        },
        "summary": answers.summarise(),
        "by_group": answers.compute_group_metrics(),
    }
    overall = {"all": metrics["overall"]}
    if set(FIVE_FINDINGS) < set(names):
        metrics["five_findings"] = summarise_findings(FIVE_FINDINGS)
        overall["CheXpert's five"] = metrics["five_findings"]["overall"]
    sections = [
        layout.render_metrics_table(
            "All findings",
            "Sensitivity is the fraction of true findings answered positive, and specificity that of absent ones "
            "answered negative, so an abstention counts against both. "
            "Resampling inflates ECE, so its interval can lie above its value.",
            overall,
        ),
        layout.render_metrics_table(
            "Each finding",
            "Coverage is the fraction of verdicts that are not abstentions. The promise is the largest fraction of "
            "true cases that may be answered negative. A p-value under 0.05 says that it was broken beyond chance.",
            {name: _select_table_metrics(metrics["findings"][name]) for name in names},
        ),
        layout.render_metrics_table(
            "Triage and flags",
            "For triage, positive is abnormal, and specificity is the fraction of normal radiographs that it clears.",
            {
                name: _select_table_metrics(entry)
                for name, entry in {TRIAGE: metrics["triage"], **metrics["flags"]}.items()
            },
        ),
        layout.render_metrics_table(
            "The evidential gate", "A forced answer is the likelier of positive and negative.", {"": metrics["gate"]}
        ),
        layout.render_metrics_table(
            "What each rule adds", "Readers split where at least a third of them dissent.", metrics["rules"]
        ),
        layout.render_metrics_table("All findings, by group", "Small groups give noisy estimates.", metrics["groups"]),
    ]
    if cross_validated and scored.previous and scored.previous is not calibration:
        metrics["changes"] = site_report.compare_with_previous(card, sites[0], tau)
        metrics["notes"] += site_report.describe_changes(metrics["changes"])
        sections.insert(0, site_report.render_changes(metrics["changes"]))
    metrics["other_sites"] = {site.scored.data.name: site_report.summarise_site(card, site) for site in sites[1:]}
    for site_name, summary in metrics["other_sites"].items():
        sections += site_report.render_site_sections(scored.data.name, site_name, summary)
    if boxes:
        metrics["heat_maps"] = _measure_box_hits(calibration, scored, boxes)
        sections.append(
            layout.render_metrics_table(
                "Heat maps", "Chance is the boxes' mean fraction of the image.", metrics["heat_maps"]
            )
        )
    return EvaluationReport(
        f"{card.name} on {scored.data.name}",
        metrics,
        sections + _draw_plots(names, compute_finding_energy(card, scored.studies.stack_output("logits")), verdicts)
        if names
        else sections,
        card_metrics={name: metrics[name] for name in _CARD_METRICS},
        expected_abstention={
            name: round(compute_fraction(by_name[name].outcome > GateOutcome.POSITIVE, by_name[name].weights), 4)
            for name in (*calibration.findings, TRIAGE)
        },
        decisions=answers,
    )


def _summarise_pooled(verdicts: VerdictArrays, refitted: VerdictArrays | None, patients: Any) -> dict[str, Any]:
    """Return the metrics over several findings. `refitted` has the same scores, with thresholds from all patients."""

    def summarise_rule(outcome: Callable[[VerdictArrays], Any], source: VerdictArrays = verdicts) -> dict[str, Any]:
        return measure_with_intervals(
            lambda sample: verdict_metrics.compute_rule_metrics(sample, outcome(sample)), source, patients
        )

    return {
        "overall": measure_with_intervals(verdict_metrics.compute_overall_metrics, verdicts, patients),
        "gate": measure_with_intervals(verdict_metrics.compute_gate_metrics, verdicts, patients),
        "rules": {
            "gate_and_thresholds": summarise_rule(lambda sample: sample.outcome),
            "thresholds_alone": summarise_rule(lambda sample: sample.outcome_ungated),
            "thresholds_alone_at_equal_coverage": summarise_rule(verdict_metrics.compute_outcomes_at_equal_coverage),
            "gate_alone": summarise_rule(
                lambda sample: np.where(
                    sample.outcome >= GateOutcome.LOW_EVIDENCE, sample.outcome, sample.probability >= 0.5
                )
            ),
            **(
                {"thresholds_from_all_patients": summarise_rule(lambda sample: sample.outcome, refitted)}
                if refitted
                else {}
            ),
        },
    }


def _select_table_metrics(metrics: dict[str, Any]) -> dict[str, Any]:
    """Return `metrics` without the entries that the first page states in sentences."""
    return {
        name: value
        for name, value in metrics.items()
        if not name.startswith(("more_", "promise_is", "promise_rate", "weighted"))
    }


def _build_answers(
    calibration: ChestCalibration, cases: pd.DataFrame, by_name: dict[str, VerdictArrays], promises: dict[str, Any]
) -> LabelledDecisions:
    def build_table(name: str, verdicts: VerdictArrays) -> pd.DataFrame:
        answered = verdicts.outcome <= GateOutcome.POSITIVE
        words = _TRIAGE_LABELS if name == TRIAGE else {}
        outcomes = np.array([item.name.lower() for item in GateOutcome])[verdicts.outcome]
        is_flag = name in calibration.flags  # a flag that is not raised is no abstention
        return pd.DataFrame(
            {
                "case": cases.index,
                "finding": name,
                "label": [words.get(_LABELS[label], _LABELS[label]) for label in verdicts.labels.tolist()],
                "decision": [
                    words.get(item, item) for item in np.where(answered, outcomes, "" if is_flag else ABSTAIN).tolist()
                ],
                "result": classify_results(answered, verdicts.labels >= 0, verdicts.outcome == verdicts.labels),
                "probability": verdicts.probability,
                "uncertainty": verdicts.uncertainty,
                "reason": np.select([answered | is_flag, verdicts.lost], ["", Reason.INCOMPLETE_STUDY.value], outcomes),
                "weight": verdicts.weights,
            }
        )

    labelled = {name: verdicts for name, verdicts in by_name.items() if (verdicts.labels != MISSING).any()}
    if not labelled:
        raise DataError(f"No label is for a verdict that this bundle gives: {', '.join(by_name)}.")
    findings = {
        name: BinaryDecisions(
            verdicts.labels,
            verdicts.outcome,
            verdicts.weights,
            promises[name],
            rules_out=name not in calibration.flags,
            unproven=bool(verdicts.unproven.any()),
            unknown_ppv=bool(verdicts.unknown_ppv.any()),
        )
        for name, verdicts in labelled.items()
    }
    return LabelledDecisions(
        cases, findings, pd.concat([build_table(*item) for item in labelled.items()], ignore_index=True)
    )


def _build_notes(
    card: ChestCard, scored: ScoredChestSet, by_name: dict[str, VerdictArrays], cross_validated: bool
) -> list[str]:
    assert card.calibration is not None
    calibration = card.calibration
    rows = scored.data.rows
    notes = [f"The studies have {len(rows):,} images. Intervals are 95%."]
    if cross_validated:
        notes.append(
            f"The calibration was fitted anew in each of {FOLD_COUNT} folds, "
            "and judged only patients that it had not seen."
        )
        notes += site_report.describe_seen_patients(scored)
    unlabelled = {
        name: rule.calibrated_on for name, rule in calibration.rules.items() if (by_name[name].labels < 0).all()
    }
    for source in dict.fromkeys(unlabelled.values()):
        names = ", ".join(name for name in unlabelled if unlabelled[name] == source)
        notes.append(f"There are no labels for {names}. Each keeps its calibration on {source}.")
    if unused := [
        name for name in get_verdict_roles(card) if name not in by_name and (scored.get_labels([name]) >= 0).any()
    ]:
        notes.append(f"The model gives no verdict for {', '.join(unused)}. `demur-train calibrate` adds one.")
    if flags := [name for name in calibration.flags if name not in unlabelled]:
        notes.append(f"A flag is raised or not, and never rules out. The flags are {', '.join(flags)}.")
    outside = np.all([by_name[name].outcome == GateOutcome.OUTSIDE_DOMAIN for name in calibration.findings], axis=0)
    if outside.any():
        notes.append(f"{outside.sum():,} of the studies lie outside the model's domain, and count as not answered.")
    if (by_name[TRIAGE].labels >= 0).any():
        notes.append("Triage asks whether the radiograph is abnormal in any way.")
    for name, rule in ((name, rule) for name, rule in calibration.rules.items() if name not in unlabelled):
        if rule.caveat:
            notes.append(f"{name}: {rule.caveat}")
        if rule.error_bound is not None:
            notes.append(
                f"{name}: with {CONFIDENCE:.0%} confidence, at most {rule.error_bound:.1%} of its answers are "
                "wrong on patients like these."
            )
        elif "error" in calibration.goal and name in calibration.findings:
            notes.append(
                f"{name}: the data support no bound of {calibration.goal['error']:.1%} on its error. "
                "Its thresholds are an estimate."
            )
    if (
        calibration.triage
        and calibration.triage.missed
        and (normal := by_name[TRIAGE][by_name[TRIAGE].labels == 0]).labels.size
    ):
        notes.append(
            f"{TRIAGE}: set to call at most {calibration.triage.missed * 100:g}% of abnormal studies normal, it clears "
            f"{np.sum(normal.outcome == GateOutcome.NEGATIVE):,} of {normal.labels.size:,} normal studies."
        )
    return notes


def _measure_box_hits(calibration: ChestCalibration, scored: ScoredChestSet, boxes: Path) -> dict[str, Any]:
    """Return the fraction of heat maps whose peak is inside the box that a reader drew, by finding."""
    table = read_table(boxes, {"file"})
    index_by_path = {Path(file).resolve(): index for index, file in enumerate(scored.data.rows["file"])}
    findings = table.get_text("finding").map(normalise_name).replace("effusion", "pleural_effusion")
    edges = np.stack([table.get_numbers(column) for column in ("x", "y", "width", "height")], axis=1)
    table.reject_rows(
        "file",
        ~np.asarray(((edges >= 0) & (edges <= 1)).all(axis=1)),
        "has a box that is not in fractions of the image",
    )
    hits = []
    for file, finding, (left, top, width, height) in zip(table.get_paths("file"), findings, edges, strict=True):
        image = index_by_path.get(Path(file).resolve())
        if image is not None and finding in calibration.rules:
            x, y = compute_heat_map(scored.scores[image], calibration.rules[finding]).peak
            hits.append((finding, left <= x <= left + width and top <= y <= top + height, width * height))
    hit_table = pd.DataFrame(hits, columns=["finding", "hit", "area"])
    return {
        str(name): {
            "boxes": len(group),
            **round_metrics({"peak_in_box": compute_fraction(group["hit"]), "chance": compute_fraction(group["area"])}),
        }
        for name, group in [*hit_table.groupby("finding"), ("all", hit_table)]
    }


def _draw_plots(names: list[str], energies: Any, verdicts: VerdictArrays) -> list[str]:
    curves, (risk, calibration) = layout.create_subplots(2)
    confusions, confusion_axes = layout.create_subplots(len(names))
    for index, name in enumerate(names):
        finding = verdicts[:, index]
        known = finding.known
        is_correct = (known.probability >= 0.5) == known.labels
        layout.draw_risk_coverage(risk, name, abs(known.probability - 0.5), is_correct, known.weights)
        layout.draw_reliability(calibration, name, known.probability, known.labels == 1, known.weights)
        counts = np.array(
            [np.bincount(finding.outcome[finding.labels == label].clip(max=2), minlength=3) for label in (0, 1)]
        )
        layout.draw_confusion(
            confusion_axes[index], name, counts, ["negative", "positive"], ["negative", "positive", "abstain"]
        )
    histogram, (axes,) = layout.create_subplots(1)
    abnormal = (verdicts.labels == 1).any(axis=1)
    axes.hist([energies[~abnormal], energies[abnormal]], bins=25, label=["no finding", "some finding"])
    axes.set(xlabel="energy score", ylabel="images")
    axes.legend()
    return [
        layout.render_plot("Risk against coverage, and reliability", curves),
        layout.render_plot("Confusion", confusions),
        layout.render_plot("Energy", histogram),
    ]
