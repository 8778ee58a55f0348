"""Adam on a layout, with fresh poses at every step and several starts at once."""

import abc
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array

from mptjax._core.arrays import as_precision
from mptjax._runtime.kernels import Kernel
from mptjax.design.objectives import Objective, Pool
from mptjax.rig.rig import Rig, with_closed_source

SHAKE = 1e-4
"""Gradients are taken this share of the space's size away, which breaks symmetries, and lets a sensor on a box's edge
feel both faces."""
REWEIGHTING, FORGETTING = 0.1, 1e-3
"""A case's weight follows its excess over the others within some tens of steps, which averages out the batches' noise;
and it never falls so low that it could not come back within a stage."""


class Space(eqx.Module):
    """The layouts to choose from. Each is a state: a pytree of arrays."""

    @abc.abstractmethod
    def rig_at(self, state: Any) -> Rig:
        """The rig about the pools' origin."""

    @abc.abstractmethod
    def sizes(self) -> Any:
        """For each leaf of a state, a change that crosses the space."""

    @abc.abstractmethod
    def moved(self, state: Any, step: Any) -> Any:
        """The allowed state near `state` + `step`."""

    @abc.abstractmethod
    def result(self, rig: Rig, state: Any) -> tuple[Rig, Any]:
        """The user's `rig` with this layout, and the user's parameters if there are any."""


class Stage(NamedTuple):
    """Each of `steps` averages this many `batches` of poses. `stride` is the first step, as a share of the space."""

    steps: Any
    batches: Any
    stride: Any


def _reweighted(blame: Array, values: Array) -> Array:
    """The cases' weights, moved towards the worst. The worst of one batch would mostly be the unluckiest."""
    if len(blame) == 1:
        return blame
    blame *= 1 + REWEIGHTING * jnp.clip(jnp.nan_to_num(values / jnp.sum(blame * values) - 1), -1, 1)
    return (1 - FORGETTING) * blame / blame.sum() + FORGETTING / len(blame)


@Kernel
def descend(space: Space, starts: Any, pool: Pool, stage: Stage, key: Array, objective: Objective) -> Any:
    """Improve each of `starts`, drawing batches from `pool`."""
    optimiser, sizes, dtype = optax.scale_by_adam(b2=0.99, eps=1e-30), space.sizes(), pool.poses.dtype

    def cases(state: Any, batch: Pool) -> Array:
        return jnp.ravel(objective.value(*objective.terms(space.rig_at(state), batch))).astype(dtype)

    def step(index: Array, carried: tuple[Any, ...], own: Array) -> tuple[Any, ...]:
        state, moments, usual, blame = carried
        first = jax.random.randint(jax.random.fold_in(key, index), (), 0, len(pool.poses))
        shake = optax.tree.random_like(jax.random.fold_in(own, index), state)
        shaken = jax.tree.map(lambda a, b, size: (a + SHAKE * size * b).astype(dtype), state, shake, sizes)

        def add(batch: Array, sums: Any) -> Any:
            values, pullback = jax.vjp(lambda at: cases(at, pool.batch((first + batch) % len(pool.poses))), shaken)
            found = (*pullback(blame), values)
            return jax.tree.map(lambda a, b: a + jnp.nan_to_num(b, posinf=0, neginf=0), sums, found)

        slope, values = lax.fori_loop(0, stage.batches, add, optax.tree.zeros_like((state, blame)))
        slope = as_precision(jax.tree.map(jnp.multiply, slope, sizes), dtype, jnp)
        # In units of the usual gradient, and capped: one near-singular pose would stall Adam for many steps.
        size = sum(abs(leaf).max() for leaf in jax.tree.leaves(slope)) + 1e-36
        usual = jnp.where(index == 0, size, usual * jnp.clip(size / usual, 0.01, 10) ** 0.1)
        change, moments = optimiser.update(jax.tree.map(lambda a: a / jnp.maximum(usual, size / 10), slope), moments)
        rate = stage.stride * (0.51 + 0.49 * jnp.cos(jnp.pi * index / stage.steps))
        state = space.moved(state, jax.tree.map(lambda a, size: -rate * size * a, change, sizes))
        return as_precision(state, dtype, jnp), moments, usual, _reweighted(blame, values)

    def improved(start: Any, own: Array) -> Any:
        count = jax.eval_shape(cases, start, pool.batch(0)).size
        carried = (start, optimiser.init(start), jnp.ones((), dtype), jnp.full(count, 1 / count, dtype))
        return lax.fori_loop(0, stage.steps, lambda index, carried: step(index, carried, own), carried)[0]

    return jax.vmap(improved)(starts, jax.random.split(key, len(jax.tree.leaves(starts)[0])))


@Kernel
def _evaluate(rig: Rig, pool: Pool, objective: Objective) -> Array:
    terms = lax.map(lambda index: objective.terms(rig, pool.batch(index)), jnp.arange(len(pool.poses)))
    flat = (jnp.moveaxis(a, 0, -2).reshape(*a.shape[1:-1], -1) for a in terms)
    return jnp.nan_to_num(objective.value(*flat).max(), nan=jnp.inf, posinf=jnp.inf)


def value_of(rig: Rig, pool: Pool, objective: Objective) -> float:
    """The objective's value over all of `pool`, for a `rig` about its origin."""
    rig = as_precision(with_closed_source(rig), pool.poses.dtype)
    return float(_evaluate.compiled(objective=objective)(rig, pool))
