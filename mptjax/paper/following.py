"""The paper's solver: follow β from frame to frame for every pair of sensors, and average the pairs."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mptjax._core.arrays import Numeric, dot, normalised
from mptjax._core.lanes import map_selected, quadratic, tile_size, total
from mptjax._core.ranking import pick
from mptjax.paper.beta import follow
from mptjax.paper.one_pair import CHANNELS, MOST_BEYOND, STEPS, Average, credit, explains, finished, misfit, restricted
from mptjax.rig.instrument import ANYWHERE
from mptjax.solve.frames import Frames, each_start
from mptjax.solve.model import Model
from mptjax.solve.newton import Poses, Solution, descend, normal_equations, solved
from mptjax.solve.search import candidates, has_rival
from mptjax.solve.verdict import WIDE, outside
from mptjax.sparse.branches import IMPOSSIBLE, VAGUE
from mptjax.sparse.pair import PAIR, in_pair_frame, likeliest_starts

EXACT = 0.01
"""The chi-square under which Newton's method on β has found an exact solution."""
CREDIBLE = 4.0
"""How many times its last value the evidence against a pose may grow before the roots are searched again."""
MOST_JUMP = 8.0
"""The most that a jump from the last pose counts against a root."""
RUN = 16
"""Frames that follow on from one full search. Runs are solved side by side, and an error cannot outlive its run."""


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


def sensor_pairs(counts: tuple[int, ...]) -> np.ndarray:
    """Every pair of three-axis sensors, (pairs, 2)."""
    return np.array(list(itertools.combinations(np.flatnonzero(np.equal(counts, 3)), 2))).reshape(-1, 2)


def average_of_all(model: Model, frames: Frames, strength: Numeric, weighted: bool) -> Average:
    """The average of every pair's pose. If `weighted`, each counts by how well it explains all the channels."""

    def add(tally: _Tally, pair: Numeric) -> tuple[_Tally, None]:
        two, their = restricted(model, frames, pair[:, None])
        sure = explains(model, frames, tally.lead) & ~tally.ambiguous
        choice = _follow_runs(*lax.stop_gradient((model, two, _Evidence(frames, their, strength, tally.lead, sure))))
        pose, whole = finished(two, their, choice.pose.T), their.used == CHANNELS
        left, weight = misfit(model, frames, pose), whole.astype(pose.dtype)
        if weighted and model.counts != PAIR:
            weight *= credit(frames, left)
        better = whole & (left < tally.misfit)
        best = jnp.where(better, pose, tally.lead), jnp.where(better, left, tally.misfit)
        ambiguous = tally.ambiguous & (choice.ambiguous | ~whole)
        return _Tally(tally.pose + weight * pose, tally.weight + weight, ambiguous, *best), None

    zeros = jnp.zeros((model.unknowns, len(strength)), strength.dtype)
    nothing = _Tally(zeros, zeros[0], zeros[0] == 0, zeros + ANYWHERE, zeros[0] + jnp.inf)
    (pose, weight, ambiguous, *_), _ = lax.scan(add, nothing, sensor_pairs(model.counts))
    return Average(pose / jnp.where(weight > 0, weight, 1), weight > 0, ambiguous)


def _disagreement(model: Model, now: _Evidence, solution: Solution) -> Array:
    """What speaks against a pair's exact solution: the other sensors or, with none, the magnet's strength."""
    if model.counts != PAIR:
        beyond = jnp.minimum(outside(model, solution.pose[:3], solution.covariance), MOST_BEYOND)
        return misfit(model, now.frames, solution.pose) * (1 + beyond)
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
