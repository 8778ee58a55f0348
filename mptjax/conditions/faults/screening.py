"""Finding the faulty readings of a recording."""

import dataclasses

import numpy as np

from mptjax._core.arrays import is_traced
from mptjax._core.statistics import rows_of
from mptjax.conditions.faults.naming import erratic, lasting, lifeless
from mptjax.conditions.faults.trials import FEWEST_SPARE, Bench, Prediction
from mptjax.conditions.sampling import Recordings, nominal_noise, sample_frames
from mptjax.conditions.survey import FEWEST, Surveyor
from mptjax.results import Fault, Status
from mptjax.rig.rig import Rig
from mptjax.solve.model import Model
from mptjax.solve.verdict import Rows

SAMPLE = 256
SUSPECTS = 16
"""The most sensors that are left out in turn, those with the worst residuals first."""
MOST_SENSORS = 3
"""The most sensors that are found to be wrong at once, and the most erratic channels that are left out whole."""
SENSOR_PRICE = 0.15
"""How far the mean log chi-square must fall for a sensor to be left out."""
LASTING_SHARE, ERRATIC_SHARE = 0.25, 0.02
"""A channel that is far off in the first share of its frames is wrong throughout; under the second, it has spikes."""
MOVING = 30.0
"""Channels that span this many of their smallest steps move too much for another to stay still by chance."""


def can_screen(rig: Rig, model: Model, readings: Recordings) -> bool:
    """Whether the readings are concrete, and have the frames and channels to check one sensor against the rest."""
    enough = rig.channels >= model.unknowns + max(rig.counts) + FEWEST_SPARE and readings.shape[1] > 2 * FEWEST
    return enough and not is_traced(model, readings)


def blank_faults(rig: Rig, surveyor: Surveyor, readings: np.ndarray) -> list[Fault]:
    """Blank the faulty readings of one recording in place, and return the faults."""
    if not can_screen(rig, surveyor.model, readings[None]):
        return _blank_lifeless(rig, surveyor.model, readings)
    # A stated noise cannot widen to take in the fault, which would then be forced into a background.
    model = dataclasses.replace(surveyor.model, noise_known=False)
    surveyor = dataclasses.replace(surveyor, model=model, path=False, start=None)
    sample = sample_frames(readings[None], min(SAMPLE, len(readings)))[0][0]
    if (sample := np.asarray(sample[~np.isnan(sample).all(1)])).shape[0] <= FEWEST:
        return []

    def bench(frames: np.ndarray, omitted: np.ndarray) -> Bench:
        conditions = surveyor.survey(np.where(omitted, np.nan, frames)[None]).conditions(*frames.shape)
        return Bench(rig, model, conditions.observed(model, frames[None]), surveyor.block)

    flat = lifeless(rig, sample)
    omitted = np.isin(np.arange(rig.channels), list(flat))
    omitted = _worst_sensors(bench(sample, omitted), omitted)
    trial = bench(sample, omitted)
    fit = rows_of(trial.fit(omitted[None, None]), 0)
    if (sound := np.asarray(fit.status & (Status.POOR_FIT | Status.TOO_FEW_CHANNELS).value == 0)).mean() < 0.5:
        # The rest of the rig does not agree with itself either, so it cannot accuse a channel.
        readings[:, list(flat)] = np.nan
        return list(flat.values())
    expected = trial.predict(fit)
    off = ((abs(sample - expected.readings) > expected.limit) & (abs(sample) < np.asarray(rig.limit)))[sound]
    # A coarse channel may rightly stay at one value while the magnet rests.
    flat = {channel: fault for channel, fault in flat.items() if fault.kind != "stuck" or off[:, channel].any()}
    bad = omitted & (off.mean(0) > LASTING_SHARE) & ~np.isin(np.arange(rig.channels), list(flat))
    faults = list(flat.values()) + lasting(rig, sample[sound], Prediction(*(a[sound] for a in expected)), bad)
    named = {name for fault in faults for name in fault.channels}
    bad |= np.isin(rig.channel_names, list(named)) | np.isin(np.array(rig.names)[rig.sensor_of_channel], list(named))
    readings[:, bad] = sample[:, bad] = np.nan

    wrong = trial.far_off(
        np.union1d(_suspects(trial, expected.readings, expected.limit), rig.sensor_of_channel[omitted])
    )
    unsteady = np.flatnonzero(wrong.sum(0) >= max(3, ERRATIC_SHARE * len(sample)))
    if len(unsteady):
        faults += [erratic(rig, sample, wrong[:, channel], channel) for channel in unsteady]
        few = len(unsteady) <= MOST_SENSORS
        whole = bench(readings, np.isin(np.arange(rig.channels), unsteady) & few)
        readings[whole.far_off(np.unique(rig.sensor_of_channel[wrong.any(0)]))] = np.nan
        if few and rig.channels - bad.sum() - len(unsteady) >= 2 * model.unknowns:
            readings[:, unsteady] = np.nan  # a reading that is only a little off passes every test of its frame
    return faults


def _blank_lifeless(rig: Rig, model: Model, readings: np.ndarray) -> list[Fault]:
    """What a rig that cannot spare a sensor can still see: a channel that stays as it is while the others move."""
    flat, ranges = lifeless(rig, readings), np.fmax.reduce(readings) - np.fmin.reduce(readings)
    steps = np.abs(np.diff(readings, axis=0))
    if rig.channels - len(flat) <= model.source.unknowns or np.median(np.nan_to_num(ranges)) < MOVING * steps[
        steps > 0
    ].min(initial=np.inf):
        return []
    readings[:, list(flat)] = np.nan
    return list(flat.values())


def _suspects(bench: Bench, expected: np.ndarray, limit: np.ndarray) -> np.ndarray:
    excess = np.nan_to_num(np.log1p(abs(bench.readings - expected) / limit)).mean(0)
    return np.argsort(-np.bincount(bench.rig.sensor_of_channel, excess))[:SUSPECTS]


def _worst_sensors(bench: Bench, omitted: np.ndarray) -> np.ndarray:
    """`omitted`, and the channels of a few more sensors without which the rest fit far better."""
    rig, model = bench.rig, bench.model
    # The surveyed noise has absorbed the fault, so a plain guess serves better.
    guess = nominal_noise(model, bench.observed.readings, bench.observed.disturbance)
    bench = bench._replace(observed=bench.observed.with_noise(guess).leniently())

    def misfit(fits: Rows) -> np.ndarray:
        return np.log(np.nan_to_num(fits.chi_square / np.maximum(fits.dof, 1), nan=1.0) + 1e-6).mean(-1)

    fits = bench.fit(omitted[None, None])
    fit, costs, masks = rows_of(fits, 0), [misfit(fits)[0]], [omitted]
    while len(masks) <= MOST_SENSORS and (~omitted).sum() - max(rig.counts) >= model.unknowns + FEWEST_SPARE:
        expected = bench.predict(fit)
        suspects = _suspects(bench, np.where(omitted, np.nan, expected.readings), expected.limit)
        trials = omitted | bench.of_sensors(suspects)
        fits = bench.fit(trials)
        best = misfit(fits).argmin()
        fit, omitted = rows_of(fits, best), trials[best, 0]
        costs.append(misfit(fits)[best] + SENSOR_PRICE * len(masks))
        masks.append(omitted)
    return masks[np.argmin(costs)]
