"""The parts of a chest report that compare sites, and the calibration before and after a recalibration."""

from typing import Any

from demur.schemas.model_card import ChestCalibration, ChestCard, DecisionRule
from demur_training.chest import metrics
from demur_training.chest.cross_validation import SiteVerdicts
from demur_training.chest.metrics import VerdictArrays
from demur_training.chest.scoring import ScoredChestSet
from demur_training.chest.tables import FIVE_FINDINGS
from demur_training.evaluation import layout
from demur_training.evaluation.metrics import round_metrics

_COMPARED_METRICS = ("auc", "coverage", "sensitivity", "ppv", "npv", "false_negative_rate")
_TEST_METRICS = ("patients_with_it", "patients_missed", "promise_rate", "promise_p_value", "promise_is")
_UNCHANGED = "unchanged"


def summarise_site(card: ChestCard, site: SiteVerdicts) -> dict[str, Any]:
    """Return a further site's metrics for each labelled verdict, with intervals and the test of each promise."""
    assert card.calibration is not None
    calibration = card.calibration
    scored = site.scored
    patients = scored.studies.data.rows["patient"].to_numpy(str)
    order = metrics.list_verdict_names(card)
    names = _list_labelled_names(card, site.verdicts)

    summary: dict[str, Any] = {"studies": len(patients), "patients": len(set(patients)), "findings": {}}
    for name in names:
        verdicts = site.verdicts[:, order.index(name)]
        summary["findings"][name] = metrics.summarise_verdict(calibration, name, verdicts, patients)
    if set(FIVE_FINDINGS) <= set(names):
        five_findings = site.verdicts[:, [order.index(name) for name in FIVE_FINDINGS]]
        summary["five_findings"] = metrics.measure_with_intervals(
            metrics.compute_overall_metrics, five_findings, patients
        )
    if site.first_site_alone is not None:
        columns = {name: site.first_site_alone[:, order.index(name)] for name in names}
        summary["first_site_alone"] = {
            name: _measure_answers(verdicts) | check
            for name, verdicts in columns.items()
            if (check := metrics.check_false_negative_rate(calibration.rules.get(name), verdicts, patients))
        }
    return summary


def render_site_sections(first_site: str, name: str, summary: dict[str, Any]) -> list[str]:
    """Render the `summarise_site` result of the further site `name`."""
    columns = summary["findings"] | (
        {"CheXpert's five": summary["five_findings"]} if "five_findings" in summary else {}
    )
    explanation = f"The probabilities describe {first_site}, so they may be too high or too low here."
    sections = [layout.render_metrics_table(f"At {name}", explanation, _select_table_metrics(columns))]
    if alone := summary.get("first_site_alone"):
        heading = f"At {name}, with thresholds from {first_site} alone"
        explanation = "These are the metrics of a calibration without --also."
        sections.append(layout.render_metrics_table(heading, explanation, _select_table_metrics(alone)))
    return sections


def _select_table_metrics(columns: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
    names = ("positives", "mean_auc", *_COMPARED_METRICS, "selective_accuracy", *_TEST_METRICS)
    return {column: {name: values[name] for name in names if name in values} for column, values in columns.items()}


def compare_with_previous(card: ChestCard, site: SiteVerdicts, tau: float) -> dict[str, Any]:
    """Return each labelled verdict's change of rule, with its thresholds and metrics before and after.

    The metrics omit patients that the previous calibration saw, and so are absent if it saw all of them.
    """
    scored = site.scored
    assert card.calibration is not None
    assert scored.previous is not None
    previous_card = card.replace_fields(calibration=scored.previous)
    before = metrics.compute_case_verdicts(card, [previous_card] * len(scored.data), scored, tau)
    is_unseen = ~scored.studies.is_seen
    order = metrics.list_verdict_names(card)

    def describe_state(name: str, calibration: ChestCalibration, verdicts: VerdictArrays) -> dict[str, Any]:
        if (rule := calibration.rules.get(name)) is None:
            return {}
        thresholds = round_metrics({"negative_below": rule.negative_below, "positive_from": rule.positive_from})
        return thresholds | (_measure_answers(verdicts[is_unseen, order.index(name)]) if is_unseen.any() else {})

    return {
        name: {
            "change": _describe_change(scored.previous.rules.get(name), card.calibration.rules[name]),
            "before": describe_state(name, scored.previous, before),
            "after": describe_state(name, card.calibration, site.verdicts),
        }
        for name in _list_labelled_names(card, site.verdicts)
        if name in card.calibration.rules
    }


def _describe_change(before: DecisionRule | None, after: DecisionRule) -> str:
    if before and (before.weights, before.bias, before.calibrated_on) == (
        after.weights,
        after.bias,
        after.calibrated_on,
    ):
        return _UNCHANGED
    return "recalibrated" if after.prior_positives else "fitted from scratch"


def render_changes(changes: dict[str, Any]) -> str:
    """Render the `compare_with_previous` result."""
    columns = {
        name: {"rule": change["change"]}
        | {
            f"{metric} {state}": change[state].get(metric)
            for metric in ("negative_below", "positive_from", *_COMPARED_METRICS)
            for state in ("before", "after")
        }
        for name, change in changes.items()
    }
    explanation = "Before is the source bundle. After is cross-validated. Both omit the source's calibration patients."
    return layout.render_metrics_table("Before and after", explanation, columns)


def describe_changes(changes: dict[str, Any]) -> list[str]:
    """Return a sentence for each kind of change in the `compare_with_previous` result."""
    names_by_change: dict[str, list[str]] = {}
    for name, change in changes.items():
        names_by_change.setdefault(change["change"], []).append(name)
    reasons = {_UNCHANGED: ", as the site adds too few cases to replace or contradict them"}
    return [f"Rules {kind}{reasons.get(kind, '')}: {', '.join(names)}." for kind, names in names_by_change.items()]


def describe_seen_patients(scored: ScoredChestSet) -> list[str]:
    """Return a sentence on the patients that the source bundle was calibrated on, if there are any."""
    counts = " and ".join(
        f"{count:,} of the patients of {site.data.name}"
        for site in (scored, *scored.other_sites)
        if (count := site.data.rows.loc[site.is_seen, "patient"].nunique())
    )
    return [f"The source bundle was calibrated on {counts}, so fits from scratch judged those."] if counts else []


def _list_labelled_names(card: ChestCard, verdicts: VerdictArrays) -> list[str]:
    names = metrics.list_verdict_names(card)
    return [name for name, labels in zip(names, verdicts.labels.T, strict=True) if (labels >= 0).any()]


def _measure_answers(verdicts: VerdictArrays) -> dict[str, Any]:
    values = metrics.compute_finding_metrics(verdicts)
    return round_metrics({name: values[name] for name in _COMPARED_METRICS})
