"""Which column holds which channel, and in what unit."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from mptjax._core.errors import InputError
from mptjax.io import units
from mptjax.io.table import Table, listed
from mptjax.rig.rig import Rig

Index = dict[str, list[int]]
_PATTERNS = ("{} {}".format, "{} b{}".format, "{1} {0}".format, "b{1} {0}".format)


@functools.lru_cache(1 << 16)
def key(name: str) -> str:
    """A name without its case, punctuation and leading zeros. Numbers stay apart: s1_1 is not s11."""
    words = re.findall(r"\d+|[^\W\d_]+", unicodedata.normalize("NFKC", name).casefold())
    return "".join(f"<{word.lstrip('0') or 0}>" if word.isdigit() else word for word in words)


@functools.lru_cache(1 << 14)
def name_keys(name: str) -> frozenset[str]:
    """The `key` of a name with and without its unit."""
    return frozenset({key(name), key(name.partition("[")[0]), key(units.split_unit(name)[0])} - {""})


def index_names(table: Table) -> Index:
    """The columns under each of their `name_keys`."""
    return dict(_index(tuple(label.aliases or (name,) for name, label in zip(table.names, table.labels, strict=True))))


@functools.lru_cache(8)
def _index(columns: tuple[tuple[str, ...], ...]) -> Index:
    index = defaultdict(list)
    for column, aliases in enumerate(columns):
        for spelling in frozenset().union(*map(name_keys, aliases)):
            index[spelling].append(column)
    return dict(index)


def find(table: Table, index: Index, spellings: Iterable[str], what: str) -> int | None:
    """The one column with any of these spellings."""
    columns = [column for spelling in spellings for column in index.get(key(spelling), ())]
    if len(columns) > 1 and len(columns := sorted(set(columns))) > 1:
        first, second = columns[:2]
        raise InputError(
            f"{table.place(second)}: {what} is given twice, here and in column {first + 1} ({table.names[first]}); "
            "rename one, or name the right one in the rig file"
        )
    return columns[0] if columns else None


def as_number(given: str | int) -> int | None:
    """The number, counted from 1, that a rig file gives for a column, in quotes or not."""
    return given if isinstance(given, int) else int(given) if re.fullmatch(r"[1-9][0-9]{0,8}", given) else None


def pick(table: Table, index: Index, given: str | int, what: str) -> int | None:
    """The column that a rig file gives by name or by number. A number in quotes is a name if the table has it."""
    if isinstance(given, str) and (column := find(table, index, [given], what)) is not None:
        return column
    if (number := as_number(given)) is None:
        return None
    if number > (count := len(table.names) if table.ordered is None else table.ordered):
        held = f"it has only {count} columns" if count else "its arrays have no order, so give their names"
        raise InputError(f"{table.path}: the rig gives column {number} for {what}, but {held}")
    return number - 1


@functools.lru_cache(1 << 12)
def sensor_spellings(name: str) -> tuple[str, ...]:
    """What a file may call a sensor: s1 may be 1, sensor 1, mag1 or B1."""
    number = re.fullmatch(r"\D*(\d+)", name)
    return name, *([prefix + number[1] for prefix in ("", "s", "sensor", "mag", "b")] if number else [])


@functools.lru_cache(1 << 14)
def _channel_spellings(sensors: tuple[str, ...], axis: str) -> list[str]:
    return [pattern(sensor, axis) for sensor in sensors for pattern in _PATTERNS]


def channel_columns(table: Table, rig: Rig) -> list[int]:
    """The column of each of the rig's channels, by name or by the rig's own `columns`."""
    index, mapping = index_names(table), dict(rig.conventions.columns)
    columns: list[int | None] = []
    for name, count in zip(rig.names, rig.counts, strict=True):
        if name in mapping:
            columns += [pick(table, index, given, f"sensor {name}") for given in mapping[name]]
            continue
        # The sensor's own name comes first, so that sensors a1 and b1 do not both answer to Bx1.
        for spellings in ((name,), sensor_spellings(name)):
            found = [find(table, index, _channel_spellings(spellings, a), f"channel {name}_{a}") for a in "xyz"]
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
            f"{table.place()}: no column for {len(missing)} of the rig's {rig.channels} channels ({listed(missing)}). "
            f"The columns are {listed([name for name in table.names if name]) or 'unnamed'}. "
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
        if i not in taken and re.search(r"\d.?[xyz]\b|[xyz].?\d", table.own_name(i).lower())
    ]:
        table.note(f"{table.path}: not in the rig, and left out: {listed(unused)}")
    return chosen


def field_factors(table: Table, rig: Rig, columns: Sequence[int]) -> list[float]:
    """What turns each column's values into tesla."""
    style, field = rig.conventions, units.FIELD[rig.conventions.field_unit]
    known = units.FIELD | {"SI": 1.0} | ({} if style.count is None else {units.COUNTS: style.count * field})
    known |= {} if style.volt is None else {name: size * style.volt * field for name, size in units.VOLTAGE.items()}
    default = units.COUNTS if style.count is not None else "V" if style.volt is not None else style.field_unit
    sizes: dict[str, float] = {}
    factors, is_assumed = [], False
    for column in columns:
        label = table.labels[column]
        if (unit := table.unit(column)) and not units.is_unit(unit):
            unit = table.unit(column, whole_name=_is_whole_name(table.own_name(column), rig))
        is_assumed |= not (unit or label.field_unit)
        if (unit := unit or label.field_unit or default) not in sizes:
            sizes[unit] = _field_size(unit, known, table.place(column))
        if label.scale:
            table.note(
                f"{table.path}: its attribute `{label.scale}` follows no convention, and is not applied; "
                "rename it scale_factor, or give it as [recording] count"
            )
        factors.append(sizes[unit])
    if is_assumed and default in units.FIELD:
        _note_other_unit(table, default)
    return factors


