"""Recordings: a table of any format as times (s) and readings (T) in the rig's order of channels."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from mptjax._core.checks import check_rate
from mptjax._core.errors import InputError
from mptjax._core.parts import Part
from mptjax.io.atomic import PathLike
from mptjax.io.clock import Clock
from mptjax.io.columns import channel_columns, field_factors
from mptjax.io.formats import open_table
from mptjax.io.labels import unpacked
from mptjax.io.long_form import LongForm
from mptjax.io.positions import by_position, column_numbers, is_unnamed, reference_numbers, wrong_width
from mptjax.io.request import Request
from mptjax.io.table import Batch, Table
from mptjax.rig.conventions import FileConventions
from mptjax.rig.rig import Rig, check_rig

RATE_TOLERANCE = 0.02
"""A `rate` this far from the time column's is noted. Every velocity is off by as much."""
_TILE_VALUES = 1 << 16


class Recording(NamedTuple):
    """`times` (frames,) in s, NaN if the file has none, and `readings` (frames, channels) in T."""

    times: np.ndarray
    readings: np.ndarray


def open_recording(path: PathLike, rig: Rig) -> Table:
    """The table in the file that has the rig's channels."""
    numbers, style = column_numbers(rig), rig.conventions

    def columns(table: Table) -> list[int]:
        if is_unnamed(table, rig) and not numbers:
            raise wrong_width(table, rig, len(table.names))
        found = _named_columns(table, rig)
        return found.columns if isinstance(found, LongForm) else found

    def fits(width: int) -> bool:
        return width >= max(numbers) if numbers else width - rig.channels - len(reference_numbers(rig)) in (0, 1)

    return open_table(path, Request(columns, fits, style.dataset, style.time_column))


def _named_columns(table: Table, rig: Rig) -> list[int] | LongForm:
    try:
        return channel_columns(table, rig)
    except InputError:
        if (long_form := LongForm.of(table, rig)) is None:
            raise
        return long_form


