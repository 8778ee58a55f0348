"""Frames made ready to fit: scaled, weighted, and without their unusable channels."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, Scalar, namespace
from mptjax._core.lanes import stored, total
from mptjax.rig.instrument import ANYWHERE, MICROTESLA
from mptjax.rig.noise import noise_variance
from mptjax.solve.model import Model
from mptjax.sources.source import Source

LARGEST = 1e15
"""A reading (µT) this large is an overflow code, and its square would be no float32."""
RESOLUTION = {"float32": 2e-5, "float64": 1e-9}
"""The share of a sensor's field that the arithmetic of a fit loses, and so the least noise that it can honour."""
WIDEST_RATIO = {"float32": 1e2, "float64": 1e5}
"""How much better than the second-best sensor a channel may count. The normal equations square this ratio."""
UNEVEN = 15.0
"""The most that a channel outweighs another of its sensor, along a path. Relative noise makes a reading near zero look
far more exact than a linear model, or a covariance in float32, can honour.
"""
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

    `disturbance` is the part of the `readings` (T) that is not the magnet's, and `doubt` its standard error, which adds
    to the noise. `source` replaces the model's. `trust` holds the `noise` and the `leftover`, as one array because each
    array costs a call on one frame some 5%. Several magnets may have a `start`: an earlier fit's pose, in SI units.
    """

    readings: Numeric
    disturbance: Numeric
    trust: Numeric
    source: Source | None = None
    doubt: Numeric | None = None
    start: Numeric | None = None

    @classmethod
    def exact(cls, readings: Numeric) -> "Observed":
        """Readings (frames, channels) with no disturbance, and no noise but that of rounding."""
        return cls(readings, np.zeros(readings.shape, readings.dtype), np.zeros((len(readings), 4), readings.dtype))

    @property
    def noise(self) -> NoiseLevel:
        return NoiseLevel(self.trust[..., 0], self.trust[..., 1], self.trust[..., 2])

    @property
    def leftover(self) -> Numeric:
        """The share of its reading that a good fit may leave over."""
        return self.trust[..., 3]

    def with_noise(self, noise: NoiseLevel) -> "Observed":
        """Frames (recordings, frames), each with its recording's `noise`."""
        return self._replace(trust=trust_of(noise, self.leftover[:, 0]))

    def leniently(self) -> "Observed":
        """The frames with no fit counted as too poor to keep."""
        return self._replace(trust=self.trust * np.array([1, 1, ANY_FIT, ANY_FIT], self.trust.dtype))


def trust_of(noise: NoiseLevel, leftover: Scalar) -> Float[Numeric, "recordings 1 4"]:
    xp = namespace(noise, leftover)
    return xp.stack([*noise, leftover + 0 * noise.absolute], -1).astype(noise.absolute.dtype)[:, None]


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


def prepare(model: Model, observed: Observed, partial: bool = False, signal: Numeric | None = None) -> Frames:
    """Scale and weight a tile of frames, and leave out the readings that are missing or clipped.

    A frame with too few channels for a pose of its own is left out whole, unless `partial` frames are wanted.
    An estimated relative noise is that of the magnet's `signal` (µT), for which the readings may stand in.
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
    absolute, relative, *_ = stored(observed.trust.T) / scale
    absolute /= MICROTESLA
    level = raw if model.noise_known else values * scale if signal is None else signal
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


def within_reason(frames: Frames) -> Frames:
    """The frames with no channel's weight more `UNEVEN` than a path can bear."""
    least = total(jnp.where(frames.weights > 0, frames.weights, LARGEST), jnp.minimum)
    return frames._replace(weights=jnp.minimum(frames.weights, UNEVEN * least))


def each_start(frames: Any, starts: int) -> Any:
    """`frames` repeated for each of several starts, to match poses (·, starts, lanes) with those axes flattened."""
    return jax.tree.map(lambda a: jnp.tile(a, starts), frames)


def pose_units(model: Model, frames: Frames) -> Float[Array, "pose lanes"]:
    """What counts as one, in m and A·m², for each coordinate of one magnet."""
    return jnp.repeat(jnp.stack([model.length + 0 * frames.scale, model.moment_unit * frames.scale]), 3, 0)


def in_si(model: Model, frames: Frames, pose: Pose) -> tuple[Float[Array, "lanes n"], Float[Array, "lanes n"]]:
    """Position (m) and moment (A·m²); NaN for a frame with too few channels."""
    half = len(pose) // 2
    position = model.origin.repeat(half // 3) + model.length * pose[:half].T
    moment = (model.moment_unit * frames.scale * pose[half:]).T
    known = (frames.used >= model.unknowns)[:, None]
    return jnp.where(known, position, jnp.nan), jnp.where(known, moment, jnp.nan)


def from_si(model: Model, frames: Frames, position: Numeric, moment: Numeric) -> Float[Array, "pose lanes"]:
    """The inverse of `in_si`. A missing pose becomes a harmless one."""
    position = (position - model.origin.repeat(position.shape[1] // 3)) / model.length
    pose = jnp.concatenate([position.T, moment.T / (model.moment_unit * frames.scale)])
    return jnp.where(jnp.isfinite(pose).all(0), pose, ANYWHERE)
