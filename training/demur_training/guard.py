"""Fits the domain guard: a linear head that separates real images from synthetic out-of-domain ones."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from demur.schemas.screening import LinearHead
from demur_training.augmentation import frames
from demur_training.regression import LinearModel, fit_logistic_regression

# A verdict on the wrong kind of image is worse than an abstention, so even odds are rejected.
_MIN_ODDS_TO_ACCEPT = 2
_INVERSE_PENALTY = 30  # per feature

# Rotated and inverted images are the hardest to detect, so they occur more often.
_OUT_OF_DOMAIN_SAMPLERS = (
    frames.make_rotation_sampler(1),
    frames.sample_inversion,
    frames.make_rotation_sampler(2),
    frames.sample_close_up,
    frames.make_rotation_sampler(3),
    frames.sample_scene,
    frames.sample_inversion,
    frames.sample_noise_image,
    frames.sample_large_rotation,
    frames.sample_narrow_strip,
    frames.sample_inversion,
    frames.sample_blank_image,
    frames.sample_heavy_blur,
)


def fit_guard(
    images: Iterable[NDArray[np.uint8]], compute_features: Callable[[NDArray[np.uint8]], NDArray[np.float32]], seed: int
) -> LinearHead:
    """Return a head that accepts `images`, which are (size, size) or (frames, size, size), and their variations."""
    rng = np.random.default_rng(seed)
    features = []
    is_in_domain = []
    for index, image in enumerate(images):
        size = image.shape[-1]
        variant = frames.apply_transform(frames.sample_site_variation(rng, size), image)
        versions = [image, variant]
        # The samplers are used in rotation, so that even a small data set includes all of them.
        for position in (2 * index, 2 * index + 1):
            sample_transform = _OUT_OF_DOMAIN_SAMPLERS[position % len(_OUT_OF_DOMAIN_SAMPLERS)]
            versions.append(frames.apply_transform(sample_transform(rng, size), variant if index % 3 else image))
        features += [compute_features(version) for version in versions]
        is_in_domain += [True, True, False, False]
    model = fit_feature_classifier(np.array(features), np.array(is_in_domain))
    return build_head(model, threshold=np.log(_MIN_ODDS_TO_ACCEPT))


def fit_feature_classifier(features: NDArray[Any], labels: NDArray[np.bool_]) -> LinearModel:
    """Return the ridge logistic regression of `labels` on a network's (samples, features) outputs."""
    features = features.astype(np.float64)
    penalty = features.shape[1] / _INVERSE_PENALTY
    scale = compute_feature_scale(features)
    return fit_logistic_regression(features, labels.astype(np.float64), features.mean(axis=0), scale, penalty)


def compute_feature_scale(features: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each feature's inverse standard deviation, bounded so that a nearly constant feature cannot dominate."""
    std = features.std(axis=0)
    return np.asarray(1 / (std + 0.1 * std.mean() + 1e-9))


def build_head(model: LinearModel, threshold: float) -> LinearHead:
    """Return a card's head, whose score is positive where the model's log odds exceed `threshold`."""
    return LinearHead(weights=[float(f"{weight:.6g}") for weight in model.weights], bias=float(model.bias - threshold))
