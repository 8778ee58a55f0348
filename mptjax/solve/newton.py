"""Least squares on the field equations, for a pose (6, lanes): position, then moment."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax.arrays import dot, normalised
from mptjax.lanes import gram, identity, stored, sweep, total
from mptjax.physics.dipole import response
from mptjax.solve.model import Frames, Model

Pose = Float[Array, "6 lanes"]


class Solution(NamedTuple):
    """A pose, and from the normal equations there: covariance, Newton step, and chi-square before and after it."""

    pose: Pose
    covariance: Float[Array, "6 6 lanes"]
    step: Pose
    chi_square: Array
    remaining: Array

    @property
    def gain(self) -> Array:
        return self.chi_square - self.remaining


def tolerance(dtype: Any) -> float:
    """The gain in chi-square below which a step is the last: it moves the pose 0.3 or 10⁻⁴ standard errors."""
    return 0.1 if dtype == jnp.float32 else 1e-8


def lands(model: Model, solution: Solution) -> Array:
    """Whether the solution's step is short enough to end within a small part of a standard error of the minimum.

    A Gauss-Newton step leaves about its length squared, over the distance to the nearest sensor.
    """
    reach = dot(solution.step[:3], solution.step[:3]) / model.nearest_sensor(solution.pose[:3]) ** 2
    return (solution.gain < 0.5 * solution.remaining) & (solution.gain * reach < 5e-4)


class Linearised(NamedTuple):
    """The weighted Jacobian's rows for the position and for the moment, and the weighted residual."""

    by_position: Float[Array, "3 channels lanes"]
    by_moment: Float[Array, "3 channels lanes"]
    residual: Float[Array, "1 channels lanes"]

    @property
    def jacobian(self) -> Float[Array, "6 channels lanes"]:
        return jnp.concatenate([self.by_position, self.by_moment])

    @property
    def chi_square(self) -> Float[Array, " lanes"]:
        return total(self.residual[0] ** 2)


def linearised(model: Model, frames: Frames, pose: Pose, hold: Any = True) -> Linearised:
    """The field equations at `pose`. With a known strength and `hold`, the moment can only turn."""
    position, moment = pose[:3, None, None], pose[3:, None, None]
    predicted, by_position, by_moment = response(model.sensors - position, moment, model.axes, frames.weights)
    if frames.strength is not None:
        by_moment -= hold * moment * (predicted / (dot(moment, moment) + 1e-30))
    blocks = stored((by_position, by_moment, (frames.values * frames.weights - predicted)[None]))
    return Linearised(*(block.reshape(len(block), -1, pose.shape[-1]) for block in blocks))


def pinned(normal: Array, frames: Frames, pose: Pose, hold: Any = True) -> tuple[Array, Array]:
    """`normal` made regular along a held strength, and what that adds to the 6 × 6 covariance."""
    if frames.strength is None:
        return normal, jnp.zeros((6, 6, 1), normal.dtype)
    radial = jnp.pad(hold * normalised(pose[3:]), ((3, len(normal) - 6), (0, 0)))
    stiffness = normal[3, 3] + normal[4, 4] + normal[5, 5] + 1e-10
    outer = radial[:, None] * radial
    return normal + stiffness * outer, outer[:6, :6] / stiffness


def normal_equations(model: Model, frames: Frames, pose: Pose, hold: Any = True) -> Float[Array, "7 7 lanes"]:
    """[[JᵀJ, Jᵀr], [rᵀJ, χ²]]."""
    return gram(*linearised(model, frames, pose, hold))


def solved(frames: Frames, pose: Pose, normal: Array, hold: Any = True) -> Solution:
    """The solution of the `normal` equations at `pose`."""
    normal, held = pinned(normal, frames, pose, hold)
    swept = sweep(normal, 6)
    return Solution(pose, -swept[:6, :6] - held, swept[:6, 6], normal[6, 6], swept[6, 6])


def with_strength(frames: Frames, pose: Pose, hold: Any = True) -> Pose:
    """`pose` with the known strength, if there is one."""
    if frames.strength is None:
        return pose
    return jnp.where(hold, jnp.concatenate([pose[:3], normalised(pose[3:]) * frames.strength]), pose)


def advance(model: Model, pose: Pose, step: Pose) -> Pose:
    """Take `step`, shortened so that the magnet goes at most half-way to a sensor."""
    reach = 0.5 * model.nearest_sensor(pose[:3])
    return pose + step * jnp.minimum(1, reach * lax.rsqrt(dot(step[:3], step[:3]) + 1e-30))


def descend(model: Model, frames: Frames, pose: Pose, iterations: Any, hold: Any = True) -> tuple[Pose, Array]:
    """Levenberg-Marquardt from `pose`. Returns the best pose and its normal equations.

    A lane stops for good when it has converged, so that no frame depends on its neighbours.
    """
    lanes, least = pose.shape[-1], 10 * jnp.finfo(pose.dtype).eps

    def iterate(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, active, best, normal, damping, trial = state
        candidate = normal_equations(model, frames, trial, hold)
        better = active & ((candidate[6, 6] <= normal[6, 6]) | (count == 0))
        best, normal = jnp.where(better, trial, best), jnp.where(better, candidate, normal)
        damping = jnp.where(better, jnp.maximum(damping / 8, least), jnp.maximum(damping * 8, 1e-5))
        step = sweep(pinned(normal, frames, best, hold)[0] * (1 + damping * identity(7, normal)), 6)[:6, 6]
        gain = total(step * normal[:6, 6])
        # Heavy damping makes any step small, so only a lightly damped one shows convergence.
        active &= (gain > 1e-2 * tolerance(pose.dtype)) | ((damping > 1e-5) & (damping < 1e2))
        return (count + 1, active, best, normal, damping, with_strength(frames, advance(model, best, step), hold))

    start = with_strength(frames, pose, hold)
    state: Any = (
        0,
        jnp.ones(lanes, bool),
        start,
        jnp.zeros((7, 7, lanes), pose.dtype),
        jnp.full_like(pose[0], 1e-3),
        start,
    )
    _, _, pose, normal, _, _ = lax.while_loop(lambda s: (s[0] < iterations) & s[1].any(), iterate, state)
    return pose, normal
