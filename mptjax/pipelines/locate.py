"""`locate`: each frame alone, from all its channels."""

import dataclasses
from typing import Any

from mptjax._runtime.blocks import returned_like
from mptjax.conditions.conditions import Conditions
from mptjax.pipelines.conditions import conditions_of
from mptjax.pipelines.recordings import Job
from mptjax.results import Fit
from mptjax.rig.rig import Rig
from mptjax.solve.fit import fit_recordings


def locate(rig: Rig, readings: Any, *, conditions: Conditions | None = None) -> Fit:
    """The maximum-likelihood pose of each frame of `readings` (..., frames, channels), in T, with no initial guess.

    NaN and clipped channels are left out frame by frame. The rig's volume and strength are used if it has them.
    The noise, the disturbances and the faulty channels are those of `estimate_conditions`, unless `conditions` are
    given. With no spare channel and no stated noise, nothing is left to tell the noise, and `covariance` is `None`.
    """
    job = Job.of(rig, readings)
    conditions = conditions_of(job, conditions)
    fit = job.as_fit(conditions, fit_recordings(job.model, conditions.observed(job.model, job.readings), job.block))
    if rig.noise is None and rig.channels == job.model.unknowns:
        fit = dataclasses.replace(fit, covariance=None)
    return returned_like(fit, readings)
