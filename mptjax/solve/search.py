"""The thorough search: many starts for each frame, which also shows whether its best pose has a rival."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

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
from mptjax.solve.frames import ANYWHERE, Frames, Observed, each_start, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import LAST_GAIN, Poses, Solution, advance, descend, linearised, solved, with_strength
from mptjax.solve.start import best_points, fine_grid
from mptjax.solve.verdict import RIVAL, Rows, doubts, outside, report

ROUGH_STEPS, STEPS = 12, 60
"""The most steps in each stage with even weights, and then with the true ones."""
GLANCE = (1, 6)
"""The steps of a first look at a closed form's starts: it only examines them, unless a known strength moves them."""
ROUGH_NOISE = 0.01
"""The noise that even weights are scaled for, which sets how far their stages converge."""
PLAIN = 2.0
"""A root needs no search if its cost is commoner than this many deviations."""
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


@Kernel
def search_block(model: Model, rows: Observed, count: Count) -> Rows:
    """The best pose of each frame. Starts from a closed form are solutions, and only doubtful frames descend."""
    starts = over_search_tiles(lambda model, find, part: find(prepare(model, part)).T, model, rows, count)
    size = len(starts)
    tile = tile_size(size, model.channels, starts.shape[1])
    search = jax.jit(functools.partial(_search, model))  # traced once, for its shapes and its use
    first = np.int32(STEPS if (model.starts or Starts()).rough else GLANCE[model.strength is not None])
    shapes, _ = jax.eval_shape(search, first, *jax.tree.map(lambda a: a[:tile], (rows, starts)))

    def attempt(state: tuple[Array, tuple[Rows, Array]]) -> tuple[Array, tuple[Rows, Array]]:
        steps, (_, doubtful) = state
        return jnp.int32(STEPS), map_selected(
            lambda part, _: search(steps, *part), (rows, starts), tile, doubtful, state[1]
        )

    blank = jax.tree.map(lambda a: jnp.zeros((size, *a.shape[1:]), a.dtype), shapes)
    real = jnp.arange(size) < (size if count is None else count)
    return lax.while_loop(lambda state: state[1][1].any(), attempt, (first, (blank, real)))[1][0]


def over_search_tiles(function: Callable[..., Any], model: Model, rows: Any, count: Count) -> Any:
    """`function(model, function that gives starts, tile of rows)`, in tiles sized for the many starts of a search."""
    starts = model.starts or Starts()
    find = starts.finder(model)

    def starts_for(frames: Frames) -> Array:
        return jnp.where(frames.used < model.unknowns, ANYWHERE, find(frames))

    tile = tile_size(len(jax.tree.leaves(rows)[0]), model.channels, starts.count)
    return map_tiles(lambda part: function(model, starts_for, part), rows, tile, count)


def candidates(
    model: Model, frames: Frames, starts: Candidates, hold: Any = True, steps: Any = STEPS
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
    solution = solved(wide, pose, normal, hold)
    cost = solution.chi_square + jnp.minimum(outside(model, pose[:3], solution.covariance), 2 * RIVAL)
    cost = jnp.nan_to_num(cost, nan=jnp.inf)
    return jax.tree.map(lambda a: a.reshape(*a.shape[:-1], count, lanes), (solution, normal, cost))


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


def _search(model: Model, steps: Array, observed: Observed, starts: Array) -> tuple[Rows, Array]:
    """The rows after so many `steps` from `starts` (lanes, starts, pose), and the frames that more steps may change."""
    frames, tolerance = prepare(model, observed), observed.noise.tolerance
    solutions, normals, cost = candidates(model, frames, starts.T, steps=steps)
    cost -= solutions.chi_square * (1 - 1 / jnp.clip(tolerance, 1, MOST_DISCOUNT))
    best, normal = pick((solutions, normals), cost)
    rival = has_rival(solutions.pose, cost, best.pose, normal)
    # A start that is no solution yet could become the best or a rival, if it already fits about as well.
    contested = total((solutions.gain > LAST_GAIN["float32"]) & (cost < cost.min(0) + 2 * RIVAL), jnp.logical_or)
    strained = cost.min(0) > chi_square_quantile(frames.used - model.unknowns, PLAIN)
    if model.is_sparse:
        best = best._replace(covariance=best.covariance + _bend(model, frames, best))
    status = doubts(model, frames, observed, best)
    doubtful = ((status != 0) | contested | strained) & (frames.used >= model.unknowns) & (steps < STEPS)
    return report(model, frames, best, status, rival), doubtful


def _bend(model: Model, frames: Frames, solution: Solution) -> Array:
    """What the covariance must gain where the valley of good fits curves away from a long, thin error ellipsoid."""
    covariance = solution.covariance
    column = pick(covariance[:, :3], -diagonal(covariance)[:3])
    along = column * lax.rsqrt(total(abs(column[:3]), jnp.maximum) + 1e-30)
    along = advance(model, solution.pose, along) - solution.pose
    here, there = (linearised(model, frames, with_strength(frames, p)) for p in (solution.pose, solution.pose + along))
    curvature = there.residual - here.residual + total(here.jacobian * along[:, None])
    return jnp.nan_to_num(outer(BEND * total(covariance * jnp.sum(here.jacobian * curvature, 1)[:, None])))
