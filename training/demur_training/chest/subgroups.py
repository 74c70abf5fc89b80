"""Determines the views and ages for which a calibration validates a rule."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.schemas.model_card import ChestCard, DecisionRule
from demur.schemas.results import TRIAGE
from demur.schemas.screening import ScreeningHeads
from demur_training.chest.scoring import ScoredChestSet

_MIN_SUBGROUP_PATIENTS = 20  # with a finding, and as many without: the minimum for a second view or age group
_ADULT_YEARS = (18.0, 120.0)
# An AP radiograph magnifies the heart, so these verdicts need a calibration for each view.
_DEPENDS_ON_VIEW = ("cardiomegaly", "enlarged_cardiomediastinum", TRIAGE)


@dataclass(frozen=True)
class Subgroups:
    """Each image's view and age group. A rule is valid for the larger group, and for the other if large enough."""

    patients: NDArray[np.str_]
    views: NDArray[np.str_]  # from the table or the tags, else from the pixels; empty where neither can tell
    view_is_stated: NDArray[np.bool_]
    ages: NDArray[np.float64]
    children: NDArray[np.bool_]
    has_subgroup_heads: bool  # whether the model's screening has heads for AP radiographs and children

    @classmethod
    def from_scores(cls, card: ChestCard, scored: ScoredChestSet) -> Subgroups:
        rows = scored.data.rows
        screening = card.network.screening
        has_subgroup_heads = not isinstance(screening, ScreeningHeads) or screening.ap is not None
        stated = rows["view"].to_numpy(str)
        ages = rows["age"].to_numpy(np.float64)
        seen = [("AP" if scores.screening.is_ap else "PA") if has_subgroup_heads else "" for scores in scored.scores]
        children = np.where(
            np.isnan(ages), [scores.screening.is_child for scores in scored.scores], ages < _ADULT_YEARS[0]
        )
        patients = rows["patient"].to_numpy(str)
        return cls(patients, np.where(stated == "", seen, stated), stated != "", ages, children, has_subgroup_heads)

    def compute_domain(
        self, name: str, labels: NDArray[np.int8], previous: DecisionRule | None, trained_views: list[Any]
    ) -> tuple[dict[str, Any], NDArray[np.bool_]]:
        """Return a rule's `views` and `age_years`, and a mask of the images within them."""
        seen = self._list_validated_groups(
            {view: self.views == view for view in ("PA", "AP")}, self.view_is_stated, labels
        )
        known = previous.views if previous else trained_views
        # A table without views validates none, so the previous rule's views are kept.
        views = (seen or known or ["PA"]) if name in _DEPENDS_ON_VIEW else [*seen, *known] or ["PA", "AP"]
        ages = previous and previous.age_years
        stated = ~np.isnan(self.ages)
        in_ages = np.ones(len(labels), bool)
        if stated.any() or self.has_subgroup_heads:
            adults = ~self.children & (stated | self.has_subgroup_heads)
            groups = self._list_validated_groups({"adults": adults, "children": self.children}, stated, labels)
            ages = self._compute_age_range(groups) if groups else ages
            in_ages = np.where(self.children, "children" in groups, "adults" in groups or not groups)
        in_views = np.isin(self.views, [*views, ""]) | (name == TRIAGE)  # triage rules in on any view
        return {"views": sorted(set(views), reverse=True), "age_years": ages}, in_views & in_ages

    def _list_validated_groups(
        self, groups: dict[str, NDArray[np.bool_]], stated: NDArray[np.bool_], labels: Any
    ) -> list[str]:
        """Return the groups with enough patients.

        Images that only the screening heads assign to the smaller group do not count: they may be the heads' errors.
        """

        def count_patients(members: NDArray[np.bool_]) -> int:
            return len(set(self.patients[members]))

        sizes = {name: count_patients(members & (labels >= 0)) for name, members in groups.items()}
        larger = max(sizes, key=sizes.__getitem__)
        return [
            name
            for name, members in groups.items()
            if (name == larger and 2 * sizes[name] >= count_patients(labels >= 0))
            or min(count_patients(members & stated & (labels == label)) for label in (0, 1)) >= _MIN_SUBGROUP_PATIENTS
        ]

    def _compute_age_range(self, groups: list[str]) -> tuple[float, float]:
        """Return the age range in years. The youngest and oldest 5% of the children do not extend it."""
        if "children" not in groups:
            return _ADULT_YEARS
        ages = self.ages[self.ages < _ADULT_YEARS[0]]
        youngest, oldest = np.floor(np.quantile(ages, [0.05, 0.95])) if len(ages) else (0, _ADULT_YEARS[0] - 1)
        return float(youngest), _ADULT_YEARS[1] if "adults" in groups else float(oldest)
