"""A recording in parts, as it is read and solved."""

from typing import Any, NamedTuple

import numpy as np


class Part(NamedTuple):
    """Some frames of a recording, with their rows in the file and the share of the file read so far."""

    times: np.ndarray
    readings: Any
    rows: np.ndarray
    progress: float

    @classmethod
    def joined(cls, parts: list["Part"]) -> "Part":
        if len(parts) == 1:
            return parts[0]
        times, readings, rows = (np.concatenate([part[field] for part in parts]) for field in range(3))
        return cls(times, readings, rows, parts[-1].progress)

    def sliced(self, frames: slice) -> "Part":
        return Part(self.times[frames], self.readings[frames], self.rows[frames], self.progress)
