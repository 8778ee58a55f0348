"""The sizes past which a file is refused (see docs/files.md)."""

from pathlib import Path

from mptjax._core.errors import InputError

MAX_COLUMNS = 20_000
MAX_LINE_BYTES = 1 << 20
MAX_UNPACKED_BYTES = 1 << 33
MAX_WORKBOOK_BYTES = 1 << 30
MAX_RATIO, ANY_RATIO_BYTES = 200, 1 << 25
"""A file that is read in parts may unpack to this many times its size. Measured numbers give less than 20."""


def check_width(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path}: it has {columns:,} columns; the limit is {MAX_COLUMNS:,}")


def check_unpacked(path: Path, size: int, limit: int, remedy: str) -> None:
    """Refuse a file whose content takes `size` bytes, if that is past the `limit` and the file's own size."""
    if size > max(limit, 2 * path.stat().st_size):
        raise InputError(f"{path}: it unpacks to {size / 2**30:,.1f} GB; the limit is {limit / 2**30:.3g} GB. {remedy}")
