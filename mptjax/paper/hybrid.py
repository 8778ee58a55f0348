"""`track_hybrid`: the paper's pipeline, from readings to a denoised track, as one jitted function."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mptjax._core.arrays import Numeric, is_traced, namespace, unit
from mptjax._runtime.cache import caching
from mptjax._runtime.devices import returned_like
from mptjax._runtime.kernels import Kernel
from mptjax.conditions.clock import Timing, checked_times, timing
from mptjax.conditions.faults.screening import can_screen
from mptjax.paper.denoise.features import steps
from mptjax.paper.denoise.poses import chosen_denoiser, denoised, without_gaps
from mptjax.paper.denoise.weights import Weights
from mptjax.paper.pairs import locate_pairs, pair_job
from mptjax.pipelines.conditions import conditions_of
from mptjax.results import Fault, Status, Track, flag
from mptjax.rig.rig import Rig


def track_hybrid(
    rig: Rig,
    readings: Any,
    times: Any,
    *,
    denoiser: Any = None,
    weights: Any = None,
    fused: bool = True,
    average: str = "informative",
) -> Track:
    """`locate_pairs`, then the wavelet, then a GRU, for evenly spaced `readings` (T) taken at `times` (s).

    Args:
        denoiser: "hybrid" (the default: the wavelet and a two-way GRU), "small-hybrid" (the paper's, at the size
            of its Table 1), or "wavelet", "cnn" or "gru" alone. Or what `train` returns, or any function from the
            position and the moment, each (..., frames, 3), to the same. It gets them with their gaps filled.
        weights: your own `Weights`, or their file, in place of the shipped ones.
        fused: run all steps as one jitted function, which compiles anew for each shape of `readings`. Otherwise
            they run one after another, and share their compilations between recordings of any length, as they do
            with a function for a denoiser.
        average: that of `locate_pairs`.

    The result is differentiable in the readings, the rig and the weights. A network gives no honest error, so
    `covariance` and `chi_square` are `None`. Each frame keeps the flags of its pair solution.
    """
    job = pair_job(rig, readings, average)
    shape, recordings, times = job.shape, job.readings, checked_times(times, job.shape)
    weights = chosen_denoiser(denoiser, weights, (*shape, 3))
    fused = fused and isinstance(weights, Weights | None)  # a function need not be one that JAX can trace
    faults: tuple[Fault, ...] = ()
    if fused and can_screen(rig, job.model, recordings):
        conditions = conditions_of(job, None, kinds=())
        recordings, faults = conditions.observed(job.model, recordings).readings, conditions.faults
    result: Any = (_as_one if fused else _steps)(
        job.rig, recordings, timing(times, len(recordings)), weights, average=average
    )
    unfitted = result.unfitted_background.reshape(shape[:-1])
    result = dataclasses.replace(result, times=None, unfitted_background=None)
    result = dataclasses.replace(job.shaped(result), unfitted_background=unfitted)
    if namespace(readings) is not jnp and not is_traced(result):
        result = jax.device_get(result)
    return dataclasses.replace(returned_like(result, readings), times=times, faults=faults or result.faults)


def _steps(rig: Rig, readings: Numeric, time: Timing, denoiser: Any, *, average: str) -> Track:
    fit = locate_pairs(rig, readings, average=average)
    position, step, moment = denoised(denoiser, fit.position, fit.moment)
    xp = namespace(position, time)
    known = xp.isfinite(fit.position[..., :1])
    direction = without_gaps(unit(xp.where(known, moment, 0)), known)
    interval = (time.intervals * time.tick).astype(position.dtype)[..., None]
    moving = known & ~time.bad[..., None] & (readings.shape[1] > 1)
    rates = (xp.where(known, step, 0), xp.cross(direction, steps(direction)))
    velocity, spin = (xp.where(moving, rate / interval, np.nan) for rate in rates)
    status = fit.status | flag(time.bad, Status.BAD_TIME)
    found = {name: getattr(fit, name) for name in ("background", "unfitted_background", "faults", "findings")}
    return Track(position, moment, None, None, None, status, time.tick, velocity, spin, **found)


pipeline = Kernel(_steps)
"""The whole of `track_hybrid` after its checks. The pair solver takes most of it, so it has the solvers' options."""


def _as_one(*arguments: Any, average: str) -> Track:
    if is_traced(arguments):
        return pipeline(*arguments, average=average)
    with jax.core.eval_context(), caching():
        return pipeline.compiled(average=average)(*arguments)
