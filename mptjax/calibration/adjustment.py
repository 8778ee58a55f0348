"""The joint fit of a rig and its magnet's poses. Each frame's pose is eliminated, so frames cost linear time.

The normal equations are as ill-conditioned as the priors are weak, so this works in NumPy's float64.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse

from mptjax.arrays import perpendiculars
from mptjax.physics.dipole import MU0_OVER_4PI, field, response
from mptjax.rig.noise import noise_variance
from mptjax.rig.rig import Rig
from mptjax.statistics import GAUSSIAN_MEDIAN

OUTLIER = 3.5
"""A residual of this many deviations has half its weight (Cauchy's loss)."""
SLAB = 256


class Observations(NamedTuple):
    """`readings` (frames, channels), and poses (frames, 3). `free` (frames, 5) marks the coordinates to be fitted."""

    readings: np.ndarray
    position: np.ndarray
    direction: np.ndarray
    free: np.ndarray


class Adjusted(NamedTuple):
    """The fitted `values`, their `covariance`, and the observations with their fitted poses."""

    values: np.ndarray
    covariance: np.ndarray
    seen: Observations


def packed(positions: np.ndarray, axes: np.ndarray, offset: np.ndarray, log_strength: float) -> np.ndarray:
    """One vector of all the unknowns of a rig."""
    return np.concatenate([np.ravel(positions), np.ravel(axes), offset, [log_strength]])


def unpacked(rig: Rig, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, float]:
    positions, axes, offset, strength = np.split(values, np.cumsum([3 * rig.sensors, 3 * rig.channels, rig.channels]))
    return positions.reshape(-1, 3), axes.reshape(-1, 3), offset, float(strength[0])


def _columns(rig: Rig) -> np.ndarray:
    """Where in the packed vector the eight unknowns that each channel depends on are, (channels, 8)."""
    positions, axes, offset, _ = unpacked(rig, last := np.arange(3 * rig.sensors + 4 * rig.channels + 1))
    return np.column_stack([positions[rig.sensor_of_channel], axes, offset, np.full(rig.channels, last[-1])])


def _linearised(
    rig: Rig, values: np.ndarray, seen: Observations
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The signal, the residuals, and their Jacobians by the pose (·, 5) and by the channel's unknowns (·, 8)."""
    positions, axes, offset, log_strength = unpacked(rig, values)
    strength, direction = MU0_OVER_4PI * np.exp(log_strength), seen.direction.T[..., None]
    apart = positions[rig.sensor_of_channel].T[:, None] - seen.position.T[..., None]
    signal, by_position, by_moment = response(apart, strength * direction, axes.T[:, None])
    turns = [strength * (by_moment * turn).sum(0) for turn in perpendiculars(direction)]
    by_pose = np.stack([*by_position, *turns], -1) * seen.free[:, None]
    by_rig = np.stack([*-by_position, *field(apart, strength * direction), np.ones_like(signal), signal], -1)
    return signal, seen.readings - signal - offset, by_pose, by_rig


def _deviations(rig: Rig, signal: np.ndarray, residual: np.ndarray, spare: float) -> np.ndarray:
    """The noise of each reading, as the mix of absolute and relative that best explains the residuals' sizes."""
    size = rig.sensor_sizes(signal)
    known = np.isfinite(residual)
    some = slice(None, None, max(1, known.sum() // 20000))
    sizes, errors, typical = size[known][some], abs(residual[known][some]) + 1e-30, np.median(size)
    trials = []
    for ratio in (0, 0.1, 0.3, 1, 3, 10):
        shape = noise_variance(1, ratio / typical, sizes) ** 0.5
        level = max(np.median(errors / shape) / GAUSSIAN_MEDIAN, 1e-7 * typical)
        trials.append(
            (np.mean(np.log(level * shape) + 2.5 * np.log1p((errors / (level * shape)) ** 2 / 4)), ratio, level)
        )
    _, ratio, level = min(trials)
    return level / spare**0.5 * noise_variance(1, ratio / typical, size) ** 0.5


def adjust(
    rig: Rig, prior: np.ndarray, spread: np.ndarray, values: np.ndarray, seen: Observations, iterations: int
) -> Adjusted:
    """Levenberg-Marquardt from `values`, with a Gaussian prior of mean `prior` and deviation `spread`."""
    columns, damping = _columns(rig), 1e-3
    spare = max(0.05, 1 - (seen.free.sum() + len(values) / 2) / np.isfinite(seen.readings).sum())
    linear = _linearised(rig, values, seen)
    for _ in range(iterations):
        deviation = _deviations(rig, linear[0], linear[1], spare)

        def cost(residual: np.ndarray, deviation: np.ndarray = deviation) -> np.ndarray:
            return OUTLIER**2 * np.nansum(np.log1p((residual / (OUTLIER * deviation)) ** 2), 1)

        weight = np.nan_to_num(1 / np.hypot(deviation, linear[1] / OUTLIER))
        residual, by_pose, by_rig = (
            np.nan_to_num(linear[1]) * weight,
            linear[2] * weight[..., None],
            linear[3] * weight[..., None] * spread[columns],
        )
        matrix, target, elimination = _reduced(columns, len(values), residual, by_pose, by_rig)
        before = cost(linear[1])
        for _ in range(8):
            damped = matrix + np.diag(1 + damping * 1e-3 * np.diag(matrix))
            step = scipy.linalg.cho_solve(scipy.linalg.cho_factor(damped), target - (values - prior) / spread)
            left = residual - np.einsum("fck,ck->fc", by_rig, step[columns])
            trial = values + step * spread, _moved(rig, seen, np.einsum("fkc,fc->fk", elimination, left))
            # A frame whose own step overshoots keeps its pose, so that one bad frame cannot veto the rig's step.
            moved, stayed = (cost(_linearised(rig, trial[0], poses)[1]) for poses in (trial[1], seen))
            gain = (
                before.sum()
                - np.minimum(moved, stayed).sum()
                + np.sum(((values - prior) ** 2 - (trial[0] - prior) ** 2) / spread**2)
            )
            damping *= 0.1 if gain > 0 else 30
            if gain > 0:
                values, seen = (
                    trial[0],
                    Observations(
                        *(np.where((moved <= stayed)[:, None], a, b) for a, b in zip(trial[1], seen, strict=True))
                    ),
                )
                break
        linear = _linearised(rig, values, seen)
        if gain < 1 + 1e-5 * before.sum():
            break
    return Adjusted(values, np.linalg.inv(matrix + np.eye(len(values))) * np.outer(spread, spread), seen)


def _reduced(
    columns: np.ndarray, size: int, residual: np.ndarray, by_pose: np.ndarray, by_rig: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The rig's normal equations with the poses eliminated, and what turns residuals into each pose's step."""
    matrix, target = np.zeros((size, size)), np.zeros(size)
    np.add.at(matrix, (columns[:, :, None], columns[:, None]), by_rig.transpose(1, 2, 0) @ by_rig.transpose(1, 0, 2))
    normal = by_pose.mT @ by_pose
    inverse_root = np.linalg.inv(np.linalg.cholesky(normal * (1 + 1e-9 * np.eye(5)) + 1e-9 * np.eye(5)))
    basis = inverse_root @ by_pose.mT
    left = residual - np.einsum("fkc,fk->fc", basis, np.einsum("fkc,fc->fk", basis, residual))
    np.add.at(target, columns, np.einsum("fck,fc->ck", by_rig, left))
    gather = scipy.sparse.csr_array((np.ones(columns.size), (columns.ravel(), np.arange(columns.size))))
    for start in range(0, len(basis), SLAB) if by_pose.any() else ():
        coupling = (
            gather
            @ (basis[start : start + SLAB, ..., None] * by_rig[start : start + SLAB, None]).reshape(-1, columns.size).T
        )
        matrix -= coupling @ coupling.T
    return matrix + np.diag(1e-12 * abs(np.diag(matrix))), target, inverse_root.mT @ basis


def _moved(rig: Rig, seen: Observations, step: np.ndarray) -> Observations:
    reach = 0.3 * np.linalg.norm(seen.position[:, None] - rig.positions, axis=-1).min(1)
    step = step / np.maximum(np.linalg.norm(step[:, :3], axis=1) / reach, 1)[:, None]
    first, second = perpendiculars(seen.direction.T)
    direction = seen.direction + step[:, 3:4] * first.T + step[:, 4:] * second.T
    return seen._replace(
        position=seen.position + step[:, :3], direction=direction / np.linalg.norm(direction, axis=1, keepdims=True)
    )
