"""`track_hybrid`: the paper's pipeline, from readings to a denoised track, as one jitted function."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from mptjax.arrays import is_traced, namespace, unit, working_dtype
from mptjax.denoise.features import steps
from mptjax.denoise.poses import denoise_block, without_gaps
from mptjax.denoise.weights import Weights, chosen_weights
from mptjax.pipelines.locate import as_recordings
from mptjax.pipelines.pairs import check_pairs, locate_pairs
from mptjax.results import Status, Track, flag
from mptjax.rig.rig import Rig
from mptjax.smooth.timing import Timing, checked_times, timing
from mptjax.solve.model import model_of


def track_hybrid(
    rig: Rig,
    readings: Float[ArrayLike, "... frames channels"],
    times: Float[ArrayLike, "... frames"],
    *,
    denoiser: str | None = None,
    weights: Any = None,
) -> Track:
    """`locate_pairs`, then the wavelet, then a GRU, for evenly spaced `readings` (T) taken at `times` (s).

    Args:
        denoiser: "hybrid" (the default: the wavelet and a two-way GRU), "small-hybrid" (the paper's, at the size
            of its Table 1), or "wavelet", "cnn" or "gru" alone.
        weights: your own `Weights`, or their file, in place of the shipped ones.

    The result is differentiable in the readings, the rig and the weights. A network gives no honest error, so
    `covariance` and `chi_square` are `None`. Each frame keeps the flags of its pair solution.
    """
    shape, recordings = as_recordings(rig, readings)
    times = checked_times(times, shape)
    model_of(rig, working_dtype(recordings))  # checks the rig while it is still concrete
    check_pairs(rig)
    result = pipeline(rig, recordings, timing(times, len(recordings)), chosen_weights(denoiser, weights))
    result = jax.tree.map(lambda a: a.reshape(shape + a.shape[2:]), result)
    if namespace(readings) is not jnp and not is_traced(result):
        result = jax.device_get(result)
    return dataclasses.replace(result, times=times)


@jax.jit
def pipeline(
    rig: Rig, readings: Float[Array, "recordings frames channels"], time: Timing, weights: Weights | None
) -> Track:
    """The whole of `track_hybrid` after its checks."""
    fit = locate_pairs(rig, readings)
    position, step, moment = denoise_block(weights, (fit.position, fit.moment))
    known = jnp.isfinite(fit.position[..., :1])
    direction = without_gaps(unit(jnp.where(known, moment, 0)), known)
    interval = (time.intervals * time.tick).astype(position.dtype)[..., None]
    moving = known & ~time.bad[..., None] & (readings.shape[1] > 1)
    rates = (jnp.where(known, step, 0), jnp.cross(direction, steps(direction)))
    velocity, spin = (jnp.where(moving, rate / interval, jnp.nan) for rate in rates)
    status = fit.status | flag(time.bad, Status.BAD_TIME)
    return Track(position, moment, None, None, None, status, None, velocity, spin, background=fit.background)
