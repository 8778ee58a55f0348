"""The path that the fit starts from: the frames' own poses where they can be trusted, and straight lines between."""

import functools

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import normalised
from mptjax._core.lanes import stored, total
from mptjax.rig.instrument import ANYWHERE
from mptjax.smooth.path import Path, shifted
from mptjax.smooth.prior import typical

BLURRED = 0.04
"""The standard error, in rig sizes, up to which the fit of a single frame is always close to linear."""
JUMP = 25.0
"""The chi-square of a step that neither noise nor the window's usual motion explains."""
LEAP = 0.25
"""A squared distance is covered in a leap if one step has this share of it."""


def first_path(
    start: Path, variance: Float[Array, "2 frames lanes"], anchored: Array, intervals: Array
) -> tuple[Path, Array]:
    """The path, and the `anchored` frames that it passes through."""
    path = _bridged(start, anchored, intervals)
    stride = strides(path, anchored)
    # Near a singular pose, sharper neighbours give a better start. There, some frames also seem sharp by chance.
    blurred = anchored & (
        variance[0] > jnp.maximum(BLURRED**2, 2 * jnp.maximum(typical(variance[0], anchored), stride[0] / 6))
    )
    doubtful = blurred | (sum(shifted(blurred, k).astype(path.dtype) for k in (-4, -3, -2, -1, 1, 2, 3, 4)) >= 4)
    allowed = jnp.where(anchored, variance, typical(variance, anchored))
    steps = total(_squares(shifted(path, 1) - path))
    for reach in (1, 4, 12):
        # A pose that leaps away from both sides, while they are close to each other, is a wrong one.
        # A fast spin comes back too, but step by step.
        ahead = _squares(shifted(path, reach) - path)
        jumps = total(ahead / (allowed + shifted(allowed, reach) + stride * reach / 3 + 1e-12)) > JUMP
        longest = functools.reduce(jnp.maximum, [shifted(steps, k) for k in range(reach)])
        jumps &= longest > LEAP * total(ahead)
        returns = 4 * total(_squares(shifted(path, reach) - shifted(path, -reach))) < total(ahead)
        doubtful |= jumps & shifted(jumps, -reach) & returns
    anchored &= ~doubtful
    return _bridged(start, anchored, intervals), anchored


def _squares(step: Path) -> Float[Array, "2 frames lanes"]:
    return jnp.stack([total(step[:3] ** 2), total(step[3:] ** 2)])


def strides(path: Path, anchored: Array) -> Float[Array, "2 1 lanes"]:
    """The typical squared step from frame to frame, in position and in direction."""
    return typical(_squares(shifted(path, 1) - path), anchored & shifted(anchored, 1))


def _bridged(start: Path, anchored: Array, intervals: Array) -> Path:
    """`start`, with straight lines across the frames that are not `anchored`."""
    clock = lax.scan(lambda now, interval: (now + interval, now), jnp.zeros_like(intervals[0]), intervals)[1]
    marks = jnp.concatenate([start, clock[None]]).swapaxes(0, 1)

    def nearest(reverse: bool) -> Array:
        """The last anchor's pose and time; a negative time before the first."""
        none = jnp.full_like(marks[0], ANYWHERE).at[-1].set(-1)
        held = lax.scan(lambda last, a: (jnp.where(*a, last),) * 2, none, (anchored, marks), reverse=reverse)[1]
        return held.swapaxes(0, 1)

    left, right = nearest(False), nearest(True)
    share = (clock - left[-1]) / jnp.where(right[-1] > left[-1], right[-1] - left[-1], 1)
    share = stored(jnp.where(left[-1] < 0, 1, jnp.where(right[-1] < 0, 0, share)))
    path = stored(left[:-1] + share * (right[:-1] - left[:-1]))
    return jnp.concatenate([path[:3], normalised(path[3:] + 1e-8)])
