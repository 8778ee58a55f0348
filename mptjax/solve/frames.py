"""Frames made ready to fit: scaled, weighted, and without their unusable channels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric
from mptjax._core.lanes import stored, total
from mptjax.rig.instrument import MICROTESLA
from mptjax.rig.noise import noise_variance
from mptjax.solve.model import Model
from mptjax.sources.source import Source

ANYWHERE = 3.1
"""Each coordinate of a stand-in pose, which keeps the arithmetic of an unusable frame finite."""
LARGEST = 1e15
"""A reading (µT) this large is an overflow code, and its square would be no float32."""
RESOLUTION = {"float32": 2e-5, "float64": 1e-9}
"""The share of a sensor's field that the arithmetic of a fit loses, and so the least noise that it can honour."""
WIDEST_RATIO = {"float32": 1e2, "float64": 1e5}
"""How much better than the second-best sensor a channel may count. The normal equations square this ratio."""
ANY_FIT = 1e4
"""A tolerance at which no fit counts as too poor to keep."""

Pose = Float[Numeric, "pose lanes"]
"""Position, then moment."""


class NoiseLevel(NamedTuple):
    """The channels' mean `absolute` (T) and `relative` noise, and the `tolerance`: a factor on the test of fit."""

    absolute: Numeric
    relative: Numeric
    tolerance: Numeric


class Observed(NamedTuple):
    """All that the solver is told of each frame. Every leaf has the frames' axes first.

    `disturbance` is the part of the `readings` (T) that is not the magnet's. `source` replaces the model's.
    `doubt` is the standard error (T) of the disturbance, which adds to the noise.
    """

    readings: Numeric
    disturbance: Numeric
    noise: NoiseLevel
    source: Source | None = None
    doubt: Numeric | None = None

    @classmethod
    def exact(cls, readings: Numeric) -> "Observed":
        """Readings (frames, channels) with no disturbance, and no noise but that of rounding."""
        zeros = np.zeros(len(readings), readings.dtype)
        return cls(readings, np.zeros(readings.shape, readings.dtype), NoiseLevel(zeros, zeros, zeros))


class Frames(NamedTuple):
    """`values` (slots, sensors, lanes) are in units of each frame's typical reading, its `scale` (µT).

    `weights` are one over the noise, and zero for an unusable channel. `even` are weights that give every sensor
    a similar say, which makes a far smoother landscape for a search. `strength` is the known one, in frame units.
    """

    values: Array
    weights: Array
    even: Array
    scale: Array
    used: Array
    strength: Any
    source: Source | None = None


def prepare(model: Model, observed: Observed, partial: bool = False) -> Frames:
    """Scale and weight a tile of frames, and leave out the readings that are missing or clipped.

    A frame with too few channels for a pose of its own is left out whole, unless `partial` frames are wanted.
    """
    raw, disturbance = stored(
        [model.slotted(a.T * (1 / MICROTESLA), np.nan) for a in (observed.readings, observed.disturbance)]
    )
    usable = abs(raw) < jnp.minimum(model.limit, LARGEST)
    raw = jnp.where(usable, raw, 0)
    values = jnp.where(usable, raw - model.offset - disturbance, 0)
    power = total(values * values)
    silent = (total(total(abs(raw))) == 0) | (total(power) == 0)
    used = jnp.where(silent, 0, total(total(usable.astype(raw.dtype))))

    scale = lax.stop_gradient(jnp.where(silent, 1, (total(jnp.sqrt(jnp.sqrt(power))) / len(power)) ** 2))
    values, power = values / scale, power / scale**2
    absolute, relative = observed.noise.absolute / (MICROTESLA * scale), observed.noise.relative / scale
    # An estimated relative part stands for the error in the magnet's own field, not in any offset under it.
    level = raw if model.noise_known else values * scale
    variance = noise_variance(absolute * model.absolute, relative * model.relative, level)
    if observed.doubt is not None:
        variance += (model.slotted(observed.doubt.T) / (MICROTESLA * scale)) ** 2
    variance = _within_precision(jnp.where(usable, variance, 0), power)
    usable &= used >= (1 if partial else model.unknowns)
    frames = Frames(
        values,
        jnp.where(usable, lax.rsqrt(variance), 0),
        jnp.where(usable, lax.rsqrt(1 + power), 0),
        scale,
        used,
        None if model.strength is None else model.strength / scale,
        observed.source,
    )
    return stored(frames)


def _within_precision(variance: Array, power: Array) -> Array:
    """Raise variances that the arithmetic cannot honour.

    A channel far better than the second-best sensor adds next to nothing to the position, so holding it back costs
    no accuracy.
    """
    resolution, ratio = RESOLUTION[variance.dtype.name], WIDEST_RATIO[variance.dtype.name]
    variance += resolution**2 * (power + 1e-2)
    quality = power / total(variance)
    best = total(quality, jnp.maximum)
    second = total(jnp.where(quality < best, quality, 0), jnp.maximum)
    second = jnp.where(total((quality == best).astype(power.dtype)) > 1, best, second)
    return jnp.maximum(variance, power / (len(variance) * ratio**2 * jnp.maximum(second, 1)))


def each_start(frames: Any, starts: int) -> Any:
    """`frames` repeated for each of several starts, to match poses (·, starts, lanes) with those axes flattened."""
    return jax.tree.map(lambda a: jnp.tile(a, starts), frames)


def in_si(model: Model, frames: Frames, pose: Pose) -> tuple[Float[Array, "lanes 3"], Float[Array, "lanes 3"]]:
    """Position (m) and moment (A·m²); NaN for a frame with too few channels."""
    position, moment = (model.origin + model.length * pose[:3].T, (model.moment_unit * frames.scale * pose[3:]).T)
    known = (frames.used >= model.unknowns)[:, None]
    return jnp.where(known, position, jnp.nan), jnp.where(known, moment, jnp.nan)


def from_si(model: Model, frames: Frames, position: Numeric, moment: Numeric) -> Float[Array, "pose lanes"]:
    """The inverse of `in_si`. A missing pose becomes a harmless one."""
    pose = jnp.concatenate(
        [((position - model.origin) / model.length).T, moment.T / (model.moment_unit * frames.scale)]
    )
    return jnp.where(jnp.isfinite(pose).all(0), pose, ANYWHERE)
