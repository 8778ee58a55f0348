"""A table's time column as seconds."""

import contextlib

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mptjax._core.errors import InputError
from mptjax.io import units
from mptjax.io.columns import Index, find, index_names, key, name_keys, pick
from mptjax.io.dates import DateReader, kind_of
from mptjax.io.labels import Label
from mptjax.io.table import Batch, Table, Values, as_text, is_numeric

_NAMES = ("t", "time", "times", "elapsed", "elapsed time", "timestamp", "timestamps", "datetime", "epoch", "unix time")
_UNIT_NAMES = {"seconds": "s", "millis": "ms", "milliseconds": "ms", "micros": "us", "microseconds": "us"}
_SPELLINGS = (*_NAMES, *_UNIT_NAMES, "datenum", "date")
_INDEX = "__index_level_0__"
"""What pandas calls an index that has no name."""
_ZONES = ("utc", "iso")
_EPOCHS = (("s", 1e11), ("ms", 1e14), ("us", 1e17), ("ns", np.inf))
_DAY = 86400.0
_DAY_NUMBERS = {"Excel": 25_569, "MATLAB": 719_529}
"""The number that each gives to 1 January 1970. Numbers up to 130 years later may be theirs."""
_LONGEST_DAY_STEP = 5e-5
"""4 s as days. As seconds it would be a rate of 20 kHz, which is past any array of magnetometers."""
_LONGEST_FRACTION_STEP = 1.5e-6
"""Near zero, with no date to speak for days, the rate must be past a fast digitiser's too: 670 kHz, or 8 Hz as days."""
_PERIODS = {"time of day": _DAY, "minutes": 3600.0}


def is_clock(label: Label, time_column: str | int | None) -> bool:
    """Whether a column with these aliases gives the time."""
    spellings = (time_column,) if isinstance(time_column, str) else (*_SPELLINGS, _INDEX)
    if time_column is None and may_be_temperature(label) and units.kind(label.unit or "s") != "time":
        return False
    return any(key(spelling) in name_keys(alias) for alias in label.aliases for spelling in spellings)


def may_be_temperature(label: Label, name: str = "") -> bool:
    """Whether a column is called T, which is a time only if nothing else is."""
    return units.split_unit((*label.aliases, name)[0])[0] == "T"


def is_rising(table: Table, column: int) -> bool:
    """Whether a column begins as a clock does: with dates, or with numbers that rise and seldom fall."""
    sample = table.sample([column])
    if _has_dates(sample.columns[column]):
        return True
    try:
        steps = np.diff(table.numbers(sample, column))
    except InputError:
        return True  # reading it as a clock says what is wrong
    return not len(steps) or bool(np.sum(steps > 0) > 4 * np.sum(steps < 0))


