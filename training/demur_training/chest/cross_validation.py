"""The verdicts at each site of a calibration or an evaluation: as served, or cross-validated by patient."""

from dataclasses import dataclass
from functools import cache

from demur.schemas.model_card import ChestCard
from demur_training.chest.card_calibration import calibrate_card, restrict_to_sites
from demur_training.chest.goals import CalibrationGoal
from demur_training.chest.metrics import VerdictArrays, compute_case_verdicts, compute_served_verdicts
from demur_training.chest.scoring import ScoredChestSet
from demur_training.datasets.splits import assign_patient_folds

FOLD_COUNT = 10


@dataclass(frozen=True)
class SiteVerdicts:
    scored: ScoredChestSet
    verdicts: VerdictArrays
    first_site_alone: VerdictArrays | None = None  # at a further site: with thresholds that ignore every further site


def serve_sites(card: ChestCard, scored: ScoredChestSet, tau: float) -> list[SiteVerdicts]:
    """Return the verdicts of `card` at `scored` and at each of its other sites."""
    return [SiteVerdicts(site, compute_served_verdicts(card, site, tau)) for site in (scored, *scored.other_sites)]


def cross_validate_sites(
    card: ChestCard, scored: ScoredChestSet, tau: float, *, from_scratch: bool
) -> list[SiteVerdicts]:
    """Return the verdicts at every site, each from a calibration for the goal of `card` that never saw its patient.

    Folds start from `scored.previous`, never from `card`, which may be fitted on these patients. A patient that the
    previous calibration saw is judged by a fit from scratch.
    """
    assert card.calibration is not None
    goal = CalibrationGoal.from_dict(card.calibration.goal)
    findings = tuple(card.calibration.findings)
    start = card.replace_fields(calibration=scored.previous or card.calibration)
    from_scratch = from_scratch or scored.previous is None
    sites = (scored, *scored.other_sites)
    site_folds = [assign_patient_folds(site.data.rows["patient"], FOLD_COUNT) for site in sites]

    @cache
    def fit_first_site(fold: int, ignores_previous: bool) -> ChestCard:
        training = scored.select_rows(site_folds[0] != fold)
        return calibrate_card(start, training, goal, findings, from_scratch=ignores_previous)

    @cache
    def fit_all_sites(fold: int, ignores_previous: bool) -> ChestCard:
        others = tuple(site.select_rows(folds != fold) for site, folds in zip(sites[1:], site_folds[1:], strict=True))
        return restrict_to_sites(fit_first_site(fold, ignores_previous), others)

    results = []
    for site, folds in zip(sites, site_folds, strict=True):
        keys = list(zip(folds.tolist(), (site.is_seen | from_scratch).tolist(), strict=True))
        verdicts = compute_case_verdicts(card, [fit_all_sites(*key) for key in keys], site, tau)
        alone = (
            None if site is scored else compute_case_verdicts(card, [fit_first_site(*key) for key in keys], site, tau)
        )
        results.append(SiteVerdicts(site, verdicts, alone))
    return results
