"""The smoother's windows, and the blocks in which they are solved."""

from typing import Any

import jax

from mptjax._core.backend import on_cpu
from mptjax._core.windows import Windows
from mptjax._runtime.kernels import Kernel
from mptjax._runtime.pooling import map_pooled

LENGTH, MARGIN, SHORT = 512, 48, 64
"""A window's first and last `MARGIN` frames only give context. A recording that fits a `SHORT` one gets that."""
STRIDE = LENGTH - 2 * MARGIN


def over_windows(kernel: Kernel, shared: Any, series: Any, frames: int) -> Any:
    """`map_blocks` over the windows of `series`, whose leaves are (recordings, frames or 1, ·). Padding is zero."""
    windows, recordings = (
        Windows(frames, SHORT if frames <= SHORT else LENGTH, MARGIN),
        max(map(len, jax.tree.leaves(series))),
    )
    rows = jax.tree.map(lambda leaf: windows.cut(leaf, recordings), series)
    return jax.tree.map(windows.joined, map_pooled(kernel, shared, rows, _lanes(rows)))


def _lanes(rows: Any) -> int:
    if on_cpu():
        return 8
    leaves = jax.tree.leaves(rows)
    widest = max(leaf[0].size for leaf in leaves)
    return min(256 if len(leaves[0]) <= 256 else 4096, 1 << max(3, ((1 << 26) // widest).bit_length() - 1))
