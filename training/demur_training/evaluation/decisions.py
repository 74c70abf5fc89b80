"""A model's decisions with their labels, for any task: summary metrics, target checks and the list of cases."""

import math
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.errors import DataError
from demur.labels.vocabulary import UNCERTAIN
from demur.records.rates import Rate, WeightedCases
from demur.schemas.results import ABSTAIN, TRIAGE
from demur.tasks.gate import Floats, GateOutcome
from demur_training.evaluation.metrics import (
    Mask,
    MetricValues,
    bootstrap_intervals,
    compute_exact_interval,
    compute_fraction,
    round_metrics,
)

WRONG = "wrong"
ABSTAINED = "no answer"
RIGHT = "right"
UNLABELLED = "no definite label"
REPORTED_METRICS = ("coverage", "sensitivity", "specificity", "ppv", "npv", "false_negative_rate")
_RULE_IN_METRICS = ("sensitivity", "ppv")
_AGE_EDGES = (0, 18, 40, 60, 75, np.inf)
_AGE_BANDS = ("under 18", "18 to 39", "40 to 59", "60 to 74", "75 and over")
_MAX_PATIENTS = 10_000  # a target that needs more patients to decide is reported as too close to call
_MAX_SCANNERS = 12


def compute_decision_metrics(
    labels: NDArray[np.int8], outcome: NDArray[np.int_], weights: Floats | None = None
) -> MetricValues:
    """Return the decision metrics. An abstention lowers sensitivity and specificity, but is no false negative."""
    weights = np.ones(labels.shape) if weights is None else weights
    answered = outcome <= GateOutcome.POSITIVE.value
    definite = labels >= 0
    is_present = labels == 1
    positive = outcome == GateOutcome.POSITIVE.value
    negative = outcome == GateOutcome.NEGATIVE.value
    return {
        "coverage": compute_fraction(answered, weights),
        "selective_accuracy": compute_fraction(outcome == labels, weights, answered & definite),
        "sensitivity": compute_fraction(positive, weights, is_present),
        "specificity": compute_fraction(negative, weights, labels == 0),
        "ppv": compute_fraction(is_present[positive], weights[positive], definite[positive]),
        "npv": compute_fraction(~is_present[negative], weights[negative], definite[negative]),
        "false_negative_rate": compute_fraction(negative, weights, is_present),
        "uncertainty_recall": compute_fraction(~answered, weights, labels == UNCERTAIN),
    }


def withhold_unknown_metrics(metrics: MetricValues, *, unproven: bool, unknown_ppv: bool) -> MetricValues:
    """Return the decision `metrics` with NaN for those that too few outcomes support, as `GET /rates` does."""
    if not unproven:
        return metrics
    known_names = ("coverage",) if unknown_ppv else ("coverage", "ppv")
    return {name: value if name in known_names else np.nan for name, value in metrics.items()}


def apply_rate_intervals(
    metrics: dict[str, Any], labels: NDArray[np.int8], outcome: NDArray[np.int_], weights: Floats, patients: Any
) -> dict[str, Any]:
    """Return one finding's bootstrapped `metrics`, with the intervals of `GET /rates` for its decision metrics.

    A bootstrap of weighted cases is too narrow where a heavy stratum has shown no event. It is kept only for unweighted
    cases of which some share a patient, because the service's interval takes cases as independent.
    """
    if np.isin(weights, (0, 1)).all() and len(set(patients)) < len(patients):
        return metrics
    positive = outcome == GateOutcome.POSITIVE.value
    negative = outcome == GateOutcome.NEGATIVE.value
    present = labels == 1
    absent = labels == 0

    def collect_cases(has_decision: Mask, has_label: Mask) -> WeightedCases:
        return WeightedCases.from_weights(weights[has_decision & has_label], weights[has_decision].max(initial=1))

    rates = {
        "sensitivity": Rate(collect_cases(positive, present), collect_cases(~positive, present)),
        "specificity": Rate(collect_cases(negative, absent), collect_cases(~negative, absent)),
        "ppv": Rate(collect_cases(positive, present), collect_cases(positive, absent)),
        "npv": Rate(collect_cases(negative, absent), collect_cases(negative, present)),
        "false_negative_rate": Rate(collect_cases(negative, present), collect_cases(~negative, present)),
    }
    return metrics | {
        name: _describe_rate(rate)
        for name, rate in rates.items()
        if name in metrics and metrics[name]["value"] is not None
    }


