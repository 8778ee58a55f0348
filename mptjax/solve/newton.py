"""Least squares on the field equations, for the pose of each frame."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import TINY, dot, normalised
from mptjax._core.lanes import diagonal, gram, identity, outer, stored, sweep, total
from mptjax._core.least_squares import Damping, Minimum, Problem, minimise
from mptjax.rig.instrument import each_magnet, is_present
from mptjax.solve.frames import Frames
from mptjax.solve.model import Model
from mptjax.sources.source import Source

LAST_GAIN = {"float32": 0.1, "float64": 1e-8}
"""The gain in chi-square below which a step is the last: it moves the pose 0.3 or 10⁻⁴ standard errors."""
LANDING = 5e-4
"""The squared error, in standard errors, that a last step may leave."""
REACH = 0.5
"""The share of the way to the nearest sensor that one step may go. The field is far from linear beyond that."""

Poses = Float[Array, "pose lanes"]
Normal = Float[Array, "pose+1 pose+1 lanes"]
"""[[JᵀJ, Jᵀr], [rᵀJ, χ²]]."""


class Solution(NamedTuple):
    """A pose, and from the normal equations there: covariance, Newton step, and chi-square before and after it."""

    pose: Array
    covariance: Array
    step: Array
    chi_square: Array
    remaining: Array

    @property
    def gain(self) -> Array:
        return self.chi_square - self.remaining


def lands(model: Model, solution: Solution) -> Array:
    """Whether the solution's step is short enough to end within a small part of a standard error of the minimum.

    A Gauss-Newton step leaves about its length squared, over the distance to the nearest sensor.
    """
    reach = dot(solution.step[:3], solution.step[:3]) / model.nearest_sensor(solution.pose[:3]) ** 2
    return (2 * solution.gain < solution.remaining) & (solution.gain * reach < LANDING)


class Linearised(NamedTuple):
    """The weighted Jacobian's rows for the position and the moment, and the weighted residual: (·, slots, lanes)."""

    by_position: Array
    by_moment: Array
    residual: Array

    @property
    def jacobian(self) -> Float[Array, "pose slots lanes"]:
        return jnp.concatenate([self.by_position, self.by_moment])

    @property
    def chi_square(self) -> Float[Array, " lanes"]:
        return total(self.residual[0] ** 2)


def with_source(model: Model, frames: Frames) -> Model:
    """`model` with the frames' own source, if they have one."""
    return model if frames.source is None else dataclasses.replace(model, source=frames.source)


def linearised(model: Model, frames: Frames, pose: Poses, hold: Any = True) -> Linearised:
    """The field equations at `pose`. With a known strength and `hold`, the moment can only turn.

    `hold` is one value, or one for each of `each_magnet`'s lanes.
    """
    predicted, by_position, by_moment = with_source(model, frames).read(pose, frames.weights, frames.scale)
    if frames.strength is not None:
        each = (3, *(len(pose) // Source.unknowns,) * (len(pose) > Source.unknowns))
        moment = pose[len(pose) // 2 :].reshape(*each, 1, 1, -1)
        slopes = by_moment.reshape(*each, *by_moment.shape[1:])
        hold = jnp.reshape(hold, moment.shape[1:]) if np.ndim(hold) else hold
        by_moment = (slopes - hold * moment * (dot(slopes, moment) / (dot(moment, moment) + TINY))).reshape(
            by_moment.shape
        )
    blocks = stored((by_position, by_moment, (frames.values * frames.weights - predicted)[None]))
    return Linearised(*(block.reshape(len(block), -1, pose.shape[-1]) for block in blocks))


def pinned(normal: Array, frames: Frames, pose: Poses, hold: Any = True) -> tuple[Array, Array]:
    """`normal` made regular along held strengths and for absent magnets, and what the former adds to the covariance."""
    (size, lanes), magnets, each = pose.shape, len(pose) // Source.unknowns, each_magnet(pose)

    def padded(rows: Array, before: int) -> Array:
        return jnp.pad(rows.reshape(-1, lanes), ((before, len(normal) - size), (0, 0)))

    if magnets > 1:
        normal += identity(len(normal), normal) * padded(jnp.broadcast_to(~is_present(each), each.shape), 0)
    if frames.strength is None:
        return normal, jnp.zeros((size, size, 1), normal.dtype)
    root = jnp.sqrt(total(diagonal(normal)[size // 2 : size].reshape(3, -1)) + TINY**0.5)
    stiffness, compliance = (outer(padded(hold * normalised(each[3:]) * a, size // 2)) for a in (root, 1 / root))
    if magnets > 1:
        owner = np.arange(len(normal)) % magnets
        stiffness, compliance = (a * (owner[:, None] == owner)[..., None] for a in (stiffness, compliance))
    return normal + stiffness, compliance[:size, :size]


def normal_equations(model: Model, frames: Frames, pose: Poses, hold: Any = True) -> Normal:
    return gram(*linearised(model, frames, pose, hold))


def solved(frames: Frames, pose: Poses, normal: Normal, hold: Any = True) -> Solution:
    """The solution of the `normal` equations at `pose`."""
    normal, held = pinned(normal, frames, pose, hold)
    swept = sweep(normal, len(pose))
    return Solution(pose, -swept[:-1, :-1] - held, swept[:-1, -1], normal[-1, -1], swept[-1, -1])


def with_strength(frames: Frames, pose: Poses, hold: Any = True) -> Poses:
    """`pose` with the known strength, if there is one."""
    if frames.strength is None:
        return pose
    return jnp.where(hold, jnp.concatenate([pose[:3], normalised(pose[3:]) * frames.strength]), pose)


def advance(model: Model, pose: Poses, step: Poses) -> Poses:
    """Take `step`, shortened for each magnet to stay within `REACH`."""
    each, step = each_magnet(pose), each_magnet(step)
    reach = REACH * model.nearest_sensor(each[:3])
    return (each + step * jnp.minimum(1, reach * lax.rsqrt(dot(step[:3], step[:3]) + 1e-30))).reshape(pose.shape)


def descend(
    model: Model,
    frames: Frames,
    pose: Poses,
    iterations: Any,
    hold: Any = True,
    damping: float = 1e-3,
    last_gain: Any = None,
    equations: Callable[[Poses], Normal] | None = None,
) -> tuple[Poses, Normal]:
    """Levenberg-Marquardt from `pose`, with this first `damping`. Returns the best pose and its normal equations.

    Unless the `last_gain` is given, it goes further than the quick attempt does, as if no last step followed.
    `equations` may replace the frames' own.
    """
    last_gain = LAST_GAIN[pose.dtype.name] / 100 if last_gain is None else last_gain
    equations = equations or (lambda pose: normal_equations(model, frames, pose, hold))
    size, lanes = pose.shape

    def propose(best: Array, normal: Array, damping: Array, count: Array) -> tuple[Array, Array]:
        damped = pinned(normal, frames, best, hold)[0] * (1 + damping * identity(size + 1, normal))
        step = sweep(damped, size)[:-1, -1]
        settled = ~(total(step * normal[:-1, -1]) > last_gain)
        return with_strength(frames, advance(model, best, step), hold), settled

    problem = Problem(lambda pose, count: equations(pose), propose, lambda a, b: a[-1, -1] <= b[-1, -1])
    blank = jnp.zeros((size + 1, size + 1, lanes), pose.dtype)
    start = Minimum(with_strength(frames, pose, hold), blank, jnp.ones(lanes, bool))
    return minimise(problem, start, iterations, Damping(damping, 10 * float(jnp.finfo(pose.dtype).eps)))[:2]
