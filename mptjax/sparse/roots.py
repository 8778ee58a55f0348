"""Every two-sensor solution, from the roots of one polynomial in ρ = r₀/r₁ (see docs/maths.md).

Everything here is in the pair's frame: sensor 0 at the origin, sensor 1 at (1, 0, 0), components first.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, dot
from mptjax._core.lanes import stored
from mptjax._core.ranking import lowest, repeats
from mptjax.solve.planar import TINY, Vector, planar_position, pose_at, turned

SAMPLES = 128
STRETCHES = 6
STARTS = STRETCHES + 2
BRACKET = (0.999 * 2 ** (-1 / 3), 1.001 * 2 ** (1 / 3))
"""The range of ρ, over that at which the fields balance. |B|r³ varies only twofold with direction."""
SAME_START = 0.01
"""Starts closer than this share of the sensors' distance lead to one solution."""

Fields = Float[Array, "3 lanes"]


def polynomial(rho: Array, b0: Vector, b1: Vector) -> Array:
    """F(ρ)/ρ⁴, written in the small difference d = ρ³B₀ − B₁ so that float32 keeps its digits."""
    q = rho * rho
    u, v = [rho * q * component for component in b0], b1
    d = [u[i] - v[i] for i in range(3)]
    a, b, c = u[0], v[0], d[0]
    ud, vd = dot(u, d), dot(v, d)
    across = d[1] * d[1] + d[2] * d[2]
    twist = (d[1] * v[2] - d[2] * v[1]) ** 2
    k0, k1 = 3 * a * c - 4 * ud - 2 * vd, 3 * b * c - 2 * ud - 4 * vd
    h = (ud + vd) * (ud + vd + c * b) + c * c * (vd - 2 * a * b)
    first = q * k0 * k0 * (dot(v, v) * across - twist) - k1 * k1 * (dot(u, u) * across - twist)
    return ((q - 1) * first + 4 * q * (across + c * c) * across * h) / (q * q)


def _bisect(function: Callable[[Array], Array], low: Array, high: Array, rising: Array, steps: int) -> Array:
    """The zero of a monotonic function or, if it has none, the end that comes closer."""

    def halve(step: Array, middle: Array) -> Array:
        width = (high - low) * jnp.exp2(-2 - step.astype(low.dtype))
        return middle + jnp.where((function(middle) > 0) == rising, -width, width)

    return lax.fori_loop(0, steps, halve, (low + high) / 2)


def pair_starts(b0: Fields, b1: Fields) -> Float[Array, "pose starts lanes"]:
    """Poses at every root of F, at its near-roots, and on the sensors' line. Many are not solutions."""
    return pose_at(_positions(b0, b1)[0], b0[:, None], b1[:, None])[0]


def best_starts(b0: Fields, b1: Fields, count: int) -> Float[Array, "pose starts lanes"]:
    """The `count` distinct ones of `pair_starts` that fit best."""
    position, error = _positions(b0, b1)
    error = jnp.maximum(error, jnp.finfo(error.dtype).eps)  # or rounding would choose among the exact ones
    position = lowest(position, error + 1e3 * repeats(position, error, SAME_START), count)
    return pose_at(position, b0[:, None], b1[:, None])[0]


def _positions(b0: Fields, b1: Fields) -> tuple[Float[Array, "3 starts lanes"], Float[Array, "starts lanes"]]:
    """The starts' positions, each on its better branch, and their squared relative misfits."""
    rho, balance = _roots(b0, b1)
    both = stored(jnp.concatenate([_in_plane(rho, b0[:, None], b1[:, None]), _on_line(balance)], 2))
    misfit = pose_at(both, b0[:, None, None], b1[:, None, None])[1]
    error = stored(dot(misfit, misfit))
    first = ~(error[1, :-1] < error[0, :-1])
    # Two stretches that end at one near-root, or at a pair too close to part, take a branch each.
    twin = (rho[1:] - rho[:-1] < 2e-4 * rho[1:]) & (first[1:] == first[:-1])
    first = stored(first ^ jnp.pad(twin, ((1, 0), (0, 0))))

    def chosen(a: Array) -> Array:
        return jnp.concatenate([jnp.where(first, a[..., 0, :-1, :], a[..., 1, :-1, :]), a[..., -1, :]], -2)

    return stored((chosen(both), chosen(error)))


