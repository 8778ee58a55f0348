"""`solve_pair`: every pose that the six readings of two sensors allow."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mptjax._core.arrays import Numeric, working_dtype
from mptjax._core.checks import as_floats, checked
from mptjax._core.errors import InputError
from mptjax._core.lanes import Count, diagonal, map_tiles, sweep, tile_size, total
from mptjax._core.ranking import lowest, repeats
from mptjax._runtime.blocks import block_size, map_blocks
from mptjax._runtime.devices import returned_like
from mptjax._runtime.kernels import Kernel
from mptjax.rig.instrument import ANYWHERE
from mptjax.rig.rig import Rig
from mptjax.solve.frames import Frames, Observed, each_start, in_si, prepare
from mptjax.solve.implicit import stationary
from mptjax.solve.model import Model, model_of
from mptjax.solve.newton import descend
from mptjax.sparse.pair import in_pair_frame
from mptjax.sparse.roots import STARTS, pair_starts

POLISH = {"float32": 4, "float64": 5}
"""The steps that take a root to the precision of the arithmetic."""
APART = {"float32": 1e-3, "float64": 1e-6}
"""Solutions closer than this, in rig sizes, are one."""
LOOSE = {"float32": 1e-2, "float64": 1e-4}
"""A solution that rounding alone can move this far is singular."""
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


def solve_pair(sensors: Any, fields: Any) -> PairSolutions:
    """Every pose of a point dipole that gives exactly these `fields` (..., 2, 3), in T, at two `sensors` (2, 3), in m.

    Nearly all readings have two exact solutions, some four, and noisy ones may have none. Only the volume, the
    magnet's strength or continuity can choose between them; `locate` and `track` do that. k is 6.
    """
    values = as_floats(fields, "fields")
    if values.shape[-2:] != (2, 3) or not values.size:
        raise InputError(f"fields must have shape (..., 2, 3), got {values.shape}")
    dtype = working_dtype(values)
    model = model_of(Rig.triaxial(checked(sensors, "sensors", (2, 3))), dtype)
    rows = values.reshape(-1, model.channels)
    found = map_blocks(_solve_block, model, rows, block_size(*rows.shape))
    return returned_like(jax.tree.map(lambda a: a.reshape(*values.shape[:-2], *a.shape[1:]), found), sensors, fields)


@Kernel
def _solve_block(model: Model, rows: Array, count: Count) -> PairSolutions:
    tile = tile_size(len(rows), model.channels, STARTS)

    def prepared(model: Model, rows: Array) -> Frames:
        return prepare(model, Observed.exact(rows))

    fixed = lax.stop_gradient(model)
    poses, valid, singular = map_tiles(
        lambda r: _search(fixed, prepared(fixed, r)), lax.stop_gradient(rows), tile, count
    )
    frames = each_start(prepared(model, rows), SOLUTIONS)
    # The relative misfit: weights at the limit of precision would overflow in the derivative.
    pose = poses.T.reshape(poses.shape[-1], -1)
    exact = (valid & ~singular).T.ravel()
    pose = jnp.where(
        exact, stationary(model, frames._replace(weights=frames.even), jnp.where(exact, pose, ANYWHERE)), pose
    )
    position, moment = (v.reshape(SOLUTIONS, -1, 3).swapaxes(0, 1) for v in in_si(model, frames, pose))
    return PairSolutions(position, moment, valid, singular)


def _search(model: Model, frames: Frames) -> tuple[Array, Array, Array]:
    starts, precision = in_pair_frame(model, frames, pair_starts), frames.values.dtype.name
    pose, normal = descend(
        model, each_start(frames, STARTS), starts.reshape(len(starts), -1), POLISH[precision], damping=0.0
    )
    chi_square = normal[-1, -1]
    # The weights are those of rounding, so this is how far rounding alone can move the position.
    variances = -diagonal(sweep(normal, len(pose)))[:-1]
    lost = total(variances * diagonal(normal)[:-1], jnp.maximum) > 0.2 / jnp.finfo(pose.dtype).eps
    singular = lost | ~(total(variances[:3]) < LOOSE[precision] ** 2)
    pose, chi_square, singular = (a.reshape(*a.shape[:-1], STARTS, -1) for a in (pose, chi_square, singular))
    repeated = repeats(pose[:3], chi_square, APART[precision])
    valid = (chi_square < 1) & ~repeated & (frames.used == model.channels)
    cost = jnp.where(repeated, jnp.inf, chi_square)
    pose, valid, singular = lowest((pose, valid, singular), cost, SOLUTIONS)
    return pose.T, valid.T, singular.T
