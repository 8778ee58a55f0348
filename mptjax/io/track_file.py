"""Reading tracks, and files of reference poses."""

import re
from typing import Any

import numpy as np

from mptjax._core.errors import InputError
from mptjax.io import units
from mptjax.io.atomic import PathLike
from mptjax.io.clock import Clock
from mptjax.io.columns import find, index_names
from mptjax.io.formats import open_table
from mptjax.io.save import TRACK_FORMAT
from mptjax.io.table import Batch, Table, as_text
from mptjax.results import COLUMNS, LATER_COLUMNS, Status, Track


def load_track(path: PathLike) -> Track:
    """Read a track, or a file of reference poses, in any format. Fields that the file lacks are `None`.

    A file holds standard errors and not correlations, so `covariance` has its position diagonal and no more.
    """
    table = open_table(path)
    if table.metadata.get("format", str(TRACK_FORMAT)) != str(TRACK_FORMAT):
        raise InputError(
            f"{path}: its format is {table.metadata['format']}, but this version reads format {TRACK_FORMAT}"
        )
    index, clock = index_names(table), Clock.of(table)
    fields = {"chi_square": ("chi_square",)} | COLUMNS | LATER_COLUMNS
    found = {field: [find(table, index, _spellings(name), name) for name in names] for field, names in fields.items()}
    missing = [name for name, column in zip(fields["position"], found["position"], strict=True) if column is None]
    if clock is None or missing:
        raise InputError(
            f"{table.place()}: no column {(missing or ['t_s'])[0]}; a track begins t_s,x_m,y_m,z_m,mx_Am2,my_Am2,mz_Am2"
        )
    present = {field: [c for c in columns if c is not None] for field, columns in found.items() if None not in columns}
    status = find(table, index, ["status"], "the status")
    numbers = [column for columns in present.values() for column in columns]
    parts = [
        {field: np.stack([table.numbers(batch, c) for c in columns], -1) for field, columns in present.items()}
        | {"times": clock.seconds(batch), "status": _status(table, batch, status)}
        for batch in table.batches(numbers, [clock.column] + ([] if status is None else [status]))
        if len(batch.rows)
    ]
    if not parts:
        raise InputError(f"{path}: it holds no frames")
    whole = {field: np.concatenate([part[field] for part in parts]) for field in parts[0]}
    for axis, column in enumerate(present["position"]):
        if (unit := units.split_unit(table.names[column])[1]) is None:
            raise InputError(f"{table.place(column)}: the position names no unit; write x_m or x [mm]")
        whole["position"][:, axis] *= units.factor(unit, units.LENGTH, table.place(column))
    return _track(whole)


def _spellings(name: str) -> list[str]:
    return [name, name.partition("_")[0]] if name in COLUMNS["position"] + COLUMNS["moment"] else [name]


def _status(table: Table, batch: Batch, column: int | None) -> np.ndarray:
    if column is None:
        return np.zeros(len(batch.rows), np.int32)
    import pyarrow.compute as pc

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


def _track(whole: dict[str, Any]) -> Track:
    covariance = None
    if "position_error" in whole:
        covariance = np.full((len(whole["times"]), 6, 6), np.nan, np.float32)
        covariance[:, :3, :3] = whole["position_error"][..., None] ** 2 * np.eye(3, dtype=np.float32)
    lost = ~np.isfinite(whole["position"]).all(-1) & (whole["status"] == 0)
    rates: dict[str, Any] = {field: whole.get(field) for field in ("velocity", "angular_velocity", *LATER_COLUMNS)}
    return Track(
        position=whole["position"],
        moment=whole.get("moment", np.full_like(whole["position"], np.nan)),
        covariance=covariance,
        chi_square=whole["chi_square"][:, 0] if "chi_square" in whole else None,
        dof=None,
        status=whole["status"] | lost * np.int32(Status.TOO_FEW_CHANNELS),
        times=whole["times"],
        **rates,
    )
