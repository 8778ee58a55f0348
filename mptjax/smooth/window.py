"""Fitting windows of a trajectory to their raw readings."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, dot
from mptjax._core.lanes import Count, position_variance, quadratic, repeat, stored, total
from mptjax._runtime.kernels import Kernel, for_recursions
from mptjax._runtime.traces import kernel_result
from mptjax.smooth.equations import Sighted, equations, has_readings
from mptjax.smooth.first_path import first_path, strides
from mptjax.smooth.learning import FAINT, Timeline, swept
from mptjax.smooth.path import COORDINATES, Path, Rates, moved, rates, shifted
from mptjax.smooth.prior import Prior, by_coordinate, first_prior, typical
from mptjax.solve.frames import Observed
from mptjax.solve.model import Model


class Schedule(NamedTuple):
    """`rough` sweeps over the frames' own poses come first, each coordinate alone. Then each of the `least` to `most`
    rounds linearises the readings and makes its full `sweeps`.
    """

    rough: int
    sweeps: int
    least: int
    most: int


USUAL, THIN = Schedule(7, 2, 1, 5), Schedule(3, 1, 5, 8)
"""A rough sweep costs a sixth of a full one. It learns less from a rig with few channels to spare, whose poses' errors
are far from round and whose equations are far from linear.
"""
UNSETTLED = 3.0
"""The last round may move a frame by this many standard errors."""
FED = 0.6
"""The share of its channels that a frame must keep, after spikes, to count as measured."""
FAR_APART, ERRATIC = 50.0, 20.0
"""Frames say nothing of each other if their squared steps (under model error) or kicks are this many variances."""


class Stretches(NamedTuple):
    """Each (windows, frames or 1, ·). Poses are in the model's units with a unit direction, times in typical intervals.

    `start` is only read where `anchored`, and `variance` is that of its position and direction. `live` marks the
    frames whose readings count. `strength` is the magnet's, and `steady` (·, 2) a fixed variance of the kicks, or zero.
    """

    observed: Observed | Sighted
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


class _Round(NamedTuple):
    """The `path` after a round's `step`, and the `rates` before it. Covariances are (frames, 5, 5, lanes)."""

    path: Path
    step: Array
    rates: Rates
    covariance: Array
    velocity_covariance: Array
    chi_square: Array
    kept: Array
    used: Array
    unsettled: Array
    kick_variance: Array


def _smooth_block(model: Model, windows: Stretches, count: Count) -> Smoothed:
    """Gauss-Newton on each window, which learns the kicks' variances and spots spikes as it goes."""
    observed, windows = windows.observed, stored(jax.tree.map(jnp.transpose, windows))
    line = Timeline.of(windows.intervals, windows.live & has_readings(observed).T, windows.steady)
    path, anchored = first_path(windows.start, windows.variance, windows.anchored, line.intervals)
    plan = THIN if model.is_sparse else USUAL
    noise = typical(windows.variance[0], anchored)
    # Model error is shared between frames, so where there is some, only frames close together gain from smoothing.
    far_apart = windows.model_error[0] & (strides(path, anchored)[0] > FAR_APART * noise)

    def improve(state: tuple[Path, Prior, _Round], number: Array) -> tuple[Any, Array]:
        path, prior, _ = state
        before = rates(path, line.intervals)
        normal, chi_square, kept, used = equations(
            model, observed, windows.strength[0], path, before.tangents, anchored, windows.live
        )
        learnt, posterior = swept(line, normal, before.kicks, prior, range(plan.rough, plan.rough + plan.sweeps))
        after, step = moved(path, before.tangents, posterior.step)
        normal, covariances = jnp.moveaxis(normal, 0, 2), (posterior.covariance, posterior.velocity_covariance)
        chi_square = jnp.maximum(chi_square + quadratic(normal[:, :-1], step) - 2 * total(normal[:, -1] * step), 0)
        unsettled = dot(step[:3], step[:3]) / position_variance(jnp.moveaxis(posterior.covariance, 0, 2))
        done = _Round(after, step, before, *covariances, chi_square, kept, used, unsettled, line.variances(learnt)[0])
        # A window that has settled repeats its round, so that none depends on its neighbours.
        again = ((unsettled > UNSETTLED**2) | (kept < FED * used)).any(0) | (number + 1 < plan.least)
        return (*jax.tree.map(lambda a, b: jnp.where(again, a, b), (after, learnt), (path, prior)), done), again.any()

    path, prior = _roughly(line, path, windows.variance, anchored, plan.rough)
    last = repeat(improve, (path, prior, _blank(path)), plan.most, fixed=count is None)[2]
    return _results(last, line, far_apart | (typical(last.kick_variance, anchored) > ERRATIC * noise))


smooth_block = Kernel(_smooth_block, for_recursions)


def _roughly(
    line: Timeline, path: Path, variance: Float[Array, "2 frames lanes"], anchored: Array, sweeps: int
) -> tuple[Path, Prior]:
    """A smoothed path and its prior, from the poses of the `anchored` frames."""
    before = rates(path, line.intervals)
    weight = by_coordinate(anchored / jnp.where(anchored, variance, 1) + FAINT).swapaxes(0, 1)
    normal = jnp.stack([weight, jnp.zeros_like(weight)], 1)[:, None]
    prior = first_prior(path, before, variance, anchored, line.spans)
    prior, posterior = swept(line, normal, before.kicks, prior, range(sweeps))
    return moved(path, before.tangents, posterior.step)[0], prior


def _blank(path: Path) -> _Round:
    one = jnp.zeros_like(path[0])
    three, five = (jnp.zeros((size, *one.shape), one.dtype) for size in (3, COORDINATES))
    matrix = jnp.zeros((len(one), COORDINATES, COORDINATES, one.shape[1]), one.dtype)
    return _Round(path, five, Rates((three, three), five, five), matrix, matrix, one, one, one, one, one)


def _results(last: _Round, line: Timeline, loose: Array) -> Smoothed:
    (first, second), lean = last.rates.tangents, line.lean

    def as_spin(values: Array) -> Array:
        """Rates in the five coordinates as a velocity and an angular velocity."""
        return jnp.concatenate([values[:3], values[3] * second - values[4] * first])

    covariance = jnp.moveaxis(last.covariance, 0, 2)
    for _ in range(2):
        turned = first[:, None] * covariance[3] + second[:, None] * covariance[4]
        covariance = stored(jnp.concatenate([covariance[:3], turned]).swapaxes(0, 1))
    velocity = stored(last.rates.velocity + (shifted(last.step, 1) - last.step) / line.intervals)
    kicks = stored(velocity - shifted(velocity, -1))
    through, direction = stored(as_spin(velocity - (1 - lean) * kicks)), last.path[3:]
    spin = through[3:] - direction * dot(through[3:], direction)
    v = jnp.moveaxis(last.velocity_covariance, 0, 2)
    spin_variance = v[3, 3] * second**2 - 2 * v[3, 4] * first * second + v[4, 4] * first**2
    variances = jnp.maximum(jnp.concatenate([jnp.stack([v[0, 0], v[1, 1], v[2, 2]]), spin_variance]), 1e-30)
    # The frames cannot tell when, within an interval, a kick came.
    errors = jnp.sqrt(variances + as_spin(kicks) ** 2 * (lean * (1 - lean) / 3))
    vectors = (last.path, covariance, *stored((jnp.concatenate([through[:3], spin]), errors)))
    scalars = (last.chi_square, last.kept, last.used, last.unsettled, jnp.broadcast_to(loose, lean.shape))
    return Smoothed(*(field.T for field in (*vectors, *scalars)))
