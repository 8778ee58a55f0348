"""What is left of each frame once its pose has absorbed all that it can."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import TINY, Numeric, dot, namespace, unit
from mptjax._core.lanes import (
    Count,
    gram,
    map_tiles,
    own_blocks,
    position_variance,
    quadratic,
    stored,
    sweep_with_determinant,
    tile_size,
    total,
    whiten,
)
from mptjax._runtime.blocks import frame_by_frame, map_blocks
from mptjax._runtime.kernels import Kernel
from mptjax._runtime.traces import kernel_result
from mptjax.rig.instrument import each_magnet, is_present
from mptjax.solve.frames import Frames, NoiseLevel, Observed, from_si, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import linearised, pinned, with_source
from mptjax.solve.verdict import WIDE
from mptjax.sources.cylinder import multipole

POWER = 3
"""That of the distance, by which the field falls."""
UNIFORM, STRENGTH, SHAPE, CUBE, RESIDUAL = slice(3), 3, 4, 5, 6
"""The rows of `Evidence.reduced`: a uniform field (µT), a relative change of strength, a shape's leading term, and the
cube of each signal (mT), by which a sensor first ceases to be linear.
"""


class Posed(NamedTuple):
    """Frames with their fitted poses, each (recordings, frames, ·)."""

    observed: Observed
    position: Numeric
    moment: Numeric

    def with_strength(self, strength: Numeric) -> "Posed":
        """The frames with each recording's `strength` (A·m²), in their own directions."""
        return self._replace(moment=strength[:, None, None] * unit(self.moment))

    def with_noise(self, noise: NoiseLevel) -> "Posed":
        return self._replace(observed=self.observed.with_noise(noise))


@kernel_result
class Evidence(NamedTuple):
    """Each (recordings, frames, ·), with any channels last.

    `reduced` holds the normal equations of the commonest unknowns with the pose eliminated, and `raw` those of the
    uniform field before that. `volume` is the rest of −2 log likelihood, restricted to what a pose leaves. `scale` is
    the typical reading and `deviation` the typical noise, in µT. Each channel's `residual` is in deviations.
    A noisy pose is biased, and `curvature` is the most chi-square that this leaves for an unknown to explain.
    If it was free, `strength` (A·m²) is the frame's best under this noise, with its relative `strength_variance`.
    """

    reduced: Numeric
    raw: Numeric
    volume: Numeric
    scale: Numeric
    deviation: Numeric
    residual: Numeric
    curvature: Numeric
    strength: Numeric
    strength_variance: Numeric

    @property
    def chi_square(self) -> Numeric:
        return namespace(self.reduced).abs(self.reduced[..., RESIDUAL, RESIDUAL]).astype(float) + 1e-30

    def under(self, factor: Numeric) -> "Evidence":
        """The evidence if each recording's noise is this `factor` as large, but for its `volume`."""
        frame = factor[:, None]
        return self._replace(
            reduced=self.reduced / frame[..., None, None] ** 2,
            raw=self.raw / frame[..., None, None] ** 2,
            deviation=self.deviation * frame,
            residual=self.residual / frame[..., None],
            curvature=namespace(self).minimum(self.curvature * frame**2, (POWER * WIDE) ** 2),
            strength_variance=self.strength_variance * frame**2,
        )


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


def deviance(model: Model, posed: Posed, hold: bool, size: int) -> tuple[Numeric, Numeric]:
    """The `chi_square` and `volume` of the evidence, without copying the rest."""

    def wanted(found: Evidence) -> tuple[Numeric, Numeric]:
        return found.chi_square, found.volume

    return frame_by_frame(lambda rows: map_blocks(_evidence_block, _shared(model, hold), rows, size, wanted), posed)


def leverage(model: Model, posed: Posed, hold: bool, size: int) -> Leverage:
    """What it takes to try any other unknown on the frames."""
    return frame_by_frame(lambda rows: map_blocks(_leverage_block, _shared(model, hold), rows, size), posed)


