"""The host's devices, and compiling for them."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_JAX_0_10_OPTIONS = {"xla_cpu_use_fusion_emitters": False, "xla_disable_hlo_passes": "cse_barrier_expander"}
"""That version's CPU compiler otherwise leaves loops unvectorised and drops barriers, at a third of the speed."""
_DEFAULT_OPTIONS: set[Callable[..., Any]] = set()


def on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def with_default_options(function: Any) -> Any:
    """Mark a network's kernel, which the options that suit the solvers would slow down."""
    _DEFAULT_OPTIONS.add(function)
    return function


def compiler_options(function: Callable[..., Any]) -> dict[str, Any] | None:
    tuned = on_cpu() and jax.__version_info__ < (0, 11) and function not in _DEFAULT_OPTIONS
    return _JAX_0_10_OPTIONS if tuned else None


@functools.lru_cache(256)
def compiled(function: Callable[..., Any], **static: Any) -> Callable[..., Any]:
    """`function` jitted with the best options for this machine. It cannot be called from inside another `jit`."""
    named = functools.wraps(function, ("__name__",), ())(lambda *arguments: function(*arguments, **static))
    return jax.jit(named, compiler_options=compiler_options(function))


def across_devices(rows: Any) -> Any:
    """`rows` with their leading axis shared among as many of this host's devices as divide it."""
    devices, length = jax.local_devices(), len(jax.tree.leaves(rows)[0])
    count = max(n for n in range(1, len(devices) + 1) if length % n == 0)
    return jax.device_put(rows, NamedSharding(Mesh(np.array(devices[:count]), "rows"), PartitionSpec("rows")))


@functools.lru_cache(64)
def on_every_device(function: Callable[..., Any], **static: Any) -> Callable[..., Any]:
    """A kernel `function(shared, rows, count)` made to take a block for each of this host's devices at once."""

    def share(shared: Any, rows: Any, count: jax.Array) -> Any:
        size = len(jax.tree.leaves(rows)[0])
        return function(shared, rows, jnp.clip(count - size * lax.axis_index("rows"), 0, size), **static)

    whole, split = PartitionSpec(), PartitionSpec("rows")
    mesh = Mesh(np.array(jax.local_devices()), "rows")
    return compiled(jax.shard_map(share, mesh=mesh, in_specs=(whole, split, whole), out_specs=split, check_vma=False))
