"""What each frame of a track gets: the smoothed pose, a bridge across a gap, its own fit, or nothing."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mptjax._core.arrays import Numeric, Scalar, namespace
from mptjax._core.lanes import Count, map_tiles, position_variance, tile_size
from mptjax._core.series import neighbours
from mptjax._core.statistics import chi_square_quantile
from mptjax._runtime.blocks import frame_by_frame, map_blocks
from mptjax._runtime.kernels import Kernel
from mptjax.conditions.clock import Timing
from mptjax.conditions.conditions import Conditions
from mptjax.results import Status, flag
from mptjax.smooth.anchors import Anchors
from mptjax.smooth.path import COORDINATES
from mptjax.smooth.window import FED, UNSETTLED, Smoothed
from mptjax.solve.model import Model
from mptjax.solve.verdict import WALL, WIDE, Rows, outside

BRIDGE = 0.25
"""The largest standard error, in rig sizes, at which a bridged pose still says anything."""
POOR = 4.5
"""How rare, in deviations, a chi-square must be to fail. It is above that of one frame, as a path also lags a turn."""
ASTRAY = 5.0
"""How far the path may be from a frame's own good fit, in that fit's whole standard errors."""
SPIKES = 2.5
"""A path that fits all but so many channels is believed over the frame's own fit, which can absorb a spike."""
MOST_BEND = 0.01
"""The largest relative error of a sensor within its range."""


class _Context(NamedTuple):
    """For each frame. It is `enclosed` by anchors with no long gap, or `near` one at an end of the recording."""

    enclosed: Numeric
    near: Numeric
    present: Numeric
    ambiguous: Numeric
    bad_time: Numeric
    tolerance: Numeric
    strength: Numeric
    tick: Numeric
    imposed: Numeric
    unseen_bend: Numeric
    lagging: Numeric


def outcome(
    model: Model,
    conditions: Conditions,
    time: Timing,
    anchors: Anchors,
    smoothed: Smoothed,
    fits: Rows | None,
    lagging: Numeric,
    imposed: bool,
    max_gap: int,
    block: int,
) -> dict[str, Numeric]:
    """The fields of the `Track`, each (recordings, frames, ·). An `imposed` smoothness holds even if it fits poorly.

    `lagging` is a factor on each frame's covariance.
    """
    xp, frames = namespace(anchors, time), time.bad.shape[1]
    before, after = neighbours(anchors.chosen.anchored & ~time.bad)
    short, sides = after - before - 1 <= max_gap, (before >= 0) * 1 + (after < frames)
    context = _Context(
        short & (sides == 2),
        short & (sides == 1),
        anchors.present,
        anchors.chosen.ambiguous,
        time.bad,
        conditions.noise.tolerance[:, None],
        anchors.strength,
        xp.where((~time.bad).sum(-1, keepdims=True) > 1, time.tick, np.nan).astype(anchors.strength.dtype),
        np.full((1, 1), imposed),
        conditions.unseen_bend[:, None],
        lagging,
    )
    return frame_by_frame(functools.partial(map_blocks, _block, model, size=block), (smoothed, fits, context))


@Kernel
def _block(model: Model, rows: tuple[Smoothed, Rows | None, _Context], count: Count) -> dict[str, Array]:
    return map_tiles(lambda part: _decide(model, *part), rows, tile_size(len(rows[0].kept), 1), count)


