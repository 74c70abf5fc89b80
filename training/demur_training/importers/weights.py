"""Downloads, validates and loads the weight files of published networks."""

import hashlib
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.error import HTTPError

import torch
from torch import Tensor, nn

from demur.errors import BundleError


def compute_sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def download_weights(url: str, checksum: str, option: str = "--weights") -> Path:
    """Return the path of `url` in PyTorch's cache. Downloads it unless the cached file has `checksum`.

    `option` is the command-line option that takes a local copy, for error messages.
    """
    path = Path(torch.hub.get_dir(), "checkpoints", url.rpartition("/")[2])
    if path.is_file() and compute_sha256(path) == checksum:
        return path
    advice = f"Try again, or fetch the file yourself and pass it as {option}."
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), hash_prefix=checksum)
    except (OSError, HTTPException) as error:
        if isinstance(error, HTTPError):
            error.close()
        raise BundleError(f"{url} cannot be downloaded: {error}. {advice}") from error
    except RuntimeError as error:
        raise BundleError(f"The download of {url} was truncated or has changed: {error}. {advice}") from error
    return path


def load_prefixed_weights(network: nn.Module, weights: Mapping[str, Any], prefix: str, source: str) -> None:
    """Load the keys that start with `prefix`, which must match `network` exactly. `source` prefixes errors."""
    expected = {prefix + name: parameter for name, parameter in network.state_dict().items()}
    for key, parameter in expected.items():
        loaded = weights.get(key, parameter if key.endswith("num_batches_tracked") else None)
        if not isinstance(loaded, Tensor):
            raise BundleError(f"{source}: it has no {key}.")
        if loaded.shape != parameter.shape:
            raise BundleError(f"{source}: {key} has the shape {tuple(loaded.shape)}, not {tuple(parameter.shape)}.")
        parameter.copy_(loaded)
    require_finite(expected, source)
    for key in map(str, weights):
        if key.startswith(prefix) and key not in expected:
            raise BundleError(f"{source}: it has the unexpected key {key}.")


def require_finite(weights: Mapping[str, Tensor], source: str) -> None:
    for key, weight in weights.items():
        if not weight.isfinite().all():
            raise BundleError(f"{source}: {key} holds values that are not finite.")
