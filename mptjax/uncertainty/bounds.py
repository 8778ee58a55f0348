"""`sensitivity`, `error_gain` and `error_bound`, for any batch of poses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, namespace, working_dtype
from mptjax._core.checks import as_poses
from mptjax._core.errors import InputError
from mptjax._core.lanes import Count, map_tiles, position_variance, stored, tile_size
from mptjax._runtime.blocks import block_size, map_blocks
from mptjax._runtime.devices import returned_like
from mptjax._runtime.kernels import Kernel
from mptjax.rig.instrument import MICROTESLA, Instrument
from mptjax.rig.rig import Rig, check_rig, magnet_axis, with_magnets
from mptjax.uncertainty.information import Channels, covariance, largest_eigenvalue, orientation_variance, unit_reading

_Seen = tuple[Instrument, Channels | None]


def sensitivity(rig: Any, position: Any, moment: Any) -> Float[Numeric, "... channels pose"]:
    """The paper's P: each reading's derivative by the position (T/m), then by the moment (T per A·m²)."""
    return over_poses("sensitivity", rig, position, moment)


def error_gain(rig: Any, position: Any, moment: Any) -> tuple[Numeric, Numeric]:
    """The paper's σ1 (m/T) and σ2 (A·m²/T): the most that an error in the readings moves the position and moment.

    They are the largest singular values of the two halves of P's inverse (Eq 8), or of its pseudo-inverse for more
    than six channels. They are huge at a singular pose.
    """
    return over_poses("gain", rig, position, moment)


def error_bound(
    rig: Any, position: Any, moment: Any, *, known_strength: bool | None = None, magnets: int | None = None
) -> Numeric:
    """The Cramér-Rao covariance (..., 6, 6), position first, under the rig's noise: no unbiased fit does better.

    The strength counts as known if the rig gives it, unless `known_strength` says otherwise. Channels that would
    clip are left out. Variances are huge at a singular pose.

    With a number of `magnets`, here or in the rig, the poses are (..., magnets, frames, 3), and each magnet's bound is
    that with all the others unknown.
    """
    rig = with_magnets(rig, magnets)
    if (count := rig.magnets) is None:
        return over_poses("bound", rig, position, moment, known_strength)
    *poses, shape = as_poses(position, moment)
    xp, axis = namespace(poses), magnet_axis(count, shape)
    x, m = (xp.moveaxis(xp.broadcast_to(a, shape), axis, -2) for a in poses)
    return xp.moveaxis(over_poses("bound", rig, x, m, known_strength, count), -3, axis)


def linearise(rig: Rig, position: Any, moment: Any) -> tuple[Numeric, Numeric]:
    """The magnet's signal (T), (..., channels), and its `sensitivity`."""
    return over_poses("linearised", rig, position, moment)


def _linearised(seen: _Seen, position: Array, moment: Array, known: bool) -> tuple[Numeric, Numeric]:
    instrument = seen[0]
    (value, by_position, by_moment), scale = unit_reading(instrument, position, moment)
    slopes = (by_position * (scale * MICROTESLA / instrument.length), by_moment * (MICROTESLA / instrument.moment_unit))
    rows = instrument.unslotted(jnp.moveaxis(jnp.concatenate(slopes), 0, 2))
    return instrument.unslotted(value * (scale * MICROTESLA)).T, rows.transpose(2, 0, 1)


def _gain(seen: _Seen, position: Array, moment: Array, known: bool) -> tuple[Array, ...]:
    inverse = covariance(*seen, position, moment, False)
    return tuple(
        _never_nan(jnp.sqrt(largest_eigenvalue(inverse[part, part])), position, moment)
        for part in (slice(3), slice(3, None))
    )


def _bound(seen: _Seen, position: Array, moment: Array, known: bool) -> Array:
    magnets = len(position) // 3
    position, moment = (a.reshape(magnets, 3, -1).swapaxes(0, 1).reshape(3, -1) for a in (position, moment))
    bound = _never_nan(covariance(*seen, position, moment, known, magnets), position, moment)
    return bound.reshape(*bound.shape[:2], magnets, -1).transpose(3, 2, 0, 1).squeeze(1 if magnets == 1 else ())


def _errors(seen: _Seen, position: Array, moment: Array, known: bool) -> tuple[Array, ...]:
    bound = covariance(*seen, position, moment, known)
    return tuple(
        _never_nan(jnp.sqrt(v), position, moment)
        for v in (position_variance(bound), orientation_variance(bound, moment))
    )


def _never_nan(values: Array, position: Array, moment: Array) -> Array:
    """Overflow at a singular pose becomes inf. Only a missing pose gives NaN."""
    return jnp.where(jnp.isnan(values) & jnp.isfinite(position + moment).all(0), jnp.inf, values)


_MEASURES: dict[str, Callable[..., Any]] = {
    "linearised": _linearised,
    "sensitivity": lambda *arguments: _linearised(*arguments)[1],
    "gain": _gain,
    "bound": _bound,
    "errors": _errors,
}


@Kernel
def _block(seen: _Seen, rows: tuple[Array, Array], count: Count, measure: str, known: bool) -> Any:
    def tile(part: tuple[Array, Array]) -> Any:
        return _MEASURES[measure](seen, *stored((part[0].T, part[1].T)), known)

    return map_tiles(tile, rows, tile_size(len(rows[0]), seen[0].channels), count)


def over_poses(
    measure: str, rig: Any, position: Any, moment: Any, known_strength: bool | None = None, magnets: int = 1
) -> Any:
    """One of the measures at each pose. "errors" is the RMS error in position (m) and in orientation (rad).

    The "bound" may be that of several `magnets`, whose axis is the poses' last but one.
    """
    check_rig(rig)
    weighted = measure in ("bound", "errors")
    if weighted and rig.noise is None:
        raise InputError("an error bound needs the rig's noise ([noise]), which it does not give")
    x, m, shape = as_poses(position, moment)
    dtype = np.result_type(working_dtype(x), working_dtype(m))
    instrument = rig.instrument(dtype)
    seen = instrument, Channels.of(rig, instrument) if weighted else None
    rows = tuple(
        namespace(a).broadcast_to(a, shape).reshape(-1, 3 * magnets).astype(dtype) for a in (x - instrument.origin, m)
    )
    known = rig.moment is not None if known_strength is None else known_strength
    size = block_size(len(rows[0]), rig.channels * magnets)
    found = map_blocks(_block, seen, rows, size, measure=measure, known=known)
    return returned_like(
        jax.tree.map(lambda a: a.reshape(shape[:-1] + a.shape[1 + (magnets > 1) :]), found), position, moment
    )
