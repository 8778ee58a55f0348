"""Reference poses at a recording's own times."""

import numpy as np

from mptjax._core.errors import InputError
from mptjax.results import Track


def poses_at(reference: Track, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Position and moment at `times` (s), interpolated. They are NaN where the reference has no nearby frame."""
    usable = np.flatnonzero(reference.ok & np.isfinite(reference.times))
    known, first = np.unique(reference.times[usable], return_index=True)
    if len(known) < 2:
        raise InputError("it holds fewer than two usable poses")
    usual = np.median(np.diff(known))
    after = np.searchsorted(known, times).clip(1, len(known) - 1)
    nearest = np.minimum(abs(times - known[after]), abs(times - known[after - 1]))
    covered = (nearest < 0.01 * usual) | (
        (times > known[0]) & (times < known[-1]) & (known[after] - known[after - 1] < 2.5 * usual)
    )
    if not covered.any():
        raise InputError(
            f"its times (column t_s, {known[0]:.10g} to {known[-1]:.10g} s from first to last row) do not overlap "
            f"the recording's ({np.fmin.reduce(times):.10g} to {np.fmax.reduce(times):.10g} s)"
        )
    poses = np.hstack([reference.position, reference.moment])[usable[first]]
    found = np.where(covered[:, None], np.stack([np.interp(times, known, column) for column in poses.T], -1), np.nan)
    return found[:, :3], found[:, 3:]
