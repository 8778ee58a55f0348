"""The maximum-likelihood pose of each frame: a quick attempt on all, a thorough one on the doubtful."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax.arrays import Numeric, is_traced
from mptjax.blocks import frame_by_frame, map_blocks, redo_rows, repeat_while
from mptjax.devices import on_cpu
from mptjax.solve.implicit import stationary
from mptjax.solve.model import Conditions, Model, from_si, prepare
from mptjax.solve.newton import normal_equations, solved
from mptjax.solve.quick import quick_block
from mptjax.solve.search import search_block
from mptjax.solve.verdict import Rows, is_sparse, report

ATTEMPTS = 4


def fit_recordings(
    model: Model,
    readings: Float[Numeric, "recordings frames channels"],
    conditions: Conditions,
    size: int,
    thorough: bool = True,
) -> Rows:
    """Fit every frame, in blocks of `size`. Derivatives are implicit: no iteration is differentiated.

    Unless `thorough`, frames that the quick attempts leave doubtful are not searched further.
    """
    fit = _differentiable if is_traced(model, readings, conditions) else _fit
    return frame_by_frame(lambda rows: fit(model, rows, size, thorough), (readings, conditions))


def _fit(model: Model, rows: tuple[Array, Conditions], size: int, thorough: bool, traced: bool = False) -> Rows:
    if is_sparse(model):
        return map_blocks(search_block, model, rows, min(size, 1024))

    def attempt(state: tuple[Any, Any]) -> tuple[Any, Any]:
        number, found = state
        return number + 1, redo_rows(quick_block, (model, number), rows, size, found[1], found)

    if traced:
        # Starting from blank results, all marked to be tried, puts one copy of the solver in the trace and not two.
        shapes = jax.eval_shape(lambda: map_blocks(quick_block, (model, np.int32(0)), rows, size))
        state = (np.int32(0), jax.tree.map(lambda a: jnp.ones(a.shape, a.dtype), shapes))
    else:
        results, _, doubtful = found = map_blocks(quick_block, _first_attempt(model), rows, size)
        if not doubtful.any():
            return results
        state = (np.int32(1), found)
    _, (results, _, doubtful) = repeat_while(lambda s: (s[0] < ATTEMPTS) & s[1][1].any(), attempt, state, traced)
    if not thorough:
        return results
    return redo_rows(search_block, model, rows, min(size, 256 if on_cpu() else 4096), doubtful, results)


@functools.lru_cache(32)
def _first_attempt(model: Model) -> tuple[Model, Array]:
    """Kept on the device, because sending it there takes a sixth of a call on one frame."""
    with jax.core.eval_context():
        return jax.device_put((model, np.int32(0)))


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3))
def _differentiable(model: Model, rows: tuple[Array, Conditions], size: int, thorough: bool) -> Rows:
    return _fit(model, rows, size, thorough, is_traced(model, rows))


@_differentiable.defjvp
def _derivative(size: int, thorough: bool, primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Rows, Rows]:
    found = jax.tree.map(jnp.asarray, _differentiable(*primals, size, thorough))
    return found, jax.jvp(lambda model, rows: _at_minimum(model, rows, found), primals, tangents)[1]


@jax.jit
def _at_minimum(model: Model, rows: tuple[Array, Conditions], found: Rows) -> Rows:
    frames = prepare(model, *rows)
    pose = stationary(model, frames, lax.stop_gradient(from_si(model, frames, found.position, found.moment)))
    normal = normal_equations(model, frames, pose)
    normal = jnp.where(frames.used < model.unknowns, jnp.eye(7, dtype=pose.dtype)[..., None], normal)
    return report(model, frames, solved(frames, pose, normal), found.status)
