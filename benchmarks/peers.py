"""What a lab would otherwise use, for ideal three-axis sensors. None of it calls mptjax."""

import numpy as np
from scipy.ndimage import gaussian_filter1d
from scipy.optimize import least_squares

K = 1e-7


def field(sensors, position, moment):
    d, m = sensors - position[..., None, :], moment[..., None, :]
    r2 = np.einsum("...i,...i", d, d)[..., None]
    return K * (3 * d * np.einsum("...i,...i", d, m)[..., None] / r2 - m) / (r2 * np.sqrt(r2))


def field_and_jacobian(sensors, position, moment):
    """Readings (..., channels) in T, and their derivatives (..., channels, 6)."""
    d, m = sensors - position[..., None, :], moment[..., None, :]
    r2 = np.sum(d * d, -1)[..., None, None]
    outer, md = d[..., :, None] * d[..., None, :] / r2, np.sum(m * d, -1)[..., None, None]
    by_moment = K * (3 * outer - np.eye(3)) / r2**1.5
    mixed = d[..., :, None] * m[..., None, :]
    by_position = -3 * K * (mixed + mixed.swapaxes(-1, -2) + md * (np.eye(3) - 5 * outer)) / r2**2.5
    lead = position.shape[:-1]
    return (by_moment @ m[..., None]).reshape(*lead, -1), np.concatenate([by_position, by_moment], -1).reshape(
        *lead, -1, 6
    )


def scipy_loop(sensors, readings, starts):
    """Levenberg-Marquardt with an analytic Jacobian, a frame at a time."""

    def solve(reading, start):
        def model(pose):
            return field_and_jacobian(sensors, pose[:3], pose[3:])

        return least_squares(lambda p: 1e6 * (model(p)[0] - reading), start, lambda p: 1e6 * model(p)[1], method="lm").x

    return np.array([solve(*frame) for frame in zip(readings, starts, strict=True)])


def numpy_bound(sensors, position, moment, noise):
    """The RMS position bound, in batches that fit the cache."""
    parts = []
    for start in range(0, len(position), 2048):
        jacobian = field_and_jacobian(sensors, position[start : start + 2048], moment[start : start + 2048])[1] / noise
        parts.append(np.sqrt(np.trace(np.linalg.inv(jacobian.mT @ jacobian)[:, :3, :3], axis1=1, axis2=2)))
    return np.concatenate(parts)


def gaussian_filter(series, width):
    """The linear filter that the paper calls classic."""
    return gaussian_filter1d(series, width, axis=-2, mode="nearest")


def kalman(sensors, readings, noise, interval, start, wander):
    """filterpy's extended Kalman filter and RTS smoother: both series of states (position, direction, their rates).

    It is told the noise, the strength and the true first state, `start` = (position, moment, velocity, angular
    velocity). `wander` is the variance that each frame adds to the velocity and to the direction's rate.
    """
    from filterpy.kalman import ExtendedKalmanFilter, rts_smoother

    strength = np.linalg.norm(start[1])
    ekf = ExtendedKalmanFilter(12, readings.shape[1] + 1)
    ekf.x = np.concatenate([start[0], start[1] / strength, start[2], np.cross(start[3], start[1] / strength)])
    ekf.F = np.kron([[1, interval], [0, 1]], np.eye(6))
    ekf.Q = np.kron([[interval**2 / 3, interval / 2], [interval / 2, 1]], np.diag(np.repeat(wander, 3)))
    ekf.P, states, covariances = ekf.Q.copy(), [], []
    for reading in readings:
        direction, jacobian = ekf.x[3:6], np.zeros((len(reading) + 1, 12))
        field, slopes = field_and_jacobian(sensors, ekf.x[:3], strength * direction)
        deviation = noise.deviation(reading) + 1e-3 * noise.deviation(abs(reading).max())
        # Channels are whitened, and a last one holds the direction to unit length.
        jacobian[:-1, :6], jacobian[-1, 3:6] = (
            slopes * np.repeat([1, strength], 3) / deviation[:, None],
            1e3 * direction,
        )
        expected = np.append(field / deviation, 500 * direction @ direction)
        ekf.update(np.append(reading / deviation, 500), lambda _, h=jacobian: h, lambda _, z=expected: z)
        states.append(ekf.x.copy())
        covariances.append(ekf.P.copy())
        ekf.predict()
    states = np.array(states)
    return states, rts_smoother(states, np.array(covariances), [ekf.F] * len(states), [ekf.Q] * len(states))[0]
