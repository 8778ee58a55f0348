"""What is left of each frame once its pose has absorbed all that it can."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mptjax.arrays import Numeric, namespace
from mptjax.blocks import map_blocks
from mptjax.lanes import gram, map_tiles, sweep_with_determinant, tile_size, total
from mptjax.solve.model import Conditions, Model, from_si, prepare
from mptjax.solve.newton import linearised, pinned


class Sample(NamedTuple):
    """Frames with their fitted poses, each (recordings, frames, ·)."""

    readings: Numeric
    conditions: Conditions
    position: Numeric
    moment: Numeric


class Residuals(NamedTuple):
    """Each (recordings, frames, ·).

    `raw` and `reduced` are the 5 × 5 normal equations of a uniform field (µT) and a relative change of strength,
    with the residual last, before and after the pose is eliminated. `volume` is the log-determinant term of the
    restricted likelihood. `scale` is the typical reading and `deviation` the typical noise, in µT.
    `channels` holds the size of each channel's residual, in deviations.
    """

    raw: Numeric
    reduced: Numeric
    volume: Numeric
    scale: Numeric
    deviation: Numeric
    channels: Numeric

    @property
    def chi_square(self) -> Numeric:
        return abs(self.reduced[..., 4, 4].astype(float)) + 1e-30


def residuals(model: Model, sample: Sample, hold: bool, size: int) -> Residuals:
    """The residuals of `sample`, whose leading axes broadcast. With `hold`, the moments can only turn."""
    xp = namespace(sample)
    shape = np.broadcast_shapes(*(a.shape[:-1] for a in jax.tree.leaves(sample)))
    rows = jax.tree.map(lambda a: xp.broadcast_to(a, shape + a.shape[-1:]).reshape(-1, a.shape[-1]), sample)
    held = dataclasses.replace(model, strength=np.ones((), model.length.dtype) if hold else None)
    found = map_blocks(_block, held, rows, size)
    return jax.tree.map(lambda a: a.reshape(shape + a.shape[1:]), found)


@jax.jit
def _block(model: Model, rows: Sample, count: Array) -> Residuals:
    return map_tiles(lambda part: _tile(model, part), rows, tile_size(*rows.readings.shape), count)


def _tile(model: Model, sample: Sample) -> Residuals:
    frames = prepare(model, sample.readings, sample.conditions)
    pose = from_si(model, frames, sample.position, sample.moment)
    rows = linearised(model, frames, pose)
    weights = frames.weights.reshape(rows.residual.shape[1:])
    uniform = model.axes.reshape(3, -1, 1) * (weights / frames.scale)
    predicted = frames.values.reshape(weights.shape) * weights - rows.residual
    normal = gram(rows.jacobian, jnp.concatenate([uniform, predicted, rows.residual]))
    swept, log_determinant = sweep_with_determinant(pinned(normal, frames, pose)[0], 6)
    log_weights = total(jnp.log(jnp.where(weights > 0, weights, 1)))
    return Residuals(
        normal[6:, 6:].transpose(2, 0, 1),
        swept[6:, 6:].transpose(2, 0, 1),
        log_determinant - 2 * log_weights,
        frames.scale,
        frames.scale * jnp.exp(-log_weights / jnp.maximum(frames.used, 1)),
        abs(
            model.unslotted((rows.residual - total(rows.jacobian * swept[:6, 10, None])).reshape(frames.values.shape))
        ).T,
    )
