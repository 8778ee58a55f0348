"""What every file format is read into: named columns, a batch of rows at a time."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mptjax._core.errors import InputError

MAX_COLUMNS = 20_000
_SPREADSHEET_ERRORS = ("#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!")
MISSING = ("", "nan", "-nan", "na", "n/a", "null", "none", "-", "--", *_SPREADSHEET_ERRORS)


def check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path}: it has {columns:,} columns; the limit is {MAX_COLUMNS:,}")


class Batch(NamedTuple):
    """The chosen columns by index, each row's number as the user would count it, and the share of the file read."""

    columns: dict[int, pa.Array | pa.ChunkedArray | np.ndarray]
    rows: np.ndarray
    progress: float


@dataclasses.dataclass
class Table:
    """An open file. `batches(numbers, others)` reads those columns: the first as numbers, the rest as they come.

    `names` are empty strings where the file gives none. `field_unit` is the one that the file declares for such
    columns. `timed` is set to the columns that give the time, and `notes` gathers what
    the user should know about how the file was read.
    """

    path: Path
    names: list[str]
    batches: Callable[[Sequence[int], Sequence[int]], Iterator[Batch]]
    decimal: str = "."
    field_unit: str | None = None
    header_row: int | None = None
    timed: tuple[int, ...] = ()
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        check_width(self.path, len(self.names))

    def place(self, column: int | None = None, row: int | None = None) -> str:
        """Where something is, for a message. With no `row`, that is the header."""
        row = self.header_row if row is None else row
        parts = [str(self.path)] + ([] if row is None else [f"row {row}"])
        if column is not None:
            parts.append(f"column {column + 1}" + (f" ({self.names[column][:60]})" if self.names[column] else ""))
        return ", ".join(parts)

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < 8:
            self.notes.append(text)

    def numbers(self, batch: Batch, column: int) -> np.ndarray:
        """A column as floats, with NaN for what is missing."""
        values = batch.columns[column]
        if isinstance(values, np.ndarray) and values.dtype.kind in "fiu":
            return values if values.dtype.kind == "f" else values.astype(float)
        if isinstance(values, np.ndarray) or not (
            pa.types.is_floating(values.type) or pa.types.is_integer(values.type)
        ):
            return self._parsed(as_text(values), batch, column)
        return (values.cast(pa.float64(), safe=False) if pa.types.is_integer(values.type) else values).to_numpy(False)

    def _parsed(self, text: pa.Array, batch: Batch, column: int) -> np.ndarray:
        plain = pc.replace_substring(pc.utf8_lower(text), "−", "-")
        if self.decimal == ",":
            plain = pc.replace_substring(plain, ",", ".")
        plain = pc.if_else(pc.is_in(plain, pa.array(MISSING)), None, pc.utf8_ltrim(plain, "+"))
        valid = pc.match_substring_regex(plain, r"^-?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$")
        if (bad := pc.index(valid, False).as_py()) >= 0:
            found = text[bad].as_py()[:60]
            raise InputError(f"{self.place(column, batch.rows[bad])}: expected a number, found {found!r}")
        return plain.cast(pa.float64()).to_numpy(False)


def as_text(values: pa.Array | pa.ChunkedArray | np.ndarray) -> pa.Array:
    """A column as trimmed strings."""
    if isinstance(values, np.ndarray):
        values = pa.array(values if values.dtype.kind in "SUO" else values.astype(str))
    return pc.utf8_trim_whitespace(values.cast(pa.string()))
