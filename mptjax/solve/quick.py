"""The quick attempt: one start and a few Gauss-Newton steps, which settle nearly every frame."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mptjax.arrays import dot
from mptjax.lanes import map_tiles, position_variance, tile_size
from mptjax.results import Status
from mptjax.solve.model import ANYWHERE, Conditions, Model, prepare
from mptjax.solve.newton import Solution, advance, lands, normal_equations, solved, tolerance, with_strength
from mptjax.solve.start import Grid, best_points, coarse_grid
from mptjax.solve.verdict import SAFE_DOF, WIDE, Rows, doubts, report

EVEN_STEPS, FIRST_STEPS, LONG_STEPS = 2, 2, 14
"""The steps with even weights, and then with the true ones, in the first attempt and in the last ones."""


@jax.jit
def quick_block(shared: tuple[Model, Array], rows: tuple[Array, Conditions], count: Array) -> tuple[Rows, Array, Array]:
    model, attempt = shared
    grid = coarse_grid(model, attempt)
    steps = (
        EVEN_STEPS
        + jnp.where(attempt < 2, FIRST_STEPS + 3 * attempt, LONG_STEPS)
        + (4 if rows[0].dtype == jnp.float64 else 0)
    )
    return map_tiles(lambda part: _quick(model, grid, steps, *part), rows, tile_size(*rows[0].shape), count)


def _quick(
    model: Model, grid: Grid, steps: Array, readings: Array, conditions: Conditions
) -> tuple[Rows, Array, Array]:
    """Capped Gauss-Newton from one start. Also says which frames another start may mend, and which are doubtful."""
    frames = prepare(model, readings, conditions)
    unusable = frames.used < model.unknowns

    def iterate(state: tuple[Array, Array, Solution]) -> tuple[Array, Array, Solution]:
        count, done, last = state
        exact = count >= EVEN_STEPS
        pose = jnp.where(done, last.pose, with_strength(frames, advance(model, last.pose, last.step), exact))
        weighted = frames._replace(weights=jnp.where(exact, frames.weights, frames.even))
        solution = solved(frames, pose, normal_equations(model, weighted, pose, exact), exact)
        done = solution.gain < tolerance(pose.dtype)
        if pose.dtype == jnp.float32:
            done |= lands(model, solution)
        return count + 1, unusable | (exact & done), solution

    start = jnp.where(unusable, ANYWHERE, best_points(grid, frames)[:, 0])
    zeros = jnp.zeros_like(start)
    state: Any = (0, unusable, Solution(start, zeros[:, None] * zeros, zeros, zeros[0], zeros[0]))
    _, done, solution = lax.while_loop(lambda s: (s[0] < steps) & ~s[1].all(), iterate, state)
    status = doubts(model, frames, conditions.noise[:, 2], solution)
    spread = position_variance(solution.covariance)
    distance = model.nearest_sensor(solution.pose[:3])
    sharp = (spread < (WIDE / 2 * distance) ** 2) & (distance > 0.03)
    provable = (frames.used >= model.unknowns + SAFE_DOF) & ~_mirrored(model)
    # Noise alone makes a few good fits just fail their test. If one persists, a search would only find it again.
    narrowly = (
        (status == Status.POOR_FIT.value)
        & (steps >= LONG_STEPS)
        & (doubts(model, frames, 1.4 * conditions.noise[:, 2], solution) == 0)
    )
    settled = done & ((status == 0) | narrowly)
    doubtful = ~(settled & sharp & provable) & ~unusable
    return report(model, frames, solution, status), doubtful & provable & ~settled, doubtful


def _mirrored(model: Model) -> Array:
    """Whether a pose and its mirror image in the sensors' plane may read alike, and both be allowed."""
    if min(model.counts) == 3:
        return jnp.array(False)
    sensors = model.sensors[:, 0, :, 0]
    sizes, directions = jnp.linalg.eigh(jnp.sum(sensors[:, None] * sensors, -1))
    flat = sizes[0] < 0.01 * sizes[2]
    if model.volume is None:
        return flat
    normal = directions[:, 0]
    return flat & (abs(dot(normal, model.volume.centre)) < dot(abs(normal), model.volume.half_extent))
