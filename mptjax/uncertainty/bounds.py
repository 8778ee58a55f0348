"""`sensitivity`, `error_gain` and `error_bound`, for any batch of poses."""

import functools
import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float

from mptjax.arrays import Numeric, is_traced, namespace, working_dtype
from mptjax.blocks import block_size, map_blocks, returned_like
from mptjax.checks import as_poses
from mptjax.errors import InputError
from mptjax.lanes import map_tiles, position_variance, stored, tile_size
from mptjax.physics.dipole import MU0_OVER_4PI, response
from mptjax.rig.rig import Rig, check_rig
from mptjax.uncertainty.information import channel_geometry, covariance, largest_eigenvalue, orientation_variance

Vectors = Float[ArrayLike, "... 3"]


def sensitivity(rig: Rig, position: Vectors, moment: Vectors) -> Float[Array, "... channels 6"]:
    """The paper's P: each reading's derivative by the position (T/m), then by the moment (T per A·m²)."""
    return over_poses("sensitivity", rig, position, moment)


def error_gain(rig: Rig, position: Vectors, moment: Vectors) -> tuple[Numeric, Numeric]:
    """The paper's σ1 (m/T) and σ2 (A·m²/T): the most that an error in the readings moves the position and moment.

    They are the largest singular values of the two halves of P's inverse (Eq 8), or of its pseudo-inverse for more
    than six channels. They are huge at a singular pose.
    """
    return over_poses("gain", rig, position, moment)


def error_bound(rig: Rig, position: Vectors, moment: Vectors, *, known_strength: bool | None = None) -> Numeric:
    """The Cramér-Rao covariance (..., 6, 6), position first, under the rig's noise: no unbiased fit does better.

    The strength counts as known if the rig gives it, unless `known_strength` says otherwise. Channels that would
    clip are left out. Variances are huge at a singular pose.
    """
    return over_poses("bound", rig, position, moment, known_strength)


def _sensitivity(rig: Rig, position: Array, moment: Array, known: bool) -> Array:
    offset, axes = channel_geometry(rig, position)
    _, *slopes = response(offset, moment[:, None], axes, MU0_OVER_4PI)
    return jnp.concatenate(slopes).T


def _gain(rig: Rig, position: Array, moment: Array, known: bool) -> tuple[Array, ...]:
    inverse = covariance(rig, position, moment, False, weighted=False)
    return tuple(
        _never_nan(jnp.sqrt(largest_eigenvalue(inverse[part, part])), position, moment)
        for part in (slice(3), slice(3, 6))
    )


def _bound(rig: Rig, position: Array, moment: Array, known: bool) -> Array:
    return _never_nan(covariance(rig, position, moment, known), position, moment).transpose(2, 0, 1)


def _errors(rig: Rig, position: Array, moment: Array, known: bool) -> tuple[Array, ...]:
    bound = covariance(rig, position, moment, known)
    return tuple(
        _never_nan(jnp.sqrt(v), position, moment)
        for v in (position_variance(bound), orientation_variance(bound, moment))
    )


def _never_nan(values: Array, position: Array, moment: Array) -> Array:
    """Overflow at a singular pose becomes inf. Only a missing pose gives NaN."""
    return jnp.where(jnp.isnan(values) & jnp.isfinite(position + moment).all(0), jnp.inf, values)


_MEASURES: dict[str, Callable[..., Any]] = {
    "sensitivity": _sensitivity,
    "gain": _gain,
    "bound": _bound,
    "errors": _errors,
}


@functools.partial(jax.jit, static_argnames=("measure", "known"))
def _block(rig: Rig, rows: tuple[Array, Array], count: Array, measure: str, known: bool) -> Any:
    def tile(part: tuple[Array, Array]) -> Any:
        return _MEASURES[measure](rig, *stored((part[0].T, part[1].T)), known)

    # Padding has no moment, which would put NaN into the gradient.
    real = (jnp.arange(len(rows[0])) < count)[:, None]
    rows = jax.tree.map(lambda a: jnp.where(real, a, a[0]), rows)
    return map_tiles(tile, rows, tile_size(len(real), rig.channels), len(real) if len(real) <= 1024 else count)


def over_poses(measure: str, rig: Rig, position: Any, moment: Any, known_strength: bool | None = None) -> Any:
    """One of the measures at each pose. "errors" is the RMS error in position (m) and in orientation (rad)."""
    check_rig(rig)
    if measure in ("bound", "errors") and rig.noise is None:
        raise InputError("an error bound needs the rig's noise ([noise]), which it does not give")
    x, m, shape = as_poses(position, moment)
    xp, dtype = namespace(x, m, rig.positions), np.result_type(x.dtype, m.dtype)
    # Measuring from a sensor, before rounding to float32, keeps a rig far from the origin precise.
    origin = rig.positions[0]
    local = eqx.tree_at(lambda r: r.positions, rig, rig.positions - origin)
    rows = tuple(
        xp.broadcast_to(a, shape).reshape(-1, 3).astype(working_dtype(np.zeros((), dtype))) for a in (x - origin, m)
    )
    known = rig.moment is not None if known_strength is None else known_strength
    size = block_size(math.prod(shape[:-1]), rig.channels)
    if is_traced(local, rows):
        size = min(size, 1024)  # a fixed number of tiles, which reverse-mode differentiation needs
    found = map_blocks(_block, local, rows, size, measure=measure, known=known)
    return returned_like(jax.tree.map(lambda a: a.reshape(shape[:-1] + a.shape[1:]), found), position, moment)
