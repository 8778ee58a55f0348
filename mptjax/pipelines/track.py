"""`track`: the whole trajectory at once."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from mptjax._core.arrays import Numeric, Scalar, is_traced, namespace
from mptjax._core.errors import InputError
from mptjax._runtime.devices import beside, fetched, on_host, returned_like
from mptjax._runtime.progress import stage, watched
from mptjax.conditions.clock import Timing, checked_times, timing
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.lag import widening_by_lag
from mptjax.pipelines.chunks import in_chunks, longest_chunk
from mptjax.pipelines.conditions import conditions_of
from mptjax.pipelines.path import prepare_smoother, smoothed_path
from mptjax.pipelines.recordings import Job
from mptjax.pipelines.several import joint_paths, with_swaps_told
from mptjax.pipelines.widening import widened
from mptjax.results import Track
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig, checked_readings, with_magnets
from mptjax.smooth.anchors import from_fits
from mptjax.smooth.outcome import outcome
from mptjax.solve.model import Model
from mptjax.sparse.anchors import from_branches, reviewed


def track(
    rig: Rig,
    readings: Any,
    times: Any,
    *,
    magnets: int | None = None,
    conditions: Conditions | None = None,
    noise: Noise | None = None,
    strength: Scalar | None = None,
    smoothness: Any = None,
    max_gap: int = 50,
) -> Track:
    """The trajectory that best explains `readings` (..., frames, channels), in T, taken at `times` (s).

    It has velocities and standard errors. The noise, the magnet's strength and the smoothness come from the data,
    unless the rig or these options give them. A long recording is solved in the chunks that `track_file` would use,
    each with its own conditions.

    Args:
        magnets: how many; replaces the rig's. Each field is then (..., magnets, frames, ·), the strongest first.
        conditions: those of `estimate_conditions`. The recording is then solved in one piece.
        noise: replaces the rig's.
        strength: in A·m²; replaces the rig's.
        smoothness: how far the velocity (m/s) and the angular velocity (rad/s) wander in one second, along each
            axis. Smaller is smoother. A fixed smoothness also rounds off collisions.
        max_gap: the most frames in a row without readings that are bridged. Longer gaps are left empty.
    """
    rig = with_magnets(rig, magnets)
    values = checked_readings(rig, readings)
    times = checked_times(times, values.shape[:-1])
    if noise is not None and conditions is not None:
        raise InputError("the conditions hold the noise; state it in the rig that you give to estimate_conditions")
    if noise is not None or strength is not None:
        rig = rig.replace(noise=noise or rig.noise, moment=rig.moment if strength is None else strength)
    solve = functools.partial(_in_one_piece, rig, given=conditions, smoothness=smoothness, max_gap=max_gap)
    long = conditions is None and values.shape[-2] > longest_chunk(rig.channels)
    with beside(readings), watched("Tracking"):
        if long and not is_traced(rig, values, times, smoothness):
            result = in_chunks(solve, np.asarray(values) if on_host(values) else values, times)
        else:
            result = solve(values, times)
        times = times if rig.magnets is None or times.ndim == 1 else times[..., None, :]
        times = times if np.ndim(result.times) == 0 else times + result.times
        return dataclasses.replace(returned_like(result, readings), times=times)


def _in_one_piece(
    rig: Rig, readings: Numeric, times: Numeric, given: Conditions | None, smoothness: Any, max_gap: int
) -> Track:
    """The track, with what evens out its times in their place, or a bare zero."""
    given_job = Job.of(rig, readings).converted()
    job = given_job.uploaded()
    if given is None and not is_traced(times, smoothness):
        prepare_smoother(job)
    with stage(0, 0.1):
        model, block, conditions = job.model, job.block, conditions_of(given_job, given, times, path=True)
    shift = conditions.shift
    time = timing(times if shift is None else times + job.shaped(shift), len(job.readings))
    time = jax.tree.map(model.for_each_magnet, time) if model.magnets > 1 else time
    steady, own = _steady(model, time, smoothness), conditions.for_each_magnet(model)
    fits: Any = None
    with np.errstate(all="ignore"):
        with stage(0.1, 0.35):
            if model.is_sparse:
                delayed = conditions.delay is not None
                observed = job.fitted(conditions)[0] if delayed else conditions.observed(model, job.readings)
                anchors = from_branches(model, observed, conditions, time, block)
            else:
                observed, fits = job.fitted(conditions)
        with stage(0.35, 0.9):
            if model.magnets > 1:
                fits, anchors, smoothed = joint_paths(job, own, observed, fits, time, steady)
                conditions = with_swaps_told(conditions, anchors.chosen.ambiguous, model.magnets, times)
            else:
                anchors = anchors if model.is_sparse else from_fits(model, fits, conditions.path_strength)
                smoothed = smoothed_path(model, observed, conditions.model_error, time, anchors, steady)
        if model.is_sparse:
            anchors, fits = reviewed(model, observed, time, anchors, smoothed, block)
        lagging = widening_by_lag(observed, conditions.noise)
        lagging = model.for_each_magnet(lagging) if len(lagging) > 1 else lagging
        fields = outcome(
            model.alone, own, time, anchors, smoothed, fits, lagging, smoothness is not None, max_gap, block
        )
        if conditions.slow is not None:
            fields = widened(job, conditions, observed, fields, conditions.slow, time.tick)
    fields["status"] = job.flagged(conditions, fields["status"])
    fields = fetched(fields) if on_host(readings) else fields
    shift = np.zeros(()) if shift is None else job.by_magnet(model.for_each_magnet(shift))
    return Track(times=shift, **job.by_magnet(fields), **job.findings(conditions))


def _steady(model: Model, time: Timing, smoothness: Any) -> Numeric:
    """The kicks' variance for each typical interval, (recordings, 1, 2), in the model's units; zero to learn it."""
    if smoothness is None:
        return np.zeros((len(time.tick), 1, 2), model.dtype)
    xp = namespace(model, time, smoothness)
    if np.shape(smoothness := xp.asarray(smoothness)) != (2,) or not (
        is_traced(smoothness) or np.all((smoothness > 0) & np.isfinite(smoothness))
    ):
        raise InputError(f"smoothness must be two positive numbers, in m/s and rad/s, got {smoothness}")
    wander = xp.stack([smoothness[0] / model.length, smoothness[1] + 0 * model.length])
    return xp.clip(wander**2 * time.tick[..., None] ** 3, 1e-18, 1e4).astype(model.dtype)
