"""Reading tracks, and reference poses in a file of their own or inside a recording."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from mptjax._core.errors import InputError, about
from mptjax.io import units
from mptjax.io.atomic import PathLike
from mptjax.io.clock import Clock
from mptjax.io.columns import Index, find, index_names, pick
from mptjax.io.details import DETAIL_COLUMNS, restored
from mptjax.io.formats import open_table
from mptjax.io.recording import RecordingReader, warn_of
from mptjax.io.request import Request
from mptjax.io.save import TRACK_FORMAT
from mptjax.io.table import Batch, Table, as_text, is_numeric, listed
from mptjax.results import COLUMNS, LATER_COLUMNS, Status, Track
from mptjax.rig.rig import Rig

_FIELDS = {"chi_square": ("chi_square",), "magnet": ("magnet",)} | COLUMNS | LATER_COLUMNS
_QUALIFIERS = ("ref", "reference", "true", "truth", "pos", "position")


def load_track(path: PathLike, *, rig: Rig | None = None, rate: float | None = None) -> Track:
    """Read a track, or a file of reference poses, in any format. Fields that the file lacks are `None`.

    A text file holds standard errors and not correlations, so `covariance` has its position diagonal and no more.
    With a `magnet` column, each field is (magnets, frames, ·).
    With a `rig`, the file is a recording that has the reference poses among its columns, timed as `load_recording`
    would time it with this `rate`.
    """
    if rig is not None:
        whole = _reference(reader := RecordingReader(path, rig, rate))
        warn_of(reader.table)
        return _track(whole, {})
    table = open_table(path, Request(lambda table: _columns(table)["position"], lambda width: False))
    if table.metadata.get("format", str(TRACK_FORMAT)) != str(TRACK_FORMAT):
        raise InputError(
            f"{path}: its format is {table.metadata['format']}, but this version reads format {TRACK_FORMAT}"
        )
    fields, clock = _columns(table), Clock.of(table)
    if clock is None:
        raise _no_column(table, "t_s")
    status = find(table, index_names(table), ["status"], "the status")
    others = clock.columns + ([] if status is None else [status])
    whole = _joined(
        table,
        (
            part | {"times": clock.seconds(batch), "status": _status(table, batch, status)}
            for batch, part in _parts(table, fields, others)
        ),
    )
    for column in fields["position"]:
        if table.labels[column].field_packing:  # it may be for readings that the file also holds
            table.note(f"{path}: its scale_factor or fill value is not stated on the position, and is not applied")
    _to_si(table, whole, fields, None)
    warn_of(table)
    with about(path):
        whole = _by_magnet(whole) if "magnet" in whole else whole
        return _track(whole, restored(whole, table.metadata.get("result")))


def _by_magnet(whole: dict[str, Any]) -> dict[str, Any]:
    """The fields with an axis for the magnets, whose rows may be in any order among each other."""
    labels = whole.pop("magnet")[:, 0]
    names, counts = np.unique(labels, return_counts=True)
    if np.isnan(names).any() or np.ptp(counts):
        found = listed([f"{count:,} of magnet {name:g}" for name, count in zip(names, counts, strict=True)])
        raise InputError(f"each magnet needs a row for every frame, but there are {found}")
    order = np.argsort(labels, kind="stable").reshape(len(names), -1)
    whole = {field: values[order] for field, values in whole.items()}
    shared = np.array_equal(whole["times"], np.broadcast_to(whole["times"][0], order.shape), equal_nan=True)
    return whole | {"times": whole["times"][0]} if shared else whole


def _no_column(table: Table, name: str) -> InputError:
    return InputError(
        f"{table.place()}: no column {name}; a track begins t_s,x_m,y_m,z_m,mx_Am2,my_Am2,mz_Am2. "
        f"The columns are {listed([name for name in table.names if name]) or 'unnamed'}"
    )


def _columns(table: Table) -> dict[str, list[int]]:
    """The columns of each field that the table has in full."""
    index, present = index_names(table), {}
    for field, names in (_FIELDS | (DETAIL_COLUMNS if "result" in table.metadata else {})).items():
        found = [_find(table, index, name) for name in names]
        if None not in found:
            present[field] = [column for column in found if column is not None]
        elif field == "position":
            raise _no_column(table, names[found.index(None)])
    return present


def _find(table: Table, index: Index, name: str) -> int | None:
    """`x_m` may also be `ref_x`, `x_true` or plain `x`."""
    options = [[name]]
    if name in COLUMNS["position"] + COLUMNS["moment"]:
        axis = name.partition("_")[0]
        options = [[name, axis], *([f"{word} {axis}", f"{axis} {word}"] for word in _QUALIFIERS)]
        if len(index.get(axis, ())) > 1:  # as where each sensor has an x
            options.reverse()
    return next((column for names in options if (column := find(table, index, names, name)) is not None), None)


def _reference(reader: RecordingReader) -> dict[str, Any]:
    table, style = reader.table, reader.rig.conventions
    if style.reference is None:
        try:
            fields = {field: columns for field, columns in _columns(table).items() if field in ("position", "moment")}
        except InputError as error:
            raise InputError(f"{error}. Name the reference's as [recording] reference in the rig file") from None
    else:
        index = index_names(table)
        found = [pick(table, index, given, "the reference") for given in style.reference]
        if None in found:
            absent = style.reference[found.index(None)]
            raise InputError(f"{table.place()}: no column {absent!r}, which the rig names as a reference")
        columns = [column for column in found if column is not None]
        fields = {"position": columns[:3]} | ({"moment": columns[3:]} if columns[3:] else {})
    frames = _joined(table, ({"times": part.times, "rows": part.rows} for part in reader.parts()))
    # With the readings, so that the same rows count as frames.
    parts = _parts(table, fields | {"readings": [c for c in reader.columns if c not in fields["position"]]}, [])
    whole = _joined(table, ({f: part[f] for f in fields} | {"rows": batch.rows} for batch, part in parts))
    at = np.searchsorted(whole.pop("rows"), frames["rows"])
    whole = {field: values[at] for field, values in whole.items()}
    _to_si(table, whole, {"position": fields["position"]}, style.length_unit if style.reference else None)
    return whole | {"times": frames["times"], "status": np.zeros(len(at), np.int32)}


def _parts(table: Table, fields: dict[str, list[int]], others: list[int]) -> Iterator[tuple[Batch, dict[str, Any]]]:
    def values(batch: Batch, field: str, column: int) -> np.ndarray:
        stored = batch.columns[column]
        return np.asarray(stored) if field == "dof" and is_numeric(stored) else table.numbers(batch, column)

    for batch in table.batches(list(dict.fromkeys(c for columns in fields.values() for c in columns)), others):
        yield batch, {f: np.stack([values(batch, f, c) for c in columns], -1) for f, columns in fields.items()}


def _joined(table: Table, parts: Iterator[dict[str, Any]]) -> dict[str, Any]:
    if not (found := list(parts)):
        raise InputError(f"{table.path}: it holds no frames")
    return {field: np.concatenate([part[field] for part in found]) for field in found[0]}


def _to_si(table: Table, whole: dict[str, Any], fields: dict[str, list[int]], length_unit: str | None) -> None:
    for axis, column in enumerate(fields["position"]):
        unit = table.unit(column, whole_name=length_unit is not None) or table.labels[column].length_unit or length_unit
        if unit is None:
            raise InputError(f"{table.place(column)}: the position names no unit; write x_m or x [mm]")
        count, unit = units.multiple(unit)
        whole["position"][:, axis] *= count * units.factor(unit, units.LENGTH, table.place(column))
    for axis, column in enumerate(fields.get("moment", ())):
        if (unit := table.unit(column)) not in (None, "-", "1"):
            whole["moment"][:, axis] *= units.factor(unit, units.MOMENT, table.place(column))


def _status(table: Table, batch: Batch, column: int | None) -> np.ndarray:
    if column is None:
        return np.zeros(len(batch.rows), np.int32)
    text = as_text(batch.columns[column]).fill_null("")
    labels = pc.unique(text)
    bits = np.zeros(len(labels), np.int32)
    for i, label in enumerate(labels.to_pylist()):
        for word in set(re.findall(r"\w+", label.upper())) - {"OK"}:
            if word not in Status.__members__:
                place = table.place(column, batch.rows[pc.index(text, label).as_py()])
                raise InputError(f"{place}: expected ok or the names of flags, found {label[:60]!r}")
            bits[i] |= Status[word]
    return bits[pc.index_in(text, labels).to_numpy()]


def _track(whole: dict[str, Any], details: dict[str, Any]) -> Track:
    covariance = None
    if "position_error" in whole and "covariance" not in details:
        covariance = np.full((*whole["status"].shape, 6, 6), np.nan, np.float32)
        covariance[..., :3, :3] = whole["position_error"][..., None] ** 2 * np.eye(3, dtype=np.float32)
    lost = ~np.isfinite(whole["position"]).all(-1) & (whole["status"] == 0)
    fields: dict[str, Any] = {"covariance": covariance, "dof": None} | details
    fields |= {field: whole.get(field) for field in ("velocity", "angular_velocity", *LATER_COLUMNS)}
    return Track(
        position=whole["position"],
        moment=whole.get("moment", np.full_like(whole["position"], np.nan)),
        chi_square=whole["chi_square"][..., 0] if "chi_square" in whole else None,
        status=whole["status"] | lost * np.int32(Status.TOO_FEW_CHANNELS),
        times=whole["times"],
        magnets=len(whole["status"]) if whole["status"].ndim > 1 else None,
        **fields,
    )
