"""Choosing a reader by a file's extension. Each loads its library only when it is needed."""

import importlib
from pathlib import Path

from mptjax._core.errors import InputError
from mptjax.io.atomic import PathLike, existing
from mptjax.io.lines import file_blocks
from mptjax.io.request import Request
from mptjax.io.runs import open_run
from mptjax.io.table import Table
from mptjax.io.text import open_text

_TREES = {".npz": "numpy_files", ".npy": "numpy_files", ".mat": "matlab", ".tdms": "tdms"}
_TREES |= dict.fromkeys((".h5", ".hdf5", ".hdf", ".nc"), "hdf5")
_PARQUET, _EXCEL = (".parquet", ".pq"), (".xlsx", ".xlsm")
_UNREAD = dict.fromkeys((".xls", ".ods"), "save the sheet as .xlsx or CSV")
_UNREAD |= dict.fromkeys((".json", ".feather", ".arrow"), "save the table as CSV or Parquet")
_UNREAD |= dict.fromkeys((".zip", ".bz2", ".xz", ".7z", ".tar", ".tgz"), "unpack it")
_UNREAD |= dict.fromkeys((".pkl", ".pickle"), "opening a pickle can run code, so save the table as CSV or Parquet")


def open_table(path: PathLike, request: Request = Request()) -> Table:
    """Any other extension is read as text."""
    source = existing(path)
    suffix, inner = source.suffix.lower(), Path(source.stem).suffix.lower()
    if suffix in _UNREAD:
        raise InputError(f"{source}: {suffix} files are not read; {_UNREAD[suffix]}")
    if suffix == ".gz" and inner in (*_TREES, *_PARQUET, *_EXCEL, *_UNREAD):
        raise InputError(f"{source}: only text is read through gzip, and this holds a {inner} file; unpack it")
    if suffix in _PARQUET:
        from mptjax.io.parquet import open_parquet

        return open_parquet(source)
    if suffix in _EXCEL:
        from mptjax.io.excel import open_excel

        return open_excel(source, request)
    if suffix == ".nc" and _is_classic_netcdf(source):
        from mptjax.io.netcdf import read_tree

        return open_run(read_tree(source), request)
    if suffix in _TREES:
        return open_run(importlib.import_module(f"mptjax.io.{_TREES[suffix]}").read_tree(source), request)
    return open_text(source, file_blocks(source))


def _is_classic_netcdf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3) == b"CDF"
