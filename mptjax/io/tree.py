"""Files of named arrays in groups, as HDF5, MATLAB, NumPy and TDMS files are, and the columns that they hold."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mptjax._core.errors import InputError
from mptjax.io import units
from mptjax.io.clock import is_clock, is_rising
from mptjax.io.labels import (
    ABOUT,
    SCALE_KEYS,
    Attributes,
    Label,
    as_list,
    attribute,
    attributes,
    label,
    plain_key,
    remarks,
)
from mptjax.io.limits import MAX_COLUMNS, check_width
from mptjax.io.table import BATCH_VALUES, METADATA_PREFIX, SAMPLE_ROWS, Batch, Table, Values, reading

Place = tuple[str, ...]
"""The names of the groups above something, and its own."""

_LISTS_OF_NAMES = re.compile("name|label|col|chan|head|sensor|field|var")
_LISTS_OF_COLUMNS = re.compile("(col|column|channel)?(names|labels)|cols|columns|channels|header")
_FIELD_NAMES = ("b", "field", "mag", "data", "value", "values", "readings", "xyz", "counts", "raw")


class Source(NamedTuple):
    """Where values lie: in an array, a function of rows, or the open file's data set of that name.

    `across` means that frames run along the second axis. `field` picks from a record and `part` a column of a
    matrix, and `view` changes the type.
    """

    data: Any
    across: bool = False
    field: str | None = None
    view: str | None = None
    part: int | None = None


class Array(NamedTuple):
    place: Place
    shape: tuple[int, ...]
    source: Source
    attributes: Attributes


class Column(NamedTuple):
    """A vector, or a column of a matrix. One with no name has its matrix's `place`."""

    place: Place
    frames: int
    source: Source
    label: Label
    attributes: Attributes
    named: bool = True


