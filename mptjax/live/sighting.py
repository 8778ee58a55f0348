"""One frame's pose, fitted together with the background and the strengths as far as those are still unknown."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mptjax._core.arrays import TINY, Numeric, dot, normalised
from mptjax._core.lanes import own_blocks, quadratic, sweep, total
from mptjax.conditions.sampling import uniform_part
from mptjax.rig.instrument import ANYWHERE, MICROTESLA, each_magnet, is_present
from mptjax.solve.fit import fit_recordings
from mptjax.solve.frames import Frames, Observed, from_si, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import Poses, Solution, descend, linearised
from mptjax.solve.several.identity import matched

SPARE = 3
"""The channels that must be left, beyond the poses and the background, for one frame to show the background."""
UNKNOWN, KNOWN = 1e-5, 1e6
"""The information (1/µT²) on a background that may be anything, and on one that is ruled out."""
FIRM = 10.0
"""The most that the earlier frames' strength outweighs one frame's moment. More would only cost precision."""


class Beliefs(NamedTuple):
    """The uniform `background` (µT) with its `information`, and each magnet's `strength` with its `firmness`."""

    background: Numeric
    information: Numeric
    strength: Numeric
    firmness: Numeric

    @classmethod
    def blank(cls, model: Model, seeks_background: bool) -> "Beliefs":
        shows = seeks_background and model.channels >= model.unknowns + 3 + SPARE
        return cls(np.zeros(3), (UNKNOWN if shows else KNOWN) * np.eye(3), *np.zeros((2, model.magnets)))


class Sighting(NamedTuple):
    """The `frames` as fitted, the `solution`, and the beliefs `after` it. The rest are in the channels' slots.

    `residual` is in deviations, of which the fit has `kept` a share. `signal` is the magnets' (µT), and `gain` the
    change of the pose for each deviation.
    """

    frames: Frames
    solution: Solution
    after: Beliefs
    residual: Array
    kept: Array
    signal: Array
    gain: Array


def inner(a: Numeric, b: Numeric) -> Array:
    """a·bᵀ. A matrix product would be handed to another thread, which takes longer to wake than a frame does."""
    return jnp.sum(a[..., None, :] * b, -1)


def observed(model: Model, readings: Array, trust: Array, beliefs: Beliefs) -> Observed:
    return Observed(readings[None], MICROTESLA * inner(beliefs.background, model.channel_axes)[None], trust[None])


