"""Turns the clip results of a study into its grade or an abstention."""

from collections import Counter
from dataclasses import dataclass

import numpy as np

from demur.schemas.model_card import VIEW_NETWORK, EchoCard
from demur.schemas.options import EchoViews
from demur.schemas.results import ABSTAIN, ClipExclusionReason, ClipResult, Reason
from demur.tasks.echo import fusion
from demur.tasks.echo.views import MIN_VERIFIED_PROBABILITY
from demur.tasks.gate import Floats

ABSTENTION_DETAILS = {
    Reason.NO_CLINICAL_MODEL: (
        "This echo model was trained on simulated clips and never grades a real one. For a real grade, ask whoever "
        "runs this service to install the `train` extra and run `demur-train import panecho --out panecho`, which "
        "downloads 561 MB, then `demur serve --models chest --models panecho`."
    ),
    Reason.VIEW_UNVERIFIED: (
        "This model cannot tell other views from parasternal ones. "
        "Send only PLAX and PSAX clips, and declare them with views=parasternal."
    ),
    Reason.OUTSIDE_DOMAIN: "No clip looks like those that this model was trained on.",
    Reason.NO_USABLE_CLIPS: "No clip can be graded.",
    Reason.CONFLICTING_CLIPS: "Most clips look normal, but at least one clearly shows the most severe grade.",
    Reason.LOW_CONFIDENCE: "No grade is probable enough to be given as the answer.",
    Reason.NOT_CALIBRATED: (
        "This model's scores are no probabilities until `demur-train calibrate` has run on graded studies."
    ),
    Reason.NOT_VALIDATED: (
        "The clips look normal, but may not show the valve. This model has no view classifier, so "
        "it answers normal only for clips that are declared with views=parasternal."
    ),
}
_VIEW_REQUIRED_DETAIL = (
    "This model has a network for each view. Declare the clips with views=plax or views=psax, "
    "or put them into folders named PLAX and PSAX."
)
_NO_VERIFIED_PLAX_DETAIL = (
    "No clip is verified as a PLAX view of the heart. If a parasternal clip shows the aortic valve, "
    "send it by itself and declare it with views=plax or views=psax."
)
_OTHER_VIEWS_DETAIL = "No eligible clip shows PLAX or the declared view."
_WRONG_DECLARATION_DETAIL = "No clip shows the declared view. To grade the PLAX clips, declare no view."
_UNCONFIRMED_VIEW_DETAIL = (
    "The clips look normal, but may not show the valve: the view classifier gives the declared view "
    f"a probability under {MIN_VERIFIED_PROBABILITY} in each."
)


@dataclass(frozen=True)
class StudyGrade:
    """The fields of an `EchoResult` that hold the study's verdict."""

    severity: str = ABSTAIN
    reason: Reason | None = None
    detail: str | None = None
    confidence: float | None = None
    probabilities: dict[str, float] | None = None
    worst_case: dict[str, float] | None = None


def compute_study_grade(card: EchoCard, clips: list[ClipResult]) -> StudyGrade:
    """Return the verdict for a complete study with these `clips`."""
    network = card.network
    calibration = card.calibration
    if any(clip.reason is ClipExclusionReason.PAEDIATRIC for clip in clips):
        detail = (
            f"The tags indicate a fetus or a patient below this model's minimum age of {network.min_age_years:g} years."
        )
        return StudyGrade(reason=Reason.OUTSIDE_DOMAIN, detail=detail)
    if reason := _get_ungradable_reason(clips):
        return StudyGrade(reason=reason, detail=_describe_ungradable_study(card, clips, reason))
    used_clips = [clip for clip in clips if clip.used]
    if calibration:
        grading = fusion.fuse_calibrated(get_used_probabilities(used_clips), calibration, network.severe_from)
    else:
        groups = [used_clips]
        if network.view_outputs:
            views = {clip.view for clip in used_clips}
            groups = [[clip for clip in used_clips if clip.view == view] for view in views]
        grading = fusion.fuse_by_mean([get_used_probabilities(group) for group in groups], network.severe_from)
    reason = grading.abstention
    caveat = calibration.caveat if calibration else None
    is_normal = reason is None and grading.grade == 0
    if is_normal and not caveat:
        caveat = _get_view_caveat(card, used_clips)
    if caveat:
        reason = Reason.NOT_VALIDATED
    return StudyGrade(
        severity=ABSTAIN if reason else network.labels[grading.grade],
        reason=reason,
        detail=(caveat or ABSTENTION_DETAILS[reason]) if reason else None,
        confidence=float(grading.probabilities.max()),
        probabilities=map_to_grades(card, grading.probabilities),
        worst_case=map_to_grades(card, grading.worst_case),
    )


