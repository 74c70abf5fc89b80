"""Turns the network outputs of radiographs into verdicts, and combines the verdicts of a study."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.imaging.dicom.header import ImageHeader
from demur.schemas.model_card import ChestCard, DecisionRule
from demur.schemas.results import (
    ABSTAIN,
    CardiothoracicRatio,
    ChestVerdicts,
    Decision,
    Flag,
    Location,
    Measurements,
    NotExcluded,
    Reason,
    Triage,
    TriageDecision,
    Verdict,
)
from demur.tasks import gate
from demur.tasks.chest.heat_maps import compute_heat_map, compute_log_odds_grid
from demur.tasks.chest.location import locate_finding
from demur.tasks.chest.scores import RadiographScores
from demur.tasks.chest.screening import find_domain_violation
from demur.tasks.gate import GateOutcome

_UNCALIBRATED_DETAIL = "This score is no probability until `demur-train calibrate` has run on images labelled for it."
_UNGATED_TAU = 1  # uncertainty never exceeds 1, so flags and triage are not gated
# Findings that can be ruled out with part of a lung hidden. Every other name, a site's own included, cannot.
_MEDIASTINAL_FINDINGS = frozenset({"cardiomegaly", "enlarged_cardiomediastinum", "hernia"})
_UNLOCATED_FINDINGS = _MEDIASTINAL_FINDINGS | {"abnormal", "fracture", "no_finding", "support_devices"}


def compute_verdicts(
    card: ChestCard, scores: RadiographScores, header: ImageHeader, tau: float, *, heat_maps: bool = False
) -> ChestVerdicts:
    """Return the findings, flags, triage and measurements of one radiograph."""
    measurements = _build_measurements(scores, header)
    abstention: dict[str, Any] = {"reason": Reason.NOT_CALIBRATED, "detail": _UNCALIBRATED_DETAIL}
    uncalibrated = dict.fromkeys(card.network.findings, Verdict(decision=Decision.ABSTAIN, **abstention))
    calibration = card.calibration
    if calibration is None:
        triage = Triage(decision=TriageDecision.ABSTAIN, **abstention)
        return ChestVerdicts(findings=uncalibrated, triage=triage, measurements=measurements)
    findings = {
        name: _build_verdict(card, name, rule, scores, header, tau, heat_maps)
        for name, rule in calibration.findings.items()
    }
    findings = {
        name: _check_required_findings(findings[name], rule, findings) for name, rule in calibration.findings.items()
    }
    flags = {}
    not_excluded = {}
    for name, rule in calibration.flags.items():
        verdict = _build_verdict(card, name, rule, scores, header, _UNGATED_TAU, heat_maps)
        if verdict.decision is Decision.POSITIVE and verdict.probability is not None:
            flags[name] = Flag(probability=verdict.probability, heat_map=verdict.heat_map, location=verdict.location)
        else:
            not_excluded[name] = NotExcluded(probability=verdict.probability)
    triage = _build_triage(calibration.triage, findings, bool(flags), scores, header)
    return ChestVerdicts(
        findings=uncalibrated | findings,
        flags=flags,
        not_excluded=not_excluded,
        triage=triage,
        measurements=measurements,
    )


def requires_complete_lungs(name: str) -> bool:
    """Return whether the finding `name` can be ruled out only with both lungs in view."""
    return name not in _MEDIASTINAL_FINDINGS


def get_network_evidence(card: ChestCard, name: str, evidence: NDArray[Any]) -> NDArray[Any]:
    """Select the finding `name` from `evidence`: (..., findings, 2) to (..., 2). Zero if the head lacks the finding."""
    row = card.network.get_evidence_index(name)
    return np.zeros_like(evidence[..., 0, :]) if row is None else evidence[..., row, :]


def compute_finding_energy(card: ChestCard, logits: NDArray[Any]) -> gate.Floats:
    """Return the energy score over the logits of the card's findings."""
    return gate.compute_energy(logits[..., [card.network.labels.index(name) for name in card.network.findings]])


