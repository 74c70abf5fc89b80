"""The sampling positions of the chest network's deformable convolutions, for training and the CPU engine.

A feature map is padded and flattened to one row. In that row a tap's four dilations are evenly spaced, even on a
diagonal, so they form one convolution. Its result is sampled where the tap would read at the mean dilation.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

DILATIONS = (1, 3, 5, 7)
CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))  # of a bilinear sample
_MEAN_DILATION = 4
_DILATION_RADIUS = 3  # the largest distance of a dilation from the mean
# The convolution leaves the outermost ring at zero, which represents all positions outside.
MARGIN = _DILATION_RADIUS + 1
_TAPS = np.array([(row, column) for row in (-1, 0, 1) for column in (-1, 0, 1)])


@dataclass(frozen=True)
class TapLayout:
    """The layout of a padded and flattened feature map."""

    height: int  # of the map
    width: int
    bottom_margin = MARGIN + 2  # extra rows for the zero-weight corners past the outermost ring

    @property
    def pitch(self) -> int:
        return self.width + 2 * MARGIN

    @property
    def size(self) -> int:
        return (MARGIN + self.height + self.bottom_margin) * self.pitch

    def compute_indices(self) -> NDArray[np.int32]:
        """Return the flat index that each tap reads at zero offset, as (tap, corner, pixel)."""
        rows, columns = self._compute_start_positions().swapaxes(0, 1)
        return np.asarray((rows * self.pitch + columns)[:, None] + np.dot(CORNERS, [[self.pitch], [1]]), np.int32)

    def compute_offset_bounds(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Return the minimum and maximum offsets that reach the outermost ring, each as (tap, axis, pixel)."""
        starts = self._compute_start_positions()
        last = np.array([[self.height], [self.width]]) + 2 * MARGIN - 1
        return -starts.astype(np.float32), (last - starts).astype(np.float32)

    def list_windows(self) -> list[tuple[int, int, int]]:
        """Return (tap, top, left) for each branch and tap: the position that reads the map's first pixel."""
        return [
            (tap, top, left)
            for dilation in DILATIONS
            for tap, (top, left) in enumerate((MARGIN - (dilation - _MEAN_DILATION) * _TAPS).tolist())
        ]

    def list_steps(self) -> list[int]:
        """Return how far each tap moves in the flat row when its dilation grows by one."""
        return [int(step) for step in _TAPS @ (self.pitch, 1)]

    @staticmethod
    def get_padding_and_dilation(step: int) -> tuple[tuple[int, int], tuple[int, int]]:
        """Return the padding and the dilation of the convolution for a tap with `step`."""
        return (0, _DILATION_RADIUS * abs(step)), (1, max(1, 2 * abs(step)))

    def _compute_start_positions(self) -> NDArray[np.int_]:
        return np.asarray(
            np.indices((self.height, self.width)).reshape(2, -1) + _MEAN_DILATION * _TAPS[..., None] + MARGIN
        )
