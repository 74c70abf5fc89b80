"""Reads and writes the files of `torch.save`."""

import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from demur.atomic import replace_atomically
from demur.errors import BundleError


def save_torch_file(content: object, path: Path) -> None:
    """Write `content` to `path` atomically: an interrupted write leaves the previous file, or none."""
    with replace_atomically(path) as temporary_path:
        torch.save(content, temporary_path)


def read_torch_file(path: Path) -> Mapping[str, Any]:
    """Return the dict that `torch.save` wrote to `path`, without running code from the file."""
    validate_torch_file(path)
    try:
        with warnings.catch_warnings(action="ignore"):  # pickle protocol warnings
            content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # the unpickler's exception type depends on the corrupt byte
        raise BundleError(f"{path} cannot be read: it is damaged, or holds more than tensors.") from error
    if not isinstance(content, Mapping):
        raise BundleError(f"{path} holds a {type(content).__name__}, where a dict of weights is expected.")
    return content


def validate_torch_file(path: Path) -> None:
    """Raise BundleError if `path` is truncated, corrupt or not a PyTorch file.

    PyTorch writes a zip archive (a bare pickle before 1.6), and does not verify its checksums on loading.
    """
    try:
        with path.open("rb") as file:
            magic = file.read(2)
        if magic == b"PK":
            with zipfile.ZipFile(path) as archive:
                if member := archive.testzip():
                    raise BundleError(f"{path} is damaged: {member} does not match its checksum. Download it again.")
        elif not magic.startswith(b"\x80"):
            raise BundleError(f"{path} is not a PyTorch file. A failed download leaves an empty file or a web page.")
    except zipfile.BadZipFile as error:
        raise BundleError(f"{path} is truncated. Download it again.") from error
    except OSError as error:
        raise BundleError(f"{path} cannot be read: {error.strerror}.") from error
