"""Classic netCDF files, which are not HDF5. xarray writes them unless a netCDF-4 library is installed."""

from pathlib import Path

import xarray as xr

from mptjax.io.labels import attributes
from mptjax.io.table import reading
from mptjax.io.tree import Tree


def read_tree(path: Path) -> Tree:
    """Values stay packed, and times stay numbers, so that their attributes count as they do in every format."""
    tree = Tree(path, "netCDF")
    with reading(path, tree.kind):
        data = xr.load_dataset(path, engine="scipy", mask_and_scale=False, decode_times=False, decode_timedelta=False)
        for key, value in data.attrs.items():
            tree.state((key,), value)
        for name, variable in data.variables.items():
            tree.add((str(name),), variable.to_numpy(), attributes(variable.attrs))
    return tree
