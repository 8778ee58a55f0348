"""Which column holds which channel."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from mptjax._core.errors import InputError
from mptjax.io import units
from mptjax.io.table import Table
from mptjax.rig.rig import Rig


@functools.lru_cache(1 << 14)
def key(name: str) -> str:
    """A name without its case, punctuation and leading zeros. Numbers stay apart: s1_1 is not s11."""
    words = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFKC", name).casefold())
    return "".join(f"<{word.lstrip('0') or 0}>" if word.isdigit() else word for word in words)


def index_names(table: Table) -> dict[str, list[int]]:
    """The columns under the `key` of each name, with and without its unit."""
    index = defaultdict(list)
    for column, name in enumerate(table.names):
        for spelling in {key(name), key(name.partition("[")[0]), key(units.split_unit(name)[0])} - {""}:
            index[spelling].append(column)
    return dict(index)


def find(table: Table, index: dict[str, list[int]], spellings: Iterable[str], what: str) -> int | None:
    """The one column with any of these spellings."""
    columns = sorted({column for spelling in spellings for column in index.get(key(spelling), ())})
    if len(columns) > 1:
        first, second = columns[:2]
        raise InputError(
            f"{table.place(second)}: {what} is given twice, here and in column {first + 1} ({table.names[first]})"
        )
    return columns[0] if columns else None


def sensor_spellings(name: str) -> list[str]:
    """What a file may call a sensor: s1 may be 1, sensor 1, mag1 or B1."""
    number = re.fullmatch(r"\D*(\d+)", name)
    return [name] + ([prefix + number[1] for prefix in ("", "s", "sensor", "mag", "b")] if number else [])


def channel_columns(table: Table, rig: Rig) -> list[int]:
    """The column of each of the rig's channels, by name."""
    index, mapping = index_names(table), dict(rig.conventions.columns)
    columns: list[int | None] = []
    for name, count in zip(rig.names, rig.counts, strict=True):
        if name in mapping:
            columns += [find(table, index, [given], f"column {given}") for given in mapping[name]]
            continue
        # The sensor's own name comes first, so that sensors a1 and b1 do not both answer to Bx1.
        for spellings in ([name], sensor_spellings(name)):
            found = [
                find(table, index, [f(s, axis) for s in spellings for f in _PATTERNS], f"channel {name}_{axis}")
                for axis in "xyz"
            ]
            if any(column is not None for column in found):
                break
        present = [column for column in found if column is not None]
        if count == 1 and not present:
            found = [find(table, index, sensor_spellings(name), f"sensor {name}")]
        elif count < len(present):
            raise InputError(
                f"{table.place()}: sensor {name} has more columns than channels; name its `columns` in the rig"
            )
        columns += present if count == len(present) else found[:count]
    if missing := [name for name, column in zip(rig.channel_names, columns, strict=True) if column is None]:
        raise InputError(
            f"{table.place()}: no column for {len(missing)} of the rig's {rig.channels} channels ({_some(missing)}). "
            f"The columns are {_some([name for name in table.names if name])}. "
            "Rename them, or give each sensor's `columns` in the rig file"
        )
    chosen = [column for column in columns if column is not None]
    if len(taken := set(chosen)) < len(chosen):
        shared = next(column for i, column in enumerate(chosen) if column in chosen[:i])
        raise InputError(
            f"{table.place(shared)}: it matches two channels; give each sensor's `columns` in the rig file"
        )
    if unused := [
        name
        for i, name in enumerate(table.names)
        if i not in taken and re.search(r"\d.?[xyz]\b|[xyz].?\d", name.lower())
    ]:
        table.note(f"{table.path}: not in the rig, and left out: {_some(unused)}")
    return chosen


_PATTERNS = ("{} {}".format, "{} b{}".format, "{1} {0}".format, "b{1} {0}".format)


def _some(names: list[str]) -> str:
    return ", ".join(name[:40] for name in names[:6]) + (", ..." if len(names) > 6 else "")


def field_factor(table: Table, rig: Rig, column: int) -> float:
    """What turns a column's values into tesla."""
    style = rig.conventions
    known = units.FIELD | ({} if style.count is None else {units.COUNTS: style.count * units.FIELD[style.field_unit]})
    mapped = any(table.names[column].strip() in given for _, given in style.columns)
    unit = units.split_unit(table.names[column])[1]
    if mapped and unit is not None and not units.is_unit(unit):
        unit = None
    unit = unit or table.field_unit or (style.field_unit if style.count is None else units.COUNTS)
    if style.count is None and units.spelled(unit, {units.COUNTS: 1.0}):
        raise InputError(
            f"{table.place(column)}: the unit is counts; give the field of one as [recording] count in the rig file"
        )
    return units.factor(unit, known, table.place(column))
