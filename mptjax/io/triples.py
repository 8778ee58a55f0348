"""Columns whose cells each hold a sensor's "(x, y, z)", as three columns."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from mptjax._core.errors import InputError
from mptjax.io import units
from mptjax.io.table import MISSING, Batch, Table, Values, as_text

_WRAPPING = r"np\.\w+\(|[()\[\]]"
_CELL = r"^\s*(?P<x>[^\s,;]+)[\s,;]+(?P<y>[^\s,;]+)[\s,;]+(?P<z>[^\s,;]+)\s*$"
_ITEM = r"(?:[-+−]?(?:[\d.][\d.,]{0,30}(?:e[-+]?\d+)?|inf)|nan|none)"
_TRIPLE = re.compile(rf"\s*{_ITEM}[\s,;]+{_ITEM}[\s,;]+{_ITEM}\s*", re.IGNORECASE)
_BARE_CELL = re.compile(rb"(?<![^,\s])[(\[] *+[-+.\w]++(?:[ ,]++[-+.\w]++){2} *+[)\]](?![^,\s])")


def is_triple(cell: str) -> bool:
    return len(cell) < 200 and cell[:1] in ("(", "[") and _TRIPLE.fullmatch(re.sub(_WRAPPING, "", cell)) is not None


def has_bare_cells(text: bytes) -> bool:
    """Whether commas or spaces part both the cells and their (x, y, z), with no quotes, as `print` leaves them."""
    rows = b"\n".join(text.rsplit(b"\n", 3)[-3:])  # the last lines, since a title may give a position
    is_possible = (b"(" in rows or b"[" in rows) and not any(mark in rows for mark in b'";\t|#')
    return is_possible and _BARE_CELL.search(rows) is not None


def with_cells_quoted(text: bytes) -> bytes:
    """The last cell may be cut short."""
    return re.sub(rb"[(\[][-+\d. ,eE]{1,200}\Z", rb'"\g<0>"', _BARE_CELL.sub(rb'"\g<0>"', text))


def with_triples(table: Table, candidates: Sequence[int]) -> Table:
    """The table with each of the `candidates` that holds triples replaced by its three parts."""
    sample = table.sample(candidates).columns if candidates else {}
    axes = {column: found for column, values in sample.items() if (found := _axes(values))}
    if not axes:
        return table
    origins = [(i, axis) for i in range(len(table.names)) for axis in axes.get(i, [None])]

    def read(numbers: Sequence[int], others: Sequence[int], sample: bool) -> Iterator[Batch]:
        plain = [origins[i][0] for i in numbers if origins[i][1] is None]
        rest = sorted({origins[i][0] for i in (*numbers, *others)} - set(plain))
        table.timed[:] = [origins[i][0] for i in wide.timed]
        for batch in table.read(plain, rest, sample):
            parts = {column: _parts(table, batch, column) for column in rest if column in axes}
            columns = {
                i: batch.columns[column] if axis is None else parts[column][axis]
                for i in (*numbers, *others)
                for column, axis in [origins[i]]
            }
            yield Batch(columns, batch.rows, batch.progress)

    names, labels = [], []
    for column, axis in origins:
        name, label = table.names[column], table.labels[column]._replace(number=column + 1)
        if axis is not None and name:
            if (unit := table.unit(column, whole_name="[" not in name)) and units.split_unit(name)[1]:
                name = units.split_unit(name)[0]
            name, label = f"{name} {axis}", label._replace(unit=unit, aliases=())
        names.append(name)
        labels.append(label)
    wide = dataclasses.replace(table, names=names, labels=labels, read=read, timed=[])
    return wide


def _axes(values: Values) -> list[str]:
    """The names of the parts of each cell, if there are three."""
    if (kind := getattr(values, "type", None)) is not None and pa.types.is_struct(kind):
        return [field.name for field in kind] if kind.num_fields <= 3 else []
    cells = [cell for cell in as_text(values[:20]).to_pylist() if cell and cell.lower() not in MISSING]
    return list("xyz") if sum(map(is_triple, cells)) > len(cells) / 2 else []


def _parts(table: Table, batch: Batch, column: int) -> dict[str, Values]:
    values = batch.columns[column]
    kind = getattr(values, "type", pa.null())
    if pa.types.is_struct(kind):
        return {field.name: pc.struct_field(values, field.name) for field in kind}
    if pa.types.is_nested(kind) and pc.all(pc.equal(pc.list_value_length(values), 3)).as_py():
        return {axis: pc.list_element(values, i) for i, axis in enumerate("xyz")}
    text = as_text(values)
    bare = pc.replace_substring_regex(text, _WRAPPING, "")
    # Between semicolons, or before a space, a comma between digits can only be a decimal mark.
    decimal_commas = pc.match_substring_regex(bare, r";|\d,\d\S*\s")
    bare = pc.if_else(decimal_commas, pc.replace_substring_regex(bare, r"(\d),(\d)", r"\1.\2"), bare)
    parts = pc.extract_regex(bare, _CELL)
    empty = pc.is_in(pc.utf8_lower(bare.fill_null("")), pa.array(MISSING))
    if (bad := pc.index(pc.or_(parts.is_valid(), empty), False).as_py()) >= 0:
        found = text[bad].as_py()[:60]
        raise InputError(f"{table.place(column, batch.rows[bad])}: expected (x, y, z), found {found!r}")
    return {axis: pc.struct_field(parts, axis) for axis in "xyz"}
