"""Starting poses from a search over trial positions.

From afar every source is a dipole. Its field is linear in the moment, so the best moment at each trial position,
and how much of the reading it explains, come from two matrix products and a 3 × 3 solve.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import TINY, Numeric, dot, matmul
from mptjax._core.lanes import stored, total
from mptjax._core.ranking import pick
from mptjax.rig.volume import Box, Volume
from mptjax.solve.frames import Frames
from mptjax.solve.model import Model
from mptjax.sources.dipole import field

REGION = 0.8
"""With no volume, starts fill a cube of this half-side, in rig sizes: just within the sensors."""
NEAREST, FARTHEST = 0.4, 8.0
"""The range of distances from the rig's middle, in rig sizes, that a thorough search covers."""
POINTS_A_SENSOR, POINTS, AROUND = 6, (96, 512), 1.5
"""A scattered grid's size and its limits, and how far from a sensor it reaches, in rig sizes."""
RIDGE = 1e-5
"""Keeps the moment finite at a trial position whose sensors cannot see one of its components."""
_PAIRS = ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1))
_OCTANTS = np.indices((2, 2, 2)).reshape(3, -1).T


class Grid(NamedTuple):
    """Trial positions (3, points, groups), and each channel's response to a unit moment at them."""

    points: Array
    responses: Float[Array, "rows channels"]
    products: Float[Array, "rows slots sensors"]


def spread_points(count: int) -> np.ndarray:
    """Evenly spread points of the unit cube that line up with no plane of sensors (the R₃ sequence)."""
    return (0.5 + np.arange(1, count + 1)[:, None] / 1.2207440846057596 ** np.arange(1, 4)) % 1


def _region(model: Model) -> Volume:
    return model.volume or Box(np.full(3, -REGION), np.full(3, REGION))


def coarse_grid(model: Model, attempt: Numeric) -> Grid:
    """One group of points over the volume, or around the sensors if there is none; new ones for each attempt."""
    lattice = np.indices((3, 3, 3)).reshape(3, -1).T
    shifts = np.concatenate([0.47 + 0.06 * spread_points(27)[None], spread_points(81).reshape(3, 27, 3)])
    fractions = jnp.asarray((lattice + shifts) / 3, model.length.dtype)[attempt]
    return _grid(model, _region(model).place(fractions[:, None]), by_sensor=True)


def fine_grid(model: Model) -> Grid:
    """Sixteen groups: the octants of the volume, and those of the space around the sensors."""
    spread = spread_points(64)[:, None]
    inside = _region(model).place(jnp.asarray((spread + _OCTANTS) / 2, model.length.dtype))
    height, turn, radius = np.moveaxis(spread * [1, np.pi / 2, 1], -1, 0)
    ring = np.sqrt(1 - height**2)
    outward = np.stack([ring * np.cos(turn), ring * np.sin(turn), height], -1) * (2 * _OCTANTS - 1)
    return _grid(model, jnp.concatenate([inside, outward * NEAREST * (FARTHEST / NEAREST) ** radius[..., None]], 1))


def scattered_grid(model: Model, attempt: Numeric) -> Grid:
    """One group that is fine enough to show a magnet beside others; a new one for each attempt.

    With no volume, the points lie around the sensors at all distances, and so densest where a field is sharpest.
    """
    count, dtype = int(np.clip(POINTS_A_SENSOR * len(model.counts), *POINTS)), model.length.dtype
    fractions = (jnp.asarray(spread_points(count), dtype) + attempt * spread_points(1).astype(dtype) ** 0.5) % 1
    if model.volume is not None:
        return _grid(model, model.volume.place(fractions)[:, None], by_sensor=True)
    height, turn, radius = fractions.T
    ring, nearest = 2 * jnp.sqrt(height * (1 - height)), len(model.counts) ** -0.5
    outward = jnp.stack([ring * jnp.cos(2 * np.pi * turn), ring * jnp.sin(2 * np.pi * turn), 2 * height - 1])
    around = model.sensors[:, 0, np.arange(count) % len(model.counts), 0]
    return _grid(model, (around + outward * nearest * (AROUND / nearest) ** radius).T[:, None], by_sensor=True)


def _grid(model: Model, points: Numeric, by_sensor: bool = False) -> Grid:
    """`by_sensor` costs a third as much, but takes a missing channel of a working sensor for a reading of zero."""
    points = stored(jnp.moveaxis(points, -1, 0).astype(model.length.dtype))
    offset = model.sensors[:, None, ..., 0] - points.reshape(3, -1, 1, 1)
    # The dipole tensor is symmetric: a channel's response to the moment is the field of its axis.
    responses = jnp.clip(jnp.nan_to_num(field(offset, model.axes[:, None, ..., 0])), -1e5, 1e5)
    products = jnp.concatenate([responses[i] * responses[j] for i, j in _PAIRS])
    if by_sensor:
        products = products.sum(1, keepdims=True)
    return Grid(points, responses.reshape(3 * offset.shape[1], -1), products)


def best_points(grid: Grid, frames: Frames, absorbed: Array | None = None) -> Float[Array, "pose groups lanes"]:
    """The pose in each group that explains most of each frame.

    With the orthonormal rows (·, channels, lanes) that other unknowns have `absorbed`, those are refitted with it.
    """
    weight, lanes = frames.even**2, frames.values.shape[-1]
    shape = (*grid.points.shape[1:], lanes)
    b = matmul(grid.responses, (weight * frames.values).reshape(-1, lanes)).reshape(3, *shape)
    if grid.products.shape[1] < len(weight):
        weight = total(weight, jnp.maximum)
    normal = matmul(grid.products.reshape(len(grid.products), -1), weight.reshape(-1, lanes)).reshape(6, *shape)
    if absorbed is not None:
        rows = (absorbed * frames.even.reshape(-1, lanes)).swapaxes(0, 1).reshape(absorbed.shape[1], -1)
        shared = matmul(grid.responses, rows).reshape(3, *shape[:2], -1, lanes)
        normal -= (1 - 10 * RIDGE) * jnp.stack([(shared[i] * shared[j]).sum(-2) for i, j in _PAIRS])
    inverse = stored(1 / (normal[0] + normal[1] + normal[2] + TINY))
    xx, yy, zz, yz, xz, xy = (normal[i] * inverse + RIDGE * (i < 3) for i in range(6))
    cofactors = (
        (yy * zz - yz * yz, yz * xz - xy * zz, xy * yz - yy * xz),
        (yz * xz - xy * zz, xx * zz - xz * xz, xy * xz - xx * yz),
        (xy * yz - yy * xz, xy * xz - xx * yz, xx * yy - xy * xy),
    )
    factor = stored(inverse / dot((xx, xy, xz), cofactors[0]))
    moment = stored(jnp.stack([dot(row, b) * factor for row in cofactors]))
    return jnp.concatenate(pick((jnp.broadcast_to(grid.points[..., None], b.shape), moment), -dot(moment, b)))
