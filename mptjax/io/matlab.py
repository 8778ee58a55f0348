"""MATLAB files. SciPy and h5py read arrays and structs; mat-io reads files with tables, strings or dates."""

import contextlib
import itertools
import re
import struct
import threading
import warnings
import zlib
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from mptjax._core.errors import InputError
from mptjax.io import hdf5, limits
from mptjax.io.labels import attribute, attributes
from mptjax.io.table import reading
from mptjax.io.tree import Place, Tree

_COMPRESSED = 15
_REMEDY = "Save the run alone, or as HDF5"
_one_at_a_time = threading.Lock()


def read_tree(path: Path) -> Tree:
    tree = Tree(path, "MATLAB")
    with reading(path, tree.kind):
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                if has_objects := "#refs#" in file:
                    size = hdf5.unpacked_size(hdf5.contents(file))
                    limits.check_unpacked(path, size, limits.MAX_UNPACKED_BYTES, _REMEDY)
            if not has_objects:
                (tree := hdf5.read_tree(path, tree.kind)).transposed = True
                return tree
        else:
            has_objects, size = _survey(path)
            limits.check_unpacked(path, size, limits.MAX_UNPACKED_BYTES, _REMEDY)
        if has_objects:
            variables = _with_objects(path)
        else:
            import scipy.io

            variables = scipy.io.loadmat(path)
        for name, value in variables.items():
            if not name.startswith("__"):
                _add(tree, (name,), value)
    return tree


def _survey(path: Path) -> tuple[bool, int]:
    """Whether a file of version 5 to 7 holds objects, and its size when unpacked, from its headers alone."""
    with path.open("rb") as file:
        header, size = file.read(128), 0
        if (order := {b"IM": "<", b"MI": ">"}.get(header[126:])) is None:  # version 4 has neither
            return False, 0
        while len(tag := file.read(8)) == 8:
            kind, length = struct.unpack(f"{order}II", tag)
            end = file.tell() + length
            if kind == _COMPRESSED:
                length = struct.unpack(f"{order}II", zlib.decompressobj().decompress(file.read(4096), 8))[1]
            size += length
            file.seek(end)
        return bool(header[116:124].strip(b" \0")), size


def _with_objects(path: Path) -> dict[str, Any]:
    import pandas as pd

    with _one_at_a_time, warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.filterwarnings("ignore", module="matio")  # about time zones and formats, which do not change a time
        if int(pd.__version__.partition(".")[0]) < 3:  # importing mat-io sets this option, and would leave it set
            stack.enter_context(pd.option_context("future.infer_string", True))
        try:
            import matio
        except ImportError:
            raise InputError(
                f"{path}: it holds MATLAB tables, strings, dates or cells, which need the matlab extra: "
                "pip install mat-io"
            ) from None
        return matio.load_from_mat(path, add_table_attrs=True)


def _add(tree: Tree, place: Place, value: Any) -> None:
    if hasattr(value, "columns"):
        _add_table(tree, place, value)
    elif not isinstance(value, np.ndarray):
        tree.unread.append(f"{'/'.join(place)} ({getattr(value, 'classname', type(value).__name__)})")
    elif value.dtype.names and value.size == 1:
        for field in value.dtype.names:
            _add(tree, (*place, field), value[field].item())
    elif value.dtype.names:
        _add_structs(tree, place, value.ravel())
    elif value.dtype.kind != "O":
        tree.add(place, value)
    elif _are_single(value):
        tree.add(place, _joined(value).reshape(value.shape))
    else:
        for number, cell in enumerate(value.flat, 1):
            _add(tree, (*place, str(number)), cell)


def _are_single(cells: np.ndarray) -> bool:
    """Whether each cell holds one number, or each one text."""
    plain = all(isinstance(cell, np.ndarray) and cell.size <= 1 and cell.dtype.kind in "fiuUT" for cell in cells.flat)
    return plain and len({cell.dtype.kind in "UT" for cell in cells.flat if cell.size}) == 1


def _joined(cells: np.ndarray) -> np.ndarray:
    empty = "" if any(cell.dtype.kind in "UT" for cell in cells.flat) else np.nan
    return np.array([cell.item() if cell.size else empty for cell in cells.flat])


def _add_structs(tree: Tree, place: Place, structs: np.ndarray) -> None:
    """A struct for each frame is a table. Any other is a group, under its name if it has one."""
    fields = structs.dtype.names or ()
    if all(_are_single(structs[field]) for field in fields):
        for field in fields:
            tree.add((*place, field), _joined(structs[field]))
        return
    named = next((field for field in fields if field.lower() == "name" and _are_single(structs[field])), None)
    names = [] if named is None else [str(name) for name in _joined(structs[named])]
    for i in range(len(structs)):
        _add(tree, (*place, names[i] if len(set(names)) == len(structs) else str(i + 1)), structs[i : i + 1])


def _add_table(tree: Tree, place: Place, table: Any) -> None:
    """mat-io splits a variable B of several columns into B_1, B_2, ..., and so those are also kept as one matrix."""

    def variable(name: str) -> str:
        return match[1] if (match := re.fullmatch(r"(.+)_\d+", name)) else name

    groups = [(name, list(group)) for name, group in itertools.groupby(map(str, table.columns), variable)]
    stated = list(table.attrs.get("VariableUnits") or table.attrs.get("varUnits") or [""] * len(table.columns))
    if len(stated) != len(table.columns):
        if len(stated) != len(groups):
            raise InputError(f"{tree.path}: the units of {'/'.join(place)} cannot be matched; apply splitvars to it")
        stated = [unit for unit, (_, names) in zip(stated, groups, strict=True) for _ in names]
    unit = dict(zip(map(str, table.columns), stated, strict=True))
    tree.ordered.add(place)
    for name in unit:
        tree.add((*place, name), table[name].to_numpy(), {"unit": attribute(unit[name])})
    for name, names in groups:
        if len(names) >= 3 and names == [f"{name}_{i + 1}" for i in range(len(names))]:
            tree.add((*place, name), table[names].to_numpy(), attributes({"units": [unit[n] for n in names]}))
    if table.index.dtype.kind in "Mm":
        tree.add((*place, "__index_level_0__"), table.index.to_numpy())
