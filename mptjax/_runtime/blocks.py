"""Running a jitted function over any number of rows, with few compilations and every core."""

import functools
import threading
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mptjax._core.arrays import is_traced, namespace
from mptjax._core.backend import on_cpu
from mptjax._core.lanes import map_selected
from mptjax._runtime.cache import runnable
from mptjax._runtime.devices import on_every_device
from mptjax._runtime.kernels import Kernel
from mptjax._runtime.threads import in_parallel

State = TypeVar("State")


def block_size(rows: int, values_per_row: int) -> int:
    """One of three powers of two, so that recordings of any length share their compilations."""
    if rows <= 8:
        return 8
    budget, middle, most = (1 << 20, 1 << 10, 1 << 14) if on_cpu() else (1 << 25, 1 << 13, 1 << 18)
    largest = min(most, max(128, 1 << (budget // values_per_row).bit_length() - 1))
    return largest if rows > 1 << 14 else min(largest, middle)


def map_blocks(kernel: Kernel, shared: Any, rows: Any, size: int, **static: Any) -> Any:
    """`kernel(shared, block of rows, count, **static)` over all `rows`, a pytree with one leading axis.

    Blocks are padded with zeros to `size`, and `count` says how many rows are real. Concrete input gives NumPy
    results; traced input is looped over inside the trace, with `None` for the count.
    """
    leaves, structure = jax.tree.flatten(rows)
    length = len(leaves[0])
    if is_traced(shared, leaves):
        return _map_traced(functools.partial(kernel, **static), shared, rows, length, size)
    leaves = [np.asarray(leaf) for leaf in leaves]
    if length > size and (devices := jax.local_device_count()) > 1:
        run, size = on_every_device(kernel, **static), size * devices
    else:
        run = runnable(kernel, **static)

    def compute(start: int) -> tuple[list[np.ndarray], Any]:
        block = jax.tree.unflatten(structure, [_padded(leaf[start : start + size], size) for leaf in leaves])
        with jax.core.eval_context():  # constants inside a caller's jit are solved here and now
            parts, layout = jax.tree.flatten(run(shared, block, np.int32(min(size, length - start))))
        return [np.asarray(part)[: length - start] for part in parts], layout

    if length <= size:
        parts, layout = compute(0)
        return layout.unflatten([part.copy() for part in parts])
    results: list[np.ndarray] = []
    allocating = threading.Lock()

    def store(start: int) -> Any:
        parts, layout = compute(start)
        with allocating:
            if not results:
                results.extend(np.empty((length, *part.shape[1:]), part.dtype) for part in parts)
        for whole, part in zip(results, parts, strict=True):
            whole[start : start + size] = part
        return layout

    return in_parallel(store, range(0, length, size))[0].unflatten(results)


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
    if len(at := np.flatnonzero(selected)):
        better = map_blocks(kernel, shared, jax.tree.map(lambda a: np.asarray(a)[at], rows), size, **static)
        for whole, part in zip(jax.tree.leaves(results), jax.tree.leaves(better), strict=True):
            whole[at] = part
    return results


def _power_of_two(rows: int) -> int:
    return max(8, 1 << (rows - 1).bit_length())


def _padded(array: np.ndarray, size: int) -> np.ndarray:
    if len(array) == size:
        return array
    padded = np.zeros((size, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def _map_traced(function: Callable[..., Any], shared: Any, rows: Any, length: int, size: int) -> Any:
    # The padding is solved too, so there is little of it. It repeats a row, as zeros would put NaN into gradients.
    size = min(size, whole := _power_of_two(length), max(whole // 8, 1024))
    blocks = max(1, -(-length // size))

    def split(array: Any) -> jax.Array:
        padding = [(0, blocks * size - length)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, "edge").reshape(blocks, size, *array.shape[1:])

    results = lax.map(lambda block: function(shared, block, None), jax.tree.map(split, rows))
    return jax.tree.map(lambda a: a.reshape(blocks * size, *a.shape[2:])[:length], results)


def returned_like(results: State, *inputs: Any) -> State:
    """`results` as JAX arrays if any of `inputs` is one. NumPy in gives NumPy out."""
    return jax.tree.map(jnp.asarray, results) if namespace(inputs) is jnp else results
