"""`calibrate`: each sensor's position, gains, offsets and delay, and the magnet's strength and shape."""

from typing import Any, NamedTuple

import jax
import numpy as np

from mptjax._core.arrays import as_precision
from mptjax._core.errors import InputError
from mptjax._core.statistics import rows_of
from mptjax._core.wording import in_units
from mptjax.calibration.adjustment import Adjusted, adjust
from mptjax.calibration.effects import roughly_aligned, shape_and_delays, undelayed
from mptjax.calibration.evaluation import check_moved, middle_of, observations, typical_error, typical_residual
from mptjax.calibration.takes import Frames, Take, frames_of, takes_of
from mptjax.calibration.unknowns import Priors, Unknowns, as_drawn_if_right, prior_of, scale_error, undetermined
from mptjax.conditions.faults.naming import lifeless
from mptjax.conditions.shape import described
from mptjax.pipelines.diagnose import diagnose
from mptjax.results import Fault, Finding
from mptjax.rig.rig import Rig, single

MAX_CALIBRATED = 256
WIRING = ("flipped", "axes swapped", "cables swapped")
FEWEST_SPARE = 3
"""With no reference, each frame needs so many channels beyond the pose's."""
LEEWAY, NO_LEEWAY = 1.0, 1e-12
"""The deviation of a marker's offset (m) or of a lag (s) that is free, and of one that is held at zero."""
ALIGNMENTS = 5
CLEAR = 4.0
"""An offset or a lag is believed beyond so many standard errors, if it also moves the magnet by more than the error
that is left. A marker that never turns looks like a shift of all sensors, so only the drawing can show it.
"""


