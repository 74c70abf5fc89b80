"""Fits the evidence head's last layer, which a calibration stores in each finding's rule."""

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from demur.labels.vocabulary import UNCERTAIN
from demur.schemas.model_card import EvidenceLayer
from demur.tasks import gate
from demur.tasks.gate import Floats
from demur_training.chest.calibration_cases import CalibrationCases
from demur_training.chest.goals import LAMBDA_UNC
from demur_training.datasets.labels import has_reader_disagreement

# The prior of a first fit: evidence grows with the log odds, and even odds are just above the gate's threshold.
_DEFAULT_LAYER = EvidenceLayer(weights=((-3, 0, 0), (3, 0, 0)), bias=(1, 1))
_DEFAULT_LAYER_PENALTY = 0.2
_EARLIER_LAYER_PENALTY = 2.0


def fit_evidence_layers(
    cases: CalibrationCases, log_odds: Floats, unusable_reasons: list[str | None]
) -> list[EvidenceLayer | None]:
    """Return each target's evidence layer, or None for flags and triage, which have no gate.

    Findings share a layer, because a rare finding has too few errors to fit its own.
    """
    layers: list[EvidenceLayer | None] = [None] * len(cases.targets)
    for has_evidence in (True, False) if cases.evidence is not None else ():
        group = [index for index in cases.findings if cases.targets[index].has_evidence is has_evidence]
        if group and cases.evidence is not None:
            usable = [index for index in group if not unusable_reasons[index]]
            inputs = gate.build_evidence_inputs(log_odds[:, usable], cases.evidence[:, usable])
            columns = cases.labels[:, usable], cases.votes[:, usable], cases.weights[:, usable]
            priors = filter(None, (cases.targets[index].prior for index in group))
            earlier_layer = next(filter(None, (prior.evidence_layer for prior in priors)), None)
            layer = fit_evidence_layer(inputs.reshape(-1, 3), *columns, earlier_layer)
            layers = [layer if index in group else other for index, other in enumerate(layers)]
    return layers


def fit_evidence_layer(
    inputs: Floats, labels: NDArray[np.int8], votes: Floats, weights: Floats, earlier_layer: EvidenceLayer | None = None
) -> EvidenceLayer:
    """Minimise Eq. 5. A label is uncertain if the table says so, readers disagree, or the likelier class is wrong.

    The parameters are shrunk toward `earlier_layer`, or without one toward a default.
    """
    prior_layer = earlier_layer or _DEFAULT_LAYER
    prior = np.column_stack([prior_layer.weights, prior_layer.bias]).ravel()
    penalty = _EARLIER_LAYER_PENALTY if earlier_layer else _DEFAULT_LAYER_PENALTY
    labels = labels.ravel()
    design = np.pad(inputs, ((0, 0), (0, 1)), constant_values=1)
    uncertain = (labels == UNCERTAIN) | (
        (labels >= 0) & (has_reader_disagreement(votes).ravel() | ((inputs[:, 0] >= 0) != labels))
    )
    one_hot = np.stack([labels == 0, labels == 1], axis=1) & ~uncertain[:, None]
    one_hot = one_hot * weights.reshape(-1, 1)
    uncertain = uncertain * weights.ravel()
    definite = one_hot.sum(axis=1)

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        activations = design @ parameters.reshape(2, -1).T
        prior_offset = parameters - prior
        alpha = np.logaddexp(0, activations) + 1
        strength = alpha.sum(axis=1)
        loss = special.digamma(strength) @ definite - (special.digamma(alpha) * one_hot).sum()
        strength_gradient = special.polygamma(1, strength) * definite + LAMBDA_UNC * uncertain
        activation_gradient = (strength_gradient[:, None] - special.polygamma(1, alpha) * one_hot) * special.expit(
            activations
        )
        total = loss + LAMBDA_UNC * strength @ uncertain + penalty * prior_offset @ prior_offset
        return float(total), (activation_gradient.T @ design).ravel() + 2 * penalty * prior_offset

    # Evidence for a class never falls as the log odds move toward it, or as the network's own evidence for it grows.
    unbounded = (None, None)
    non_negative = (0, None)
    zero = (0, 0)
    bounds = [(None, 0), non_negative, zero, unbounded, non_negative, zero, non_negative, unbounded]
    fitted = optimize.minimize(compute_loss_and_gradient, prior, jac=True, bounds=bounds).x.reshape(2, -1)
    return EvidenceLayer(weights=fitted[:, :-1].tolist(), bias=fitted[:, -1].tolist())
