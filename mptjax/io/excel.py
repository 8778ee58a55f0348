"""Excel workbooks. A sheet is laid out as freely as a text table, so it is read as one."""

import contextlib
import datetime
import itertools
import warnings
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import openpyxl

from mptjax._core.errors import InputError
from mptjax.io import limits
from mptjax.io.lines import memory_blocks
from mptjax.io.request import Request, several_runs
from mptjax.io.table import Table, listed, reading
from mptjax.io.text import open_text

_FIRST_ROWS, _FEW_CELLS = 400, 1 << 22


def open_excel(path: Path, request: Request) -> Table:
    with reading(path, "Excel"), path.open("rb") as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # about styles and charts, which are not read
        size = sum(member.file_size for member in zipfile.ZipFile(file).infolist())
        limits.check_unpacked(path, size, limits.MAX_WORKBOOK_BYTES, "Save the sheet as CSV")
        sheets = {sheet.title: sheet for sheet in openpyxl.load_workbook(file, True, data_only=True).worksheets}
        for sheet in sheets.values():
            sheet.reset_dimensions()  # other programs often state them wrongly
        return _table(path, _within(path, _chosen(path, sheets, request).values, max(size, _FEW_CELLS)))


def _chosen(path: Path, sheets: dict[str, Any], request: Request) -> Any:
    if wanted := (request.dataset or "").strip("/"):
        for name, sheet in sheets.items():
            if name.casefold() == wanted.casefold():
                return sheet
        raise InputError(
            f"{path}: it has no sheet {wanted!r}; set [recording] dataset in the rig file to one of {listed([*sheets])}"
        )
    tables, runs = [], []
    for name, sheet in sheets.items():
        with contextlib.suppress(InputError):
            table = _table(path, itertools.islice(sheet.values, _FIRST_ROWS))
            tables.append(name)
            if any(table.names) or not request.fits(len(table.names)):
                request.columns(table)
            runs.append(name)
    if len(runs) > 1:
        raise several_runs(path, runs, runs[0])
    return sheets[[*runs, *tables, *sheets][0]]


def _table(path: Path, rows: Iterable[tuple[Any, ...]]) -> Table:
    lines = [[_text(cell) for cell in row] for row in map(_trimmed, rows)]
    width = max(map(len, lines[:_FIRST_ROWS]), default=0)
    content = "".join(("\t".join(cells + [""] * (width - len(cells))) if cells else "") + "\n" for cells in lines)
    return open_text(path, memory_blocks(path, content.encode() or b"\n"))


def _within(path: Path, rows: Iterable[tuple[Any, ...]], cells: int) -> Iterator[tuple[Any, ...]]:
    """Empty cells take no room in the file, so a small one can have very many."""
    for row in rows:
        if (cells := cells - len(row)) < 0:
            raise InputError(f"{path}: nearly all of its cells are empty; delete the columns to the right of the table")
        yield row


def _trimmed(row: tuple[Any, ...]) -> tuple[Any, ...]:
    return row[: next((i for i in range(len(row), 0, -1) if row[i - 1] is not None), 0)]


def _text(cell: Any) -> str:
    if isinstance(cell, datetime.timedelta):
        return f"{cell.total_seconds()} sec"
    if isinstance(cell, datetime.datetime) and cell.year <= 1900:  # a time of day, past midnight
        return str(cell.time())
    return "" if cell is None else " ".join(str(cell).replace('"', "").split())
