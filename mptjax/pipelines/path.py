"""Running the smoother on a job, and the strength that its path gives."""

import dataclasses
from typing import Any

import jax
import numpy as np
import scipy

from mptjax._core.arrays import Numeric, is_traced
from mptjax._core.backend import on_cpu
from mptjax._runtime.traces import rehearse
from mptjax.conditions.clock import Timing, timing
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.evidence import evidence
from mptjax.conditions.strength import WEAK, change_of_strength, held_at
from mptjax.pipelines.recordings import Job
from mptjax.smooth.anchors import Anchors, Chosen, from_fits
from mptjax.smooth.equations import Sighted
from mptjax.smooth.tiling import LENGTH, SHORT, over_windows
from mptjax.smooth.window import Smoothed, Stretches, smooth_block
from mptjax.solve.fit import fit_recordings
from mptjax.solve.frames import Observed
from mptjax.solve.model import Model
from mptjax.sources.source import Source

STRETCH, ROUNDS, SETTLED = 3400, 8, 0.02
"""The frames whose path gives the strength, the most steps, and the last step in single frames' standard errors."""
NEARBY = 65
"""The magnet is taken to be there if it shows in any of so many frames around."""


def smoothed_path(
    model: Model, observed: Observed | Sighted, model_error: Numeric, time: Timing, anchors: Anchors, steady: Numeric
) -> Smoothed:
    chosen, intervals = anchors.chosen, time.intervals.astype(model.dtype)
    series = Stretches(
        observed,
        model_error[:, None],
        intervals,
        chosen.pose,
        chosen.variance,
        chosen.anchored & ~time.bad,
        ~time.bad,
        anchors.strength,
        steady,
    )
    return over_windows(smooth_block, model, series, intervals.shape[1])


def prepare_smoother(job: Job) -> None:
    """Have the smoother compile while the survey does, for a recording with nothing to cure."""
    model, frames = job.model, min(job.readings.shape[1], LENGTH)

    def smooth_nothing() -> None:
        def zeros(*shape: int, dtype: Any = model.dtype) -> np.ndarray:
            return np.zeros((1, *shape), dtype)

        unknown, none = Source.unknowns, zeros(frames, dtype=bool)
        anchors = Anchors(Chosen(zeros(frames, unknown), zeros(frames, 2), none, none), zeros(1), none)
        seen = Observed(zeros(frames, model.channels), zeros(1, model.channels), zeros(1, 4))
        smoothed_path(model, seen, zeros(dtype=bool), timing(np.arange(frames, dtype=float), 1), anchors, zeros(1, 2))

    if on_cpu() and model.magnets == 1 and not (model.traced or is_traced(job.readings)):
        rehearse(smooth_nothing, jax.tree.structure(model), model.dtype, frames <= SHORT)


def with_path_strength(job: Job, conditions: Conditions, times: Numeric) -> Conditions:
    """`conditions` with the strength of each weak magnet fitted together with a stretch of its path."""
    if is_traced(conditions, times) or not len(weak := np.flatnonzero(conditions.strength_error > WEAK)):
        return conditions
    model, (recordings, frames, _) = job.model, job.readings.shape
    time = timing(times if conditions.shift is None else times + conditions.shift, recordings)
    first = max(frames - STRETCH, 0) // 2

    def part(leaf: Numeric) -> Numeric:
        leaf = leaf[weak] if len(leaf) > 1 else leaf
        return leaf[:, first : first + STRETCH] if leaf.shape[1] > 1 else leaf

    observed, time = jax.tree.map(part, (conditions.observed(model, job.readings), time))
    fits, steady = fit_recordings(model, observed, job.block), np.zeros((len(weak), 1, 2), model.dtype)
    error, strength = conditions.strength_error[weak], None
    for _ in range(ROUNDS):
        anchors = from_fits(model, fits, strength)
        path = smoothed_path(model, observed, conditions.model_error[weak], time, anchors, steady)
        # The anchors alone would not do: they are the frames whose noise makes the magnet look strong.
        there = scipy.ndimage.maximum_filter1d(anchors.chosen.anchored, NEARBY, axis=1)
        posed, dof = held_at(model, observed, path.pose, anchors.strength, there)
        change = change_of_strength(model, evidence(model, posed, True, job.block), dof)[:, 0]
        strength = (model.moment_unit * anchors.strength[:, 0] * (1 + change)).astype(model.dtype)
        if (np.abs(change) < SETTLED * error).all():
            break
    whole = np.full(recordings, np.nan, model.dtype)
    whole[weak] = strength
    return dataclasses.replace(conditions, path_strength=whole)
