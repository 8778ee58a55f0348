"""The thorough search: many starts for each frame, which also shows whether its best pose has a rival."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import dot
from mptjax._core.lanes import Count, diagonal, map_selected, map_tiles, outer, quadratic, tile_size, total
from mptjax._core.ranking import pick
from mptjax._core.statistics import chi_square_quantile
from mptjax._runtime.kernels import Kernel
from mptjax.rig.instrument import ANYWHERE
from mptjax.solve.frames import Frames, Observed, each_start, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import (
    LAST_GAIN,
    Poses,
    Solution,
    advance,
    descend,
    linearised,
    normal_equations,
    solved,
    with_strength,
)
from mptjax.solve.start import best_points, fine_grid
from mptjax.solve.verdict import RIVAL, Rows, doubts, outside, report

ROUGH_STEPS, STEPS = 12, 60
"""The most steps in each stage with even weights, and then with the true ones."""
HOLDING_STEPS = 6
"""The steps that take a root, whose strength is free, to the known one."""
ROUGH_NOISE = 0.01
"""The noise that even weights are scaled for, which sets how far their stages converge."""
PLAIN = 2.0
"""A root needs no search if its cost is commoner than this many deviations."""
NEAR_ROOT = 0.1
"""A start that leaves under this share of the reading may lie beside a solution, however small the noise."""
MOST_DISCOUNT = 30.0
"""Where frames fit worse than their noise allows, differences in chi-square count for up to this much less."""
BEND = 2.5
"""The curvature's effect is taken at 1.6 standard errors along the valley, and grows as the square of that."""

Candidates = Float[Array, "pose starts lanes"]


@dataclasses.dataclass(frozen=True)
class Starts:
    """Where a search begins: the best point in each group of a grid. A rig with a closed form has a subclass."""

    count: ClassVar[int] = 16
    rough: ClassVar[bool] = True
    """Whether the starts are too far off to descend from with the true weights at once."""

    def finder(self, model: Model) -> Callable[[Frames], Candidates]:
        """A function that gives the starts of a tile of frames."""
        grid = fine_grid(model)
        return lambda frames: best_points(grid, frames)


class _Progress(NamedTuple):
    """A block's `poses` (frames, starts, pose), the starts that are `moving` next, and the frames then `due`."""

    poses: Array
    rows: Rows
    due: Array
    moving: Array
    steps: Array


@Kernel
def search_block(model: Model, rows: Observed, count: Count) -> Rows:
    """The best pose of each frame, and whether it has a rival."""
    if not (model.starts or Starts()).rough:
        return _from_roots(model, rows, count)

    def search(model: Model, starts_for: Callable[[Frames], Array], observed: Observed) -> Rows:
        frames = prepare(model, observed)
        return _verdict(model, frames, observed, *candidates(model, frames, starts_for(frames)))[0]

    return over_search_tiles(search, model, rows, count)


