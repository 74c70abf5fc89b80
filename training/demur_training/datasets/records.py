"""The service's records as a cohort.

Readers verify some studies more often than others, so `demur.records.weighting` weights each case.
"""

from collections import Counter, defaultdict
from collections.abc import Set
from functools import partial
from pathlib import Path
from typing import Any

from demur.errors import DataError
from demur.labels.vocabulary import FindingGrades
from demur.records import cases as records
from demur.records.rates import is_ruled_in
from demur.records.record import NOT_EXCLUDED
from demur.records.tiers import Tier
from demur.records.weighting import MIN_OUTCOMES, Stratum, StratumWeights
from demur.schemas.model_card import Card
from demur.schemas.results import ABSTAIN, TRIAGE, Decision, TriageDecision
from demur.tasks.base import FileInference
from demur_training.datasets.cohort import Cohort, CohortCase
from demur_training.datasets.pixel_fingerprints import truncate_digest


def read_records_cohort(
    location: str, card: Card, findings: FindingGrades, calibrated_on: Set[int] = frozenset()
) -> Cohort:
    """Read the store at `location`. Images that were sent separately are joined into their studies.

    Patients with a file whose fingerprint, or whose network input's, is in `calibrated_on` are excluded.
    """
    stored = records.read_cases(location, card)
    grouped = defaultdict[str, list[records.RecordedCase]](list)
    for case in stored.cases:
        grouped[case.study_key].append(case)
    studies = [_build_case(key, results, findings) for key, results in grouped.items()]
    if not any(study.labels for study in studies):
        raise DataError(f"None of the {len(studies):,} studies in {stored.name} has an outcome for {card.name}.")
    calibration_indices = [
        index for index, study in enumerate(studies) if any(_is_among(file, calibrated_on) for file in study.inferences)
    ]
    excluded_patients = {studies[index].patient for index in calibration_indices}
    end = max(calibration_indices, default=-1) + 1
    unseen = [study for study in studies if study.patient not in excluded_patients]
    cases = [study for study in unseen if study.labels]
    if not cases:
        raise DataError(
            f"The model is calibrated on every patient in {stored.name} that has an outcome. "
            "Record other patients, or evaluate with --cross-validate."
        )
    notes = [f"{len(cases):,} of {len(unseen):,} recorded studies have an outcome."]
    unproven = set()
    unknown_ppv = set()
    notes += (
        [f"{len(excluded_patients):,} patients that the model was calibrated on are left out."]
        if excluded_patients
        else []
    )
    for name in (name for name in findings if any(name in case.labels for case in cases)):
        negative = next(iter(findings[name]), TriageDecision.NORMAL if name == TRIAGE else Decision.NEGATIVE)
        strata = {key: _get_stratum(results, name, negative) for key, results in grouped.items()}
        # A calibration took the studies with outcomes and left those without, which later ones must not stand for.
        for period in (studies[:end], studies[end:]):
            weights = _compute_weights(period, name, strata)
            for study in (study for study in period if name in study.labels):
                study.weights[name] = weights.get_weight(strata[study.key])
        weights = _compute_weights(unseen, name, strata)
        if any(case.weights.get(name, 1) != 1 for case in cases):
            counts = ", ".join(
                f"{weights.count_outcomes(decision):,} of {weights.count_verdicts(decision):,} "
                f"{_format_decision(decision)}"
                for decision in sorted({strata[study.key].decision for study in unseen})
            )
            notes.append(f"{name}: weighted by decision and worklist tier, since there are outcomes for {counts}.")
        if cause := _describe_missing_outcomes(weights, negative):
            unproven.add(name)
            notes.append(
                f"{name}: {cause} Until then its sensitivity is unknown, and it is not validated for ruling out."
            )
        if weights.has_sparse_tier(partial(is_ruled_in, negative_decision=negative)):
            unknown_ppv.add(name)
    # A card's name for its data is shown to every caller, so it is no database's address.
    cohort_name = "records" if "://" in location else Path(location).stem
    return Cohort.from_cases(cohort_name, cases, (), notes, frozenset(unproven), frozenset(unknown_ppv))


def _format_decision(decision: str) -> str:
    return "unflagged" if decision == NOT_EXCLUDED else decision.replace("_", " ")


def _is_among(file: FileInference[Any], fingerprints: Set[int]) -> bool:
    return file.fingerprint in fingerprints or bool(file.digest and truncate_digest(file.digest) in fingerprints)


def _build_case(key: str, results: list[records.RecordedCase], findings: FindingGrades) -> CohortCase:
    readings = [reading for result in results for reading in result.readings]
    labels = {name: label for result in results for name, label in result.labels.items() if name in findings}
    return CohortCase(key, results[0].patient, readings, labels, all(result.complete for result in results))


def _compute_weights(studies: list[CohortCase], finding: str, strata: dict[str, Stratum]) -> StratumWeights:
    sizes = Counter(strata[study.key] for study in studies)
    return StratumWeights(sizes, Counter(strata[study.key] for study in studies if finding in study.labels))


def _describe_missing_outcomes(weights: StratumWeights, negative: str) -> str | None:
    """Return why the outcomes cannot show what is missed, or None if they can."""
    if decision := next(filter(weights.has_too_few_outcomes, (negative, NOT_EXCLUDED)), None):
        return (
            f"too few {_format_decision(decision)} answers have an outcome to show what is missed. It takes "
            f"{MIN_OUTCOMES}, or all of them."
        )
    if weights.too_few_tiers:
        return (
            f"too few studies have an outcome in the worklist tiers {', '.join(weights.too_few_tiers)}. It takes "
            f"{MIN_OUTCOMES} in each, or half, whatever their decision."
        )
    return None


def _get_stratum(study: list[records.RecordedCase], finding: str, negative: str) -> Stratum:
    """Return the study's first worklist tier, and the most severe decision that the caller received for `finding`."""
    decisions = (case.served_decisions.get(finding, NOT_EXCLUDED) for case in study)
    worst_decision = max(
        decisions,
        key=lambda decision: (is_ruled_in(decision, negative), decision == ABSTAIN, decision),
    )
    return Stratum(min((case.tier for case in study), key=list(Tier).index), worst_decision)
