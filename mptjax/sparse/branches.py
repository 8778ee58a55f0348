"""With few sensors each frame has several solutions. The volume, one strength and continuity choose among them."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import TINY, Numeric, dot, is_traced, namespace, normalised
from mptjax._core.lanes import Count, diagonal, identity, quadratic, stored, total
from mptjax._core.ranking import lowest, pick, repeats
from mptjax._core.series import neighbours
from mptjax._core.statistics import median
from mptjax._runtime.blocks import frame_by_frame, map_blocks
from mptjax._runtime.kernels import Kernel
from mptjax._runtime.traces import kernel_result
from mptjax.conditions.clock import Timing
from mptjax.rig.instrument import ANYWHERE
from mptjax.smooth.anchors import VARIANCES, Chosen
from mptjax.smooth.path import shifted
from mptjax.smooth.prior import typical
from mptjax.solve.fit import SEARCH_BLOCK
from mptjax.solve.frames import Frames, Observed, prepare, within_reason
from mptjax.solve.implicit import stationary
from mptjax.solve.model import Model
from mptjax.solve.newton import normal_equations, solved
from mptjax.solve.search import candidates, over_search_tiles
from mptjax.solve.verdict import RIVAL

OPTIONS = 4
PLAUSIBLE = 7.0
"""Costs up to here count as equal. Otherwise noise, summed over a long stretch, would decide a true tie."""
IMPOSSIBLE = 25.0
"""Costs beyond here count as equal too, so that one bad frame cannot decide."""
TIE_BREAK = 0.02
"""The share of a cost that counts even where costs are taken as equal, so that a tie goes to the better fit."""
STEPS = {"float32": 8, "float64": 200}
"""The most steps from each start. The smoother polishes those that are chosen, but a derivative needs the minimum."""
SAME = 0.01
"""Solutions closer than this, in rig sizes, are one."""
VAGUE = 0.2
"""The largest relative error of a frame's strength that is taken at its word: a singular pose suits any strength."""
AGREES = 12.0
"""The cost (3.5 deviations) up to which a solution has a say in the common strength."""
LEAP, SUDDEN = 0.5, 50.0
"""A leap covers this share of the rig's size within six frames, at this many times the usual squared speed."""
ASTRAY = 64
"""For how many frames a wrong solution can stay plausible."""


@kernel_result
class Options(NamedTuple):
    """A frame's best solutions, (..., options, ·), in the model's units.

    `pose` is position and unit direction, and `variance` that of each. `strength` holds its logarithm and variance.
    """

    pose: Numeric
    variance: Numeric
    strength: Numeric
    cost: Numeric


def options_of(model: Model, observed: Observed, strength: Numeric, hold: bool) -> Options:
    """The options of each frame, with its recording's `strength` (recordings, 1) held or only as a start."""
    solve = functools.partial(map_blocks, _options_block, (model.holding(True), np.bool_(hold)), size=SEARCH_BLOCK)
    return frame_by_frame(solve, (observed, strength))


@Kernel
def _options_block(shared: tuple[Model, Array], rows: tuple[Observed, Array], count: Count) -> Options:
    model, hold = shared

    def solve(model: Model, starts_for: Callable[[Frames], Array], part: tuple[Observed, Array]) -> Options:
        frames = stored(within_reason(prepare(model, part[0])))
        frames = frames._replace(strength=part[1] / frames.scale)
        solutions, _, cost = candidates(model, frames, starts_for(frames), hold, STEPS[model.dtype.name])
        pose = solutions.pose
        found = Options(*_described(pose, solutions.covariance, frames.scale), cost)
        cost = jnp.where(frames.used < model.unknowns, jnp.inf, cost)
        found = lowest(found._replace(cost=cost), cost + 1e3 * repeats(pose[:3], cost, SAME), OPTIONS)
        return jax.tree.map(lambda a: a.T, found)

    return over_search_tiles(solve, model, rows, count)


def at_minima(model: Model, observed: Observed, strength: Numeric, chosen: Chosen, block: int) -> Chosen:
    """The `chosen` poses, with the derivatives that follow from their being the best fits at this `strength`."""
    if not is_traced(model, observed, strength):
        return chosen
    solve = functools.partial(map_blocks, _minima_block, model.holding(True), size=block)
    return frame_by_frame(solve, (observed, strength, chosen))


@Kernel
def _minima_block(model: Model, rows: tuple[Observed, Array, Chosen], count: Count) -> Chosen:
    observed, strength, chosen = rows
    frames = within_reason(prepare(model, observed))
    frames = frames._replace(strength=strength / frames.scale)
    safe = jnp.where(chosen.anchored, chosen.pose.T, ANYWHERE)
    pose = stationary(model, frames, lax.stop_gradient(jnp.concatenate([safe[:3], safe[3:] * frames.strength])))
    normal = normal_equations(model, frames, pose)
    normal = jnp.where(chosen.anchored, normal, identity(len(normal), normal))
    found = _described(pose, solved(frames, pose, normal).covariance, frames.scale)
    moved = (jnp.where(chosen.anchored, part - lax.stop_gradient(part), 0).T for part in found[:2])
    return chosen._replace(pose=chosen.pose + next(moved), variance=chosen.variance + next(moved))


def _described(pose: Array, covariance: Array, scale: Array) -> tuple[Array, Array, Array]:
    """The `pose`, `variance` and `strength` of an option, with the lanes last."""
    variances, squared, along = diagonal(covariance), dot(pose[3:], pose[3:]) + TINY, normalised(pose[3:])
    radial = quadratic(covariance[3:, 3:], along)
    variance = jnp.stack([total(variances[:3]) / 3, (total(variances[3:]) - radial) / (2 * squared)])
    logarithm = jnp.stack([jnp.log(squared) / 2 + jnp.log(scale), radial / squared])
    return jnp.concatenate([pose[:3], along]), jnp.fmax(jnp.fmin(variance, VARIANCES[1]), VARIANCES[0]), logarithm


