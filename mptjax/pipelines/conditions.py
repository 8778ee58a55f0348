"""`estimate_conditions`: what a recording shows as a whole."""

from typing import Any

import numpy as np

from mptjax._core.errors import InputError
from mptjax._runtime.blocks import returned_like
from mptjax.conditions.clock import Timing, checked_times, timing
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.faults.screening import screened
from mptjax.conditions.survey import SPARE
from mptjax.pipelines.recordings import Job
from mptjax.rig.rig import Rig
from mptjax.sparse.anchors import with_one_magnet
from mptjax.sparse.survey import surveyor_for


def estimate_conditions(rig: Rig, readings: Any, times: Any = None) -> Conditions:
    """The noise, the disturbances and the faulty channels of `readings` (..., frames, channels), in T.

    `locate` and `track` find these themselves. Given them as `conditions=`, they are pure functions of their
    arguments, with one result whether they are traced or not. With `times` (s) the conditions are those that `track`
    finds, and without them those that `locate` does.
    """
    job = Job.of(rig, readings)
    job = job if times is None else job.on_host()
    time = None if times is None else timing(checked_times(times, job.shape), len(job.readings))
    return returned_like(conditions_of(job, None, time, strength=True).shaped(job.shape[:-1]), readings)


def conditions_of(job: Job, given: Conditions | None, time: Timing | None = None, strength: bool = False) -> Conditions:
    """Those `given`, or else the job's own, with one leading axis. `strength` asks for that in any case."""
    model, readings = job.model, job.readings
    if given is not None:
        if not isinstance(given, Conditions):
            raise InputError(f"conditions must come from mptjax.estimate_conditions, got {type(given).__name__}")
        return given.for_readings((*job.shape[:-1], *readings.shape[1:]))
    surveyor = surveyor_for(model, job.rig.background, job.block)
    if time is None:
        return screened(job.rig, surveyor, readings, strength=strength)
    with np.errstate(all="ignore"):
        if model.is_sparse:
            return with_one_magnet(model, readings, screened(job.rig, surveyor, readings, 0), job.block)
        # A short recording's track is not worth a survey that takes as long.
        return screened(job.rig, surveyor, readings, min(SPARE, 4 * readings.shape[1]), strength)
