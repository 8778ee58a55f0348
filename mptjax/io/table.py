"""What every file format is read into: named columns, a batch of rows at a time."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mptjax._core.errors import InputError
from mptjax.io import units
from mptjax.io.labels import Label, unpacked
from mptjax.io.limits import check_width

BATCH_VALUES = 1 << 21
SAMPLE_ROWS = 1000
METADATA_PREFIX = "mptjax_"
_SPREADSHEET_ERRORS = ("#n/a", "#value!", "#div/0!", "#ref!", "#num!", "#name?", "#null!")
MISSING = ("", "nan", "-nan", "na", "n/a", "nat", "null", "none", "-", "--", *_SPREADSHEET_ERRORS)

Values: TypeAlias = pa.Array | pa.ChunkedArray | np.ndarray


class Batch(NamedTuple):
    """The chosen columns by index, each row's number as the user would count it, and the share of the file read.

    `matrix` has the columns that were asked for as numbers side by side, where the format gives that cheaply.
    """

    columns: dict[int, Values]
    rows: np.ndarray
    progress: float
    matrix: np.ndarray | None = None


@dataclasses.dataclass
class Table:
    """An open file. `read(numbers, others, sample)` gives those columns: the first as numbers, the rest as they come.

    `names` are empty strings where the file gives none, and `labels` hold what else it says of each column.
    `ordered` is how many columns have a place in the file, and so can be picked by number; `None` is all.
    `timed` is set to the columns that give the time, and `notes` gathers what the user should know about how the
    file was read. `remarks` gives the file's free text, such as a title or a description.
    """

    path: Path
    names: list[str]
    read: Callable[[Sequence[int], Sequence[int], bool], Iterator[Batch]]
    labels: list[Label]
    decimal: str = "."
    header_row: int | None = None
    ordered: int | None = None
    timed: list[int] = dataclasses.field(default_factory=list)
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    remarks: Callable[[], Iterable[str]] = tuple

    def __post_init__(self) -> None:
        check_width(self.path, len(self.names))

    def batches(self, numbers: Sequence[int], others: Sequence[int]) -> Iterator[Batch]:
        return (batch for batch in self.read(numbers, others, False) if len(batch.rows))

    def sample(self, columns: Sequence[int]) -> Batch:
        """The first rows of these columns, read quickly and with no notes."""
        with self.unnoted():
            for batch in self.read([], columns, True):
                if len(batch.rows):
                    return batch
        raise InputError(f"{self.path}: it holds no frames")

    def place(self, column: int | None = None, row: int | None = None) -> str:
        """Where something is, for a message. With no `row`, that is the header."""
        row = self.header_row if row is None else row
        parts = [str(self.path)] + ([] if row is None else [f"row {row}"])
        if column is not None:
            name, number = self.names[column][:60], self.labels[column].number or column + 1
            if self.ordered is not None and column >= self.ordered:
                parts.append(name)
            else:
                parts.append(f"column {number}" + (f" ({name})" if name else ""))
        return ", ".join(parts)

    def note(self, text: str) -> None:
        if text not in self.notes and len(self.notes) < 8:
            self.notes.append(text)

    @contextlib.contextmanager
    def unnoted(self) -> Iterator[None]:
        """Forget the notes that the block makes."""
        count = len(self.notes)
        try:
            yield
        finally:
            del self.notes[count:]

    def own_name(self, column: int) -> str:
        """A column's name without those of the groups above it."""
        return (*self.labels[column].aliases, self.names[column])[0]

    def unit(self, column: int, whole_name: bool = False) -> str | None:
        """The unit that the column's name or attributes state.

        A `whole_name`, such as `top/left`, was matched as it stands, so it ends in a unit only if that is a known one.
        """
        label = self.labels[column]
        named = units.split_unit(self.own_name(column))[1]
        if named and (whole_name or label.unit) and not units.is_unit(named):
            named = None
        if named and label.unit and not units.same(named, label.unit):
            raise InputError(
                f"{self.place(column)}: its name says {named}, but its attributes say {label.unit}; correct one of them"
            )
        return label.unit or named

    def numbers(self, batch: Batch, column: int) -> np.ndarray:
        """A column as floats, scaled as its attributes say, with NaN for what is missing."""
        values = batch.columns[column]
        if not is_numeric(values):
            values = self._parsed(as_text(values), batch, column)
        elif not isinstance(values, np.ndarray):
            values = values.to_numpy(False)
        values = unpacked(values, self.labels[column].packing)
        return values if values.dtype.kind == "f" else values.astype(float)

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


def is_numeric(values: Values) -> bool:
    if isinstance(values, np.ndarray):
        return values.dtype.kind in "fiu"
    return pa.types.is_floating(values.type) or pa.types.is_integer(values.type)


def as_text(values: Values) -> pa.Array:
    """A column as trimmed strings."""
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OTV":
        values = pa.array(values if values.dtype.kind == "S" else values.astype(str, copy=False))
    if not isinstance(values, np.ndarray):
        with contextlib.suppress(pa.ArrowException):  # lists, and bytes that are not UTF-8
            return pc.utf8_trim_whitespace(values.cast(pa.string()))
    cells = (cell.decode(errors="replace") if isinstance(cell, bytes) else cell for cell in values.tolist())
    return pa.array([None if cell is None else str(cell).strip() for cell in cells], pa.string())


@contextlib.contextmanager
def reading(path: Path, kind: str) -> Iterator[None]:
    """Turn a library's complaint about a file of this `kind` into an `InputError`."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own errors for a damaged file
        raise InputError(f"{path}: not a readable {kind} file: {' '.join(str(error).split())[:300]}") from None


def listed(names: Sequence[str], most: int = 6) -> str:
    """The first few names, for a message."""
    return ", ".join(name[:60] for name in names[:most]) + (", ..." if len(names) > most else "")
