"""Long recordings in overlapping chunks, cut alike whether they come from a file or are in memory."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from mptjax._core.arrays import Numeric, namespace
from mptjax._core.parts import Part
from mptjax._runtime.progress import stage
from mptjax._runtime.threads import two_at_a_time
from mptjax.conditions.clock import in_order
from mptjax.pipelines.names import Names
from mptjax.results import Finding, Poses, Track
from mptjax.smooth.tiling import MARGIN, STRIDE

CHUNK_VALUES = 6_000_000
BEFORE, AFTER = STRIDE, STRIDE + 2 * MARGIN
"""A chunk's context. Whole windows of it put the smoother's windows where they are in the one-piece solve."""


class Chunk(NamedTuple):
    """Frames to solve together. Only those in `own` belong to this chunk; the rest are context.

    `times` are those to solve with: the part's, less any that are no later than a good time before the chunk.
    `good` marks those that are in order.
    """

    part: Part
    own: slice
    times: np.ndarray
    good: Numeric


def chunk_frames(channels: int) -> int:
    """How many frames a chunk owns."""
    return max(4, min(CHUNK_VALUES // channels, 250_000) // STRIDE) * STRIDE


def longest_chunk(channels: int) -> int:
    """The last chunk takes what is left, so that none is too short to survey."""
    return BEFORE + chunk_frames(channels) + max(AFTER, chunk_frames(channels) // 8)


def chunks(parts: Iterable[Part], channels: int) -> Iterator[Chunk]:
    """The chunks of the recording that comes in these `parts`, whose arrays have the frames on their first axis."""
    held: list[Part] = []
    lead, latest = 0, np.array(-np.inf)
    for part in parts:
        held.append(part)
        while sum(len(p.rows) for p in held) > longest_chunk(channels):
            whole, end = Part.joined(held), lead + chunk_frames(channels)
            yield (chunk := _chunk(whole.sliced(slice(end + AFTER)), slice(lead, end), latest))
            latest = np.maximum(latest, np.where(chunk.good, chunk.times, -np.inf)[: end - BEFORE].max(0))
            held, lead = [whole.sliced(slice(end - BEFORE, None))], BEFORE
    yield _chunk(Part.joined(held), slice(lead, None), latest)


def _chunk(part: Part, own: slice, latest: np.ndarray) -> Chunk:
    times = np.where(part.times > latest, part.times, np.nan)
    if own.start:  # the first frame is only context, and gives the chunk a time even if it has no other
        times[0] = np.fmax(times[0], latest)
    return Chunk(part, own, times, in_order(times.reshape(len(times), -1).T).T.reshape(times.shape))


def own_frames(result: Poses, own: slice) -> dict[str, Any]:
    """The fields of a chunk's `result` that have a value for each frame, cut to its `own` frames."""
    at, shape = (slice(None),) * (result.status.ndim - 1) + (own,), result.status.shape
    return {
        name: value[at]
        for name, value in vars(result).items()
        if name != "times" and isinstance(value, Numeric) and value.shape[: len(shape)] == shape
    }


def with_new_kinds(known: tuple[Finding, ...], more: tuple[Finding, ...]) -> tuple[Finding, ...]:
    """Findings of earlier chunks, and those of a later one whose kind is new for their recording."""
    kinds = {(finding.kind, finding.recording) for finding in known}
    return known + tuple(finding for finding in more if (finding.kind, finding.recording) not in kinds)


def in_chunks(solve: Callable[[Numeric, np.ndarray], Track], readings: Numeric, times: np.ndarray) -> Track:
    """`solve(readings, times)` of each chunk, as one result. Its noise is that of the chunk with most `ok` frames."""
    xp, (frames, channels) = namespace(readings), readings.shape[-2:]
    whole = Part(np.moveaxis(times, -1, 0), xp.moveaxis(readings, -2, 0), np.arange(frames), 1.0)
    fields: dict[str, Any] = {}
    findings, names = [], Names[Track]()

    def solved(chunk: Chunk) -> tuple[Chunk, Track]:
        with stage(*chunk.part.rows[[0, -1]] / frames):
            return chunk, solve(xp.moveaxis(chunk.part.readings, 0, -2), np.moveaxis(chunk.times, 0, -1))

    for (part, own, *_), result in two_at_a_time(solved, chunks([whole], channels)):
        result, axes = names.kept(result, part.rows), result.status.ndim
        good = result.ok.reshape(*readings.shape[:-2], -1).sum(-1)
        findings.append((good, result.noise, result.unfitted_background, result.faults, result.findings))
        at = (slice(None),) * (axes - 1) + (slice(part.rows[own][0], part.rows[own][-1] + 1),)
        shifts = {"times": result.times[..., own]} if result.times.ndim else {}
        for name, values in (own_frames(result, own) | shifts).items():
            if name not in fields:  # zeros, because only some chunks may have a background
                shape = (*result.status.shape[:-1], frames, *values.shape[axes:])
                fields[name] = (np if name == "times" else xp).zeros(shape, values.dtype)
            if isinstance(fields[name], np.ndarray):
                fields[name][at] = values
            else:
                fields[name] = fields[name].at[at].set(values)
    counts, noises, unfitted, faults, found = zip(*findings, strict=True)
    best = np.argmax(counts, 0)

    def from_best(*levels: np.ndarray) -> np.ndarray:
        return np.stack(levels)[best, *np.indices(best.shape)]

    return dataclasses.replace(
        result,
        **{"times": np.zeros(())} | fields,
        findings=functools.reduce(with_new_kinds, found),
        noise=noises[0] if noises[0] is noises[-1] else jax.tree.map(from_best, *noises),  # the rig's own, or estimates
        unfitted_background=np.any(unfitted, 0),
        faults=tuple(dict.fromkeys(sum(faults, ()))),
    )
