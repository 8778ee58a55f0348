"""Where arrays are kept, and sharing work among the host's devices."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mptjax._core.arrays import Tree, is_traced, namespace
from mptjax._core.backend import on_cpu
from mptjax._runtime.kernels import Kernel


def on_host(*trees: Any) -> bool:
    """Whether work on these goes through NumPy: they are not traced, and not arrays on an accelerator."""
    return namespace(trees) is np or (on_cpu() and not is_traced(trees))


def beside(array: Any) -> contextlib.AbstractContextManager[Any]:
    """A context in which work goes to the one device that `array` has been put on, if it has been."""
    if type(array) is np.ndarray or not isinstance(array, jax.Array) or is_traced(array) or not array.committed:
        return contextlib.nullcontext()
    return jax.default_device(min(array.devices(), key=lambda device: device.id))


def returned_like(results: Tree, *inputs: Any) -> Tree:
    """`results` as JAX arrays if any of `inputs` is one. NumPy in gives NumPy out."""
    if namespace(inputs) is jnp:
        return jax.tree.map(jnp.asarray, results)
    return results if on_cpu() else fetched(results)


def fetched(tree: Tree) -> Tree:
    """`tree` in NumPy, unless it is traced."""
    return tree if namespace(tree) is np or is_traced(tree) else jax.tree.map(np.array, jax.device_get(tree))


def across_devices(rows: Any) -> Any:
    """`rows` with their leading axis shared among as many of this host's devices as divide it."""
    devices, length = jax.local_devices(), len(jax.tree.leaves(rows)[0])
    count = max(n for n in range(1, len(devices) + 1) if length % n == 0)
    return jax.device_put(rows, NamedSharding(Mesh(np.array(devices[:count]), "rows"), PartitionSpec("rows")))


@functools.lru_cache(64)
def on_every_device(kernel: Kernel, **static: Any) -> Callable[..., Any]:
    """A `kernel(shared, rows, count)` made to take a block for each of this host's devices at once."""

    def share(shared: Any, rows: Any, count: jax.Array) -> Any:
        size = len(jax.tree.leaves(rows)[0])
        return kernel(shared, rows, jnp.clip(count - size * lax.axis_index("rows"), 0, size), **static)

    whole, split = PartitionSpec(), PartitionSpec("rows")
    mesh = Mesh(np.array(jax.local_devices()), "rows")
    shared = jax.shard_map(share, mesh=mesh, in_specs=(whole, split, whole), out_specs=split, check_vma=False)
    return jax.jit(shared, compiler_options=kernel.options())
