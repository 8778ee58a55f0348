"""Cutting series into overlapping windows, and joining the windows' results."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Shaped

from mptjax._core.arrays import Numeric, namespace


class Windows(NamedTuple):
    """Windows of one `length` over so many `frames`. The `margin` at each end of a window only gives context.

    They start at multiples of the stride, except the last, which ends where the series does. The windows of several
    series are numbered on, one series after another.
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

    def cut(self, series: Numeric, numbers: range, pad: str = "constant") -> Numeric:
        """The windows with these `numbers`, (windows, length or 1, ...), of series (count or 1, frames or 1, ...).

        A series that is too short is padded in that way of `numpy.pad`.
        """
        xp, starts = namespace(series), self.starts
        which, place = np.divmod(np.arange(numbers.start, numbers.stop), len(starts))
        which *= len(series) > 1
        if series.shape[1] == 1 < self.frames:
            return series[which]
        if self.frames <= self.length:
            return xp.pad(series[which], [(0, 0), (0, self.length - self.frames)] + [(0, 0)] * (series.ndim - 2), pad)
        if xp is np:  # whole windows are copied several times as fast as single frames
            views = np.lib.stride_tricks.sliding_window_view(series, self.length, 1)
            return np.moveaxis(views, -1, 2)[which, starts[place]]
        return series[which[:, None], starts[place, None] + np.arange(self.length)]

    @property
    def seams(self) -> np.ndarray:
        """Where each window's own frames begin, and the last one's end. It has most context for those."""
        return np.concatenate([[0], self.margin + self.stride * np.arange(1, len(self.starts)), [self.frames]])

    def joined(self, windows: Shaped[Numeric, "windows length ..."]) -> Numeric:
        """The inverse of `cut`, for all windows."""
        if len(starts := self.starts) == 1:
            return windows[:, : self.frames]
        whole = windows.reshape(-1, len(starts) * self.length, *windows.shape[2:])
        window = np.repeat(np.arange(len(starts)), np.diff(self.seams))
        return namespace(windows).take(whole, window * self.length + np.arange(self.frames) - starts[window], 1)

    def places(self, numbers: range) -> list[tuple[tuple[Any, slice], tuple[Any, slice]]]:
        """Where these windows' own frames lie in the series, and in what `cut` gives for them."""
        if len(starts := self.starts.tolist()) == 1:
            return [(np.s_[numbers.start : numbers.stop, :], np.s_[:, : self.frames])]
        seams = self.seams.tolist()
        return [
            (np.s_[which, seams[k] : seams[k + 1]], np.s_[index, seams[k] - starts[k] : seams[k + 1] - starts[k]])
            for index, (which, k) in enumerate(divmod(number, len(starts)) for number in numbers)
        ]
