"""The normal equations of each frame's readings about a path, with spikes left out."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, dot
from mptjax._core.backend import on_cpu
from mptjax._core.lanes import gram, identity, recomputed, stored, total, whiten
from mptjax.smooth.learning import FAINT
from mptjax.smooth.path import Path
from mptjax.solve.frames import Observed, prepare, within_reason
from mptjax.solve.model import Model
from mptjax.solve.newton import linearised

SPIKE = 4.5
"""A channel this many deviations off, and as far beyond the rest of its frame, has half its weight."""
LOG_MEAN = 1.7
"""The geometric mean of 1 + z² for a standard Gaussian z."""
STRANGER = 20.0
"""A frame with no pose of its own has half its say where its channels' variance is this many times the noise's."""


class Equations(NamedTuple):
    """[H, g] in the path's five coordinates, the chi-square, and how many of the `used` channels were `kept`."""

    normal: Float[Array, "frames n n+1 lanes"]
    chi_square: Float[Array, "frames lanes"]
    kept: Float[Array, "frames lanes"]
    used: Float[Array, "frames lanes"]


class Sighted(NamedTuple):
    """What each frame says of one of several magnets, whatever the others' poses: a `pose` and its `covariance`.

    They are in a path's units, and count where the frame is `sound`. The joint fit leaves `chi_square`, as a fit of
    this magnet alone to `used` channels would.
    """

    pose: Numeric
    covariance: Numeric
    chi_square: Numeric
    used: Numeric
    sound: Numeric


def has_readings(observed: Observed | Sighted) -> Numeric:
    return observed.sound if isinstance(observed, Sighted) else (jnp.abs(observed.readings) > 0).any(-1)


def equations(
    model: Model,
    observed: Observed | Sighted,
    strength: Array,
    path: Path,
    tangents: tuple[Array, ...],
    anchored: Array,
    live: Array,
) -> Equations:
    """Those of the `live` frames of windows whose `observed` leaves are (lanes, frames or 1, ·)."""

    @recomputed
    def at(frame: Array, *parts: Array) -> Equations:
        own = jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, frame if a.shape[1] > 1 else 0, 1, False), observed)
        return _of_sighting(own, *parts[1:]) if isinstance(own, Sighted) else _of_frame(model, own, strength, *parts)

    parts = (jnp.arange(len(live)), anchored, live, *(a.swapaxes(0, 1) for a in (path, *tangents)))
    return lax.map(lambda part: at(*part), parts) if on_cpu() else jax.vmap(at)(*parts)


def _of_sighting(seen: Sighted, live: Array, pose: Array, *tangents: Array) -> Equations:
    turns = jnp.pad(jnp.stack(tangents, 1), ((3, 0), (0, 0), (0, 0)))
    shifts = jnp.broadcast_to(identity(len(pose), turns)[:, :3], (len(pose), 3, len(live)))
    columns = jnp.concatenate([shifts, turns, (seen.pose.T - pose)[:, None]], 1)
    counted = seen.sound & live
    normal = gram(stored(whiten(jnp.transpose(seen.covariance), columns).swapaxes(0, 1) * counted))
    chi_square, used = normal[-1, -1] + seen.chi_square * counted, jnp.asarray(seen.used * counted)
    return Equations((normal + FAINT * identity(len(normal), normal))[:-1], chi_square, used, used)


def _of_frame(
    model: Model, observed: Observed, strength: Array, anchored: Array, live: Array, pose: Array, *tangents: Array
) -> Equations:
    """A spike is a channel far worse than the rest of its frame. A frame that is far off as a whole keeps its say
    only if it is `anchored`: then it fits a pose of its own, and the path is what has to move.
    """
    frames = within_reason(prepare(model, observed, partial=True))
    frames = frames._replace(weights=stored(frames.weights * live), strength=None)
    strength = strength / frames.scale
    rows = linearised(model, frames, jnp.concatenate([pose[:3], pose[3:] * strength]))
    squares, present = rows.residual[0] ** 2, frames.weights.reshape(rows.residual.shape[1:]) > 0
    spread = jnp.exp(total(jnp.log(1 + squares)) / jnp.maximum(frames.used, 1)) / LOG_MEAN
    keep = 1 / (1 + jnp.minimum(squares / (SPIKE**2 * jnp.maximum(spread, 1)), 1e4) ** 3)
    keep = stored(keep * jnp.where(anchored, 1, 1 / (1 + jnp.minimum(spread / STRANGER, 1e4) ** 3)))
    turns = jnp.stack([dot(rows.by_moment, tangent[:, None]) * strength for tangent in tangents])
    root = stored(jnp.sqrt(keep))
    normal = gram(*stored([block * root for block in (rows.by_position, turns, rows.residual)]))
    faint = FAINT * identity(len(normal), normal)
    return Equations((normal + faint)[:-1], normal[-1, -1], total(keep * present), frames.used * live)