@dataclasses.dataclass
class Tree:
    """`groups` holds each group's attributes, and those in `ordered` keep their columns in an order.

    `opened` opens the file, for a format that leaves its arrays there. `transposed` says that it stores a matrix's
    rows along the second axis. `unread` describes what it holds that is no array.
    """

    path: Path
    kind: str
    opened: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
    transposed: bool = False
    arrays: list[Array] = dataclasses.field(default_factory=list)
    groups: dict[Place, dict[str, Any]] = dataclasses.field(default_factory=dict)
    ordered: set[Place] = dataclasses.field(default_factory=set)
    metadata: dict[str, str] = dataclasses.field(default_factory=dict)
    unread: list[str] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)

    def state(self, place: Place, value: Any) -> None:
        """Keep an attribute of the group above `place`."""
        if place[-1].startswith(METADATA_PREFIX):
            self.metadata[place[-1].removeprefix(METADATA_PREFIX)] = str(attribute(value))
            return
        if len(place) > 1 and plain_key(place[-2]) in ("unit", "units"):  # a struct of units, by column
            place = (*place[:-2], f"{place[-1]} unit")
        stated = attributes({place[-1]: value})
        self.groups.setdefault(place[:-1], {}).update(stated)
        if len(place) > 1 and plain_key(place[-2]) in ABOUT:
            for key, item in stated.items():
                self.groups.setdefault(place[:-2], {}).setdefault(key, item)

    def add(self, place: Place, array: Any, attributes: Attributes | None = None, source: Source | None = None) -> None:
        """Keep an `array`. Records are a group of columns. A single value or a list of texts is an attribute too."""
        source, attributes = source or Source(array), attributes or {}
        if array.dtype.names:
            self.ordered.add(place)
            self.groups.setdefault(place, {}).update(attributes)
            for field in array.dtype.names:
                shape = array.shape + array.dtype[field].shape
                self.keep(Array((*place, field), shape, source._replace(field=field), {}))
            return
        is_list = array.dtype.kind in "SUOT" or plain_key(place[-1]) in SCALE_KEYS
        if array.size == 1 or (is_list and 0 < array.size <= MAX_COLUMNS):
            self.state(place, array[()])
        if not place[-1].startswith(METADATA_PREFIX):
            self.keep(Array(place, array.shape, source, attributes))

    def keep(self, array: Array) -> None:
        if array.shape and 0 not in array.shape:
            self.arrays.append(array)
        if len(self.arrays) > MAX_COLUMNS:
            raise InputError(f"{self.path}: it has more arrays than the limit of {MAX_COLUMNS:,}; keep one run a file")

    def above(self, place: Place) -> list[Attributes]:
        """The attributes of the groups that hold `place`, nearest first."""
        return [self.groups.get(place[:depth], {}) for depth in range(len(place) - 1, -1, -1)]

    def vectors(self) -> list[Column]:
        """The arrays that are one column each."""
        arrays = [array for array in self.arrays if is_vector(array)]
        siblings: dict[Place, list[Place]] = {}
        for array in arrays:
            siblings.setdefault(array.place[:-1], []).append(array.place)
        position = {place: (i, len(row)) for row in siblings.values() for i, place in enumerate(row)}
        return [
            Column(
                place,
                max(shape),
                source if len(shape) == 1 else source._replace(across=shape[0] < max(shape), part=0),
                label(
                    place[-1], own, self.above(place), position[place] if place[:-1] in self.ordered else None
                )._replace(aliases=_aliases(place)),
                own,
            )
            for place, shape, source, own in arrays
        ]

    def columns_of(self, matrix: Array, across: bool, names: Sequence[str] | None = None) -> list[Column]:
        """The columns of a `matrix`, with no names unless some are given."""
        frames, width = matrix.shape[::-1] if across else (matrix.shape[0], math.prod(matrix.shape[1:]))
        check_width(self.path, width)
        place, above, source = matrix.place, self.above(matrix.place), matrix.source._replace(across=across)
        key = plain_key(place[-1])
        # What is said of the whole matrix is for its readings, and not for a time column among them.
        stated = (level[name] for level in above for name in (f"{key}unit", f"{key}units") if name in level)
        unit = next(stated, units.split_unit(place[-1])[1])
        kinds = () if unit is None else ("field", "length") if units.kind(str(unit)) == "length" else ("field",)
        levels = [{f"{kind}unit": unit for kind in kinds} | dict(matrix.attributes), *above]
        group = place[:-1], units.split_unit(place[-1])[0]
        columns = []
        for i, name in enumerate(names or [""] * width):
            aliases = _aliases((*group[0], group[1], name)) if name else ()
            if name and plain_key(group[1]) in _FIELD_NAMES:  # s1/B holds s1's x, y and z
                aliases += _aliases((*group[0], name))[1:]
            found = label(name, {}, levels, (i, width))._replace(aliases=aliases)
            if names == "xyz" and (packing := label(name, {}, levels[:1], (i, width)).field_packing):
                # A vector's own scale holds whether it is a field or a position.
                rest = tuple(item for item in found.field_packing if item[0] not in dict(packing))
                found = found._replace(packing=packing, field_packing=rest)
            own = (*place, name) if name else place
            if key == "readings":  # the documented layout is in SI
                found = found._replace(field_unit=found.field_unit or "T")
            columns.append(Column(own, frames, source._replace(part=i), found, levels[0], bool(name)))
        return columns

    def stored_names(self, matrix: Array) -> tuple[bool, list[str]] | None:
        """Whether `matrix` lies across, and the names that the file lists for its columns, if it does."""
        holders = {array.place[:-1] for array in self.arrays if not is_vector(array)}
        others = [level for place, level in self.groups.items() if place not in holders]
        parts = {part for array in self.arrays for part in array.place}
        for level in (matrix.attributes, *self.above(matrix.place), *others):
            for key in sorted(level, key=lambda key: not _LISTS_OF_NAMES.search(key)):
                names, listing = as_list(level[key]), _LISTS_OF_NAMES.search(key) is not None
                if len(names) == 1 and _LISTS_OF_COLUMNS.fullmatch(key):
                    names = names[0].split()
                if "unit" in key or len(names) < 2 or len(set(names)) < len(names) or parts.issuperset(names[1:]):
                    continue
                if not listing and not (isinstance(level[key], list) and len(names) == min(matrix.shape)):
                    continue
                for across in (self.transposed, not self.transposed) if len(matrix.shape) == 2 else (False,):
                    width = matrix.shape[0] if across else math.prod(matrix.shape[1:])
                    if len(names) == width and (listing or not any(name[:1].isdigit() for name in names)):
                        return across, names
                    if _LISTS_OF_COLUMNS.fullmatch(key) and (mended := self._with_clock(matrix, across, names, width)):
                        return across, mended
                    if 3 * len(names) == width and re.search("sensor|name", key):
                        lists = (found for found in level.values() if isinstance(found, list))
                        axes = next((found for found in lists if sorted(found) == list("xyz")), "xyz")
                        return across, [f"{name} {axis}" for name in names for axis in axes]
        return None

    def _with_clock(self, matrix: Array, across: bool, names: list[str], width: int) -> list[str] | None:
        """The `names`, if they are one too many or too few because only they or only the matrix have the time."""
        channels = [name for name in names if not is_clock(Label(aliases=(name,)), None)]
        if len(channels) == width == len(names) - 1:
            return channels
        if len(channels) == len(names) == width - 1 and len(matrix.shape) == 2:
            table = self.table(self.columns_of(matrix, across), width)
            first, last = (is_rising(table, column) for column in (0, width - 1))
            return ["time", *names] if first else [*names, "time"] if last else None
        return None

    def table(self, columns: Sequence[Column], ordered: int) -> Table:
        """These columns, of which the first so many have an order."""

        def read(numbers: Sequence[int], others: Sequence[int], sample: bool) -> Iterator[Batch]:
            frames = columns[0].frames
            step = SAMPLE_ROWS if sample else max(1, BATCH_VALUES // len(columns))
            with reading(self.path, self.kind), self.opened() as file:
                for start in range(0, frames, step):
                    rows = slice(start, min(start + step, frames))
                    values, matrix = _values(file, columns, numbers, others, rows)
                    yield Batch(values, np.arange(rows.start + 1, rows.stop + 1), rows.stop / frames, matrix)

        def said() -> list[str]:
            return remarks([*(column.attributes for column in columns), *self.groups.values()])

        names = ["/".join(column.place) if column.named else "" for column in columns]
        labels = [column.label for column in columns]
        return Table(
            self.path, names, read, labels, ordered=ordered, metadata=self.metadata, notes=[*self.notes], remarks=said
        )


def is_vector(array: Array) -> bool:
    return len(array.shape) == 1 or (len(array.shape) == 2 and 1 in array.shape)


def _aliases(place: Place) -> tuple[str, ...]:
    """`x`, `s1 x` and `run s1 x` for run/s1/x."""
    return tuple(" ".join(place[start:]) for start in range(len(place) - 1, -1, -1))


def _values(
    file: Any, columns: Sequence[Column], numbers: Sequence[int], others: Sequence[int], rows: slice
) -> tuple[dict[int, Values], np.ndarray | None]:
    """The `rows` of the wanted columns, and those of `numbers` as a matrix if they are side by side in one."""
    blocks: dict[Any, np.ndarray] = {}
    values, holders = {}, []
    for i in (*numbers, *others):
        data, across, field, view, at = columns[i].source
        across = across and field is None
        if (
            key := (data if isinstance(data, str) else id(data), across)
        ) not in blocks:  # a matrix or a record is read once for all its columns
            stored = file[data] if isinstance(data, str) else data
            blocks[key] = stored(rows) if callable(stored) else stored[:, rows].T if across else stored[rows]
        block = np.asarray(blocks[key] if field is None else blocks[key][field])
        block = block if view is None else block.view(view)
        values[i] = block if at is None else (block := block.reshape(len(block), -1))[:, at]
        holders.append((key, field, at, block))
    if numbers and (first := holders[0])[2] is not None and first[3].dtype.kind in "fiu":
        expected = [(*first[:2], first[2] + i) for i in range(len(numbers))]
        if [holder[:3] for holder in holders[: len(numbers)]] == expected:
            return values, first[3][:, first[2] : first[2] + len(numbers)]
    return values, None
