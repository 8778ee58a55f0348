"""The maximum-likelihood pose of each frame: a quick attempt on all, a thorough one on the doubtful."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax.arrays import dot, is_traced
from mptjax.blocks import map_blocks, redo_rows
from mptjax.lanes import map_tiles, pick, quadratic, sweep, tile_size, total
from mptjax.results import Status, flag
from mptjax.solve.model import ANYWHERE, Conditions, Frames, Model, each_start, from_si, prepare
from mptjax.solve.newton import (
    Pose,
    advance,
    descend,
    normal_equations,
    pinned,
    stationary,
    tolerance,
    with_strength,
)
from mptjax.solve.pair import likeliest_starts
from mptjax.solve.start import Grid, best_points, coarse_grid, fine_grid
from mptjax.solve.verdict import RIVAL, WIDE, Rows, Solution, doubts, outside, report

EVEN_STEPS = 2
SAFE_DOF = 5
"""With fewer spare channels than this, a wrong pose can fit well, so a good fit does not end the search."""


def fit_rows(model: Model, readings: Float[Array, "n channels"], conditions: Conditions, size: int) -> Rows:
    """Fit each row of `readings`, in blocks of `size`. Derivatives are implicit: no iteration is differentiated."""
    fit = _differentiable if is_traced(model, readings, conditions) else _fit
    return fit(model, (readings, conditions), size)


def _fit(model: Model, rows: tuple[Array, Conditions], size: int) -> Rows:
    if model.is_pair:
        return map_blocks(_thorough_block, model, rows, min(size, 1024))
    results, doubtful = map_blocks(_quick_block, model, rows, size)
    return redo_rows(_thorough_block, model, rows, max(8, size // 32), doubtful, results)


_differentiable = jax.custom_jvp(_fit, nondiff_argnums=(2,))


@_differentiable.defjvp
def _derivative(size: int, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Rows, Rows]:
    found = jax.tree.map(jnp.asarray, _differentiable(*primals, size))
    return found, jax.jvp(lambda model, rows: _at_minimum(model, rows, found), primals, tangents)[1]


@jax.jit
def _at_minimum(model: Model, rows: tuple[Array, Conditions], found: Rows) -> Rows:
    frames = prepare(model, *rows)
    pose = stationary(model, frames, lax.stop_gradient(from_si(model, frames, found.position, found.moment)))
    normal = normal_equations(model, frames, pose)
    normal = jnp.where(frames.used < model.unknowns, jnp.eye(7, dtype=pose.dtype)[..., None], normal)
    return report(model, frames, solved(frames, pose, normal), found.status)


@jax.jit
def _quick_block(model: Model, rows: tuple[Array, Conditions], count: Array) -> tuple[Rows, Array]:
    grid = coarse_grid(model)
    return map_tiles(lambda part: _quick(model, grid, *part), rows, tile_size(*rows[0].shape), count)


@jax.jit
def _thorough_block(model: Model, rows: tuple[Array, Conditions], count: Array) -> Rows:
    grid = None if model.is_pair else fine_grid(model)
    tile = tile_size(*rows[0].shape, 4 if model.is_pair else 16)
    return map_tiles(lambda part: _thorough(model, grid, *part), rows, tile, count)


def solved(frames: Frames, pose: Pose, normal: Array, hold: Any = True) -> Solution:
    """The solution of the `normal` equations at `pose`."""
    normal, held = pinned(normal, frames, pose, hold)
    swept = sweep(normal, 6)
    return Solution(pose, -swept[:6, :6] - held, swept[:6, 6], normal[6, 6], swept[6, 6])


def _quick(model: Model, grid: Grid, readings: Array, conditions: Conditions) -> tuple[Rows, Array]:
    frames = prepare(model, readings, conditions)
    unusable = frames.used < model.unknowns
    steps = EVEN_STEPS + (6 if readings.dtype == jnp.float32 else 10)

    def iterate(state: tuple[Array, Array, Solution]) -> tuple[Array, Array, Solution]:
        count, done, last = state
        exact = count >= EVEN_STEPS
        pose = jnp.where(done, last.pose, with_strength(frames, advance(model, last.pose, last.step), exact))
        weighted = frames._replace(weights=jnp.where(exact, frames.weights, frames.even))
        solution = solved(frames, pose, normal_equations(model, weighted, pose, exact), exact)
        gain = jnp.where(exact, solution.gain, jnp.inf)
        return count + 1, unusable | (gain < tolerance(pose.dtype)), solution

    start = jnp.where(unusable, ANYWHERE, best_points(grid, frames)[:, 0])
    zeros = jnp.zeros_like(start)
    state = (0, unusable, Solution(start, zeros[:, None] * zeros, zeros, zeros[0], zeros[0]))
    _, done, solution = lax.while_loop(lambda s: (s[0] < steps) & ~s[1].all(), iterate, state)
    status = doubts(model, frames, conditions.noise[:, 2], solution)
    spread = solution.covariance[0, 0] + solution.covariance[1, 1] + solution.covariance[2, 2]
    sharp = spread < (WIDE / 2 * model.nearest_sensor(solution.pose[:3])) ** 2
    sure = done & (status == 0) & sharp & (frames.used >= model.unknowns + SAFE_DOF) & ~_mirrored(model)
    return report(model, frames, solution, status), ~sure & ~unusable


def _mirrored(model: Model) -> Array:
    """Whether a pose and its mirror image in the sensors' plane may read alike, and both be allowed."""
    if min(model.counts) == 3:
        return jnp.array(False)
    sensors = model.sensors[:, 0, :, 0]
    sizes, directions = jnp.linalg.eigh(jnp.sum(sensors[:, None] * sensors, -1))
    flat = sizes[0] < 0.01 * sizes[2]
    if model.volume is None:
        return flat
    normal = directions[:, 0]
    return flat & (abs(dot(normal, model.volume.centre)) < dot(abs(normal), model.volume.half_extent))


