"""The fastest peer of `track`: an extended Kalman filter and a Bryson-Frazier smoother, a recording on each core.

The state is the position and the moment, and their changes over a frame. It gives variances, but no flags.
"""

import numba
import numpy as np

fast = numba.njit(fastmath=True, error_model="numpy", inline="always")


def smooth(sensors, readings, deviations, position, moment, kicks):
    """States and their variances (recordings, frames, 12), in the units of the rig's size and the magnet's strength.

    It is told each reading's `deviations` (T), the first true `position` and `moment`, and the `kicks`: how much
    the two rates change in a frame. Also gives that size (m).
    """
    size, strength = np.ptp(sensors, axis=0).max(), np.linalg.norm(moment[0])
    starts = np.hstack([position / size, moment / strength]).astype(float)
    return *_smooth(sensors / size, readings, deviations, 1e-7 * strength / size**3, starts, np.repeat(kicks, 3)), size


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def _smooth(sensors, readings, deviations, unit, starts, kicks):
    count, frames, _ = readings.shape
    states, variances = np.empty((count, frames, 12)), np.empty((count, frames, 12))
    for r in numba.prange(count):
        priors, gains, rows = np.empty((frames, 12, 12)), np.empty((frames, 6, 12)), np.empty((frames, 6, 8))
        x, p, slope, work = np.zeros(12), 1e-4 * np.eye(12), np.empty(7), np.empty(12)
        x[:6] = starts[r]
        for t in range(frames):
            states[r, t], priors[t] = x, p
            _reduce(sensors, readings[r, t], deviations[r, t], unit, x, slope, rows[t])
            for k in range(6):
                _update(x, p, states[r, t], rows[t, k], gains[t, k], work)
            _advance(x, p, 0, 6)
            for i in range(6):
                p[6 + i, 6 + i] += kicks[i] ** 2
        x[:], p[:] = 0, 0
        for t in range(frames - 1, -1, -1):
            _advance(x, p, 6, 0)
            for k in range(5, -1, -1):
                _undo(x, p, rows[t, k], gains[t, k], work)
            for i in range(12):
                work[:] = 0
                for a in range(12):
                    for b in range(12):
                        work[b] += priors[t, i, a] * p[a, b]
                variances[r, t, i] = priors[t, i, i]
                for a in range(12):
                    states[r, t, i] += priors[t, i, a] * x[a]
                    variances[r, t, i] -= work[a] * priors[t, i, a]
    return states, variances


@fast
def _reduce(sensors, reading, deviation, unit, x, slope, rows):
    """A frame as six independent readings of unit variance: the Cholesky factor of its normal equations."""
    rows[:] = 0
    m = (x[3], x[4], x[5])
    for s in range(len(sensors)):
        d = (sensors[s, 0] - x[0], sensors[s, 1] - x[1], sensors[s, 2] - x[2])
        i2 = 1 / (d[0] * d[0] + d[1] * d[1] + d[2] * d[2])
        md = m[0] * d[0] + m[1] * d[1] + m[2] * d[2]
        for a in range(3):
            weight = 1 / deviation[3 * s + a]
            i3 = weight * unit * i2 * np.sqrt(i2)
            for b in range(3):
                same, outer = 1.0 * (a == b), d[a] * d[b] * i2
                slope[b] = -3 * i3 * i2 * (d[a] * m[b] + m[a] * d[b] + md * (same - 5 * outer))
                slope[3 + b] = (3 * outer - same) * i3
            slope[6] = weight * reading[3 * s + a] - (3 * md * d[a] * i2 - m[a]) * i3
            for i in range(6):
                for j in range(i, 7):
                    rows[i, j] += slope[i] * slope[j]
    for k in range(6):
        scale = 1 / np.sqrt(abs(rows[k, k]) + 1e-9)
        for j in range(k, 7):
            rows[k, j] *= scale
        for i in range(k + 1, 6):
            for j in range(i, 7):
                rows[i, j] -= rows[k, i] * rows[k, j]


@fast
def _update(x, p, guess, row, gain, spread):
    """Take in one reading. The `row` is left with its innovation over its variance, and one over that variance."""
    spread[:] = 0
    innovation, variance = row[6], 1.0
    for i in range(6):
        innovation -= row[i] * (x[i] - guess[i])
        for j in range(12):
            spread[j] += row[i] * p[i, j]
    for i in range(6):
        variance += row[i] * spread[i]
    row[7] = 1 / variance
    row[6] = innovation * row[7]
    for i in range(12):
        gain[i] = spread[i] * row[7]
        x[i] += spread[i] * row[6]
        for j in range(12):
            p[i, j] -= spread[i] * spread[j] * row[7]


@fast
def _undo(pull, information, row, gain, mixed):
    """Carry what later readings say back across one update."""
    mixed[:] = 0
    along, both = row[6], row[7]
    for i in range(12):
        along -= gain[i] * pull[i]
        for j in range(12):
            mixed[j] += gain[i] * information[i, j]
    for i in range(12):
        both += gain[i] * mixed[i]
    for i in range(6):
        pull[i] += row[i] * along
        mixed[i] -= row[i] * both / 2
    for i in range(6):
        for j in range(12):
            information[i, j] -= row[i] * mixed[j]
    for j in range(12):
        for i in range(6):
            information[j, i] -= row[i] * mixed[j]


@fast
def _advance(vector, matrix, target, source):
    """Add one half of the state to the other: a step of the motion, or its transpose."""
    for i in range(6):
        vector[target + i] += vector[source + i]
        for j in range(12):
            matrix[target + i, j] += matrix[source + i, j]
    for j in range(12):
        for i in range(6):
            matrix[j, target + i] += matrix[j, source + i]
