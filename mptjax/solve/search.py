"""The thorough search: many starts for each frame, which also shows whether its best pose has a rival."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax.arrays import dot
from mptjax.lanes import diagonal, map_tiles, quadratic, tile_size, total
from mptjax.results import Status, flag
from mptjax.solve.model import ANYWHERE, Conditions, Frames, Model, each_start, prepare
from mptjax.solve.newton import Pose, Solution, advance, descend, linearised, solved, with_strength
from mptjax.solve.pair import likeliest_starts
from mptjax.solve.ranking import pick
from mptjax.solve.start import Grid, best_points, fine_grid
from mptjax.solve.verdict import RIVAL, RIVALLED, Rows, doubts, is_sparse, outside, report


@jax.jit
def search_block(model: Model, rows: tuple[Array, Conditions], count: Array) -> Rows:
    return over_search_tiles(_search, model, rows, count)


def over_search_tiles(function: Callable[..., Any], model: Model, rows: tuple[Any, ...], count: Array) -> Any:
    """`function(model, grid, *tile of rows)`, in tiles sized for the many starts of a search."""
    grid = None if model.is_pair else fine_grid(model)
    tile = tile_size(len(rows[0]), sum(model.counts), 4 if model.is_pair else 16)
    return map_tiles(lambda part: function(model, grid, *part), rows, tile, count)


def starts_for(model: Model, grid: Grid | None, frames: Frames) -> Float[Array, "6 k lanes"]:
    """The best point in each group of the `grid` or, for a pair of sensors, the polynomial's roots."""
    starts = likeliest_starts(model, frames) if grid is None else best_points(grid, frames)
    return jnp.where(frames.used < model.unknowns, ANYWHERE, starts)


def candidates(
    model: Model, frames: Frames, starts: Float[Array, "6 k lanes"], hold: Any = True, steps: int = 60
) -> tuple[Solution, Array, Array]:
    """Descend from each start. Returns the solutions, their normal equations and their costs, (·, k, lanes).

    The cost is the chi-square, plus a bounded penalty for lying outside the volume.
    """
    wide = each_start(frames, starts.shape[1])

    order = jnp.repeat(np.arange(starts.shape[1]), starts.shape[2])
    # Even weights are scaled as if for 1% noise, which sets how far their stages converge.
    even = 100 * wide.even
    # A sensor that the magnet almost touches hides it from a search, so every other start at first ignores it.
    aloof = jnp.where(order % 2 == 1, even * wide.even**2, even)

    def stage(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        pose, normal = state
        pose = jnp.where(index == 2, _with_far_side(model, pose, normal[6, 6].reshape(starts.shape[1:])), pose)
        weights = lax.select_n(index, aloof, even, even, wide.weights)
        return descend(
            model, wide._replace(weights=weights), pose, jnp.where(index == 3, steps, 12), hold & (index == 3)
        )

    pose = starts.reshape(6, -1)
    state = (pose, jnp.zeros((7, 7, pose.shape[-1]), pose.dtype))
    pose, normal = stage(jnp.int32(3), state) if model.is_pair else lax.fori_loop(0, 4, stage, state)
    solution = solved(wide, pose, normal, hold)
    cost = solution.chi_square + jnp.minimum(outside(model, pose[:3], solution.covariance), 2 * RIVAL)
    cost = jnp.nan_to_num(cost, nan=jnp.inf)
    return jax.tree.map(lambda a: a.reshape(*a.shape[:-1], starts.shape[1], -1), (solution, normal, cost))


def has_rival(poses: Array, cost: Array, best: Pose, normal: Array) -> Array:
    """Whether any of `poses` is about as good as the `best`, yet beyond what its error ellipsoid accounts for."""
    apart = quadratic(normal[:6, :6, None], poses - best[:, None]) > 2 * RIVAL
    return total(apart & (cost < cost.min(0) + RIVAL), jnp.logical_or)


def _with_far_side(model: Model, pose: Pose, cost: Float[Array, "k lanes"]) -> Pose:
    """The worst start replaced by the best one's image through its nearest sensor, which reads both alike."""
    poses = pose.reshape(6, *cost.shape)
    best = pick(poses, cost)
    offsets = model.sensors[:, 0] - best[:3, None]
    image = jnp.concatenate([best[:3] + 2 * pick(offsets, dot(offsets, offsets)), best[3:]])
    return jnp.where(np.arange(len(cost))[:, None] == cost.argmax(0), image[:, None], poses).reshape(6, -1)


def _search(model: Model, grid: Grid | None, readings: Array, conditions: Conditions) -> Rows:
    frames = prepare(model, readings, conditions)
    solutions, normals, cost = candidates(model, frames, starts_for(model, grid, frames))
    # Where frames fit worse than their noise allows, differences in chi-square count for as much less.
    cost -= solutions.chi_square * (1 - 1 / jnp.clip(conditions.noise[:, 2], 1, 30))
    best, normal = pick((solutions, normals), cost)
    rival = has_rival(solutions.pose, cost, best.pose, normal)
    if is_sparse(model):
        best = best._replace(covariance=best.covariance + _bend(model, frames, best))
    status = doubts(model, frames, conditions.noise[:, 2], best)
    return report(
        model, frames, best, status | flag(rival & (frames.used >= model.unknowns), Status.AMBIGUOUS.value | RIVALLED)
    )


def _bend(model: Model, frames: Frames, solution: Solution) -> Array:
    """What the covariance must gain where the valley of good fits curves away from a long, thin error ellipsoid."""
    covariance = solution.covariance
    column = pick(covariance[:, :3], -diagonal(covariance)[:3])
    along = column * lax.rsqrt(total(abs(column[:3]), jnp.maximum) + 1e-30)
    along = advance(model, solution.pose, along) - solution.pose
    here, there = (linearised(model, frames, with_strength(frames, p)) for p in (solution.pose, solution.pose + along))
    curvature = there.residual - here.residual + total(here.jacobian * along[:, None])
    shift = 2.5 * total(covariance * jnp.sum(here.jacobian * curvature, 1)[:, None])
    return jnp.nan_to_num(shift[:, None] * shift)
