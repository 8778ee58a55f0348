"""`diagnose`: everything that looks wrong with a recording, by name."""

from typing import Any

import numpy as np

from mptjax._core.errors import InputError
from mptjax._core.wording import in_units
from mptjax.conditions.sampling import sample_frames
from mptjax.conditions.shape import MAGNETISATION
from mptjax.pipelines.locate import locate
from mptjax.results import Fault, Poses, Status
from mptjax.rig.rig import Rig, checked_readings

HUGE = 0.15
"""The side (m) of a magnet too large to be handled, in any rig."""
LARGEST, SMALLEST, FAINTEST = 0.45, 0.55e-3, 0.02
"""A magnet's side is implausible beyond the first share of its distance from a sensor, or under both the second (m)
and the third share: hardly any is made so small, and it could not be seen from so far.
"""
SAMPLE, RUN = 2048, 16
MISSTATED = 0.1
"""How far a stated strength may be from the fitted one. Magnets of one batch differ by a few per cent."""


def diagnose(rig: Rig, readings: Any) -> tuple[Fault, ...]:
    """The faults of one recording: those that `locate` leaves out, clipped channels and an implausible strength."""
    values = np.asarray(checked_readings(rig, readings))
    if values.ndim != 2:
        raise InputError(f"readings must have shape (frames, channels), got {values.shape}")
    return all_faults(rig, values, _of_sample(rig, values, SAMPLE))


def _of_sample(rig: Rig, readings: np.ndarray, size: int) -> Poses:
    """The fits of some frames, in runs long enough to show what a disturbance explains."""
    return locate(rig, sample_frames(readings[None], min(len(readings), size), RUN)[0][0])


def all_faults(rig: Rig, readings: np.ndarray, result: Poses) -> tuple[Fault, ...]:
    """The faults of the `result` for these readings, and those for which no channel is left out."""
    clipped: Any = np.zeros(rig.channels, bool)
    if np.isfinite(rig.range).any():
        clipped = (abs(readings) >= np.asarray(rig.limit)).any(0)
    faults = [*result.faults, *(Fault("clipped", (rig.channel_names[c],)) for c in np.flatnonzero(clipped))]
    return tuple(dict.fromkeys(faults + _strength_faults(rig, readings, result)))


def _strength_faults(rig: Rig, readings: np.ndarray, result: Poses) -> list[Fault]:
    if rig.moment is not None:
        if np.mean(result.ok) > 0.5 or rig.channels < rig.instrument(float).source.unknowns:
            return []
        result = _of_sample(rig.replace(moment=None, noise=None), readings, SAMPLE // 8)
    result = result.each_magnet()[0]
    doubt = Status.TOO_FEW_CHANNELS | Status.AMBIGUOUS
    usable = np.flatnonzero(
        (np.asarray(result.status) & doubt.value == 0) & np.isfinite(np.asarray(result.position)[:, 0])
    )
    if not len(usable := usable[:: max(1, len(usable) // 256)]):
        return []
    strength = np.median(np.linalg.norm(result.moment[usable], axis=-1))
    distance = np.median(np.linalg.norm(result.position[usable, None] - np.asarray(rig.positions), axis=-1).min(-1))
    side = (strength / MAGNETISATION) ** (1 / 3)
    slip = ": are the lengths mm, given as m?" * bool(side > HUGE)
    if rig.moment is not None:
        cause = f"but the rig says {float(rig.moment):.3g}" if abs(np.log(strength / rig.moment)) > MISSTATED else ""
    else:
        cause = f"as of a {in_units(side, 'm')} magnet {in_units(distance, 'm')} from the nearest sensor"
        cause = cause if side > min(LARGEST * distance, HUGE) or side < min(SMALLEST, FAINTEST * distance) else ""
    return [Fault("implausible strength", (), f"{strength:.3g} A·m², {cause}; check the units{slip}")] if cause else []
