"""Tracking a recording while it arrives, and saving both as it goes."""

import collections
import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mptjax._core.parts import Part
from mptjax._runtime.threads import with_this_threads_settings
from mptjax.io.arriving import Frames
from mptjax.io.details import Overall, detail_columns
from mptjax.io.ports import Lines
from mptjax.io.save import recording_columns, track_metadata, track_rows
from mptjax.io.writer import Columns, growing_writer, is_binary
from mptjax.live.tracker import Tracker
from mptjax.results import Fault, Track

SAVING, SHOWING = 0.25, 0.1
"""The seconds from one write to the next, and from one look at the faults to the next."""
BACKLOG = 2_000_000
"""The most readings that may wait for the tracker, as they do while it compiles."""


@dataclasses.dataclass
class Progress:
    """How it is going. `rate` is the frames' own, `lag` the seconds from the `latest` ones' arrival to their result."""

    frames: int = 0
    ok: int = 0
    skipped: int = 0
    rate: float = np.nan
    lag: float = np.nan
    latest: Track | None = None
    faults: tuple[Fault, ...] = ()
    flags: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


class Outputs(NamedTuple):
    track: Path | None = None
    recording: Path | None = None


class _Saved(contextlib.ExitStack):
    """A table that is opened with its first rows, so that bad input replaces no file, and written a while at a time."""

    def __init__(self, path: Path | None, metadata: Callable[[], dict[str, str]] = dict) -> None:
        super().__init__()
        self.path, self.metadata, self.parts, self.last = path, metadata, list[Columns](), 0.0
        self.write: Callable[[Columns], None] | None = None

    def add(self, columns: Callable[[Path], Columns] | None, now: bool = False) -> None:
        if self.path is None:
            return
        self.parts += [] if columns is None else [columns(self.path)]
        if self.parts and (now or time.monotonic() > self.last + SAVING):
            self.write = self.write or self.enter_context(growing_writer(self.path, self.metadata))
            self.write({name: np.concatenate([part[name] for part in self.parts]) for name in self.parts[0]})
            self.parts, self.last = [], time.monotonic()

    def __exit__(self, *error: Any) -> Any:
        self.add(None, now=True)
        return super().__exit__(*error)


def follow(
    lines: Lines,
    frames: Frames,
    tracker: Tracker,
    outputs: Outputs,
    show: Callable[[Progress], None],
    stop: threading.Event,
) -> Progress:
    """Track the `lines` to their end, or until told to `stop`. Saving the recording never waits for the tracker."""
    rig, progress, looked = tracker.rig, Progress(), 0.0
    pending: collections.deque[tuple[Future[None], int]] = collections.deque()

    def metadata() -> dict[str, str]:
        return track_metadata(rig, {"method": "live"}) | {"result": Overall(background=True).text()}

    def track(job: tuple[Part, float]) -> None:
        nonlocal looked
        part, since = job
        before, found = progress.latest, tracker.update(part.readings, part.times)
        tracked.add(lambda path: track_rows(found, part.times, detail_columns(found) if is_binary(path) else {}))
        progress.frames += len(part.times)
        progress.ok += int(found.ok.reshape(-1, len(part.times)).all(0).sum())
        progress.flags.update(found.flag_counts())
        progress.latest, progress.lag = found, time.monotonic() - since
        if before is None or time.monotonic() > looked + SHOWING:
            progress.faults, progress.rate, looked = tracker.faults, tracker.rate, time.monotonic()

    with _Saved(outputs.recording) as raw, _Saved(outputs.track, metadata) as tracked, ThreadPoolExecutor(1) as worker:

        def take(part: Part | None, since: float) -> None:
            raw.add(part and (lambda path: recording_columns(path, rig, part.times, part.readings)))
            if part is not None:
                pending.append((worker.submit(with_this_threads_settings(track), (part, since)), part.readings.size))
            while pending and (pending[0][0].done() or sum(size for _, size in pending) > BACKLOG):
                raw.add(None, now=not pending[0][0].done())
                pending.popleft()[0].result()
            progress.skipped = frames.skipped + lines.cut
            show(progress)

        pending.append((worker.submit(with_this_threads_settings(lambda _: tracker.prepare()), None), 0))
        for arrival in lines.arrivals(stop):
            take(frames.part(arrival.lines), arrival.since)
        take(frames.part(b"", last=True), time.monotonic())
        raw.add(None, now=True)
        for job, _ in pending:
            job.result()
    progress.faults = tracker.faults
    return progress
