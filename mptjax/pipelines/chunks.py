"""Long recordings in overlapping chunks, cut alike whether they come from a file or are in memory."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mptjax.io.recording import Part
from mptjax.results import Poses, Track
from mptjax.smooth.tiling import MARGIN, STRIDE

CHUNK_VALUES = 6_000_000
BEFORE, AFTER = STRIDE, STRIDE + 2 * MARGIN
"""A chunk's context. Whole windows of it put the smoother's windows where they are in the one-piece solve."""


class Chunk(NamedTuple):
    """Frames to solve together. Only those in `own` belong to this chunk; the rest are context."""

    part: Part
    own: slice


def chunk_frames(channels: int) -> int:
    """How many frames a chunk owns."""
    return max(4, min(CHUNK_VALUES // channels, 250_000) // STRIDE) * STRIDE


def longest_chunk(channels: int) -> int:
    """The last chunk takes what is left, so that none is too short to survey."""
    return BEFORE + chunk_frames(channels) + max(AFTER, chunk_frames(channels) // 8)


def chunks(parts: Iterable[Part], channels: int) -> Iterator[Chunk]:
    held: list[Part] = []
    lead = 0
    for part in parts:
        held.append(part)
        while sum(len(p.rows) for p in held) > longest_chunk(channels):
            whole, end = Part.joined(held), lead + chunk_frames(channels)
            yield Chunk(whole.sliced(slice(end + AFTER)), slice(lead, end))
            held, lead = [whole.sliced(slice(end - BEFORE, None))], BEFORE
    yield Chunk(Part.joined(held), slice(lead, None))


def own_frames(result: Poses, own: slice) -> dict[str, Any]:
    """The fields of a chunk's `result` that have a value for each frame, cut to its `own` frames."""
    at, shape = (slice(None),) * (result.status.ndim - 1) + (own,), result.status.shape
    return {
        name: value[at]
        for name, value in vars(result).items()
        if isinstance(value, np.ndarray) and value.shape[: len(shape)] == shape
    }


def in_chunks(solve: Callable[[np.ndarray, np.ndarray], Track], readings: np.ndarray, times: np.ndarray) -> Track:
    """`solve(readings, times)` of each chunk, as one result. Its noise is the median over the chunks."""
    frames, channels = readings.shape[-2:]
    whole = Part(np.moveaxis(times, -1, 0), np.moveaxis(readings, -2, 0), np.arange(frames), 1.0)
    fields: dict[str, Any] = {}
    findings = []
    for part, own in chunks([whole], channels):
        result = solve(np.moveaxis(part.readings, 0, -2), np.moveaxis(part.times, 0, -1))
        findings.append((result.noise, result.unfitted_background, result.faults))
        at = (slice(None),) * (readings.ndim - 2) + (slice(part.rows[own][0], part.rows[own][-1] + 1),)
        for name, values in own_frames(result, own).items():
            if name not in fields:  # zeros, because only some chunks may have a background
                fields[name] = np.zeros(readings.shape[:-1] + values.shape[readings.ndim - 1 :], values.dtype)
            fields[name][at] = values
    noises, unfitted, faults = zip(*findings, strict=True)
    return dataclasses.replace(
        result,
        **fields,
        noise=jax.tree.map(lambda *levels: np.median(levels, 0), *noises),
        unfitted_background=np.all(unfitted, 0),
        faults=tuple(dict.fromkeys(sum(faults, ()))),
    )
