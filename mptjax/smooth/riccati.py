"""The linear core: the best correction to a path whose velocity changes only by random kicks.

x[k+1] = x[k] + h[k]·v[k] and v[k] = v[k−1] + u[k]. A backward pass gathers what later frames say about (x, v),
and a forward pass applies it. Unlike the banded normal equations in x alone, whose condition grows as the fourth
power of the smoothing length, this stays accurate in float32 for kicks of any size.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.lanes import (
    change_times,
    diagonal,
    identity,
    product,
    recomputed,
    stored,
    sweep,
    times_change,
    total,
    whiten,
)


class Posterior(NamedTuple):
    """For each frame: the correction and its covariance, and the covariance of the velocity through the frame.

    `pull` and `stiffness` are the slope and the expected squared slope of the log evidence by each kick, so that
    pull²/stiffness has mean one wherever the kicks' variance is right.
    """

    step: Array
    covariance: Float[Array, "frames n n ..."]
    velocity_covariance: Float[Array, "frames n n ..."]
    pull: Float[Array, "frames n ..."]
    stiffness: Float[Array, "frames n ..."]


def _t(matrix: Array) -> Array:
    return matrix.swapaxes(0, 1)


@jax.custom_jvp
def _eliminated(matrix: Array, columns: Array) -> tuple[Array, Array, Array]:
    """S⁻¹[B, C, t], S⁻¹, and BᵀS⁻¹[B, t], for the `matrix` S and the `columns` [B, C, t]."""
    n = len(matrix)
    # Through the Cholesky factor, not the inverse: across a long gap, Y is the small difference of large terms.
    root = whiten(matrix, jnp.concatenate([columns, jnp.broadcast_to(identity(n, matrix), matrix.shape)], 1))
    solved = product(_t(root[:, 2 * n + 1 :]), root)
    return solved[:, : 2 * n + 1], solved[:, 2 * n + 1 :], product(_t(root[:, :n]), _outer_columns(root))


@_eliminated.defjvp
def _derivative(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Any, Any]:
    """In closed form, which costs a third as much in reverse as that of the factorisation's steps."""
    (matrix, columns), (gain, spread, _) = tangents, (found := _eliminated(*primals))
    n = len(matrix)
    unexplained = jnp.pad(columns, [(0, 0), (0, n)] + [(0, 0)] * (columns.ndim - 2))
    unexplained -= change_times(matrix, jnp.concatenate([gain, spread], 1))
    solved, taken = times_change(spread, unexplained), change_times(_t(columns[:, :n]), _outer_columns(gain))
    taken += times_change(_t(gain[:, :n]), _outer_columns(unexplained))
    return found, (solved[:, : 2 * n + 1], solved[:, 2 * n + 1 :], taken)


def _outer_columns(rows: Array) -> Array:
    """Those that belong to B and to t."""
    return jnp.concatenate([rows[:, : len(rows)], rows[:, 2 * len(rows), None]], 1)


def smooth_linear(
    normal: Float[Array, "frames n n+1 ..."],
    kicks: Float[Array, "frames n ..."],
    precision: Float[Array, "frames n ..."],
    intervals: Float[Array, "frames lanes"],
    lean: Float[Array, "frames lanes"],
) -> Posterior:
    """Minimise Σ (δᵀHδ − 2gᵀδ) + Σ precision·(kick after δ)², where `normal` is [H, g].

    `intervals` run to the next frame. The velocity through a frame is the one before it, plus `lean` times its kick.
    The first kick should have next to no precision: it is the unknown initial velocity.
    """
    n, lanes = normal.shape[1], [(0, 0)] * (normal.ndim - 3)

    @recomputed
    def gather(later: tuple[Array, Array], frame: tuple[Array, ...]) -> tuple[tuple[Array, Array], tuple[Array, ...]]:
        # The rows of [Y, y] for x and for v, each (n, 2n + 1); x's own block for v is the transpose of v's for x.
        (xx_y, v_rows), (data, kick, weight, h) = later, frame
        vx = v_rows[:, :n] + h * xx_y[:, :n]
        vv = stored(v_rows[:, n : 2 * n] + h * (_t(v_rows[:, :n]) + vx))
        vv = (vv + _t(vv)) / 2
        target = v_rows[:, 2 * n] + h * xx_y[:, n] + total(vv * kick[:, None])
        columns = jnp.concatenate([vx, vv, target[:, None]], 1)
        gain, spread, taken = _eliminated(vv + identity(n, vv) * weight, columns)
        pulled = total(vx * kick[:, None])
        rows = stored(xx_y + data - taken + jnp.pad(pulled[:, None], ((0, 0), (n, 0), *lanes)))
        # Rounding's asymmetry would grow from frame to frame.
        rows = jnp.concatenate([(rows[:, :n] + _t(rows[:, :n])) / 2, rows[:, n:]], 1)
        return (rows, gain * weight[:, None]), (gain, spread)

    nothing = (jnp.zeros_like(normal[0]), jnp.zeros((n, 2 * n + 1, *normal.shape[3:]), normal.dtype))
    (first, _), (gains, spreads) = lax.scan(gather, nothing, (normal, kicks, precision, intervals), reverse=True)

    @recomputed
    def apply(state: Any, frame: tuple[Array, ...]) -> tuple[Any, Posterior]:
        (x, v, covariance), (gain, spread, kick, weight, h, share) = state, frame
        new_kick = stored(gain[:, 2 * n] - total(_t(gain[:, :n]) * x[:, None] + _t(gain[:, n : 2 * n]) * v[:, None]))
        response = product(gain[:, : 2 * n], covariance)
        explained = product(response, _t(gain[:, : 2 * n]))
        xx, vv, with_v = covariance[:n, :n], covariance[n:, n:], response[:, n:] + _t(response[:, n:])
        through = vv - share * with_v + share**2 * (spread + explained)
        stiffness = weight * (diagonal(gain[:, n : 2 * n]) - weight * diagonal(explained))
        found = Posterior(x, xx, through, weight * new_kick, stiffness)

        v = v + new_kick - kick
        vv, vx = stored((vv - with_v + spread + explained, covariance[n:, :n] - response[:, :n]))
        vv = (vv + _t(vv)) / 2
        xx, vx = stored((xx + h * (vx + _t(vx) + h * vv), vx + h * vv))
        covariance = jnp.concatenate([jnp.concatenate([xx, _t(vx)], 1), jnp.concatenate([vx, vv], 1)])
        return (x + h * v, v, covariance), found

    covariance = -sweep(first[:, :n], n)
    x = total(covariance * first[:, n, None])
    start = (x, jnp.zeros_like(x), jnp.pad(covariance, ((0, n), (0, n), *lanes)))
    return lax.scan(apply, start, (gains, spreads, kicks, precision, intervals, lean))[1]