def _from_roots(model: Model, rows: Observed, count: Count) -> Rows:
    """Judge every frame by its starts as they are. Only the open starts of doubtful frames descend, side by side."""

    def begin(model: Model, starts_for: Callable[[Frames], Array], observed: Observed) -> tuple[Frames, Array]:
        frames = prepare(model, observed)
        return _transposed((frames, starts_for(frames)))

    frames, poses = over_search_tiles(begin, model, rows, count)
    size, starts, _ = poses.shape
    tile = tile_size(size, model.channels, starts)

    @jax.jit  # traced once, for its shapes and its use
    def judge(part: tuple[Observed, Frames, Array], _: Any = None) -> tuple[Rows, Array]:
        own, poses = _transposed(part[1:])
        wide, pose = each_start(own, starts), poses.reshape(len(poses), -1)
        found, unsettled = _verdict(
            model, own, part[0], *_scored(model, wide, pose, normal_equations(model, wide, pose), starts)
        )
        return found, unsettled.T

    def improve(state: _Progress) -> _Progress:
        def move(part: tuple[Array, Array], _: Array) -> Array:
            own = _transposed(jax.tree.map(lambda a: a[part[0] // starts], frames))
            return descend(model, own, part[1].T, state.steps)[0].T

        flat = state.poses.reshape(size * starts, -1)
        poses = map_selected(move, (jnp.arange(len(flat)), flat), tile, state.moving.ravel(), flat).reshape(
            state.poses.shape
        )
        found, moving = map_selected(judge, (rows, frames, poses), tile, state.due, (state.rows, state.moving))
        moving &= state.steps < STEPS
        return _Progress(poses, found, moving.any(1), moving, jnp.int32(STEPS))

    shapes, _ = jax.eval_shape(judge, jax.tree.map(lambda a: a[:tile], (rows, frames, poses)), np.int32(0))
    blank = jax.tree.map(lambda a: jnp.zeros((size, *a.shape[1:]), a.dtype), shapes)
    real = jnp.arange(size) < (size if count is None else count)
    moving = real[:, None] & np.full(starts, model.strength is not None)
    return lax.while_loop(
        lambda s: s.due.any(), improve, _Progress(poses, blank, real, moving, jnp.int32(HOLDING_STEPS))
    ).rows


def _transposed(tree: Any) -> Any:
    return jax.tree.map(jnp.transpose, tree)


def over_search_tiles(function: Callable[..., Any], model: Model, rows: Any, count: Count) -> Any:
    """`function(model, function that gives starts, tile of rows)`, in tiles sized for the many starts of a search."""
    starts = model.starts or Starts()
    find = starts.finder(model)

    def starts_for(frames: Frames) -> Array:
        return jnp.where(frames.used < model.unknowns, ANYWHERE, find(frames))

    tile = tile_size(len(jax.tree.leaves(rows)[0]), model.channels, starts.count)
    return map_tiles(lambda part: function(model, starts_for, part), rows, tile, count)


def candidates(
    model: Model, frames: Frames, starts: Candidates, hold: Any = True, steps: int = STEPS
) -> tuple[Solution, Array, Array]:
    """Descend from each start. Returns the solutions, their normal equations and their costs, (·, starts, lanes).

    The cost is the chi-square, plus a bounded penalty for lying outside the volume.
    """
    size, count, lanes = starts.shape
    wide = each_start(frames, count)
    even = wide.even / ROUGH_NOISE
    # A sensor that the magnet almost touches hides it from a search, so every other start at first ignores it.
    aloof = jnp.where(np.repeat(np.arange(count), lanes) % 2 == 1, even * wide.even**2, even)
    stages = (aloof, even, even, wide.weights)
    last = len(stages) - 1

    def stage(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        pose, normal = state
        pose = jnp.where(index == last - 1, _with_far_side(model, pose, normal[-1, -1].reshape(count, lanes)), pose)
        weighted, exact = wide._replace(weights=lax.select_n(index, *stages)), index == last
        return descend(model, weighted, pose, jnp.where(exact, steps, ROUGH_STEPS), hold & exact)

    pose = starts.reshape(size, -1)
    if (model.starts or Starts()).rough:
        blank = jnp.zeros((size + 1, size + 1, count * lanes), pose.dtype)
        pose, normal = lax.fori_loop(0, len(stages), stage, (pose, blank))
    else:
        pose, normal = descend(model, wide, pose, steps, hold)
    return _scored(model, wide, pose, normal, count, hold)


def _scored(
    model: Model, wide: Frames, pose: Poses, normal: Array, count: int, hold: Any = True
) -> tuple[Solution, Array, Array]:
    solution = solved(wide, pose, normal, hold)
    cost = solution.chi_square + jnp.minimum(outside(model, pose[:3], solution.covariance), 2 * RIVAL)
    cost = jnp.nan_to_num(cost, nan=jnp.inf)
    return jax.tree.map(lambda a: a.reshape(*a.shape[:-1], count, -1), (solution, normal, cost))


def has_rival(poses: Candidates, cost: Array, best: Poses, normal: Array) -> Array:
    """Whether any of `poses` is about as good as the `best`, yet beyond what its error ellipsoid accounts for."""
    apart = quadratic(normal[:-1, :-1, None], poses - best[:, None]) > 2 * RIVAL
    return total(apart & (cost < cost.min(0) + RIVAL), jnp.logical_or)


def _with_far_side(model: Model, pose: Array, cost: Float[Array, "starts lanes"]) -> Array:
    """The worst start replaced by the best one's image through its nearest sensor, which reads both alike."""
    poses = pose.reshape(-1, *cost.shape)
    best = pick(poses, cost)
    offsets = model.sensors[:, 0] - best[:3, None]
    image = jnp.concatenate([best[:3] + 2 * pick(offsets, dot(offsets, offsets)), best[3:]])
    return jnp.where(np.arange(len(cost))[:, None] == cost.argmax(0), image[:, None], poses).reshape(pose.shape)


def _verdict(
    model: Model, frames: Frames, observed: Observed, solutions: Solution, normals: Array, cost: Array
) -> tuple[Rows, Array]:
    """The rows of the best solutions, and those of the others (starts, lanes) whose descent could change them."""
    tolerance = observed.noise.tolerance
    cost -= solutions.chi_square * (1 - 1 / jnp.clip(tolerance, 1, MOST_DISCOUNT))
    best, normal = pick((solutions, normals), cost)
    rival = has_rival(solutions.pose, cost, best.pose, normal)
    unsettled = ~(solutions.gain < LAST_GAIN[cost.dtype.name]) & (frames.used >= model.unknowns)
    near = solutions.chi_square < NEAR_ROOT**2 * total(total((frames.values * frames.weights) ** 2))
    contested = total(unsettled & (near | (cost < cost.min(0) + 2 * RIVAL)), jnp.logical_or)
    strained = cost.min(0) > chi_square_quantile(frames.used - model.unknowns, PLAIN)
    if model.is_sparse:
        best = best._replace(covariance=best.covariance + _bend(model, frames, best))
    status = doubts(model, frames, observed, best)
    return report(model, frames, best, status, rival), unsettled & ((status != 0) | contested | strained)


def _bend(model: Model, frames: Frames, solution: Solution) -> Array:
    """What the covariance must gain where the valley of good fits curves away from a long, thin error ellipsoid."""
    covariance = solution.covariance
    column = pick(covariance[:, :3], -diagonal(covariance)[:3])
    along = column * lax.rsqrt(total(abs(column[:3]), jnp.maximum) + 1e-30)
    along = advance(model, solution.pose, along) - solution.pose
    ends = jnp.stack([solution.pose, solution.pose + along])
    both = jax.vmap(lambda pose: linearised(model, frames, with_strength(frames, pose)))(ends)
    here = jax.tree.map(lambda a: a[0], both)
    curvature = both.residual[1] - here.residual + total(here.jacobian * along[:, None])
    return jnp.nan_to_num(outer(BEND * total(covariance * jnp.sum(here.jacobian * curvature, 1)[:, None])))
