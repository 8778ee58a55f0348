"""`calibrate`: each sensor's position, gains and offsets, and the magnet's strength."""

from typing import Any, NamedTuple

import numpy as np

from mptjax._core.arrays import as_precision
from mptjax._core.checks import as_vectors
from mptjax._core.errors import InputError
from mptjax.calibration.adjustment import Adjusted, Observations, adjust, packed, unpacked
from mptjax.conditions.faults.naming import lifeless
from mptjax.pipelines.diagnose import diagnose
from mptjax.pipelines.locate import locate
from mptjax.results import Fault, Status
from mptjax.rig.rig import Rig, checked_readings

MAX_CALIBRATED = 256
MOST_READINGS = 250_000
"""Frames are thinned evenly to about this many readings; more would not change the result."""
WIRING = ("flipped", "axes swapped", "cables swapped")
FEWEST_FRAMES, FEWEST_SPARE = 10, 3
"""What calibration needs: usable frames and, with no reference, spare channels in each."""
DRAWING = 0.03
"""How far a sensor may be from its drawing, as a share of the typical distance to the magnet."""
MISSTATED = 0.5
"""A stated strength this far from the fits', in its logarithm, is a slip of the pen or of a unit."""
UNDETERMINED = 0.75
"""A value that keeps this share of its prior's spread is not determined by the data."""


class Priors(NamedTuple):
    """How far the true rig may be from its drawing, as standard deviations.

    `position` is in m (by default 3% of the typical distance to the magnet), `gain` is a share of each axis (or an
    angle), `offset` is in T, and `strength` is a share of the rig's, if it gives one.
    """

    position: float | None = None
    gain: float = 0.05
    offset: float = 1e-4
    strength: float = 0.05


class Calibration(NamedTuple):
    """The calibrated `rig`, or the given one if calibrating did not make it better on held-out frames.

    `before` and `after` are medians over those frames: the position error (m) with a reference, and without one
    the RMS residual (T). `scale_error` is the relative standard error of the rig's size. `undetermined` names the
    values that the data could hardly tell, and that therefore stay near the drawing.
    """

    rig: Rig
    improved: bool
    before: float
    after: float
    unit: str
    held_out: int
    scale_error: float
    undetermined: tuple[str, ...]
    faults: tuple[Fault, ...]


