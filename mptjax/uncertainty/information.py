"""The Cramér-Rao covariance of poses, with the poses on the last axis."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import TINY, Numeric, as_precision, dot, namespace, perpendiculars, unit
from mptjax._core.lanes import diagonal, identity, inners, outer, own_blocks, product, stored, total
from mptjax.rig.instrument import MICROTESLA, Instrument
from mptjax.rig.noise import noise_variance
from mptjax.rig.rig import Rig
from mptjax.sources.source import Reading

TOUCHING = 1e-6
"""A sensor this close to the magnet, in rig sizes, would read infinity, and is left out."""

Vectors = Float[Array, "3 lanes"]


class Channels(NamedTuple):
    """Each channel's `offset`, `range` and noise, in µT and in the slots of an instrument."""

    offset: Numeric
    range: Numeric
    absolute: Numeric
    relative: Numeric

    @classmethod
    def of(cls, rig: Rig, instrument: Instrument) -> "Channels":
        assert rig.noise is not None
        values = [a / MICROTESLA for a in (rig.offset, rig.range, rig.noise.absolute)] + [rig.noise.relative]
        return as_precision(cls(*map(instrument.each_slot, values)), instrument.length.dtype, namespace(values))


def unit_reading(instrument: Instrument, position: Vectors, moment: Vectors) -> tuple[Reading, Array]:
    """The `Reading` of a `moment` (A·m²) at `position` (m from the instrument's origin), and its `scale` (µT)."""
    size = jnp.sqrt(dot(moment, moment) + 1e-36)
    position, direction = (v[:, None, None] for v in (position / instrument.length, moment / size))
    touching = total((instrument.sensors - position) ** 2) < TOUCHING**2
    pose = jnp.concatenate(jnp.broadcast_arrays(position + touching, direction))
    scale = size / instrument.moment_unit
    return instrument.read(pose, 1 - touching.astype(pose.dtype), scale), scale


def covariance(
    instrument: Instrument,
    channels: Channels | None,
    position: Vectors,
    moment: Vectors,
    known_strength: bool,
    magnets: int = 1,
) -> Float[Array, "pose pose lanes"]:
    """(PᵀΣ⁻¹P)⁻¹ in SI units under the noise of the `channels` or, with none, (PᵀP)⁻¹.

    P is orthogonalised, not squared, so float32 stays accurate next to a sensor. At a singular pose the variances
    are as large as rounding allows, some 10¹³ times the usual in float32.

    Several `magnets` lie side by side in the lanes, and each one's covariance allows for the others.
    """
    (value, by_position, by_moment), scale = unit_reading(instrument, position, moment)
    if known_strength:
        turns = jnp.stack(perpendiculars(unit(moment, 0)))
        by_moment = jnp.stack([dot(by_moment, turn[:, None, None]) for turn in turns])
    rows = jnp.concatenate([by_position * scale, by_moment])
    if magnets > 1:
        rows = jnp.moveaxis(rows.reshape(*rows.shape[:-1], magnets, -1), -2, 1).reshape(
            len(rows) * magnets, *value.shape[:2], -1
        )
    if channels is not None:
        clean = total(jnp.moveaxis((scale * value).reshape(*value.shape[:2], magnets, -1), -2, 0))
        # No channel is better than the arithmetic, and a clipped one says nothing.
        rounding = 10 * jnp.finfo(clean.dtype).eps * lax.stop_gradient(abs(clean).max((0, 1))) + 1e-12
        variance = noise_variance(channels.absolute, channels.relative, clean + channels.offset) + rounding**2
        rows *= jnp.where(abs(clean + channels.offset) < channels.range, lax.rsqrt(variance), 0)
    inverse = own_blocks(_inverse_gram(stored(rows).reshape(len(rows), -1, rows.shape[-1])), magnets)
    if known_strength:
        for _ in range(2):
            inverse = jnp.concatenate([inverse[:3], product(turns.swapaxes(0, 1), inverse[3:])]).swapaxes(0, 1)
    units = jnp.repeat(jnp.stack([instrument.length, instrument.moment_unit]), 3)[:, None]
    return inverse * outer(units / MICROTESLA if channels is None else units)


def _orthonormalised(rows: Float[Array, "n channels lanes"]) -> tuple[Array, Array]:
    """Q and L⁻¹, where `rows` = L·Q and Q has orthonormal rows (modified Gram-Schmidt)."""
    count, channels, lanes = rows.shape
    (sizes,) = inners([(rows, rows)], 1)
    groups = jnp.concatenate([jnp.broadcast_to(total(part), part.shape) for part in (sizes[:3], sizes[3:])])
    rest = jnp.concatenate([rows, jnp.broadcast_to(identity(count, rows), (count, count, lanes))], 1)
    done = []
    for floor in jnp.finfo(rows.dtype).eps ** 2 * groups + TINY:
        (overlaps,) = inners([(rest[:, :channels], rest[:1, :channels])], 1)
        inverse = stored(lax.rsqrt(overlaps[0] + floor))
        done.append(rest[0] * inverse)
        rest = stored(rest[1:] - (overlaps[1:] * inverse**2)[:, None] * rest[0])
    return stored(tuple(jnp.stack([row[part] for row in done]) for part in (slice(channels), slice(channels, None))))


@jax.custom_jvp
def _inverse_gram(rows: Float[Array, "n channels lanes"]) -> Float[Array, "n n lanes"]:
    root = _orthonormalised(rows)[1]
    return product(root.swapaxes(0, 1), root)


@_inverse_gram.defjvp
def _derivative(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """dC = −C·d(rows·rowsᵀ)·C, which is far cheaper than differentiating the orthogonalisation."""
    orthonormal, root = _orthonormalised(primals[0])
    inverse, dual = product(root.swapaxes(0, 1), root), product(root.swapaxes(0, 1), orthonormal)
    # One sum for each row, so that reverse mode gets an unrolled product and no long reduction.
    change = jnp.stack([jnp.sum(tangents[0] * row, 1) for row in dual])
    half = jnp.stack([jnp.sum(change * row, 1) for row in inverse])
    return inverse, -half - half.swapaxes(0, 1)


def largest_eigenvalue(matrix: Float[Array, "3 3 lanes"]) -> Float[Array, " lanes"]:
    """Of a positive semi-definite matrix, by repeated squaring. Its gradient stays finite where eigenvalues meet."""

    def square(_: Array, power: Array) -> Array:
        power = product(power, power)
        return power / total(diagonal(power))

    scaled = lax.stop_gradient(matrix / total(diagonal(matrix)))
    return jnp.sum(matrix * lax.fori_loop(0, 16 if matrix.dtype == jnp.float32 else 36, square, scaled), (0, 1))


def orientation_variance(bound: Float[Array, "pose pose ..."], moment: Float[Array, "3 ..."]) -> Array:
    """The mean squared angle (rad²) from the true direction."""
    turns = perpendiculars(unit(moment, 0))
    return sum(dot(turn, total(bound[3:, 3:] * turn[:, None])) for turn in turns) / dot(moment, moment)