def in_frame(pose: Poses, scale: Numeric) -> Poses:
    """`pose` with its moments in units of `scale`."""
    return pose * jnp.where(np.arange(len(pose))[:, None] < len(pose) // 2, 1, 1 / scale)


def _equations(model: Model, frames: Frames, beliefs: Beliefs, pose: Poses) -> tuple[Array, Array, Array]:
    """The rows for the background, the pose and the residual; their normal equations; and the strengths' weights."""
    rows, moment = linearised(model, frames, pose), each_magnet(pose)[3:]
    uniform = model.axes.reshape(3, -1, 1) * frames.weights.reshape(rows.residual.shape) / frames.scale
    channels = jnp.concatenate([uniform, *rows])[..., 0]
    own = total((rows.by_moment**2).sum((1, 2)).reshape(3, -1)) / 3
    weight = jnp.sqrt(jnp.minimum(beliefs.firmness * frames.scale**2, FIRM * own))
    along = (normalised(moment)[:, None] * np.eye(model.magnets, dtype=pose.dtype)).reshape(-1, model.magnets)
    excess = beliefs.strength / frames.scale - jnp.sqrt(dot(moment, moment))
    strengths = jnp.pad(jnp.concatenate([along, excess[None]]), ((3 + len(along), 0), (0, 0))) * weight
    both = jnp.concatenate([channels, strengths], 1)
    normal = (inner(both, both) + jnp.pad(beliefs.information, (0, len(pose) + 1)))[..., None]
    return channels, normal, weight


def sighted(model: Model, seen: Observed, beliefs: Beliefs, pose: Poses) -> Sighting:
    """One Gauss-Newton step from `pose`, which is in the model's units. The solution is in the frame's."""
    frames = prepare(model, seen)
    pose, size = in_frame(pose, frames.scale), len(pose)
    rows, normal, weight = _equations(model, frames, beliefs, pose)
    absent = jnp.pad(jnp.tile(~is_present(each_magnet(pose)), size // model.magnets), (3, 1))
    swept = sweep(normal + jnp.diag(absent)[..., None], size + 3)
    covariance, step = -swept[:-1, :-1, 0], swept[:-1, -1, 0]
    solution = Solution(pose, covariance[3:, 3:, None], step[3:, None], normal[-1, -1], jnp.maximum(swept[-1, -1], 0))
    gain, residual = inner(covariance, rows[:-1].T), rows[-1] - inner(step, rows[:-1].T)
    weights = frames.weights.ravel()
    signal = (frames.values.ravel() - residual / (weights + TINY)) * frames.scale * (weights > 0)

    each = each_magnet(pose + solution.step)
    own = own_blocks(solution.covariance, model.magnets)
    variance = quadratic(own[3:, 3:], normalised(each[3:])) + TINY
    news = jnp.maximum(1 / variance - weight**2, 0) * (weight**2 * variance + (weight == 0)) / frames.scale**2
    # To first order, as the step was. Its turn would lengthen the moment, and the firm weight multiply that bias.
    change = dot(each[3:], normalised(each_magnet(pose)[3:])) * frames.scale - beliefs.strength
    firmness = beliefs.firmness + news
    change *= jnp.where(weight > 0, weight**2 / frames.scale**2 / (firmness + TINY), 1)
    information = -sweep(covariance[:3, :3, None], 3)[..., 0]
    after = Beliefs(beliefs.background + step[:3], information, beliefs.strength + change, firmness)
    return Sighting(
        frames, solution, after, residual, (1 - (gain * rows[:-1]).sum(0)) * (weights > 0), signal, gain[3:]
    )


def descended(model: Model, seen: Observed, beliefs: Beliefs, pose: Poses, steps: int) -> tuple[Poses, Array]:
    """The best pose near `pose`, in the model's units, and its chi-square."""
    frames = prepare(model, seen)

    def equations(pose: Poses) -> Array:
        return sweep(_equations(model, frames, beliefs, pose)[1], 3)[3:, 3:]

    pose, normal = descend(model, frames, in_frame(pose, frames.scale), steps, last_gain=0.1, equations=equations)
    return in_frame(pose, 1 / frames.scale), normal[-1, -1, 0]


def afresh(model: Model, blank: Beliefs, readings: Array) -> Beliefs:
    """The beliefs to start again from. Any background is at first the readings' uniform part."""
    guess = uniform_part(model, readings[None, None])[0][0] / MICROTESLA
    return blank._replace(background=jnp.where(blank.information[0, 0] < 1, jnp.nan_to_num(guess), 0))


def searched(model: Model, seen: Observed, last: Numeric) -> tuple[Poses, Array]:
    """The frame's pose with no guess, with the magnets in the order of the `last`, and whether it has a rival."""
    fits = fit_recordings(model, jax.tree.map(lambda a: a[None], seen.leniently()), 8, thorough=model.magnets == 1)
    frames = prepare(model, seen)
    found = each_magnet(in_frame(from_si(model, frames, fits.position[0], fits.moment[0]), 1 / frames.scale))
    last = each_magnet(last)
    sizes = [jnp.log(dot(each[3:], each[3:]) + TINY) for each in (last, found)]
    cost = total((last[:3, :, None] - found[:3, None]) ** 2) + (sizes[0][:, None] - sizes[1]) ** 2
    cost = jnp.where(is_present(last)[:, None], cost, ANYWHERE**4 - sizes[1])
    return found[:, matched(cost)].reshape(-1, 1), fits.rivalled[0, 0] & (model.magnets == 1)
