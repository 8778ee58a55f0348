"""Finding and filling the gaps in a series, for NumPy and JAX alike."""

import numpy as np
from jax import lax

from mptjax._core.arrays import Numeric, namespace


def neighbours(marked: Numeric) -> tuple[Numeric, Numeric]:
    """The index of the nearest `marked` frame at or before each, and at or after it; −1 and the length for none."""
    xp, frames = namespace(marked), marked.shape[-1]
    index = np.arange(frames, dtype=np.int32)
    latest = running_max(xp.where(marked, index, -1))
    return latest, frames - 1 - running_max(xp.where(marked[..., ::-1], index, -1))[..., ::-1]


def running_max(values: Numeric) -> Numeric:
    return np.maximum.accumulate(values, -1) if isinstance(values, np.ndarray) else lax.cummax(values, values.ndim - 1)


def filled(values: Numeric, known: Numeric, clock: Numeric | None = None) -> Numeric:
    """`values` (..., frames) with straight lines across the frames that are not `known`, and flat ends.

    `known` and the frames' times `clock` broadcast against `values`. A series with no known frame becomes zero.
    """
    xp, frames = namespace(values, known), values.shape[-1]
    before, after = neighbours(known)
    before, after = (
        xp.where(a, b, c).clip(0, frames - 1)
        for a, b, c in ((before < 0, after, before), (after == frames, before, after))
    )
    left, right = (xp.take_along_axis(xp.where(known, values, 0), end, -1) for end in (before, after))
    now, start, end = (
        (np.arange(frames), before, after)
        if clock is None
        else (clock, *(xp.take_along_axis(clock, i, -1) for i in (before, after)))
    )
    share = xp.where(end > start, now - start, 0) / xp.where(end > start, end - start, 1)
    return left + share.astype(values.dtype) * (right - left)
