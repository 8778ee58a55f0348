"""Surveying recordings with their faulty channels left out."""

import warnings
from typing import NamedTuple

import numpy as np

from mptjax.arrays import Numeric, is_traced
from mptjax.faults.naming import erratic, lasting, lifeless
from mptjax.faults.trials import FEWEST_SPARE, Bench
from mptjax.results import Fault, Status
from mptjax.rig.rig import Rig
from mptjax.solve.model import Model
from mptjax.solve.verdict import Rows
from mptjax.survey.sampling import Recordings, nominal_noise, sample_frames
from mptjax.survey.survey import FEWEST, Survey, survey

SAMPLE = 256
SUSPECTS = 16
"""The most sensors that are left out in turn, those with the worst residuals first."""
ERRATIC_SHARE = 0.02
"""A channel that is far off in fewer of its frames than this has spikes, not a fault."""


class Screened(NamedTuple):
    """The `readings` with NaN for the faulty ones, the survey of the rest, and the faults."""

    readings: Numeric
    survey: Survey
    faults: tuple[Fault, ...]


def can_screen(rig: Rig, model: Model, readings: Recordings) -> bool:
    """Whether the readings are concrete, and have the frames and channels to check one sensor against the rest."""
    enough = rig.channels >= model.unknowns + max(rig.counts) + FEWEST_SPARE and readings.shape[1] > 2 * FEWEST
    return enough and not is_traced(model, readings)


def screened(
    rig: Rig, model: Model, readings: Recordings, block: int, spare: int = 4096, strength: bool = False
) -> Screened:
    """`survey`, and a closer look at each recording in which some channel disagrees with the others."""
    checkable = can_screen(rig, model, readings)
    found = survey(model, readings, rig.background, block, spare, strength or checkable)
    faults: list[Fault] = []
    if not checkable or not found.suspect.any():
        return Screened(readings, found, ())
    cleaned = np.array(readings)
    with np.errstate(all="ignore"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "All-NaN", RuntimeWarning)
        for index in np.flatnonzero(found.suspect):
            faults += [fault._replace(recording=int(index)) for fault in _clean(rig, model, cleaned[index], block)]
    if not faults:
        return Screened(readings, found, ())
    return Screened(cleaned, survey(model, cleaned, rig.background, block, spare, strength), tuple(faults))


def _clean(rig: Rig, model: Model, readings: np.ndarray, block: int) -> list[Fault]:
    """Blank the faulty readings of one recording in place, and return the faults."""
    sample = sample_frames(readings[None], min(SAMPLE, len(readings)))[0][0]
    if (sample := sample[~np.isnan(sample).all(1)]).shape[0] <= FEWEST:
        return []

    def bench(frames: np.ndarray, omitted: np.ndarray) -> Bench:
        found = survey(model, np.where(omitted, np.nan, frames)[None], rig.background, block)
        return Bench(rig, model, frames, found.each_frame(len(frames)), block)

    flat = lifeless(rig, sample)
    omitted = np.isin(np.arange(rig.channels), list(flat))
    omitted = _worst_sensors(bench(sample, omitted), omitted)
    trial = bench(sample, omitted)
    fit = Rows(*(field[0] for field in trial.fit(omitted[None, None])))
    if (sound := fit.status & Status.POOR_FIT.value + Status.TOO_FEW_CHANNELS.value == 0).mean() < 0.5:
        # The rest of the rig does not agree with itself either, so it cannot accuse a channel.
        readings[:, list(flat)] = np.nan
        return list(flat.values())
    expected = trial.predict(fit)
    off = ((abs(sample - expected.readings) > expected.limit) & (abs(sample) < np.asarray(rig.limit)))[sound]
    # A coarse channel may rightly stay at one value while the magnet rests.
    flat = {channel: fault for channel, fault in flat.items() if fault.kind != "stuck" or off[:, channel].any()}
    bad = omitted & (off.mean(0) > 0.25) & ~np.isin(np.arange(rig.channels), list(flat))
    faults = list(flat.values()) + lasting(rig, sample[sound], type(expected)(*(a[sound] for a in expected)), bad)
    named = {name for fault in faults for name in fault.channels}
    bad |= np.isin(rig.channel_names, list(named)) | np.isin(np.array(rig.names)[rig.sensor_of_channel], list(named))
    readings[:, bad] = sample[:, bad] = np.nan

    wrong = trial.far_off(
        np.union1d(_suspects(trial, expected.readings, expected.limit), rig.sensor_of_channel[omitted])
    )
    unsteady = np.flatnonzero(wrong.sum(0) >= max(3, ERRATIC_SHARE * len(sample)))
    if len(unsteady):
        faults += [erratic(rig, sample, wrong[:, channel], channel) for channel in unsteady]
        whole = bench(readings, np.isin(np.arange(rig.channels), unsteady) & (len(unsteady) <= 3))
        readings[whole.far_off(np.unique(rig.sensor_of_channel[wrong.any(0)]))] = np.nan
        if len(unsteady) <= 3 and rig.channels - bad.sum() - len(unsteady) >= 2 * model.unknowns:
            readings[:, unsteady] = np.nan  # a reading that is only a little off passes every test of its frame
    return faults


def _suspects(bench: Bench, expected: np.ndarray, limit: np.ndarray) -> np.ndarray:
    excess = np.nan_to_num(np.log1p(abs(bench.readings - expected) / limit)).mean(0)
    return np.argsort(-np.bincount(bench.rig.sensor_of_channel, excess))[:SUSPECTS]


def _worst_sensors(bench: Bench, omitted: np.ndarray) -> np.ndarray:
    """`omitted`, and the channels of up to three more sensors without which the rest fit far better."""
    rig, model = bench.rig, bench.model
    # The surveyed noise has absorbed the fault, so a plain guess serves better. No fit counts as too poor to keep.
    noise = nominal_noise(model, bench.readings[None], bench.conditions.background) * np.array(
        [1, 1, 1e4], bench.readings.dtype
    )
    bench = bench._replace(conditions=bench.conditions._replace(noise=noise[:, None].astype(model.length.dtype)))

    def misfit(fits: Rows) -> np.ndarray:
        return np.log(np.nan_to_num(fits.chi_square / np.maximum(fits.dof, 1), nan=1.0) + 1e-6).mean(-1)

    fits = bench.fit(omitted[None, None])
    fit, path = Rows(*(field[0] for field in fits)), [(float(misfit(fits)[0]), omitted)]
    while len(path) <= 3 and (~omitted).sum() - max(rig.counts) >= model.unknowns + FEWEST_SPARE:
        expected = bench.predict(fit)
        trials = omitted | bench.of_sensors(
            _suspects(bench, np.where(omitted, np.nan, expected.readings), expected.limit)
        )
        fits = bench.fit(trials)
        best = misfit(fits).argmin()
        fit, omitted = Rows(*(field[best] for field in fits)), trials[best, 0]
        path.append((float(misfit(fits)[best]), omitted))
    return min(((value + 0.15 * depth, depth, mask) for depth, (value, mask) in enumerate(path)), key=lambda p: p[:2])[
        2
    ]
