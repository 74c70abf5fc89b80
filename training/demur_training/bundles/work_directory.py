"""The record that ties a work directory to one training run."""

import hashlib
import json
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from demur.atomic import write_atomically
from demur.errors import DemurError

_RECORD_FILE = "run.json"
_OUTPUT_SUFFIXES = (".csv", ".npy", ".npz", ".pt", ".ckpt")


def reserve_work_directory(work_directory: Path, run_settings: dict[str, object]) -> None:
    """Record `run_settings` in a new `work_directory`, or raise if it belongs to another run or holds other data."""
    record_path = work_directory / _RECORD_FILE
    text = json.dumps(run_settings, indent=1, default=str)
    # Listed before the record is checked: another process of this run writes the record before any output.
    existing = sorted(path for path in work_directory.glob("*") if path.suffix in _OUTPUT_SUFFIXES)
    if not record_path.exists():
        if existing:
            raise DemurError(
                f"{work_directory} holds {existing[0].name} but no {_RECORD_FILE}, so it is not a work directory, "
                "and a run could overwrite its files. Choose a new directory."
            )
        write_atomically(record_path, text.encode())
    recorded = json.loads(record_path.read_text())
    if changed := [name for name, value in json.loads(text).items() if recorded.get(name) != value]:
        raise DemurError(
            f"{work_directory} holds a run with another {' and '.join(changed)}. "
            "Delete it to start again, or name a new --work."
        )


def compute_digest(*arrays: NDArray[np.generic]) -> str:
    """Return a short hash that identifies a data set or a network's weights in a work directory's record."""
    return hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()[:16]