def _describe_rate(rate: Rate) -> dict[str, Any]:
    low, high = rate.compute_interval()
    return round_metrics({"value": rate.value, "low": low, "high": high})


@dataclass(frozen=True)
class BinaryDecisions:
    """The decisions on one binary finding. Each array has one value per case."""

    labels: NDArray[np.int8]
    outcome: NDArray[np.int_]
    weights: Floats
    target_check: dict[str, Any]  # as `check_error_rate_target` gives it; empty if the card makes none
    rules_out: bool = True  # False for a rule-in-only finding
    unproven: bool = False  # as in `Cohort`
    unknown_ppv: bool = False

    def select_rows(self, rows: Any) -> BinaryDecisions:
        return replace(self, labels=self.labels[rows], outcome=self.outcome[rows], weights=self.weights[rows])

    def compute_metrics(self, rows: Any) -> MetricValues:
        metrics = compute_decision_metrics(self.labels[rows], self.outcome[rows], self.weights[rows])
        metrics = withhold_unknown_metrics(metrics, unproven=self.unproven, unknown_ppv=self.unknown_ppv)
        return {name: metrics[name] for name in (REPORTED_METRICS if self.rules_out else _RULE_IN_METRICS)}

    def measure_with_intervals(self, patients: Any) -> dict[str, Any]:
        metrics = bootstrap_intervals(self.compute_metrics, patients)
        return apply_rate_intervals(metrics, self.labels, self.outcome, self.weights, patients)


@dataclass(frozen=True)
class LabelledDecisions:
    """All decisions of one model on a labelled data set."""

    cases: pd.DataFrame  # as `aggregate_cases` gives them
    findings: dict[str, BinaryDecisions]  # those that have labels
    verdicts: pd.DataFrame  # case, finding, label, decision, result, probability, reason, weight, and a task's own
    target_check: dict[str, Any] = field(default_factory=dict)  # where the card makes one for all its answers

    def summarise(self) -> dict[str, Any]:
        """Return the counts, and each finding's metrics with their intervals."""
        patients = self.cases["patient"]
        verdicts = self.verdicts[self.verdicts["decision"] != ""]
        verdicts = verdicts[verdicts["finding"] != TRIAGE] if set(verdicts["finding"]) != {TRIAGE} else verdicts
        answered = (verdicts["decision"] != ABSTAIN).groupby(verdicts["case"])
        results = self.verdicts["result"]
        return {
            "studies": len(self.cases),
            "patients": patients.nunique(),
            "studies_with_an_answer": int(answered.any().sum()),
            "studies_with_every_answer": int(answered.all().sum()),
            "answers": int(results.isin([RIGHT, WRONG]).sum()),
            "wrong_answers": int((results == WRONG).sum()),
            "promise": self.target_check,
            "findings": {
                name: {
                    "positives": int((decisions.labels == 1).sum()),
                    **decisions.measure_with_intervals(patients),
                    **decisions.target_check,
                }
                for name, decisions in self.findings.items()
            },
        }

    def get_period(self) -> list[str] | None:
        """Return the first and the last study date, or None if no study has one."""
        dates = sorted(set(self.cases["study_date"]) - {""})
        return [dates[0], dates[-1]] if dates else None

    def compute_group_metrics(self) -> dict[str, Any]:
        """Return the metrics of each finding and subgroup, with exact intervals."""
        return {
            name: {
                group: {"studies": int(rows.sum()), "positives": int((decisions.labels[rows] == 1).sum())}
                | {
                    metric: compute_exact_interval(value, self.cases["patient"][rows].nunique())
                    for metric, value in decisions.compute_metrics(rows).items()
                }
                for group, rows in build_group_masks(self.cases).items()
            }
            for name, decisions in self.findings.items()
        }

    def list_verdicts(self) -> pd.DataFrame:
        """Return every verdict with its study's attributes. Errors come first, and false negatives first of all."""
        rank = self.verdicts["result"].map({WRONG: 0, ABSTAINED: 1, UNLABELLED: 2, RIGHT: 3})
        ruled_out = self.verdicts["decision"].isin(["negative", "normal", "none"])
        accessions = self.verdicts["case"].map(self.cases["accession"]).to_numpy(str)
        order = np.lexsort([accessions, ~ruled_out.to_numpy(), rank.to_numpy()])
        return _join_study_columns(self.verdicts.iloc[order], self.cases)


