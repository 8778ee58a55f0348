"""The maximum-likelihood pose of each frame: a quick attempt on all, a thorough one on the doubtful."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mptjax._core.arrays import is_traced, repeat_while
from mptjax._core.backend import on_cpu
from mptjax._core.lanes import Count, identity, map_tiles, tile_size
from mptjax._runtime.blocks import frame_by_frame, map_blocks, redo_rows
from mptjax._runtime.kernels import Kernel
from mptjax._runtime.memory import on_device
from mptjax.solve.frames import Observed, from_si, prepare
from mptjax.solve.implicit import stationary
from mptjax.solve.model import Model
from mptjax.solve.newton import normal_equations, solved
from mptjax.solve.quick import TRUE_STEPS, quick_block
from mptjax.solve.search import search_block
from mptjax.solve.several.identity import identified
from mptjax.solve.several.rounds import fit_together
from mptjax.solve.several.verdict import each_alone, report_together
from mptjax.solve.verdict import Rows, report

SEARCH_BLOCK = 1024
"""The rows of a block in which every frame is searched."""


def fit_recordings(model: Model, observed: Observed, size: int, thorough: bool = True) -> Rows:
    """Fit every frame, (recordings, frames), in blocks of `size`. Derivatives are implicit, not those of the steps.

    Unless `thorough`, frames that the quick attempts leave doubtful are not searched further.
    """
    fit = _differentiable if model.traced or is_traced(observed) else _fit
    frames = observed.readings.shape[1] if model.magnets > 1 else 1
    return frame_by_frame(lambda rows: fit(model, rows, size, thorough, frames), observed)


def _fit(model: Model, rows: Observed, size: int, thorough: bool, frames: int, traced: bool = False) -> Rows:
    """Several magnets' fits depend on their neighbours', within runs of so many `frames`."""
    if model.magnets > 1:
        return identified(model, fit_together(model, rows, frames, thorough, traced), frames)
    if model.is_sparse:
        return map_blocks(search_block, model, rows, min(size, SEARCH_BLOCK))

    def attempt(state: tuple[Any, Any]) -> tuple[Any, Any]:
        number, (_, retry, _) = state
        return number + 1, redo_rows(quick_block, (model, number), rows, size, retry, state[1])

    if traced:
        # Starting from blank results, all marked to be tried, puts one copy of the solver in the trace and not two.
        shapes = jax.eval_shape(lambda: map_blocks(quick_block, (model, np.int32(0)), rows, size))
        state = (np.int32(0), jax.tree.map(lambda a: jnp.ones(a.shape, a.dtype), shapes))
    else:
        results, _, doubtful = first = map_blocks(quick_block, on_device(model, np.int32(0)), rows, size)
        if not doubtful.any():
            return results
        state = (np.int32(1), first)
    _, (results, _, doubtful) = repeat_while(lambda s: (s[0] < len(TRUE_STEPS)) & s[1][1].any(), attempt, state, traced)
    if not thorough:
        return results
    return redo_rows(search_block, model, rows, min(size, 256 if on_cpu() else 4096), doubtful, results)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2, 3, 4))
def _differentiable(model: Model, rows: Observed, size: int, thorough: bool, frames: int) -> Rows:
    return _fit(model, rows, size, thorough, frames, is_traced(model, rows))


@_differentiable.defjvp
def _derivative(size: int, thorough: bool, frames: int, primals: Any, tangents: Any) -> tuple[Rows, Rows]:
    fits = jax.tree.map(jnp.asarray, _differentiable(*primals, size, thorough, frames))
    _, change = jax.jvp(lambda model, rows: map_blocks(_minimum_block, model, (rows, fits), size), primals, tangents)
    return fits, change


@Kernel
def _minimum_block(model: Model, rows: tuple[Observed, Rows], count: Count) -> Rows:
    return map_tiles(lambda part: _at_minimum(model, *part), rows, tile_size(*rows[0].readings.shape), count)


def _at_minimum(model: Model, rows: Observed, fits: Rows) -> Rows:
    frames = prepare(model, rows)
    pose = stationary(model, frames, lax.stop_gradient(from_si(model, frames, fits.position, fits.moment)))
    normal = normal_equations(model, frames, pose)
    normal = jnp.where(frames.used < model.unknowns, identity(len(normal), normal), normal)
    solution = solved(frames, pose, normal)
    if fits.flags is None:
        return report(model, frames, solution, fits.status)
    return report_together(model, *each_alone(model, frames, solution), fits.flags.T.ravel())._replace(
        unsure=fits.unsure
    )