def _roots(b0: Fields, b1: Fields) -> tuple[Float[Array, "stretches lanes"], Float[Array, " lanes"]]:
    """The ρ of each stretch, and that at which the fields balance.

    F is cut at its turning points. Each stretch between two of them holds one root at most, however close
    together the roots are, and a stretch with none yields its end nearest to zero.
    """
    fields = stored(jnp.stack([b0, b1], 1))
    size0, size1 = stored(jnp.sqrt(dot(fields, fields) + TINY))
    balance = jnp.cbrt(size1 / size0)
    f0, f1 = stored(fields / size1).swapaxes(0, 1)[:, :, None]

    def value(t: Array) -> Array:
        return polynomial(t * balance, f0, f1)

    def slope(t: Array) -> Array:
        return jax.jvp(value, (t,), (jnp.ones_like(t),))[1]

    # Roots crowd just below t = 1, the more so the closer the fields are to parallel, so the samples do too.
    cosine = jnp.clip(dot(b0, b1) / (size0 * size1), 0.5, 1)
    centre, width = 1 - (1 - cosine) / 100, (1 - cosine) / 15 + 3e-4
    first, last = stored(jnp.arcsinh((np.array(BRACKET, b0.dtype)[:, None] - centre) / width))

    def sample(index: Numeric) -> Array:
        growth = jnp.exp(first + (last - first) * index / (SAMPLES - 1))
        return centre + width * (growth - 1 / growth) / 2

    rises = slope(sample(np.arange(SAMPLES, dtype=b0.dtype)[:, None])) > 0
    order = np.arange(STRETCHES - 1)[:, None]

    def count_cells(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        turns = state[0] + (rises[index] != rises[index + 1])
        return turns, state[1] + (turns <= order)

    zeros = jnp.zeros((STRETCHES - 1, b0.shape[-1]), b0.dtype)
    _, cell = lax.fori_loop(0, SAMPLES - 1, count_cells, (zeros[0], zeros))
    rising = rises[0] ^ (np.arange(STRETCHES)[:, None] % 2 == 1)
    steps = 14 if b0.dtype == jnp.float32 else 26
    low, high = stored(sample(jnp.minimum(cell + np.arange(2, dtype=b0.dtype)[:, None, None], SAMPLES - 1)))
    turning = _bisect(slope, low, high, ~rising[:-1], steps - 4)
    ends = jnp.concatenate([zeros[:1] + BRACKET[0], turning, zeros[:1] + BRACKET[1]])
    return stored(_bisect(value, ends[:-1], ends[1:], rising, steps + 4) * balance), balance


def _in_plane(rho: Array, b0: Vector, b1: Vector) -> Float[Numeric, "3 2 stretches lanes"]:
    """The position on each branch, in the plane that `rho` fixes."""
    u = rho**3 * b0
    d = u - b1
    cos, sin = stored(d[1:] * lax.rsqrt(d[1] ** 2 + d[2] ** 2 + TINY))
    branch = np.array([1, -1], rho.dtype)[:, None, None]
    flat0, flat1 = stored([turned(b, cos, -sin)[:, None] for b in (u, b1)])
    return turned(stored(planar_position(flat0, flat1, branch)), cos, sin)


def _on_line(rho: Array) -> Float[Array, "3 2 1 lanes"]:
    """A magnet on the sensors' line gives parallel fields and no plane: it is between the sensors, or beyond."""
    x = rho / jnp.stack([rho + 1, jnp.where(abs(rho - 1) < 1e-3, 1e-3, rho - 1)])
    return np.eye(3, 1, dtype=rho.dtype)[..., None, None] * x[:, None]