def _build_measurements(scores: RadiographScores, header: ImageHeader) -> Measurements:
    ratio = scores.get_ratio(header)
    if ratio is None or scores.anatomy.ratio_lines is None:
        return Measurements()
    heart, thorax = np.round(scores.anatomy.ratio_lines, 4).tolist()
    return Measurements(cardiothoracic_ratio=CardiothoracicRatio(value=round(ratio, 3), heart=heart, thorax=thorax))


def _build_verdict(
    card: ChestCard,
    name: str,
    rule: DecisionRule,
    scores: RadiographScores,
    header: ImageHeader,
    tau: float,
    heat_maps: bool,
) -> Verdict:
    thresholds: dict[str, Any] = {"negative_below": rule.negative_below, "positive_from": rule.positive_from}
    if detail := find_domain_violation(rule, scores.screening, header):
        return Verdict(decision=Decision.ABSTAIN, reason=Reason.OUTSIDE_DOMAIN, detail=detail, **thresholds)
    ratio = scores.get_ratio(header)
    log_odds = float(gate.compute_log_odds(scores.outputs["logits"], rule, ratio))
    probability = float(gate.compute_sigmoid(log_odds))
    uncertainty = None
    if "evidence" in scores.outputs and (rule.evidence_layer or card.network.get_evidence_index(name) is not None):
        evidence = get_network_evidence(card, name, scores.outputs["evidence"])
        uncertainty = float(gate.compute_uncertainty(log_odds, evidence, rule.evidence_layer, rule.evidence_scale))
    decision, reason, detail = _apply_thresholds(probability, uncertainty or 0, rule, tau)
    hidden_detail = scores.anatomy.hidden_detail if requires_complete_lungs(name) else None
    if hidden_detail and decision is not Decision.POSITIVE:
        return Verdict(decision=Decision.ABSTAIN, reason=Reason.OUTSIDE_DOMAIN, detail=hidden_detail, **thresholds)
    has_maps = "maps" in scores.outputs
    location = None
    if decision is Decision.POSITIVE and has_maps and name not in _UNLOCATED_FINDINGS:
        location = _build_location(card, name, rule, scores, ratio)
    return Verdict(
        decision=decision,
        probability=probability,
        uncertainty=uncertainty,
        reason=reason,
        detail=detail,
        heat_map=compute_heat_map(scores, rule, ratio) if heat_maps and has_maps else None,
        location=location,
        **thresholds,
    )


def _build_location(
    card: ChestCard, name: str, rule: DecisionRule, scores: RadiographScores, ratio: float | None
) -> Location:
    grid = compute_log_odds_grid(scores, rule, ratio)
    activation_grid = grid  # a site's own finding has no class activation map
    if name in card.network.labels:
        weights = [float(label == name) for label in card.network.labels]
        activation_grid = compute_log_odds_grid(scores, rule.model_copy(update={"weights": weights}))
    return locate_finding(name, grid, activation_grid, scores.anatomy.thorax)


def _check_required_findings(verdict: Verdict, rule: DecisionRule, findings: dict[str, Verdict]) -> Verdict:
    """Return `verdict`, or an abstention in place of a negative that `rule.negative_requires` does not allow."""
    if verdict.decision is not Decision.NEGATIVE:
        return verdict
    for name, max_probability in rule.negative_requires.items():
        probability = findings[name].probability
        if probability is None or probability >= max_probability:
            detail = f"A negative also needs a probability of {name.replace('_', ' ')} below {max_probability:.3f}."
            abstention = {"decision": Decision.ABSTAIN, "reason": Reason.LOW_CONFIDENCE, "detail": detail}
            return verdict.model_copy(update=abstention)
    return verdict


