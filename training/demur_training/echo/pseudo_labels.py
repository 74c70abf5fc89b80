"""Pseudo-labels that encode each sample's difficulty, from a first round's dynamics: RT4U, Pseudo-T and Pseudo-D."""

from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.optimize import minimize, minimize_scalar
from torch import Tensor

from demur.tasks.echo.fusion import compute_softmax
from demur.tasks.gate import Floats
from demur_training.engine.dynamics import TrainingDynamics

type PseudoLabelMethod = Literal["rt4u", "pseudo-t", "pseudo-d"]

_LAMBDA_BIAS = 1.0  # Section 4.3
_LAMBDA_OFF_DIAGONAL = 1.0
_GAMMA_RANGE = (0.01, 20.0)  # Eq. 4 has no minimum if the validation predictions are all right or all wrong


def compute_pseudo_labels(
    train: TrainingDynamics,
    validation: TrainingDynamics | None = None,
    validation_labels: Tensor | None = None,
    *,
    method: PseudoLabelMethod = "pseudo-d",
) -> Tensor:
    """Return soft labels for a second round of training, from the dynamics of a first round on the hard labels.

    Pseudo-T and Pseudo-D calibrate the mean logits on the validation set. Unlike in the paper, each class has the
    same total weight in that fit, so that the labels do not undo a class-balanced first round.

    Args:
        train: The dynamics of the training set.
        validation: The dynamics of the validation set, from the same round. RT4U does not use it.
        validation_labels: (validation samples,) class indices. A sample with a negative label is ignored.
        method: "rt4u" averages the probabilities (Eq. 1). "pseudo-t" scales the mean logits by one temperature (Eq. 3
            and 4). "pseudo-d" applies Dirichlet calibration to them (Eq. 5 and 6).

    Returns:
        (training samples, classes) float32 probabilities on the CPU, for use as the target of `cross_entropy`.

    Raises:
        ValueError: If `method` is unknown, a sample was never recorded, or the validation arguments that the method
            needs are missing or inconsistent.
    """
    if method not in ("rt4u", "pseudo-t", "pseudo-d"):
        raise ValueError(f"method must be 'rt4u', 'pseudo-t' or 'pseudo-d', not {method!r}.")
    train_logits = _get_mean_logits(train, "train")
    if method == "rt4u":
        return train.mean_probabilities.cpu()
    if validation is None or validation_labels is None:
        raise ValueError(f"method {method!r} requires validation and validation_labels.")
    logits = _get_mean_logits(validation, "validation")
    labels = validation_labels.cpu().numpy()
    if labels.shape != (len(logits),) or not 0 <= labels.max() < train.class_count:
        raise ValueError(
            f"validation_labels must hold {len(logits)} class indices below {train.class_count}, "
            f"but has the shape {labels.shape} and the maximum {labels.max()}."
        )
    is_labelled = labels >= 0
    if method == "pseudo-t":
        calibrated = fit_temperature(logits[is_labelled], labels[is_labelled]) * train_logits  # Eq. 3
    else:
        matrix, bias = fit_dirichlet(logits[is_labelled], labels[is_labelled])
        calibrated = train_logits @ matrix.T + bias  # Eq. 5
    return torch.tensor(compute_softmax(calibrated), dtype=torch.float32)


def fit_temperature(logits: Floats, labels: NDArray[np.int64]) -> float:
    """Eq. 4: return the gamma that minimises the class-balanced cross-entropy of `gamma * logits`."""
    return float(minimize_scalar(lambda gamma: _compute_cross_entropy(gamma * logits, labels), bounds=_GAMMA_RANGE).x)


def fit_dirichlet(logits: Floats, labels: NDArray[np.int64]) -> tuple[Floats, Floats]:
    """Eq. 6: return A and b. The problem is convex, so L-BFGS finds the minimum that the paper's SGD approaches."""
    class_count = logits.shape[1]
    one_hot = np.eye(class_count)[labels]
    off_diagonal = 1 - np.eye(class_count)

    def split_parameters(parameters: Floats) -> tuple[Floats, Floats]:
        return parameters[class_count:].reshape(class_count, class_count), parameters[:class_count]

    def compute_loss_and_gradient(parameters: Floats) -> tuple[float, Floats]:
        matrix, bias = split_parameters(parameters)
        calibrated = logits @ matrix.T + bias
        weighted_bias = _LAMBDA_BIAS / class_count * bias
        weighted_matrix = _LAMBDA_OFF_DIAGONAL / class_count**2 * matrix * off_diagonal
        loss = _compute_cross_entropy(calibrated, labels) + weighted_bias @ bias + (weighted_matrix * matrix).sum()
        residuals = (compute_softmax(calibrated) - one_hot) * _compute_sample_weights(labels)[:, None]
        bias_gradient = residuals.sum(axis=0) + 2 * weighted_bias
        matrix_gradient = residuals.T @ logits + 2 * weighted_matrix
        return float(loss), np.concatenate([bias_gradient, matrix_gradient.ravel()])

    identity = np.concatenate([np.zeros(class_count), np.eye(class_count).ravel()])
    return split_parameters(minimize(compute_loss_and_gradient, identity, jac=True, method="L-BFGS-B").x)


def _get_mean_logits(dynamics: TrainingDynamics, argument_name: str) -> Floats:
    if missing_count := int((dynamics.record_counts == 0).sum()):
        raise ValueError(f"{argument_name} has no recorded logits for {missing_count} of its samples.")
    return dynamics.mean_logits.cpu().double().numpy()


def _compute_sample_weights(labels: NDArray[np.int64]) -> Floats:
    """Return weights that sum to 1, with the same total for every class that occurs."""
    counts = np.bincount(labels)
    return np.asarray(1 / (counts[labels] * np.count_nonzero(counts)))


def _compute_cross_entropy(logits: Floats, labels: NDArray[np.int64]) -> float:
    losses = np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(labels)), labels]
    return float(losses @ _compute_sample_weights(labels))
