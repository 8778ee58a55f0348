"""The joint fit of a rig and its magnet's poses. Each frame's pose is eliminated, so frames cost linear time.

The normal equations are as ill-conditioned as the priors are weak, so this works in float64.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
import scipy.linalg
import scipy.sparse

from mptjax._core.arrays import perpendiculars, unit
from mptjax._core.least_squares import Damping, Minimum, Problem, minimise
from mptjax.calibration.unknowns import Unknowns
from mptjax.conditions.noise import noise_of_residuals
from mptjax.rig.instrument import MICROTESLA
from mptjax.rig.noise import noise_variance
from mptjax.rig.rig import Rig
from mptjax.solve.frames import NoiseLevel
from mptjax.uncertainty.bounds import linearise

OUTLIER = 3.5
"""A residual of this many deviations has half its weight (Cauchy's loss)."""
SLAB = 256
NOISE_SAMPLE = 20_000
RESOLUTION = 1e-7
"""The least noise, as a share of a typical field: that of readings which were once float32."""
DAMPING = Damping(1e-5, 1e-12)
"""Light, because the priors already keep the equations regular."""
SETTLED = 1e-5
"""The fit ends when a step gains under one in chi-square, plus this share of it."""
REACH = 0.3
"""The share of the way to the nearest sensor that a pose may go in one step."""
STEP = 1e-5
"""The step in the logarithm of a magnet's size for its derivative."""


class Observations(NamedTuple):
    """`readings` (frames, channels), and poses (frames, 3). `free` marks the coordinates and turns to be fitted.

    `rates` (frames, recordings, 6) are how fast a reference's position and direction change, in their own recording.
    """

    readings: np.ndarray
    position: np.ndarray
    direction: np.ndarray
    free: np.ndarray
    rates: np.ndarray

    def nudges(self) -> np.ndarray:
        """What one unit of each part of a reference's mismatch adds to each pose, (frames, parts, 6)."""
        marker = np.hstack([-self.direction * ~self.free[:, :3], 0 * self.direction])
        return np.concatenate([marker[:, None], self.rates], 1)

    def matched(self, mismatch: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The magnet's own position and direction."""
        shift = mismatch @ self.nudges()[:, : len(mismatch)]
        return self.position + shift[:, :3], unit(self.direction + shift[:, 3:])


class Adjusted(NamedTuple):
    """The fitted `values`, their `covariance` and their prior's `spread`, and the observations with fitted poses."""

    values: Unknowns
    covariance: np.ndarray
    spread: Unknowns
    seen: Observations

    @property
    def errors(self) -> Unknowns:
        return self.values.holding(np.sqrt(abs(np.diag(self.covariance))))


def _columns(rig: Rig, values: Unknowns) -> np.ndarray:
    """Where in the vector of unknowns those that each channel depends on are, (channels, ·)."""
    positions, axes, offset, *shared = values.holding(np.arange(len(values.vector)))
    return np.column_stack(
        [positions[rig.sensor_of_channel], axes, offset, np.tile(np.concatenate(shared), (rig.channels, 1))]
    )


def _residuals(rig: Rig, values: Unknowns, seen: Observations) -> np.ndarray:
    return _linearised(rig, values, seen, False)[1]


def _linearised(rig: Rig, values: Unknowns, seen: Observations, slopes: bool = True) -> tuple[np.ndarray, ...]:
    """The signal and the residuals, then their `slopes` by the pose's free coordinates and the channel's unknowns."""
    (position, direction), strength = seen.matched(values.mismatch), np.exp(values.log_strength)
    moment, trial = strength * direction, values.in_rig(rig)
    with jax.enable_x64():
        signal, jacobian = map(np.asarray, linearise(trial, position, moment))
        residual = seen.readings - signal - values.offset
        if not slopes:
            return signal, residual
        fields = linearise(Rig.triaxial(trial.positions, source=trial.source), position, moment)[0]
    fields = np.reshape(fields, (len(moment), -1, 3))[:, rig.sensor_of_channel]
    by_position, by_direction = jacobian[..., :3], strength * jacobian[..., 3:]
    larger = (values._replace(log_size=values.log_size + step) for step in STEP * np.eye(len(values.log_size)))
    by_size = [(residual - _residuals(rig, each, seen))[..., None] / STEP for each in larger]
    by_mismatch = np.concatenate([by_position, by_direction], -1) @ seen.nudges()[:, : len(values.mismatch)].mT
    by_strength = by_direction @ direction[..., None]
    by_rig = [-by_position, fields, np.ones_like(by_strength), by_strength, *map(np.nan_to_num, by_size), by_mismatch]
    # A magnet that turns about its marker also moves.
    lever = values.mismatch[:1].sum() * ~seen.free[:, None, :1]
    by_turn = (by_direction - lever * by_position) @ np.stack(perpendiculars(seen.direction.T)).T
    return signal, residual, np.concatenate([by_position, by_turn], -1) * seen.free[:, None], np.concatenate(by_rig, -1)


def _deviations(rig: Rig, signal: np.ndarray, residual: np.ndarray, spare: float) -> np.ndarray:
    """The noise of each reading. Its relative part follows the sensor's whole field, as an error of gain does."""
    size, known = rig.sensor_sizes(signal), np.isfinite(residual)
    typical, some = np.median(size), slice(None, None, max(1, known.sum() // NOISE_SAMPLE))
    errors, sizes = (a[known][some].reshape(1, -1, 1) / MICROTESLA for a in (residual, size))
    with np.errstate(all="ignore"):
        level = noise_of_residuals(errors, sizes, NoiseLevel(np.array([typical]), np.ones(1), np.ones(1))).level
    return np.fmax(noise_variance(level.absolute, level.relative, size) ** 0.5, RESOLUTION * typical) / spare**0.5


def _costs(residual: np.ndarray, deviation: np.ndarray) -> np.ndarray:
    """Cauchy's loss of each frame, which is its chi-square if it has no outlier."""
    return OUTLIER**2 * np.nansum(np.log1p((residual / (OUTLIER * deviation)) ** 2), 1)


class _Local(NamedTuple):
    """The fit at one point. `residual` and its `deviation` are in tesla, and `penalty` is the priors' chi-square.

    The rest is weighted, in units of the priors: what `_reduced` takes, and what it gives.
    """

    residual: np.ndarray
    deviation: np.ndarray
    penalty: float
    weighted: np.ndarray
    by_rig: np.ndarray
    matrix: np.ndarray
    target: np.ndarray
    elimination: np.ndarray


def adjust(rig: Rig, mean: Unknowns, sd: Unknowns, first: Unknowns, seen: Observations, iterations: int) -> Adjusted:
    """Levenberg-Marquardt from the `first` values, with a Gaussian prior of this `mean` and deviation `sd`.

    The noise is estimated anew at every point, so two points are compared under the earlier one's.
    """
    columns, prior, spread, values = _columns(rig, first), mean.vector, sd.vector, first.vector
    spare = max(0.05, 1 - (seen.free.sum() + len(values) / 2) / np.isfinite(seen.readings).sum())

    def penalty(values: np.ndarray) -> float:
        return float(np.sum(((values - prior) / spread) ** 2))

    def examine(point: tuple[np.ndarray, Observations], count: int) -> _Local:
        signal, residual, by_pose, by_rig = _linearised(rig, first.holding(point[0]), point[1])
        deviation = _deviations(rig, signal, residual, spare)
        weight = np.nan_to_num(1 / np.hypot(deviation, residual / OUTLIER))
        weighted, by_rig = np.nan_to_num(residual) * weight, by_rig * weight[..., None] * spread[columns]
        reduced = _reduced(columns, len(values), weighted, by_pose * weight[..., None], by_rig)
        return _Local(residual, deviation, penalty(point[0]), weighted, by_rig, *reduced)

    def propose(point: tuple[np.ndarray, Observations], at: _Local, damping: float, count: int) -> tuple[Any, Any]:
        values, seen = point
        damped = at.matrix + np.diag(1 + damping * np.diag(at.matrix))
        step = scipy.linalg.cho_solve(scipy.linalg.cho_factor(damped), at.target - (values - prior) / spread)
        left = at.weighted - np.einsum("fck,ck->fc", at.by_rig, step[columns])
        trial, poses = values + step * spread, _moved(rig, seen, np.einsum("fkc,fc->fk", at.elimination, left))
        # A frame whose own step overshoots keeps its pose, so that one bad frame cannot veto the rig's step.
        moved, stayed = (_costs(_residuals(rig, first.holding(trial), each), at.deviation) for each in (poses, seen))
        poses = Observations(*(np.where(moved <= stayed, a.T, b.T).T for a, b in zip(poses, seen, strict=True)))
        before = _costs(at.residual, at.deviation).sum()
        gain = before + at.penalty - np.minimum(moved, stayed).sum() - penalty(trial)
        return (trial, poses), abs(gain) < 1 + SETTLED * before

    def improves(new: _Local, old: _Local) -> bool:
        return (
            _costs(new.residual, old.deviation).sum() + new.penalty
            < _costs(old.residual, old.deviation).sum() + old.penalty
        )

    start = Minimum((values, seen), None, np.True_)
    (values, seen), at, _ = minimise(Problem(examine, propose, improves), start, iterations + 1, DAMPING)
    covariance = np.linalg.inv(at.matrix + np.eye(len(values))) * np.outer(spread, spread)
    return Adjusted(first.holding(values), covariance, sd, seen)


def _reduced(
    columns: np.ndarray, size: int, residual: np.ndarray, by_pose: np.ndarray, by_rig: np.ndarray
) -> tuple[np.ndarray, ...]:
    """The rig's normal equations with the poses eliminated, and what turns residuals into each pose's step."""
    matrix, target = np.zeros((size, size)), np.zeros(size)
    np.add.at(matrix, (columns[:, :, None], columns[:, None]), by_rig.transpose(1, 2, 0) @ by_rig.transpose(1, 0, 2))
    normal, ridge = by_pose.mT @ by_pose, 1e-9 * np.eye(by_pose.shape[-1])
    inverse_root = np.linalg.inv(np.linalg.cholesky(normal * (1 + ridge) + ridge))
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
    reach = REACH * np.linalg.norm(seen.position[:, None] - rig.positions, axis=-1).min(1)
    step = step / np.maximum(np.linalg.norm(step[:, :3], axis=1) / reach, 1)[:, None]
    first, second = perpendiculars(seen.direction.T)
    direction = seen.direction + step[:, 3:4] * first.T + step[:, 4:] * second.T
    return seen._replace(
        position=seen.position + step[:, :3], direction=direction / np.linalg.norm(direction, axis=1, keepdims=True)
    )
