"""Work spread over the host's cores."""

import contextlib
import contextvars
import functools
import math
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import jax

from mptjax._core.backend import default_device
from mptjax._runtime.progress import counted

Item = TypeVar("Item")

WORKER = "mptjax-core"

QUOTA_FILES = (("cpu.max",), ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"))
"""Where versions 2 and 1 of Linux's control groups give a container's CPU time and the period that it is for."""


@functools.cache
def cores(groups: Path = Path("/sys/fs/cgroup")) -> int:
    """How many cores this process may use, and a container's quota lets it keep busy."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # no such group, or "max"
            quota, period = (int(word) for name in names for word in (groups / name).read_text().split())
            count = min(count, math.ceil(quota / period)) if quota > 0 else count
    return count


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), WORKER)


def with_this_threads_settings(task: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`task`, to be run elsewhere: JAX's context managers and the progress bar belong to one thread."""
    x64, device = jax.config.read("jax_enable_x64"), default_device()

    context = contextvars.copy_context()

    def run(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return context.copy().run(task, item)

    return run


def in_parallel(task: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`task` of each item, on a thread a core: one jitted loop keeps only one core busy.

    Within a task every core is taken, so further work stays on its thread.
    """
    if threading.current_thread().name.startswith(WORKER):
        return list(map(task, items))
    return list(counted(_pool().map(with_this_threads_settings(task), items := list(items)), len(items)))


def two_at_a_time(task: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
    """`task` of each item, in order. One's NumPy work and transfers then overlap the other's kernels."""
    with ThreadPoolExecutor(2) as pool:
        yield from pool.map(with_this_threads_settings(task), items)


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """`items`, with the next one made on another thread while the caller works on this one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
