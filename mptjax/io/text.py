"""Text tables. pyarrow parses each block; only a block that it cannot take is tidied line by line."""

import collections
import csv
import functools
import itertools
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from mptjax._core.errors import InputError
from mptjax._runtime.threads import cores
from mptjax.io import labview
from mptjax.io.dialect import Dialect, first_lines, is_comment, sniff, stated_units
from mptjax.io.labels import label
from mptjax.io.limits import MAX_LINE_BYTES
from mptjax.io.lines import Blocks
from mptjax.io.plain_rows import plain_numbers, singly_spaced
from mptjax.io.table import Batch, Table, Values, reading
from mptjax.io.triples import has_bare_cells, with_cells_quoted, with_triples

BLOCK_BYTES = 1 << 21
"""A block and its numbers stay in the processor's cache."""
SAMPLE_BYTES = 1 << 15

_OPEN_CELL = re.compile(r'(^|[,;\t|])"[^"]*$')
_CLOSED_CELL = re.compile(r'[^"]*[^",;\t|]"([,;\t|\r]|$)')
_Parsed = tuple[dict[int, Values], np.ndarray | None]


def open_text(path: Path, blocks: Blocks) -> Table:
    """A CSV, TSV, white-space or LabVIEW table."""
    head = b"".join(block for block, _ in itertools.islice(blocks(MAX_LINE_BYTES), 2) if block)
    if head.startswith(labview.SIGNATURE):
        header = labview.read_header(path, head)
        return labview.timed(_table(path, blocks, header.dialect, header.attributes), header)
    if has_bare_cells(head[:SAMPLE_BYTES]):
        head, blocks = with_cells_quoted(head), functools.partial(_quoted_blocks, blocks)
    try:
        with reading(path, "text"):
            dialect = sniff(path, head)
    except InputError:
        if b"\0" not in head[:1000]:
            raise
        raise InputError(
            f"{path}: it is not text, or is UTF-16 with no byte-order mark; "
            "give it its format's extension, such as .h5, or save it as CSV in UTF-8"
        ) from None
    table = _table(path, blocks, dialect, stated_units(head, dialect.first))
    table.remarks = lambda: first_lines(head, (dialect.header or dialect.first) - 1)
    return with_triples(table, dialect.triples)


def _quoted_blocks(blocks: Blocks, length: int) -> Iterator[tuple[bytes, float]]:
    return ((with_cells_quoted(block), progress) for block, progress in blocks(length))


def _table(path: Path, blocks: Blocks, dialect: Dialect, attributes: dict[str, Any]) -> Table:
    def read(numbers: Sequence[int], others: Sequence[int], sample: bool) -> Iterator[Batch]:
        parse = _clean_parser(dialect, numbers, others, [i for i in table.timed if i in dialect.numeric])
        data = _data_blocks(blocks(SAMPLE_BYTES if sample else BLOCK_BYTES), dialect.first)
        line = dialect.first
        for (block, progress), (lines, parsed) in (_in_turn if sample else _on_every_core)(parse, data):
            if parsed is None:
                yield Batch(*_parse_untidy(table, block, line, dialect, [*numbers, *others]), progress)
            else:
                yield Batch(parsed[0], np.arange(line, line + lines), progress, parsed[1])
            line += lines

    width = len(dialect.names)
    labels = [label(name, {}, [attributes], (i, width)) for i, name in enumerate(dialect.names)]
    table = Table(path, dialect.names, read, labels, dialect.decimal, header_row=dialect.header)
    return table


def _data_blocks(blocks: Iterator[tuple[bytes, float]], first: int) -> Iterator[tuple[bytes, float]]:
    """The blocks from line `first` on."""
    line = 1
    for block, progress in blocks:
        start = 0
        while line < first and start < len(block):
            start, line = block.find(b"\n", start) + 1 or len(block), line + 1
        if block := block[start:]:
            yield block, progress


def _in_turn(parse: Callable[[bytes], Any], blocks: Iterator[tuple[bytes, float]]) -> Iterator[Any]:
    return ((item, parse(item[0])) for item in blocks)


def _on_every_core(parse: Callable[[bytes], Any], blocks: Iterator[tuple[bytes, float]]) -> Iterator[Any]:
    """Each block with its `parse`, in order. The threads keep a few blocks ahead of the caller."""
    if len(start := list(itertools.islice(blocks, 2))) < 2:
        yield from _in_turn(parse, iter(start))
        return
    with ThreadPoolExecutor(threads := min(cores(), 16)) as pool:
        waiting: collections.deque[Any] = collections.deque()
        for item in itertools.chain(start, blocks):
            waiting.append((item, pool.submit(parse, item[0])))
            if len(waiting) > 2 * threads:
                item, parsed = waiting.popleft()
                yield item, parsed.result()
        yield from ((item, parsed.result()) for item, parsed in waiting)