def _felt(cost: Numeric, most: float = IMPOSSIBLE) -> Numeric:
    xp = namespace(cost)
    cost = xp.fmin(cost, most)
    return xp.maximum(cost - PLAUSIBLE, 0) + TIE_BREAK * cost


def common_strength(options: Options) -> tuple[Numeric, Numeric]:
    """For options (recordings, frames, ·): the log strength that suits most frames, and whether another does too."""
    xp, recordings = namespace(options), len(options.cost)
    value, variance = (
        xp.nan_to_num(options.strength[..., 0]),
        xp.fmax(xp.fmin(options.strength[..., 1], VAGUE**2), 1e-8),
    )
    stride = max(1, value.shape[1] // 16)
    trials, spread = (a[:, ::stride].reshape(recordings, -1) for a in (value, variance))
    cost, middle, width = (xp.moveaxis(a, -1, 0)[:, :, None].copy() for a in (options.cost, value, variance))
    costs = (cost[i] + (middle[i] - trials[..., None]) ** 2 / width[i] for i in range(OPTIONS))
    scores = _felt(functools.reduce(xp.fmin, costs)).sum(-1)
    best = xp.argmin(scores, -1)[:, None]
    centre = xp.take_along_axis(trials, best, -1)
    rival = (scores < scores.min(-1, keepdims=True) + RIVAL + value.shape[1] / 2) & (
        (trials - centre) ** 2 > RIVAL * (spread + xp.take_along_axis(spread, best, -1))
    )
    weights = (options.cost + (value - centre[..., None]) ** 2 / variance < AGREES) / variance + TINY
    return (weights * value).sum((1, 2)) / weights.sum((1, 2)), rival.any(-1)


@Kernel
def choose_block(shared: None, rows: tuple[Options, Array], count: Count) -> Chosen:
    """The cheapest path through each window's options (Viterbi), given the intervals between its frames."""
    options = jax.tree.map(lambda a: jnp.moveaxis(a, (0, 1, 2), (-1, -2, -3)), rows[0])
    intervals = rows[1].T
    usable = (options.cost.min(0) < IMPOSSIBLE) & (intervals > 0)  # padding has no cost, and no interval
    # A frame with no usable answer repeats the last that had one, so the path runs on across it.
    latest = lax.cummax(jnp.where(usable, jnp.arange(len(usable))[:, None], 0), 0)
    held = jax.tree.map(lambda a: jnp.take_along_axis(a, jnp.broadcast_to(latest, a.shape), -2), options)
    clock = jnp.cumsum(intervals, 0) - intervals
    elapsed = shifted(clock, 1) - jnp.take_along_axis(clock, latest, 0)

    steps = _separation(held.pose, shifted(held.pose, 1))
    stride = typical(steps.min((1, 2)) / (elapsed**2 + 1e-6), usable & shifted(usable, 1))
    allowed = held.variance[:, :, None] + shifted(held.variance, 1)[:, None] + (stride * elapsed**2)[:, None, None]
    jumps = total(steps / (allowed + 1e-12)) / 2
    moves, stays = jnp.moveaxis(_felt(jumps, 3 * IMPOSSIBLE), 2, 0), jnp.moveaxis(_felt(options.cost) * usable, 1, 0)

    def extend(cost: Array, frame: tuple[Array, Array]) -> tuple[Array, Array]:
        return total((cost + frame[0])[:, None] + frame[1], jnp.minimum), cost

    zero = jnp.zeros_like(stays[0])
    before = lax.scan(extend, zero, (stays, moves))[1]
    after = lax.scan(extend, zero, (stays, jnp.roll(moves, 1, 0).swapaxes(1, 2)), reverse=True)[1]
    through = (before + stays + after).swapaxes(0, 1)
    pose, variance, cost = pick((options.pose, options.variance, options.cost), through)
    apart = (
        total(_separation(options.pose, pose[:, None])[:, :, 0] / (options.variance + variance[:, None])) > 2 * RIVAL
    )
    ambiguous = jnp.any(apart & (through < through.min(0) + RIVAL), 0)

    return Chosen(pose.T, variance.T, (cost < IMPOSSIBLE).T, (ambiguous & usable).T)


def _separation(first: Array, second: Array) -> Array:
    """The squared distance in position and in direction, (2, k, k, ...), between poses (·, k, ...)."""
    squares = (first[:, :, None] - second[:, None]) ** 2
    return jnp.stack([total(squares[:3]), total(squares[3:])])


def near_leaps(position: Float[Numeric, "recordings frames 3"], time: Timing) -> Numeric:
    """The frames close to where the path leaps half a rig's size in a few frames, although it is otherwise slow.

    A tracer does not do that, so the path follows a wrong solution on one side.
    """
    xp, index = namespace(position, time), np.arange(position.shape[1])
    ahead, behind = (index + 3).clip(max=index[-1]), (index - 3).clip(0)
    squares, clock = ((position[:, ahead] - position[:, behind]) ** 2).sum(-1), xp.cumsum(time.intervals, -1)
    usual = median(squares, squares >= 0)[:, None] * ((clock[:, ahead] - clock[:, behind]) / 6) ** 2
    before, after = neighbours(squares > xp.maximum(LEAP**2, SUDDEN * usual))
    return ((before >= 0) & (index - before <= ASTRAY)) | ((after < len(index)) & (after - index <= ASTRAY))
