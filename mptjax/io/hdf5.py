"""HDF5 files, netCDF-4 among them. Their arrays stay in the file until rows are asked for."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mptjax._core.errors import InputError
from mptjax.io import limits
from mptjax.io.labels import attributes
from mptjax.io.pandas_hdf5 import add_frame
from mptjax.io.table import reading
from mptjax.io.tree import Place, Source, Tree


def read_tree(path: Path, kind: str = "HDF5") -> Tree:
    tree = Tree(path, kind, functools.partial(h5py.File, path))
    with reading(path, kind), h5py.File(path) as file:
        items = contents(file)
        limit = max(limits.MAX_UNPACKED_BYTES, limits.MAX_RATIO * path.stat().st_size)
        limits.check_unpacked(path, unpacked_size(items), limit, "Save it without compression")
        _check_filters(path, items)
        frames: list[Place] = []
        for name, item in items.items():
            place, stated = tuple(filter(None, name.split("/"))), _attributes(item)
            if any(place[: len(frame)] == frame for frame in frames):
                continue
            if isinstance(item, h5py.Dataset):
                _add_dataset(tree, place, item, stated)
            elif stated.get("pandas_type") in (b"frame", b"frame_table"):
                frames.append(place)
                add_frame(tree, place, item, stated)
            else:
                stated.pop("MATLAB_fields", None)  # a struct's fields, which name no columns
                for key in stated:
                    tree.state((*place, key), stated[key])
    return tree


def contents(file: h5py.File) -> dict[str, Any]:
    """Every group and data set, by name."""
    items: dict[str, Any] = {"": file}
    file.visititems(items.__setitem__)
    return items


def unpacked_size(items: dict[str, Any]) -> int:
    return sum(item.nbytes for item in items.values() if isinstance(item, h5py.Dataset) and item.shape is not None)


def _check_filters(path: Path, items: dict[str, Any]) -> None:
    """Refuse a file whose largest array needs a plug-in of HDF5's, such as Blosc, that is not installed."""
    arrays = [item for item in items.values() if isinstance(item, h5py.Dataset) and item.shape]
    if (largest := max(arrays, key=lambda item: item.nbytes, default=None)) is not None:
        stored = largest.id.get_create_plist()
        for code, _, _, name in map(stored.get_filter, range(stored.get_nfilters())):
            if not h5py.h5z.filter_avail(code):
                raise InputError(
                    f"{path}: {largest.name[1:]} is compressed by {name.decode(errors='replace')[:40] or code}, "
                    "which is not read; save it with gzip (zlib) or with no compression"
                )


def _attributes(item: Any) -> dict[str, Any]:
    found = {}
    for key in item.attrs:
        with contextlib.suppress(OSError):  # PyTables stores its flags in a type that h5py cannot convert
            if not isinstance(value := item.attrs[key], h5py.Empty):
                found[key] = value
    return found


def _add_dataset(tree: Tree, place: Place, item: h5py.Dataset, stated: dict[str, Any]) -> None:
    # netCDF keeps an array of no meaning for each dimension, and MATLAB the shape of an empty array.
    if item.shape is None or b"not a netCDF variable" in np.bytes_(stated.get("NAME", b"")) or "MATLAB_empty" in stated:
        return
    if stated.get("MATLAB_class") == b"char":
        tree.add(place, np.array(["".join(map(chr, row)) for row in np.atleast_2d(item[()]).T]))
    else:
        tree.add(place, item, attributes(stated), Source(item.name))
