"""Tables that pandas saved in HDF5, in its fixed or its table format.

pandas' own reader unpickles attributes, which can run code, and fails on most of these files if told not to. So the
blocks are read as plain HDF5, and a pickled list of names is only disassembled.
"""

import itertools
import pickletools
from typing import Any

from mptjax.io.labels import attribute
from mptjax.io.tree import Array, Place, Source, Tree

_TEXT_CODES = ("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "STRING", "INT", "LONG", "BININT", "BININT1", "BININT2")


def add_frame(tree: Tree, place: Place, group: Any) -> None:
    """Add the table's columns in their order, and then its index."""
    columns, order, index = _table(group) if "table" in group else _fixed(group)
    sources = {source for _, source, _ in columns.values()}
    if order == [str(i) for i in range(len(columns))] and len(sources) == 1:  # made from a matrix, and never named
        tree.keep(Array((*place, "values"), (columns["0"][0][0], len(order)), sources.pop(), {}))
        order = []
    for name in order:
        if name not in columns:
            tree.unread.append(f"{'/'.join((*place, name))} (pickled)")
    for name, (shape, source, at) in [(name, columns[name]) for name in order if name in columns] + index:
        tree.keep(Array((*place, name), shape, source._replace(part=at), {}))
    tree.ordered.add(place)


def _stated(item: Any, key: str) -> str:
    value = attribute(item.attrs[key]) if key in item.attrs else ""
    return value if isinstance(value, str) and value != "N." else ""


def _time_type(kind: str) -> str | None:
    """NumPy's type for what pandas calls datetime64[us, CET] or timedelta64."""
    name, _, unit = kind.partition("[")
    return f"{name}[{unit.partition(',')[0].rstrip(']') or 'ns'}]" if name in ("datetime64", "timedelta64") else None


def _names(values: Any) -> list[str]:
    return [name.decode(errors="replace") if isinstance(name, bytes) else str(name) for name in values]


def _fixed(group: Any) -> tuple[dict[str, Any], list[str], list[Any]]:
    columns = {}
    for block in range(int(group.attrs["nblocks"])):
        values = group[f"block{block}_values"]
        if values.dtype.kind != "O":
            source = Source(values.name, view=_time_type(_stated(values, "value_type")))
            for at, name in enumerate(_names(group[f"block{block}_items"])):
                columns[name] = values.shape[:1], source, at if values.ndim > 1 else None
    index = []
    if (labels := group.get("axis1")) is not None and labels.dtype.kind != "O":
        source = Source(labels.name, view=_time_type(_stated(labels, "kind")))
        index = [(_index_name(_stated(labels, "name"), source), (labels.shape, source, None))]
    return columns, _names(group["axis0"]), index


def _table(group: Any) -> tuple[dict[str, Any], list[str], list[Any]]:
    table, columns = group["table"], {}
    for field in table.dtype.names[1:]:
        source = Source(table.name, field=field, view=_time_type(_stated(table, f"{field}_dtype")))
        for at, name in enumerate(_pickled_texts(table.attrs[f"{field}_kind"])):
            columns[name] = table.shape, source, at if table.dtype[field].shape else None
    source = Source(table.name, field="index", view=_time_type(_stated(table, "index_kind")))
    info = _pickled_texts(group.attrs["info"])
    name = dict(itertools.pairwise(info)).get("index_name", "")
    name = "" if name in ("tz", "freq") or name.startswith("values_block") or name in columns else name
    order = _pickled_texts(group.attrs["non_index_axes"])[1:]  # after the number of the axis
    return columns, order, [(_index_name(name, source), (table.shape, source, None))]


def _index_name(name: str, source: Source) -> str:
    return name or ("index" if source.view is None else "__index_level_0__")


def _pickled_texts(pickled: Any) -> list[str]:
    """The texts and whole numbers in a pickle, in order. Nothing in it is run."""
    return [str(value) for code, value, _ in pickletools.genops(bytes(pickled)) if code.name in _TEXT_CODES]
