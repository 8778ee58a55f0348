"""Choosing a reader by a file's extension."""

from mptjax._core.errors import InputError
from mptjax.io.atomic import PathLike, existing
from mptjax.io.binary import ARRAY_FORMATS, open_arrays, open_parquet
from mptjax.io.table import Table
from mptjax.io.text import open_text


def open_table(path: PathLike, channels: int | None = None) -> Table:
    """Any other extension is read as text. `channels` tells which way round a bare matrix is stored."""
    source = existing(path)
    suffix = source.suffix.lower()
    if suffix in (".xls", ".xlsx", ".ods", ".gz", ".zip", ".npy", ".pkl"):
        raise InputError(f"{source}: {suffix} files are not read; save the table as CSV, Parquet, NPZ or HDF5")
    if suffix in (".parquet", ".pq"):
        return open_parquet(source)
    return open_arrays(source, channels) if suffix in ARRAY_FORMATS else open_text(source)
