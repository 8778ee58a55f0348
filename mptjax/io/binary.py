"""Parquet, NPZ, HDF5, MATLAB and TDMS files as tables."""

import contextlib
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mptjax._core.errors import InputError
from mptjax.io.table import Batch, Table, check_width

BATCH_VALUES = 1 << 21
MAX_UNPACKED_BYTES = 1 << 33
METADATA_PREFIX = "mptjax_"

Opener = Callable[[Path], contextlib.AbstractContextManager[tuple[dict[str, Any], dict[str, str]]]]
"""Opens a file as its arrays and its short texts (units and metadata), both by name."""


@contextlib.contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # each library has its own errors for a damaged file
        raise InputError(f"{path}: not a readable {kind} file: {error}") from None


def open_parquet(path: Path) -> Table:
    import pyarrow.parquet as pq

    with _reading(path, "Parquet"):
        schema = pq.read_schema(path)

    def batches(numbers: Sequence[int], others: Sequence[int]) -> Iterator[Batch]:
        wanted, done = [*numbers, *others], 0
        with _reading(path, "Parquet"), pq.ParquetFile(path, buffer_size=1 << 18, pre_buffer=False) as file:
            for part in file.iter_batches(
                max(1, BATCH_VALUES // len(wanted)), columns=[schema.names[i] for i in wanted]
            ):
                rows, done = done + 1 + np.arange(len(part)), done + len(part)
                yield Batch({i: part[schema.names[i]] for i in wanted}, rows, done / file.metadata.num_rows)

    texts = {
        key.decode(errors="replace"): value.decode(errors="replace") for key, value in (schema.metadata or {}).items()
    }
    return Table(path, schema.names, batches, metadata=_own(texts))


def _own(texts: Mapping[str, str]) -> dict[str, str]:
    return {key.removeprefix(METADATA_PREFIX): text for key, text in texts.items() if key.startswith(METADATA_PREFIX)}


def open_arrays(path: Path, channels: int | None) -> Table:
    """A file of named arrays: `times` and `readings`, or one array for each column, or one table with no names."""
    kind, opener = ARRAY_FORMATS[path.suffix.lower()]
    with _reading(path, kind), opener(path) as (arrays, texts):
        shapes = {name: array.shape for name, array in arrays.items()}
    texts = {key.lower(): text for key, text in texts.items()}
    vectors = {name: max(shape) for name, shape in shapes.items() if sum(size > 1 for size in shape) <= 1 and shape}
    tables = [name for name in shapes if name.lower() == "readings"] or [
        n for n in shapes if shapes[n] and n not in vectors
    ]
    if len(tables) > 1 or (tables and len(vectors) >= 6 and tables[0].lower() != "readings"):
        tables = []
    sources: list[tuple[str, int | None]] = []
    across, frames = False, max(vectors.values(), default=0)
    if tables:
        shape = shapes[tables[0]]
        if len(shape) != 2:
            raise InputError(f"{path}: {tables[0]} must have shape (frames, channels), got {shape}")
        fits = () if channels is None else (channels, channels + 1)
        times = [size for name, size in vectors.items() if name.lower().startswith("t")]
        across = shape[0] in fits and (shape[1] not in fits or (bool(times) and shape[0] not in times))
        frames, width = shape[::-1] if across else shape
        if times and frames not in times:
            raise InputError(f"{path}: there are {times[0]:,} times but {frames:,} frames in {tables[0]}")
        check_width(path, width)
        sources = [(tables[0], column) for column in range(width)]
    elif short := [name for name, size in vectors.items() if frames / 2 < size < frames]:
        raise InputError(f"{path}: {short[0]} has {vectors[short[0]]:,} values, but other columns have {frames:,}")
    sources = [(name, None) for name, size in vectors.items() if size == frames and name not in tables] + sources
    if not sources:
        raise InputError(f"{path}: it holds no table; expected `times` and `readings`, or an array for each column")

    def batches(numbers: Sequence[int], others: Sequence[int]) -> Iterator[Batch]:
        step = max(1, BATCH_VALUES // len(sources))
        with _reading(path, kind), opener(path) as (arrays, _):
            for start in range(0, frames, step):
                rows = slice(start, min(start + step, frames))
                matrix: Any = tables and (arrays[tables[0]][:, rows].T if across else arrays[tables[0]][rows])
                columns = {
                    i: _vector(arrays[name], rows) if column is None else matrix[:, column]
                    for i, (name, column) in enumerate(sources)
                    if i in numbers or i in others
                }
                yield Batch(columns, 1 + np.arange(rows.start, rows.stop), rows.stop / frames)

    def label(name: str) -> str:
        unit = texts.get(f"{name.lower()}/unit") or (texts.get("time_unit") if name.lower().startswith("t") else None)
        return f"{name} [{unit}]" if unit else name

    names = [label(name) if column is None else "" for name, column in sources]
    unit = texts.get("field_unit")
    if tables:
        unit = texts.get(f"{tables[0].lower()}/unit", unit or ("T" if tables[0].lower() == "readings" else None))
    return Table(path, names, batches, field_unit=unit, metadata=_own(texts))


def _vector(array: Any, rows: slice) -> np.ndarray:
    return np.ravel(array[rows] if array.shape[0] > 1 or len(array.shape) == 1 else array[:, rows])


def _text(value: Any) -> str:
    value = np.ravel(value)[0] if np.size(value) else ""
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _split(items: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """Arrays apart from single texts."""
    is_text = {name: a.dtype.kind in "SUO" and a.size == 1 and name != "status" for name, a in items.items()}
    return {n: a for n, a in items.items() if not is_text[n]}, {n: _text(a[()]) for n, a in items.items() if is_text[n]}


@contextlib.contextmanager
def _npz(path: Path) -> Iterator[Any]:
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError(f"{path}: it unpacks to more than {MAX_UNPACKED_BYTES >> 30} GB; use Parquet or HDF5")
    with np.load(path, allow_pickle=False) as file:
        yield _split(dict(file))


@contextlib.contextmanager
def _hdf5(path: Path) -> Iterator[Any]:
    import h5py

    with h5py.File(path) as file:
        found: dict[str, Any] = {}
        texts = {key: _text(value) for key, value in file.attrs.items()}

        def collect(place: str, item: Any) -> None:
            name = place.rpartition("/")[2]
            if not isinstance(item, h5py.Dataset):
                texts.update({key: _text(value) for key, value in item.attrs.items()})
            elif _text(item.attrs.get("MATLAB_class", "")) == "char":
                texts[name] = "".join(map(chr, item[()].ravel()))
            elif item.dtype.names:
                found.update({field: item[field] for field in item.dtype.names})
            elif name in found:
                raise InputError(
                    f"{path}: both {found[name].name} and {item.name} are named {name}; keep one recording a file"
                )
            else:
                found[name] = item
                units = [_text(item.attrs[key]) for key in ("unit", "units", "field_unit") if key in item.attrs]
                texts.update({f"{name}/unit": unit for unit in units})

        file.visititems(collect)
        arrays, more = _split(found)
        yield arrays, texts | more


@contextlib.contextmanager
def _matlab(path: Path) -> Iterator[Any]:
    import h5py
    import scipy.io

    if h5py.is_hdf5(path):
        with _hdf5(path) as content:
            yield content
        return
    variables = {name: value for name, value in scipy.io.loadmat(path).items() if not name.startswith("__")}
    for name, value in list(variables.items()):
        if value.dtype.names and value.size == 1:
            variables |= {field: np.asarray(value[field].item()) for field in value.dtype.names}
            del variables[name]
    yield _split(variables)


@contextlib.contextmanager
def _tdms(path: Path) -> Iterator[Any]:
    try:
        from nptdms import TdmsFile
    except ImportError:
        raise InputError(f"{path}: reading TDMS needs the tdms extra: pip install nptdms") from None
    channels = [channel for group in TdmsFile.read(path).groups() for channel in group.channels()]
    arrays = {channel.name: channel[:] for channel in channels}
    if len(arrays) < len(channels):
        raise InputError(f"{path}: two groups hold channels of the same name; keep one recording a file")
    waveforms = [c for c in channels if "wf_increment" in c.properties]
    if waveforms and not any(name.lower().startswith("t") for name in arrays):
        clock = waveforms[0].properties
        arrays["t_s"] = clock.get("wf_start_offset", 0) + clock["wf_increment"] * np.arange(len(waveforms[0]))
    yield arrays, {f"{c.name}/unit": c.properties["unit_string"] for c in channels if c.properties.get("unit_string")}


ARRAY_FORMATS: dict[str, tuple[str, Opener]] = {
    ".npz": ("NPZ", _npz),
    ".h5": ("HDF5", _hdf5),
    ".hdf5": ("HDF5", _hdf5),
    ".mat": ("MATLAB", _matlab),
    ".tdms": ("TDMS", _tdms),
}
