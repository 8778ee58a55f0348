"""Kernels: the jitted functions that do the work, each with the compiler options that suit it."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.xla_metadata import set_xla_metadata

from mptjax._core.backend import on_cpu

Options = Callable[[], dict[str, Any] | None]
ON_ONE_CORE = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner", "xla_cpu_experimental_ynn_fusion_type": ""}


def for_solvers() -> dict[str, Any] | None:
    """A CPU's widest vectors, which gain a quarter where they have 512 bits.

    The compiler of jax 0.10 has to be told to vectorise loops and keep barriers, for three times the speed. With such
    wide vectors it rounds some lanes differently, so that a frame's result would depend on its place.
    """
    if not on_cpu():
        return None
    older = {"xla_cpu_use_fusion_emitters": False, "xla_disable_hlo_passes": "cse_barrier_expander"}
    return older if jax.__version_info__ < (0, 11) else {"xla_cpu_prefer_vector_width": 512}


def for_recursions() -> dict[str, Any] | None:
    """At higher levels the CPU compiler unrolls a loop over 32 lanes and then leaves it scalar, at half the speed."""
    if (options := for_solvers()) is None or jax.__version_info__ < (0, 11):
        return options
    return options | ON_ONE_CORE | {"xla_backend_optimization_level": 1}  # each core has a block of its own


def for_one_frame() -> dict[str, Any] | None:
    """Arrays so small that handing any of the work to a library or another thread costs more than doing it.

    The solvers' options will not do for jax 0.10, which cannot emit a barrier within one routine.
    """
    return ON_ONE_CORE if on_cpu() and jax.__version_info__ >= (0, 11) else None


def in_one_piece(function: Callable[[Any], Any], argument: Any) -> Any:
    """`function(argument)`, which XLA's CPU compiler is asked to emit as one routine, as it does a small loop.

    Otherwise each of its steps is a task of its own, and waking threads for them takes five times as long as they do.
    It may hold no matrix product and no library call.
    """
    if not on_cpu():
        return function(argument)
    return set_xla_metadata(jax.jit(function)(argument), xla_cpu_small_call="true", inlineable="false")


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
