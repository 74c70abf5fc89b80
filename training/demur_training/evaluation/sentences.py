"""The sentences of a report's first page, which the terminal prints too. Each takes the report's metrics."""

from typing import Any

_ALL_GRADES = "all grades"


def describe_verdict(metrics: dict[str, Any]) -> str:
    """Return the overall verdict. One broken promise at any site decides it."""
    checks = _get_checks(metrics["summary"])
    for site, summary in metrics.get("other_sites", {}).items():
        checks |= {f"{name} at {site}": check for name, check in _get_checks(summary).items()}
    if not checks:
        return "No verdict: the model's card makes no promise for these labels."
    statuses = [check["promise_is"] for check in checks.values()]
    if broken := [name.replace("_", " ") for name, check in checks.items() if check["promise_is"] == "broken"]:
        return f"Promise broken for {', '.join(broken)}."
    if set(statuses) == {"kept"}:
        return "Every promise is kept."
    kept_count = statuses.count("kept")
    return f"Not known yet: {kept_count} of {len(checks)} promises are shown to be kept, and none to be broken."


def describe_period(period: list[str] | None, report_date: str) -> str:
    """Describe the first and last study dates in `period`, and the date of the report."""
    studies = f"Studies from {period[0]} to {period[1]}." if period else "The studies have no dates."
    return f"{studies} Report of {report_date}."


def describe_counts(summary: dict[str, Any]) -> str:
    """Describe how many studies were evaluated, answered and wrong."""
    studies, any_count, all_count = (
        summary[f"studies{suffix}"] for suffix in ("", "_with_an_answer", "_with_every_answer")
    )
    answered = (
        f"for every finding in {all_count:,}, for some in {any_count - all_count:,}, "
        f"and for none in {studies - any_count:,}"
    )
    if summary["promise"] or len(summary["findings"]) == 1:
        answered = f"{all_count:,} of them"
    return (
        f"{studies:,} studies of {summary['patients']:,} patients were compared with their labels. "
        f"The model answered {answered}. What it does not answer goes to a reader. "
        f"Of its {summary['answers']:,} answers that have a definite label, {summary['wrong_answers']:,} "
        f"{'was' if summary['wrong_answers'] == 1 else 'were'} wrong."
    )


def describe_targets(metrics: dict[str, Any]) -> list[str]:
    """Return a sentence per error-rate target: one for a grading model, else one per finding and per further site."""
    summary = metrics["summary"]
    if promise := summary["promise"]:
        return [f"All grades: {_describe_target(promise, 'Wrong for', 'answered patients')}"]
    checks = _get_checks(summary)
    sentences = [f"{name}: {_describe_target(check, 'Missed', 'patients with it')}" for name, check in checks.items()]
    if others := [name for name in summary["findings"] if name not in checks]:
        sentences.append(f"The model's card makes no promise for {', '.join(others)}.")
    for site, site_summary in metrics.get("other_sites", {}).items():
        counts = [
            f"{name.replace('_', ' ')} {check['patients_missed']:,} of {check['patients_with_it']:,}"
            + (" (broken)" if check["promise_is"] == "broken" else "")
            for name, check in _get_checks(site_summary).items()
        ]
        sentences.append(f"Patients missed at {site}: {', '.join(counts) or 'no promise has labels there'}.")
    return sentences


def _get_checks(summary: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Return each result of `check_error_rate_target` in a site's `summary`, by what it tests."""
    if promise := summary.get("promise"):
        return {_ALL_GRADES: promise}
    return {name: metrics for name, metrics in summary["findings"].items() if "promise" in metrics}


def _describe_target(check: dict[str, Any], verb: str, population: str) -> str:
    """Describe a promise's status, with the rate that decided it. A rate that `GET /rates` withholds is omitted."""
    patient_count = check["patients_with_it"]
    observed = f"{verb} {check['patients_missed']:,} of {patient_count:,} patient{'' if patient_count == 1 else 's'}"
    if (rate := check["promise_rate"]) and check["promise_is"] != "not_validated":
        weighted = "weighted, " if check.get("weighted") else ""
        observed += f"; {weighted}{rate['value']:.1%} ({rate['low']:.1%} to {rate['high']:.1%})"
    observed += f" against a promise of {check['promise'] * 100:g}%."
    if check["promise_is"] == "not_validated":
        return f"not known, as too few studies have an outcome. {observed}"
    if check["promise_is"] != "open":
        return f"{check['promise_is']}. {observed}"
    if (additional_patients := check["more_patients_with_it"]) is None:
        return f"too close to call. {observed}"
    studies = f", or about {check['more_studies']:,} more studies" if check["more_studies"] else ""
    return f"not known yet. {observed} It would take {additional_patients:,} more {population}{studies}."


def describe_differences(comparison: dict[str, Any]) -> str:
    excluded_count = comparison["studies_of_only_one"]
    return (
        f"Against {comparison['bundle']}, on {comparison['studies']:,} studies: "
        f"{comparison['verdicts_that_differ']:,} verdicts "
        f"differ. In {comparison['only_this_is_wrong']:,} only this model is wrong, and in "
        f"{comparison['only_the_other_is_wrong']:,} only the other."
        + (f" {excluded_count:,} studies that only one of them has are left out." if excluded_count else "")
    )
