"""A path's rates of change, with the direction's measured along the sphere."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import cross, dot, normalised, perpendiculars
from mptjax._core.lanes import stored
from mptjax.sources.source import Source

COORDINATES = Source.unknowns - 1
"""The numbers that fix a pose along a path, whose strength is one for all frames."""

Path = Float[Array, "pose frames lanes"]
"""Position, then unit direction."""


class Rates(NamedTuple):
    """`velocity` (5, frames, lanes) leads to the next frame: three of position, and two along the `tangents`.

    The tangents (2, 3, frames, lanes) are carried along the path without twisting, so a steady turn has a
    constant velocity, and `kicks`, the changes in velocity at each frame, are zero for it.
    """

    tangents: Array
    velocity: Array
    kicks: Array


def shifted(values: Array, frames: int) -> Array:
    """`values` (..., frames, lanes) as they are that many `frames` later, with the ends repeated."""
    length = values.shape[-2]
    padding = [(0, 0)] * (values.ndim - 2) + [(max(-frames, 0), max(frames, 0)), (0, 0)]
    return lax.slice_in_dim(jnp.pad(values, padding, "edge"), max(frames, 0), max(frames, 0) + length, axis=-2)


def rates(path: Path, intervals: Float[Array, "frames lanes"]) -> Rates:
    here, there = path[3:], stored(shifted(path, 1))

    def carry(tangent: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = ends
        moved = tangent - (a + b) * (dot(tangent, b) / (1 + 1e-4 + dot(a, b)))
        return normalised(moved - b * dot(moved, b)), tangent

    ends = (here.swapaxes(0, 1), there[3:].swapaxes(0, 1))
    first = lax.scan(carry, perpendiculars(here[:, 0])[0], ends)[1].swapaxes(0, 1)
    tangents = stored(jnp.stack([first, cross(here, first)]))
    chord = there[3:] - here
    across = stored(jnp.stack([dot(tangents[0], chord), dot(tangents[1], chord)]))
    sine = jnp.sqrt(dot(across, across) + 1e-16)
    turn = across * stored(jnp.arctan2(sine, dot(here, there[3:])) / sine)
    velocity = stored(jnp.concatenate([there[:3] - path[:3], turn]) / intervals)
    return Rates(tangents, velocity, velocity - shifted(velocity, -1))


def moved(path: Path, tangents: Array, step: Float[Array, "coordinates frames lanes"]) -> Path:
    """`path` after a `step` in its five coordinates."""
    turned = normalised(path[3:] + step[3] * tangents[0] + step[4] * tangents[1])
    return jnp.concatenate([path[:3] + step[:3], turned])