def _apply_thresholds(
    probability: float, uncertainty: float, rule: DecisionRule, tau: float
) -> tuple[Decision, Reason | None, str | None]:
    """Return the decision and, for an abstention, its reason and detail."""
    match GateOutcome(int(gate.apply_gate(probability, uncertainty, rule, tau))):
        case GateOutcome.POSITIVE:
            return Decision.POSITIVE, None, None
        case GateOutcome.NEGATIVE:
            return Decision.NEGATIVE, None, None
        case GateOutcome.LOW_EVIDENCE:
            detail = f"The image gives too little evidence: uncertainty {uncertainty:.3f} is above tau, {tau:g}."
            return Decision.ABSTAIN, Reason.LOW_EVIDENCE, detail
        case GateOutcome.NOT_VALIDATED:
            return Decision.ABSTAIN, Reason.NOT_VALIDATED, rule.caveat or "The calibration cannot support an answer."
        case _:
            detail = (
                f"The probability, {probability:.3f}, is neither below {rule.negative_below:.3f} (negative) "
                f"nor at least {rule.positive_from:.3f} (positive)."
            )
            return Decision.ABSTAIN, Reason.LOW_CONFIDENCE, detail


def _build_triage(
    rule: DecisionRule | None,
    findings: dict[str, Verdict],
    has_flag: bool,
    scores: RadiographScores,
    header: ImageHeader,
) -> Triage:
    """Return abnormal if any finding is positive or any flag is raised, and otherwise apply `rule`.

    A radiograph of either frontal view can be abnormal. Normal needs a view in `rule.views`, and both lungs in view.
    """
    probability = None
    outside_detail = None
    if rule:
        outside_detail = find_domain_violation(
            rule.model_copy(update={"views": ["PA", "AP"]}), scores.screening, header
        )
        if not outside_detail:
            log_odds = gate.compute_log_odds(scores.outputs["logits"], rule, scores.get_ratio(header))
            probability = float(gate.compute_sigmoid(log_odds))
    elif all(verdict.reason is Reason.OUTSIDE_DOMAIN for verdict in findings.values()):
        outside_detail = next(iter(findings.values())).detail

    def make_abstention(reason: Reason, detail: str) -> Triage:
        return Triage(decision=TriageDecision.ABSTAIN, probability=probability, reason=reason, detail=detail)

    if has_flag or any(verdict.decision is Decision.POSITIVE for verdict in findings.values()):
        return Triage(decision=TriageDecision.ABNORMAL, probability=probability)
    if outside_detail:
        return make_abstention(Reason.OUTSIDE_DOMAIN, outside_detail)
    if rule is None or probability is None:
        detail = "No finding is positive, and this model was not calibrated to tell normal films from abnormal ones."
        return make_abstention(Reason.NOT_VALIDATED, detail)
    outcome = gate.apply_gate(probability, 0, rule, _UNGATED_TAU)
    if outcome == GateOutcome.POSITIVE:
        return Triage(decision=TriageDecision.ABNORMAL, probability=probability)
    if scores.anatomy.hidden_detail:
        return Triage(
            decision=TriageDecision.ABSTAIN, reason=Reason.OUTSIDE_DOMAIN, detail=scores.anatomy.hidden_detail
        )
    if outcome == GateOutcome.NEGATIVE and not find_domain_violation(rule, scores.screening, header):
        return Triage(decision=TriageDecision.NORMAL, probability=probability)
    if outcome in (GateOutcome.NEGATIVE, GateOutcome.NOT_VALIDATED) or (probability < 0.5 and rule.negative_below == 0):
        detail = rule.caveat or "The calibration saw too few films of this view to call one normal."
        return make_abstention(Reason.NOT_VALIDATED, detail)
    detail = f"The probability that the film is abnormal, {probability:.3f}, is too middling for an answer."
    return make_abstention(Reason.LOW_CONFIDENCE, detail)


