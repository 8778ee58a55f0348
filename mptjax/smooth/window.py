"""Fitting windows of a trajectory to their raw readings."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mptjax.arrays import Numeric, dot
from mptjax.devices import on_cpu
from mptjax.lanes import gram, identity, position_variance, stored, total
from mptjax.smooth.first_path import first_path, strides
from mptjax.smooth.path import Path, Rates, moved, rates, shifted
from mptjax.smooth.prior import Prior, by_coordinate, first_prior, typical, updated
from mptjax.smooth.riccati import smooth_linear
from mptjax.solve.model import Conditions, Frames, Model, prepare
from mptjax.solve.newton import linearised

PASSES = 8
CALIBRATION = 0.95
"""The factor on the covariance that centres the 95% regions' coverage, as measured on tuning seeds."""
SPIKE = 4.5
"""A channel this many deviations off, and as far beyond the rest of its frame, has half its weight."""


class Windows(NamedTuple):
    """Each (windows, frames, ·). Poses are in the model's units, with a unit direction, and times in typical intervals.

    `start` is only read where `anchored`, and `variance` is that of its position and direction. `live` marks the
    frames whose readings count. `strength` is the magnet's, and `steady` (·, 2) a fixed variance of the kicks, or zero.
    """

    readings: Numeric
    conditions: Conditions
    intervals: Numeric
    start: Numeric
    variance: Numeric
    anchored: Numeric
    live: Numeric
    strength: Numeric
    steady: Numeric


class Smoothed(NamedTuple):
    """Each (windows, frames, ·), in the units of `Windows`. `kept` counts the channels that were not spikes.

    `unsettled` is the last step's square over the variance. `loose` frames say next to nothing about each other.
    """

    pose: Numeric
    covariance: Numeric
    rates: Numeric
    rate_errors: Numeric
    chi_square: Numeric
    kept: Numeric
    used: Numeric
    unsettled: Numeric
    loose: Numeric


class _Pass(NamedTuple):
    path: Path
    prior: Prior
    chi_square: Array
    kept: Array
    posterior: Any


@jax.jit
def smooth_block(model: Model, windows: Windows, count: Array) -> Smoothed:
    """Gauss-Newton on each window, which learns the kicks' variances and spots spikes as it goes."""
    by_frame = jax.tree.map(lambda a: a.swapaxes(0, 1), (windows.readings, windows.conditions))
    frames = _over_frames(lambda part: prepare(model, part[0], part[1], partial=True)._replace(even=None), by_frame)
    intervals, anchored, live = (a.T for a in (windows.intervals, windows.anchored, windows.live))
    intervals = jnp.where(intervals > 0, intervals, 1)
    # Relative noise makes a reading near zero look far more exact than a linear model of the path can honour.
    deviation = jnp.where(frames.weights > 0, 1 / jnp.where(frames.weights > 0, frames.weights, 1), 0).max(
        1, keepdims=True
    )
    weights = jnp.minimum(frames.weights, 15 / (deviation + 1e-20))
    frames = frames._replace(weights=weights * live[:, None, None], strength=windows.strength.T / frames.scale)
    spans = (intervals + shifted(intervals, -1)) / 2
    lean = (shifted(intervals, -1) / (2 * spans)).at[0].set(1)
    seen = live & (frames.used > 0)
    inner = (jnp.cumsum(seen, 0) > seen) & (lax.cumsum(seen.astype(jnp.int32), 0, reverse=True) > seen)
    lean = jnp.where(seen & ~inner, jnp.cumsum(seen, 0) == 1, lean)

    def variances(prior: Prior) -> Array:
        variance = prior.steady + prior.bursts
        # Nothing shows the collisions inside a gap, so it gets the window's average.
        average = jnp.sum(jnp.minimum(variance, 1e4 * prior.steady + 1e-4) * seen, 1, keepdims=True) / jnp.maximum(
            seen.sum(0), 1
        )
        blind = ~seen & ~(shifted(seen, 1) & shifted(seen, -1)) | (spans > 3)
        variance = jnp.where(blind, jnp.maximum(variance, average), variance)
        return jnp.where(windows.steady.T > 0, windows.steady.T, variance) * spans

    @jax.checkpoint
    def improve(last: _Pass, index: Array) -> tuple[_Pass, Array]:
        found = rates(last.path, intervals)
        linearise = functools.partial(_linearise, model)
        by_frame = (jnp.moveaxis(last.path, -2, 0), jnp.moveaxis(found.tangents, -2, 0), anchored)
        normal, chi_square, kept = _over_frames(lambda part: linearise(*part), (frames, *by_frame))
        precision = by_coordinate(1 / variances(last.prior)).at[:, 0].set(1e-3)
        posterior = smooth_linear(normal, found.kicks.swapaxes(0, 1), precision.swapaxes(0, 1), intervals, lean)
        step, pull, stiffness = stored(
            [a.swapaxes(0, 1) for a in (posterior.step, posterior.pull, posterior.stiffness)]
        )
        step = jnp.nan_to_num(step)
        step *= lax.rsqrt(1 + dot(step[:3], step[:3]) / 0.3**2 + dot(step[3:], step[3:]))
        prior = updated(last.prior, jnp.nan_to_num(pull), jnp.nan_to_num(stiffness), spans * inner, index)
        return _Pass(moved(last.path, found.tangents, step), prior, chi_square, kept, posterior), found.tangents

    path, anchored = first_path(windows.start.T, windows.variance.T, anchored, intervals)
    prior = first_prior(path, rates(path, intervals), windows.variance.T, anchored, spans)
    noise = typical(windows.variance.T[0], anchored)
    first = _Pass(path, prior, intervals, intervals, None)
    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(improve, first, jnp.int32(0)))
    state = (first._replace(posterior=blank[0].posterior), blank[1])
    (last, tangents), _ = lax.scan(
        lambda s, index: (improve(s[0], index), None), state, jnp.arange(PASSES, dtype=jnp.int32)
    )
    # Model error is shared between frames, so where there is some, only frames close together gain from smoothing.
    far_apart = (windows.conditions.noise[:, 0, 2] > 2) & (strides(path, anchored)[0] > 50 * noise)
    loose = far_apart | (typical(variances(last.prior)[0], anchored) > 20 * noise)
    return _results(last, tangents, rates(last.path, intervals), lean, frames.used * live, loose & (spans > 0))


