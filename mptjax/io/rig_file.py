"""The rig file: TOML, in the units that it names (see docs/files.md)."""

import re
import tomllib
from typing import Annotated, Any

import msgspec
import numpy as np
import tomli_w

from mptjax.errors import InputError, about
from mptjax.io import units
from mptjax.io.atomic import PathLike, atomically, existing
from mptjax.rig.mount import Mount, Plane
from mptjax.rig.noise import Noise
from mptjax.rig.rig import FileConventions, Rig
from mptjax.rig.volume import Box, Cylinder, checked

FORMAT = 1
MAX_BYTES = 4_000_000

Triple = tuple[float, float, float]
Level = Annotated[float, msgspec.Meta(ge=0)]
Positive = Annotated[float, msgspec.Meta(gt=0)]


class _Table(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Box(_Table):
    min: Triple
    max: Triple


class _Cylinder(_Table):
    base: Triple
    axis: Triple
    radius: float
    height: float


class _Plane(_Table):
    centre: Triple
    normal: Triple
    size: tuple[float, float]


class _Region(_Table):
    box: _Box | None = None
    cylinder: _Cylinder | None = None


class _Mount(_Region):
    plane: _Plane | None = None
    spacing: Level = 0.0
    keep_out: tuple[_Region, ...] = ()
    fixed: tuple[str, ...] = ()


class _Noise(_Table):
    absolute: Level | None = None
    relative: Level = 0.0
    floor: bool = False


class _Magnet(_Table):
    moment: Positive | None = None


class _Recording(_Table):
    count: Positive | None = None
    time_column: str | None = None
    time_unit: str | None = None


class _Sensor(_Table):
    position: Triple
    name: str | None = None
    axes: Annotated[tuple[Triple, ...], msgspec.Meta(min_length=1, max_length=3)] = ((1, 0, 0), (0, 1, 0), (0, 0, 1))
    offset: float | list[float] = 0.0
    noise: Level | list[Level] | None = None
    range: Positive | list[Positive] = np.inf
    columns: tuple[str, ...] = ()


class _RigFile(_Table):
    length_unit: str
    field_unit: str
    sensor: Annotated[list[_Sensor], msgspec.Meta(min_length=1)]
    format: int = FORMAT
    background: str = "auto"
    volume: _Region | None = None
    noise: _Noise | None = None
    magnet: _Magnet = msgspec.field(default_factory=_Magnet)
    mount: _Mount | None = None
    recording: _Recording = msgspec.field(default_factory=_Recording)


def load_rig(path: PathLike) -> Rig:
    """Read a rig file. The result is in SI units."""
    source = existing(path)
    with about(source):
        if source.stat().st_size > MAX_BYTES:
            raise InputError(f"a rig file may hold {MAX_BYTES // 10**6} MB at most; is this a recording?")
        try:
            table = _lower_keys(tomllib.loads(_with_points(_without_title(source.read_text("utf-8-sig")))))
            if table.get("format", FORMAT) != FORMAT:
                raise InputError(f"format is {table['format']!r}, but this version of mptjax reads format {FORMAT}")
            return _to_rig(msgspec.convert(table, _RigFile))
        except UnicodeDecodeError as error:
            raise InputError(f"byte {error.start} is not UTF-8 text; save the file as UTF-8") from None
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            raise InputError(f"not valid TOML: {error}") from None
        except msgspec.ValidationError as error:
            raise InputError(_in_plain_words(str(error))) from None


def _without_title(text: str) -> str:
    """Lines of plain words above the first key made blank, which keeps the line numbers."""
    title = re.match(r"(?:[^=\[\n]*\n){0,20}+(?=[^\n]*[=\[])", text)
    return text if title is None else "\n" * title[0].count("\n") + text[title.end() :]


def _with_points(text: str) -> str:
    """Decimal commas made points, where they cannot be anything else: `[0,5; 1; 2]` and `0,2`, but not `4,900`."""

    def mend(line: re.Match[str]) -> str:
        return line[1] + re.sub(r"(?<=\d),(?=\d)", ".", line[2]).replace(";", ",")

    text = re.sub(r"^([^#\"'\n=]*=)(?=[^#\"'\n;]*;)([^#\"'\n]*)", mend, text, flags=re.MULTILINE)
    return re.sub(r"^([\w \t]*=)([ \t]*-?(?:0,\d+|\d+,(?!\d{3}\b)\d+))", mend, text, flags=re.MULTILINE)


def _lower_keys(value: Any) -> Any:
    if isinstance(value, dict):
        lowered = {key.lower(): _lower_keys(item) for key, item in value.items()}
        if len(lowered) < len(value):
            raise InputError(f"a key is given twice, in different letter case, among {', '.join(value)}")
        return lowered
    return [_lower_keys(item) for item in value] if isinstance(value, list) else value


def _in_plain_words(message: str) -> str:
    cause, _, place = message.partition(" - at `$.")
    place = re.sub(r"\[(\d+)\]", lambda index: f" {int(index[1]) + 1}", place.rstrip("`")).replace(".", ", ")
    cause = cause.replace("Object contains unknown field", "unknown key").replace(
        "Object missing required field", "missing key"
    )
    return f"{place}: {cause}" if place else cause


def _shape(table: _Region, length: float, place: str) -> Any:
    kinds = [kind for kind in ("box", "cylinder", "plane") if hasattr(table, kind)]
    given = [shape for kind in kinds if (shape := getattr(table, kind)) is not None]
    with about(place):
        match given:
            case [_Box(low, high)]:
                return Box(np.multiply(low, length), np.multiply(high, length))
            case [_Cylinder(base, axis, radius, height)]:
                return Cylinder(np.multiply(base, length), axis, radius * length, height * length)
            case [_Plane(centre, normal, size)]:
                return Plane(np.multiply(centre, length), normal, np.multiply(size, length))
        raise InputError(f"give exactly one of {', '.join(kinds)}")


def _to_rig(file: _RigFile) -> Rig:
    length = units.factor(file.length_unit, units.LENGTH, "length_unit")
    field = units.factor(file.field_unit, units.FIELD, "field_unit")
    if file.recording.time_unit is not None:
        units.factor(file.recording.time_unit, units.TIME, "recording, time_unit")
    names = [sensor.name or f"s{number}" for number, sensor in enumerate(file.sensor, 1)]
    for name, sensor in zip(names, file.sensor, strict=True):
        with about(f"sensor {name}"):
            _check_sensor(sensor)

    def each_channel(values: list[Any]) -> np.ndarray:
        return field * np.concatenate(
            [np.broadcast_to(v, len(s.axes)) for v, s in zip(values, file.sensor, strict=True)]
        )

    noise = None
    if file.noise is not None or any(sensor.noise is not None for sensor in file.sensor):
        common = file.noise or _Noise()
        levels = [common.absolute if sensor.noise is None else sensor.noise for sensor in file.sensor]
        if None in levels and not common.relative:
            raise InputError(f"sensor {names[levels.index(None)]} has no noise; give it one, or set [noise] absolute")
        own = any(sensor.noise is not None for sensor in file.sensor)
        absolute = each_channel([level or 0.0 for level in levels]) if own else field * (common.absolute or 0.0)
        noise = Noise(absolute, common.relative, floor=common.floor)
    mount = None
    if file.mount is not None:
        keep_out = [_shape(region, length, "mount, keep_out") for region in file.mount.keep_out]
        mount = Mount(_shape(file.mount, length, "mount"), file.mount.spacing * length, keep_out, file.mount.fixed)
    return Rig(
        length * np.array([sensor.position for sensor in file.sensor]),
        [sensor.axes for sensor in file.sensor],
        offset=each_channel([sensor.offset for sensor in file.sensor]),
        range=each_channel([sensor.range for sensor in file.sensor]),
        volume=None if file.volume is None else _shape(file.volume, length, "volume"),
        noise=noise,
        moment=file.magnet.moment,
        names=names,
        background=file.background.strip().lower(),
        mount=mount,
        conventions=FileConventions(
            str(units.spelled(file.length_unit, units.LENGTH)),
            str(units.spelled(file.field_unit, units.FIELD)),
            **msgspec.structs.asdict(file.recording),
            columns=tuple((name, s.columns) for name, s in zip(names, file.sensor, strict=True) if s.columns),
        ),
    )


def _check_sensor(sensor: _Sensor) -> None:
    checked(sensor.position, "position", (3,))
    checked(sensor.axes, "axes", (len(sensor.axes), 3))
    for key in ("offset", "noise", "range", "columns"):
        value = getattr(sensor, key)
        if isinstance(value, list | tuple) and value != () and len(value) != len(sensor.axes):
            raise InputError(f"{key} has {len(value)} values, but the sensor has {len(sensor.axes)} channels")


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
    table: dict[str, Any] = {"format": FORMAT, "length_unit": style.length_unit, "field_unit": style.field_unit}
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
    if recording := {key: value for key in _Recording.__struct_fields__ if (value := getattr(style, key)) is not None}:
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
    return np.vectorize(lambda value: float(f"{value:.15g}"))(np.asarray(values, float) / unit).tolist()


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
