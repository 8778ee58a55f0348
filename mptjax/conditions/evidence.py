"""What is left of each frame once its pose has absorbed all that it can."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, namespace
from mptjax._core.lanes import gram, inners, map_tiles, sweep_with_determinant, tile_size, total, whiten
from mptjax._runtime.blocks import frame_by_frame, map_blocks
from mptjax._runtime.cache import kernel_result
from mptjax._runtime.kernels import Kernel
from mptjax.solve.frames import Frames, NoiseLevel, Observed, from_si, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import Linearised, linearised, pinned


class Posed(NamedTuple):
    """Frames with their fitted poses, each (recordings, frames, ·)."""

    observed: Observed
    position: Numeric
    moment: Numeric

    def with_noise(self, noise: NoiseLevel) -> "Posed":
        return self._replace(observed=self.observed._replace(noise=NoiseLevel(*(part[..., None] for part in noise))))


@kernel_result
class Evidence(NamedTuple):
    """Each (recordings, frames, ·), with any channels last.

    `residual` is in deviations, `weights` in 1/µT, and the magnet's `signal` in µT. The orthonormal rows `absorbed`
    span the weighted readings that a change of pose can make. `scale` is the typical reading and `deviation` the
    typical noise, in µT.
    """

    residual: Numeric
    weights: Numeric
    signal: Numeric
    absorbed: Numeric
    scale: Numeric
    deviation: Numeric

    @property
    def chi_square(self) -> Numeric:
        return namespace(self.residual).einsum("...c,...c", self.residual, self.residual).astype(float) + 1e-30

    @jax.default_matmul_precision("highest")
    def unabsorbed(self, rows: Float[Numeric, "*frames rows channels"]) -> Float[Numeric, "*frames rows channels"]:
        """What the poses cannot take up of these weighted readings."""
        return rows - (rows @ self.absorbed.mT) @ self.absorbed


@kernel_result
class Misfits(NamedTuple):
    """Each frame's `chi_square`, and the `volume`: the rest of −2 log likelihood, restricted to what a pose leaves."""

    chi_square: Numeric
    volume: Numeric


def evidence(model: Model, posed: Posed, hold: bool, size: int) -> Evidence:
    """The evidence of the frames. With `hold`, their moments can only turn."""
    return frame_by_frame(lambda rows: map_blocks(_evidence_block, model.holding(hold), rows, size), posed)


def misfits(model: Model, posed: Posed, hold: bool, size: int) -> Callable[[NoiseLevel], Misfits]:
    """A function that gives the frames' misfits under trial levels of noise, (trials, recordings)."""

    def under(trials: NoiseLevel) -> Misfits:
        shape, xp = (*trials.absolute.shape, posed.position.shape[1]), namespace(posed, trials)
        frames = jax.tree.map(lambda a: a[None], posed)
        rows = jax.tree.map(
            lambda a: xp.broadcast_to(a, shape + a.shape[3:]).reshape(-1, *a.shape[3:]), frames.with_noise(trials)
        )
        return Misfits(*(a.reshape(shape) for a in map_blocks(_misfit_block, model.holding(hold), rows, size)))

    return under


def _over_tiles(function: Callable[..., Any], model: Model, rows: Posed, count: Array) -> Any:
    def tile(part: Posed) -> Any:
        frames = prepare(model, part.observed)
        pose = from_si(model, frames, part.position, part.moment)
        log_weights = total(total(jnp.log(jnp.where(frames.weights > 0, frames.weights, 1))))
        return function(frames, pose, linearised(model, frames, pose), log_weights)

    return map_tiles(tile, rows, tile_size(*rows.observed.readings.shape), count)


@Kernel
def _misfit_block(model: Model, rows: Posed, count: Array) -> Misfits:
    def tile(frames: Frames, pose: Array, equations: Linearised, log_weights: Array) -> Misfits:
        swept, log_determinant = sweep_with_determinant(pinned(gram(*equations), frames, pose)[0], len(pose))
        return Misfits(abs(swept[-1, -1]) + 1e-30, log_determinant - 2 * log_weights)

    return _over_tiles(tile, model, rows, count)


@Kernel
def _evidence_block(model: Model, rows: Posed, count: Array) -> Evidence:
    def in_order(values: Array) -> Numeric:
        """(·, slots, lanes) as (lanes, ·, channels)."""
        return model.unslotted(jnp.moveaxis(values.reshape(len(values), *model.offset.shape[:2], -1), 0, 2)).T

    def tile(frames: Frames, pose: Array, equations: Linearised, log_weights: Array) -> Evidence:
        absorbed = whiten(pinned(gram(equations.jacobian), frames, pose)[0], equations.jacobian)
        (taken,) = inners([(absorbed, equations.residual)], 1)
        values, weights = (a.reshape(equations.residual.shape) for a in (frames.values, frames.weights))
        signal = jnp.where(weights > 0, values - equations.residual / jnp.where(weights > 0, weights, 1), 0)
        parts = (equations.residual - total(absorbed * taken[:, None]), weights / frames.scale, signal * frames.scale)
        deviation = frames.scale * jnp.exp(-log_weights / jnp.maximum(frames.used, 1))
        residual, weights_in_order, signal_in_order = (in_order(part)[:, 0] for part in parts)
        return Evidence(residual, weights_in_order, signal_in_order, in_order(absorbed), frames.scale, deviation)

    return _over_tiles(tile, model, rows, count)
