"""What can be wrong with a frame, and with a recording."""

import enum
from typing import NamedTuple

import numpy as np

from mptjax._core.arrays import Numeric


class Status(enum.IntFlag):
    """The bits of a frame's `status`. A frame with none set is `ok`."""

    TOO_FEW_CHANNELS = 1
    NOT_CONVERGED = 2
    POOR_FIT = 4
    AMBIGUOUS = 8
    OUTSIDE_VOLUME = 16
    INTERPOLATED = 32
    BAD_TIME = 64
    REPEATED = 128
    ABSENT = 256
    LEARNING = 512


STATUS_NAMES = ["|".join(str(flag.name) for flag in Status(bits)) or "ok" for bits in range(1 << len(Status))]
"""The text of each status in a table, indexed by its bits."""


def flag(condition: Numeric, bit: int) -> Numeric:
    """`bit` where `condition` holds, as int32."""
    return condition * np.int32(int(bit))


class Finding(NamedTuple):
    """Something that the readings of that `recording` of a batch show, of this `kind`, and a sentence on it."""

    kind: str
    text: str
    recording: int = 0

    def __str__(self) -> str:
        return self.text


class Fault(NamedTuple):
    """Something wrong with the named `channels` (or sensors), in that `recording` of a batch.

    `kind` is "dead", "stuck", "clipped", "far off", "flipped", "axes swapped", "cables swapped",
    "unsigned counts" or "implausible strength".
    """

    kind: str
    channels: tuple[str, ...]
    detail: str = ""
    recording: int = 0

    def __str__(self) -> str:
        return f"{self.kind}: {' and '.join(self.channels)}{self.detail}"
