"""Small-matrix algebra with the batch ("lanes") on the last axis.

XLA vectorises over the last axis, so a 6 × 6 solve written as a few whole-array steps is far faster than a
library call for each frame, and runs on every backend.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Shaped

from mptjax._core.arrays import is_traced
from mptjax._core.backend import on_cpu

Count = Array | int | None
"""How many rows of a block are real. `None` takes all, in a loop of fixed length, which can be differentiated."""
MANY_ROWS = 28
"""Beyond this, the rows of a tile leave the fastest cache, and a library's product is up to four times as fast."""


def tile_size(frames: int, channels: int, starts: int = 1) -> int:
    """How many of `frames` (a power of two) to work on at once: a cache-full on a CPU, many elsewhere."""
    budget, most = (1 << 13, 128 if starts == 1 else 256) if on_cpu() else (1 << 23, 1 << 18)
    lanes = min(most, max(64 if starts == 1 else 32, budget // channels))
    return min(frames, 1 << max(lanes // starts, 2).bit_length() - 1)


def stored(value: Any) -> Any:
    """`value`, computed once. XLA otherwise repeats cheap-looking work, such as a transpose, in each consumer."""
    # Leaf by leaf: a barrier around constants and variables together cannot be differentiated in reverse.
    return jax.tree.map(lambda leaf: lax.optimization_barrier(leaf) if is_traced(leaf) else leaf, value)


def recomputed(body: Callable[..., Any]) -> Callable[..., Any]:
    """A loop's `body`, whose inner values a gradient computes again and does not keep."""
    return jax.checkpoint(body, prevent_cse=False)


def identity(size: int, like: Array) -> Array:
    """An identity matrix that broadcasts against the matrices `like`."""
    return jnp.eye(size, dtype=like.dtype).reshape(size, size, *[1] * (like.ndim - 2))


def diagonal(matrix: Float[Array, "n m ..."]) -> Float[Array, "n ..."]:
    return matrix.reshape(-1, *matrix.shape[2:])[:: matrix.shape[1] + 1]


def position_variance(covariance: Float[Array, "n n ..."]) -> Array:
    """The mean squared distance from the true position, whose coordinates come first in `covariance`."""
    return covariance[0, 0] + covariance[1, 1] + covariance[2, 2]


def own_blocks(matrix: Float[Array, "n n lanes"], groups: int) -> Array:
    """The block of each of several interleaved `groups` of unknowns, with those groups side by side in the lanes."""
    size = len(matrix) // groups
    return jnp.concatenate([matrix[k::groups, k::groups] for k in range(groups)], -1).reshape(size, size, -1)


def outer(vector: Float[Array, "n ..."]) -> Float[Array, "n n ..."]:
    return vector[:, None] * vector


def total(terms: Shaped[Array, "n ..."], combine: Any = jnp.add) -> Array:
    """Reduce the first axis. A short one is unrolled, which is several times faster."""
    if len(terms) > 16:
        return combine.reduce(terms)
    result = terms[0]
    for i in range(1, len(terms)):
        result = combine(result, terms[i])
    return stored(result) if len(terms) > 3 else result


def inners(pairs: list[tuple[Array, Array]], axis: int) -> list[Array]:
    """The sum of a·b along `axis` for each pair. On a CPU, a loop over a few unrolled products beats `einsum`."""
    if not on_cpu():
        return [jnp.sum(a * b, axis) for a, b in pairs]
    channels = pairs[0][0].shape[axis]
    group = max(size for size in range(1, 7) if channels % size == 0)

    def add(index: Array, results: list[Array]) -> list[Array]:
        def terms(whole: Array) -> list[Array]:
            part = lax.dynamic_slice_in_dim(whole, index * group, group, axis)
            return [lax.index_in_dim(part, c, axis, False) for c in range(group)]

        return [
            sum(map(jnp.multiply, terms(a), terms(b)), result) for (a, b), result in zip(pairs, results, strict=True)
        ]

    zeros = [jnp.zeros(np.delete(np.broadcast_shapes(a.shape, b.shape), axis), a.dtype) for a, b in pairs]
    return lax.fori_loop(0, channels // group, add, zeros)


@jax.custom_jvp
def gram(*blocks: Float[Array, "_ channels ..."]) -> Float[Array, "n n ..."]:
    """J·Jᵀ, where the `blocks` are the rows of J. Leaving them unjoined saves a copy, and the mirrored products."""
    if sum(map(len, blocks)) > MANY_ROWS:
        rows = jnp.concatenate(blocks)
        return jnp.einsum("ic...,jc...->ij...", rows, rows, precision="highest")
    order = list(itertools.combinations_with_replacement(range(len(blocks)), 2))
    upper = dict(zip(order, inners([(blocks[i][:, None], blocks[j][None]) for i, j in order], 2), strict=True))
    span = range(len(blocks))
    return jnp.concatenate(
        [jnp.concatenate([upper[i, j] if i <= j else upper[j, i].swapaxes(0, 1) for j in span], 1) for i in span]
    )


@gram.defjvp
def _gram_change(blocks: tuple[Array, ...], changes: tuple[Array, ...]) -> tuple[Array, Array]:
    half = change_times(jnp.concatenate(changes), jnp.concatenate(blocks).swapaxes(0, 1))
    return gram(*blocks), half + half.swapaxes(0, 1)


def sweep(matrix: Float[Array, "n n ..."], count: int) -> Float[Array, "n n ..."]:
    """Eliminate the first `count` unknowns of a symmetric [[A, B], [Bᵀ, C]], with A positive semi-definite.

    Gives [[−A⁻¹, A⁻¹B], [BᵀA⁻¹, C − BᵀA⁻¹B]]: covariance, step and remaining chi-square at once. A pivot
    lost to rounding is raised to the rounding level, so a singular A has a huge inverse, never a negative one.
    """
    return sweep_with_determinant(matrix, count)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def sweep_with_determinant(matrix: Array, count: int) -> tuple[Array, Array]:
    """`sweep`, and log det A."""
    floors = _pivot_floors(matrix[:count])
    marks = np.eye(count, len(matrix), dtype=matrix.dtype).reshape(count, -1, *[1] * (matrix.ndim - 2))

    def eliminate(matrix: Array, step: Any) -> tuple[Array, Array]:
        k, mark, floor = step
        row = lax.dynamic_index_in_dim(matrix, k, keepdims=False)
        pivot = jnp.maximum(lax.dynamic_index_in_dim(row, k, keepdims=False), floor)
        row = (row * (1 - mark) - mark) / jnp.sqrt(pivot)
        return matrix * ((1 - mark)[:, None] * (1 - mark)) - row[:, None] * row, pivot

    matrix, pivots = lax.scan(eliminate, matrix, (np.arange(count), marks, floors), unroll=not on_cpu())
    return matrix, total(jnp.log(pivots))


@sweep_with_determinant.defjvp
def _sweep_change(count: int, primals: tuple[Array], changes: tuple[Array]) -> tuple[Any, Any]:
    """U·dM·Uᵀ with U = [[A⁻¹, 0], [−BᵀA⁻¹, 1]], which is far cheaper than the derivative of each step."""
    (swept, _), (change,) = (found := sweep_with_determinant(*primals, count)), changes
    rest = jnp.broadcast_to(identity(len(swept), swept), swept.shape)[:, count:]
    u = jnp.concatenate([-swept[:, :count], rest], 1)
    trace = -(swept[:count, :count] * change[:count, :count]).sum((0, 1))
    return found, (change_times(times_change(u, change), u.swapaxes(0, 1)), trace)


def whiten(matrix: Float[Array, "n n ..."], columns: Float[Array, "n m ..."]) -> Float[Array, "n m ..."]:
    """L⁻¹·columns, where `matrix` = L·Lᵀ is positive definite."""
    count = len(matrix)
    later = np.triu(np.ones((count, count), matrix.dtype), 1).reshape(count, count, *[1] * (matrix.ndim - 2))

    def eliminate(rows: Array, step: Any) -> tuple[Array, Array]:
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
    return stored(_product(a, b))


@jax.custom_jvp
def _product(a: Array, b: Array) -> Array:
    return sum((a[:, k, None] * b[k] for k in range(1, len(b))), a[:, 0, None] * b[0])


def change_times(change: Float[Array, "n k ..."], b: Float[Array, "k m ..."]) -> Float[Array, "n m ..."]:
    """`product` for a derivative's rule. In reverse its copies become an unrolled sum, where a broadcast is slow."""
    return stored((jnp.stack([stored(change)] * b.shape[1], 2) * b).sum(1))


def times_change(a: Float[Array, "n k ..."], change: Float[Array, "k m ..."]) -> Float[Array, "n m ..."]:
    return stored((a[:, :, None] * jnp.stack([stored(change)] * len(a))).sum(1))


_product.defjvps(lambda change, _, a, b: change_times(change, b), lambda change, _, a, b: times_change(a, change))


def quadratic(matrix: Float[Array, "n n ..."], vector: Float[Array, "n ..."]) -> Float[Array, "..."]:
    """vᵀ·M·v."""
    return total(vector * total(matrix * vector[:, None]))


def map_tiles(function: Callable[[Any], Any], rows: Any, tile: int, count: Count) -> Any:
    """Apply `function` to the first `count` of `rows`, a tile at a time. Rows past the last tile give zeros."""
    size = len(jax.tree.leaves(rows)[0])
    if size == tile:
        return function(rows)
    if count is None:
        tiles = lax.map(recomputed(function), jax.tree.map(lambda a: a.reshape(-1, tile, *a.shape[1:]), rows))
        return jax.tree.map(lambda a: a.reshape(size, *a.shape[2:]), tiles)
    function = jax.jit(function)  # traced once, for its shapes and its use
    shapes = jax.eval_shape(function, jax.tree.map(lambda a: a[:tile], rows))

    def apply(index: Array, results: Any) -> Any:
        part = function(jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, index * tile, tile), rows))
        return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, index * tile, 0), results, part)

    empty = jax.tree.map(lambda a: jnp.zeros((size, *a.shape[1:]), a.dtype), shapes)
    return lax.fori_loop(0, (count + tile - 1) // tile, apply, empty)


def repeat(step: Callable[..., Any], state: Any, most: int, fixed: bool) -> Any:
    """Take `step(state, number)` for as long as it says to go on. A `fixed` loop can be differentiated in reverse."""
    if not fixed:
        start: Any = (state, True, np.int32(0))
        return lax.while_loop(lambda s: s[1] & (s[2] < most), lambda s: (*step(s[0], s[2]), s[2] + 1), start)[0]

    def unless_done(last: Any, number: Any) -> tuple[Any, None]:
        return lax.cond(last[1], lambda: recomputed(step)(last[0], number), lambda: last), None

    return lax.scan(unless_done, (state, np.True_), np.arange(most, dtype=np.int32))[0][0]


def map_selected(
    function: Callable[[Any, Array], Any], rows: Any, tile: int, selected: Bool[Array, " n"], results: Any
) -> Any:
    """Replace `results` by `function(rows, count)` where `selected`, at a cost that follows their number."""
    size = len(selected)
    # A sort compiles in a tenth of the time that `nonzero` does.
    places = jnp.pad(
        jnp.sort(jnp.where(selected, jnp.arange(size), size), stable=False), (0, tile), constant_values=size
    )

    def apply(index: Array, results: Any) -> Any:
        at = lax.dynamic_slice_in_dim(places, index * tile, tile)
        # Spare lanes repeat the first row, so that they take no more iterations than it does.
        part = function(
            jax.tree.map(lambda a: jnp.asarray(a)[jnp.where(at < size, at, at[0])], rows),
            jnp.sum(at < size, dtype=jnp.int32),
        )
        return jax.tree.map(lambda a, b: a.at[at].set(b, mode="drop"), results, part)

    return lax.fori_loop(0, (selected.sum() + tile - 1) // tile, apply, results)
