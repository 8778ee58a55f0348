"""What is left of each frame once its pose has absorbed all that it can."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, dot, namespace, normalised
from mptjax._core.lanes import gram, map_tiles, quadratic, stored, sweep_with_determinant, tile_size, total, whiten
from mptjax._runtime.blocks import frame_by_frame, map_blocks
from mptjax._runtime.cache import kernel_result
from mptjax._runtime.kernels import Kernel
from mptjax.solve.frames import NoiseLevel, Observed, from_si, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import linearised, pinned
from mptjax.sources.cylinder import multipole

UNIFORM, STRENGTH, SHAPE, RESIDUAL = slice(3), 3, 4, 5
"""The rows of `Evidence.reduced`: a uniform field (µT), a relative change of strength, a shape's leading term."""


class Posed(NamedTuple):
    """Frames with their fitted poses, each (recordings, frames, ·)."""

    observed: Observed
    position: Numeric
    moment: Numeric

    def with_noise(self, noise: NoiseLevel) -> "Posed":
        return self._replace(observed=self.observed._replace(noise=NoiseLevel(*(part[:, None] for part in noise))))


@kernel_result
class Evidence(NamedTuple):
    """Each (recordings, frames, ·), with any channels last.

    `reduced` holds the normal equations of the commonest unknowns with the pose eliminated, and `raw` those of the
    uniform field before that. `volume` is the rest of −2 log likelihood, restricted to what a pose leaves. `scale` is
    the typical reading and `deviation` the typical noise, in µT. Each channel's `residual` is in deviations.
    `strength` holds the frame's own (A·m²) under this noise, and its variance.
    """

    reduced: Numeric
    raw: Numeric
    volume: Numeric
    scale: Numeric
    deviation: Numeric
    residual: Numeric
    strength: Numeric

    @property
    def chi_square(self) -> Numeric:
        return namespace(self.reduced).abs(self.reduced[..., RESIDUAL, RESIDUAL]).astype(float) + 1e-30


@kernel_result
class Leverage(NamedTuple):
    """Each channel's `weights` (1/µT) and the magnet's `signal` (µT), and what a pose can absorb.

    The orthonormal rows `absorbed` span the weighted readings that a change of pose can make.
    """

    weights: Numeric
    signal: Numeric
    absorbed: Numeric


def evidence(model: Model, posed: Posed, hold: bool, size: int) -> Evidence:
    """The evidence of the frames. With `hold`, their moments can only turn."""
    return frame_by_frame(lambda rows: map_blocks(_evidence_block, _shared(model, hold), rows, size), posed)


def leverage(model: Model, posed: Posed, hold: bool, size: int) -> Leverage:
    """What it takes to try any other unknown on the frames."""
    return frame_by_frame(lambda rows: map_blocks(_leverage_block, _shared(model, hold), rows, size), posed)


def _shared(model: Model, hold: bool) -> tuple[Model, np.bool_]:
    """`hold` as a value, so that both cases share one compilation."""
    return model.holding(True), np.bool_(hold)


def _by_channel(model: Model, rows: Float[Array, "rows slots lanes"]) -> Float[Numeric, "lanes rows channels"]:
    slotted = jnp.moveaxis(rows.reshape(len(rows), *model.offset.shape[:2], -1), 0, 2)
    return model.unslotted(slotted).T


@Kernel
def _evidence_block(shared: tuple[Model, Array], rows: Posed, count: Array) -> Evidence:
    model, hold = shared

    def tile(posed: Posed) -> Evidence:
        frames = prepare(model, posed.observed)
        pose = from_si(model, frames, posed.position, posed.moment)
        size, equations = len(pose), linearised(model, frames, pose, hold)
        values, weights = (a.reshape(equations.residual.shape) for a in (frames.values, frames.weights))
        shape = multipole(3, model.sensors - pose[:3, None, None], pose[3:, None, None], model.axes)
        others = (
            model.axes.reshape(3, -1, 1) * (weights / frames.scale),
            values * weights - equations.residual,
            shape.reshape(weights.shape) * weights,
            equations.residual,
        )
        normal = gram(equations.jacobian, stored(jnp.concatenate(others)))
        swept, log_determinant = sweep_with_determinant(pinned(normal, frames, pose, hold)[0], size)
        log_weights = total(jnp.log(jnp.where(weights > 0, weights, 1))[0])
        moment, unit = pose[3:] + swept[3:size, -1], model.moment_unit * frames.scale
        spread = -quadratic(swept[3:size, 3:size], normalised(pose[3:]))
        return Evidence(
            swept[size:, size:].transpose(2, 0, 1),
            normal[size:, size:][UNIFORM, UNIFORM].transpose(2, 0, 1),
            log_determinant - 2 * log_weights,
            frames.scale,
            frames.scale * jnp.exp(-log_weights / jnp.maximum(frames.used, 1)),
            _by_channel(model, equations.residual - total(equations.jacobian * swept[:size, -1, None]))[:, 0],
            jnp.stack([unit * jnp.sqrt(dot(moment, moment)), unit**2 * spread], 1),
        )

    return map_tiles(tile, rows, tile_size(*rows.observed.readings.shape), count)


@Kernel
def _leverage_block(shared: tuple[Model, Array], rows: Posed, count: Array) -> Leverage:
    model, hold = shared

    def tile(posed: Posed) -> Leverage:
        frames = prepare(model, posed.observed)
        pose = from_si(model, frames, posed.position, posed.moment)
        equations = linearised(model, frames, pose, hold)
        absorbed = whiten(pinned(gram(equations.jacobian), frames, pose, hold)[0], equations.jacobian)
        values, weights = (a.reshape(equations.residual.shape) for a in (frames.values, frames.weights))
        signal = jnp.where(weights > 0, values - equations.residual / jnp.where(weights > 0, weights, 1), 0)
        both = _by_channel(model, jnp.concatenate([weights / frames.scale, signal * frames.scale]))
        return Leverage(both[:, 0], both[:, 1], _by_channel(model, absorbed))

    return map_tiles(tile, rows, tile_size(*rows.observed.readings.shape), count)
