"""Blocks of text in which every wanted cell is a bare number, as loggers write them.

A CSV parser copies each cell and converts it column by column. Here pyarrow converts the cells where they lie, in the
order of the rows, which takes a fifth less time.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from mptjax.io.dialect import Dialect


def plain_numbers(block: bytes, dialect: Dialect, wanted: Sequence[int]) -> np.ndarray | None:
    """The cells (lines, columns) of a `block` of whole lines, of which only the `wanted` columns are set.

    It is `None` unless each line has every column, with no quotes, and each wanted cell is a number.
    """
    if b'"' in block:
        return None
    width, text = len(dialect.names), np.frombuffer(block, np.uint8)
    is_end = np.zeros(len(text) + len(text) % 2, bool)
    lines = int(np.count_nonzero(np.equal(text, ord("\n"), out=is_end[: len(text)])))
    is_end[: len(text)] |= text == ord(dialect.separator)
    if np.count_nonzero(is_end) != lines * width:
        return None
    # With no empty cell, two bytes hold one end at most, and there are half as many pairs to search.
    ends = np.flatnonzero(is_end.view(np.uint16) != 0)
    ends <<= 1
    ends += is_end[1:].take(ends, mode="clip")
    if len(ends) != lines * width or (text[(line_ends := ends[width - 1 :: width])] != ord("\n")).any():
        return None
    # Cells and separators alternate as the items of one array over the block, and only wanted cells are not null.
    offsets, shown = np.zeros(2 * len(ends) + 1, np.int32), np.zeros((width, 2), bool)
    offsets[1::2] = ends
    np.add(offsets[1::2], 1, out=offsets[2::2])
    offsets[2 * width - 1 :: 2 * width] -= text[line_ends - 1] == ord("\r")
    shown[wanted, 0] = True
    valid = np.packbits(np.tile(shown.ravel(), 4), bitorder="little").tobytes() * (lines // 4 + 1)
    buffers = (valid, offsets, block if dialect.decimal == "." else block.replace(b",", b"."))
    try:
        cells = pa.Array.from_buffers(pa.binary(), 2 * len(ends), list(map(pa.py_buffer, buffers))).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return np.frombuffer(cells.buffers()[1], float, len(cells)).reshape(lines, width, 2)[..., 0]


def singly_spaced(block: bytes) -> bytes:
    """Whole lines with one space between cells, and none at either end."""
    text = np.frombuffer(block.replace(b"\t", b" ").replace(b"\r", b" "), np.uint8)
    is_space = text == ord(" ")
    is_extra = is_space[:-1] & (is_space[1:] | (text[1:] == ord("\n")))
    if is_extra.any():
        text = text[np.r_[~is_extra, True]]
    is_leading = (text == ord(" ")) & np.r_[True, text[:-1] == ord("\n")]
    return (text[~is_leading] if is_leading.any() else text).tobytes()
