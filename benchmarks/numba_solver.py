"""The fastest peer of `locate`: four Gauss-Newton steps from a given start, on every core."""

import numba
import numpy as np


@numba.njit(parallel=True, fastmath=True, error_model="numpy")
def gauss_newton(sensors, readings, starts):
    """Poses (frames, 6) for readings in T. It gives no covariance and no flags."""
    poses = starts.copy()
    for chunk in numba.prange((len(poses) + 255) // 256):
        normal, slope = np.empty((6, 7)), np.empty(7)
        for frame in range(256 * chunk, min(256 * chunk + 256, len(poses))):
            pose = poses[frame]
            for _ in range(4):
                normal[:] = 0
                for s in range(len(sensors)):
                    d = (sensors[s, 0] - pose[0], sensors[s, 1] - pose[1], sensors[s, 2] - pose[2])
                    m = (pose[3], pose[4], pose[5])
                    i2 = 1 / (d[0] * d[0] + d[1] * d[1] + d[2] * d[2])
                    i3, md = i2 * np.sqrt(i2), m[0] * d[0] + m[1] * d[1] + m[2] * d[2]
                    for a in range(3):
                        for b in range(3):
                            same, outer = 1.0 * (a == b), d[a] * d[b] * i2
                            slope[b] = -3 * i3 * i2 * (d[a] * m[b] + m[a] * d[b] + md * (same - 5 * outer))
                            slope[3 + b] = (3 * outer - same) * i3
                        slope[6] = 1e7 * readings[frame, 3 * s + a] - (3 * md * d[a] * i2 - m[a]) * i3
                        for i in range(6):
                            for j in range(i, 7):
                                normal[i, j] += slope[i] * slope[j]
                _solve(normal, slope)
                for i in range(6):
                    pose[i] += slope[i]
    return poses


@numba.njit(fastmath=True, error_model="numpy", inline="always")
def _solve(normal, step):
    """Symmetric elimination on the upper triangle, in place."""
    for k in range(6):
        for i in range(k + 1, 6):
            ratio = normal[k, i] / normal[k, k]
            for j in range(i, 7):
                normal[i, j] -= ratio * normal[k, j]
    for k in range(5, -1, -1):
        rest = normal[k, 6]
        for j in range(k + 1, 6):
            rest -= normal[k, j] * step[j]
        step[k] = rest / normal[k, k]
