"""Tables that pandas saved in HDF5, in its fixed or its table format.

pandas' own reader unpickles attributes, which can run code, and fails on most of these files if told not to. So the
blocks are read as plain HDF5, and a pickled list of names is only disassembled.
"""

import itertools
import pickletools
import re
from typing import Any

from mptjax.io.clock import is_clock
from mptjax.io.labels import Label, attribute
from mptjax.io.tree import Array, Place, Source, Tree
from mptjax.io.units import is_unit

_TEXT_CODES = ("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "STRING", "INT", "LONG", "BININT", "BININT1", "BININT2")
_OWN_KEYS = re.compile(
    r"CLASS|VERSION|(axis|block)\d.*|pandas_.*|\w+_cols|data_columns|non_index_axes|info|levels|encoding|errors|"
    r"nan_rep|ndim|nblocks|table_type"
)


def add_frame(tree: Tree, place: Place, group: Any, stated: dict[str, Any]) -> None:
    """Add the table's columns in their order, then its index, and the `stated` attributes that are not pandas' own."""
    columns, order, index = _table(group) if "table" in group else _fixed(group)
    for key in (key for key in stated if not _OWN_KEYS.fullmatch(key)):
        if isinstance(value := _unpickled(stated[key]), list) and len(value) == len(order) and "unit" in key.lower():
            value = [unit for name, unit in zip(order, value, strict=True) if name in columns] + [""] * len(index)
        tree.state((*place, key), value)
    sources = {source for _, source, _ in columns.values()}
    if order == [str(i) for i in range(len(columns))] and len(sources) == 1:  # made from a matrix, and never named
        tree.keep(Array((*place, "values"), (columns["0"][0][0], len(order)), sources.pop(), {}))
        order = []
    for name in order:
        if name not in columns:
            tree.unread.append(f"{'/'.join((*place, name))} (pickled)")
            if is_clock(Label(aliases=(name,)), None):
                tree.notes.append(f'{tree.path}: its column {name} is pickled, and left out; save with format="table"')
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


def _axis(group: Any, key: str) -> list[str]:
    """The names along an axis, with those of several levels joined."""
    if key in group:
        return _names(group[key])
    levels = [(f"{key}_level{i}", f"{key}_label{i}") for i in range(int(group.attrs[f"{key}_nlevels"]))]
    parts = [[names[at] for at in group[codes][()]] for level, codes in levels for names in [_names(group[level])]]
    return [" ".join(names).strip() for names in zip(*parts, strict=True)]


def _fixed(group: Any) -> tuple[dict[str, Any], list[str], list[Any]]:
    columns = {}
    for block in range(int(group.attrs["nblocks"])):
        values = group[f"block{block}_values"]
        if values.dtype.kind != "O":
            source = Source(values.name, view=_time_type(_stated(values, "value_type")))
            for at, name in enumerate(_axis(group, f"block{block}_items")):
                columns[name] = values.shape[:1], source, at if values.ndim > 1 else None
    index = []
    if (labels := group.get("axis1")) is not None and labels.dtype.kind != "O":
        source = Source(labels.name, view=_time_type(_stated(labels, "kind")))
        index = [(_index_name(_stated(labels, "name"), source), (labels.shape, source, None))]
    return columns, _axis(group, "axis0"), index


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


def _unpickled(value: Any) -> Any:
    """PyTables pickles lists and mappings. Of a mapping, only the texts that precede a unit are surely its keys."""
    if not isinstance(value, bytes) or not value.startswith((b"(dp", b"(lp")):
        return value
    texts = _pickled_texts(value)
    if value.startswith(b"(lp"):
        return texts
    return {key: text for key, text in itertools.pairwise(texts) if is_unit(text)}


def _pickled_texts(pickled: Any) -> list[str]:
    """The texts and whole numbers in a pickle, in order. Nothing in it is run."""
    texts: list[str] = []
    memo: dict[Any, str | None] = {}
    last = None
    for code, value, _ in pickletools.genops(bytes(pickled)):
        if code.name.endswith("PUT"):
            memo[value] = last
            continue
        # A text that occurs again is only referred to.
        last = str(value) if code.name in _TEXT_CODES else memo.get(value) if code.name.endswith("GET") else None
        texts += [] if last is None else [last]
    return texts
