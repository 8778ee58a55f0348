"""A recording's parts regrouped into overlapping chunks."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from mptjax.io.recording import Part
from mptjax.smooth.tiling import MARGIN, STRIDE

Item = TypeVar("Item")
CHUNK_VALUES = 6_000_000
BEFORE, AFTER = STRIDE, STRIDE + 2 * MARGIN
"""A chunk's context. Whole windows of it put the smoother's windows where they are in the one-piece solve."""


class Chunk(NamedTuple):
    """Frames to solve together. Only those in `own` belong to this chunk; the rest are context."""

    part: Part
    own: slice


def chunk_frames(channels: int) -> int:
    return max(4, min(CHUNK_VALUES // channels, 250_000) // STRIDE) * STRIDE


def chunks(parts: Iterable[Part], size: int) -> Iterator[Chunk]:
    """Chunks that own `size` frames. The last takes what is left, so that none is too short to survey."""
    held: list[Part] = []
    lead = 0

    def joined() -> Part:
        times, readings, rows = (np.concatenate(field) for field in list(zip(*held, strict=True))[:3])
        return Part(times, readings, rows, held[-1].progress)

    for part in parts:
        held.append(part)
        while sum(len(p.rows) for p in held) >= lead + size + max(AFTER, size // 8):
            whole, end = joined(), lead + size
            yield Chunk(_sliced(whole, slice(end + AFTER)), slice(lead, end))
            held, lead = [_sliced(whole, slice(end - BEFORE, None))], BEFORE
    yield Chunk(joined(), slice(lead, None))


def _sliced(part: Part, frames: slice) -> Part:
    return Part(part.times[frames], part.readings[frames], part.rows[frames], part.progress)


def read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """`items`, with the next one made on another thread while the caller works on this one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item
