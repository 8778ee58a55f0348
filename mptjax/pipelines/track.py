"""`track`: the whole trajectory at once."""

import dataclasses
import functools
import math

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from mptjax.arrays import Numeric, is_traced, namespace, working_dtype
from mptjax.blocks import block_size, returned_like
from mptjax.errors import InputError
from mptjax.faults.screening import screened
from mptjax.pipelines.chunks import in_chunks, longest_chunk
from mptjax.pipelines.recordings import as_recordings, findings
from mptjax.results import Track
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig, checked_readings
from mptjax.smooth.anchors import Anchors, from_branches, from_fits
from mptjax.smooth.branches import near_leaps
from mptjax.smooth.outcome import outcome
from mptjax.smooth.tiling import over_windows
from mptjax.smooth.timing import Timing, checked_times, timing
from mptjax.smooth.window import Smoothed, Windows, smooth_block
from mptjax.solve.fit import fit_recordings
from mptjax.solve.model import Model, model_of
from mptjax.solve.verdict import is_sparse
from mptjax.survey.survey import Survey


def track(
    rig: Rig,
    readings: Float[ArrayLike, "... frames channels"],
    times: Float[ArrayLike, "... frames"],
    *,
    noise: Noise | None = None,
    strength: float | None = None,
    smoothness: tuple[float, float] | None = None,
    max_gap: int = 50,
) -> Track:
    """The trajectory that best explains `readings` (T) taken at `times` (s), with velocities and standard errors.

    The noise, the magnet's strength and the smoothness come from the data, unless the rig or these options give them.
    A long recording is solved in the chunks that `track_file` would use, and each chunk has its own estimates.

    Args:
        noise: replaces the rig's.
        strength: in A·m²; replaces the rig's.
        smoothness: how far the velocity (m/s) and the angular velocity (rad/s) wander in one second, along each
            axis. Smaller is smoother. A fixed smoothness also rounds off collisions.
        max_gap: the most frames in a row without readings that are bridged. Longer gaps are left empty.
    """
    values = checked_readings(rig, readings)
    times = checked_times(times, values.shape[:-1])
    if noise is not None or strength is not None:
        rig = rig.replace(noise=noise or rig.noise, moment=rig.moment if strength is None else strength)
    solve = functools.partial(_in_one_piece, rig, smoothness=smoothness, max_gap=max_gap)
    if values.shape[-2] > longest_chunk(rig.channels) and not is_traced(rig, values, times):
        result = in_chunks(solve, np.asarray(values), times)
    else:
        result = solve(values, times)
    return dataclasses.replace(returned_like(result, readings), times=times)


def _in_one_piece(
    rig: Rig, readings: Numeric, times: Numeric, smoothness: tuple[float, float] | None, max_gap: int
) -> Track:
    shape, recordings = as_recordings(rig, readings)
    model = model_of(rig, working_dtype(recordings))
    if not is_traced(recordings):
        recordings = np.asarray(recordings, model.length.dtype)
    time = timing(times, len(recordings))
    block = block_size(math.prod(shape), rig.channels)
    steady = _steady(model, time, smoothness)

    with np.errstate(all="ignore"):
        recordings, found, faults = screened(
            rig, model, recordings, block, spare=min(4096, 4 * shape[-1]) * (not is_sparse(model))
        )
        if is_sparse(model):
            fits, (anchors, found) = None, from_branches(model, recordings, found, time, block)
        else:
            fits = fit_recordings(model, recordings, found.each_frame(shape[-1]), block)
            anchors = from_fits(model, fits)
        smoothed = _smooth(model, recordings, found, time, anchors, steady)
        if is_sparse(model) and model.volume is None:  # with one, few wrong solutions are left to follow
            doubtful = anchors.chosen.ambiguous | near_leaps(smoothed.pose[..., :3], time)
            anchors = anchors._replace(chosen=anchors.chosen._replace(ambiguous=doubtful))
        if fits is None and not is_traced(smoothed) and (lone := _lone(anchors, smoothed)).any():
            # With no neighbours to lean on, a frame that the common strength does not suit is best fitted freely.
            fits = fit_recordings(
                model, np.where(lone[..., None], recordings, np.nan), found.each_frame(shape[-1]), block
            )
            anchors = anchors._replace(present=lone)
        fields = outcome(model, found, time, anchors, smoothed, fits, smoothness is not None, max_gap, block)
    fields = jax.tree.map(lambda a: a.reshape(shape + a.shape[2:]), fields)
    return Track(times=None, faults=faults, **fields, **findings(rig, model, found, shape))


def _steady(model: Model, time: Timing, smoothness: tuple[float, float] | None) -> Numeric:
    """The kicks' variance for each typical interval, (recordings, 1, 2), in the model's units; zero to learn it."""
    if smoothness is None:
        return np.zeros((len(time.tick), 1, 2), model.length.dtype)
    if np.shape(smoothness) != (2,) or not all(0 < value < np.inf for value in smoothness):
        raise InputError(f"smoothness must be two positive numbers, in m/s and rad/s, got {smoothness}")
    xp = namespace(model, time)
    wander = xp.stack([smoothness[0] / model.length, smoothness[1] + 0 * model.length])
    return xp.clip(wander**2 * time.tick[..., None] ** 3, 1e-18, 1e4).astype(model.length.dtype)


def _smooth(
    model: Model, readings: Numeric, found: Survey, time: Timing, anchors: Anchors, steady: Numeric
) -> Smoothed:
    frames, chosen = readings.shape[1], anchors.chosen
    intervals, anchored = time.intervals.astype(steady.dtype), chosen.anchored & ~time.bad
    series = Windows(
        readings,
        found.each_frame(frames),
        intervals,
        chosen.pose,
        chosen.variance,
        anchored,
        ~time.bad,
        anchors.strength,
        steady,
    )
    return over_windows(smooth_block, model, series, frames)


def _lone(anchors: Anchors, smoothed: Smoothed) -> Numeric:
    """The frames that have no use for their neighbours, and that the smoother could not fit."""
    return smoothed.loose & ~(anchors.chosen.anchored & (smoothed.kept > 4.5) & (smoothed.chi_square < 16))
