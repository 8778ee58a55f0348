"""Running a kernel by way of the cache.

JAX's cache saves the compiling, but not the tracing before it, which takes longer than a small recording's whole
solve. So the kernels' traces are kept beside it, through `jax.export`.
"""

import contextlib
import dataclasses
import functools
import hashlib
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax

from mptjax._core.backend import default_device, on_cpu, setting
from mptjax._runtime.cache import caching
from mptjax._runtime.kernels import Kernel
from mptjax._runtime.progress import remarking
from mptjax._runtime.threads import cores, with_this_threads_settings

Result = TypeVar("Result", bound=type)

SETTINGS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
"""Those of JAX that a trace depends on."""


def kernel_result(kind: Result) -> Result:
    """Mark a named tuple that a kernel returns, so that the kernel's trace can be kept."""
    jax.export.register_namedtuple_serialization(kind, serialized_name=f"{kind.__module__}.{kind.__name__}")
    return kind


def run(kernel: Kernel, *arguments: Any, **static: Any) -> Any:
    """`kernel(*arguments, **static)`, from the host. It is compiled when first called with arguments of this kind."""
    return _called(kernel, arguments, static)[0]


def loaded(kernel: Kernel, *arrays: Any, **static: Any) -> Callable[..., Any]:
    """The compiled kernel for `arrays` like these, for calls of microseconds that cannot afford to look it up."""
    return _called(kernel, arrays, static)[1]


def _called(kernel: Kernel, arguments: tuple[Any, ...], static: dict[str, Any]) -> tuple[Any, Callable[..., Any]]:
    leaves, structure = jax.tree.flatten(arguments)
    kinds: Any = tuple([(leaf.shape, leaf.dtype) if hasattr(leaf, "dtype") else type(leaf) for leaf in leaves])
    settings = (on_cpu(), *map(setting, SETTINGS))
    known = _loaded(kernel, tuple(static.items()), structure, kinds, settings, default_device())
    if known.function is None:
        with remarking("compiling, for the first call only"), known.lock, caching() as folder:
            if known.function is None:
                flat = _traced(kernel, static, structure, list(map(jax.typeof, leaves)), settings, folder)
                function = jax.jit(flat, compiler_options=kernel.options())
                results, known.function = function(*leaves), function
                return results, function
    return known.function(*leaves), known.function


def rehearse(task: Callable[[], Any], *key: Any) -> None:
    """Once for each `key`, run `task` on another thread, so that the kernels which it needs compile meanwhile."""
    if cores() > 1 and _loaded(*key, on_cpu(), default_device()).lock.acquire(blocking=False):
        # Whatever it raises is left in its future: the real call will raise it too, or has no need of it.
        _rehearsals().submit(with_this_threads_settings(lambda _: task()), None)


@functools.cache
def _rehearsals() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(2, "mptjax-rehearsal")


@dataclasses.dataclass
class _Loaded:
    function: Callable[..., Any] | None = None
    lock: Any = dataclasses.field(default_factory=threading.Lock)


@functools.lru_cache(256)
def _loaded(*key: Any) -> _Loaded:
    return _Loaded()


def _traced(
    kernel: Kernel, static: dict[str, Any], structure: Any, types: list[Any], settings: Any, folder: Path | None
) -> Callable[..., Any]:
    """`kernel` of flat arguments, from the file that holds its trace. A missing or damaged file is made anew."""
    name = (kernel.function.__module__, kernel.function.__qualname__)
    flat = _named(kernel, lambda *leaves: kernel.function(*structure.unflatten(leaves), **static))
    if folder is None or "<locals>" in name[1] or not _is_ours((structure, *static.values())):
        return flat
    identity = (name, static, str(structure), types, settings, _environment())
    path = folder / f"mptjax-{hashlib.sha256(repr(identity).encode()).hexdigest()}"
    try:
        content = bytearray(path.read_bytes())
        intact = content[:32] == hashlib.sha256(content[32:]).digest()
    except OSError:
        intact = False
    if not intact:
        export = jax.export.export(jax.jit(flat), platforms=["cpu"] if on_cpu() else None)
        exported = export(*(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types))
        try:
            content = exported.serialize()
        except ValueError:  # its result is no `kernel_result`
            return flat
        content = bytearray(hashlib.sha256(content).digest()) + content
        with contextlib.suppress(OSError):  # a half-written file fails its digest
            path.write_bytes(content)
    call = jax.export.deserialize(content[32:]).call
    return _named(kernel, lambda *leaves: call(*leaves))


def _named(kernel: Kernel, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = kernel.function.__name__
    return function


def _is_ours(value: Any) -> bool:
    """Whether `value` holds none of a user's code, which may change between runs and keep its name."""
    if isinstance(value, jax.tree_util.PyTreeDef):
        return _is_ours((value.node_data(), value.children()))
    if isinstance(value, tuple | list):
        return all(map(_is_ours, value))
    if isinstance(value, type):
        return value.__module__.partition(".")[0] in ("builtins", "mptjax")
    if dataclasses.is_dataclass(value):
        return _is_ours(type(value)) and _is_ours([getattr(value, field.name) for field in dataclasses.fields(value)])
    return value is None or type(value) in (str, int, float, bool) or type(value).__name__ == "_Missing"  # Equinox's


@functools.cache
def _environment() -> tuple[Any, ...]:
    """All else that a trace depends on."""
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))
    return sources.hexdigest(), jax.__version__, jax.default_backend()
