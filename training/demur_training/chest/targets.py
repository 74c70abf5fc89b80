"""The training targets that are derived from a chest label table."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import logit

from demur.labels.vocabulary import UNCERTAIN
from demur_training.chest.probability_maps import fit_logit_map
from demur_training.datasets.labels import MISSING, UncertainPolicy

# A likelihood ratio in this range changes the odds of a finding too little to decide it.
_AMBIGUOUS_LIKELIHOOD_RATIOS = (0.8, 5.0)
_INVERSE_PENALTY = 0.03


@dataclass(frozen=True)
class ChestTargets:
    """What a chest network is trained and validated against."""

    labels: NDArray[np.int8]  # (samples, labels)
    evidence_labels: NDArray[np.int8]  # (samples, findings): the evidence head's targets
    prior_shifts: NDArray[np.float32]  # (samples, labels): added to the logits during training only
    is_low_resolution: NDArray[np.bool_]  # (samples,): the file is much smaller than the network's input
    validation_labels: NDArray[np.int8]  # (validation samples, findings)


@dataclass(frozen=True)
class SplitLogits:
    """A network's (samples, labels) logits on the training and validation images."""

    train: NDArray[np.float64]
    validation: NDArray[np.float64]


def apply_uncertain_policy(labels: NDArray[np.int8], policy: UncertainPolicy) -> NDArray[np.int8]:
    """Return `labels` with each uncertain label replaced as `policy` specifies."""
    value = {
        UncertainPolicy.KEEP: UNCERTAIN,
        UncertainPolicy.ZERO: 0,
        UncertainPolicy.ONE: 1,
        UncertainPolicy.IGNORE: MISSING,
    }[policy]
    return np.where(labels == UNCERTAIN, value, labels).astype(np.int8)


def derive_evidence_labels(
    labels: NDArray[np.int8], logits: SplitLogits, validation_labels: NDArray[np.int8]
) -> NDArray[np.int8]:
    """Return the (samples, findings) `labels`, with uncertain labels derived for each finding that has none.

    A logistic regression from all logits, fitted on the validation images, gives each training image a likelihood
    ratio. Images in the ambiguous range become uncertain. Images above it become positive, because noisy labels would
    leave the clearest cases with little evidence for either class, and the gate would abstain on them.
    A finding with only one class in `validation_labels` keeps its labels.
    """
    derived = labels.copy()
    low, high = np.log(_AMBIGUOUS_LIKELIHOOD_RATIOS)
    for index, (column, validation_column) in enumerate(zip(labels.T, validation_labels.T, strict=True)):
        definite_labels = validation_column[validation_column >= 0]
        if (column == UNCERTAIN).any() or len(np.unique(definite_labels)) < 2:
            continue
        weights, bias = fit_logit_map(logits.validation, validation_column, index, _INVERSE_PENALTY)
        log_ratios = logits.train @ weights + bias - logit(definite_labels.mean())
        derived[:, index] = np.select([log_ratios >= high, log_ratios > low], [1, UNCERTAIN], column)
    return derived


def compute_prior_shifts(labels: NDArray[np.int8], is_low_resolution: NDArray[np.bool_]) -> NDArray[np.float32]:
    """Return (samples, labels): the log odds in each image's resolution group minus those in the whole set."""

    def compute_log_odds(group: NDArray[np.int8]) -> NDArray[np.float64]:
        return np.asarray(logit(((group == 1).sum(0) + 0.5) / ((group >= 0).sum(0) + 1)))

    group_log_odds = np.where(
        is_low_resolution[:, None],
        compute_log_odds(labels[is_low_resolution]),
        compute_log_odds(labels[~is_low_resolution]),
    )
    return (group_log_odds - compute_log_odds(labels)).astype(np.float32)
