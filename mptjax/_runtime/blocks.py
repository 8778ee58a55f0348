"""Running a jitted function over any number of rows, with few compilations and every core."""

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mptjax._core.arrays import Numeric, is_traced, namespace
from mptjax._core.backend import default_device, on_cpu
from mptjax._core.lanes import map_selected
from mptjax._runtime import traces
from mptjax._runtime.devices import on_every_device, on_host
from mptjax._runtime.kernels import Kernel
from mptjax._runtime.threads import cores, in_parallel

TILE = 256
"""The most rows that a kernel works on at once on a CPU."""


def block_size(rows: int, values_per_row: int) -> int:
    """One of three powers of two, so that recordings of any length share their compilations."""
    if rows <= 8:
        return 8
    budget, middle, most = (1 << 20, 1 << 10, 1 << 13) if on_cpu() else (1 << 25, 1 << 13, 1 << 18)
    largest = min(most, max(128, 1 << (budget // values_per_row).bit_length() - 1))
    return largest if rows > 1 << 14 else min(largest, middle)


def map_blocks(
    kernel: Kernel, shared: Any, rows: Any, size: int, taken: Callable[[Any], Any] | None = None, **static: Any
) -> Any:
    """`kernel(shared, block of rows, count, **static)` over all `rows`, a pytree with one leading axis.

    Blocks are padded to `size`, and `count` says how many rows are real. Rows on an accelerator stay there,
    and traced ones are looped over inside the trace, with `None` for the count. Others give NumPy results: all
    that the kernel gives, or what is `taken` from that, which may be read-only.
    """
    leaves, structure = jax.tree.flatten(rows)
    length, take = len(leaves[0]), taken or (lambda results: results)
    if is_traced(shared, leaves):
        return take(_map_traced(kernel, tuple(static.items()), size, shared, rows))
    if length > size and default_device() is None and (devices := jax.local_device_count()) > 1 and on_host(leaves):
        run, size = on_every_device(kernel, **static), size * devices
    else:
        run = functools.partial(traces.run, kernel, **static)

    def compute(start: int, step: int = size) -> Any:
        with jax.core.eval_context():  # constants inside a caller's jit are solved here and now
            block = jax.tree.unflatten(structure, [_padded(leaf[start : start + size], size) for leaf in leaves])
            return run(shared, block, np.int32(min(step, length - start)))

    if not on_host(leaves):
        blocks = [compute(start) for start in range(0, max(length, 1), size)]
        return take(jax.tree.map(lambda *parts: jnp.concatenate(parts)[:length], *blocks))
    leaves = [np.asarray(leaf) for leaf in leaves]
    if length <= size:
        return take(jax.tree.map(lambda part: np.array(np.asarray(part)[:length], copy=not taken), compute(0)))
    results, step = Gathered((length,)), _even_share(length, size)

    def store(start: int) -> None:
        found = take(jax.tree.map(np.asarray, compute(start, step)))
        results.put(found, [(slice(start, start + step), slice(min(step, length - start)))])

    in_parallel(store, range(0, length, step))
    return results.tree


def scan_blocks(kernel: Kernel, shared: Any, state: Any, rows: Any, index: Numeric) -> Any:
    """The results of `kernel(shared, state, rows)`, which also gives the next state, for the rows at `index`."""
    if is_traced(shared, state, rows, index):
        return kernel(shared, state, jax.tree.map(lambda a: jnp.asarray(a)[index], rows))[1]
    size, parts = 64 if len(index) <= 64 else 512, []
    for block in np.pad(index, (0, -len(index) % size), "edge").reshape(-1, size):
        with jax.core.eval_context():
            state, part = traces.run(kernel, shared, state, jax.tree.map(lambda a, at=block: a[at], rows))
        parts.append(part)
    return jax.tree.map(lambda *blocks: np.concatenate(blocks)[: len(index)], *parts)


def _even_share(length: int, size: int) -> int:
    """How many rows of each block count, so that no core is left with a last block alone. Tiles stay whole."""
    if size <= TILE or not on_cpu():
        return size
    blocks = math.ceil(length / size / cores()) * cores()
    return min(size, math.ceil(length / blocks / TILE) * TILE)


class Gathered:
    """A NumPy `tree` that threads fill. Its leaves have this `shape` in place of the parts' first `axes`."""

    def __init__(self, shape: tuple[int, ...], axes: int = 1) -> None:
        self.shape, self.axes, self.allocating = shape, axes, threading.Lock()
        self.tree: Any = None

    def put(self, parts: Any, places: list[tuple[Any, Any]]) -> None:
        """Copy each of the `places`, an index into the whole and one into the `parts`."""
        with self.allocating:
            if self.tree is None:
                self.tree = jax.tree.map(lambda a: aligned(self.shape + a.shape[self.axes :], a.dtype), parts)
        for whole, part in zip(jax.tree.leaves(self.tree), jax.tree.leaves(parts), strict=True):
            for there, here in places:
                whole[there] = part[here]


def aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array. A large one starts on a cache line, so that XLA can read it without a copy."""
    if (size := math.prod(shape) * dtype.itemsize) < 1 << 14:
        return np.empty(shape, dtype)
    spare = np.empty(size + 64, np.uint8)
    return spare[-spare.ctypes.data % 64 :][:size].view(dtype).reshape(shape)


def frame_by_frame(function: Callable[[Any], Any], series: Any) -> Any:
    """`function` of flat rows, applied to leaves (recordings or 1, frames or 1, ·); results get those axes back."""
    leaves, structure = jax.tree.flatten(series)
    shape = tuple(map(max, *(leaf.shape[:2] for leaf in leaves), (1, 1)))
    whole = (a if a.shape[:2] == shape else namespace(a).broadcast_to(a, shape + a.shape[2:]) for a in leaves)
    leaves, structure = jax.tree.flatten(
        function(jax.tree.unflatten(structure, [a.reshape(-1, *a.shape[2:]) for a in whole]))
    )
    return jax.tree.unflatten(structure, [a.reshape(shape + a.shape[1:]) for a in leaves])


def redo_rows(kernel: Kernel, shared: Any, rows: Any, size: int, selected: Any, results: Any, **static: Any) -> Any:
    """`results` from `map_blocks`, with the `selected` rows replaced by those of another `kernel`."""
    if is_traced(shared, rows, selected):
        size = min(size, _power_of_two(len(selected)))
        return map_selected(lambda part, count: kernel(shared, part, count, **static), rows, size, selected, results)
    if not len(at := np.flatnonzero(selected)):
        return results
    if not on_host(results):
        at = np.pad(
            at, (0, -len(at) % size), "edge"
        )  # whole blocks, so that their number does not recompile these steps
        better = map_blocks(kernel, shared, jax.tree.map(lambda a: a[at], rows), size, **static)
        return jax.tree.map(lambda whole, part: whole.at[at].set(part), results, better)
    better = map_blocks(kernel, shared, jax.tree.map(lambda a: np.asarray(a)[at], rows), size, **static)
    for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(better), strict=True):
        whole[at] = part
    return results


def _power_of_two(rows: int) -> int:
    return max(8, 1 << (rows - 1).bit_length())


def _padded(array: Numeric, size: int) -> Numeric:
    if len(array) == size:
        return array
    if not isinstance(array, np.ndarray):
        return jnp.pad(array, [(0, size - len(array))] + [(0, 0)] * (array.ndim - 1))
    padded = aligned((size, *array.shape[1:]), array.dtype)
    padded[: len(array)], padded[len(array) :] = array, 0
    return padded


# Jitted, or each call under a bare `grad` would compile its loop anew.
@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _map_traced(kernel: Kernel, static: tuple[Any, ...], size: int, shared: Any, rows: Any) -> Any:
    function, length = functools.partial(kernel, **dict(static)), len(jax.tree.leaves(rows)[0])
    # The padding is solved too, so there is little of it. It repeats a row, as zeros would put NaN into gradients.
    size = min(size, whole := _power_of_two(length), max(whole // 8, 1024))
    blocks = max(1, -(-length // size))

    def split(array: Any) -> jax.Array:
        padding = [(0, blocks * size - length)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, "edge").reshape(blocks, size, *array.shape[1:])

    results = lax.map(lambda block: function(shared, block, None), jax.tree.map(split, rows))
    return jax.tree.map(lambda a: a.reshape(blocks * size, *a.shape[2:])[:length], results)
