"""From a fitted pose to what the user gets: SI values, a covariance and flags."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax.arrays import Numeric, dot
from mptjax.lanes import position_variance, quadratic, total
from mptjax.results import Status, flag
from mptjax.solve.model import Frames, Model, in_si
from mptjax.solve.newton import Solution, lands, with_strength
from mptjax.statistics import chi_square_quantile

RIVAL = 16.0
"""Another pose whose chi-square is within this of the best makes the frame ambiguous (odds of 3,000 to 1)."""
RIVALLED = 128
"""A status bit for the solvers' own use: the frame is ambiguous because of a rival, and not merely imprecise."""
WIDE = 0.1
"""A standard error beyond this share of the distance to the nearest sensor no longer describes the error."""
SAFE_DOF = 5
"""With fewer spare channels than this, a wrong pose can fit well, so a good fit does not end the search."""
WALL = 3.5
"""How many standard errors outside the volume a pose may lie."""
UNEXPLAINED = 0.3
"""The share of the reading that a fit may leave over when the noise is itself estimated from what is left over."""


class Rows(NamedTuple):
    """The fields of `Fit`, for a block of frames."""

    position: Numeric
    moment: Numeric
    covariance: Numeric
    chi_square: Numeric
    dof: Numeric
    status: Numeric


def is_sparse(model: Model) -> bool:
    return sum(model.counts) < model.unknowns + SAFE_DOF


def outside(model: Model, position: Float[Array, "3 lanes"], covariance: Array) -> Array:
    """The squared distance from the volume in standard errors, which count up to `WIDE` and no further."""
    if model.volume is None:
        return jnp.zeros_like(position[0])
    beyond = position - model.volume.nearest(position.T).T
    squared = dot(beyond, beyond)
    variance = quadratic(covariance[:3, :3], beyond) / (squared + 1e-30)
    return squared / (jnp.minimum(variance, (WIDE * model.nearest_sensor(position)) ** 2) + 1e-12)


def doubts(model: Model, frames: Frames, tolerance: Array, solution: Solution) -> Array:
    """The flags that one solution shows by itself. `tolerance` scales the largest acceptable chi-square."""
    pose, covariance = solution.pose, solution.covariance
    poor = ~(solution.remaining <= tolerance * chi_square_quantile(frames.used - model.unknowns, 4.0))
    if not model.noise_known:
        poor |= solution.remaining > UNEXPLAINED**2 * total(total((frames.values * frames.weights) ** 2))
    spread = position_variance(covariance)
    status = (
        flag(~(solution.gain < 0.5 + 1e-3 * solution.chi_square) & ~lands(model, solution), Status.NOT_CONVERGED)
        | flag(poor, Status.POOR_FIT)
        | flag(~(spread < (WIDE * model.nearest_sensor(pose[:3])) ** 2), Status.AMBIGUOUS)
        | flag(outside(model, pose[:3], covariance) > WALL**2, Status.OUTSIDE_VOLUME)
    )
    return jnp.where(frames.used < model.unknowns, int(Status.TOO_FEW_CHANNELS), status)


def report(model: Model, frames: Frames, solution: Solution, status: Array) -> Rows:
    """The rows of a solution, after its last step if that step is to be trusted."""
    trusted = status & (Status.NOT_CONVERGED | Status.AMBIGUOUS).value == 0
    step = jnp.where(trusted, solution.step, 0)
    pose = with_strength(frames, solution.pose + lax.stop_gradient(step))
    units = jnp.repeat(jnp.stack([model.length + 0 * frames.scale, model.moment_unit * frames.scale]), 3, 0)
    known = frames.used >= model.unknowns
    return Rows(
        *in_si(model, frames, pose),
        jnp.where(known, solution.covariance * (units[:, None] * units), jnp.nan).transpose(2, 0, 1),
        jnp.where(known, jnp.where(trusted, jnp.maximum(solution.remaining, 0), solution.chi_square), jnp.nan),
        jnp.maximum(frames.used - model.unknowns, 0).astype(jnp.int32),
        status,
    )