def aggregate_cases(rows: pd.DataFrame) -> pd.DataFrame:
    """Aggregate one row per file into one row per case, indexed by key in order of first appearance."""

    def join_distinct(values: pd.Series[str]) -> str:
        return " and ".join(sorted(set(values) - {""}))

    return rows.groupby("case", sort=False).agg(
        accession=("accession", "max"),
        study_uid=("study_uid", join_distinct),
        patient=("patient", "first"),
        complete=("complete", "all"),
        scanner=("scanner", join_distinct),
        view=("view", join_distinct),
        sex=("sex", "first"),
        age=("age", "first"),
        files=("file", "; ".join),
        study_date=("study_date", "max"),
    )


def build_group_masks(cases: pd.DataFrame) -> dict[str, NDArray[np.bool_]]:
    """Return a mask per subgroup by scanner, view, sex and age. Scanners beyond the 12 most common are pooled."""
    ages = pd.cut(cases["age"], _AGE_EDGES, right=False, labels=_AGE_BANDS).astype(object)
    common = cases["scanner"].isin(cases["scanner"].value_counts().index[:_MAX_SCANNERS])
    kinds = {"scanner": cases["scanner"].where(common, "(others)"), "view": cases["view"], "sex": cases["sex"]}
    return {
        f"{kind} {value}": members
        for kind, values in (*kinds.items(), ("age", ages))
        for value in (_AGE_BANDS if kind == "age" else sorted(set(values) - {""}))
        if (members := (values == value).to_numpy()).any()
    }


def check_error_rate_target(
    max_rate: float, eligible: Mask, is_error: Mask, at_risk: Mask, weights: Floats, patients: Any, *, unproven: bool
) -> dict[str, Any]:
    """Test that at most `max_rate` of the `eligible` cases are errors, with the one-sided tests of the service's rates.

    A patient counts once, as an error if any of their cases is one. With equal `weights` the test is the exact
    binomial one. `at_risk` are the cases whose decision could be an error.
    """
    cases = pd.DataFrame({"patient": patients, "is_error": is_error, "weight": weights})[eligible]
    worst = cases.sort_values(["is_error", "weight"]).drop_duplicates("patient", keep="last")
    errors = WeightedCases.from_weights(worst.loc[worst["is_error"], "weight"], weights[at_risk].max(initial=1))
    others = WeightedCases.from_weights(worst.loc[~worst["is_error"], "weight"], weights[~at_risk].max(initial=1))
    rate = Rate(errors, others, is_known=not unproven)
    count = len(worst)
    additional_patients = _count_additional_patients(rate, max_rate)
    return {
        "patients_with_it": count,
        "patients_missed": int(errors.count),
        **round_metrics({"promise": max_rate, "promise_p_value": rate.compute_p_value(max_rate)}),
        "promise_rate": _describe_rate(rate) if count and rate.is_known else None,
        "promise_is": rate.check_target(max_rate),
        **({"weighted": True} if (weights != 1).any() else {}),
        "more_patients_with_it": additional_patients,
        "more_studies": math.ceil(additional_patients * len(patients) / count)
        if count and additional_patients is not None
        else None,
    }


