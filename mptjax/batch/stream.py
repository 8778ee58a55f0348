"""One recording file to one track file, with reading, solving and writing side by side."""

import dataclasses
import os
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from mptjax._core.choices import METHODS
from mptjax._core.errors import InputError, about
from mptjax._runtime.progress import Show
from mptjax._runtime.threads import read_ahead
from mptjax.batch.summary import GIVE_EMPTY, UNFITTED, Summary, has_offsets
from mptjax.io.atomic import PathLike
from mptjax.io.details import Overall, detail_columns
from mptjax.io.recording import RecordingReader
from mptjax.io.replacing import check_replaceable
from mptjax.io.save import track_metadata, track_rows
from mptjax.io.writer import Write, check_format, is_binary, table_writer
from mptjax.paper.denoise.weights import chosen_weights
from mptjax.paper.hybrid import track_hybrid
from mptjax.paper.pairs import locate_pairs
from mptjax.pipelines.chunks import Chunk, chunks, own_frames
from mptjax.pipelines.diagnose import all_faults
from mptjax.pipelines.locate import locate
from mptjax.pipelines.names import Names
from mptjax.pipelines.track import track
from mptjax.results import Poses, Status, Track, flag
from mptjax.rig.rig import Rig


class Settings(NamedTuple):
    """How to track a file: `track` ("smooth"), `locate` ("fit"), `locate_pairs` or `track_hybrid`, and their options.

    `rate` (Hz) gives the times, in place of the file's.
    """

    method: str = "smooth"
    rate: float | None = None
    denoiser: str | None = None
    weights: str | None = None

    def check(self) -> None:
        if self.method not in METHODS:
            raise InputError(f"unknown method {self.method!r}; choose from {', '.join(METHODS)}")
        if self.method == "hybrid":
            chosen_weights(self.denoiser, self.weights)
        elif self.denoiser or self.weights:
            raise InputError("--denoiser and --weights go with --method hybrid")


def track_file(
    recording: PathLike,
    rig: Rig,
    output: PathLike,
    settings: Settings = Settings(),
    show: Show | None = None,
    *,
    force: bool = False,
) -> Summary:
    """Track a `recording` of any length into the file `output`, in bounded memory. `show` is told of the progress.

    An `output` that exists is replaced only if it is a track and is not write-protected, or with `force`.
    """
    return tracked(recording, rig, output, settings, show, force)[0]


def tracked(
    recording: PathLike, rig: Rig, output: PathLike, settings: Settings, show: Show | None, force: bool
) -> tuple[Summary, os.stat_result]:
    """`track_file`, with the state of the file as this run wrote it. Another run may replace it at any time."""
    settings.check()
    check_format(output)
    check_replaceable(output, "track", force, [recording, settings.weights])
    reader = RecordingReader(recording, rig, settings.rate, jax.dtypes.canonicalize_dtype(float))
    if not reader.timed:
        if settings.method in ("smooth", "hybrid"):
            raise InputError(
                f"{recording}: it has no time column; add one named t_s, or give the frame rate with --rate HZ"
            )
        reader.table.note(f"{recording}: it has no time column and no --rate was given, so t_s is empty")
    summary = Summary(notes=reader.table.notes, offsets_known=has_offsets(rig))
    overall, most_ok, binary = Overall(), -1, is_binary(output)
    names = Names[Poses]()
    late: dict[str, str] = {}
    written: list[os.stat_result] = []

    def metadata() -> dict[str, str]:
        return track_metadata(rig, settings._asdict() | {"recording": Path(recording).name}) | late

    with (
        table_writer(output, metadata, lambda partial: written.append(partial.stat())) as write,
        ThreadPoolExecutor(1) as writer,
    ):
        writing: Future[None] | None = None
        for chunk in read_ahead(chunks(reader.parts(), rig.channels)):
            (part, own, *_), result = chunk, _solve(recording, rig, settings, chunk, reader.timed)
            result = dataclasses.replace(names.kept(result, part.rows), faults=all_faults(rig, part.readings, result))
            times = np.where(chunk.good, result.times, part.times) if isinstance(result, Track) else part.times
            summary.faults |= {fault[:2]: str(fault) for fault in result.faults}
            # The noise is that of the chunk with most `ok` frames, as it is for a long array.
            overall.add(result, noise=(ok := int(result.ok.sum())) > most_ok)
            most_ok = max(most_ok, ok)
            result = dataclasses.replace(result, **own_frames(result, own))
            summary.add(result, part.rows[own])
            if writing is not None:
                writing.result()
            writing = writer.submit(_write_rows, write, result, times[..., own], binary)
            if show is not None:
                show(part.progress, f"{summary.frames:,} frames")
        assert writing is not None
        writing.result()
        if summary.unfitted == summary.frames and not summary.offsets_known:
            raise InputError(f"{recording}: it holds {UNFITTED}. {GIVE_EMPTY}")
        late["result"] = overall.text()
    return summary, written[0]


def _write_rows(write: Write, result: Poses, times: np.ndarray, binary: bool) -> None:
    """The file's own `times` are written where the solver was given none."""
    write(track_rows(result, times, detail_columns(result, always_background=True) if binary else {}))


def _solve(recording: PathLike, rig: Rig, settings: Settings, chunk: Chunk, timed: bool) -> Poses:
    result: Poses
    readings = chunk.part.readings
    with about(recording):
        if settings.method == "smooth":
            result = track(rig, readings, chunk.times)
        elif settings.method == "hybrid":
            options: dict[str, Any] = {"denoiser": settings.denoiser, "weights": settings.weights}
            result = track_hybrid(rig, readings, chunk.times, fused=False, **options)
        else:
            times = chunk.times if timed and chunk.good.any() else None
            result = locate(rig, readings, times) if settings.method == "fit" else locate_pairs(rig, readings)
            if timed:
                result = dataclasses.replace(result, status=result.status | flag(~chunk.good, Status.BAD_TIME))
    return result
