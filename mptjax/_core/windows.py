"""Cutting series into overlapping windows, and joining the windows' results."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Shaped

from mptjax._core.arrays import Numeric, namespace


class Windows(NamedTuple):
    """Windows of one `length` over so many `frames`. The `margin` at each end of a window only gives context.

    They start at multiples of the stride, except the last, which ends where the series does.
    """

    frames: int
    length: int
    margin: int

    @property
    def stride(self) -> int:
        return self.length - 2 * self.margin

    @property
    def starts(self) -> np.ndarray:
        last = max(self.frames - self.length, 0)
        return np.append(np.arange(0, last, self.stride), last)

    def cut(self, series: Numeric, count: int, pad: str = "constant") -> Numeric:
        """`count` series, (count or 1, frames or 1, ...), as (count × windows, length, ...).

        A series that is too short is padded in that way of `numpy.pad`.
        """
        xp, starts, rest = namespace(series), self.starts, series.shape[2:]
        series = xp.broadcast_to(series, (count, *series.shape[1:]))
        if series.shape[1] == 1 < self.frames:
            return xp.broadcast_to(xp.repeat(series, len(starts), 0), (count * len(starts), self.length, *rest))
        if self.frames <= self.length:
            return xp.pad(series, [(0, 0), (0, self.length - self.frames)] + [(0, 0)] * len(rest), pad)
        return xp.take(series, starts[:, None] + np.arange(self.length), 1).reshape(-1, self.length, *rest)

    def joined(self, windows: Shaped[Numeric, "windows length ..."]) -> Numeric:
        """The inverse of `cut`: each frame from the window in which it has most context."""
        starts, index = self.starts, np.arange(self.frames)
        if len(starts) == 1:
            return windows[:, : self.frames]
        whole = windows.reshape(-1, len(starts) * self.length, *windows.shape[2:])
        window = np.clip((index - self.margin) // self.stride, 0, len(starts) - 1)
        return namespace(windows).take(whole, window * self.length + index - starts[window], 1)
