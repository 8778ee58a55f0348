"""Fitting windows of a trajectory to their raw readings."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mptjax._core.arrays import TINY, Numeric, dot
from mptjax._core.backend import on_cpu
from mptjax._core.lanes import Count, gram, identity, position_variance, stored, total
from mptjax._runtime.cache import kernel_result
from mptjax._runtime.kernels import Kernel
from mptjax.smooth.first_path import first_path, strides
from mptjax.smooth.path import COORDINATES, Path, Rates, moved, rates, shifted
from mptjax.smooth.prior import Prior, by_coordinate, first_prior, typical, updated
from mptjax.smooth.riccati import smooth_linear
from mptjax.solve.frames import Frames, Observed, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import linearised

PASSES = 8
SPIKE = 4.5
"""A channel this many deviations off, and as far beyond the rest of its frame, has half its weight."""
LOG_MEAN = 1.7
"""The geometric mean of 1 + z² for a standard Gaussian z."""
STRANGER = 20.0
"""A frame with no pose of its own has half its say where its channels' variance is this many times the noise's."""
UNEVEN = 15.0
"""The most that a channel outweighs another of its sensor. Relative noise makes a reading near zero look far more
exact than a linear model of the path can honour.
"""
FAINT = 1e-3
"""The precision of the pull towards staying put, which keeps a window with no data finite."""
LONGEST_STEP = 0.3
"""How far one pass may move a frame, in rig sizes; its direction may turn by a radian."""
GAP = 3.0
"""A frame that stands for this many intervals lies beside a gap."""
FAR_APART, ERRATIC = 50.0, 20.0
"""Frames say nothing of each other if their squared steps (under model error) or kicks are this many variances."""


class Stretches(NamedTuple):
    """Each (windows, frames, ·). Poses are in the model's units, with a unit direction, and times in typical intervals.

    `start` is only read where `anchored`, and `variance` is that of its position and direction. `live` marks the
    frames whose readings count. `strength` is the magnet's, and `steady` (·, 2) a fixed variance of the kicks, or zero.
    """

    observed: Observed
    model_error: Numeric
    intervals: Numeric
    start: Numeric
    variance: Numeric
    anchored: Numeric
    live: Numeric
    strength: Numeric
    steady: Numeric


@kernel_result
class Smoothed(NamedTuple):
    """Each (windows, frames, ·), in the units of `Stretches`. `kept` counts the channels that were not spikes.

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

    @property
    def fixes_a_pose(self) -> Numeric:
        return self.kept.round() >= COORDINATES


class _Pass(NamedTuple):
    path: Path
    prior: Prior
    chi_square: Array
    kept: Array
    posterior: Any


@Kernel
def smooth_block(model: Model, windows: Stretches, count: Count) -> Smoothed:
    """Gauss-Newton on each window, which learns the kicks' variances and spots spikes as it goes."""
    start, variance = (jnp.asarray(a).T for a in (windows.start, windows.variance))
    by_frame = jax.tree.map(lambda a: a.swapaxes(0, 1), windows.observed)
    frames = _over_frames(lambda part: prepare(model, part, partial=True), by_frame)
    intervals, anchored, live = (jnp.asarray(a).T for a in (windows.intervals, windows.anchored, windows.live))
    intervals = jnp.where(intervals > 0, intervals, 1)
    deviation = jnp.where(frames.weights > 0, 1 / jnp.where(frames.weights > 0, frames.weights, 1), 0).max(
        1, keepdims=True
    )
    weights = jnp.minimum(frames.weights, UNEVEN / (deviation + TINY))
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
        blind = ~seen & ~(shifted(seen, 1) & shifted(seen, -1)) | (spans > GAP)
        variance = jnp.where(blind, jnp.maximum(variance, average), variance)
        return jnp.where(windows.steady.T > 0, windows.steady.T, variance) * spans

    @jax.checkpoint
    def improve(last: _Pass, index: Array) -> tuple[_Pass, Array]:
        found = rates(last.path, intervals)
        linearise = functools.partial(_linearise, model)
        by_frame = (jnp.moveaxis(last.path, -2, 0), jnp.moveaxis(found.tangents, -2, 0), anchored)
        normal, chi_square, kept = _over_frames(lambda part: linearise(*part), (frames, *by_frame))
        precision = by_coordinate(1 / variances(last.prior)).at[:, 0].set(FAINT)
        posterior = smooth_linear(normal, found.kicks.swapaxes(0, 1), precision.swapaxes(0, 1), intervals, lean)
        step, pull, stiffness = stored(
            [a.swapaxes(0, 1) for a in (posterior.step, posterior.pull, posterior.stiffness)]
        )
        step = jnp.nan_to_num(step)
        step *= lax.rsqrt(1 + dot(step[:3], step[:3]) / LONGEST_STEP**2 + dot(step[3:], step[3:]))
        prior = updated(last.prior, jnp.nan_to_num(pull), jnp.nan_to_num(stiffness), spans * inner, index)
        return _Pass(moved(last.path, found.tangents, step), prior, chi_square, kept, posterior), found.tangents

    path, anchored = first_path(start, variance, anchored, intervals)
    prior = first_prior(path, rates(path, intervals), variance, anchored, spans)
    noise = typical(variance[0], anchored)
    first = _Pass(path, prior, intervals, intervals, None)
    blank = jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(improve, first, jnp.int32(0)))
    state = (first._replace(posterior=blank[0].posterior), blank[1])
    (last, tangents), _ = lax.scan(
        lambda s, index: (improve(s[0], index), None), state, jnp.arange(PASSES, dtype=jnp.int32)
    )
    # Model error is shared between frames, so where there is some, only frames close together gain from smoothing.
    far_apart = windows.model_error[:, 0] & (strides(path, anchored)[0] > FAR_APART * noise)
    loose = far_apart | (typical(variances(last.prior)[0], anchored) > ERRATIC * noise)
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
    spread = jnp.exp(total(jnp.log(1 + squares)) / jnp.maximum(frames.used, 1)) / LOG_MEAN
    keep = 1 / (1 + jnp.minimum(squares / (SPIKE**2 * jnp.maximum(spread, 1)), 1e4) ** 3)
    keep = stored(keep * jnp.where(anchored, 1, 1 / (1 + jnp.minimum(spread / STRANGER, 1e4) ** 3)))
    turns = jnp.stack([dot(rows.by_moment, tangent[:, None]) * frames.strength for tangent in tangents])
    root = stored(jnp.sqrt(keep))
    normal = gram(*stored([block * root for block in (rows.by_position, turns, rows.residual)]))[:-1]
    return (
        normal + jnp.pad(FAINT * identity(len(normal), normal), ((0, 0), (0, 1), (0, 0))),
        total(keep * squares),
        total(keep * present),
    )


def _results(last: _Pass, tangents: Array, found: Rates, lean: Array, used: Array, loose: Numeric) -> Smoothed:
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
    step, covariance = jnp.moveaxis(last.posterior.step, 0, 1), in_space(last.posterior.covariance)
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
