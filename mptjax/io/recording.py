"""Recordings: a table of any format as times (s) and readings (T) in the rig's order of channels."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from mptjax._core.checks import check_rate
from mptjax._core.errors import InputError
from mptjax.io.atomic import PathLike
from mptjax.io.clock import Clock
from mptjax.io.columns import channel_columns, field_factor, find, index_names, key, sensor_spellings
from mptjax.io.formats import open_table
from mptjax.io.table import Batch, as_text
from mptjax.rig.rig import Rig

_ID_NAMES = ("sensor", "sensor id", "sensor name", "id", "channel", "name")


class Recording(NamedTuple):
    """`times` (frames,) in s, NaN if the file has none, and `readings` (frames, channels) in T."""

    times: np.ndarray
    readings: np.ndarray


class Part(NamedTuple):
    """Some frames of a recording, with their rows in the file and the share of the file read so far."""

    times: np.ndarray
    readings: np.ndarray
    rows: np.ndarray
    progress: float

    @classmethod
    def joined(cls, parts: list["Part"]) -> "Part":
        if len(parts) == 1:
            return parts[0]
        times, readings, rows = (np.concatenate([part[field] for part in parts]) for field in range(3))
        return cls(times, readings, rows, parts[-1].progress)

    def sliced(self, frames: slice) -> "Part":
        return Part(self.times[frames], self.readings[frames], self.rows[frames], self.progress)


class RecordingReader:
    """An open recording. Its columns are matched at once, and its frames read a part at a time."""

    def __init__(self, path: PathLike, rig: Rig, rate: float | None = None, dtype: Any = np.float64) -> None:
        if rate is not None:
            check_rate(rate)
        self.table = table = open_table(path, rig.channels)
        self.rig, self.rate, self.dtype = rig, rate, dtype
        self.clock = Clock.of(table, rig.conventions.time_column, rig.conventions.time_unit)
        index = index_names(table)
        ids = [column for name in _ID_NAMES if (column := find(table, index, [name], "the sensor")) is not None]
        axes = [find(table, index, [axis, f"b{axis}", f"field {axis}", f"mag {axis}"], axis) for axis in "xyz"]
        self.id_column = ids[0] if ids and None not in axes[: max(rig.counts)] else None
        if self.id_column is not None:
            self.columns = [column for column in axes[: max(rig.counts)] if column is not None]
        elif sum(not name for name in table.names) >= min(rig.channels, len(table.names) - 1):
            self.columns = self._by_position()
        else:
            self.columns = channel_columns(table, rig)
        self.factors = [field_factor(table, rig, column) for column in self.columns]
        if rate is not None and self.id_column is None:
            self.clock = None

    @property
    def timed(self) -> bool:
        return self.clock is not None or self.rate is not None

    def _by_position(self) -> list[int]:
        table, channels = self.table, self.rig.channels
        columns = [i for i, name in enumerate(table.names) if not name]
        if len(columns) > channels:  # a trailing separator makes a last column with nothing in it
            batch = next(table.batches([], columns[-1:]), None)
            if batch is not None and not any(as_text(batch.columns[columns[-1]]).to_pylist()):
                columns.pop()
        if len(columns) == channels + 1 and self.clock is None:
            self.clock = Clock(table, columns.pop(0), self.rig.conventions.time_unit)
        if len(columns) != channels:
            raise InputError(
                f"{table.path}: it has {len(columns)} columns with no names, but the rig has {channels} channels "
                f"(a time column may come first); add a header"
            )
        return columns

    def parts(self) -> Iterator[Part]:
        """The frames in file order."""
        others = ([] if self.clock is None else [self.clock.column]) + (
            [] if self.id_column is None else [self.id_column]
        )
        batches = (batch for batch in self.table.batches(self.columns, others) if len(batch.rows))
        done = 0
        for part in map(self._part, batches) if self.id_column is None else self._gathered(list(batches)):
            if self.rate is not None:
                part = part._replace(times=(done + np.arange(len(part.rows))) / self.rate)
            done += len(part.rows)
            yield part
        if not done:
            raise InputError(f"{self.table.path}: it holds no frames")

    def _part(self, batch: Batch) -> Part:
        readings = np.empty((len(self.columns), len(batch.rows)), self.dtype)
        with np.errstate(over="ignore"):
            for into, column, factor in zip(readings, self.columns, self.factors, strict=True):
                np.multiply(self.table.numbers(batch, column), factor, out=into, dtype=float, casting="unsafe")
        times = np.full(len(batch.rows), np.nan) if self.clock is None else self.clock.seconds(batch)
        return Part(times, np.ascontiguousarray(readings.T), batch.rows, batch.progress)

    def _gathered(self, batches: list[Batch]) -> Iterator[Part]:
        """Frames from a table with a row for each sensor."""
        if not batches:
            return
        times, values, rows, _ = Part.joined([self._part(batch) for batch in batches])
        sensors = np.concatenate([self._sensors(batch) for batch in batches])
        frame = _frame_numbers(times, sensors)
        readings = np.full((frame.max() + 1, self.rig.sensors, values.shape[1]), np.nan, self.dtype)
        readings[frame, sensors] = values
        if absent := sorted(set(range(self.rig.sensors)) - set(np.unique(sensors))):
            raise InputError(f"{self.table.place(self.id_column)}: no row is for sensor {self.rig.names[absent[0]]}")
        slots = np.arange(values.shape[1]) < np.array(self.rig.counts)[:, None]
        first = np.unique(frame, return_index=True)[1]
        yield Part(times[first], readings[:, slots], rows[first], 1.0)

    def _sensors(self, batch: Batch) -> np.ndarray:
        assert self.id_column is not None
        known = {key(spelling): i for i, name in enumerate(self.rig.names) for spelling in sensor_spellings(name)}
        known |= {key(name): i for i, name in enumerate(self.rig.names)}
        labels, which = np.unique(
            as_text(batch.columns[self.id_column]).fill_null("").to_numpy(False).astype(str), return_inverse=True
        )
        sensors = np.array([known.get(key(label.removesuffix(".0")), -1) for label in labels])[which]
        if len(bad := np.flatnonzero(sensors < 0)):
            place, label = self.table.place(self.id_column, batch.rows[bad[0]]), str(labels[which[bad[0]]])
            raise InputError(f"{place}: the rig has no sensor {label[:60]!r}; its first is named {self.rig.names[0]!r}")
        return sensors


def _frame_numbers(times: np.ndarray, sensors: np.ndarray) -> np.ndarray:
    """Rows that share a time are a frame. If they share none, a frame ends where a sensor comes round again."""
    instants, frame = np.unique(times, return_inverse=True)
    distinct = len(np.unique(frame * (sensors.max() + 1) + sensors)) == len(times)
    if distinct and len(instants) <= 0.75 * len(times):
        return frame
    seen: set[int] = set()
    starts = np.zeros(len(sensors), int)
    for row, sensor in enumerate(sensors.tolist()):
        if sensor in seen:
            starts[row], seen = 1, set()
        seen.add(sensor)
    return np.cumsum(starts)


def load_recording(path: PathLike, rig: Rig, *, rate: float | None = None) -> Recording:
    """Read a recording in any format (see docs/files.md). `rate` (Hz) gives the times, in place of a column."""
    whole = Part.joined(list(RecordingReader(path, rig, rate).parts()))
    return Recording(whole.times, whole.readings)
