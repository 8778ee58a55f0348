"""Choosing among a few candidates for each frame, on arrays (·, candidates, lanes)."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.backend import on_cpu
from mptjax._core.lanes import total


def pick(options: Any, cost: Float[Array, "k ..."]) -> Any:
    """From each leaf (·, k, ...) of `options`, the first entry whose `cost` is lowest. NaN never wins."""
    cost = jnp.where(jnp.isnan(cost), jnp.inf, cost)

    def entry(index: Any) -> Any:
        return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, a.ndim - cost.ndim, False), (options, cost))

    if not on_cpu():
        index = cost.argmin(0)
        return jax.tree.map(
            lambda a: jnp.take_along_axis(a, jnp.expand_dims(index, range(a.ndim - index.ndim)), -cost.ndim).squeeze(
                -cost.ndim
            ),
            options,
        )

    def keep_better(index: Array, best: Any) -> Any:
        other = entry(index)
        return jax.tree.map(lambda a, b: jnp.where(other[1] < best[1], a, b), other, best)

    # On a CPU this loop is three times as fast as `argmin` and a gather.
    return lax.fori_loop(1, len(cost), keep_better, entry(0))[0]


def ranks(cost: Float[Array, "k lanes"]) -> Array:
    """Each entry's place in ascending order, ties by index. Cheaper than a sort on so short an axis."""
    cost = jnp.where(jnp.isnan(cost), jnp.inf, cost)
    earlier = jnp.arange(len(cost))[:, None, None] < jnp.arange(len(cost))[:, None]
    return total(((cost[:, None] < cost) | ((cost[:, None] == cost) & earlier)).astype(jnp.int32))


def lowest(options: Any, cost: Float[Array, "k lanes"], count: int) -> Any:
    """From each leaf (·, k, lanes) of `options`, the `count` entries of lowest `cost`, in order."""
    chosen = ranks(cost)[:, None] == jnp.arange(count)[:, None]
    return jax.tree.map(
        lambda leaf: total(jnp.stack([jnp.where(c, leaf[..., i, None, :], 0) for i, c in enumerate(chosen)])).astype(
            leaf.dtype
        ),
        options,
    )


def repeats(position: Float[Array, "3 k lanes"], cost: Float[Array, "k lanes"], within: Any) -> Array:
    """Whether each entry lies `within` a distance of a better one."""
    order = ranks(cost)
    close = total((position[:, :, None] - position[:, None]) ** 2) < within**2
    return total(close & (order[:, None] < order), jnp.logical_or)