def candidates(model: Model, frames: Frames, starts: Float[Array, "6 k lanes"]) -> tuple[Solution, Array, Array]:
    """Descend from each start. Returns the solutions, their normal equations and their costs, (·, k, lanes).

    The cost is the chi-square, plus a bounded penalty for lying outside the volume.
    """
    wide = each_start(frames, starts.shape[1])

    def stage(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        exact = index == 1
        # Even weights are scaled as if for 1% noise, which sets how far their stage converges.
        weighted = wide._replace(weights=jnp.where(exact, wide.weights, 100 * wide.even))
        return descend(model, weighted, state[0], jnp.where(exact, 40, 15), exact)

    pose = starts.reshape(6, -1)
    pose, normal = lax.fori_loop(int(model.is_pair), 2, stage, (pose, jnp.zeros((7, 7, pose.shape[-1]), pose.dtype)))
    solution = solved(wide, pose, normal)
    cost = solution.chi_square + jnp.minimum(outside(model, pose[:3], solution.covariance), 2 * RIVAL)
    return jax.tree.map(lambda a: a.reshape(*a.shape[:-1], starts.shape[1], -1), (solution, normal, cost))


def _thorough(model: Model, grid: Grid | None, readings: Array, conditions: Conditions) -> Rows:
    frames = prepare(model, readings, conditions)
    starts = likeliest_starts(model, frames) if grid is None else best_points(grid, frames)
    solutions, normals, cost = candidates(model, frames, jnp.where(frames.used < model.unknowns, ANYWHERE, starts))
    best, normal, least = pick((solutions, normals, cost), cost)
    # A rival is a good fit that the best one's own error ellipsoid does not account for.
    apart = quadratic(normal[:6, :6, None], solutions.pose - best.pose[:, None]) > 2 * RIVAL
    rival = total(apart & (cost < least + RIVAL * jnp.maximum(conditions.noise[:, 2], 1)), jnp.logical_or)
    status = doubts(model, frames, conditions.noise[:, 2], best)
    return report(model, frames, best, status | flag(rival & (frames.used >= model.unknowns), Status.AMBIGUOUS))
