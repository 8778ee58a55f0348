"""Sharing work among the host's devices."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mptjax._runtime.kernels import Kernel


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
