"""One attempt on some frames: take magnets away, put them where they explain most, and refit all together."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool

from mptjax._core.arrays import TINY, Numeric
from mptjax._core.lanes import Count, gram, identity, map_tiles, tile_size, total, whiten
from mptjax._core.ranking import pick, ranks
from mptjax._core.statistics import choose
from mptjax._runtime.kernels import Kernel
from mptjax.results import Status
from mptjax.rig.instrument import each_magnet, is_present
from mptjax.solve.frames import Frames, Observed, from_si, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import LAST_GAIN, Poses, descend, linearised, pinned, solved, with_source
from mptjax.solve.several.verdict import judged, significance
from mptjax.solve.start import RIDGE, Grid, best_points, scattered_grid
from mptjax.solve.verdict import Rows

PLACING_STEPS, ROUGH_STEPS, STEPS = 3, 8, 8
"""The most steps with even weights after each placing and after the last, and then (in float32) with the true ones."""
ROUGH_GAIN = 1e-3
"""What a last step with even weights may gain, in squares of a typical reading."""
PRICE = 30.0
"""The chi-square that a magnet must explain. The best of all places explains about 20 of noise alone."""
PROGRESS = 2.0
"""The gain in chi-square that makes it worth going on with a fit."""
SUSPECT = 6.0
"""A fit is tried without a magnet whose moment is under this many standard errors."""
FEW = 4
"""Beside fewer magnets than this, the place that best explains what they leave is usually right."""
AFRESH = 5
"""One search in this many forgets the best fit so far."""


class Trial(NamedTuple):
    """For each frame: its `best` fit so far, the searches that it has had, and the `level` of a good fit's variance.

    A frame that `follows` starts from this `position` and `moment`, and any other from its best fit.
    """

    observed: Observed
    best: Rows
    tries: Numeric
    level: Numeric
    searched: Numeric
    follows: Numeric
    position: Numeric
    moment: Numeric


@Kernel
def attempt_block(shared: tuple[Model, Numeric], rows: Trial, count: Count) -> tuple[Rows, Array]:
    """The better of each frame's best fit and a new one, and whether that calls for a further attempt.

    A frame that is `searched` has all absent magnets placed. Any other follows, or tries without a suspect magnet.
    """
    model, number = shared
    grid = scattered_grid(model, number)
    return map_tiles(lambda part: _attempt(model, grid, part), rows, tile_size(len(rows.tries), model.channels), count)


def _attempt(model: Model, grid: Grid, trial: Trial) -> tuple[Rows, Array]:
    frames, best = prepare(model, trial.observed), trial.best
    pose = each_magnet(from_si(model, frames, trial.position, trial.moment))
    kept = ~_taken_away(model, trial) & (frames.used >= model.unknowns)
    pose = pose.at[3:].multiply(kept.ravel()).reshape(-1, len(frames.used))
    found = judged(
        model,
        frames,
        trial.observed,
        solved(
            frames, *_refitted(model, grid, frames, pose, trial.searched, (trial.searched & (trial.tries > 0)).any())
        ),
    )

    def cost(rows: Rows) -> Array:
        return jnp.nan_to_num(rows.chi_square / trial.level - PRICE / len(pose) * model.magnets * rows.dof, nan=jnp.inf)

    improved = cost(found) < cost(best) - PROGRESS
    best = choose((cost(found) < cost(best)) | jnp.isnan(best.chi_square), found, best)
    unsettled = best.status & Status.NOT_CONVERGED.value > 0
    return best, improved & (unsettled | (_standing(model, best).min(0) < SUSPECT**2 * trial.level))


def _standing(model: Model, rows: Rows) -> Array:
    """Each magnet's `significance`, (magnets, lanes), which is infinite for an absent one."""
    found = significance(rows.moment.T.reshape(3, model.magnets, -1), rows.covariance.transpose(2, 3, 1, 0))
    return jnp.where(found > 0, found, jnp.inf)


def _taken_away(model: Model, trial: Trial) -> Bool[Array, "magnets lanes"]:
    """A search takes each magnet in turn, the faintest first. Later it also takes the nearest other, or all."""
    standing, tries = _standing(model, trial.best), trial.tries
    order = ranks(standing)
    suspect = (order == 0) & (standing < SUSPECT**2 * trial.level) & ~trial.follows
    chosen = order == (tries - 1 - tries // AFRESH) % model.magnets
    position = jnp.nan_to_num(trial.position.T.reshape(3, model.magnets, -1))
    nearness = ranks(total((position - pick(position, -chosen.astype(position.dtype))[:, None]) ** 2))
    taken = (nearness <= (tries > 1)) & jnp.isfinite(standing).all(0) | (tries % AFRESH == 0)
    return jnp.where(trial.searched, taken, suspect)


def _refitted(
    model: Model, grid: Grid, frames: Frames, pose: Poses, searched: Numeric, crowded: Any
) -> tuple[Poses, Array]:
    """Each stage of a search places one magnet, with even weights. One loop keeps one copy of the solver.

    A place is judged with the other magnets refitted only where that is worth its cost: among many, or in a frame that
    has proved `crowded`. Beside seven others, it makes a search five times as likely to succeed.
    """

    def absent(pose: Array) -> Array:
        return ~is_present(each_magnet(pose)).reshape(model.magnets, -1)

    even = frames._replace(weights=frames.even)

    def alone(pose: Array) -> Array:
        return best_points(
            grid, frames._replace(values=frames.values - with_source(model, frames).read(pose, 1.0, frames.scale).value)
        )

    def beside_others(pose: Array) -> Array:
        rows = linearised(model, even, pose)
        normal = pinned(gram(rows.jacobian), even, pose)[0]
        absorbed = whiten(normal * (1 + 10 * RIDGE * identity(len(normal), normal)), rows.jacobian)
        left = rows.residual[0] - (absorbed * (absorbed * rows.residual).sum(1, keepdims=True)).sum(0)
        return best_points(
            grid, frames._replace(values=left.reshape(even.values.shape) / (frames.even + TINY)), absorbed
        )

    def placed(pose: Array) -> Array:
        first = searched & absent(pose) & (np.arange(model.magnets)[:, None] == absent(pose).argmax(0))
        new = lax.cond(
            crowded | ((searched & absent(pose)).sum(0).max() <= model.magnets - FEW), beside_others, alone, pose
        )
        return jnp.where(first, new, pose.reshape(len(new), model.magnets, -1)).reshape(pose.shape)

    vacant = (searched & absent(pose) & (frames.used >= model.unknowns)).sum(0, dtype=jnp.int32)
    last = jnp.where(searched.any(), vacant.max(), -1)

    def stage(index: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        exact, placing = index > last, (index > 0) & (index <= last)
        pose = lax.cond(placing, placed, lambda pose: pose, state[0])
        weighted = frames._replace(weights=jnp.where(exact, frames.weights, frames.even))
        steps = jnp.where(exact, STEPS * pose.dtype.itemsize // 4, jnp.where(index == last, ROUGH_STEPS, PLACING_STEPS))
        gain = jnp.where(exact, LAST_GAIN[pose.dtype.name], ROUGH_GAIN).astype(pose.dtype)
        return descend(model, weighted, pose, steps, last_gain=gain)

    blank = jnp.zeros((len(pose) + 1, len(pose) + 1, pose.shape[1]), pose.dtype)
    return lax.fori_loop(0, last + 2, stage, (pose, blank))
