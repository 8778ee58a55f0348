"""From a fitted pose to what the user gets: SI values, a covariance and flags."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, dot
from mptjax._core.lanes import outer, position_variance, quadratic, total
from mptjax._core.statistics import chi_square_quantile
from mptjax._runtime.traces import kernel_result
from mptjax.results import Status, flag
from mptjax.solve.frames import Frames, Observed, in_si, pose_units
from mptjax.solve.model import Model
from mptjax.solve.newton import Solution, lands, with_strength

RIVAL = 16.0
"""Another pose whose chi-square is within this of the best makes the frame ambiguous (odds of 3,000 to 1)."""
POOR = 4.0
"""A fit is poor if its chi-square is as rare as this many deviations: 3 good frames in 100,000."""
WIDE = 0.1
"""A standard error beyond this share of the distance to the nearest sensor no longer describes the error."""
WALL = 3.5
"""How many standard errors outside the volume a pose may lie."""
UNEXPLAINED = 0.3
"""The share of the reading that a fit may leave over, unless the noise is known or has shown itself to be white."""
UNSETTLED, ROUNDING = 0.5, 1e-3
"""A fit has not converged if a step would gain this much chi-square, beyond the share of it that rounding blurs."""


@kernel_result
class Rows(NamedTuple):
    """The fields of `Fit`, for a block of frames. A `rivalled` frame has a second pose, and is not merely imprecise.

    With several magnets, the position and the moment have each coordinate for all in turn, the `covariance` has a block
    for each, and the `status` joins the `flags` of those that are present. A frame is `rivalled` if two are too
    close to tell apart, and a magnet's name is `unsure` if another's would suit it as well.
    """

    position: Numeric
    moment: Numeric
    covariance: Numeric
    chi_square: Numeric
    dof: Numeric
    status: Numeric
    rivalled: Numeric
    flags: Numeric | None = None
    unsure: Numeric | None = None


def outside(model: Model, position: Float[Array, "3 lanes"], covariance: Array) -> Array:
    """The squared distance from the volume in standard errors, which count up to `WIDE` and no further."""
    if model.volume is None:
        return jnp.zeros_like(position[0])
    beyond = position - model.volume.nearest(position.T).T
    squared = dot(beyond, beyond)
    variance = quadratic(covariance[:3, :3], beyond) / (squared + 1e-30)
    return squared / (jnp.minimum(variance, (WIDE * model.nearest_sensor(position)) ** 2) + 1e-12)


def doubts(model: Model, frames: Frames, observed: Observed, solution: Solution, slack: float = 1.0) -> Array:
    """The flags that one solution shows by itself. `slack` is a further factor on the test of fit."""
    tolerance = slack * observed.noise.tolerance
    pose, covariance = solution.pose, solution.covariance
    poor = ~(solution.remaining <= tolerance * chi_square_quantile(frames.used - model.unknowns, POOR))
    if not model.noise_known:
        poor |= solution.remaining > observed.leftover**2 * total(total((frames.values * frames.weights) ** 2))
    settled = (solution.gain < UNSETTLED + ROUNDING * solution.chi_square) | lands(model, solution)
    status = (
        flag(~settled, Status.NOT_CONVERGED)
        | flag(poor, Status.POOR_FIT)
        | flag(~(position_variance(covariance) < (WIDE * model.nearest_sensor(pose[:3])) ** 2), Status.AMBIGUOUS)
        | flag(outside(model, pose[:3], covariance) > WALL**2, Status.OUTSIDE_VOLUME)
    )
    return jnp.where(frames.used < model.unknowns, int(Status.TOO_FEW_CHANNELS), status)


def report(model: Model, frames: Frames, solution: Solution, status: Numeric, rivalled: Array | None = None) -> Rows:
    """The rows of a solution, after its last step if that step is to be trusted."""
    known = frames.used >= model.unknowns
    rivalled = jnp.zeros_like(known) if rivalled is None else rivalled & known
    status |= flag(rivalled, Status.AMBIGUOUS)
    trusted = status & (Status.NOT_CONVERGED | Status.AMBIGUOUS).value == 0
    step = jnp.where(trusted, solution.step, 0)
    pose = with_strength(frames, solution.pose + lax.stop_gradient(step))
    return Rows(
        *in_si(model, frames, pose),
        jnp.where(known, solution.covariance * outer(pose_units(model, frames)), jnp.nan).transpose(2, 0, 1),
        jnp.where(known, jnp.where(trusted, jnp.maximum(solution.remaining, 0), solution.chi_square), jnp.nan),
        jnp.maximum(frames.used - model.unknowns, 0).astype(jnp.int32),
        status,
        rivalled,
    )
