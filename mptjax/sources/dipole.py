"""The point dipole: its field, the field's derivatives, and the moment behind a field.

In `field` and `moment_behind`, vectors have their three components on the first axis and the rest broadcast, and
the factor μ₀/4π is left to the caller, who usually works in scaled units.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, Scalar, dot, namespace, working_dtype
from mptjax._core.checks import as_poses, as_vectors
from mptjax._core.errors import InputError
from mptjax._core.lanes import stored
from mptjax.sources.source import MU0_OVER_4PI, Reading, Source, Units, Vectors


class Dipole(Source):
    """A point. It is also exact for a uniformly magnetised sphere."""

    def field(self, offset: Float[Numeric, "3"], moment: Float[Numeric, "3"]) -> Float[Array, "3"]:
        """B = μ₀/4π · (3n(m·n) − m)/r³, at `offset` = r·n."""
        return MU0_OVER_4PI * jnp.asarray(field(offset, moment))

    def response(self, offset: Vectors, moment: Vectors, axis: Numeric, weight: Scalar, units: Units) -> Reading:
        inverse = stored(_inverse_length(offset))
        n = stored(offset * inverse)
        an, mn, am, size = stored((dot(axis, n), dot(moment, n), dot(axis, moment), weight * inverse**3))
        by_position = -3 * inverse * size * (axis * mn + moment * an + n * (am - 5 * an * mn))
        return Reading((3 * an * mn - am) * size, by_position, (3 * an * n - axis) * size)


def _inverse_length(offset: Numeric) -> Numeric | np.number:
    return 1 / namespace(offset).sqrt(dot(offset, offset))


def field(offset: Float[Numeric, "3 ..."], moment: Float[Numeric, "3 ..."]) -> Float[Numeric, "3 ..."]:
    """(3n(m·n) − m)/r³ at `offset` = r·n from the magnet."""
    inverse = _inverse_length(offset)
    n = offset * inverse
    return (3 * dot(moment, n) * n - moment) * inverse**3


def moment_behind(offset: Float[Numeric, "3 ..."], b: Float[Numeric, "3 ..."]) -> Float[Numeric, "3 ..."]:
    """The moment whose `field` at `offset` is `b`."""
    r2 = dot(offset, offset)
    return jnp.sqrt(r2) * (1.5 * offset * dot(offset, b) - r2 * b)


def dipole_field(position: Any, moment: Any, points: Any) -> Float[Array, "... n 3"]:
    """The field (T) at `points` (n, 3) of a dipole at `position` (m) with `moment` (A·m²), each (..., 3).

    B = μ₀/4π · (3n(m·n) − m)/r³, where r·n runs from the magnet to the point.
    """
    (x, m, _), at = as_poses(position, moment), as_vectors(points, "points")
    if at.ndim != 2:
        raise InputError(f"points must have shape (n, 3), got {at.shape}")
    return _field_in_tesla(_with_remainder(at), _with_remainder(x), m)


def _with_remainder(points: Numeric) -> tuple[Numeric, Numeric]:
    """`points` as JAX will round them, and what that loses. Keeping it keeps a rig far from the origin precise."""
    if points.dtype == (dtype := working_dtype(points)):
        return points, np.zeros(3, dtype)
    with np.errstate(invalid="ignore"):
        return (rounded := points.astype(dtype)), (points - rounded).astype(dtype)


@jax.jit
def _field_in_tesla(points: tuple[Array, Array], position: tuple[Array, Array], moment: Array) -> Array:
    offset = sum(at - x[..., None, :] for at, x in zip(points, position, strict=True))
    offset, moment = (jnp.moveaxis(v, -1, 0) for v in jnp.broadcast_arrays(offset, moment[..., None, :]))
    return MU0_OVER_4PI * jnp.moveaxis(field(offset, moment), 0, -1)
