"""Writing a rig file."""

import re
from typing import Any

import numpy as np
import tomli_w

from mptjax.errors import InputError
from mptjax.io import rig_schema as schema
from mptjax.io import units
from mptjax.io.atomic import PathLike, atomically
from mptjax.rig.rig import FileConventions, Rig


def in_lab_units(rig: Rig) -> Rig:
    """The same rig, with its files in millimetres and microtesla."""
    return rig.replace(conventions=FileConventions("mm", "uT"))


def save_rig(rig: Rig, path: PathLike) -> None:
    """Write a rig file, in the units that the rig was read with (SI if it was made in Python)."""
    with atomically(path) as partial:
        partial.write_text(rig_text(rig), "utf-8")


def rig_text(rig: Rig) -> str:
    """The content of the rig's file."""
    style = rig.conventions
    length, field = units.LENGTH[style.length_unit], units.FIELD[style.field_unit]
    table: dict[str, Any] = {"format": schema.FORMAT, "length_unit": style.length_unit, "field_unit": style.field_unit}
    table["background"] = rig.background
    if rig.volume is not None:
        table["volume"] = _shape_table(rig.volume, length)
    if rig.noise is not None:
        if np.ptp(np.asarray(rig.noise.relative)):
            raise InputError("a rig file holds one relative noise, but this rig has one for each channel")
        table["noise"] = {"absolute": _numbers(np.max(rig.noise.absolute), field)}
        table["noise"] |= {"relative": _numbers(np.max(rig.noise.relative))} | (
            {"floor": True} if rig.noise.floor else {}
        )
    if rig.moment is not None:
        table["magnet"] = {"moment": _numbers(rig.moment)}
    if rig.mount is not None:
        table["mount"] = _shape_table(rig.mount.surface, length) | {"spacing": _numbers(rig.mount.spacing, length)}
        extras = {"fixed": rig.mount.fixed, "keep_out": [_shape_table(part, length) for part in rig.mount.keep_out]}
        table["mount"] |= {key: value for key, value in extras.items() if value}
    if recording := {
        key: value for key in schema.Recording.__struct_fields__ if (value := getattr(style, key)) is not None
    }:
        table["recording"] = recording
    sensors = [f"[[sensor]]\n{tomli_w.dumps(_sensor_table(rig, index, length, field))}" for index in range(rig.sensors)]
    text = "\n".join([tomli_w.dumps(table), *sensors])
    # tomli-w gives each number a line of its own.
    return re.sub(
        r"\[\n[-+\d\s.,einf\[\]]*?\n\]",
        lambda array: re.sub(r",?\s+\]", "]", re.sub(r"\[\s+", "[", " ".join(array[0].split()))),
        text,
    )


def _numbers(values: Any, unit: float = 1.0) -> Any:
    """Plain floats, without the last digit's noise that a change of unit leaves."""
    scaled = np.asarray(values, float) / unit
    return np.reshape([float(f"{value:.15g}") for value in scaled.flat], scaled.shape).tolist()


def _shape_table(shape: Any, length: float) -> dict[str, Any]:
    renamed = {"low": "min", "high": "max"}
    sizes = {renamed.get(k, k): _numbers(v, 1.0 if k in ("axis", "normal") else length) for k, v in vars(shape).items()}
    return {type(shape).__name__.lower(): sizes}


def _sensor_table(rig: Rig, index: int, length: float, field: float) -> dict[str, Any]:
    rows = np.flatnonzero(rig.sensor_of_channel == index)
    table = {"name": rig.names[index], "position": _numbers(rig.positions[index], length)}
    if not np.array_equal(rig.axes[rows], np.eye(3)):
        table["axes"] = _numbers(rig.axes[rows])
    if np.any(rig.offset[rows]):
        table["offset"] = _numbers(rig.offset[rows], field)
    if rig.noise is not None and np.ndim(rig.noise.absolute):
        table["noise"] = _numbers(rig.noise.absolute[rows], field)
    if np.isfinite(limits := rig.range[rows]).any():
        table["range"] = _numbers(limits[0] if np.all(limits == limits[0]) else limits, field)
    if columns := dict(rig.conventions.columns).get(rig.names[index]):
        table["columns"] = columns
    return table
