"""Selects the clips that show the aortic valve, from the view classifier's probabilities and the declared view."""

from collections.abc import Mapping
from dataclasses import dataclass

from demur.schemas.options import EchoViews
from demur.schemas.results import ClipExclusionReason

_MIN_DECLARED_PROBABILITY = 0.2
MIN_VERIFIED_PROBABILITY = 0.5  # for an undeclared clip, and for one clip of a study that is answered normal
_PARASTERNAL_VIEWS = (EchoViews.PLAX.value, EchoViews.PSAX.value)


@dataclass(frozen=True)
class ViewSelection:
    view: str | None  # the view that the clip is graded as or, for an excluded clip, the likeliest one
    probability: float | None = None  # the classifier's, for `view`
    reason: ClipExclusionReason | None = None  # None if the clip is graded


def select_view(probabilities: Mapping[str, float], declared: EchoViews | None, is_other_organ: bool) -> ViewSelection:
    """Return the view of a clip, and whether it is graded. `probabilities` are the classifier's, by view.

    An undeclared clip must be PLAX, because the classifier's PSAX is a short axis at any level. It is not graded if
    `is_other_organ`: the classifier was not trained on a thyroid or a carotid, and may take one for a heart.
    """
    view = max(probabilities, key=probabilities.__getitem__)
    reason: ClipExclusionReason | None = ClipExclusionReason.OTHER_VIEW
    if declared:
        candidates = _PARASTERNAL_VIEWS if declared is EchoViews.PARASTERNAL else (declared.value,)
        if sum(probabilities[candidate] for candidate in candidates) >= _MIN_DECLARED_PROBABILITY:
            view = max(candidates, key=probabilities.__getitem__)
            reason = None
    elif view in _PARASTERNAL_VIEWS:
        is_verified = view == EchoViews.PLAX and probabilities[view] >= MIN_VERIFIED_PROBABILITY and not is_other_organ
        reason = None if is_verified else ClipExclusionReason.VIEW_UNVERIFIED
    return ViewSelection(view, probabilities[view], reason)
