"""Timestamps: which can be trusted, and the intervals between them. NumPy times stay float64 throughout."""

import bisect
from typing import Any, NamedTuple

import numpy as np

from mptjax._core.arrays import Numeric, is_traced, namespace
from mptjax._core.checks import as_floats
from mptjax._core.errors import InputError
from mptjax._core.series import filled, neighbours, running_max
from mptjax._core.statistics import median

SHORTEST, LONGEST = 1e-3, 1000.0
"""Intervals are kept between these, in typical ones: frames so close are one, and so far apart are strangers."""


class Timing(NamedTuple):
    """`intervals` (recordings, frames) to the next frame, in units of each recording's typical one, `tick` (s)."""

    intervals: Numeric
    tick: Numeric
    bad: Numeric


class When(NamedTuple):
    """Where some frames lie in their recordings, (recordings or 1, frames): by `frame`, and as a `share` of the way.

    `seconds` count from the first frame. Where there are no times, each frame counts as one.
    """

    frame: Numeric
    share: Numeric
    seconds: Numeric

    @classmethod
    def any(cls) -> "When":
        """One frame, for what is the same in all."""
        return cls.at(np.zeros((1, 1), int), 1)

    @classmethod
    def at(cls, index: Numeric, frames: int, clock: Numeric | None = None) -> "When":
        """The frames at `index`, of so many `frames` whose seconds are on the `clock`."""
        seconds = index if clock is None else namespace(clock, index).take_along_axis(clock, index, -1)
        return cls(index, index / max(frames - 1, 1), seconds)


def as_seconds(times: Any) -> Numeric:
    if not is_traced(times) and (times := np.asarray(times)).dtype.kind in "Mm":
        times = (times - np.zeros((), times.dtype)) / np.timedelta64(1, "s")
    return as_floats(times, "times")


def checked_times(times: Any, shape: tuple[int, ...]) -> Numeric:
    """`times` as seconds that broadcast to frames of this `shape`."""
    array = as_seconds(times)
    if not shape or array.shape not in (shape[-1:], shape):
        raise InputError(
            f"times must have shape (frames,) or (..., frames) to match readings of {shape} frames, got {array.shape}"
        )
    if not is_traced(array) and not np.isfinite(array).any():
        raise InputError("all times are missing; give the time of each frame in seconds")
    return array if is_traced(array) else array.astype(float)


def timing(times: Numeric, recordings: int) -> Timing:
    """A time is bad if it is missing, repeated or out of order. Its frame is put half-way between its neighbours."""
    xp, frames = namespace(times), times.shape[-1]
    times = times.reshape(-1, frames)
    good = in_order(times)
    steps = xp.diff(times, axis=-1, append=np.nan)
    sample = slice(None, None, max(1, frames // 4096))
    tick = xp.nan_to_num(median(steps[:, sample], steps[:, sample] > 0), nan=1.0)[:, None]
    if is_traced(times) or not good.all():
        before, after = neighbours(good)
        left, right = (
            xp.take_along_axis(times, end.clip(0, frames - 1), -1) for end in (before, xp.roll(after, -1, -1))
        )
        count = xp.roll(after, -1, -1) - before
        inside = (before >= 0) & (xp.roll(after, -1, -1) < frames) & (count > 0)
        steps = xp.where(inside, (right - left) / xp.maximum(count, 1), np.nan)
    intervals = xp.clip(xp.nan_to_num(steps / tick, nan=1.0), SHORTEST, LONGEST)
    return Timing(*(xp.broadcast_to(a, (recordings, a.shape[1])) for a in (intervals, tick, ~good)))


def elapsed(times: np.ndarray, bad: Numeric) -> np.ndarray:
    """Seconds from the first frame, (recordings, frames), with each `bad` time put between its neighbours."""
    seconds = np.asarray(filled(np.broadcast_to(times.reshape(-1, bad.shape[1]), bad.shape), ~bad))
    return seconds - seconds[:, :1]


def in_order(times: Numeric) -> Numeric:
    """Which of `times` (recordings, frames) are finite, and later than all good ones before them."""
    xp = namespace(times)
    known = xp.where(xp.isfinite(times), times, -np.inf)
    good = known > xp.pad(running_max(known)[:, :-1], ((0, 0), (1, 0)), constant_values=-np.inf)
    if not is_traced(times):
        # One time far in the future would otherwise condemn every frame after it.
        for row in np.flatnonzero((~good[:, 1:] & ~good[:, :-1] & (known[:, 1:] > known[:, :-1])).any(-1)):
            if len(longest := _longest_rise(known[row])) > good[row].sum():
                good[row] = np.isin(np.arange(times.shape[1]), longest)
    return good


def _longest_rise(times: np.ndarray) -> list[int]:
    """The indices of a longest strictly increasing subsequence."""
    tails, ends, previous = [-np.inf], [-1], np.full(len(times), -1)
    for index, time in enumerate(times.tolist()):
        place = bisect.bisect_left(tails, time)
        if place == len(tails) or time < tails[place]:
            previous[index] = ends[place - 1]
            tails[place : place + 1], ends[place : place + 1] = [time], [index]
    chain = [ends[-1]]
    while chain[-1] >= 0:
        chain.append(int(previous[chain[-1]]))
    return chain[:-1]