def prepared(model: Model, posed: Posed) -> tuple[Frames, Array]:
    """A tile of frames, and their poses. A relative noise follows the poses' signal and not the readings, in which
    a weak magnet's noise would pass for the signal that causes it.
    """
    frames = prepare(model, posed.observed)
    pose = from_si(model, frames, posed.position, posed.moment)
    if not model.noise_known:
        frames = prepare(
            model,
            posed.observed,
            signal=stored(with_source(model, frames).read(pose, frames.scale, frames.scale).value),
        )
    return frames, pose


def _shared(model: Model, hold: bool) -> tuple[Model, np.bool_]:
    """`hold` as a value, so that both cases share one compilation."""
    return model.holding(model.magnets == 1), np.bool_(hold)


def _by_channel(model: Model, rows: Float[Array, "rows slots lanes"]) -> Float[Numeric, "lanes rows channels"]:
    slotted = jnp.moveaxis(rows.reshape(len(rows), *model.offset.shape[:2], -1), 0, 2)
    return model.unslotted(slotted).T


@Kernel
def _evidence_block(shared: tuple[Model, Array], rows: Posed, count: Count) -> Evidence:
    model, hold = shared

    def summed(values: Numeric) -> Array:
        """Over the magnets, which lie side by side in the lanes."""
        return total(jnp.moveaxis(values.reshape(*values.shape[:-1], model.magnets, -1), -2, 0))

    def tile(posed: Posed) -> Evidence:
        frames, pose = prepared(model, posed)
        size, equations = len(pose), linearised(model, frames, pose, hold)
        values, weights = (a.reshape(equations.residual.shape) for a in (frames.values, frames.weights))
        each = each_magnet(pose)
        shape = multipole(3, model.sensors - each[:3, None, None], each[3:, None, None], model.axes)
        predicted = values * weights - equations.residual
        others = (
            model.axes.reshape(3, -1, 1) * (weights / frames.scale),
            predicted,
            summed(shape).reshape(weights.shape) * weights,
            predicted * (predicted / jnp.where(weights > 0, weights, 1) * frames.scale / 1e3) ** 2,
            equations.residual,
        )
        normal = gram(equations.jacobian, stored(jnp.concatenate(others)))
        swept, log_determinant = sweep_with_determinant(pinned(normal, frames, pose, hold)[0], size)
        log_weights = total(jnp.log(jnp.where(weights > 0, weights, 1))[0])
        best, own = (each + each_magnet(swept[:size, -1]))[3:], own_blocks(swept[:size, :size], model.magnets)
        blur = jnp.fmin(-position_variance(own) / model.nearest_sensor(each[:3]) ** 2, WIDE**2) * is_present(each)
        return Evidence(
            swept[size:, size:].transpose(2, 0, 1),
            normal[size:, size:][UNIFORM, UNIFORM].transpose(2, 0, 1),
            log_determinant - 2 * log_weights,
            frames.scale,
            frames.scale * jnp.exp(-log_weights / jnp.maximum(frames.used, 1)),
            _by_channel(model, equations.residual - total(equations.jacobian * swept[:size, -1, None]))[:, 0],
            POWER**2 * summed(blur),
            model.moment_unit * frames.scale * summed(jnp.sqrt(dot(best, best) + TINY)),
            -summed(quadratic(own[3:, 3:], each[3:]) / (dot(each[3:], each[3:]) ** 2 + TINY)),
        )

    return map_tiles(tile, rows, tile_size(*rows.observed.readings.shape), count)


@Kernel
def _leverage_block(shared: tuple[Model, Array], rows: Posed, count: Count) -> Leverage:
    model, hold = shared

    def tile(posed: Posed) -> Leverage:
        frames, pose = prepared(model, posed)
        equations = linearised(model, frames, pose, hold)
        absorbed = whiten(pinned(gram(equations.jacobian), frames, pose, hold)[0], equations.jacobian)
        values, weights = (a.reshape(equations.residual.shape) for a in (frames.values, frames.weights))
        signal = jnp.where(weights > 0, values - equations.residual / jnp.where(weights > 0, weights, 1), 0)
        both = _by_channel(model, jnp.concatenate([weights / frames.scale, signal * frames.scale]))
        return Leverage(both[:, 0], both[:, 1], _by_channel(model, absorbed))

    return map_tiles(tile, rows, tile_size(*rows.observed.readings.shape), count)
