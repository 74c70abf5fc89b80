"""Calibrates a chest card on one site's scored images, and makes its thresholds hold at further sites."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.errors import DataError
from demur.schemas.model_card import ChestCalibration, ChestCard, DecisionRule
from demur.schemas.results import TRIAGE
from demur.tasks import gate
from demur.tasks.chest.decision import get_network_evidence, requires_complete_lungs
from demur.tasks.chest.screening import find_domain_violation
from demur.tasks.gate import RULED_OUT_BELOW
from demur_training.chest import recalibration
from demur_training.chest.calibration import (
    FLAG_FROM,
    NEVER_NORMAL_CAVEAT,
    calibrate_rules,
    compute_negative_threshold,
)
from demur_training.chest.calibration_cases import (
    MIN_CONCLUSIVE_PATIENTS,
    CalibrationCases,
    CalibrationTarget,
    VerdictRole,
)
from demur_training.chest.goals import CalibrationGoal
from demur_training.chest.scoring import ScoredChestSet, get_label_column, get_verdict_roles
from demur_training.chest.subgroups import Subgroups
from demur_training.datasets.cohort import get_case_weights
from demur_training.datasets.labels import MISSING

_BROADER_FINDINGS = {"consolidation": "lung_opacity"}  # each key is a kind of its value
_RATIO_FINDING = "cardiomegaly"
# A site that repeats earlier patients is fitted from scratch if it has this fraction of the earlier map's true cases.
_MIN_REFIT_FRACTION = 0.75


def calibrate_card(
    card: ChestCard,
    scored: ScoredChestSet,
    goal: CalibrationGoal | None,
    more_findings: tuple[str, ...] = (),
    *,
    from_scratch: bool = False,
) -> ChestCard:
    """Return `card` with rules fitted on `scored` alone, or with the paper's rule if `goal` is None.

    Each rule starts from the card's own, unless `from_scratch`. A verdict without labels keeps its previous rule.
    """
    site = scored.data.name
    roles = get_verdict_roles(card, more_findings)
    scored = _select_accepted(scored)
    names = [
        name
        for name in roles
        if (scored.get_labels([name]) >= 0).any() and (goal or roles[name] is VerdictRole.FINDING)
    ]
    rules = dict(card.calibration.rules) if card.calibration else {}
    subgroups = Subgroups.from_scores(card, scored)
    labels = scored.get_labels(names)
    domains = {}
    for name, column in zip(names, labels.T, strict=True):
        domains[name], is_in_domain = subgroups.compute_domain(
            name, column, rules.get(name), card.network.trained_views
        )
        column[~is_in_domain | (scored.is_partly_hidden & requires_complete_lungs(name))] = MISSING
    if goal is None:
        fitted = {name: _build_published_rule(card, name) for name in names}
    elif names:
        cases = _build_cases(card, scored, {name: roles[name] for name in names}, labels)
        has_priors = card.calibration and card.calibration.goal and not from_scratch
        fitted = _fit_rules(cases, domains, rules if has_priors else {}, scored.is_seen, goal)
    else:
        fitted = {}
    for name, rule in fitted.items():
        rules[name] = rule.replace_fields(calibrated_on=site, **domains[name])
        rules[name] = _add_broader_condition(name, rules[name], rule.calibration_positives, {*rules, *fitted})
    if goal and goal.sensitivity is None and TRIAGE in rules and rules[TRIAGE].negative_below:
        rules[TRIAGE] = _disable_normal(rules[TRIAGE])
    findings, flags = (
        {name: rules[name] for name in roles if name in rules and roles[name] is role}
        for role in (VerdictRole.FINDING, VerdictRole.FLAG)
    )
    if not findings:
        raise DataError(f"{site} has no label for any finding of this model: {', '.join(card.network.findings)}.")
    calibration = ChestCalibration(
        calibrated_on=site,
        findings=findings,
        flags=flags,
        triage=rules.get(TRIAGE),
        goal=goal.to_dict() if goal else {},
    )
    return card.replace_fields(calibration=calibration)


def restrict_to_sites(card: ChestCard, sites: tuple[ScoredChestSet, ...]) -> ChestCard:
    """Return `card` with each negative threshold lowered until its promise also holds at all `sites`."""
    calibration = card.calibration
    assert calibration is not None
    if not sites:
        return card
    rules = calibration.rules
    for site in map(_select_accepted, sites):
        rules = {name: _restrict_rule(name, rule, site, set(rules)) for name, rule in rules.items()}
    return card.replace_fields(
        calibration=calibration.replace_fields(
            findings={name: rules[name] for name in calibration.findings},
            triage=rules.get(TRIAGE),
            other_sites=[site.data.name for site in sites],
        )
    )


def _restrict_rule(name: str, rule: DecisionRule, site: ScoredChestSet, verdict_names: set[str]) -> DecisionRule:
    """Return `rule` with the lower of its own threshold and that of `site`.

    A site with too few true cases for a threshold contributes its lowest true case's probability.
    """
    labels = site.get_labels([name])[:, 0]
    if rule.missed is None or not (labels >= 0).any():
        return rule
    if name in site.unproven:
        caveat = f"It is never ruled out: at {site.data.name}, too few negative answers had an outcome."
        return rule.replace_fields(negative_below=0.0, missed=None, caveat=caveat)
    pairs = zip(site.scores, site.get_headers(), strict=True)
    is_outside = np.array([bool(find_domain_violation(rule, scores.screening, header)) for scores, header in pairs])
    labels[is_outside | (site.is_partly_hidden & requires_complete_lungs(name))] = MISSING
    probabilities = gate.compute_sigmoid(gate.compute_log_odds(site.stack_output("logits"), rule, site.get_ratios()))
    patients = site.data.rows["patient"].to_numpy(str)
    weights = get_case_weights(site.data.rows, [name])[:, 0]
    threshold = compute_negative_threshold(probabilities, labels, patients, rule.missed, weights)
    positive_count = len(set(patients[labels == 1]))
    restricted = rule.replace_fields(
        negative_below=min(rule.negative_below, threshold or probabilities[labels == 1].min(initial=1)),
        other_site_positives=rule.other_site_positives | {site.data.name: positive_count},
    )
    return _add_broader_condition(name, restricted, positive_count, verdict_names)


def _add_broader_condition(
    name: str, rule: DecisionRule, positive_count: int | None, verdict_names: set[str]
) -> DecisionRule:
    """Return `rule`, also requiring a low probability of the broader finding if a site has few true cases."""
    broader = _BROADER_FINDINGS.get(name)
    if broader in verdict_names and rule.missed and (positive_count or 0) < MIN_CONCLUSIVE_PATIENTS:
        return rule.replace_fields(negative_requires={broader: RULED_OUT_BELOW})
    return rule


def _select_accepted(scored: ScoredChestSet) -> ScoredChestSet:
    accepted = scored.select_rows(
        np.array([scores.screening.rejection_reason is None for scores in scored.scores], bool)
    )
    if not accepted.scores:
        raise DataError(f"The model accepts no image of {scored.data.name} as an upright frontal chest.")
    return accepted


def _fit_rules(
    cases: CalibrationCases,
    domains: dict[str, dict[str, Any]],
    previous_rules: dict[str, DecisionRule],
    is_seen: NDArray[np.bool_],
    goal: CalibrationGoal,
) -> dict[str, DecisionRule]:
    """Return the new rules by name. `domains` has a key for each target; a target that keeps its rule is omitted."""
    labels = cases.labels.copy()
    targets = list(cases.targets)
    kept_names = set()
    for index, (name, domain) in enumerate(domains.items()):
        target = targets[index]
        prior = previous_rules.get(name)
        if prior is None or prior.positive_from == 1:  # a rule that never answers has no usable map
            continue
        can_keep = _is_goal_met(prior, target, goal) and _is_domain_covered(prior, domain)
        site = cases
        if is_seen.any():
            # The prior's scores on its own patients are optimistic, so it and they are never used together.
            min_refit_count = _MIN_REFIT_FRACTION * recalibration.count_map_patients(prior)
            if not can_keep or cases.count_patients(index, 1) >= min_refit_count:
                continue
            labels[is_seen, index] = MISSING
            site = cases.select_rows(~is_seen)
        is_thin = min(site.count_patients(index, label) for label in (0, 1)) < MIN_CONCLUSIVE_PATIENTS
        holds = can_keep and is_thin and not recalibration.is_promise_contradicted(site, index, prior)
        targets[index] = replace(target, prior=prior, keeps_threshold=holds and prior.negative_below > 0)
        if holds and not (
            recalibration.is_probability_contradicted(site, index, prior)
            or recalibration.is_ranking_contradicted(site, index, prior)
        ):
            kept_names.add(name)
    rules = calibrate_rules(replace(cases, labels=labels, targets=targets), goal)
    return {name: rule for name, rule in zip(domains, rules, strict=True) if name not in kept_names}


def _is_goal_met(rule: DecisionRule, target: CalibrationTarget, goal: CalibrationGoal) -> bool:
    """Return whether `rule` already makes the promise that `goal` asks of `target`."""
    if target.role is VerdictRole.FLAG or (target.role is VerdictRole.TRIAGE and goal.sensitivity is None):
        return True
    if rule.missed is None or target.unproven:
        return False
    if target.role is VerdictRole.TRIAGE:
        return rule.missed <= round(1 - (goal.sensitivity or 0), 9)
    is_as_strict = rule.missed <= goal.missed and rule.positive_from >= goal.positive_from
    return is_as_strict and goal.coverage is None and goal.error is None


def _is_domain_covered(rule: DecisionRule, domain: dict[str, Any]) -> bool:
    """Return whether `rule` is valid for all views and ages of `domain`."""
    min_age, max_age = rule.age_years or (0, np.inf)
    youngest, oldest = domain["age_years"] or (0, np.inf)
    return set(domain["views"]) <= set(rule.views) and bool(min_age <= youngest and oldest <= max_age)


def _disable_normal(triage: DecisionRule) -> DecisionRule:
    return triage.replace_fields(
        negative_below=0.0,
        positive_from=max(triage.positive_from, FLAG_FROM),
        missed=None,
        error_bound=None,
        caveat=NEVER_NORMAL_CAVEAT,
    )


def _build_published_rule(card: ChestCard, name: str) -> DecisionRule:
    """Return the paper's rule: the sigmoid of the finding's logit with a threshold of 0.5, gated by its evidence."""
    weights = [float(label == name) for label in card.network.labels]
    return DecisionRule(weights=weights, bias=0, negative_below=0.5, positive_from=0.5)


def _build_cases(
    card: ChestCard, scored: ScoredChestSet, roles_by_name: dict[str, VerdictRole], labels: NDArray[np.int8]
) -> CalibrationCases:
    network = card.network
    evidence = None
    if "evidence" in network.outputs:
        network_output = scored.stack_output("evidence")
        evidence = np.stack([get_network_evidence(card, name, network_output) for name in roles_by_name], axis=1)
    logits = {label: index for index, label in enumerate(network.labels)}
    return CalibrationCases(
        logits=scored.stack_output("logits"),
        evidence=evidence,
        labels=labels,
        votes=scored.get_votes(list(roles_by_name)),
        patients=scored.data.rows["patient"].to_numpy(dtype=str),
        targets=[
            CalibrationTarget(
                role,
                logits.get(get_label_column(name)),
                network.get_evidence_index(name) is not None,
                name in scored.unproven,
                uses_ratio=name == _RATIO_FINDING,
            )
            for name, role in roles_by_name.items()
        ],
        sample_weights=get_case_weights(scored.data.rows, list(roles_by_name)),
        ratios=scored.get_ratios(),
    )
