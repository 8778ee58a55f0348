"""The paper's solver: follow β from frame to frame for every pair of sensors, and average the pairs."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mptjax._core.arrays import Numeric, dot, normalised
from mptjax._core.backend import on_cpu
from mptjax._core.lanes import Count, map_selected, quadratic, tile_size, total
from mptjax._core.ranking import pick
from mptjax._runtime.kernels import Kernel
from mptjax.paper.beta import follow
from mptjax.results import Status, flag
from mptjax.solve.frames import ANYWHERE, Frames, Observed, each_start, in_si, prepare
from mptjax.solve.implicit import polished, stationary
from mptjax.solve.model import Model
from mptjax.solve.newton import Poses, Solution, descend, linearised, normal_equations, solved
from mptjax.solve.search import candidates, has_rival
from mptjax.solve.verdict import WIDE, Rows, doubts, outside
from mptjax.sparse.branches import IMPOSSIBLE, VAGUE
from mptjax.sparse.pair import PAIR, RootStarts, in_pair_frame, likeliest_starts

CHANNELS = sum(PAIR)
STEPS = {"float32": 20, "float64": 300}
"""The most steps of a descent. Where a pair has no exact solution it only creeps, which float64 can follow."""
EXACT = 0.01
"""The chi-square under which Newton's method on β has found an exact solution."""
CREDIBLE = 4.0
"""How many times its last value the evidence against a pose may grow before the roots are searched again."""
MOST_JUMP, MOST_BEYOND = 8.0, 100.0
"""The most that a jump from the last pose, and lying outside the volume, count against a root."""
RIGHT_ROOT = 0.1
"""The share of the whole rig's reading that a pair's pose may leave over, and still be known for the right root."""
RUN = 16
"""Frames that follow on from one full search. Runs are solved side by side, and an error cannot outlive its run."""


class PairRows(NamedTuple):
    """The frames, and for each the magnet's strength (A·m²) or NaN."""

    observed: Observed
    strength: Numeric


class _Choice(NamedTuple):
    """A pair's pose for each frame, with frames on the first axis."""

    pose: Array
    cost: Array
    ambiguous: Array


class _Evidence(NamedTuple):
    """All channels, the pair's own, the strength in frame units, and the best pose of the pairs so far.

    Where that `lead` is `sure`, it shows which root is the magnet, and no other pair has to search for it.
    """

    frames: Frames
    pair: Frames
    strength: Numeric
    lead: Array
    sure: Array


class _Tally(NamedTuple):
    """Over the pairs so far: the weighted sum of the poses, the weights', and the best pose with its misfit."""

    pose: Array
    weight: Array
    ambiguous: Array
    lead: Array
    misfit: Array


def pairs_block_size(frames: int) -> int:
    return 128 if frames <= 1024 else 1024 if on_cpu() else 1 << 15


def sensor_pairs(counts: tuple[int, ...]) -> np.ndarray:
    """Every pair of three-axis sensors, (pairs, 2)."""
    return np.array(list(itertools.combinations(np.flatnonzero(np.equal(counts, 3)), 2))).reshape(-1, 2)


