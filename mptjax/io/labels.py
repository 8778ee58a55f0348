"""What a file's attributes say about a column: its unit, and how its numbers are packed."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mptjax.io import units

Attributes = Mapping[str, Any]
"""Texts, lists of texts and arrays of numbers, each under the `plain_key` of its name."""
Packing = tuple[tuple[str, Any], ...]

_UNIT_KEYS = ("unit", "units", "unitstring", "niunitdescription")
_FIELD_WORDS = ("b", "mag", "magnetic", "magneticfield", "physical", "engineering", "data", "signal", "value")
_LOOSE_KEYS = {
    key: kind
    for kind, words in (("field", _FIELD_WORDS), ("time", ("t", "timestamp")))
    for word in words
    for key in (f"{word}unit", f"{word}units")
}
"""Keys that count only with a unit of their kind, since `T_unit` may be a temperature's."""
_NO_UNIT = ("", "-", "1", "none", "n/a")
_PACKING = ("scale_factor", "add_offset", "_FillValue", "missing_value", "_Unsigned")
SCALE_KEYS = ("scalefactor", "addoffset")
ABOUT = ("meta", "metadata", "info", "header", "attrs", "attributes", "properties", "settings", "config", "params")
"""Names under which a file describes the data beside them."""
_OTHER_SCALES = ("scale", "scaling", "gain", "sensitivity", "slope", "conversion")


class Label(NamedTuple):
    """`unit` and `packing` (the CF conventions' attributes) are the column's own.

    `field_unit`, `field_packing`, `time_unit` and `length_unit` come from the file or a group, and hold only for a
    column of that kind. `scale` names an attribute that looks like a scale but follows no convention. `aliases` are
    the names to match by, if not the table's, and `number` is the column's number in the file, if not its place.
    """

    unit: str | None = None
    field_unit: str | None = None
    time_unit: str | None = None
    length_unit: str | None = None
    packing: Packing = ()
    field_packing: Packing = ()
    scale: str | None = None
    aliases: tuple[str, ...] = ()
    number: int | None = None


_UNLABELLED = Label()


@functools.lru_cache(1 << 14)
def plain_key(name: str) -> str:
    return re.sub(r"[\W_]", "", name).casefold()


def attribute(value: Any) -> Any:
    """A stored value as a text, a list of texts or an array of numbers."""
    if isinstance(value, list) and not all(isinstance(item, int | float) for item in value):
        value = [item if isinstance(item, bytes) else str(item) for item in value]  # JSON's may be ragged
    array = np.ravel(value)
    if array.dtype.kind in "fiu":
        return array
    texts = [(item.decode(errors="replace") if isinstance(item, bytes) else str(item)).strip() for item in array]
    return texts[0] if len(texts) == 1 else texts or ""


def attributes(items: Mapping[str, Any]) -> dict[str, Any]:
    """Stored values under their `plain_key`. A mapping, in JSON or not, is spread out: it may give units by column."""
    found: dict[str, Any] = {}
    for name, stored in items.items():
        key, value = plain_key(str(name)), stored if isinstance(stored, dict) else attribute(stored)
        if isinstance(value, str) and value.startswith("{"):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        if not isinstance(value, dict):
            found[key] = value
            continue
        for inner, item in attributes(value).items():
            found.setdefault(inner if key in ABOUT else inner + key if "unit" in key else key + inner, item)
    return found


def remarks(levels: Sequence[Attributes]) -> list[str]:
    """Each attribute that is one text, with its key."""
    return [f"{key} = {value}" for level in levels for key, value in level.items() if isinstance(value, str)]


def as_list(value: Any) -> list[str]:
    """The items of a list of texts, or of one text with commas."""
    if isinstance(value, str):
        return [item.strip(" '\"") for item in re.split(r"[,;\t]", value.strip("[]"))]
    return value if isinstance(value, list) else []


def label(name: str, own: Attributes, above: Sequence[Attributes], place: tuple[int, int] | None = None) -> Label:
    """The label of the column `name`, from its `own` attributes and those of what holds it, nearest first.

    `place` is its index and the count of columns, where what holds it has an order and so may list a unit for each.
    """
    if not own and not any(above):
        return _UNLABELLED
    name = plain_key(name)
    by_name = [pattern.format(name) for pattern in ("{}unit", "{}units", "unit{}", "units{}") if name]
    unit = _first([own], _UNIT_KEYS, None) or _first(above, by_name, place)
    shared: dict[str, Any] = {}
    for level in (own, *above):
        for kind in ("field", "time", "length"):
            if stated := _first([level], (f"{kind}unit", f"{kind}units"), place):
                shared.setdefault(f"{kind}_unit", stated)
        for key in sorted(_LOOSE_KEYS.keys() & level.keys()):
            stated, kind = _first([level], [key], place), _LOOSE_KEYS[key]
            if stated and units.kind(stated) == kind and (kind == "time" or units.is_unit(units.multiple(stated)[1])):
                shared.setdefault(f"{kind}_unit", stated)
        if level is not own and (stated := _first([level], _UNIT_KEYS, place)):
            shared.setdefault(f"{units.kind(stated)}_unit", stated)
    packing = _packing(own, None)
    inherited: dict[str, Any] = {}
    for level in (own, *above):
        # A scale and an offset go together, but the fill value may be stated apart from them.
        found = dict(_packing(level, place))
        is_scaled = any(name in inherited for name in _PACKING[:2])
        inherited = {n: value for n, value in found.items() if not (is_scaled and n in _PACKING[:2])} | inherited
    rest = tuple(item for item in inherited.items() if item[0] not in dict(packing))
    scales = (key for level in (own, *above) for key in _OTHER_SCALES if np.any(_numbers(level.get(key)) != 1))
    return Label(unit, **shared, packing=packing, field_packing=rest, scale=next(scales, None))


def _first(levels: Sequence[Attributes], keys: Sequence[str], place: tuple[int, int] | None) -> str | None:
    for value in (level[key] for level in levels for key in keys if key in level):
        items = as_list(value)
        if place is not None and len(items) == place[1]:
            items = [items[place[0]]]
        # Units that cannot be shared out among the columns stay together, and are refused as one unknown unit.
        if (text := ", ".join(dict.fromkeys(items))).lower() not in _NO_UNIT:
            return text
    return None


def _numbers(value: Any) -> np.ndarray:
    try:
        return np.ravel(value if isinstance(value, np.ndarray) else float(value))
    except (TypeError, ValueError):
        return np.ones(0)


def _packing(level: Attributes, place: tuple[int, int] | None) -> Packing:
    found = []
    for name in _PACKING:
        if (value := level.get(plain_key(name))) is None:
            continue
        if name != "_Unsigned":
            value = _numbers(value)
            if not len(value) or np.isnan(value).all():
                continue
            value = value[place[0]] if place and len(value) == place[1] else value[0] if len(value) == 1 else value
        found.append((name, np.float64(value) if name in _PACKING[:2] else value))
    return tuple(found)


def unpacked(values: np.ndarray, packing: Packing) -> np.ndarray:
    """The values that packed numbers stand for, with NaN for the fill value."""
    if not packing:
        return values
    import xarray as xr

    stated = dict(packing)
    fills = [np.ravel(stated.pop(name)) for name in ("_FillValue", "missing_value") if name in stated]
    decoded = xr.decode_cf(xr.Dataset({"column": ("row", values, stated)}))["column"].to_numpy()
    # xarray warns of a column that has more than one fill value.
    return np.where(np.isin(values, np.concatenate(fills)), np.nan, decoded) if fills else decoded
