"""Time stamps that a computer gave to even frames as they arrived, several at a time."""

import numpy as np

from mptjax._core.arrays import Numeric

SHORT, BURSTY = 0.25, 0.4
"""Stamps come in bursts if intervals under the first share of their mean make up the second share of all."""
FEWEST_BURSTS = 4
EVEN = 2.0
"""The frames are even if the readings change less than this many times as much between bursts as within them."""
PAUSE = 1.75
"""A burst follows a pause if the readings leap, and it takes this many times as long as its frames account for."""
AVERAGED = 65
"""The bursts over which the clock is taken to run evenly."""


def evened(times: np.ndarray, readings: Numeric) -> np.ndarray | None:
    """One recording's `times` (frames,) as an even clock would give them, if they came in bursts."""
    steps = np.diff(times)
    forward = steps[steps >= 0]
    if len(forward) < 2 * FEWEST_BURSTS:
        return None
    # Without the few longest, so that a pause in an even recording does not make all other intervals short.
    mean = np.minimum(forward, np.sort(forward)[-FEWEST_BURSTS]).mean()
    if np.mean(forward < SHORT * mean) < BURSTY:
        return None
    known = np.flatnonzero(np.isfinite(times))
    steps = np.diff(times[known])
    between = np.abs(steps) > mean
    with np.errstate(over="ignore"):
        changes = np.sqrt(np.nansum(np.square(np.diff(readings[known], axis=0), dtype=float), 1))
    # A burst that was really taken at once has a leap after it.
    leaps = changes[between] > EVEN * changes[np.maximum(np.flatnonzero(between) - 1, 0)]
    if between.sum() < FEWEST_BURSTS or leaps.mean() > 0.5:
        return None
    burst, origin = np.append(0, np.cumsum(between)), times[known[0]]
    frame, time = (np.bincount(burst, values) / np.bincount(burst) for values in (known, times[known] - origin))
    pace = np.diff(time) / np.diff(frame)
    tick = np.median(pace)
    breaks = 1 + np.flatnonzero((pace <= 0) | (pace > PAUSE * tick * np.where(leaps, 1, AVERAGED**0.5)))
    result = times.copy()
    for part in np.split(np.arange(len(time)), breaks):
        own = known[np.searchsorted(burst, part[0]) : np.searchsorted(burst, part[-1], "right")]
        rate = np.polyfit(frame[part], time[part], 1)[0] if len(part) > 2 else tick
        late = time[part] - rate * frame[part]
        if (window := min(AVERAGED, len(part) - 1 + len(part) % 2)) > 1:
            from scipy.signal import savgol_filter  # slow to import

            late = savgol_filter(late, window, 1)
        result[own] = origin + rate * own + np.interp(own, frame[part], late)
    return result
