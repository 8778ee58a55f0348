"""From a joint solution to each magnet's covariance and flags."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import TINY, Numeric, dot
from mptjax._core.lanes import diagonal, own_blocks, position_variance, total
from mptjax.results import Status, flag
from mptjax.rig.instrument import each_magnet, is_present
from mptjax.solve.frames import Frames, Observed, each_start
from mptjax.solve.model import Model
from mptjax.solve.newton import Solution
from mptjax.solve.verdict import Rows, doubts, report

FAINT = 4.0
"""A moment of fewer standard errors than this may be noise, or a share of another magnet's."""
SLIGHT = 0.2
"""A magnet with less than this share of another's strength does not crowd it."""
CROWDED = (4.0, 2.5)
"""Two magnets are not told apart within this many of their joint standard errors: in a fit, and about known poses."""


def each_alone(model: Model, frames: Frames, solution: Solution) -> tuple[Frames, Solution]:
    """Each magnet as a frame of its own, whose covariance and degrees of freedom allow for the others."""
    magnets, pose = model.magnets, each_magnet(solution.pose)
    others = total(is_present(pose).reshape(magnets, -1).astype(pose.dtype)) - 1
    used = jnp.where(frames.used < model.unknowns, 0, frames.used - len(pose) * others)
    chi_squares = each_start((solution.chi_square, solution.remaining), magnets)
    each = Solution(pose, own_blocks(solution.covariance, magnets), each_magnet(solution.step), *chi_squares)
    return each_start(frames._replace(used=used), magnets), each


def significance(moment: Float[Numeric, "3 ..."], covariance: Float[Numeric, "pose pose ..."]) -> Array:
    """The square of a moment over its variance."""
    return dot(moment, moment) / (total(diagonal(jnp.asarray(covariance))[3:]) + TINY)


def judged(model: Model, frames: Frames, observed: Observed, solution: Solution, step: bool = False) -> Rows:
    """The rows of a joint `solution`. With `step`, they are those after its step, however long that is."""
    frames, each = each_alone(model, frames, solution)
    flags, crowded = flags_of(model, frames, observed, each, step)
    if step:
        each = each._replace(pose=each.pose + each.step, chi_square=jnp.maximum(each.remaining, 0))
    return report_together(model, frames, each, flags)._replace(rivalled=crowded.reshape(model.magnets, -1).any(0))


def flags_of(model: Model, frames: Frames, observed: Observed, each: Solution, step: bool) -> tuple[Array, Array]:
    """The flags of the lanes of `each_alone`, and which are too close to another magnet."""
    magnets, there = model.magnets, is_present(each.pose)
    # Each has converged if its own part of the step is small, whatever a close pair elsewhere still has to gain.
    gain = jnp.minimum(each.gain, 3 * dot(each.step[:3], each.step[:3]) / position_variance(each.covariance))
    tested = each._replace(remaining=each.remaining if step else each.chi_square - jnp.minimum(each.gain, 1))
    observed = observed._replace(trust=jnp.tile(observed.trust, (magnets, 1)))
    flags = doubts(model.alone, frames, observed, tested._replace(chi_square=tested.remaining + gain * (not step)))
    position, spread = each.pose[:3].reshape(3, magnets, -1), position_variance(each.covariance).reshape(magnets, -1)
    sharp = significance(each.pose[3:], each.covariance) > FAINT**2
    reach = jnp.minimum(
        CROWDED[step] ** 2 * (spread[:, None] + spread), model.nearest_sensor(each.pose[:3]).reshape(magnets, -1) ** 2
    )
    close = total((position[:, None] - position[:, :, None]) ** 2) < reach
    # A slight magnet's errors are too wide to mean this, and the others' own errors allow for it.
    power = dot(each.pose[3:], each.pose[3:]).reshape(magnets, -1)
    close &= ~np.eye(magnets, dtype=bool)[..., None] & (power[:, None] > SLIGHT**2 * power)
    crowded = total(close, jnp.logical_or).ravel() & sharp & (flags & Status.POOR_FIT.value == 0)
    flags = jnp.where(there, flags | flag(crowded | ~sharp, Status.AMBIGUOUS), int(Status.ABSENT))
    return jnp.where(frames.used < model.alone.unknowns, int(Status.TOO_FEW_CHANNELS), flags), crowded


def report_together(model: Model, frames: Frames, each: Solution, flags: Numeric) -> Rows:
    """The rows of the frames of `each_alone`, with their `flags`. No magnet may take a step without the others."""
    rows = report(model.alone, frames, each._replace(step=0 * each.step, remaining=each.chi_square), flags)
    rows = jax.tree.map(lambda a: a.reshape(model.magnets, -1, *a.shape[1:]), rows)
    position, moment = (a.transpose(1, 2, 0).reshape(a.shape[1], -1) for a in rows[:2])
    status = functools.reduce(jnp.bitwise_or, rows.status) & ~Status.ABSENT.value
    covariance = rows.covariance.swapaxes(0, 1)
    return Rows(position, moment, covariance, rows.chi_square[0], rows.dof[0], status, rows.rivalled[0], rows.status.T)
