"""The smoother's windows, and the blocks in which they are solved."""

import math
from typing import Any

import jax

from mptjax._core.arrays import is_traced
from mptjax._core.backend import on_cpu
from mptjax._core.windows import Windows
from mptjax._runtime.blocks import Gathered, map_blocks
from mptjax._runtime.devices import on_host
from mptjax._runtime.kernels import Kernel
from mptjax._runtime.pooling import map_pooled
from mptjax._runtime.threads import in_parallel

LENGTH, MARGIN, SHORT = 512, 48, 64
"""A window's first and last `MARGIN` frames only give context. A recording that fits a `SHORT` one gets that."""
STRIDE = LENGTH - 2 * MARGIN
LANES, TRACED_LANES = 32, 64
"""The windows in a CPU's block: the fewest that it vectorises with the kernel's own options, and without them."""


def over_windows(kernel: Kernel, shared: Any, series: Any, frames: int) -> Any:
    """`map_blocks` over the windows of `series`, whose leaves are (recordings or 1, frames or 1, ·), padded with 0."""
    windows, recordings = (
        Windows(frames, SHORT if frames <= SHORT else LENGTH, MARGIN),
        max(map(len, jax.tree.leaves(series))),
    )
    every = range(recordings * len(windows.starts))
    size = _lanes(
        len(every), windows.length * max(leaf[0, 0].size for leaf in jax.tree.leaves(series)), is_traced(shared, series)
    )

    def cut(numbers: range) -> Any:
        return jax.tree.map(lambda leaf: windows.cut(leaf, numbers), series)

    if len(every) <= size or jax.local_device_count() > 1 or not on_host(shared, series):
        return jax.tree.map(windows.joined, map_pooled(kernel, shared, cut(every), size))
    # Each core cuts and joins its own blocks, while they are in its cache.
    results = Gathered((recordings, frames), axes=2)

    def solve(first: int) -> None:
        numbers = every[first : first + size]
        results.put(map_blocks(kernel, shared, cut(numbers), size, lambda found: found), windows.places(numbers))

    in_parallel(solve, every[::size])
    return results.tree


def _lanes(windows: int, widest: int, traced: bool) -> int:
    if on_cpu():
        # A trace compiles for its own shapes, so its blocks can fit the windows.
        return 8 * math.ceil(windows / max(windows // TRACED_LANES, 1) / 8) if traced else LANES
    return min(256 if windows <= 256 else 4096, 1 << max(3, ((1 << 26) // widest).bit_length() - 1))
