"""Cutting recordings into overlapping windows, and joining the windows' results."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from mptjax.arrays import Numeric, namespace
from mptjax.devices import on_cpu
from mptjax.pooling import map_pooled

LENGTH, MARGIN = 512, 48
STRIDE = LENGTH - 2 * MARGIN
"""A window's first and last `MARGIN` frames only give context, except at the ends of the recording."""


def over_windows(function: Callable[..., Any], shared: Any, series: Any, frames: int) -> Any:
    """`map_blocks` over the windows of `series`, whose leaves are (recordings, frames or 1, ·). Padding is zero."""
    length = 64 if frames <= 64 else LENGTH
    count = max(1, -(-(frames - 2 * MARGIN) // STRIDE))
    recordings = len(jax.tree.leaves(series)[0])

    def cut(array: Numeric) -> Numeric:
        xp = namespace(array)
        if array.shape[1] == 1 < frames:
            return xp.broadcast_to(xp.repeat(array, count, 0), (recordings * count, length, *array.shape[2:]))
        padded = xp.pad(array, [(0, 0), (0, (count - 1) * STRIDE + length - frames)] + [(0, 0)] * (array.ndim - 2))
        if xp is np:  # a view
            windows = np.moveaxis(np.lib.stride_tricks.sliding_window_view(padded, length, 1)[:, ::STRIDE], -1, 2)
        else:
            windows = padded[:, STRIDE * np.arange(count)[:, None] + np.arange(length)]
        return windows.reshape(recordings * count, length, *array.shape[2:])

    def join(array: Numeric) -> Numeric:
        windows = array.reshape(recordings, count, *array.shape[1:])
        if count == 1:
            return windows[:, 0, :frames]
        middles = windows[:, :, MARGIN:-MARGIN].reshape(recordings, -1, *array.shape[2:])
        return namespace(array).concatenate([windows[:, 0, :MARGIN], middles, windows[:, -1, -MARGIN:]], 1)[:, :frames]

    rows = jax.tree.map(cut, series)
    return jax.tree.map(join, map_pooled(function, shared, rows, _lanes(recordings * count, rows)))


def _lanes(windows: int, rows: Any) -> int:
    if on_cpu():
        return 8
    widest = max(leaf[0].size for leaf in jax.tree.leaves(rows))
    return min(256 if windows <= 256 else 4096, 1 << max(3, ((1 << 26) // widest).bit_length() - 1))
