"""`estimate_conditions`: what a recording shows as a whole."""

import dataclasses
from typing import Any

import numpy as np

from mptjax._core.arrays import Numeric, fixed, is_traced
from mptjax._core.errors import InputError
from mptjax._runtime.devices import beside, fetched
from mptjax._runtime.progress import watched
from mptjax.conditions.clock import checked_times
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.estimate import estimate, with_stated_delay
from mptjax.conditions.investigation import KINDS
from mptjax.conditions.response import responding
from mptjax.conditions.sampling import nominal_noise
from mptjax.conditions.term import Term
from mptjax.pipelines.path import with_path_strength
from mptjax.pipelines.recordings import Job
from mptjax.rig.rig import Rig, with_magnets
from mptjax.sparse.anchors import with_one_magnet, with_responding_noise
from mptjax.sparse.survey import surveyor_for


def estimate_conditions(rig: Rig, readings: Any, times: Any = None, *, magnets: int | None = None) -> Conditions:
    """The noise, the disturbances and the faulty channels of `readings` (..., frames, channels), in T.

    `locate` and `track` find these themselves. Given them as `conditions=`, they are pure functions of their
    arguments, with one result whether they are traced or not. With `times` (s) the conditions are those that `track`
    finds, and without them those that `locate` does. Of traced readings, only the noise and a uniform background
    are found.
    """
    job = Job.of(with_magnets(rig, magnets), readings)
    if times is not None:
        job, times = job.converted(), checked_times(times, job.shape)
    with beside(readings), watched("Estimating conditions"):
        return conditions_of(job, None, times, path=times is not None, strength=True).shaped(job.shape[:-1])


def conditions_of(
    job: Job,
    given: Conditions | None,
    times: Numeric | None = None,
    *,
    path: bool = False,
    strength: bool = False,
    kinds: tuple[type[Term], ...] = KINDS,
) -> Conditions:
    """Those `given`, or else the job's own, with one leading axis. `strength` asks for that in any case."""
    model, readings = job.model, job.readings
    if given is not None:
        if not isinstance(given, Conditions):
            raise InputError(f"conditions must come from mptjax.estimate_conditions, got {type(given).__name__}")
        return given.for_readings((*job.shape[:-1], *readings.shape[1:]))
    rig, traced = job.rig, model.traced or is_traced(readings, times)
    job = job._replace(rig=fixed(rig), model=fixed(model), readings=fixed(readings)) if traced else job
    surveyor = surveyor_for(job.model, job.rig.background, job.block, path)
    times = None if times is None else times.reshape(-1, readings.shape[1])
    with np.errstate(all="ignore"):
        conditions = surveyed = estimate(job.rig, surveyor, job.readings, fixed(times), kinds, strength)
        if path and model.is_sparse:
            conditions = with_one_magnet(job.model, job.readings, conditions, job.block)
        elif path and times is not None:
            conditions = with_path_strength(job, conditions, fixed(times))
    if not traced:
        return fetched(conditions)
    own_noise, surveyed = path and model.is_sparse, with_stated_delay(rig, surveyed, times)
    if model.noise_known:
        surveyed = dataclasses.replace(surveyed, noise=nominal_noise(model, readings))
    live = responding(dataclasses.replace(surveyor, model=model), readings, surveyed, not own_noise)
    noise = conditions.noise if own_noise and not model.noise_known else live.noise
    conditions = dataclasses.replace(conditions, noise=noise, disturbances=live.disturbances)
    conditions = with_stated_delay(rig, conditions, times)
    return with_responding_noise(model, readings, conditions) if own_noise else conditions
