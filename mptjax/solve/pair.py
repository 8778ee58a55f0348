"""Two three-axis sensors: their frame of reference, and every pose that their six readings allow."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, ArrayLike, Float

from mptjax.arrays import Numeric, cross, dot, perpendiculars, working_dtype
from mptjax.blocks import block_size, map_blocks, returned_like
from mptjax.checks import as_floats, checked
from mptjax.errors import InputError
from mptjax.lanes import diagonal, map_tiles, sweep, tile_size, total
from mptjax.rig.rig import Rig
from mptjax.solve.implicit import stationary
from mptjax.solve.model import ANYWHERE, Conditions, Frames, Model, each_start, in_si, model_of, prepare
from mptjax.solve.newton import advance, linearised, normal_equations
from mptjax.solve.ranking import lowest, repeats
from mptjax.solve.roots import STARTS, pair_starts

SOLUTIONS = 6
"""The length k of `solve_pair`'s axis of solutions."""


class PairSolutions(eqx.Module):
    """`position` (m) and `moment` (A·m²), (..., k, 3), and masks (..., k).

    `valid` solutions reproduce both fields, are distinct, and come first. The other entries are the closest fits
    found, best first. At a `singular` solution the readings do not fix the pose: its neighbours fit as well.
    """

    position: Numeric
    moment: Numeric
    valid: Numeric
    singular: Numeric


def in_pair_frame(model: Model, frames: Frames, solver: Callable[..., Array], *positions: Array) -> Array:
    """`solver(*positions, b0, b1)`, which works in the pair's frame, as poses (6, k, lanes) of the model."""
    start = model.sensors[:, 0, 0]
    line = model.sensors[:, 0, 1] - start
    length = jnp.sqrt(dot(line, line))
    basis = jnp.stack([line / length, *perpendiculars(line / length)])

    def into(vector: Array) -> Array:
        return total(basis.swapaxes(0, 1) * vector[:, None])

    def out_of(vector: Array) -> Array:
        return total(basis[:, :, None] * vector[:, None])

    rows = model.axes.swapaxes(0, 1)
    dual = jnp.stack([cross(rows[1], rows[2]), cross(rows[2], rows[0]), cross(rows[0], rows[1])])
    fields = total(dual * frames.values[:, None]) / dot(rows[0], dual[0])
    poses = solver(*(into(p - start) / length for p in positions), into(fields[:, 0]), into(fields[:, 1]))
    poses = jnp.concatenate([start[..., None] + length * out_of(poses[:3]), length**3 * out_of(poses[3:])])
    return jnp.where(jnp.isfinite(poses).all(0), poses, ANYWHERE)


def likeliest_starts(model: Model, frames: Frames) -> Float[Array, "6 4 lanes"]:
    """The four distinct roots or near-roots that fit best. With one channel missing they are only starts."""
    starts = in_pair_frame(model, frames, pair_starts)
    wide = each_start(frames._replace(weights=frames.even, strength=None), STARTS)
    misfit = linearised(model, wide, starts.reshape(6, -1)).chi_square.reshape(STARTS, -1)
    return lowest(starts, jnp.where(repeats(starts[:3], misfit, 0.02), 1e3 + misfit, misfit), 4)


def solve_pair(sensors: Float[ArrayLike, "2 3"], fields: Float[ArrayLike, "... 2 3"]) -> PairSolutions:
    """Every pose that gives exactly these `fields` (T) at two `sensors` (m).

    Nearly all readings have two exact solutions, some four, and noisy ones may have none. Only the volume, the
    magnet's strength or continuity can choose between them; `locate` and `track` do that. k is 6.
    """
    values = as_floats(fields, "fields")
    if values.shape[-2:] != (2, 3) or not values.size:
        raise InputError(f"fields must have shape (..., 2, 3), got {values.shape}")
    dtype = working_dtype(values)
    model = model_of(Rig.triaxial(checked(sensors, "sensors", (2, 3))), dtype)
    rows = values.reshape(-1, 6)
    found = map_blocks(_solve_block, model, rows, block_size(len(rows), 6))
    return returned_like(jax.tree.map(lambda a: a.reshape(*values.shape[:-2], *a.shape[1:]), found), sensors, fields)


@jax.jit
def _solve_block(model: Model, rows: Array, count: Array) -> PairSolutions:
    tile = tile_size(len(rows), 6, STARTS)

    def prepared(model: Model, rows: Array) -> Frames:
        return prepare(model, rows, Conditions.plain(len(rows), rows.dtype, noise=0))

    fixed = lax.stop_gradient(model)
    poses, valid, singular = map_tiles(
        lambda r: _search(fixed, prepared(fixed, r)), lax.stop_gradient(rows), tile, count
    )
    frames = each_start(prepared(model, rows), SOLUTIONS)
    # The relative misfit: weights at the limit of precision would overflow in the derivative.
    pose = poses.T.reshape(6, -1)
    exact = (valid & ~singular).T.ravel()
    pose = jnp.where(
        exact, stationary(model, frames._replace(weights=frames.even), jnp.where(exact, pose, ANYWHERE)), pose
    )
    position, moment = (v.reshape(SOLUTIONS, -1, 3).swapaxes(0, 1) for v in in_si(model, frames, pose))
    return PairSolutions(position, moment, valid, singular)


def _search(model: Model, frames: Frames) -> tuple[Array, Array, Array]:
    single = frames.values.dtype == jnp.float32
    starts = in_pair_frame(model, frames, pair_starts)
    wide = each_start(frames, STARTS)

    def polish(_: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        pose, best, least = state
        normal = normal_equations(model, wide, pose)
        better = normal[6, 6] < least
        step = sweep(normal, 6)[:6, 6]
        return (advance(model, pose, step), jnp.where(better, pose, best), jnp.where(better, normal[6, 6], least))

    pose = starts.reshape(6, -1)
    _, pose, chi_square = lax.fori_loop(0, 4 if single else 5, polish, (pose, pose, jnp.full_like(pose[0], jnp.inf)))
    normal = normal_equations(model, wide, pose)
    # The weights are those of rounding, so this is how far rounding alone can move the position.
    variances = -diagonal(sweep(normal, 6))[:6]
    lost = total(variances * diagonal(normal)[:6], jnp.maximum) > 0.2 / jnp.finfo(pose.dtype).eps
    singular = lost | ~(total(variances[:3]) < (1e-2 if single else 1e-4) ** 2)
    pose, chi_square, singular = (a.reshape(*a.shape[:-1], STARTS, -1) for a in (pose, chi_square, singular))
    repeated = repeats(pose[:3], chi_square, 1e-3 if single else 1e-6)
    valid = (chi_square < 1) & ~repeated & (frames.used == 6)
    cost = jnp.where(repeated, jnp.inf, chi_square)
    pose, valid, singular = lowest((pose, valid, singular), cost, SOLUTIONS)
    return pose.T, valid.T, singular.T
