"""Running a jitted function over any number of rows, with few compilations and every core."""

import functools
import operator
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mptjax.arrays import is_traced, namespace
from mptjax.lanes import map_selected, on_cpu

State = TypeVar("State")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), "mptjax")


def in_parallel(task: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`task` of each item, on a thread a core: one jitted loop keeps only one core busy."""
    # JAX's context managers act on one thread only.
    x64, device = jax.config.read("jax_enable_x64"), jax.config.values["jax_default_device"]

    def run(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return task(item)

    return list(_pool().map(run, items))


def across_devices(rows: Any) -> Any:
    """`rows` with their leading axis shared among as many of this host's devices as divide it."""
    devices, length = jax.local_devices(), len(jax.tree.leaves(rows)[0])
    count = max(n for n in range(1, len(devices) + 1) if length % n == 0)
    return jax.device_put(rows, NamedSharding(Mesh(np.array(devices[:count]), "rows"), PartitionSpec("rows")))


def block_size(rows: int, values_per_row: int) -> int:
    """One of a few powers of two, so that recordings of any length share their compilations."""
    if rows <= 8:
        return 8
    budget, most = (1 << 20, 1 << 14) if on_cpu() else (1 << 25, 1 << 18)
    largest = min(most, max(128, 1 << int(np.log2(budget / values_per_row))))
    return largest if on_cpu() or rows > 1 << 13 else min(largest, 1 << 13)


call_block: Callable[..., Any] = operator.call
"""How a concrete block is handed to its function. The command line puts its cache of traces here."""


def split_options(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """A function, or a `partial` with keywords, in a form that can key a cache."""
    return getattr(function, "func", function), tuple(getattr(function, "keywords", {}).items())


def map_blocks(function: Callable[..., Any], shared: Any, rows: Any, size: int) -> Any:
    """`function(shared, block of rows, count)` over all `rows`, a pytree with one leading axis.

    Blocks are padded with zeros to `size`, and `count` says how many rows are real. Concrete input gives NumPy
    results; traced input is looped over inside the trace.
    """
    leaves, structure = jax.tree.flatten(rows)
    length = len(leaves[0])
    if is_traced(shared, leaves):
        return _map_traced(function, shared, rows, length, size)
    leaves = [np.asarray(leaf) for leaf in leaves]
    if length > size and (devices := jax.local_device_count()) > 1:
        function, size = _on_every_device(*split_options(function)), size * devices

    def compute(start: int) -> Any:
        block = jax.tree.unflatten(structure, [_padded(leaf[start : start + size], size) for leaf in leaves])
        with jax.core.eval_context():  # constants inside a caller's jit are solved here and now
            return call_block(function, shared, block, np.int32(min(size, length - start)))

    # The first block also compiles, and shows the results' shapes.
    first, layout = jax.tree.flatten(compute(0))
    if length <= size:
        return jax.tree.unflatten(layout, [np.asarray(part)[:length].copy() for part in first])
    results = [np.empty((length, *part.shape[1:]), part.dtype) for part in first]

    def store(start: int) -> None:
        for whole, part in zip(results, jax.tree.leaves(compute(start)) if start else first, strict=True):
            whole[start : start + size] = np.asarray(part)[: length - start]

    in_parallel(store, range(0, length, size))
    return jax.tree.unflatten(layout, results)


@functools.lru_cache(64)
def _on_every_device(function: Callable[..., Any], options: tuple[Any, ...]) -> Callable[..., Any]:
    """`function` on a block for each of this host's devices at once."""

    def share(shared: Any, rows: Any, count: jax.Array) -> Any:
        size = len(jax.tree.leaves(rows)[0])
        return function(shared, rows, jnp.clip(count - size * lax.axis_index("rows"), 0, size), **dict(options))

    whole, split = PartitionSpec(), PartitionSpec("rows")
    mesh = Mesh(np.array(jax.local_devices()), "rows")
    return jax.jit(jax.shard_map(share, mesh=mesh, in_specs=(whole, split, whole), out_specs=split, check_vma=False))


def frame_by_frame(function: Callable[[Any], Any], series: Any) -> Any:
    """`function` of flat rows, applied to leaves (recordings or 1, frames or 1, ·); results get those axes back."""
    leaves, structure = jax.tree.flatten(series)
    xp, shape = namespace(leaves), tuple(max(leaf.shape[axis] for leaf in leaves) for axis in (0, 1))
    whole = (leaf if leaf.shape[:2] == shape else xp.broadcast_to(leaf, shape + leaf.shape[2:]) for leaf in leaves)
    leaves, structure = jax.tree.flatten(
        function(jax.tree.unflatten(structure, [a.reshape(-1, *a.shape[2:]) for a in whole]))
    )
    return jax.tree.unflatten(structure, [a.reshape(shape + a.shape[1:]) for a in leaves])


def redo_rows(function: Callable[..., Any], shared: Any, rows: Any, size: int, selected: Any, results: Any) -> Any:
    """`results` from `map_blocks`, with the `selected` rows replaced by those of another `function`."""
    if is_traced(shared, rows, selected):
        size = min(size, _power_of_two(len(selected)))
        return map_selected(lambda part, count: function(shared, part, count), rows, size, selected, results)
    if len(at := np.flatnonzero(selected)):
        better = map_blocks(function, shared, jax.tree.map(lambda a: np.asarray(a)[at], rows), size)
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
    size = min(size, _power_of_two(length))
    blocks = max(1, -(-length // size))

    def split(array: Any) -> jax.Array:
        padding = [(0, blocks * size - length)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(blocks, size, *array.shape[1:])

    counts = np.clip(length - size * np.arange(blocks), 0, size).astype(np.int32)
    results = lax.map(lambda block: function(shared, *block), (jax.tree.map(split, rows), counts))
    return jax.tree.map(lambda a: a.reshape(blocks * size, *a.shape[2:])[:length], results)


def repeat_while(again: Callable[[State], Any], step: Callable[[State], State], state: State, traced: bool) -> State:
    """`lax.while_loop` inside a trace; otherwise a Python loop, which compiles only the steps that it takes."""
    if traced:
        return lax.while_loop(again, step, state)
    while again(state):
        state = step(state)
    return state


def returned_like(results: State, *inputs: Any) -> State:
    """`results` as JAX arrays if any of `inputs` is one. NumPy in gives NumPy out."""
    return jax.tree.map(jnp.asarray, results) if namespace(inputs) is jnp else results
