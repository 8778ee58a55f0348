"""One pair of a rig's sensors as a rig of its own, and what all the sensors say of its pose."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from mptjax._core.arrays import Numeric
from mptjax._core.lanes import total
from mptjax.solve.frames import Frames
from mptjax.solve.implicit import polished, stationary
from mptjax.solve.model import Model
from mptjax.solve.newton import Poses, linearised
from mptjax.sparse.pair import PAIR, RootStarts

CHANNELS = sum(PAIR)
STEPS = {"float32": 20, "float64": 300}
"""The most steps of a descent. Where a pair has no exact solution it only creeps, which float64 can follow."""
MOST_BEYOND = 100.0
"""The most that lying outside the volume counts against a root."""
WILD = 1e12
"""The largest chi-square that is told apart. The square of it is still a float32."""
RIGHT_ROOT = 0.1
"""The share of the whole rig's reading that a pair's pose may leave over, and still be known for the right root."""


class Average(NamedTuple):
    """The pairs' average `pose`, whether any pair was `usable`, and whether another root suits the readings too."""

    pose: Array
    usable: Array
    ambiguous: Array


def restricted(model: Model, frames: Frames, pair: Int[Numeric, "2 #lanes"]) -> tuple[Model, Frames]:
    """The model and the frames of two sensors, which may differ by frame. A pair that lacks a channel has no weight."""
    sensors, axes = (jnp.asarray(a)[..., 0][:, :, pair] for a in (model.sensors, model.axes))
    two = dataclasses.replace(model, sensors=sensors, axes=axes, counts=PAIR, starts=RootStarts())
    values, weights, even = (jnp.take_along_axis(a, pair[None], 1, mode="promise_in_bounds") for a in frames[:3])
    used = jnp.sum(weights > 0, (0, 1), dtype=values.dtype)
    return two, Frames(values, weights * (used == CHANNELS), even * (used == CHANNELS), frames.scale, used, None)


def finished(two: Model, frames: Frames, pose: Poses) -> Poses:
    """The pair's least-squares `pose` to the precision of the arithmetic, and with its derivatives."""
    if pose.dtype == jnp.float64:  # in float32 the gain would be lost in rounding
        pose = polished(*lax.stop_gradient((two, frames)), pose)
    return stationary(two, frames, pose)


def misfit(model: Model, frames: Frames, pose: Poses) -> Array:
    """The chi-square of `pose`, kept finite."""
    return jnp.clip(jnp.nan_to_num(linearised(model, frames, pose).chi_square, nan=WILD), 0, WILD)


def credit(frames: Frames, chi_square: Array) -> Array:
    """The weight of a pose with this `chi_square` over all channels, which gives a wild one next to no say."""
    return (1 + chi_square / jnp.maximum(frames.used, 1)) ** -2


def explains(model: Model, frames: Frames, pose: Poses) -> Array:
    """Whether `pose` accounts for nearly all that the rig reads. A pair's wrong root does not; its noisy one does."""
    left = linearised(model, frames._replace(weights=frames.even), pose).chi_square
    return left < RIGHT_ROOT**2 * total(total((frames.values * frames.even) ** 2))
