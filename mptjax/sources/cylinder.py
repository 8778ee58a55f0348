"""A cylinder magnetised along its axis, as a series of odd multipoles (see docs/maths.md).

With R the radius of its bounding sphere, u its axis and t = n·u, the field at r·n is m/r³ · (n·A − u·C), where
A = Σ c_l r^(1−l) P′_(l+1)(t) and C = Σ c_l r^(1−l) P′_l(t).
"""

from math import comb
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float
from numpy.polynomial import Legendre, Polynomial

from mptjax._core.arrays import Numeric, Scalar, dot, namespace
from mptjax._core.checks import brief, checked
from mptjax._core.lanes import stored
from mptjax.sources.source import MU0_OVER_4PI, Reading, Source, Units, Vectors

ORDERS = range(1, 15, 2)
"""The rest of the series is under 0.07% at twice the bounding radius, for the worst shape, a needle."""
_SLOPES = [Legendre.basis(order).deriv().convert(kind=Polynomial) for order in range(ORDERS.stop)]


class CylinderMagnet(Source):
    """A cylinder of this `diameter` and `height` (m), uniformly magnetised along its axis.

    The field is right to 0.1% beyond twice the distance from its centre to its rim. Nearer than the rim it is finite,
    but not right.
    """

    diameter: Numeric
    height: Numeric

    def __init__(self, diameter: Any, height: Any) -> None:
        self.diameter = checked(diameter, "the magnet's diameter", (), positive=True)
        self.height = checked(height, "the magnet's height", (), positive=True)

    def field(self, offset: Float[Numeric, "3"], moment: Float[Numeric, "3"]) -> Float[Array, "3"]:
        length, axes = jnp.hypot(self.diameter, self.height), jnp.eye(3, dtype=jnp.result_type(offset))
        found = _response(self, offset[:, None] / length, moment[:, None], axes, 1.0, length)
        return jnp.asarray(MU0_OVER_4PI / length**3 * found.value)

    def response(self, offset: Vectors, moment: Vectors, axis: Numeric, weight: Scalar, units: Units) -> Reading:
        return _response(self, offset, moment, axis, weight, units.length)

    def __repr__(self) -> str:
        return f"CylinderMagnet(diameter={brief(self.diameter)}, height={brief(self.height)})"


def coefficient(order: int, radius2: Scalar, half2: Scalar) -> Scalar:
    """c_l = l·⟨ρ^(l−1) P_(l−1)(cos θ)⟩ over the volume, from the squares of the radius and of half the height."""
    return sum(
        (-0.25) ** k * comb(order, 2 * k) * comb(2 * k, k) / (k + 1) * radius2**k * half2 ** (order // 2 - k)
        for k in range(order // 2 + 1)
    )


def multipole(order: int, offset: Vectors, moment: Vectors, axis: Numeric) -> Numeric:
    """What a channel reads of that term of the series for c_l = 1, without μ₀/4π. Components come first."""
    xp = namespace(offset, moment)
    inverse, strength = 1 / xp.sqrt(dot(offset, offset)), xp.sqrt(dot(moment, moment) + 1e-30)
    t, size = stored((dot(offset, moment) * inverse / strength, strength * inverse ** (order + 2)))
    outward, along = stored((_at(_SLOPES[order + 1], t) * size * inverse, _at(_SLOPES[order], t) * size / strength))
    return dot(axis, offset) * outward - dot(axis, moment) * along


def _at(polynomial: Polynomial, t: Numeric) -> Scalar:
    """An even or odd `polynomial`, by Horner's rule in t²."""
    coefficients: list[Any] = polynomial.coef.tolist()[::-2]
    value: Scalar = coefficients[0]
    for term in coefficients[1:]:
        value = value * (t * t) + term
    return value * t if polynomial.degree() % 2 else value


def _response(
    magnet: CylinderMagnet, offset: Numeric, moment: Numeric, axis: Numeric, weight: Scalar, length: Scalar
) -> Reading:
    radius2, half2 = ((size / (2 * length)) ** 2 for size in (magnet.diameter, magnet.height))
    rim2 = radius2 + half2 + np.finfo(np.float32).eps ** 2
    inverse = stored(lax.rsqrt(jnp.maximum(dot(offset, offset), rim2)))
    strength = stored(jnp.sqrt(dot(moment, moment) + 1e-30))
    n, u = stored((offset * inverse, moment / strength))
    t, closeness = stored((dot(n, u), rim2 * inverse**2))
    coefficients = stored([coefficient(order, radius2 / rim2, half2 / rim2) for order in ORDERS])

    def series(shift: int, by_angle: int = 0, by_distance: bool = False) -> Scalar:
        value: Scalar = 0.0
        for order, size in zip(ORDERS[::-1], coefficients[::-1], strict=True):
            factor = -(order + 2) if by_distance else 1
            value = value * closeness + size * _at(factor * _SLOPES[order + shift].deriv(by_angle), t)
        return stored(value)

    a, c, a_t, c_t, a_r = series(1), series(0), series(1, 1), series(0, 1), series(1, 0, True)
    an, au, size = stored((dot(axis, n), dot(axis, u), weight * inverse**3))
    value, turn = stored(((an * a - au * c) * size, (an * a_t - au * c_t) * size))
    # The field's gradient is symmetric, so the part along n follows from the series that are at hand.
    along = stored((an * (a_r - a - t * a_t) + au * a_t) * size)
    by_position = -strength * inverse * (n * along + u * turn + axis * (a * size))
    by_moment = u * (value - t * turn + au * c * size) + n * turn - axis * (c * size)
    return Reading(strength * value, by_position, by_moment)
