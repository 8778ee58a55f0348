"""Keeping compiled code between runs.

JAX's own cache saves the compiling, but not the tracing and lowering before it, which take longer than a small
file's whole solve. So the solvers' traces are kept beside it, through `jax.export`.
"""

import contextlib
import functools
import hashlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import platformdirs

from mptjax._runtime.kernels import Kernel

Result = TypeVar("Result", bound=type)

_keeping_traces = threading.Event()


def kernel_result(kind: Result) -> Result:
    """Mark a named tuple that a kernel returns, so that the kernel's trace can be kept."""
    jax.export.register_namedtuple_serialization(kind, serialized_name=f"{kind.__module__}.{kind.__name__}")
    return kind


def runnable(kernel: Kernel, **static: Any) -> Callable[..., Any]:
    """The compiled `kernel`, by way of its kept trace if `use_compilation_cache` has asked for that."""
    return _kept_kernel(kernel, **static) if _keeping_traces.is_set() else kernel.compiled(**static)


def use_compilation_cache(traces: bool = False) -> None:
    """Turn on JAX's cache, in the user's cache folder unless JAX_COMPILATION_CACHE_DIR names another."""
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.0)
    if _folder() is None:
        with contextlib.suppress(OSError):  # a read-only home only costs time
            folder = platformdirs.user_cache_dir("mptjax", ensure_exists=True)
            if os.access(folder, os.W_OK):
                jax.config.update("jax_compilation_cache_dir", folder)
    if _folder():
        with contextlib.suppress(OSError):
            _remove_damaged(Path(_folder()))
    if traces and _folder() and jax.config.values["jax_enable_compilation_cache"]:
        _keeping_traces.set()


def _remove_damaged(folder: Path) -> None:
    """JAX warns of an entry that it cannot read, but never writes it again. Each new or changed one is checked once."""
    from jax._src.compilation_cache import decompress_executable

    stamp, marker = folder / "mptjax-checked", folder / f"mptjax-checking-{os.getpid()}"
    checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
    marker.touch()  # its time is by the file system's clock, and from before the search
    for entry in folder.glob("*-cache"):
        with contextlib.suppress(OSError):  # another run has removed it
            if max((state := entry.stat()).st_mtime_ns, state.st_ctime_ns) >= checked:
                content = entry.read_bytes()
                try:
                    intact = bool(decompress_executable(content))
                except Exception:  # zlib's or zstandard's, whichever JAX uses
                    intact = False
                if not intact:
                    entry.unlink()
    marker.replace(stamp)


def _folder() -> Any:
    return jax.config.values["jax_compilation_cache_dir"]


@functools.cache
def _kept_kernel(kernel: Kernel, **static: Any) -> Callable[..., Any]:
    if "<locals>" in kernel.function.__qualname__ or jax.local_device_count() > 1:  # its name would not identify it
        return kernel.compiled(**static)
    loading, loaded = threading.Lock(), {}

    def call(*arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        kind = (structure, *((leaf.shape, leaf.dtype) for leaf in leaves))
        with loading:
            if kind not in loaded:
                loaded[kind] = _trace(kernel, static, structure, [jax.typeof(leaf) for leaf in leaves])
        return loaded[kind](*leaves)

    return call


def _trace(kernel: Kernel, static: dict[str, Any], structure: Any, types: list[Any]) -> Callable[..., Any]:
    """`kernel` of flat arguments, from the file that holds its trace. A missing or damaged file is made anew."""
    identity = (kernel.function.__module__, kernel.function.__qualname__, static, str(structure), types, _environment())
    path = Path(_folder()) / f"mptjax-{hashlib.sha256(repr(identity).encode()).hexdigest()}"
    try:
        content = bytearray(path.read_bytes())
        intact = content[:32] == hashlib.sha256(content[32:]).digest()
    except OSError:
        intact = False
    if not intact:
        flat = jax.jit(lambda *leaves: kernel(*structure.unflatten(leaves), **static))
        content = jax.export.export(flat)(*(jax.ShapeDtypeStruct(t.shape, t.dtype) for t in types)).serialize()
        content = bytearray(hashlib.sha256(content).digest()) + content
        with contextlib.suppress(OSError):  # a half-written file fails its digest
            path.write_bytes(content)
    return jax.jit(jax.export.deserialize(content[32:]).call, compiler_options=kernel.options())


@functools.cache
def _environment() -> tuple[Any, ...]:
    """All else that a trace depends on."""
    sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))))
    return sources.hexdigest(), jax.__version__, jax.default_backend(), jax.config.read("jax_enable_x64")
