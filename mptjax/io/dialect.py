"""How a text table is laid out: its separator, its decimal mark, and where its header and data begin."""

import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from mptjax._core.errors import InputError
from mptjax.io.labels import as_list, plain_key
from mptjax.io.limits import MAX_COLUMNS
from mptjax.io.table import MISSING
from mptjax.io.triples import is_triple
from mptjax.io.units import is_unit

_COMMENTS = ("#", "%", "//")
_NUMBER = re.compile(r"[-+−]?(\d[\d:/T .,+-]*Z?|[.,]\d+|inf)(e[-+]?\d+)?", re.IGNORECASE)
_NUMBER_START = re.compile(r"\n[-+−\d.,iI(\[]")
_DECIMAL = r"\n[-+−]?\d*[{}]\d+([eE][-+]?\d+)?\n"
_FIVE_NUMBERS = re.compile(r"(?:\D*+\d++){5}")
_PLAIN = re.compile(r"-?\d+([.,]\d*)?([eE][-+]?\d+)?")
_PLAIN_ROW = re.compile(r"-?[0-9][0-9.,]*+(?:(?:e[-+]?[0-9]++)?+\n-?[0-9][0-9.,]*+)*+(?:e[-+]?[0-9]++)?+")
_PLAIN_LINE = re.compile(r"-?[0-9][0-9.]*+(?:,-?[0-9][0-9.]*+){2,}+\r?")
_STATED_UNIT = re.compile(r"[\W_]*((?:field|time)?[ _]?units?)\W*?[:=,;\t]\s*(.*)", re.IGNORECASE)
_LINES, _NUMERIC_LINES = 300, 24
"""How far into a file to look: past any likely title, but no further than enough rows of numbers."""


class Dialect(NamedTuple):
    """`separator` is a space for any run of white space. Lines count from 1; `header` is `None` if there is none.

    The columns in `numeric` begin with plain numbers, and those in `triples` with "(x, y, z)". A file in `segments`
    repeats a header of several lines, and may add a comment to a row.
    """

    separator: str
    decimal: str
    names: list[str]
    header: int | None
    first: int
    numeric: tuple[int, ...] = ()
    triples: tuple[int, ...] = ()
    segments: bool = False

    def split(self, line: str) -> list[str]:
        return split(line, self.separator)


def split(line: str, separator: str) -> list[str]:
    """The trimmed cells of a line."""
    line = " ".join(line.split()) if separator == " " else line
    if '"' not in line:
        cells = line.split(separator)
        return cells if line.isprintable() and " " not in line else [cell.strip() for cell in cells]
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def is_comment(text: str) -> bool:
    """Whether a line is a comment, and not a row that begins with a spreadsheet's error value."""
    start = text.lstrip(' \t"')[:8].lower()
    return start.startswith(_COMMENTS) and not any(start.startswith(word) for word in MISSING if word[:1] == "#")


def _count_numbers(cells: list[str]) -> int:
    if _PLAIN_ROW.fullmatch(joined := "\n".join(cells)):  # one match is quicker than one for each cell
        return len(cells)
    if not _NUMBER_START.search("\n" + joined):  # as in a header
        return 0
    return sum(1 for cell in cells if (len(cell) < 50 and _NUMBER.fullmatch(cell)) or is_triple(cell))


def _is_data(cells: list[str]) -> bool:
    numbers = _count_numbers(cells)
    gaps = 0 if numbers in (0, len(cells)) else sum(cell.lower() in MISSING for cell in cells)
    return numbers >= 1 and numbers + gaps >= max(3, 0.5 * len(cells)) and (numbers > 1 or numbers + gaps == len(cells))


def _row(line: str, separator: str) -> tuple[list[str], bool]:
    """A line's cells, and whether they are data. Most lines are plain numbers, which one match shows."""
    if separator == "," and _PLAIN_LINE.fullmatch(line):
        return line.removesuffix("\r").split(","), True
    return (cells := split(line, separator)), _is_data(cells)


def _separator(lines: list[str]) -> str:
    needed = max(1, 0.3 * sum(line[:1].isdigit() for line in lines))
    # In this order, because a comma may be a decimal mark and a space may follow any of the others.
    for separator in "\t;|, ":
        rows = (_row(line, separator) for line in lines if separator == " " or separator in line)
        if any(found >= needed for found in itertools.accumulate(len(row) >= 3 and is_data for row, is_data in rows)):
            if separator == "," and all(re.search(r"\d\s+[-+]?\d+,\d+\s+[-+]?\d", line) for line in lines[-2:]):
                continue
            return separator
    return ""


