"""Kernels: the jitted functions that do the work, each with the compiler options that suit it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from mptjax._core.backend import on_cpu

Options = Callable[[], dict[str, Any] | None]


def for_solvers() -> dict[str, Any] | None:
    """A CPU's widest vectors, which gain a quarter where they have 512 bits.

    The compiler of jax 0.10 also has to be told to vectorise loops and keep barriers, for three times the speed.
    """
    if not on_cpu():
        return None
    older = {"xla_cpu_use_fusion_emitters": False, "xla_disable_hlo_passes": "cse_barrier_expander"}
    return {"xla_cpu_prefer_vector_width": 512} | (older if jax.__version_info__ < (0, 11) else {})


def for_recursions() -> dict[str, Any] | None:
    """At higher levels the CPU compiler unrolls a loop over 32 lanes and then leaves it scalar, at half the speed."""
    if (options := for_solvers()) is None or jax.__version_info__ < (0, 11):
        return options
    # Each core has a block of its own, so none of the work is handed to XLA's threads.
    one_core = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_experimental_ynn_fusion_type": ""}
    return options | one_core | {"xla_backend_optimization_level": 1}


def for_networks() -> None:
    """The defaults. The solvers' options would slow a network down."""


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """A function whose keyword arguments are static. Calling it is for use inside a trace, and `compiled` outside."""

    function: Callable[..., Any]
    options: Options = for_solvers

    def __call__(self, *arguments: Any, **static: Any) -> Any:
        return _jitted(self, False, **static)(*arguments)

    def compiled(self, **static: Any) -> Callable[..., Any]:
        """The kernel with its compiler options, which JAX accepts only on the outermost `jit`."""
        return _jitted(self, True, **static)


def network_kernel(function: Callable[..., Any]) -> Kernel:
    return Kernel(function, for_networks)


@functools.lru_cache(256)
def _jitted(kernel: Kernel, outermost: bool, **static: Any) -> Callable[..., Any]:
    inner = _jitted(kernel, False, **static) if outermost else functools.partial(kernel.function, **static)
    named = functools.wraps(kernel.function, ("__name__",), ())(lambda *arguments: inner(*arguments))
    return jax.jit(named, compiler_options=kernel.options() if outermost else None)
