"""Part-filled blocks from several threads, solved as one.

A block takes as long with one row as with all. When many short recordings are tracked at once, each thread's few rows
wait for a core, and whichever thread gets one takes along as many of the others as fit. Rows do not affect each
other, so no result depends on its company.
"""

import dataclasses
import threading
from concurrent.futures import Future
from typing import Any

import jax
import numpy as np

from mptjax._core.backend import on_cpu
from mptjax._runtime.blocks import map_blocks
from mptjax._runtime.devices import on_host
from mptjax._runtime.kernels import Kernel
from mptjax._runtime.threads import cores

_lock = threading.Condition()
_waiting: list["_Request"] = []
_running: list["_Request"] = []


@dataclasses.dataclass(eq=False)
class _Request:
    answer: Future[Any]
    kind: tuple[Any, ...]
    rows: Any
    length: int


def map_pooled(kernel: Kernel, shared: Any, rows: Any, size: int) -> Any:
    """`map_blocks`, sharing a block with the calls of other threads for the same `kernel` and `shared` object."""
    leaves = jax.tree.leaves(rows)
    if not on_host(shared, leaves) or len(leaves[0]) >= size:
        return map_blocks(kernel, shared, rows, size)
    kind = (kernel, id(shared), size, *((leaf.shape[1:], leaf.dtype) for leaf in leaves))
    mine = _Request(Future(), kind, rows, len(leaves[0]))
    if group := _board(mine, size):
        try:
            joined = jax.tree.map(lambda *parts: np.concatenate(parts), *(request.rows for request in group))
            results, start = map_blocks(kernel, shared, joined, size), 0
            for request in group:
                own, start = slice(start, start + request.length), start + request.length
                request.answer.set_result(jax.tree.map(lambda a, own=own: a[own], results))
        except BaseException as error:  # no thread may be left waiting
            for request in (request for request in group if not request.answer.done()):
                request.answer.set_exception(error)
        finally:
            with _lock:
                _running.remove(mine)
                _lock.notify_all()
    return mine.answer.result()


def _board(mine: _Request, size: int) -> list[_Request]:
    """Wait for a core, and return the requests to solve on it; none if another thread has taken `mine`."""
    most = max(1, cores() - 1) if on_cpu() else 1  # one core is left for the Python that prepares further rows
    with _lock:
        _waiting.append(mine)
        try:
            _lock.wait_for(lambda: mine not in _waiting or len(_running) < most)
        finally:
            if still_waiting := mine in _waiting:
                _waiting.remove(mine)
        if not still_waiting:
            return []
        group = [mine]
        for other in _waiting:
            if other.kind == mine.kind and sum(r.length for r in group) + other.length <= size:
                group.append(other)
        _waiting[:] = [request for request in _waiting if request not in group]
        _running.append(mine)
        _lock.notify_all()
        return group
