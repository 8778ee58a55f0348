"""Reference poses on a recording's own clock."""

import numpy as np

from mptjax._core.errors import InputError
from mptjax.results import Track

FARTHEST, SHIFTS_AT_ONCE = 10_000, 1000
"""A lag is sought over a quarter of the recording, and at most so many frames, either way."""
PLAINLY = 0.5
"""A lag must cut the distance between the two paths to this share. Of those nearly as good, the least is taken."""


def poses_at(reference: Track, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Position and moment at `times` (s), interpolated. They are NaN where the reference has no nearby frame."""
    usable = np.flatnonzero(reference.ok & np.isfinite(reference.times))
    known, first = np.unique(reference.times[usable], return_index=True)
    if len(known) < 2:
        raise InputError("it holds fewer than two usable poses")
    found = interpolated(known, np.hstack([reference.position, reference.moment])[usable[first]], times)
    if np.isnan(found).all():
        raise InputError(
            f"its times (column t_s, {known[0]:.10g} to {known[-1]:.10g} s from first to last row) do not overlap "
            f"the recording's ({np.fmin.reduce(times):.10g} to {np.fmax.reduce(times):.10g} s)"
        )
    return found[:, :3], found[:, 3:]


def interpolated(known: np.ndarray, values: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Rows of `values`, whose times are `known` and in order, at other `times`. They are NaN in a gap."""
    usual = np.median(np.diff(known))
    after = np.searchsorted(known, times).clip(1, len(known) - 1)
    nearest = np.minimum(abs(times - known[after]), abs(times - known[after - 1]))
    covered = (nearest < 0.01 * usual) | (
        (times > known[0]) & (times < known[-1]) & (known[after] - known[after - 1] < 2.5 * usual)
    )
    return np.where(covered[:, None], np.stack([np.interp(times, known, column) for column in values.T], -1), np.nan)


def frames_late(path: np.ndarray, index: np.ndarray, found: np.ndarray) -> int:
    """By how many frames the reference `path` (frames, 3) follows the positions `found` at `index`."""
    reach = min(len(path) // 4, FARTHEST)
    shifts, padded = np.arange(-reach, reach + 1), np.pad(path, ((reach, reach), (0, 0)), constant_values=np.nan)

    def distances(some: np.ndarray) -> np.ndarray:
        apart = np.ma.masked_invalid(padded[reach + index + some[:, None]] - found)
        spread = np.ma.sqrt(((apart - apart.mean(1, keepdims=True)) ** 2).sum(-1))
        return np.where(spread.count(1) > len(index) / 4, spread.mean(1).filled(np.inf), np.inf)

    apart = np.concatenate([distances(some) for some in np.array_split(shifts, -(-len(shifts) // SHIFTS_AT_ONCE))])
    near = shifts[apart <= apart.min() / PLAINLY]
    return int(near[np.argmin(abs(near))])