def get_used_probabilities(clips: list[ClipResult]) -> Floats:
    """Return the probabilities of the clips that have them, as (clips, grades)."""
    return np.array([list(clip.probabilities.values()) for clip in clips if clip.probabilities])


def map_to_grades(card: EchoCard, probabilities: Floats) -> dict[str, float]:
    """Return `probabilities` keyed by the card's grade names."""
    return dict(zip(card.network.labels, probabilities.tolist(), strict=True))


def _get_view_caveat(card: EchoCard, used_clips: list[ClipResult]) -> str | None:
    """Return why `used_clips` may all miss the valve, which would make them look normal, or None."""
    if view_probabilities := [clip.view_probability for clip in used_clips if clip.view_probability is not None]:
        return _UNCONFIRMED_VIEW_DETAIL if max(view_probabilities) < MIN_VERIFIED_PROBABILITY else None
    has_known_view = card.network.knows_views or any(clip.view for clip in used_clips)
    return None if has_known_view else ABSTENTION_DETAILS[Reason.NOT_VALIDATED]


def _describe_ungradable_study(card: EchoCard, clips: list[ClipResult], reason: Reason) -> str:
    """Return the detail of an abstention for `reason`, with the clips counted by view, or else by exclusion reason."""
    view_counts = Counter(clip.view for clip in clips if clip.view)
    detail = ABSTENTION_DETAILS[reason]
    if reason is Reason.VIEW_UNVERIFIED and VIEW_NETWORK in card.auxiliary:
        detail = _NO_VERIFIED_PLAX_DETAIL
    elif reason is Reason.VIEW_UNVERIFIED and card.network.view_outputs:
        detail = _VIEW_REQUIRED_DETAIL
    elif reason is Reason.NO_USABLE_CLIPS and view_counts:
        # A network with a view output can also reject an undeclared PLAX clip.
        is_misdeclared = EchoViews.PLAX in view_counts and not card.network.knows_views
        detail = _WRONG_DECLARATION_DETAIL if is_misdeclared else _OTHER_VIEWS_DETAIL
    reason_counts = Counter(clip.reason.value for clip in clips if clip.reason and not clip.view)
    if reason_counts and (view_counts or reason is Reason.NO_USABLE_CLIPS):
        detail += f" Excluded: {_format_counts(reason_counts)}."
    return f"{detail} Views found: {_format_counts(view_counts)}." if view_counts else detail


def _format_counts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in sorted(counts.items()))


def _get_ungradable_reason(clips: list[ClipResult]) -> Reason | None:
    """Return why `clips` cannot be fused into a grade, or None if they can."""
    clip_reasons = {clip.reason for clip in clips}
    if ClipExclusionReason.NO_CLINICAL_MODEL in clip_reasons:
        return Reason.NO_CLINICAL_MODEL
    if any(clip.used for clip in clips):
        return None
    study_reasons = (Reason.NOT_CALIBRATED, Reason.VIEW_UNVERIFIED, Reason.OUTSIDE_DOMAIN)
    return next(
        (reason for reason in study_reasons if ClipExclusionReason(reason) in clip_reasons), Reason.NO_USABLE_CLIPS
    )