def calibrate(
    rig: Rig, readings: Any, reference: tuple[Any, Any] | None = None, *, priors: Priors = Priors()
) -> Calibration:
    """Fit the rig, as drawn, to `readings` (T) of one magnet in many poses.

    `reference` is the true position (m) and moment of each frame, (..., 3), with NaN where it is not known; only the
    moment's direction is used. With no reference, wave and turn the magnet all through the volume: the readings
    then fix the rig's shape, and the drawn positions its frame and scale. Miswired channels are named, not fitted.
    """
    rig = as_precision(rig, float)
    values, poses = _frames(rig, readings, reference)
    faults = lifeless(rig, values)
    values[:, list(faults)] = np.nan
    held = (np.arange(len(values)) * min(len(values), 25) // len(values)) % 5 == 2
    fitted, result = _fit(rig, values[~held], poses[~held], priors)
    # Drawn axes with fitted offsets show a wiring fault, which the fitted axes would hide.
    wiring = [
        f for f in diagnose(rig.replace(offset=fitted.offset, noise=None, moment=None), values) if f.kind in WIRING
    ]
    if wiring:
        names = [name for fault in wiring for name in fault.channels]
        values[:, np.isin(rig.channel_names, names) | np.isin(rig.names, names)[rig.sensor_of_channel]] = np.nan
        fitted, result = _fit(rig, values[~held], poses[~held], priors)
    final, result = _fit(rig, values, poses, priors, result.values)
    before, after, check = (_error(candidate, values[held], poses[held]) for candidate in (rig, fitted, final))
    improved = bool(max(after, check) < before)
    others = [fault for fault in diagnose(final, values) if fault.kind != "dead"]
    return Calibration(
        final if improved else rig,
        improved,
        before,
        after,
        "T" if reference is None else "m",
        int(held.sum()),
        _scale_error(rig, result.covariance),
        _undetermined(
            rig, np.sqrt(abs(np.diag(result.covariance))) / _prior(rig, result.seen.position, priors, 1.0)[1]
        ),
        (*faults.values(), *wiring, *others),
    )


def _frames(rig: Rig, readings: Any, reference: tuple[Any, Any] | None) -> tuple[np.ndarray, np.ndarray]:
    """The usable readings, and their reference poses (frames, 6) or NaN."""
    values = np.array(checked_readings(rig, readings), float)
    size = rig.instrument(float).source.unknowns
    poses = np.full((*values.shape[:-1], size), np.nan)
    if rig.sensors > MAX_CALIBRATED:
        raise InputError(f"the rig has {rig.sensors} sensors; calibration takes {MAX_CALIBRATED} at most")
    if reference is not None:
        given = [as_vectors(part, "the reference") for part in reference]
        if len(given) != 2 or any(part.shape[:-1] != values.shape[:-1] for part in given):
            raise InputError(f"the reference must be a position and a moment, each {(*values.shape[:-1], 3)}")
        poses = np.concatenate(given, -1).astype(float)
    elif rig.channels < size + FEWEST_SPARE:
        raise InputError(
            f"with {rig.channels} channels, calibration needs reference poses; "
            f"without them it takes {size + FEWEST_SPARE} or more"
        )
    values, poses = values.reshape(-1, rig.channels), poses.reshape(-1, size)
    values[~(abs(values) < rig.limit)] = np.nan
    usable = ((abs(values) > 0).sum(1) >= min(rig.channels, size)) & (
        np.isfinite(poses[:, :3]).all(1) | (reference is None)
    )
    if usable.sum() < FEWEST_FRAMES:
        raise InputError(f"calibration needs at least {FEWEST_FRAMES} usable frames, and there are {usable.sum()}")
    chosen = np.flatnonzero(usable)[:: -(-usable.sum() // max(MOST_READINGS // rig.channels, 500))]
    return values[chosen], poses[chosen]


def _loosely(rig: Rig) -> Rig:
    return rig.replace(noise=None, moment=None, background="none")


def _prior(rig: Rig, position: np.ndarray, priors: Priors, strength: float) -> tuple[np.ndarray, np.ndarray]:
    distance = np.median(np.linalg.norm(position[:, None] - rig.positions, axis=-1))
    spread = packed(
        np.full((rig.sensors, 3), priors.position or DRAWING * distance),
        priors.gain * np.repeat(np.linalg.norm(rig.axes, axis=1), 3),
        np.full(rig.channels, priors.offset),
        10.0 if rig.moment is None else priors.strength,
    )
    expected = strength if rig.moment is None or abs(np.log(rig.moment / strength)) > MISSTATED else rig.moment
    return packed(rig.positions, rig.axes, rig.offset, np.log(expected)), spread


def _with_values(rig: Rig, values: np.ndarray) -> Rig:
    positions, axes, offset, log_strength = unpacked(rig, values)
    return rig.replace(positions=positions, axes=axes, offset=offset, moment=np.exp(log_strength))


def _observations(rig: Rig, values: np.ndarray, poses: np.ndarray) -> tuple[Observations, float]:
    """The reference where there is one and the rig's own fit elsewhere, and the fits' median strength."""
    fit = locate(_loosely(rig), values)
    placed, turned = (
        np.isfinite(poses[:, :3]).all(1, keepdims=True),
        np.linalg.norm(poses[:, 3:], axis=1, keepdims=True) > 0,
    )
    position, moment = np.where(placed, poses[:, :3], fit.position), np.where(turned, poses[:, 3:], fit.moment)
    usable = np.isfinite(position + moment).all(1) & (placed[:, 0] | (fit.status & Status.AMBIGUOUS.value == 0))
    if usable.sum() < 8:
        raise InputError(
            "the magnet was not found in the recording, so there is nothing to calibrate with; check the rig's units"
        )
    free = np.hstack([np.repeat(~placed, 3, 1), np.repeat(~turned, 2, 1)])
    seen = Observations(values, position, moment / np.linalg.norm(moment, axis=1, keepdims=True), free)
    return Observations(*(a[usable] for a in seen)), float(np.nanmedian(np.linalg.norm(fit.moment, axis=1)))


def _fit(
    rig: Rig, values: np.ndarray, poses: np.ndarray, priors: Priors, start: np.ndarray | None = None
) -> tuple[Rig, Adjusted]:
    if start is None:
        # A magnet that is turned all ways averages to no field, which shows offsets that would swamp it.
        middle = np.ma.median(np.ma.masked_invalid(values), 0).filled(np.nan)
        middle = np.where(np.isnan(middle), rig.offset, middle)
        current = min(
            (rig, rig.replace(offset=middle)), key=lambda trial: _residual(trial, values[:: max(1, len(values) // 200)])
        )
    else:
        current = _with_values(rig, start)
    # Frames that the drawn rig puts in a wrong place are found again with a better one.
    for iterations in (12, 25) if start is None else (25,):
        seen, strength = _observations(current, values, poses)
        prior, spread = _prior(rig, seen.position, priors, strength)
        result = adjust(
            rig,
            prior,
            spread,
            packed(current.positions, current.axes, current.offset, np.log(strength)),
            seen,
            iterations,
        )
        current = _with_values(rig, result.values)
    return current, result


def _residual(rig: Rig, values: np.ndarray) -> float:
    fit = locate(_loosely(rig), values)
    left = np.ma.masked_invalid(values - np.asarray(rig.measure(fit.position, fit.moment)))
    return float(np.ma.median(np.sqrt((left**2).mean(1))))


def _error(rig: Rig, values: np.ndarray, poses: np.ndarray) -> float:
    if np.isnan(poses[:, 0]).all():
        return _residual(rig, values)
    distance = np.linalg.norm(locate(rig.replace(noise=None), values).position - poses[:, :3], axis=1)
    return float(np.median(np.nan_to_num(distance, nan=np.inf)))


def _scale_error(rig: Rig, covariance: np.ndarray) -> float:
    arms = (rig.positions - rig.positions.mean(0)).ravel()
    return float(np.sqrt(abs(arms @ covariance[: len(arms), : len(arms)] @ arms)) / (arms @ arms))


def _undetermined(rig: Rig, remaining: np.ndarray) -> tuple[str, ...]:
    """The values that keep most of their prior's spread."""
    positions, axes, offset, _ = unpacked(rig, remaining)
    groups = (
        ("position", np.arange(rig.sensors), positions.max(1)),
        ("gains", rig.sensor_of_channel, axes.max(1)),
        ("offsets", rig.sensor_of_channel, offset),
    )
    return tuple(
        f"{rig.names[s]} {what}" for what, sensor, share in groups for s in np.unique(sensor[share > UNDETERMINED])
    )