@Kernel
def pairs_block(model: Model, rows: PairRows, count: Count, weighted: bool) -> Rows:
    """The average of the pairs' poses. If `weighted`, each counts by how well it explains all the channels."""
    model = model.holding(False)
    frames = prepare(model, rows.observed)
    strength = rows.strength / (model.moment_unit * frames.scale)

    def add(tally: _Tally, pair: Numeric) -> tuple[_Tally, None]:
        two, their = _restricted(model, frames, pair)
        sure = _explains(model, frames, tally.lead) & ~tally.ambiguous
        choice = _follow_runs(*lax.stop_gradient((model, two, _Evidence(frames, their, strength, tally.lead, sure))))
        pose, whole = choice.pose.T, their.used == CHANNELS
        if pose.dtype == jnp.float64:  # in float32 the gain would be lost in rounding
            pose = polished(*lax.stop_gradient((two, their)), pose)
        pose = stationary(two, their, pose)
        misfit, weight = _misfit(model, frames, pose), whole.astype(pose.dtype)
        if weighted and model.counts != PAIR:
            weight /= (1 + misfit / jnp.maximum(frames.used, 1)) ** 2
        better = whole & (misfit < tally.misfit)
        best = jnp.where(better, pose, tally.lead), jnp.where(better, misfit, tally.misfit)
        ambiguous = tally.ambiguous & (choice.ambiguous | ~whole)
        return _Tally(tally.pose + weight * pose, tally.weight + weight, ambiguous, *best), None

    zeros = jnp.zeros((model.unknowns, len(strength)), strength.dtype)
    nothing = _Tally(zeros, zeros[0], zeros[0] == 0, zeros + ANYWHERE, zeros[0] + jnp.inf)
    (pose, weight, ambiguous, *_), _ = lax.scan(add, nothing, sensor_pairs(model.counts))
    frames = frames._replace(used=jnp.where(weight > 0, frames.used, 0))
    pose = jnp.where(weight > 0, pose / jnp.where(weight > 0, weight, 1), ANYWHERE)

    solution = solved(frames, pose, normal_equations(model, frames, pose))
    # An average is not the least-squares pose and need not be converged, but it must not be far from it.
    status = doubts(model, frames, rows.observed, solution) & ~Status.NOT_CONVERGED.value
    astray = dot(solution.step[:3], solution.step[:3]) > (WIDE * model.nearest_sensor(pose[:3])) ** 2
    status |= flag(astray & (frames.used > CHANNELS), Status.POOR_FIT) | flag(
        ambiguous & (weight > 0), Status.AMBIGUOUS
    )
    chi_square = jnp.where(weight > 0, solution.chi_square, jnp.nan)
    dof = jnp.maximum(frames.used - model.unknowns, 0).astype(jnp.int32)
    return Rows(*in_si(model, frames, pose), solution.covariance.T, chi_square, dof, status, ambiguous)


def _restricted(model: Model, frames: Frames, pair: Numeric) -> tuple[Model, Frames]:
    two = dataclasses.replace(
        model, sensors=model.sensors[:, :, pair], axes=model.axes[:, :, pair], counts=PAIR, starts=RootStarts()
    )
    values, weights, even = (a[:, pair] for a in frames[:3])
    used = jnp.sum(weights > 0, (0, 1), dtype=values.dtype)
    return two, Frames(values, weights * (used == CHANNELS), even * (used == CHANNELS), frames.scale, used, None)


def _misfit(model: Model, frames: Frames, pose: Poses) -> Array:
    return jnp.clip(jnp.nan_to_num(linearised(model, frames, pose).chi_square, nan=1e12), 0, 1e12)


def _explains(model: Model, frames: Frames, pose: Poses) -> Array:
    """Whether `pose` accounts for nearly all that the rig reads. A pair's wrong root does not; its noisy one does."""
    left = linearised(model, frames._replace(weights=frames.even), pose).chi_square
    return left < RIGHT_ROOT**2 * total(total((frames.values * frames.even) ** 2))


def _disagreement(model: Model, now: _Evidence, solution: Solution) -> Array:
    """What speaks against a pair's exact solution: the other sensors or, with none, the magnet's strength."""
    if model.counts != PAIR:
        beyond = jnp.minimum(outside(model, solution.pose[:3], solution.covariance), MOST_BEYOND)
        return _misfit(model, now.frames, solution.pose) * (1 + beyond)
    along = normalised(solution.pose[3:])
    variance = jnp.minimum(quadratic(solution.covariance[3:, 3:], along), (VAGUE * now.strength) ** 2)
    return jnp.minimum(jnp.nan_to_num((dot(along, solution.pose[3:]) - now.strength) ** 2 / variance), IMPOSSIBLE)


