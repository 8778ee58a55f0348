"""Saving recordings and tracks."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from mptjax._core.errors import InputError
from mptjax._core.version import VERSION
from mptjax.io import units
from mptjax.io.atomic import PathLike
from mptjax.io.columns import as_number
from mptjax.io.details import Overall, detail_columns
from mptjax.io.limits import check_width
from mptjax.io.rig_writer import rig_text
from mptjax.io.writer import check_format, is_binary, table_writer
from mptjax.results import COLUMNS, Poses
from mptjax.rig.rig import Rig, checked_readings

TRACK_FORMAT = 1


def track_metadata(rig: Rig | None, settings: dict[str, Any] | None = None) -> dict[str, str]:
    """What a track records about its making, where the format has room."""
    known = {"format": str(TRACK_FORMAT), "version": VERSION, "settings": json.dumps(settings or {})}
    return known | ({} if rig is None else {"rig": rig_text(rig)})


def save_track(track: Poses, path: PathLike, *, rig: Rig | None = None, times: Any = None) -> None:
    """Write one recording's `Track`, or its `Fit` with `times` (s). The extension picks the format."""
    if track.status.ndim != 1 + (track.magnets is not None):
        raise InputError(f"a track file holds one recording, but the frames have shape {track.status.shape}")
    times = getattr(track, "times", np.nan if times is None else np.asarray(times, float))
    (overall := Overall()).add(track)
    with table_writer(path, lambda: track_metadata(rig) | {"result": overall.text()}) as write:
        write(track_rows(track, times, detail_columns(track) if is_binary(path) else {}))


def track_rows(result: Poses, times: Any, details: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The columns of a file. Several magnets have a row each, frame after frame."""
    columns = {"t_s": np.broadcast_to(times, result.status.shape).ravel()} | Poses.columns(result) | details
    return {name: values.reshape(result.magnets or 1, -1).T.reshape(-1) for name, values in columns.items()}


def save_poses(path: PathLike, times: Any, **vectors: Any) -> None:
    """Write reference poses: `position`, `moment` and any other vectors of a track, each (..., frames, 3)."""
    *magnets, frames, _ = np.shape(vectors["position"])
    columns = {"t_s": np.asarray(times, float).repeat(magnets or 1)}
    if magnets:
        columns["magnet"] = np.tile(np.arange(1, magnets[0] + 1), frames)
    for field, values in vectors.items():
        columns |= dict(zip(COLUMNS[field], np.moveaxis(np.asarray(values), -2, 0).reshape(-1, 3).T, strict=True))
    with table_writer(path, lambda: track_metadata(None)) as write:
        write(columns)


def save_recording(path: PathLike, rig: Rig, times: Any, readings: Any) -> None:
    """Write `readings` (T) as the rig's files hold them: a table in its units, or NPZ and HDF5 arrays in SI."""
    times, readings = np.asarray(times, float), np.asarray(checked_readings(rig, readings))
    if readings.shape[:-1] != times.shape or times.ndim != 1:
        raise InputError(
            f"expected times (frames,) and readings (frames, channels), got {times.shape} and {readings.shape}"
        )
    columns = {"times": times, "readings": readings}
    if check_format(path) not in (".npz", ".h5", ".hdf5"):
        columns = recording_columns(Path(path), rig, times, readings)
    with table_writer(path, lambda: {"rig": rig_text(rig)}) as write:
        write(columns)


def recording_columns(path: Path, rig: Rig, times: np.ndarray, readings: np.ndarray) -> dict[str, np.ndarray]:
    """The columns under the names, and in the places, where the rig looks for them."""
    style, wanted = rig.conventions, np.array(rig.channel_names, object)
    for sensor, given in style.columns:
        wanted[rig.sensor_of_channel == rig.names.index(sensor)] = given
    clock = style.time_column or "t_s"
    unit = "s" if as_number(clock) else units.split_unit(str(clock))[1] or style.time_unit or "s"
    tick = units.factor(unit, units.TIME, "time_column")
    step = units.FIELD[style.field_unit] * (style.count or style.volt or 1)
    entries = [(clock, "t_s", times / tick), *zip(wanted, rig.channel_names, readings.T / step, strict=True)]
    placed = {as_number(given): (name, values) for given, name, values in entries if as_number(given)}
    rest = [(str(given), values) for given, _, values in entries if not as_number(given)]
    check_width(path, last := max((number or 0 for number in placed), default=0))
    spare = np.zeros(len(times))
    ordered = [placed.get(n) or (rest.pop(0) if rest else (f"unused {n}", spare)) for n in range(1, last + 1)]
    return dict(ordered + rest)
