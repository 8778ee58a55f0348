"""A table's time column as seconds."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mptjax._core.errors import InputError
from mptjax.io import units
from mptjax.io.columns import find, index_names
from mptjax.io.table import MISSING, Batch, Table, as_text

_NAMES = ("t", "time", "times", "elapsed", "elapsed time", "timestamp", "timestamps", "datetime", "epoch", "unix time")
_UNIT_NAMES = {"seconds": "s", "millis": "ms", "milliseconds": "ms", "micros": "us", "microseconds": "us"}
_EPOCHS = (("s", 1e11), ("ms", 1e14), ("us", 1e17), ("ns", np.inf))


class Clock:
    """Reads the times of successive batches. What the first batch shows about the column holds for the rest."""

    def __init__(self, table: Table, column: int, unit: str | None) -> None:
        name, stated = units.split_unit(table.names[column])
        stated = None if (stated or "").lower() in ("utc", "iso") else stated
        self.table, self.column, self.unit = table, column, stated or _UNIT_NAMES.get(name.lower(), unit)
        self.day_first: bool | None = None
        table.timed = (column,)

    @classmethod
    def of(cls, table: Table, name: str | None = None, unit: str | None = None) -> "Clock | None":
        """The clock in the column `name`, or in the one whose name says that it holds the time."""
        index = index_names(table)
        for spelling in (*_NAMES, *_UNIT_NAMES, "date") if name is None else (name,):
            if (column := find(table, index, [spelling], "the time")) is not None:
                return cls(table, column, unit)
        if name is not None:
            raise InputError(f"{table.place()}: no column {name!r}, which the rig names as its time_column")
        return None

    def seconds(self, batch: Batch) -> np.ndarray:
        """The batch's times in float64. Dates count from 1970, and a missing time is NaN."""
        values = batch.columns[self.column]
        if isinstance(values, np.ndarray) and values.dtype.kind in "Mm":
            values = pa.array(values)
        if not isinstance(values, np.ndarray) and pa.types.is_temporal(values.type):
            per_second = 1 / units.TIME[values.type.unit]
            return values.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(False) / round(per_second)
        is_text = values.dtype.kind in "SUO" if isinstance(values, np.ndarray) else "string" in str(values.type)
        if is_text:
            try:
                batch = batch._replace(columns={self.column: pc.cast(values, pa.float64())})
            except pa.ArrowInvalid:
                if pc.mean(pc.match_substring(as_text(values), ":")).as_py() > 0.5:
                    return self._dates(as_text(values), batch)
        numbers = self.table.numbers(batch, self.column).astype(float)
        if self.unit is None and np.isfinite(numbers).any():
            self.unit = next(unit for unit, limit in _EPOCHS if np.median(abs(numbers[np.isfinite(numbers)])) < limit)
            if self.table.names[self.column].lower() != "times":
                self.table.note(f"{self.table.place(self.column)}: the time names no unit, and is read as {self.unit}")
        size = units.factor(self.unit or "s", units.TIME, self.table.place(self.column))
        return numbers * size if size >= 1 else numbers / round(1 / size)

    def _dates(self, text: pa.Array, batch: Batch) -> np.ndarray:
        import pandas as pd

        cells = pd.Series(text.to_pylist(), dtype=object).fillna("").str.replace(r"(:\d\d),", r"\1.", regex=True)
        given = ~cells.str.lower().isin(MISSING)
        if re.fullmatch(r"\d+:\d\d(:\d\d)?(\.\d*)?", first := cells[given].iloc[0]):
            parsed = pd.to_timedelta(cells if first.count(":") == 2 else "0:" + cells, errors="coerce")
        else:
            if re.match(r"\d\d?[/.-]\d\d?[/.-]", first):
                cells = self._year_first(cells, batch)
            style = "ISO8601" if re.match(r"\d{4}-[^a-su-yA-SU-Y]*$", cells[given].iloc[0]) else "mixed"
            parsed = pd.to_datetime(cells, format=style, utc=True, errors="coerce") - pd.Timestamp(0, tz="UTC")
        if len(bad := np.flatnonzero(parsed.isna() & given)):
            place = self.table.place(self.column, batch.rows[bad[0]])
            raise InputError(f"{place}: expected a time, found {text[int(bad[0])].as_py()[:60]!r}")
        return (parsed / pd.Timedelta(1, "s")).to_numpy(float, na_value=np.nan)

    def _year_first(self, cells: "pa.Array", batch: Batch) -> "pa.Array":
        """01/02/2024 in an order that cannot be misread."""
        pattern = r"^(\d\d?)[/.-](\d\d?)[/.-](\d{4})"
        parts = cells.str.extract(pattern).dropna().astype(int)
        if self.day_first is None:
            firsts, seconds = parts[0].unique(), parts[1].unique()
            settled = "." in cells.iloc[0][:3] or max(firsts, default=0) > 12 or max(seconds, default=0) > 12
            if not (settled or (len(parts) and (firsts == seconds).all() if len(firsts) == len(seconds) else False)):
                raise InputError(
                    f"{self.table.place(self.column, batch.rows[0])}: {cells.iloc[0]!r} may give the day or the month "
                    "first; write dates as 2024-02-01, or use --rate"
                )
            self.day_first = max(seconds) <= 12
        order = r"\3-\2-\1" if self.day_first else r"\3-\1-\2"
        return cells.str.replace(pattern, order, regex=True)