def _decide(model: Model, smoothed: Smoothed, fits: Rows | None, context: _Context) -> dict[str, Numeric]:
    position, covariance = jnp.transpose(smoothed.pose[:, :3]), jnp.moveaxis(smoothed.covariance[:, :3, :3], 0, -1)
    spread, nearest = position_variance(covariance), model.nearest_sensor(position)
    fed = smoothed.fixes_a_pose & (smoothed.kept > FED * smoothed.used)
    fitting = smoothed.chi_square <= context.tolerance * chi_square_quantile(smoothed.kept, POOR)
    contested = jnp.array(False) if fits is None else fits.rivalled
    held = context.enclosed | (context.near & ~contested)
    measured = held & fed & fitting
    if fits is not None:  # a wide tolerance can let a path pass that has dropped the channels which contradict it
        apart = (fits.position - model.origin) / model.length - position.T
        allowed = ASTRAY**2 * context.tolerance * jnp.trace(fits.covariance[:, :3, :3], axis1=1, axis2=2)
        strained = (smoothed.kept < smoothed.used - SPIKES) | (
            smoothed.chi_square > chi_square_quantile(smoothed.kept, POOR)
        )
        measured &= ~(
            strained & (fits.status == 0) & (jnp.sum(apart**2, 1) * model.length**2 > allowed) & ~context.imposed
        )
    bridged = ~measured & context.enclosed & (spread < BRIDGE**2)
    status = (
        flag(~measured & (~fed | (smoothed.used < COORDINATES)) & ~context.bad_time, Status.INTERPOLATED)
        | flag(~measured & (smoothed.used >= COORDINATES), Status.POOR_FIT)
        | flag(~(smoothed.unsettled < UNSETTLED**2), Status.NOT_CONVERGED)
        | flag(context.ambiguous | (measured & ~(spread < (WIDE * nearest) ** 2)), Status.AMBIGUOUS)
        | flag(outside(model, position, covariance) > WALL**2, Status.OUTSIDE_VOLUME)
    )
    moment_unit = model.moment_unit * context.strength[:, None]
    units = jnp.repeat(jnp.concatenate([model.length + 0 * moment_unit, moment_unit], 1), 3, 1)
    own = Rows(
        model.origin + model.length * smoothed.pose[:, :3],
        moment_unit * smoothed.pose[:, 3:],
        (context.lagging[:, None, None] * smoothed.covariance + _of_bend(context, nearest, spread))
        * (units[:, None] * units[..., None]),
        smoothed.chi_square,
        jnp.round(smoothed.kept).astype(jnp.int32),
        status,
        jnp.zeros_like(fed),
    )
    shown, moving = measured | bridged, (measured | bridged) & ~context.bad_time
    reason = (
        jnp.where(smoothed.used < COORDINATES, int(Status.TOO_FEW_CHANNELS), int(Status.POOR_FIT)) * ~context.bad_time
    )
    if fits is not None:
        alone = (
            context.present
            & jnp.isfinite(fits.chi_square)
            & (smoothed.loose | (~measured & (~bridged | ((fits.status == 0) & ~context.imposed))))
        )
        own = jax.tree.map(lambda a, b: _where(alone, a, b), fits, own)
        shown, moving = shown | alone, moving & (measured | ~alone)
        known = jnp.isfinite(fits.chi_square) | (fits.status & (Status.ABSENT | Status.POOR_FIT).value > 0)
        reason = jnp.where((fits.status > 0) & known, fits.status, reason)

    status = jnp.where(shown, own.status, reason) | flag(context.bad_time, Status.BAD_TIME)
    fields: dict[str, Numeric] = {name: _where(shown, getattr(own, name), jnp.nan) for name in Rows._fields[:4]}
    timed = jnp.isfinite(context.tick)
    moving &= timed
    fields |= {"dof": own.dof * shown, "status": status | flag((status == 0) & timed & ~moving, Status.NOT_CONVERGED)}
    per_second = jnp.repeat(jnp.stack([model.length, 1]), 3) / jnp.where(moving, context.tick, 1)[:, None]
    for suffix, values in (("", smoothed.rates), ("_error", smoothed.rate_errors)):
        values = _where(moving, values * per_second, jnp.nan)
        fields |= {f"velocity{suffix}": values[:, :3], f"angular_velocity{suffix}": values[:, 3:]}
    return fields


def _of_bend(context: _Context, nearest: Array, spread: Array) -> Array:
    """The covariance from a bend that the readings cannot rule out. Beside a sensor, it dwarfs that from the noise.

    A relative error of the nearest sensor turns the moment by as much, and changes the distance by a third of it.
    Only what exceeds the `spread` counts: elsewhere the noise covers it, and most sensors are better than feared.
    """
    millitesla = 1.5e-3 * context.strength / jnp.maximum(nearest, 1e-3) ** 3
    share = jnp.minimum(context.unseen_bend * jnp.minimum(millitesla, 1e3) ** 2, MOST_BEND)
    turn = jnp.fmax(share**2 - spread * (3 / nearest) ** 2, 0)
    return jax.vmap(jnp.diag)(jnp.repeat(jnp.stack([turn * (nearest / 3) ** 2, turn], 1), 3, 1))


def _where(condition: Numeric, first: Numeric, second: Scalar) -> Array:
    return jnp.where(condition.reshape(-1, *[1] * (first.ndim - 1)), first, second)