def _clean_parser(
    dialect: Dialect, numbers: Sequence[int], others: Sequence[int], numeric: Sequence[int]
) -> Callable[[bytes], tuple[int, _Parsed | None]]:
    """Gives a block's count of lines and, if each is a plain row, its columns. Some `others` are `numeric` too."""
    options = functools.cache(lambda: _csv_options(dialect, numbers, others, numeric))
    is_run = list(numbers) == list(range(start := min(numbers, default=0), start + len(numbers)))
    picked, not_plain = slice(start, start + len(numbers)) if is_run else list(numbers), threading.Event()
    if not numbers or set(others) - set(numeric):
        not_plain.set()

    def parse(block: bytes) -> tuple[int, _Parsed | None]:
        if not block.endswith(b"\n") or b"#" in block or b"%" in block:
            return block.count(b"\n"), None
        if dialect.separator == " ":
            block = singly_spaced(block)
        if not not_plain.is_set():
            if (cells := plain_numbers(block, dialect, [*numbers, *others])) is not None:
                return len(cells), ({i: cells[:, i] for i in (*numbers, *others)}, cells[:, picked])
            not_plain.set()  # its other blocks are likely the same
        lines = int(np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n")))
        try:
            (parsed,) = pyarrow.csv.read_csv(pa.BufferReader(block), *options()).combine_chunks().to_batches()
        except ValueError:  # pyarrow's, or no rows
            return lines, None
        if len(parsed) != lines:
            return lines, None
        columns = {i: parsed[str(i)] for i in others}
        if not numbers:
            is_plain = not any(row in block for row in _bare_rows(dialect, others))
            return lines, (columns, None) if is_plain else None
        matrix = parsed.select(range(len(numbers))).to_tensor(null_to_nan=True).to_numpy()
        if parsed.column(0).null_count and np.isnan(matrix).all(1).any():  # there may be empty rows
            return lines, None
        return lines, (columns | dict(zip(numbers, matrix.T, strict=True)), matrix)

    return parse


def _csv_options(
    dialect: Dialect, numbers: Sequence[int], others: Sequence[int], numeric: Sequence[int]
) -> tuple[Any, ...]:
    types = {str(i): pa.float64() for i in numbers}
    types |= {str(i): pa.float64() if i in numeric else pa.string() for i in others if i not in numbers}
    names = [str(i) for i in range(len(dialect.names))]
    return (
        pyarrow.csv.ReadOptions(column_names=names, block_size=4 * (BLOCK_BYTES + MAX_LINE_BYTES), use_threads=False),
        pyarrow.csv.ParseOptions(delimiter=dialect.separator),
        pyarrow.csv.ConvertOptions(
            column_types=types, include_columns=list(types), null_values=[""], decimal_point=dialect.decimal
        ),
    )


def _bare_rows(dialect: Dialect, columns: Sequence[int]) -> list[bytes]:
    """Parts of rows that parse as text but are no frames: an empty row, and the header again."""
    header = [dialect.names[i].partition(" [")[0] for i in columns[:1] if dialect.names[i]]
    return [text.encode() for text in (dialect.separator * (len(dialect.names) - 1), *header)]


def _parse_untidy(
    table: Table, block: bytes, line: int, dialect: Dialect, wanted: Sequence[int]
) -> tuple[dict[int, Values], np.ndarray]:
    kept, rows, width, needed = [], [], len(dialect.names), max(wanted) + 1
    lines = block.decode(errors="replace").replace("\0", "").split("\n")
    for row, text in enumerate(_with_quotes_closed(lines) if b'"' in block else lines, line):
        if not text or (dialect.segments and labview.is_header(text, dialect.separator)):
            continue
        try:
            cells = dialect.split(text)
        except csv.Error as error:
            raise InputError(f"{table.place(row=row)}: not a readable row: {error}") from None
        if not any(cells) or is_comment(text):
            if len(cells) > 1 and not any(cells) and not table.timed and not dialect.segments:
                table.note(f"{table.place(row=row)}: an empty row; with no times to tell, it counts as a missing frame")
            else:
                continue
        if cells[:needed] == dialect.names[:needed] and any(cells):
            continue
        if any(cells[width:]) and not dialect.segments:
            raise InputError(f"{table.place(row=row)}: it has {len(cells)} values, but the table has {width} columns")
        if len(cells) < needed or (len(lines) == 1 and len(cells) == needed and _is_unfinished(cells[-1])):
            if not any(cells[1:]) and not cells[0][:1].isdigit():
                table.note(f"{table.place(row=row)}: skipped, as text and not data")
                continue
            table.note(f"{table.place(row=row)}: the line is cut short, so its readings are left out")
            cells = [cell if i in table.timed else "" for i, cell in enumerate(cells[:-1])] + [""] * width
        kept.append([cells[i] for i in wanted])
        rows.append(row)
    return {i: pa.array([cells[k] for cells in kept], pa.string()) for k, i in enumerate(wanted)}, np.array(rows, int)


def _with_quotes_closed(lines: list[str], most: int = 20) -> list[str]:
    """A quoted cell of a few lines, such as a note, joined on its first line. The rest are left empty."""
    for i, text in enumerate(lines):
        if text.count('"') % 2 and _OPEN_CELL.search(text) and not is_comment(text):
            end = next((j for j in range(i + 1, min(i + most, len(lines))) if '"' in lines[j]), i)
            if _CLOSED_CELL.match(lines[end]):
                lines[i : end + 1] = [" ".join(lines[i : end + 1]).replace("\r ", " ")] + [""] * (end - i)
    return lines


def _is_unfinished(cell: str) -> bool:
    return cell.rstrip("eE+-") != cell or (cell[:1] in ("(", "[") and cell[-1] not in ")]")