def first_lines(head: bytes, count: int | None = None) -> Iterator[str]:
    return (line.decode(errors="replace").removesuffix("\n") for line in itertools.islice(io.BytesIO(head), count))


def stated_units(head: bytes, first: int) -> dict[str, Any]:
    """Lines above the line `first` such as `# units: nT`, as attributes."""
    found = {}
    for line in first_lines(head, first - 1):
        if match := _STATED_UNIT.fullmatch(line[:2000].strip()):
            key, given = plain_key(match[1]), as_list(match[2].strip(',;\t "'))
            if not key.startswith("unit") or any(map(is_unit, given)):  # "Unit: 3" is an instrument
                found[key] = given
    return found


def sniff(path: Path, head: bytes) -> Dialect:
    """The dialect of the table whose text begins with the whole lines `head`."""
    lines, content, numeric = [], [], 0
    for number, line in enumerate(first_lines(head), 1):
        lines.append(line)
        if line[:1].isdigit() or (line.strip() and not is_comment(line)):
            content.append((number, line))
            numeric += _FIVE_NUMBERS.match(line) is not None
        if len(content) == _LINES or numeric == _NUMERIC_LINES:
            break
    if any(len(line) > MAX_COLUMNS and sum(map(line.count, ",;\t|")) > 2 * MAX_COLUMNS for _, line in content[:3]):
        raise InputError(f"{path}: it has more columns than the limit of {MAX_COLUMNS:,}")
    if not (separator := _separator([line for _, line in content])):
        raise InputError(
            f"{path}: found no rows of numbers in its first {_LINES} lines, "
            f"which begin {next((line.strip()[:60] for _, line in content), '')!r}; a row needs three or more numbers"
        )
    rows = [(n, *_row(line, separator)) for n, line in content]
    data = [(n, cells) for n, cells, is_data in rows if is_data]
    widths = Counter(len(cells) for _, cells in data)
    width = max(widths, key=lambda size: (widths[size], size))
    first = next(n for n, cells in data if len(cells) >= width - 1)
    cells = "\n".join(["", *("\n".join(row) for _, row in data), ""])
    commas, points = (mark in cells and re.search(_DECIMAL.format(mark), cells) is not None for mark in ",.")
    if commas and points:
        n, cell = next((n, cell) for n, row in data for cell in row if "," in cell)
        raise InputError(
            f"{path}, row {n}: {cell!r} has a comma where other numbers have a point; use one decimal mark"
        )
    full = [row for _, row in data if len(row) == width]
    filled = next(i for i in range(width, 0, -1) if any(row[i - 1] for row in full))
    header, names = _header(lines[: first - 1], separator, filled, width)
    if header is not None:
        # Rows between the header and the first full one are frames too, however few numbers they hold.
        first = min([first] + [n for n, row, _ in rows if header < n < first and _count_numbers(row)])
    bracketed = full[:3] if "(" in cells or "[" in cells else []
    return Dialect(
        separator,
        "." if points or (separator == "," and not commas) else ",",
        names + [""] * (width - len(names)),
        header,
        first,
        numeric=tuple(i for i, cell in enumerate(full[0]) if _PLAIN.fullmatch(cell)),
        triples=tuple(sorted({i for row in bracketed for i, cell in enumerate(row) if is_triple(cell)})),
    )


def _header(lines: list[str], separator: str, filled: int, width: int) -> tuple[int | None, list[str]]:
    """The last line above the data that has a name for each column. It may be a comment, as NumPy writes it."""
    units: list[str] = []
    commented: tuple[int | None, list[str]] = (None, [])
    for number in range(len(lines), 0, -1):
        line = lines[number - 1].strip(" \r")
        bare = line.lstrip("#%/ ")
        names = split(re.sub(r"\s+(?=[\[(])", "", bare) if separator == " " else bare, separator)
        named = [name for name in names if name]
        if len(named) < max(3, filled / 2) or _count_numbers(named) > len(named) / 2:
            continue
        if not units and sum(name in MISSING or is_unit(name.strip("[]()")) for name in named) > len(named) / 2:
            units = [name.strip("[]()-") for name in names]
            continue
        names = [""] * (filled - len(names) == 1) + names  # R gives the row labels no name
        units += [""] * len(names)
        names = [f"{name} [{unit}]" if unit else name for name, unit in zip(names, units, strict=False)]
        if bare == line:
            return number, names
        if commented[0] is None and filled <= len(names) <= width + 1:
            commented = number, names
        units = []
    return commented
