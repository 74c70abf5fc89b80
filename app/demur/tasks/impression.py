"""A result's impression: its verdicts in plain clinical words.

It states an absence only if the study is complete and no finding abstained. It quotes no probability, and no file name.
"""

from collections.abc import Iterable

from demur.schemas.results import ABSTAIN, TRIAGE, FlatVerdict, Location, Reason, Result

_TERMS = {"edema": "pulmonary edema"}
PLEURAL_FINDINGS = ("pleural_effusion", "pneumothorax")  # reported by side alone
_INCOMPLETE = "Incomplete study: an image may be missing or unread."
# The prefix of the `detail` of an abstention for a cut or covered lung. The rest of it names the parts.
_HIDDEN_LUNG_PREFIX = "The lungs are not fully in view"
# Why nothing was answered. For any other reason, the model assessed the study and was unsure.
_UNASSESSED_CAUSES = {
    Reason.OUTSIDE_DOMAIN: "outside the model's scope",
    Reason.NO_CLINICAL_MODEL: "no clinical model is loaded",
    Reason.NOT_CALIBRATED: "the model is not calibrated",
    Reason.VIEW_UNVERIFIED: "the views are not verified",
    Reason.NO_USABLE_CLIPS: "no usable clip",
}


def build_impression(result: Result) -> str:
    """Return the positives, what needs a reader, the cardiothoracic ratio and what is not excluded, in that order."""
    verdicts = list(result.iter_reported_verdicts())
    triage = next((verdict for verdict in verdicts if verdict.finding == TRIAGE), None)
    findings = [verdict for verdict in verdicts if verdict is not triage and not verdict.is_not_excluded]
    positives = [verdict for verdict in findings if verdict.rules_in]
    abstentions = [verdict for verdict in findings if verdict.decision == ABSTAIN]
    sentences = []
    if positives:
        positives.sort(key=lambda verdict: verdict.finding != "pneumothorax")
        sentences.append(to_sentence_case(f"{'; '.join(map(describe_positive, positives))}."))
    elif triage and triage.rules_in:
        sentences.append("Abnormal radiograph, with no specific finding identified.")
    if not result.complete:
        sentences.append(_INCOMPLETE)
    if abstentions:
        sentences.extend(_list_hidden_lung_details(abstentions))
        sentences.append(_describe_abstentions(abstentions, is_total=len(abstentions) == len(findings)))
    elif not sentences:
        sentences.append(_describe_negatives(findings, triage))
    if ratio := result.get_cardiothoracic_ratio():
        sentences.append(f"Cardiothoracic ratio {ratio.value:.2f}.")
    if not_excluded := [verdict for verdict in verdicts if verdict.is_not_excluded]:
        sentences.append(f"Not excluded: {_join_terms(not_excluded)}.")
    return " ".join(sentences)


def describe_positive(verdict: FlatVerdict) -> str:
    """Return a positive finding with its grade or location, such as `right upper zone nodule`."""
    term = _get_term(verdict.finding)
    if verdict.grades:
        return f"{term} ({_get_term(verdict.decision)})"
    location = verdict.location or Location()
    zone = location.zone and verdict.finding not in PLEURAL_FINDINGS and f"{location.zone} zone"
    return " ".join(word for word in (location.side, zone, term) if word)


def _list_hidden_lung_details(abstentions: list[FlatVerdict]) -> list[str]:
    """Return each distinct `detail` of `abstentions` that names a cut or covered lung part."""
    details = dict.fromkeys(verdict.detail or "" for verdict in abstentions)
    return [detail for detail in details if detail.startswith(_HIDDEN_LUNG_PREFIX)]


def _describe_abstentions(abstentions: list[FlatVerdict], is_total: bool) -> str:
    """Return the sentence on `abstentions`. `is_total` is True if no finding was answered."""
    terms = _join_terms(abstentions)
    reasons = {verdict.reason for verdict in abstentions}
    if is_total and reasons <= _UNASSESSED_CAUSES.keys():
        cause = next(cause for reason, cause in _UNASSESSED_CAUSES.items() if reason in reasons)
        subject = f"{terms} not assessed" if len(abstentions) == 1 else "not assessed"
        return to_sentence_case(f"{subject}, needs a reader: {cause}.")
    if Reason.CONFLICTING_CLIPS in reasons:
        return f"Undetermined, needs a reader: {terms}, which at least one clip suggests."
    return f"Undetermined, needs a reader: {terms}."


def _describe_negatives(negatives: list[FlatVerdict], triage: FlatVerdict | None) -> str:
    """Return the sentence for a complete study whose findings are all negative."""
    if triage and triage.decision == ABSTAIN:
        return f"Undetermined whether normal, needs a reader; negative only for {_join_terms(negatives)}."
    return f"Negative for {_join_terms(negatives)}."


def _join_terms(verdicts: Iterable[FlatVerdict]) -> str:
    return ", ".join(_get_term(verdict.finding) for verdict in verdicts)


def _get_term(name: str) -> str:
    return _TERMS.get(name) or name.replace("_", " ")


def to_sentence_case(sentence: str) -> str:
    """Unlike `str.capitalize`, keep the case of the other letters, which may be an abbreviation."""
    return sentence[:1].upper() + sentence[1:]