def merge_radiograph_verdicts(radiographs: list[ChestVerdicts], incomplete_detail: str | None) -> ChestVerdicts:
    """Combine the answers of a study's `radiographs`: positive if any is, and negative only if all are.

    With `incomplete_detail`, negatives become abstentions. Each verdict keeps the heat map of the radiograph that
    decided it; with several radiographs, `HeatMap.film` is that one's index.
    """
    if len(radiographs) == 1 and not incomplete_detail:
        return radiographs[0]

    def set_heat_map_index[Answer: (Verdict, Flag)](answer: Answer, index: int) -> Answer:
        if answer.heat_map is None or len(radiographs) == 1:
            return answer
        return answer.model_copy(update={"heat_map": answer.heat_map.model_copy(update={"film": index})})

    findings = {}
    for name in radiographs[0].findings:
        verdicts = [
            set_heat_map_index(radiograph.findings[name], index) for index, radiograph in enumerate(radiographs)
        ]
        findings[name] = _merge_locations(_select_worst(verdicts, Decision.POSITIVE, incomplete_detail), verdicts)
    flags = {}
    for name in dict.fromkeys(name for radiograph in radiographs for name in radiograph.flags):
        raised = [
            set_heat_map_index(radiograph.flags[name], index)
            for index, radiograph in enumerate(radiographs)
            if name in radiograph.flags
        ]
        flags[name] = _merge_locations(max(raised, key=lambda flag: flag.probability), raised)
    triages = [radiograph.triage for radiograph in radiographs]
    triage = _select_worst(triages, TriageDecision.ABNORMAL, incomplete_detail)
    not_excluded = _merge_not_excluded(radiographs)
    return ChestVerdicts(
        findings=findings,
        flags=flags,
        not_excluded=not_excluded,
        triage=triage,
        measurements=_merge_measurements(radiographs),
    )


def _merge_locations[Answer: (Verdict, Flag)](selected: Answer, answers: list[Answer]) -> Answer:
    """Return `selected` without the side or zone that another of `answers` contradicts."""
    if selected.location is None:
        return selected
    locations = [answer.location for answer in answers if answer.location]
    contradicted = {
        field: None
        for field in ("side", "zone")
        if len({getattr(location, field) for location in locations} - {None}) > 1
    }
    return selected.model_copy(update={"location": selected.location.model_copy(update=contradicted)})


def _merge_measurements(radiographs: list[ChestVerdicts]) -> Measurements:
    """Return the largest cardiothoracic ratio. With several radiographs, its `film` is the measured one's index."""
    ratios = [
        ratio.model_copy(update={"film": index if len(radiographs) > 1 else None})
        for index, radiograph in enumerate(radiographs)
        if (ratio := radiograph.measurements.cardiothoracic_ratio)
    ]
    return Measurements(cardiothoracic_ratio=max(ratios, key=lambda ratio: ratio.value, default=None))


def _merge_not_excluded(radiographs: list[ChestVerdicts]) -> dict[str, NotExcluded]:
    """Return the rule-in-only findings that no radiograph flags, each with its highest probability."""
    return {
        name: max(
            (radiograph.not_excluded[name] for radiograph in radiographs),
            key=lambda entry: -1 if entry.probability is None else entry.probability,
        )
        for name in radiographs[0].not_excluded
        if all(name in radiograph.not_excluded for radiograph in radiographs)
    }


def _select_worst[Answer: (Verdict, Triage)](
    candidates: list[Answer], positive: Decision | TriageDecision, incomplete_detail: str | None
) -> Answer:
    """Return the worst of `candidates`: `positive`, then abstentions, then the highest probability."""

    def get_rank(answer: Answer) -> tuple[bool, bool, float, str]:
        return answer.decision is positive, bool(answer.reason), answer.probability or 0, answer.detail or ""

    worst = max(candidates, key=get_rank)
    if incomplete_detail and worst.decision is not positive and not worst.reason:
        abstention = {"decision": ABSTAIN, "reason": Reason.INCOMPLETE_STUDY, "detail": incomplete_detail}
        return worst.model_validate(worst.model_dump(include={"negative_below", "positive_from"}) | abstention)
    return worst
