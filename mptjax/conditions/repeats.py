"""Readings that merely repeat, as when a logger is faster than its sensors or has frozen. They are no measurements.

A quiet, coarsely quantised sensor repeats too while the magnet rests. Then most channels also stay as they are in the
frames that do change, and that tells how often chance alone would repeat them all.
"""

import numpy as np
from jaxtyping import Bool

from mptjax.conditions.sampling import Recordings
from mptjax.rig.rig import Rig

NEARBY = 6
"""How many changes on each side of a run of repeats show its chance."""
ODDS = 10.0
"""A repeat is no measurement if repeats are this many times as common as chance would make them."""
IMPOSSIBLE = 1e-9
"""The chance of a whole run below which it is none either, however rare repeats are."""
PROBES, COMMON = 64, 0.02
"""Single sensors are looked at if, in so many pairs of frames, one repeats in over this share."""


def may_repeat(rig: Rig, readings: Recordings) -> Bool[np.ndarray, " recordings"]:
    """A quick test for each recording: whether any whole row repeats, or some sensor often does."""
    values, frames = readings, readings.shape[1]
    some = np.unique(np.linspace(1, frames - 1, PROBES).astype(int))
    same = np.logical_and.reduceat(
        np.asarray(values[:, some] == values[:, some - 1]), np.cumsum((0, *rig.counts[:-1])), -1
    )
    found = (same.mean(1) > COMMON).any(-1)
    if not isinstance(values, np.ndarray):
        return found | np.asarray((~(abs(values[:, 1:] - values[:, :-1]) > 0)).all(-1).any(-1))
    recording, frame = np.nonzero(~(np.abs(values[:, 1:, 0] - values[:, :-1, 0]) > 0))
    for channel in range(1, rig.channels):
        if not len(frame):
            break
        still = ~(np.abs(values[recording, frame + 1, channel] - values[recording, frame, channel]) > 0)
        recording, frame = recording[still], frame[still]
    found[recording] = True
    return found


def repeats(rig: Rig, readings: np.ndarray) -> Bool[np.ndarray, "frames channels"]:
    """Which of one recording's readings only repeat the frame before."""
    live = (abs(readings) < np.asarray(rig.limit)) & (readings != 0).any(1, keepdims=True)
    compared, same = np.zeros((2, *readings.shape), bool)
    compared[1:] = live[1:] & live[:-1]
    same[1:] = compared[1:] & (readings[1:] == readings[:-1])
    rows = _held(same.sum(1), compared.sum(1))
    held = rows[:, None] & live
    for sensor in range(rig.sensors):
        own = rig.sensor_of_channel == sensor
        held[:, own] |= _held(same[:, own].sum(1), compared[:, own].sum(1) * ~rows)[:, None]
    return held


def _held(same: np.ndarray, compared: np.ndarray) -> np.ndarray:
    """The frames in which a group of channels is held, from how many of them stay the `same` of those `compared`."""
    repeated, changes = (compared > 0) & (same == compared), np.flatnonzero(same < compared)
    if not (repeated.any() and len(changes)):
        return np.zeros(len(same), bool)
    stayed, seen = (np.append(0, np.cumsum(count[changes])) for count in (same, compared))
    run = np.searchsorted(changes, np.flatnonzero(repeated))

    def share(first: np.ndarray, last: np.ndarray) -> np.ndarray:
        first, last = first.clip(0, len(changes)), last.clip(0, len(changes))
        return np.where(last > first, (stayed[last] - stayed[first] + 0.5) / (seen[last] - seen[first] + 1), 0)

    # The likelier side, because a magnet may come to rest, or start, at once.
    chance = np.maximum(share(run - NEARBY, run), share(run, run + NEARBY)) ** compared[repeated]
    common = repeated.sum() / (repeated.sum() + len(changes))
    repeated[repeated] = (ODDS * chance < common) | (
        (ODDS * chance < 1) & (chance ** np.bincount(run)[run] < IMPOSSIBLE)
    )
    return repeated
