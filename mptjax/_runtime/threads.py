"""Work spread over the host's cores."""

import functools
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import jax

Item = TypeVar("Item")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores(), "mptjax")


def with_this_threads_settings(task: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """`task`, to be run elsewhere: JAX's context managers act on one thread only."""
    x64, device = jax.config.read("jax_enable_x64"), jax.config.values["jax_default_device"]

    def run(item: Any) -> Any:
        with jax.enable_x64(x64), jax.default_device(device):
            return task(item)

    return run


def in_parallel(task: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """`task` of each item, on a thread a core: one jitted loop keeps only one core busy."""
    return list(_pool().map(with_this_threads_settings(task), items))


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """`items`, with the next one made on another thread while the caller works on this one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