def _over_frames(function: Callable[[Any], Any], parts: Any) -> Any:
    return lax.map(function, parts) if on_cpu() else jax.vmap(function)(parts)


def _linearise(model: Model, frames: Frames, pose: Array, tangents: Array, anchored: Array) -> tuple[Array, ...]:
    """One frame's [H, g] in the path's five coordinates, its chi-square, and how many channels it kept.

    A spike is a channel far worse than the rest of its frame. A frame that is far off as a whole keeps its say
    only if it is `anchored`: then it fits a pose of its own, and the path is what has to move.
    """
    scaled = jnp.concatenate([pose[:3], pose[3:] * frames.strength])
    rows = linearised(model, frames._replace(strength=None), scaled)
    squares, present = rows.residual[0] ** 2, frames.weights.reshape(rows.residual.shape[1:]) > 0
    spread = jnp.exp(total(jnp.log(1 + squares)) / jnp.maximum(frames.used, 1)) / 1.7
    keep = 1 / (1 + jnp.minimum(squares / (SPIKE**2 * jnp.maximum(spread, 1)), 1e4) ** 3)
    keep = stored(keep * jnp.where(anchored, 1, 1 / (1 + jnp.minimum(spread / 20, 1e4) ** 3)))
    turns = jnp.stack([dot(rows.by_moment, tangent[:, None]) * frames.strength for tangent in tangents])
    root = stored(jnp.sqrt(keep))
    normal = gram(*stored([block * root for block in (rows.by_position, turns, rows.residual)]))[:5]
    # The faint pull towards staying put keeps a window with no data finite.
    return (
        normal + jnp.pad(1e-3 * identity(5, normal), ((0, 0), (0, 1), (0, 0))),
        total(keep * squares),
        total(keep * present),
    )


def _results(last: _Pass, tangents: Array, found: Rates, lean: Array, used: Array, loose: Array) -> Smoothed:
    def in_space(matrix: Array) -> Array:
        """A covariance (frames, 5, 5, lanes) as one of position and direction, (6, 6, frames, lanes)."""
        matrix = jnp.moveaxis(matrix, 0, 2)
        for _ in range(2):
            turned = tangents[0][:, None] * matrix[3] + tangents[1][:, None] * matrix[4]
            matrix = stored(jnp.concatenate([matrix[:3], turned]).swapaxes(0, 1))
        return matrix

    velocity = found.velocity - (1 - lean) * found.kicks
    spin = velocity[3] * found.tangents[1] - velocity[4] * found.tangents[0]
    v = jnp.moveaxis(last.posterior.velocity_covariance, 0, 2)
    spin_variance = v[3, 3] * tangents[1] ** 2 - 2 * v[3, 4] * tangents[0] * tangents[1] + v[4, 4] * tangents[0] ** 2
    variances = jnp.maximum(jnp.concatenate([jnp.stack([v[0, 0], v[1, 1], v[2, 2]]), spin_variance]), 1e-30)
    # The frames cannot tell when, within an interval, a kick came.
    kicks = jnp.concatenate([found.kicks[:3], found.kicks[3] * tangents[1] - found.kicks[4] * tangents[0]])
    errors = jnp.sqrt(variances + kicks**2 * (lean * (1 - lean) / 3))
    step, covariance = jnp.moveaxis(last.posterior.step, 0, 1), CALIBRATION * in_space(last.posterior.covariance)
    unsettled = dot(step[:3], step[:3]) / position_variance(covariance)
    fields = (
        last.path,
        covariance,
        jnp.concatenate([velocity[:3], spin]),
        errors,
        last.chi_square,
        last.kept,
        used,
        unsettled,
        loose,
    )
    return Smoothed(*(field.T for field in fields))
