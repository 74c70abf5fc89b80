"""Decides whether a radiograph is inside the domain of a model: by its pixels, and by age and view."""

import math

from numpy.typing import ArrayLike

from demur.imaging.dicom.header import ImageHeader
from demur.imaging.radiograph.preprocessing import PreprocessedRadiograph, Radiograph
from demur.schemas.model_card import DecisionRule
from demur.schemas.screening import NOT_A_CHEST, ScreeningHeads, ScreeningResult

# A child of unknown age is accepted only if the model's age range starts at or below this.
_ANY_CHILD_MIN_AGE_YEARS = 5
_COLOUR_DETAIL = "The image is in colour, and does not look like an upright frontal chest radiograph."
_SCREENSHOT_DETAIL = "The image looks like a screenshot, with panels around the film. Send the film by itself."


def screen_radiograph(
    image: Radiograph, prepared: PreprocessedRadiograph, heads: ScreeningHeads, features: ArrayLike
) -> ScreeningResult:
    """Return the screening result from the preprocessing's own checks, or else from `heads` applied to `features`."""
    if image.is_coloured:
        return ScreeningResult(_COLOUR_DETAIL)
    if prepared.has_panels:
        return ScreeningResult(_SCREENSHOT_DETAIL)
    if prepared.is_featureless:
        return ScreeningResult(NOT_A_CHEST)
    return heads.screen(features)


def find_domain_violation(rule: DecisionRule, screening: ScreeningResult, header: ImageHeader) -> str | None:
    """Return why `rule` does not apply to an image, or None if it does.

    A valid age or view tag in `header` takes precedence over the estimate in `screening`.
    """
    if screening.rejection_reason:
        return screening.rejection_reason
    min_age, max_age = rule.age_years or (0, math.inf)
    if header.age_years is not None and not min_age <= int(header.age_years) <= max_age:
        return f"The patient's age is outside the range of this model, {min_age:g} to {max_age:g} years."
    if header.age_years is None and screening.is_child and min_age > _ANY_CHILD_MIN_AGE_YEARS:
        return f"No age is given, and the image looks like a child's. This model's range starts at {min_age:g} years."
    supported_views = f"this model judges the finding on {' and '.join(rule.views)} films only."
    if header.view and header.view not in rule.views:
        return f"The view is {header.view}; {supported_views}"
    if not header.view and screening.is_ap and "AP" not in rule.views:
        return f"No view is given, and the image looks like an AP film; {supported_views}"
    return None