class Calibration(NamedTuple):
    """The calibrated `rig`, or the given one if calibrating did not make it better on held-out frames.

    `before` and `after` are medians over those frames: the position error (m) with a reference, and without one
    the RMS residual (T). `scale_error` is the relative standard error of the rig's size. `undetermined` names the
    values that the data could hardly tell, and that therefore stay near the drawing.

    The reference's point is `marker` (m) along the moment from the magnet's centre, and the reference of each
    recording is `lags` (s) late. Each is zero unless it shows clearly. `findings` tells of them, the shape and delays.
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
    marker: float
    lags: tuple[float, ...]
    findings: tuple[Finding, ...]


def calibrate(
    rig: Rig, readings: Any, reference: tuple[Any, Any] | None = None, *, times: Any = None, priors: Priors = Priors()
) -> Calibration:
    """Fit the rig, as drawn, to `readings` (T) of one magnet in many poses.

    `reference` is the true position (m) and moment of each frame, (..., 3), with NaN where it is not known; only the
    moment's direction is used. With no reference, wave and turn the magnet all through the volume: the readings
    then fix the rig's shape, and the drawn positions its frame and scale. Miswired channels are named, not fitted.
    With `times` (s), the sensors' delays and the reference's lag are fitted too.
    """
    return calibrated(rig, takes_of(rig, readings, reference, times), reference is not None, priors)


def calibrated(rig: Rig, takes: list[Take], referenced: bool, priors: Priors = Priors()) -> Calibration:
    """`calibrate`, for recordings of any lengths. They are of one magnet, even if the rig is meant for several."""
    if rig.magnets is not None:
        found = calibrated(single(rig), takes, referenced, priors)
        moment = rig.moment if rig.magnets > 1 else found.rig.moment
        return found._replace(rig=found.rig.replace(magnets=rig.magnets, moment=moment))
    rig = as_precision(rig, float)
    _check_size(rig, referenced)
    check_moved(rig, frames := frames_of(rig, takes, referenced))
    faults = lifeless(rig, frames.readings)
    takes = _without(takes, list(faults))
    takes = [roughly_aligned(rig, take) for take in takes] if referenced else takes
    leeway = np.full((1 + len(takes)) * referenced, LEEWAY)

    def trained(start: Unknowns | None = None) -> tuple[Frames, np.ndarray, Adjusted]:
        """The fit to all but the `held` frames. It is linear in the lags, so it is repeated until they settle."""
        for left in reversed(range(ALIGNMENTS)):
            frames = frames_of(rig, takes, referenced)
            held = (np.arange(count := len(frames.poses)) * min(count, 25) // count) % 5 == 2
            result = _fit(rig, rows_of(frames, ~held), priors, leeway, start)
            start, steps = result.values, result.values.mismatch[1:]
            if (abs(steps) < CLEAR * result.errors.mismatch[1:]).all() or not left:
                break
            takes[:] = [take._replace(lag=take.lag + float(step)) for take, step in zip(takes, steps, strict=True)]
            start = start._replace(mismatch=np.append(start.mismatch[0], 0 * steps))
        return frames, held, result

    frames, held, result = trained()
    # Drawn axes with fitted offsets show a wiring fault, which the fitted axes would hide.
    drawn = rig.replace(offset=result.values.offset, noise=None, moment=None)
    if wiring := [fault for fault in diagnose(drawn, frames.readings) if fault.kind in WIRING]:
        names = [name for fault in wiring for name in fault.channels]
        takes = _without(takes, np.isin(rig.channel_names, names) | np.isin(rig.names, names)[rig.sensor_of_channel])
        frames, held, result = trained()

    start, shown = result.values, shape_and_delays(result.values.in_rig(rig), takes)
    if shown.source is not None:
        start = start._replace(log_size=np.log(np.concatenate(jax.tree.leaves(shown.source), dtype=float)))
    if (delays := shown).delay is not None:
        as_read = takes
        if rig.delay is None:  # the first fit has taken up some of their effect
            takes = [undelayed(start.in_rig(rig).replace(delay=np.asarray(shown.delay)[0]), take) for take in as_read]
            frames, held, result = trained(start)
            start, again = result.values, shape_and_delays(result.values.in_rig(rig), as_read)
            delays = shown if again.delay is None else again
            rig = rig.replace(delay=np.asarray(delays.delay, float)[0])
        pairs = zip(as_read, takes, strict=True)
        takes = [undelayed(start.in_rig(rig), take)._replace(lag=fitted.lag) for take, fitted in pairs]
    if referenced:
        whole = _believed(rig, takes, rows_of(frames, ~held), result)
        takes = [take._replace(lag=float(lag)) for take, lag in zip(takes, whole[1:], strict=True)]
        leeway, start = np.where(whole, LEEWAY, NO_LEEWAY), start._replace(mismatch=np.append(whole[0], 0 * whole[1:]))
    if referenced or shown.source is not None or shown.delay is not None:
        frames, held, result = trained(start)

    results = (result, result := _fit(rig, frames, priors, leeway, result.values))
    values = [as_drawn_if_right(rig, each.values, each.covariance) for each in results]
    (fitted, final), mismatch = (each.in_rig(rig) for each in values), values[1].mismatch * (leeway == LEEWAY)
    before, after, check = (typical_error(each, rows_of(frames, held), mismatch) for each in (rig, fitted, final))
    improved = bool(max(after, check) < before)
    marker, lags = float(mismatch[:1].sum()), tuple(t.lag + float(m) for t, m in zip(takes, mismatch[1:], strict=False))
    findings = [described(np.exp(values[1].log_size))] if improved and shown.source is not None else []
    findings += [finding for finding in delays.findings if finding.kind == "delays"]
    return Calibration(
        final if improved else rig,
        improved,
        before,
        after,
        "m" if referenced else "T",
        int(held.sum()),
        scale_error(rig, result.covariance),
        undetermined(rig, result.errors, result.spread),
        (*faults.values(), *wiring, *(fault for fault in diagnose(final, frames.readings) if fault.kind != "dead")),
        marker,
        lags,
        (*findings, *_on_reference(marker, lags)),
    )


def _check_size(rig: Rig, referenced: bool) -> None:
    if rig.sensors > MAX_CALIBRATED:
        raise InputError(f"the rig has {rig.sensors} sensors; calibration takes {MAX_CALIBRATED} at most")
    if not referenced and rig.channels < (needed := rig.instrument(float).source.unknowns + FEWEST_SPARE):
        raise InputError(
            f"with {rig.channels} channels, calibration needs reference poses; without them it takes {needed} or more"
        )


def _without(takes: list[Take], channels: Any) -> list[Take]:
    blank = np.zeros(takes[0].readings.shape[1])
    blank[channels] = np.nan
    return [take._replace(readings=take.readings + blank) for take in takes]


def _fit(rig: Rig, frames: Frames, priors: Priors, leeway: np.ndarray, start: Unknowns | None) -> Adjusted:
    rounds = (12, 25) if start is None else (25,)
    if start is None:
        some, trials = (
            frames.readings[:: max(1, len(frames.poses) // 200)],
            (rig.offset, middle_of(rig, frames.readings)),
        )
        best = min((rig.replace(offset=offset) for offset in trials), key=lambda trial: typical_residual(trial, some))
        start = Unknowns.of(best, 1.0, np.zeros(0), 0 * leeway)
    # Frames that the drawn rig puts in a wrong place are found again with a better one.
    for iterations in rounds:
        seen, strength = observations(start.in_rig(rig), frames)
        start = start._replace(log_strength=np.log([strength]))
        distance = float(np.median(np.linalg.norm(seen.position[:, None] - rig.positions, axis=-1)))
        mean, spread = prior_of(rig, priors, start, distance, leeway)
        result = adjust(rig, mean, spread, start, seen, iterations)
        start = result.values
    return result


def _believed(rig: Rig, takes: list[Take], frames: Frames, result: Adjusted) -> np.ndarray:
    """The marker's offset and each take's whole lag, with zero for those that do not show clearly."""
    whole = result.values.mismatch + np.array([0, *(take.lag for take in takes)])
    speeds = np.ma.masked_equal(np.linalg.norm(result.seen.nudges()[..., :3], axis=-1), 0).mean(0).filled(0)
    left = typical_error(result.values.in_rig(rig), frames, result.values.mismatch)
    return whole * ((abs(whole) > CLEAR * result.errors.mismatch) & (abs(whole) * speeds > left))


def _on_reference(marker: float, lags: tuple[float, ...]) -> list[Finding]:
    offset = f"the reference's point is {in_units(marker, 'm')} along the moment from the magnet's centre; allowed for"
    late = "the reference's clock is {} {} the recording's; allowed for"
    return [Finding("marker", offset)] * bool(marker) + [
        Finding("lag", late.format(in_units(abs(lag), "s"), "ahead of" if lag > 0 else "behind"), index)
        for index, lag in enumerate(lags)
        if lag
    ]
