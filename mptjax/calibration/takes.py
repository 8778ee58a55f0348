"""The recordings that a calibration is given, and the frames that it uses of them."""

from typing import Any, NamedTuple

import numpy as np

from mptjax._core.arrays import unit
from mptjax._core.checks import as_vectors
from mptjax._core.errors import InputError
from mptjax.calibration.reference import interpolated
from mptjax.conditions.clock import checked_times, in_order
from mptjax.rig.rig import Rig, checked_readings

MOST_READINGS = 250_000
"""Frames are thinned evenly to about this many readings; more would not change the result."""
FEWEST_FRAMES = 10


class Take(NamedTuple):
    """One recording: `readings` (frames, channels), reference `poses` (frames, 6) and `times` (s), NaN if not known.

    The reference is `lag` seconds late: it shows each pose that long after the readings do.
    """

    readings: np.ndarray
    poses: np.ndarray
    times: np.ndarray
    lag: float = 0.0

    @property
    def timed(self) -> np.ndarray:
        """The frames whose times can be used."""
        return np.flatnonzero(in_order(self.times[None])[0])

    def reference(self) -> tuple[np.ndarray, np.ndarray]:
        """Each frame's position and direction, allowing for the lag, and their rates of change or zero."""
        poses, timed = np.hstack([self.poses[:, :3], unit(self.poses[:, 3:])]), self.timed
        if self.lag:
            poses = interpolated(self.times[timed], poses[timed], self.times + self.lag)
        rates = np.zeros_like(poses)
        if len(timed) > 2:
            rates[timed] = np.nan_to_num(np.gradient(poses[timed], self.times[timed], axis=0))
        return poses, rates


class Frames(NamedTuple):
    """Frames of all takes. `rates` (frames, takes, 6) are zero for all but a frame's own take."""

    readings: np.ndarray
    poses: np.ndarray
    rates: np.ndarray


def takes_of(rig: Rig, readings: Any, reference: tuple[Any, Any] | None, times: Any) -> list[Take]:
    """One take for each recording of `readings` (..., frames, channels). Without times, all are one."""
    values = np.array(checked_readings(rig, readings), float)
    shape = values.shape[:-1]
    poses = np.full((*shape, rig.instrument(float).source.unknowns), np.nan)
    if reference is not None:
        given = [as_vectors(part, "the reference") for part in reference]
        if len(given) != 2 or any(part.shape[:-1] != shape for part in given):
            raise InputError(f"the reference must be a position and a moment, each {(*shape, 3)}")
        poses = np.concatenate(given, -1).astype(float)
    clock = np.broadcast_to(np.nan if times is None else checked_times(times, shape), shape)
    frames = clock.size if times is None else shape[-1]
    parts = (part.reshape(-1, frames, *part.shape[len(shape) :]) for part in (values, poses, clock))
    return [Take(*take) for take in zip(*parts, strict=True)]


def frames_of(rig: Rig, takes: list[Take], referenced: bool) -> Frames:
    """The usable frames, thinned. Clipped readings are NaN."""
    values = np.concatenate([take.readings for take in takes])
    poses, rates = map(np.concatenate, zip(*(take.reference() for take in takes), strict=True))
    values[~(abs(values) < rig.limit)] = np.nan
    usable = (abs(values) > 0).sum(1) >= min(rig.channels, poses.shape[1])
    usable &= np.isfinite(poses[:, :3]).all(1) | (not referenced)
    if usable.sum() < FEWEST_FRAMES:
        raise InputError(f"calibration needs at least {FEWEST_FRAMES} usable frames, and there are {usable.sum()}")
    chosen = np.flatnonzero(usable)[:: -(-usable.sum() // max(MOST_READINGS // rig.channels, 500))]
    owner = np.repeat(np.arange(len(takes)), [len(take.times) for take in takes])[chosen]
    own = owner[:, None] == np.arange(len(takes) * referenced)
    return Frames(values[chosen], poses[chosen], own[..., None] * rates[chosen, None])
