"""The Cramér-Rao covariance of poses, with the poses on the last axis."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax.arrays import dot, perpendiculars, unit
from mptjax.lanes import diagonal, identity, inners, product, stored, total
from mptjax.physics.dipole import MU0_OVER_4PI, response
from mptjax.rig.noise import noise_variance
from mptjax.rig.rig import Rig

Vectors = Float[Array, "3 lanes"]


def channel_geometry(rig: Rig, position: Vectors) -> tuple[Float[Array, "3 channels lanes"], Array]:
    """Each channel's offset from the magnet, and its axis."""
    sensors, axes = (jnp.asarray(a, position.dtype).T for a in (rig.positions[rig.sensor_of_channel], rig.axes))
    return sensors[..., None] - position[:, None], axes[..., None]


def covariance(
    rig: Rig, position: Vectors, moment: Vectors, known_strength: bool, weighted: bool = True
) -> Float[Array, "6 6 lanes"]:
    """(PᵀΣ⁻¹P)⁻¹ under the rig's noise, or (PᵀP)⁻¹ if not `weighted`.

    P is orthogonalised, not squared, so float32 stays accurate next to a sensor. At a singular pose the variances
    are as large as rounding allows, some 10¹³ times the usual in float32.
    """
    dtype, (offset, axes) = position.dtype, channel_geometry(rig, position)
    touching = dot(offset, offset) < 1e-14
    size = jnp.sqrt(dot(moment, moment) + 1e-36)
    value, by_position, by_moment = response(jnp.where(touching, 1e-3, offset), moment[:, None] / size, axes)
    if weighted:
        assert rig.noise is not None
        # In microtesla, whose squares are safe in float32.
        clean = 1e6 * MU0_OVER_4PI * size * value
        zero, limit, absolute, relative = (
            jnp.asarray(a, dtype).reshape(-1, 1)
            for a in (1e6 * rig.offset, 1e6 * rig.range, 1e6 * rig.noise.absolute, rig.noise.relative)
        )
        # No channel is better than the arithmetic, and a clipped one says nothing.
        rounding = 10 * jnp.finfo(dtype).eps * lax.stop_gradient(abs(clean).max(0)) + 1e-12
        variance = noise_variance(absolute, relative, clean + zero) + rounding**2
        weight = jnp.where(abs(clean + zero) < limit, 1e6 * MU0_OVER_4PI * lax.rsqrt(variance), 0)
    else:
        weight = jnp.ones_like(value)
    if known_strength:
        turns = jnp.stack(perpendiculars(unit(moment, 0)))
        by_moment = jnp.stack([dot(by_moment, turn[:, None]) for turn in turns])
    inverse = _inverse_gram(stored(jnp.concatenate([by_position * size, by_moment]) * jnp.where(touching, 0, weight)))
    if known_strength:
        for _ in range(2):
            inverse = jnp.concatenate([inverse[:3], product(turns.swapaxes(0, 1), inverse[3:])]).swapaxes(0, 1)
    return inverse if weighted else inverse / MU0_OVER_4PI**2


def _orthonormalised(rows: Float[Array, "n channels lanes"]) -> tuple[Array, Array]:
    """Q and L⁻¹, where `rows` = L·Q and Q has orthonormal rows (modified Gram-Schmidt)."""
    count, channels, lanes = rows.shape
    (sizes,) = inners([(rows, rows)], 1)
    groups = jnp.concatenate([jnp.broadcast_to(total(part), part.shape) for part in (sizes[:3], sizes[3:])])
    rest = jnp.concatenate([rows, jnp.broadcast_to(identity(count, rows), (count, count, lanes))], 1)
    done = []
    for floor in jnp.finfo(rows.dtype).eps ** 2 * groups + 1e-20:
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


def orientation_variance(bound: Float[Array, "6 6 ..."], moment: Float[Array, "3 ..."]) -> Array:
    """The mean squared angle (rad²) from the true direction."""
    turns = perpendiculars(unit(moment, 0))
    return sum(dot(turn, total(bound[3:, 3:] * turn[:, None])) for turn in turns) / dot(moment, moment)
