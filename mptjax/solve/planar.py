"""The closed form for a dipole in a known plane through two sensors (the paper's Eqs 1 to 7).

Everything here is in the pair's frame: sensor 0 at the origin, sensor 1 at (1, 0, 0), components first.
"""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, Scalar, dot
from mptjax.sources.dipole import field, moment_behind

Vector = Float[Numeric, "3 ..."]
TINY = 1e-30


def turned(vector: Vector, cos: Array, sin: Array) -> Vector:
    """`vector` turned about the sensors' line by the angle with this cosine and sine."""
    x, y, z = vector
    return jnp.stack(jnp.broadcast_arrays(x, cos * y - sin * z, sin * y + cos * z))


def planar_position(u: Vector, v: Vector, branch: Scalar) -> Vector:
    """Where in the plane z = 0 a magnet gives the field u/r₀³ at sensor 0 and v/r₁³ at sensor 1.

    The paper's T₀ and T₁ are u and v over their common z component. Its two circles (Eq 3, whose centres are at
    +T/4) meet where, with in-plane vectors as complex numbers and d = u − v, the directions from the sensors obey
    n₀² = d(α ± iγ)/ū and n₁² = d(α − ⅓ ± iγ)/v̄. `branch` is that sign. In this form nothing is divided by Bz.
    Circles that just miss are taken to touch.
    """
    dx, dy = u[0] - v[0], u[1] - v[1]
    gap = dx * dx + dy * dy + TINY
    alpha = 1.5 * (dx * (u[0] + v[0]) + dy * (u[1] + v[1])) / gap + 1 / 6
    gamma = branch * jnp.sqrt(jnp.maximum((u[0] ** 2 + u[1] ** 2) / gap - alpha**2, TINY))

    def line(w: Vector, real: Array) -> tuple[Array, Array]:
        px, py = dx * w[0] - dy * w[1], dx * w[1] + dy * w[0]
        x, y = px * real - py * gamma, px * gamma + py * real
        size = jnp.sqrt(x * x + y * y + TINY)
        # Either form bisects the angle of x + iy; each loses its precision where the other has it.
        return jnp.where(x > 0, size + x, y), jnp.where(x > 0, y, size - x)

    (x0, y0), (x1, y1) = line(u, alpha), line(v, alpha - 1 / 3)
    # Crossing direction vectors, where Eq 5.1 takes tangents, makes a magnet above a sensor an ordinary case.
    crossing = x0 * y1 - y0 * x1
    along = y1 / jnp.where(crossing == 0, TINY, crossing)
    return jnp.clip(jnp.stack([along * x0, along * y0, jnp.zeros_like(along)]), -1e3, 1e3)


def from_second(position: Vector) -> Vector:
    """The offset of sensor 1 from the magnet."""
    return jnp.stack([1 - position[0], -position[1], -position[2]])


def pose_at(position: Vector, b0: Vector, b1: Vector) -> tuple[Float[Array, "pose ..."], Float[Array, "3 ..."]]:
    """The pose at `position` that gives `b0` exactly, and its relative misfit at sensor 1 (Eq 7)."""
    moment = moment_behind(-position, b0)
    misfit = lax.rsqrt(dot(b1, b1) + TINY) * (field(from_second(position), moment) - b1)
    return jnp.concatenate([position, moment]), misfit


def pose_at_angle(
    beta: Numeric, branch: Scalar, b0: Vector, b1: Vector
) -> tuple[Float[Array, "pose ..."], Float[Array, "3 ..."]]:
    """Eqs 5 to 7: `pose_at` the planar solution in the plane that is turned by `beta` from z = 0."""
    cos, sin = jnp.cos(beta), jnp.sin(beta)
    flat0, flat1 = turned(b0, cos, -sin), turned(b1, cos, -sin)
    cubed_ratio = flat1[2] / jnp.where(flat0[2] == 0, TINY, flat0[2])
    position = planar_position(jnp.clip(cubed_ratio, 1e-6, 1e6) * flat0, flat1, branch)
    return pose_at(turned(position, cos, sin), b0, b1)
