"""A path's rates of change, with the direction's measured along the sphere."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import cross, dot, normalised, perpendiculars
from mptjax._core.lanes import stored
from mptjax.sources.source import Source

COORDINATES = Source.unknowns - 1
"""The numbers that fix a pose along a path, whose strength is one for all frames."""
LONGEST_STEP = 0.3
"""How far one round may move a frame, in rig sizes; its direction may turn by a radian."""

Path = Float[Array, "pose frames lanes"]
"""Position, then unit direction."""


class Rates(NamedTuple):
    """`velocity` (5, frames, lanes) leads to the next frame: three of position, and two along the `tangents`.

    The two tangents (3, frames, lanes) are carried along the path without twisting, so a steady turn has a
    constant velocity, and `kicks`, the changes in velocity at each frame, are zero for it.
    """

    tangents: tuple[Array, Array]
    velocity: Array
    kicks: Array


def shifted(values: Array, frames: int) -> Array:
    """`values` (..., frames, lanes) as they are that many `frames` later, with the ends repeated."""
    length = values.shape[-2]
    return jnp.take(
        values, np.clip(np.arange(length) + frames, 0, length - 1), -2, mode="clip", indices_are_sorted=True
    )


def rates(path: Path, intervals: Float[Array, "frames lanes"]) -> Rates:
    here, there = path[3:], stored(shifted(path, 1))

    def carry(tangent: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = ends
        moved = tangent - (a + b) * (dot(tangent, b) / (1 + 1e-4 + dot(a, b)))
        return normalised(moved - b * dot(moved, b)), tangent

    ends = (here.swapaxes(0, 1), there[3:].swapaxes(0, 1))
    first = lax.scan(carry, perpendiculars(here[:, 0])[0], ends)[1].swapaxes(0, 1)
    first, second = tangents = stored((first, cross(here, first)))
    angle = stored(_angle_over_sine(dot(here, there[3:])))
    turns = [(dot(tangent, there[3:] - here) * angle)[None] for tangent in (first, second)]
    velocity = stored(jnp.concatenate([there[:3] - path[:3], *turns]) / intervals)
    return Rates(tangents, velocity, velocity - shifted(velocity, -1))


def _angle_over_sine(cosine: Array) -> Array:
    """By a Padé approximant of the arctangent of a quarter of the angle, within 10⁻⁸ up to a radian and 10⁻³ beyond.

    XLA does not vectorise `arctan2`.
    """
    diagonal = jnp.sqrt(jnp.maximum(2 + 2 * cosine, 1e-6))
    q = (2 - diagonal) / (2 + diagonal)
    return 8 * (105 + 55 * q) / ((105 + q * (90 + 9 * q)) * diagonal * (2 + diagonal))


def moved(
    path: Path, tangents: tuple[Array, Array], step: Float[Array, "coordinates frames lanes"]
) -> tuple[Path, Array]:
    """`path` after a `step` in its five coordinates, and that step as it was shortened."""
    step = stored(step * stored(lax.rsqrt(1 + dot(step[:3], step[:3]) / LONGEST_STEP**2 + dot(step[3:], step[3:]))))
    turned = normalised(stored(path[3:] + step[3] * tangents[0] + step[4] * tangents[1]))
    return jnp.concatenate([path[:3] + step[:3], turned]), step