class Clock:
    """Reads the times of successive batches. What the first batch shows about the column holds for the rest.

    `unit` is for a column that states none. A `date` column gives the day, if `column` has only the time of day.
    """

    def __init__(self, table: Table, column: int, unit: str | None, date: int | None = None) -> None:
        self.table, self.column, self.date = table, column, date
        self.name = units.split_unit(table.own_name(column))[0].lower()
        stated = table.unit(column)
        stated = None if (stated or "").lower() in _ZONES else stated
        self.unit = stated or _UNIT_NAMES.get(self.name) or table.labels[column].time_unit or unit
        self.scale: tuple[float, float] | None = None
        self.readers = {c: DateReader(table.note) for c in self.columns}
        self.latest: float | None = None
        self.started, self.days = False, 0
        table.timed[:] = self.columns

    @property
    def columns(self) -> list[int]:
        return [self.column] + ([] if self.date is None else [self.date])

    @classmethod
    def of(cls, table: Table, name: str | int | None = None, unit: str | None = None) -> "Clock | None":
        """The clock in the column `name`, or in the one whose name says that it holds the time, or in pandas' index."""
        index = index_names(table)
        if name is not None:
            if (column := pick(table, index, name, "the time")) is None:
                raise InputError(f"{table.place()}: no column {name!r}, which the rig names as its time_column")
        else:
            index["t"] = _without_temperatures(table, index)
            found = (find(table, index, [spelling], "the time") for spelling in _SPELLINGS)
            column = next((column for column in found if column is not None), None)
        if column is not None:
            dates = [date for date in index.get("date", ()) if date != column]
            return cls(table, column, unit, dates[0] if dates else None)
        unnamed = [0] if not table.names[0] and all(table.names[1:-1]) else []
        for column in index.get(key(_INDEX)) or index.get("index") or unnamed:
            if _has_dates(table.sample([column]).columns[column]):
                return cls(table, column, unit)
        return None

    def seconds(self, batch: Batch) -> np.ndarray:
        """The batch's times in float64. Dates count from 1970, and a missing time is NaN."""
        seconds, kind = self._read(batch, self.column)
        if kind is None:
            return self._past_midnight(seconds)
        known, is_first = seconds[np.isfinite(seconds)], not self.started
        self.started |= len(known) > 0
        if is_first and kind == "instant" and len(np.unique(known)) < len(known) and not np.any(known % _DAY):
            raise InputError(
                f"{self.table.place(self.column)}: it holds dates with no time of day; "
                "name the column of times as [recording] time_column, or use --rate"
            )
        if kind == "time of day" and self.date is not None:
            try:
                days, date_kind = self._read(batch, self.date)
                if date_kind == "instant":
                    return days // _DAY * _DAY + seconds
            except InputError as error:
                if not is_first:
                    raise
                self.table.note(f"{str(error).partition(';')[0]}, so times count from midnight")
            self.date = None
        if kind in _PERIODS and len(known):  # past midnight, or the hour, the clock starts again
            start = known[:1] if self.latest is None else [self.latest]
            turns = np.round((np.unwrap(np.r_[start, known], period=_PERIODS[kind])[1:] - known) / _PERIODS[kind])
            seconds = seconds.copy()
            seconds[np.isfinite(seconds)] = known = known + turns * _PERIODS[kind]
            self.latest = known[-1]
        return seconds

    def _past_midnight(self, seconds: np.ndarray) -> np.ndarray:
        """Plain numbers that fall from the last minute of a day to the first are times of day."""
        is_early = self.latest is None and not (seconds >= _DAY - 60).any()
        if is_early or not len(known := seconds[(is_known := np.isfinite(seconds))]):
            return seconds
        before, self.latest = np.concatenate([[self.latest or 0.0], known[:-1]]), known[-1]
        turns = self.days + np.cumsum((abs(before - (_DAY - 30)) <= 30) & (abs(known - 30) <= 30))
        if days := turns[-1]:
            seconds, self.days = seconds.copy(), days
            seconds[is_known] += turns * _DAY
        return seconds

    def _read(self, batch: Batch, column: int) -> tuple[np.ndarray, str | None]:
        """A column in seconds, and its kind if it is not plain numbers."""
        values = batch.columns[column]
        if (temporal := _as_temporal(values)) is not None:
            kind = temporal.type
            if pa.types.is_date(kind):
                temporal = temporal.cast(pa.timestamp("s"))
            counts = temporal.cast(pa.int32() if temporal.type.bit_width == 32 else pa.int64()).to_numpy(False)
            name = "time of day" if pa.types.is_time(kind) else "duration" if pa.types.is_duration(kind) else "instant"
            return counts / round(1 / units.TIME[temporal.type.unit]), name
        if not is_numeric(values):
            if kind := kind_of(text := as_text(values)):
                return self.readers[column].seconds(text, kind, lambda i: self.table.place(column, batch.rows[i])), kind
            with contextlib.suppress(pa.ArrowInvalid):
                batch = batch._replace(columns={column: pc.cast(text, pa.float64())})
        numbers = np.asarray(self.table.numbers(batch, column), float)
        if column != self.column or not (self.scale or np.isfinite(numbers).any()):
            return numbers, None
        size, origin = self.scale = self.scale or self._scale(numbers[np.isfinite(numbers)])
        numbers = numbers - origin if origin else numbers
        # Dividing by 1000 is exact where multiplying by 0.001 is not.
        return numbers / round(1 / size) if size < 1 and size in units.TIME.values() else numbers * size, None

    def _scale(self, numbers: np.ndarray) -> tuple[float, float]:
        """The seconds in a step of one, and the number that stands for zero or for 1970."""
        place, middle = self.table.place(self.column), np.sort(sizes := abs(numbers[:1000]))[len(sizes) // 2]
        calendar = next((name for name, start in _DAY_NUMBERS.items() if 0 <= middle - start < 130 * 365), None)
        if self.unit is None:
            steps = np.diff(numbers[:1000])
            step = np.median(steps[steps > 0]) if (steps > 0).any() else np.inf
            if calendar and (step < _LONGEST_DAY_STEP or self.name == "datenum"):
                self.unit, reading = "d", f"{calendar} day numbers"
            elif middle < 10 and step < (_LONGEST_FRACTION_STEP if self.date is None else _LONGEST_DAY_STEP):
                self.unit, reading = "d", "fractions of a day, as Excel keeps times"
            else:
                self.unit = reading = next(unit for unit, limit in _EPOCHS if middle < limit)
            if (self.name, reading) not in (("times", "s"), ("datenum", "MATLAB day numbers")):
                self.table.note(f"{place}: the time names no unit, and is read as {reading}")
        unit, since = units.since(self.unit)
        count, unit = units.multiple(unit)
        size = count * units.factor(unit, units.TIME, place)
        if since:
            import pandas as pd

            try:
                return size, -pd.Timestamp(since).timestamp() / size
            except ValueError:
                raise InputError(
                    f"{place}: the unit {self.unit!r} has no date after `since`; write 2024-02-01"
                ) from None
        return size, _DAY_NUMBERS[calendar] if calendar and size == _DAY else 0.0


def _without_temperatures(table: Table, index: Index) -> list[int]:
    """The columns called t. A T is among them if it has a unit of time, or has none, rises and is the only clock."""
    columns = index.get("t", [])

    def is_time(column: int) -> bool:
        if not may_be_temperature(table.labels[column], table.names[column]):
            return True
        if unit := table.unit(column):
            return units.kind(unit) == "time" or unit.lower() in _ZONES
        others = {other for spelling in _SPELLINGS[:-1] for other in index.get(key(spelling), ())} - {column}
        return not others and is_rising(table, column)

    return list(filter(is_time, columns))


def _has_dates(values: Values) -> bool:
    return _as_temporal(values) is not None or (not is_numeric(values) and kind_of(as_text(values)) is not None)


def _as_temporal(values: pa.Array | np.ndarray) -> pa.Array | None:
    if isinstance(values, np.ndarray):
        return pa.array(values.astype(f"{values.dtype.kind}8[ns]")) if values.dtype.kind in "Mm" else None
    return values if pa.types.is_temporal(values.type) else None
