"""Two three-axis sensors: their frame of reference, and starts from their closed form."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mptjax._core.arrays import cross, dot, perpendiculars
from mptjax._core.lanes import stored, total
from mptjax.rig.instrument import ANYWHERE
from mptjax.rig.rig import Rig
from mptjax.solve.frames import Frames
from mptjax.solve.model import Model, model_of
from mptjax.solve.search import Candidates, Starts
from mptjax.sparse.roots import best_starts

PAIR = (3, 3)
"""The channels of each sensor."""


@dataclasses.dataclass(frozen=True)
class RootStarts(Starts):
    """The four distinct roots or near-roots that fit best. They are exact for a dipole with no channel missing."""

    count: ClassVar[int] = 4
    rough: ClassVar[bool] = False

    def finder(self, model: Model) -> Callable[[Frames], Candidates]:
        return functools.partial(likeliest_starts, model)


def solver_model(rig: Rig, dtype: np.dtype) -> Model:
    """The model of any rig, with the closed form's starts if it is a pair."""
    return model_of(rig, dtype, RootStarts() if rig.counts == PAIR else None)


def likeliest_starts(model: Model, frames: Frames) -> Candidates:
    return in_pair_frame(model, frames, functools.partial(best_starts, count=RootStarts.count))


def in_pair_frame(model: Model, frames: Frames, solver: Callable[..., Array], *positions: Array) -> Array:
    """`solver(*positions, b0, b1)`, which works in the pair's frame, as poses (·, k, lanes) of the model."""
    start = model.sensors[:, 0, 0]
    line = model.sensors[:, 0, 1] - start
    length = jnp.sqrt(dot(line, line))
    basis = jnp.stack([line / length, *perpendiculars(line / length)])

    def into(vector: Array) -> Array:
        return total(basis.swapaxes(0, 1) * vector[:, None])

    def out_of(vector: Array) -> Array:
        return total(basis[:, :, None] * vector[:, None])

    rows = model.axes.swapaxes(0, 1)
    dual = jnp.stack([cross(rows[1], rows[2]), cross(rows[2], rows[0]), cross(rows[0], rows[1])])
    fields = stored(total(dual * frames.values[:, None]) / dot(rows[0], dual[0]))
    fields = stored(total(basis.swapaxes(0, 1)[:, :, None] * fields[:, None]))
    poses = stored(solver(*(into(p - start) / length for p in positions), fields[:, 0], fields[:, 1]))
    poses = jnp.concatenate([start[:, None] + length * out_of(poses[:3]), length**3 * out_of(poses[3:])])
    return jnp.where(jnp.isfinite(poses).all(0), poses, ANYWHERE)
