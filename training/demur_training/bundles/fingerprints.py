"""The record of which files a bundle was trained and calibrated on, and the leakage checks that use it."""

import io
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from demur.errors import DataError
from demur_training.datasets.pixel_fingerprints import HASH_BYTES, truncate_digest

FINGERPRINTS_FILE = "fitted.npz"
# In bits. JPEG compression or rescaling changes up to about 6; two exposures of one patient differ in over 30.
_MAX_HASH_DISTANCE = 12


@dataclass(frozen=True)
class DatasetFingerprints:
    """The fingerprints of the files that a bundle was trained and calibrated on.

    A row has the `fingerprint` of its file's bytes. It may also have the `digest` of its network input, which survives
    lossless conversion, and a `perceptual_hash`, which survives lossy conversion too. Records have no such hash.
    """

    trained: NDArray[np.int64] = field(default_factory=lambda: np.array([], np.int64))
    calibrated: NDArray[np.int64] = field(default_factory=lambda: np.array([], np.int64))  # of files and of inputs
    calibrated_hashes: NDArray[np.uint8] = field(default_factory=lambda: np.empty((0, HASH_BYTES), np.uint8))

    @classmethod
    def from_splits(
        cls, train: pd.DataFrame, calibration: list[pd.DataFrame], test: pd.DataFrame, start: DatasetFingerprints | None
    ) -> DatasetFingerprints:
        """Return the fingerprints of a run. Raises if its splits overlap each other or the initial model's data."""
        start = start or cls()
        fingerprints = replace(start, trained=np.union1d(train["fingerprint"], start.trained)).add_calibration_files(
            *calibration
        )
        for rows in (*calibration, test):
            fingerprints.reject_training_overlap(rows)
        fingerprints.reject_calibration_overlap(test)
        return fingerprints

    @classmethod
    def load(cls, files: dict[str, bytes]) -> DatasetFingerprints:
        with np.load(io.BytesIO(files[FINGERPRINTS_FILE])) as stored:
            return cls(**stored)

    def add_calibration_files(self, *tables: pd.DataFrame) -> DatasetFingerprints:
        """Return a copy with the files of `tables` added. Earlier files stay, since retained rules depend on them."""
        fingerprints = [rows["fingerprint"].to_numpy(np.int64) for rows in tables]
        fingerprints += [_get_input_fingerprints(rows)[1] for rows in tables]
        hashes = np.concatenate([self.calibrated_hashes, *(_get_hashes(rows)[1] for rows in tables)])
        calibrated = np.union1d(self.calibrated, np.concatenate(fingerprints))
        return replace(self, calibrated=calibrated, calibrated_hashes=np.unique(hashes, axis=0))

    def dump(self) -> bytes:
        stream = io.BytesIO()
        np.savez(
            stream,
            trained=np.unique(self.trained),
            calibrated=np.unique(self.calibrated),
            calibrated_hashes=self.calibrated_hashes,
        )
        return stream.getvalue()

    def find_calibration_rows(self, rows: pd.DataFrame) -> NDArray[np.bool_]:
        """Return the mask of the `rows` that the bundle was calibrated on, in any encoding."""
        is_match = np.isin(rows["fingerprint"].to_numpy(np.int64), self.calibrated)
        indices, fingerprints = _get_input_fingerprints(rows)
        is_match[indices] |= np.isin(fingerprints, self.calibrated)
        known_hashes = self.calibrated_hashes.view(np.uint64)
        for index, row_hash in zip(*_get_hashes(rows), strict=True):
            distances = np.bitwise_count(known_hashes ^ row_hash.view(np.uint64)).sum(axis=1)
            is_match[index] |= (distances <= _MAX_HASH_DISTANCE).any()
        return is_match

    def reject_training_overlap(self, rows: pd.DataFrame) -> None:
        is_match = rows["fingerprint"].isin(self.trained).to_numpy()
        _reject_overlap(rows, is_match, "trained", "Use patients that it never saw.")

    def reject_calibration_overlap(self, rows: pd.DataFrame) -> None:
        advice = "Use other patients, or evaluate with --cross-validate."
        _reject_overlap(rows, self.find_calibration_rows(rows), "calibrated", advice)


def _get_input_fingerprints(rows: pd.DataFrame) -> tuple[NDArray[np.intp], NDArray[np.int64]]:
    """Return the indices of the rows that have a `digest`, and their fingerprints."""
    indices, digests = _select_present(rows, "digest")
    return indices, np.array(list(map(truncate_digest, digests)), np.int64)


def _get_hashes(rows: pd.DataFrame) -> tuple[NDArray[np.intp], NDArray[np.uint8]]:
    """Return the indices of the rows that have a `perceptual_hash`, and the hashes as (rows, bytes)."""
    indices, hashes = _select_present(rows, "perceptual_hash")
    return indices, np.frombuffer(b"".join(hashes), np.uint8).reshape(-1, HASH_BYTES)


def _select_present(rows: pd.DataFrame, column: str) -> tuple[NDArray[np.intp], list[bytes]]:
    values = rows.reindex(columns=[column])[column]
    return np.flatnonzero(values.notna()), values.dropna().tolist()


def _reject_overlap(rows: pd.DataFrame, is_match: NDArray[np.bool_], usage: str, advice: str) -> None:
    overlapping = rows.loc[is_match, "file"]
    if len(overlapping):
        raise DataError(
            f"The model is {usage} on {len(overlapping)} of these {len(rows)} files, "
            f"such as {overlapping.iloc[0]}. {advice}"
        )
