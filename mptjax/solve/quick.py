"""The quick attempt: one start and a few Gauss-Newton steps, which settle nearly every frame."""

import jax.numpy as jnp
from jaxtyping import Array

from mptjax._core.arrays import Numeric, dot
from mptjax._core.lanes import Count, map_tiles, position_variance, tile_size
from mptjax._core.least_squares import Minimum, Problem, minimise
from mptjax._runtime.kernels import Kernel
from mptjax.results import Status
from mptjax.rig.instrument import ANYWHERE
from mptjax.solve.frames import Observed, prepare
from mptjax.solve.model import SAFE_DOF, Model
from mptjax.solve.newton import LAST_GAIN, Solution, advance, lands, normal_equations, solved, with_strength
from mptjax.solve.start import Grid, best_points, coarse_grid
from mptjax.solve.verdict import WIDE, Rows, doubts, report

EVEN_STEPS = 2
"""The first steps give all sensors a like say, which smooths the landscape."""
TRUE_STEPS = (2, 5, 14, 14)
"""For each attempt, the steps with the true weights that follow."""
FINE_STEPS = 4
"""The further steps that reach float64's tolerance."""
TOUCHING = 0.03
"""Closer than this to a sensor, in rig sizes, a pose's image through that sensor reads nearly alike."""
NARROWLY = 1.4
"""A fit that fails its test by less than this factor is no sign of a wrong pose."""
FLAT = 0.1
"""Sensors lie in a plane if their spread across it is under this share of that along it."""


@Kernel
def quick_block(shared: tuple[Model, Numeric], rows: Observed, count: Count) -> tuple[Rows, Array, Array]:
    """The numbered attempt's rows, the frames that another attempt may mend, and those that are doubtful."""
    model, attempt = shared
    grid = coarse_grid(model, attempt)
    steps = EVEN_STEPS + jnp.array(TRUE_STEPS)[attempt] + FINE_STEPS * (rows.readings.dtype == jnp.float64)
    return map_tiles(lambda part: _quick(model, grid, steps, part), rows, tile_size(*rows.readings.shape), count)


def _quick(model: Model, grid: Grid, steps: Array, observed: Observed) -> tuple[Rows, Array, Array]:
    frames = prepare(model, observed)
    unusable = frames.used < model.unknowns

    def examine(pose: Array, count: Array) -> Solution:
        exact = count >= EVEN_STEPS
        weighted = frames._replace(weights=jnp.where(exact, frames.weights, frames.even))
        return solved(frames, pose, normal_equations(model, weighted, pose, exact), exact)

    def propose(pose: Array, solution: Solution, damping: None, count: Array) -> tuple[Array, Array]:
        done = solution.gain < LAST_GAIN[pose.dtype.name]
        if pose.dtype == jnp.float32:
            done |= lands(model, solution)
        trial = with_strength(frames, advance(model, pose, solution.step), count + 1 >= EVEN_STEPS)
        return trial, done & (count >= EVEN_STEPS)

    start = jnp.where(unusable, ANYWHERE, best_points(grid, frames)[:, 0])
    zeros = jnp.zeros_like(start)
    blank = Solution(start, zeros[:, None] * zeros, zeros, zeros[0], zeros[0])
    _, solution, active = minimise(Problem(examine, propose), Minimum(start, blank, ~unusable), steps)
    status = doubts(model, frames, observed, solution)
    distance = model.nearest_sensor(solution.pose[:3])
    sharp = (position_variance(solution.covariance) < (WIDE / 2 * distance) ** 2) & (distance > TOUCHING)
    provable = (frames.used >= model.unknowns + SAFE_DOF) & ~_mirrored(model)
    # Noise alone makes a few good fits just fail their test. If one persists, a search would only find it again.
    narrowly = (
        (status == Status.POOR_FIT.value)
        & (steps >= TRUE_STEPS[-1])
        & (doubts(model, frames, observed, solution, NARROWLY) == 0)
    )
    settled = ~active & ((status == 0) | narrowly)
    doubtful = ~(settled & sharp & provable) & ~unusable
    return report(model, frames, solution, status), doubtful & provable & ~settled, doubtful


def _mirrored(model: Model) -> Array:
    """Whether a pose and its mirror image in the sensors' plane may read alike, and both be allowed."""
    if min(model.counts) == 3:
        return jnp.array(False)
    sensors = model.sensors[:, 0, :, 0]
    sizes, directions = jnp.linalg.eigh(jnp.sum(sensors[:, None] * sensors, -1))
    flat = sizes[0] < FLAT**2 * sizes[2]
    if model.volume is None:
        return flat
    normal = directions[:, 0]
    return flat & (abs(dot(normal, model.volume.centre)) < dot(abs(normal), model.volume.half_extent))
