"""National Instruments' TDMS files, by npTDMS."""

from pathlib import Path

from mptjax._core.errors import InputError
from mptjax.io.labels import attributes
from mptjax.io.table import reading
from mptjax.io.tree import Tree


def read_tree(path: Path) -> Tree:
    try:
        from nptdms import TdmsFile
    except ImportError:
        raise InputError(f"{path}: reading TDMS needs the tdms extra: pip install nptdms") from None
    tree = Tree(path, "TDMS")
    with reading(path, tree.kind):
        file = TdmsFile.read(path)
        tree.groups[()] = attributes(file.properties)
        for group in file.groups():
            tree.groups[group.name,] = attributes(group.properties)
            tree.ordered.add((group.name,))
            for channel in group.channels():
                tree.add((group.name, channel.name), channel[:], attributes(channel.properties))
        if file.file_status.incomplete_final_segment:
            tree.notes.append(f"{path}: the file is cut short, so its last segment is incomplete")
    return tree
