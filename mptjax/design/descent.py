"""Adam on the sensors' positions and axes, with fresh poses at every step and several starts at once."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, norm, unit
from mptjax._runtime.kernels import Kernel
from mptjax.design.constraints import Constraints, allowed_move
from mptjax.design.objectives import Objective
from mptjax.design.surface import project
from mptjax.rig.rig import Rig
from mptjax.uncertainty.information import Channels, covariance


class Design(NamedTuple):
    """The sensors' `positions` (..., sensors, 3) and the channels' `axes` (..., channels, 3)."""

    positions: Numeric
    axes: Numeric


class Stage(NamedTuple):
    """Each of `steps` averages this many `batches` of poses. `stride` is the first step, as a share of the mount."""

    steps: Any
    batches: Any
    stride: Any


def with_design(rig: Rig, design: Design) -> Rig:
    return eqx.tree_at(lambda r: (r.positions, r.axes), rig, tuple(design))


def _bound(rig: Rig, design: Design, poses: Float[Array, "pose lanes"]) -> Array:
    instrument = with_design(rig, design).instrument(poses.dtype)
    position = poses[:3] - instrument.origin[:, None]
    return covariance(instrument, Channels.of(rig, instrument), position, poses[3:], False)


def turnable(rig: Rig, limits: Constraints) -> Numeric:
    """The channels whose axis is optimised: those of single-axis sensors that are free."""
    return (np.equal(rig.counts, 1) & limits.free)[rig.sensor_of_channel][:, None]


@Kernel
def descend(
    rig: Rig,
    limits: Constraints,
    starts: Design,
    pool: Float[Array, "batches pose lanes"],
    stage: Stage,
    key: Array,
    objective: Objective,
) -> Design:
    """Improve each of `starts`, drawing batches of poses from `pool`."""
    turning, optimiser = turnable(rig, limits), optax.scale_by_adam(b2=0.99, eps=1e-30)

    def value(design: Design, poses: Array) -> Array:
        positions = jnp.where(limits.free[:, None], project(limits.mount.surface, design.positions), design.positions)
        axes = unit(design.axes) * norm(rig.axes)[:, None] if 1 in rig.counts else rig.axes
        return objective.value(_bound(rig, Design(positions, axes), poses), poses[3:])

    def step(index: Array, state: tuple[Design, Any, Array]) -> tuple[Design, Any, Array]:
        design, moments, usual = state
        draw, shake = jax.random.split(jax.random.fold_in(key, index))
        first = jax.random.randint(draw, (), 0, len(pool))
        # A slight shake breaks symmetries, and lets a sensor on a box's edge feel both faces.
        shaken = design._replace(
            positions=design.positions
            + 1e-4 * limits.size * jax.random.normal(shake, design.positions.shape, pool.dtype)
        )

        def add(batch: Array, sums: Design) -> Design:
            slope = jax.vmap(jax.grad(value), (0, None))(shaken, pool[(first + batch) % len(pool)])
            return jax.tree.map(lambda a, b: a + jnp.nan_to_num(b, posinf=0, neginf=0), sums, slope)

        slope = lax.fori_loop(0, stage.batches, add, jax.tree.map(jnp.zeros_like, design))
        # In units of the usual gradient, and capped: one near-singular pose would stall Adam for many steps.
        size = (
            abs(slope.positions).max((1, 2), keepdims=True)
            + abs(slope.axes).max((1, 2), keepdims=True) / limits.size
            + 1e-36
        )
        usual = jnp.where(index == 0, size, usual * jnp.clip(size / usual, 0.01, 10) ** 0.1)
        change, moments = optimiser.update(jax.tree.map(lambda a: a / jnp.maximum(usual, size / 10), slope), moments)
        rate = stage.stride * (0.51 + 0.49 * jnp.cos(jnp.pi * index / stage.steps))
        positions = jax.vmap(allowed_move, (None, 0, 0))(
            limits, design.positions, design.positions - rate * limits.size * change.positions
        )
        axes = jnp.where(
            turning, unit(unit(design.axes) - 4 * rate * change.axes) * norm(rig.axes)[:, None], design.axes
        )
        return Design(positions, axes.astype(pool.dtype)), moments, usual

    return lax.fori_loop(
        0, stage.steps, step, (starts, optimiser.init(starts), jnp.ones_like(starts.positions[:, :1, :1]))
    )[0]


@Kernel
def evaluate(rig: Rig, design: Design, pool: Float[Array, "batches pose lanes"], objective: Objective) -> Array:
    """The objective's value for one design, over all the poses of `pool`."""
    bounds = lax.map(lambda poses: _bound(rig, design, poses), pool)
    flat = (jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1) for a in (bounds, pool[:, 3:]))
    return jnp.nan_to_num(objective.value(*flat), nan=jnp.inf, posinf=jnp.inf)
