"""What a rig makes of a calibration's frames, taken as it is: no term is sought that would hide its errors."""

import numpy as np

from mptjax._core.arrays import unit
from mptjax._core.errors import InputError
from mptjax.calibration.adjustment import Observations
from mptjax.calibration.takes import Frames
from mptjax.pipelines.conditions import conditions_of
from mptjax.pipelines.locate import locate
from mptjax.pipelines.recordings import Job
from mptjax.results import Fit, Status
from mptjax.rig.rig import Rig

FEWEST_FOUND = 8
STEADY, AT_REST, BY_CHANCE = 0.2, 0.01, 0.1
"""Readings that vary by under the first share of their size may be of a magnet at rest. They are, if its reference
moves by under the second (in rig sizes and radians), or if what varies is a magnet in under the third share of frames.
"""


def plain_fit(rig: Rig, readings: np.ndarray) -> Fit:
    return locate(rig, readings, conditions=conditions_of(Job.of(rig, readings), None, kinds=()).shaped(()))


def loose_fit(rig: Rig, readings: np.ndarray) -> Fit:
    """With no stated noise or strength, and no background: that is part of the offsets."""
    return plain_fit(rig.replace(noise=None, moment=None, background="none"), readings)


def middle_of(rig: Rig, readings: np.ndarray) -> np.ndarray:
    """Each channel's median. A magnet that is turned all ways averages to no field, so this shows large offsets."""
    middle = np.ma.median(np.ma.masked_invalid(readings), 0).filled(np.nan)
    return np.where(np.isnan(middle), rig.offset, middle)


def check_moved(rig: Rig, frames: Frames) -> None:
    middle, poses = middle_of(rig, frames.readings), np.ma.masked_invalid(frames.poses)
    if np.nanmean((frames.readings - middle) ** 2) > STEADY**2 * np.mean((middle - rig.offset) ** 2):
        return
    if poses.count():
        wander = poses.std(0).filled(0)
        moved = max(np.linalg.norm(wander[:3]) / rig.instrument(float).length, np.linalg.norm(wander[3:])) > AT_REST
    else:
        moved = np.mean(_found(loose_fit(rig.replace(offset=middle), frames.readings))) > BY_CHANCE
    if not moved:
        raise InputError(
            "the magnet never moved, or is not there, so its field cannot be told from the sensors' offsets; "
            "record while you move and turn it all through the volume"
        )


def _found(fit: Fit) -> np.ndarray:
    return np.asarray(fit.status & Status.AMBIGUOUS.value == 0)


def observations(rig: Rig, frames: Frames) -> tuple[Observations, float]:
    """The reference where there is one and the rig's own fit elsewhere, and the fits' median strength."""
    fit, poses = loose_fit(rig, frames.readings), frames.poses
    placed = np.isfinite(poses[:, :3]).all(1, keepdims=True)
    turned = np.linalg.norm(poses[:, 3:], axis=1, keepdims=True) > 0
    position, moment = np.where(placed, poses[:, :3], fit.position), np.where(turned, poses[:, 3:], fit.moment)
    usable = np.isfinite(position + moment).all(1) & (placed[:, 0] | _found(fit))
    if usable.sum() < FEWEST_FOUND:
        raise InputError(
            "the magnet was not found in the recording, so there is nothing to calibrate with; "
            "check that it moved through the volume, and the rig's units"
        )
    free = np.hstack([np.repeat(~placed, 3, 1), np.repeat(~turned, 2, 1)])
    seen = Observations(frames.readings, position, unit(moment), free, frames.rates)
    return Observations(*(a[usable] for a in seen)), float(np.nanmedian(np.linalg.norm(fit.moment, axis=1)))


def typical_residual(rig: Rig, readings: np.ndarray) -> float:
    fit = loose_fit(rig, readings)
    left = np.ma.masked_invalid(readings - np.asarray(rig.measure(fit.position, fit.moment)))
    return float(np.ma.median(np.sqrt((left**2).mean(1))))


def typical_error(rig: Rig, frames: Frames, mismatch: np.ndarray) -> float:
    """The median distance (m) from the reference, less its `mismatch`. With no reference, the residual (T)."""
    if not mismatch.size:
        return typical_residual(rig, frames.readings)
    fit, poses = plain_fit(rig.replace(noise=None), frames.readings), frames.poses
    direction = np.where(np.linalg.norm(poses[:, 3:], axis=1, keepdims=True) > 0, poses[:, 3:], unit(fit.moment))
    seen = Observations(frames.readings, poses[:, :3], direction, np.zeros(poses.shape, bool), frames.rates)
    return float(np.median(np.nan_to_num(np.linalg.norm(fit.position - seen.matched(mismatch)[0], axis=1), nan=np.inf)))