def _follow_runs(model: Model, two: Model, evidence: _Evidence) -> _Choice:
    def step(previous: _Choice, now: _Evidence) -> tuple[_Choice, _Choice]:
        choice, follows = _newton(model, two, previous, now)
        if model.counts != PAIR:
            choice, follows = _beside_lead(two, now, choice, follows), follows | now.sure
        rows = jax.tree.map(lambda a: jnp.moveaxis(a, -1, 0), now)
        restart = functools.partial(_restart, model, two)
        lost = ~follows & (now.pair.used == CHANNELS)
        choice = map_selected(restart, (previous, rows), tile_size(len(lost), CHANNELS, 12), lost, choice)
        return choice, choice

    runs = jax.tree.map(lambda a: jnp.moveaxis(a.reshape(*a.shape[:-1], -1, RUN), -1, 0), evidence)
    zeros = jnp.zeros_like(runs.strength[0])
    _, choices = lax.scan(
        step, _Choice(zeros[:, None] + jnp.full(two.unknowns, ANYWHERE, zeros.dtype), zeros - 1, zeros > 0), runs
    )
    return jax.tree.map(lambda a: a.swapaxes(0, 1).reshape(-1, *a.shape[2:]), choices)


def _stride(two: Model, poses: Array, before: Poses) -> Array:
    """The squared distance of `poses` from the one before, in units of what can pass for noise and motion."""
    return total((poses[:3] - before[:3, None]) ** 2) / (WIDE * two.nearest_sensor(before[:3])) ** 2


def _newton(model: Model, two: Model, previous: _Choice, now: _Evidence) -> tuple[_Choice, Array]:
    """The pose that follows from the previous β, and whether it is exact, close by and about as credible."""
    before = previous.pose.T
    poses = in_pair_frame(two, now.pair, follow, before[:3])
    stride = _stride(two, poses, before)
    pose, stride = pick((poses, stride), stride)
    solution = solved(now.pair, pose, normal_equations(two, now.pair, pose))
    cost = outside(two, pose[:3], solution.covariance) + _disagreement(model, now, solution)
    credible = cost < CREDIBLE * jnp.minimum(previous.cost, 2 * (model.channels - model.unknowns + 1)) + 1e-3
    pose = jnp.where(now.pair.used == CHANNELS, pose + solution.step, ANYWHERE)
    return _Choice(pose.T, cost, previous.ambiguous), (solution.chi_square < EXACT) & (stride < 1) & credible


def _beside_lead(two: Model, now: _Evidence, choice: _Choice, follows: Array) -> _Choice:
    """`choice` where it `follows`, and elsewhere the pair's own least-squares pose next to the lead."""
    pose, _ = descend(two, now.pair, now.lead, STEPS[now.lead.dtype.name])
    return choice._replace(pose=jnp.where(follows, choice.pose.T, pose).T, ambiguous=choice.ambiguous & ~now.sure)


def _restart(model: Model, two: Model, rows: tuple[_Choice, _Evidence], count: Array) -> _Choice:
    """The best of the polynomial's roots, and of the poses next to the previous one and the other pairs'."""
    previous, now = rows[0], jax.tree.map(lambda a: jnp.moveaxis(a, 0, -1), rows[1])
    hints = jnp.stack([previous.pose.T, now.lead], 1)
    solutions, normals, cost = candidates(
        two, now.pair, jnp.concatenate([likeliest_starts(two, now.pair), hints], 1), steps=STEPS[hints.dtype.name]
    )
    flat = jax.tree.map(lambda a: a.reshape(*a.shape[:-2], -1), solutions)
    cost += _disagreement(model, each_start(now, len(cost)), flat).reshape(cost.shape)
    # Continuity breaks ties, but counts for nothing where the readings have shown themselves to be exact.
    jump = jnp.minimum(_stride(two, solutions.pose, previous.pose.T), MOST_JUMP) * jnp.clip(100 * previous.cost, 0, 1)
    best, normal, least = pick((solutions.pose, normals, cost), cost + jump)
    return _Choice(best.T, least, has_rival(solutions.pose, cost, best, normal))