def _count_additional_patients(rate: Rate, max_rate: float) -> int | None:
    """Return how many more patients would decide `max_rate` if `rate` stayed as it is, or None if too many."""
    count = int(rate.case_count)
    sample = rate if count else replace(rate, non_events=rate.non_events.add_cases(1, 1))

    def is_conclusive(size: int) -> bool:
        factor = size / sample.case_count
        sides = (
            WeightedCases(factor * side.count, factor * side.total_weight, factor * side.variance, side.max_weight)
            for side in (sample.events, sample.non_events)
        )
        return Rate(next(sides), next(sides)).check_target(max_rate) != "open"

    sizes = range(max(count, 1), max(count, _MAX_PATIENTS) + 1)
    index = bisect_left(sizes, True, key=is_conclusive)
    return sizes[index] - count if index < len(sizes) else None


def classify_results(answered: Any, definite: Any, is_correct: Any) -> NDArray[np.str_]:
    """Classify each verdict as unlabelled, abstained, right or wrong."""
    return np.select([~definite, ~answered, is_correct], [UNLABELLED, ABSTAINED, RIGHT], WRONG)


def compare_models(this: LabelledDecisions, other: LabelledDecisions) -> tuple[dict[str, Any], pd.DataFrame]:
    """Return both models' metrics on their common cases, and the verdicts on which they differ.

    The bootstrap is paired: both models get the same resamples of patients.
    """
    common = this.cases.index.intersection(other.cases.index, sort=False)
    names = [name for name in this.findings if name in other.findings]
    if common.empty or not names:
        raise DataError("The two bundles share no labelled study and finding, so there is nothing to compare.")
    indices = [model.cases.index.get_indexer(common) for model in (this, other)]

    def compare_finding(name: str) -> dict[str, Any]:
        both = [side.findings[name].select_rows(index) for side, index in zip((this, other), indices, strict=True)]
        # The weights that fit the shared cases best are those of the model that has fewer others.
        both = [replace(decisions, weights=both[len(other.cases) < len(this.cases)].weights) for decisions in both]

        def compute_both(rows: Any) -> list[MetricValues]:
            return [decisions.compute_metrics(rows) for decisions in both]

        def compute_differences(rows: Any) -> MetricValues:
            these_metrics, other_metrics = compute_both(rows)
            return {
                metric: these_metrics[metric] - other_metrics[metric]
                for metric in these_metrics
                if metric in other_metrics
            }

        these_metrics, other_metrics = map(round_metrics, compute_both(slice(None)))
        return {
            metric: {"this": these_metrics[metric], "other": other_metrics[metric], "difference": difference}
            for metric, difference in bootstrap_intervals(
                compute_differences, this.cases["patient"].iloc[indices[0]]
            ).items()
        }

    other_verdicts = other.verdicts.drop(columns=["label", "weight"])
    pairs = this.verdicts.merge(other_verdicts, on=["case", "finding"], suffixes=("", "_of_other"))
    pairs = pairs[pairs["decision"] != pairs["decision_of_other"]]
    wrong = [pairs[column] == WRONG for column in ("result_of_other", "result")]
    comparison = {
        "studies": len(common),
        "studies_of_only_one": len(this.cases) + len(other.cases) - 2 * len(common),
        "verdicts_that_differ": len(pairs),
        "only_this_is_wrong": int((wrong[1] & ~wrong[0]).sum()),
        "only_the_other_is_wrong": int((wrong[0] & ~wrong[1]).sum()),
        "findings": {name: compare_finding(name) for name in names},
    }
    return comparison, _join_study_columns(pairs.iloc[np.lexsort([~mask for mask in wrong])], this.cases)


def _join_study_columns(verdicts: pd.DataFrame, cases: pd.DataFrame) -> pd.DataFrame:
    """Add each verdict's study attributes, without the patient id.

    A path often contains a patient id, so it is kept only for a study with neither an accession number nor a UID.
    """
    keys = ["accession", "study_uid"]
    cases = cases.assign(files=cases["files"].where((cases[keys] == "").all(axis=1), ""))
    columns = [*keys, *verdicts.columns.drop("case"), "scanner", "view", "sex", "age", "files"]
    return verdicts.join(cases, on="case")[columns]