class RecordingReader:
    """An open recording. Its columns are matched at once, and its frames read a part at a time."""

    def __init__(self, path: PathLike | Table, rig: Rig, rate: float | None = None, dtype: Any = np.float64) -> None:
        check_rig(rig)
        if rate is not None:
            check_rate(rate)
        self.table = table = path if isinstance(path, Table) else open_recording(path, rig)
        if "rig" in table.metadata and is_unnamed(table, rig):  # mptjax wrote it, in its own layout and in SI
            rig = rig.replace(conventions=FileConventions())
        self.rig, self.rate, self.dtype, self.long_form = rig, rate, dtype, None
        style = rig.conventions
        self.clock = Clock.of(table, style.time_column, style.time_unit)
        time = None if self.clock is None else self.clock.column
        if is_unnamed(table, rig) and not column_numbers(rig):
            self.columns, time = by_position(table, rig, time)
        elif isinstance(found := _named_columns(table, rig), LongForm):
            self.long_form, self.columns = found, found.columns
        else:
            self.columns = found
            if time is None and is_unnamed(table, rig) and sorted(found) == list(range(1, len(table.names))):
                time = 0
        if self.clock is None and time is not None:
            self.clock = Clock(table, time, style.time_unit)
        if time in self.columns:
            raise InputError(f"{table.place(time)}: it is both the time and a channel; correct the rig's `columns`")
        self.factors = np.array(field_factors(table, rig, self.columns))
        if rate is not None and self.clock is not None and self.long_form is None:
            times = None
            with contextlib.suppress(InputError), table.unnoted():  # a rate is also the cure for an unreadable clock
                times = self.clock.seconds(table.sample(self.clock.columns))
            self._compare_rate(times)
            self.clock = None

    @property
    def timed(self) -> bool:
        return self.clock is not None or self.rate is not None

    def _compare_rate(self, times: np.ndarray | None) -> None:
        if times is None or self.rate is None or self.clock is None or not np.any(np.diff(times) > 0):
            return
        # The median passes over gaps, and the mean over a clock that is coarser than the frames.
        steps = [float(average(np.diff(times))) for average in (np.nanmedian, np.nanmean)]
        if all(abs(step * self.rate - 1) > RATE_TOLERANCE for step in steps) and max(steps) > 0:
            own = 1 / (steps[0] if steps[0] > 0 else steps[1])
            self.table.note(
                f"{self.table.place(self.clock.column)}: the time column gives {own:.4g} Hz, which disagrees with "
                f"--rate {self.rate:g}. The rate is used, so velocities are {self.rate / own:.3g} times the column's"
            )

    def parts(self, room: Callable[[Batch], np.ndarray] | None = None) -> Iterator[Part]:
        """The frames in file order. `room` may give the array for each batch's readings."""
        others = [] if self.clock is None else self.clock.columns
        batches = self.table.batches(self.columns, others + ([self.long_form.id_column] if self.long_form else []))
        parts, done = (self._part(batch, room) for batch in batches), 0
        for part in parts if self.long_form is None else self._gathered(self.long_form, batches):
            if self.rate is not None:
                part = part._replace(times=(done + np.arange(len(part.rows))) / self.rate)
            done += len(part.rows)
            yield part
        if not done:
            raise InputError(f"{self.table.path}: it holds no frames")

    def _part(self, batch: Batch, room: Callable[[Batch], np.ndarray] | None = None) -> Part:
        readings = room(batch) if room else np.empty((len(batch.rows), len(self.columns)), self.dtype)
        labels = [self.table.labels[column] for column in self.columns]
        with np.errstate(over="ignore", invalid="ignore"):
            if batch.matrix is not None and not any(label.packing or label.field_packing for label in labels):
                factors = self.factors if (self.factors != self.factors[0]).any() else self.factors[0]
                np.multiply(batch.matrix, factors, out=readings, dtype=float, casting="unsafe")
            else:
                pairs = zip(self.columns, labels, strict=True)
                columns = [unpacked(self.table.numbers(batch, c), label.field_packing) for c, label in pairs]
                step = max(1024, _TILE_VALUES // len(columns))
                for start in range(0, len(readings), step):  # a tile is turned while it is in the processor's cache
                    tile = np.array([column[start : start + step] for column in columns], float)
                    tile *= self.factors[:, None]
                    readings[start : start + step] = tile.T
        times = np.full(len(batch.rows), np.nan) if self.clock is None else self.clock.seconds(batch)
        return Part(times, readings, batch.rows, batch.progress)

    def _gathered(self, form: LongForm, batches: Iterable[Batch]) -> Iterator[Part]:
        if found := [(self._part(batch), form.sensors(self.table, self.rig, batch)) for batch in batches]:
            times, values, rows, _ = Part.joined([part for part, _ in found])
            sensors = np.concatenate([sensors for _, sensors in found])
            first, readings = form.frames(self.table, self.rig, times, values, sensors)
            self._compare_rate(times[first])
            yield Part(times[first], readings, rows[first], 1.0)


def warn_of(table: Table) -> None:
    """Give a table's notes as warnings, from the line that called the loader."""
    for note in table.notes:
        warnings.warn(note, stacklevel=3)


def load_recording(path: PathLike, rig: Rig, *, rate: float | None = None) -> Recording:
    """Read a recording in any format (see docs/files.md). `rate` (Hz) gives the times, in place of a column.

    What had to be guessed or left out is given as a `UserWarning`.
    """
    reader = RecordingReader(path, rig, rate)
    readings, done = np.empty((0, rig.channels)), 0

    def room(batch: Batch) -> np.ndarray:
        """The next rows of one array, made for as many frames as the file seems to hold, which saves joining them."""
        nonlocal readings, done
        if (end := done + len(batch.rows)) > len(readings):
            frames = end if batch.progress >= 1 else int(end * min(1.05 / batch.progress, 256))
            readings, earlier = np.empty((frames, rig.channels)), readings[:done]
            readings[:done] = earlier
        done = end
        return readings[end - len(batch.rows) : end]

    times = []
    for part in reader.parts(room):
        times.append(part.times)
    warn_of(reader.table)
    return Recording(np.concatenate(times), part.readings if reader.long_form else readings[:done])
