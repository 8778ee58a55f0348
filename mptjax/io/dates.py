"""Dates, times of day and durations that are written as text. pandas parses them."""

import contextlib
import datetime
import re
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mptjax._core.errors import InputError
from mptjax.io.table import MISSING

Kind = Literal["instant", "time of day", "minutes", "duration"]

_KINDS: dict[Kind, str] = {
    "time of day": r"\d+:\d\d:\d\d([.,:]\d*)?( ?[ap]m)?|\d\d?:\d\d ?[ap]m",
    "minutes": r"\d+:\d\d([.,]\d*)?",
    "duration": r"-?\d+ days?\b.*|[-\d.e]+ (sec|min|hr)",
    "instant": r".*:.*|\d{1,4}[/.-]\w{1,9}[/.-]\d{2,4}",
}
_NUMERIC_DATE = r"^(\d\d?)[/.-](\d\d?)[/.-](\d{4}|\d\d)(?!\d)"
_ORDERS = {"day first": (2, 1, 0), "month first": (2, 0, 1), "year first": (0, 1, 2)}


def kind_of(text: pa.Array) -> Kind | None:
    """What most of the first cells are, or `None` for numbers and anything else."""
    cells = [cell.lower() for cell in text.drop_null()[:50].to_pylist() if cell.lower() not in MISSING]
    kinds = [next((kind for kind, form in _KINDS.items() if re.fullmatch(form, cell[:80])), None) for cell in cells]
    return max(kinds, key=kinds.count, default=None)


class DateReader:
    """Reads successive batches of one column. The order of day and month that the first shows holds for the rest."""

    def __init__(self, note: Callable[[str], None]) -> None:
        self.note, self.order = note, ""

    def seconds(self, text: pa.Array, kind: Kind, place: Callable[[int], str]) -> np.ndarray:
        """From 1970, from midnight or from zero, by `kind`, and NaN if missing. `place` names a cell."""
        if kind == "instant":
            with contextlib.suppress(pa.ArrowInvalid):  # ISO 8601, at ten times the speed
                return pc.cast(text, pa.timestamp("ns")).cast(pa.int64()).to_numpy(False) / 1e9
        import pandas as pd

        cells = pd.Series(text.fill_null("").to_pylist(), dtype=object)
        cells = cells.str.replace(r"(:\d\d),|(:\d\d:\d\d):(?=\d{3})", r"\1\2.", regex=True)
        given = ~cells.str.lower().isin(MISSING)
        if kind == "time of day" and cells[given].iloc[0][-1] in "mM":
            kind, cells = "instant", "1970-01-01 " + cells
        if kind == "instant":
            cells = self._year_first(cells, place)
            style = "ISO8601" if re.match(r"\d{4}-[^a-su-yA-SU-Y]*$", cells[given].iloc[0]) else "mixed"
            parsed = pd.to_datetime(cells.where(given), format=style, utc=True, errors="coerce")
            parsed = parsed - pd.Timestamp(0, unit="s", tz="UTC")
        else:
            parsed = pd.to_timedelta(("0:" + cells if kind == "minutes" else cells).where(given), errors="coerce")
        if len(bad := np.flatnonzero(parsed.isna() & given)):
            raise InputError(f"{place(int(bad[0]))}: expected a time, found {text[int(bad[0])].as_py()[:60]!r}")
        return (parsed / pd.Timedelta(1, "s")).to_numpy(float, na_value=np.nan)

    def _year_first(self, cells: Any, place: Callable[[int], str]) -> Any:
        """01/02/2024 and 21.03.24 in an order that cannot be misread."""
        dates = cells.str.extract(_NUMERIC_DATE).dropna().drop_duplicates()
        if not len(dates):
            return cells
        if not self.order:
            first = dates.index[0]
            self.order = self._order(dates.to_numpy().tolist(), cells[first], place(first))
        iso = {tuple(parts): str(_date(parts, self.order) or "?") for parts in dates.to_numpy().tolist()}
        return cells.str.replace(_NUMERIC_DATE, lambda match: iso[match.groups()], regex=True)

    def _order(self, dates: list[list[str]], example: str, place: str) -> str:
        readings: dict[tuple[Any, ...], str] = {}
        for order in _ORDERS:
            if None not in (read := tuple(_date(parts, order) for parts in dates)):
                readings.setdefault(read, order)
        # Where the date changes, the right order makes the smallest step.
        spans = {order: max(read) - min(read) for read, order in readings.items()}
        orders = [order for order, span in spans.items() if span == min(spans.values())] or ["day first"]
        if "." in example[:3] and "day first" in orders:
            return "day first"
        if {"day first", "month first"} <= set(orders):
            raise InputError(
                f"{place}: {example!r} may give the day or the month first; write dates as 2024-02-01, or use --rate"
            )
        if len(orders) > 1:
            self.note(f"{place}: the date of {example!r} is read as {_date(dates[0], orders[0])}")
        return orders[0]


def _date(parts: list[str], order: str) -> datetime.date | None:
    year, month, day = (parts[i] for i in _ORDERS[order])
    try:
        return datetime.datetime.strptime(f"{year} {month} {day}", "%Y %m %d" if len(year) > 2 else "%y %m %d").date()
    except ValueError:
        return None
