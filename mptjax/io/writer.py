"""Writing a table a part at a time, as CSV, TSV, Parquet, NPZ or HDF5."""

import contextlib
import csv
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from mptjax._core.errors import InputError
from mptjax._runtime.threads import cores, in_parallel
from mptjax.io.atomic import PathLike, atomically
from mptjax.io.table import METADATA_PREFIX
from mptjax.results import STATUS_NAMES

TEXT_VALUES = 1 << 18
"""Turning numbers into text is slow, so each core takes this many at a time."""

Columns = dict[str, np.ndarray]
Write = Callable[[Columns], None]
Metadata = Callable[[], dict[str, str]]
Writer = Callable[[Path, Metadata], contextlib.AbstractContextManager[Write]]


def _arrow(columns: Columns) -> pa.Table:
    def convert(name: str, values: np.ndarray) -> pa.Array:
        if name == "status":
            return pa.array(STATUS_NAMES).take(values)
        return pa.array(np.ascontiguousarray(values), mask=missing if (missing := np.isnan(values)).any() else None)

    return pa.table({name: convert(name, values) for name, values in columns.items()})


def _with_status_text(columns: Columns, kind: str) -> Columns:
    if "status" not in columns:
        return columns
    is_used = np.bincount(columns["status"], minlength=1) > 0
    names = np.array([name if used else "" for name, used in zip(STATUS_NAMES, is_used, strict=False)], kind)
    return columns | {"status": names[columns["status"]]}


def text_writer(file: IO[bytes], separator: str = ",") -> Write:
    """A function that appends columns to the `file`, where they are at once."""
    import pyarrow.csv

    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style="none")
    header = io.StringIO()

    def as_text(table: pa.Table) -> pa.Buffer:
        pyarrow.csv.write_csv(table, text := pa.BufferOutputStream(), options)
        return text.getvalue()

    def write(columns: Columns) -> None:
        if not header.tell():
            # A spreadsheet would run a name that begins like a formula.
            names = ["'" + name if name.startswith(tuple("=+-@\t\r")) else name for name in columns]
            csv.writer(header, delimiter=separator, lineterminator="\n").writerow(names)
            file.write(header.getvalue().encode())
        table = _arrow(columns)
        rows = max(1, TEXT_VALUES // table.num_columns)
        pieces = [table.slice(start, rows) for start in range(0, len(table), rows)]
        for start in range(0, len(pieces), 4 * cores()):
            some = pieces[start : start + 4 * cores()]
            file.writelines(in_parallel(as_text, some) if some[1:] else map(as_text, some))
        file.flush()

    return write


def _text(separator: str) -> Writer:
    @contextlib.contextmanager
    def writer(path: Path, metadata: Metadata) -> Iterator[Write]:
        with path.open("wb") as file:
            yield text_writer(file, separator)

    return writer


@contextlib.contextmanager
def _parquet(path: Path, metadata: Metadata) -> Iterator[Write]:
    import pyarrow.parquet as pq

    with contextlib.ExitStack() as stack:
        opened: list[Any] = []
        texts = metadata()

        def write(columns: Columns) -> None:
            table = _arrow(columns).replace_schema_metadata(texts)
            if not opened:
                # Measured values never repeat, so a dictionary of them would only cost time. No one filters by a
                # covariance, which is most of a track.
                usual = [name for name in columns if not name.startswith("cov_")]
                packing = dict.fromkeys(usual, "snappy")
                options = {"use_dictionary": ["status"], "write_statistics": usual, "compression": packing}
                opened.append(stack.enter_context(pq.ParquetWriter(path, table.schema, **options)))
            opened[0].write_table(table)

        yield write
        opened[0].add_key_value_metadata({key: text for key, text in metadata().items() if key not in texts})


@contextlib.contextmanager
def _npz(path: Path, metadata: Metadata) -> Iterator[Write]:
    parts: list[Columns] = []
    yield lambda columns: parts.append({name: np.array(values) for name, values in columns.items()})
    whole = parts[0]
    for name in whole if len(parts) > 1 else ():  # each column's parts are freed as it is joined
        whole[name] = np.concatenate([whole[name], *(part.pop(name) for part in parts[1:])])
    with path.open("wb") as file:
        np.savez(file, allow_pickle=False, **_with_status_text(whole, "U"), **metadata())


@contextlib.contextmanager
def _hdf5(path: Path, metadata: Metadata) -> Iterator[Write]:
    import h5py

    # `atomically` holds the lock. Each chunk is written once, so a cache of them would only take memory.
    with h5py.File(path, "w", track_order=True, locking=False, rdcc_nbytes=0) as file:
        stored: dict[str, Any] = {}

        def write(columns: Columns) -> None:
            for name, values in _with_status_text(columns, f"S{len(STATUS_NAMES[-1])}").items():
                if name not in stored:
                    rest, packing = values.shape[1:], "gzip" if name == "status" else None
                    stored[name] = file.create_dataset(
                        name,
                        (0, *rest),
                        values.dtype,
                        maxshape=(None, *rest),
                        chunks=(4096, *rest),
                        compression=packing,
                    )
                stored[name].resize(len(stored[name]) + len(values), 0)
                # What is never written reads as zero and takes no room, as a background that was not fitted does.
                if not name.startswith("background_") or values.any():
                    stored[name][-len(values) :] = values

        yield write
        file.attrs.update(metadata())


WRITERS: dict[str, Writer] = {
    ".csv": _text(","),
    ".tsv": _text("\t"),
    ".parquet": _parquet,
    ".npz": _npz,
    ".h5": _hdf5,
    ".hdf5": _hdf5,
}


def check_format(path: PathLike) -> str:
    """The extension of an output table."""
    if (suffix := Path(path).suffix.lower()) not in WRITERS:
        raise InputError(f"{path}: the extension picks the format, and must be one of {', '.join(WRITERS)}")
    return suffix


def is_binary(path: PathLike) -> bool:
    """Whether a table of this name has room for metadata."""
    return check_format(path) not in (".csv", ".tsv")


def growing_writer(path: PathLike, metadata: Metadata) -> contextlib.AbstractContextManager[Write]:
    """`table_writer`, except that text is there as it is written, and so outlasts a kill."""
    if is_binary(path):
        return table_writer(path, metadata)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    return WRITERS[check_format(path)](Path(path), metadata)


@contextlib.contextmanager
def table_writer(
    path: PathLike, metadata: Metadata, whole: Callable[[Path], None] = lambda partial: None
) -> Iterator[Write]:
    """A function that appends columns. The file appears when the block ends, and `whole` sees it just before.

    `metadata` may gain keys until then. Text never asks for it.
    """
    writer = WRITERS[check_format(path)]

    def prefixed() -> dict[str, str]:
        return {METADATA_PREFIX + key: text for key, text in metadata().items()}

    with atomically(path) as partial:
        with writer(partial, prefixed) as write:
            yield write
        whole(partial)
