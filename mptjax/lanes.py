"""Small-matrix algebra with the batch ("lanes") on the last axis.

XLA vectorises over the last axis, so a 6 × 6 solve written as a few whole-array steps is far faster than a
library call for each frame, and runs on every backend.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def tile_size(frames: int, channels: int, starts: int = 1) -> int:
    """How many of `frames` (a power of two) to work on at once: a cache-full on a CPU, many elsewhere."""
    budget, most = (1 << 13, 128 if starts == 1 else 256) if on_cpu() else (1 << 23, 1 << 18)
    lanes = min(most, max(32, budget // channels))
    return min(frames, 1 << max(lanes // starts, 2).bit_length() - 1)


def stored(value: Any) -> Any:
    """`value`, computed once. XLA otherwise repeats cheap-looking work, such as a transpose, in each consumer."""
    return lax.optimization_barrier(value)


def identity(size: int, like: Array) -> Array:
    """An identity matrix that broadcasts against the matrices `like`."""
    return jnp.eye(size, dtype=like.dtype).reshape(size, size, *[1] * (like.ndim - 2))


def diagonal(matrix: Float[Array, "n n ..."]) -> Float[Array, "n ..."]:
    return matrix.reshape(-1, *matrix.shape[2:])[:: matrix.shape[1] + 1]


def total(terms: Float[Array, "n ..."], combine: Any = jnp.add) -> Array:
    """Reduce the first axis. A short one is unrolled, which is several times faster."""
    if len(terms) > 16:
        return combine.reduce(terms)
    result = terms[0]
    for i in range(1, len(terms)):
        result = combine(result, terms[i])
    return stored(result) if len(terms) > 3 else result


def inner(a: Float[Array, "channels ..."], b: Float[Array, "channels ..."], axis: int) -> Array:
    """The sum of a·b along `axis`. On a CPU, a loop over a few unrolled products beats both `einsum` and `sum`."""
    if not on_cpu():
        return jnp.sum(a * b, axis)
    channels = a.shape[axis]
    group = max(size for size in range(1, 7) if channels % size == 0)

    def add(index: Array, result: Array) -> Array:
        x, y = (lax.dynamic_slice_in_dim(whole, index * group, group, axis) for whole in (a, b))
        return sum(
            (lax.index_in_dim(x, c, axis, False) * lax.index_in_dim(y, c, axis, False) for c in range(group)), result
        )

    shape = np.delete(np.broadcast_shapes(a.shape, b.shape), axis)
    return lax.fori_loop(0, channels // group, add, jnp.zeros(shape, a.dtype))


def gram(rows: Float[Array, "n channels ..."]) -> Float[Array, "n n ..."]:
    """rows·rowsᵀ."""
    return inner(rows[:, None], rows[None], 2)


def sweep(matrix: Float[Array, "n n ..."], count: int) -> Float[Array, "n n ..."]:
    """Eliminate the first `count` unknowns of a symmetric [[A, B], [Bᵀ, C]], with A positive semi-definite.

    Gives [[−A⁻¹, A⁻¹B], [BᵀA⁻¹, C − BᵀA⁻¹B]]: covariance, step and remaining chi-square at once. A pivot
    lost to rounding is raised to the rounding level, so a singular A has a huge inverse, never a negative one.
    """
    return sweep_with_determinant(matrix, count)[0]


def sweep_with_determinant(matrix: Array, count: int) -> tuple[Array, Array]:
    """`sweep`, and log det A."""
    floors = _pivot_floors(matrix[:count])
    marks = np.eye(count, len(matrix), dtype=matrix.dtype).reshape(count, -1, *[1] * (matrix.ndim - 2))

    def eliminate(matrix: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        k, mark, floor = step
        row = lax.dynamic_index_in_dim(matrix, k, keepdims=False)
        pivot = jnp.maximum(lax.dynamic_index_in_dim(row, k, keepdims=False), floor)
        row = (row * (1 - mark) - mark) / jnp.sqrt(pivot)
        return matrix * ((1 - mark)[:, None] * (1 - mark)) - row[:, None] * row, pivot

    matrix, pivots = lax.scan(eliminate, matrix, (np.arange(count), marks, floors), unroll=not on_cpu())
    return matrix, total(jnp.log(pivots))


def whiten(matrix: Float[Array, "n n ..."], columns: Float[Array, "n m ..."]) -> Float[Array, "n m ..."]:
    """L⁻¹·columns, where `matrix` = L·Lᵀ is positive definite."""
    count = len(matrix)
    later = np.triu(np.ones((count, count), matrix.dtype), 1).reshape(count, count, *[1] * (matrix.ndim - 2))

    def eliminate(rows: Array, step: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        k, below, floor = step
        row = lax.dynamic_index_in_dim(rows, k, keepdims=False)
        row /= jnp.sqrt(jnp.maximum(lax.dynamic_index_in_dim(row, k, keepdims=False), floor))
        return rows - (row[:count] * below)[:, None] * row, row[count:]

    steps = (np.arange(count), later, _pivot_floors(matrix))
    return lax.scan(eliminate, jnp.concatenate([matrix, columns], 1), steps, unroll=not on_cpu())[1]


def _pivot_floors(matrix: Array) -> Array:
    precision = jnp.finfo(matrix.dtype)
    return precision.eps * abs(diagonal(matrix)) + precision.tiny**0.4


def product(a: Float[Array, "n k ..."], b: Float[Array, "k m ..."]) -> Float[Array, "n m ..."]:
    """The matrix product."""
    return stored(sum((a[:, k, None] * b[k] for k in range(1, len(b))), a[:, 0, None] * b[0]))


def quadratic(matrix: Float[Array, "n n ..."], vector: Float[Array, "n ..."]) -> Float[Array, "..."]:
    """vᵀ·M·v."""
    return total(vector * total(matrix * vector[:, None]))


def pick(options: Any, cost: Float[Array, "k ..."]) -> Any:
    """From each leaf (·, k, ...) of `options`, the entry whose `cost` is lowest. NaN never wins."""
    cost = stored(jnp.where(jnp.isnan(cost), jnp.inf, cost))
    order = np.arange(len(cost), dtype=np.int32).reshape(-1, *[1] * (cost.ndim - 1))
    index = jnp.where(cost == cost.min(0), order, len(cost) - 1).min(0)

    def choose(leaf: Array) -> Array:
        axis = leaf.ndim - cost.ndim
        return jnp.take_along_axis(leaf, jnp.expand_dims(index, range(axis + 1)), axis, mode="clip").squeeze(axis)

    return stored(jax.tree.map(choose, options))


def map_tiles(function: Callable[[Any], Any], rows: Any, tile: int, count: Array) -> Any:
    """Apply `function` to the first `count` of `rows`, a tile at a time. Rows past the last tile give zeros."""
    size = len(jax.tree.leaves(rows)[0])
    if size == tile:
        return function(rows)
    function = jax.jit(function)  # traced once, for its shapes and its use
    shapes = jax.eval_shape(function, jax.tree.map(lambda a: a[:tile], rows))

    def apply(index: Array, results: Any) -> Any:
        part = function(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, index * tile, tile), rows))
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, index * tile, 0), results, part)

    empty = jax.tree.map(lambda a: jnp.zeros((size, *a.shape[1:]), a.dtype), shapes)
    return lax.fori_loop(0, (count + tile - 1) // tile, apply, empty)


def map_selected(
    function: Callable[[Any, Array], Any], rows: Any, tile: int, selected: Bool[Array, " n"], results: Any
) -> Any:
    """Replace `results` by `function(rows, count)` where `selected`, at a cost that follows their number."""
    size = len(selected)
    places = jnp.nonzero(selected, size=size + tile, fill_value=size)[0]

    def apply(index: Array, results: Any) -> Any:
        at = lax.dynamic_slice_in_dim(places, index * tile, tile)
        # Spare lanes repeat the first row, so that they take no more iterations than it does.
        part = function(
            jax.tree.map(lambda a: jnp.asarray(a)[jnp.where(at < size, at, at[0])], rows),
            jnp.sum(at < size, dtype=jnp.int32),
        )
        return jax.tree.map(lambda a, b: a.at[at].set(b, mode="drop"), results, part)

    return lax.fori_loop(0, (selected.sum() + tile - 1) // tile, apply, results)
