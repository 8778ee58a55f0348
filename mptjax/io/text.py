"""Text tables. pyarrow parses each block; only a block that it cannot take is tidied line by line."""

import codecs
import csv
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mptjax._core.errors import InputError
from mptjax._runtime.threads import read_ahead
from mptjax.io.dialect import Dialect, is_comment, sniff
from mptjax.io.table import Batch, Table

BLOCK_BYTES = 1 << 23
MAX_LINE_BYTES = 1 << 20


def open_text(path: Path) -> Table:
    """A CSV, TSV or white-space table in UTF-8."""
    try:
        dialect = sniff(path, _decoded(path, next(_blocks(path, 2 * MAX_LINE_BYTES)), 1))
    except csv.Error as error:
        raise InputError(f"{path}: not a readable table: {error}") from None

    def batches(numbers: Sequence[int], others: Sequence[int]) -> Iterator[Batch]:
        def parse(block: bytes, line: int, lines: int, progress: float) -> Batch:
            if (columns := _parse_clean(block, lines, dialect, numbers, others)) is not None:
                return Batch(columns, line + np.arange(lines), progress)
            columns, rows = _parse_untidy(table, block, line, dialect, [*numbers, *others])
            return Batch(columns, rows, progress)

        # Reading, parsing and the caller's work each get a thread.
        ahead = read_ahead if path.stat().st_size > BLOCK_BYTES else iter
        return ahead(itertools.starmap(parse, ahead(_data_blocks(path, dialect.first))))

    table = Table(path, dialect.names, batches, dialect.decimal, header_row=dialect.header)
    return table


def _data_blocks(path: Path, first: int) -> Iterator[tuple[bytes, int, int, float]]:
    """The blocks from line `first` on, each with its first line, its count of lines and the share of the file read."""
    line, done, size = 1, 0, path.stat().st_size
    for block in _blocks(path, BLOCK_BYTES):
        done, start = done + len(block), 0
        while line < first and start < len(block):
            start, line = block.find(b"\n", start) + 1 or len(block), line + 1
        if block := block[start:]:
            lines = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
            yield block, line, lines, done / size
            line += lines


def _blocks(path: Path, size: int) -> Iterator[bytes]:
    """Whole lines. A last line with no ending comes alone, since it may have been cut short."""
    with path.open("rb") as file:
        rest = b""
        file.seek(3 * (file.read(3) == codecs.BOM_UTF8))
        while block := file.read(size):
            if b"\n" not in block:
                rest, block = b"", (rest + block).replace(b"\r", b"\n")
            if end := block.rfind(b"\n") + 1:
                yield rest + memoryview(block)[:end]
            if len(rest := block[end:]) > MAX_LINE_BYTES:
                raise InputError(f"{path}: a line is longer than the limit of {MAX_LINE_BYTES >> 20} MB")
        yield rest


def _decoded(path: Path, block: bytes, line: int) -> str:
    try:
        return block.decode()
    except UnicodeDecodeError as error:
        row = line + block.count(b"\n", 0, error.start)
        raise InputError(f"{path}, row {row}: this is not UTF-8 text; save the table as UTF-8") from None


def _parse_clean(
    block: bytes, lines: int, dialect: Dialect, numbers: Sequence[int], others: Sequence[int]
) -> dict[int, pa.ChunkedArray] | None:
    """The columns, if each of the block's `lines` is a plain row of numbers."""
    if not block.endswith(b"\n") or b"#" in block or b"%" in block:
        return None
    if dialect.separator == " ":
        block = b"\n".join(b" ".join(row.split()) for row in block.split(b"\n"))
    types = {str(i): pa.float64() for i in numbers} | {str(i): pa.string() for i in others}
    try:
        parsed = pyarrow.csv.read_csv(
            pa.BufferReader(block),
            pyarrow.csv.ReadOptions(
                column_names=[str(i) for i in range(len(dialect.names))], block_size=2 * MAX_LINE_BYTES
            ),
            pyarrow.csv.ParseOptions(delimiter=dialect.separator),
            pyarrow.csv.ConvertOptions(
                column_types=types, include_columns=list(types), null_values=[""], decimal_point=dialect.decimal
            ),
        )
    except pa.ArrowInvalid:
        return None
    columns = {int(name): parsed[name] for name in types}
    may_hold_empty_rows = numbers and all(columns[i].null_count for i in numbers)
    return None if may_hold_empty_rows or len(parsed) != lines else columns


def _parse_untidy(
    table: Table, block: bytes, line: int, dialect: Dialect, wanted: Sequence[int]
) -> tuple[dict[int, pa.Array], np.ndarray]:
    kept, rows, width, needed = [], [], len(dialect.names), max(wanted) + 1
    lines = _decoded(table.path, block, line).replace("\0", "").split("\n")
    for row, text in enumerate(lines, line):
        cells = dialect.split(text)
        if not any(cells) or is_comment(text):
            if len(cells) > 1 and not any(cells) and not table.timed:
                table.note(f"{table.place(row=row)}: an empty row; with no times to tell, it counts as a missing frame")
            else:
                continue
        if cells[:needed] == dialect.names[:needed] and any(cells):
            continue
        if any(cells[width:]):
            raise InputError(f"{table.place(row=row)}: it has {len(cells)} values, but the table has {width} columns")
        unfinished = len(lines) == 1 and len(cells) == needed and cells[-1].rstrip("eE+-") != cells[-1]
        if len(cells) < needed or unfinished:
            if not any(cells[1:]) and not cells[0][:1].isdigit():
                table.note(f"{table.place(row=row)}: skipped, as text and not data")
                continue
            table.note(f"{table.place(row=row)}: the line is cut short, so its readings are left out")
            cells = [cells[0] if len(cells) > 1 and table.timed == (0,) else ""] + [""] * width
        kept.append([cells[i] for i in wanted])
        rows.append(row)
    return {i: pa.array([cells[k] for cells in kept], pa.string()) for k, i in enumerate(wanted)}, np.array(rows, int)
