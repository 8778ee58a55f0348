"""NumPy's .npy and .npz files."""

import zipfile
from pathlib import Path

import numpy as np

from mptjax._core.errors import InputError
from mptjax.io import limits
from mptjax.io.table import reading
from mptjax.io.tree import Tree


def read_tree(path: Path) -> Tree:
    tree = Tree(path, path.suffix[1:].upper())
    with reading(path, tree.kind), path.open("rb") as file:
        if tree.kind == "NPY":
            tree.add(("array",), _array(path, "it", file))
            return tree
        archive = zipfile.ZipFile(file)
        size = sum(member.file_size for member in archive.infolist())
        limits.check_unpacked(path, size, limits.MAX_UNPACKED_BYTES, "Use Parquet or HDF5")
        for name in (name for name in archive.namelist() if name.endswith(".npy")):
            with archive.open(name) as member:
                tree.add(tuple(name.removesuffix(".npy").split("/")), _array(path, name[:-4], member))
    return tree


def _array(path: Path, name: str, file: object) -> np.ndarray:
    try:
        return np.lib.format.read_array(file, allow_pickle=False)  # type: ignore[arg-type]
    except ValueError as error:
        if "allow_pickle" not in str(error):
            raise
        raise InputError(
            f"{path}: {name} holds pickled objects, which could run code; save it with .astype(float) or .astype(str)"
        ) from None
