"""Tables with a row for each sensor, and not for each frame."""

from typing import NamedTuple

import numpy as np

from mptjax._core.errors import InputError
from mptjax.io.columns import find, index_names, key, sensor_spellings
from mptjax.io.table import Batch, Table, as_text
from mptjax.rig.rig import Rig

_ID_NAMES = ("sensor", "sensor id", "sensor name", "id", "channel", "name")


class LongForm(NamedTuple):
    """The column that names each row's sensor, and those of its readings."""

    id_column: int
    columns: list[int]

    @classmethod
    def of(cls, table: Table, rig: Rig) -> "LongForm | None":
        index = index_names(table)
        ids = [index[key(name)] for name in _ID_NAMES if key(name) in index]
        if not ids or len(ids[0]) > 1:
            return None
        axes = [find(table, index, [a, f"b{a}", f"field {a}", f"mag {a}"], a) for a in "xyz"[: max(rig.counts)]]
        return None if None in axes else cls(ids[0][0], [column for column in axes if column is not None])

    def sensors(self, table: Table, rig: Rig, batch: Batch) -> np.ndarray:
        """The index of each row's sensor."""
        known = {key(spelling): i for i, name in enumerate(rig.names) for spelling in sensor_spellings(name)}
        known |= {key(name): i for i, name in enumerate(rig.names)}
        text = as_text(batch.columns[self.id_column]).fill_null("")
        labels, which = np.unique(text.to_numpy(False).astype(str), return_inverse=True)
        sensors = np.array([known.get(key(label.removesuffix(".0")), -1) for label in labels])[which]
        if len(bad := np.flatnonzero(sensors < 0)):
            place, label = table.place(self.id_column, batch.rows[bad[0]]), str(labels[which[bad[0]]])
            raise InputError(f"{place}: the rig has no sensor {label[:60]!r}; its first is named {rig.names[0]!r}")
        return sensors

    def frames(
        self, table: Table, rig: Rig, times: np.ndarray, values: np.ndarray, sensors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The first row of each frame, and the readings (frames, channels), from the `values` of every row."""
        if absent := sorted(set(range(rig.sensors)) - set(np.unique(sensors))):
            raise InputError(f"{table.place(self.id_column)}: no row is for sensor {rig.names[absent[0]]}")
        frame = _frame_numbers(times, sensors)
        readings = np.full((frame.max() + 1, rig.sensors, values.shape[1]), np.nan, values.dtype)
        readings[frame, sensors] = values
        slots = np.arange(values.shape[1]) < np.array(rig.counts)[:, None]
        return np.unique(frame, return_index=True)[1], readings[:, slots]


def _frame_numbers(times: np.ndarray, sensors: np.ndarray) -> np.ndarray:
    """Rows that share a time are a frame. If they share none, a frame ends where a sensor comes round again."""
    instants, frame = np.unique(times, return_inverse=True)
    distinct = len(np.unique(frame * (sensors.max() + 1) + sensors)) == len(times)
    if distinct and len(instants) <= 0.75 * len(times):
        return frame
    seen: set[int] = set()
    starts = np.zeros(len(sensors), int)
    for row, sensor in enumerate(sensors.tolist()):
        if sensor in seen:
            starts[row], seen = 1, set()
        seen.add(sensor)
    return np.cumsum(starts)