def _note_other_unit(table: Table, assumed: str) -> None:
    """Free text may speak of a range or a noise level, so a unit in it is not taken for the readings'."""
    mentions = {text: found for text in table.remarks() if (found := units.mentioned(text))}
    if mentions and not any(assumed in found for found in mentions.values()):
        table.note(
            f"{table.path}: it says {next(iter(mentions)).strip()[:80]!r}, but states no unit for the readings, which "
            f"are read as the rig's {assumed}; if that is wrong, change field_unit in the rig file"
        )


def _is_whole_name(name: str, rig: Rig) -> bool:
    """Whether what looks like a name and a unit, as `top/left` or `s1 (x)` does, is all one name that the rig knows."""
    unit = units.split_unit(name)[1] or ""
    if units.multiple(unit)[1] != unit and units.is_unit(units.multiple(unit)[1]):
        return False
    if name.endswith(unit) and any(as_number(given) for _, names in rig.conventions.columns for given in names):
        return True  # a column that is picked by number may have any name, such as Dev1/ai0
    return key(name) in _known_names(rig.names, rig.conventions.columns)


@functools.lru_cache(4)
def _known_names(sensors: tuple[str, ...], mapping: tuple[tuple[str, tuple[str | int, ...]], ...]) -> set[str]:
    bare = [spelling for sensor in sensors for spelling in sensor_spellings(sensor)]
    given = [name for _, names in mapping for name in names if isinstance(name, str)]
    return set(map(key, bare + given + [name for axis in "xyz" for name in _channel_spellings(tuple(bare), axis)]))


def _field_size(stated: str, known: dict[str, float], place: str) -> float:
    count, unit = units.multiple(stated)
    for name, spellings in (("count", {units.COUNTS: 1.0}), ("volt", units.VOLTAGE)):
        if units.spelled(unit, spellings) and not units.spelled(unit, known):
            raise InputError(
                f"{place}: unknown unit {unit!r} for a field; give the field of one {name} as [recording] {name} "
                "in the rig file"
            )
    return count * units.factor(unit, known, place)
