"""The rig in the solvers' units and layout.

Lengths are measured from the middle of the sensors in units of the rig's size, and each frame's fields in units
of its typical reading. Everything is then of order one, at any scale and in float32.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax.arrays import Numeric, is_traced, namespace
from mptjax.errors import InputError
from mptjax.lanes import stored, total
from mptjax.physics.dipole import MU0_OVER_4PI, response
from mptjax.rig.noise import noise_variance
from mptjax.rig.rig import Rig
from mptjax.rig.volume import Volume

MICROTESLA = 1e-6
"""The model's unit of field. Squares of tesla would come close to underflow in float32."""
ANYWHERE = 3.1
"""Each coordinate of a stand-in pose, which keeps the arithmetic of an unusable frame finite."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """Channel arrays are (slots, sensors, 1): every sensor has as many slots as the one with most channels."""

    sensors: Float[Numeric, "3 1 sensors 1"]
    axes: Float[Numeric, "3 slots sensors 1"]
    offset: Array
    limit: Array
    absolute: Array
    relative: Array
    strength: Numeric
    volume: Volume | None
    origin: Array
    length: Array
    counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    noise_known: bool = dataclasses.field(metadata={"static": True})

    @property
    def unknowns(self) -> int:
        return 6 if self.strength is None else 5

    @property
    def is_pair(self) -> bool:
        return self.counts == (3, 3)

    @property
    def moment_unit(self) -> Array:
        """The moment (A·m²) that is one in the model's units."""
        return self.length**3 * (MICROTESLA / MU0_OVER_4PI)

    def slotted(self, readings: Float[Numeric, "frames channels"]) -> Float[Numeric, "slots sensors frames"]:
        """Readings in the model's layout and unit. An empty slot is NaN."""
        return _slotted(readings.T * (1 / MICROTESLA), self.counts, np.nan)

    def unslotted(self, values: Float[Numeric, "slots sensors ..."]) -> Float[Numeric, "channels ..."]:
        """Values of the model's slots, in the rig's order of channels."""
        sensor, slot = np.nonzero(np.arange(max(self.counts)) < np.array(self.counts)[:, None])
        return values[slot, sensor]

    def nearest_sensor(self, position: Float[Numeric, "3 lanes"]) -> Float[Numeric, " lanes"]:
        """The distance to it."""
        return jnp.sqrt(total(total((self.sensors[:, 0] - position[:, None]) ** 2), jnp.minimum))


class Conditions(NamedTuple):
    """What a recording as a whole tells the solver about each frame, each (frames, ·).

    `noise` holds the factors on the model's absolute and relative noise, and on the largest acceptable chi-square.
    `background` is a uniform field in tesla.
    """

    noise: Numeric
    background: Numeric

    @classmethod
    def plain(cls, frames: int, dtype: Any, noise: float = 1.0) -> "Conditions":
        return cls(np.full((frames, 3), noise, dtype), np.zeros((frames, 3), dtype))


class Frames(NamedTuple):
    """Frames ready to fit: `values` (slots, sensors, lanes) in units of each frame's `scale`.

    `weights` are one over the noise, and zero for an unusable channel. `even` are weights that give every sensor
    a similar say, which makes a far smoother landscape for a search. `strength` is the known one, in frame units.
    """

    values: Array
    weights: Array
    even: Numeric
    scale: Array
    used: Array
    strength: Numeric


def _slotted(values: Numeric, counts: tuple[int, ...], fill: float) -> Numeric:
    xp, slots = namespace(values), max(counts)
    if min(counts) == slots:
        return values.reshape(len(counts), slots, *values.shape[1:]).swapaxes(0, 1)
    slot = np.arange(slots)[:, None]
    present = slot < np.array(counts)
    index = np.where(present, np.cumsum((0, *counts[:-1])) + slot, 0)
    return xp.where(present.reshape(present.shape + (1,) * (values.ndim - 1)), values[index], fill)


def model_of(rig: Rig, dtype: np.dtype) -> Model:
    """The model of `rig`. A concrete rig is checked, and remembered for the next call."""
    leaves, structure = jax.tree.flatten(rig)
    if is_traced(leaves):
        _check_counts(rig)
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), _build(rig))
    contents = tuple((array.shape, array.tobytes()) for array in (np.asarray(leaf, float) for leaf in leaves))
    return _remembered(structure, contents, dtype)


@functools.lru_cache(32)
def _remembered(structure: Any, contents: tuple[tuple[Any, bytes], ...], dtype: np.dtype) -> Model:
    rig = jax.tree.unflatten(structure, [np.frombuffer(data).reshape(shape) for shape, data in contents])
    _check_counts(rig)
    if not np.ptp(rig.positions, axis=0).any():
        raise InputError("this rig cannot determine a pose: all its sensors are at one point")
    model = _build(rig)
    _check_rank(model)
    return jax.tree.map(lambda leaf: np.asarray(leaf, dtype), model)


def _build(rig: Rig) -> Model:
    xp = namespace(rig)
    anchors = lax.stop_gradient(rig.positions) if is_traced(rig.positions) else rig.positions
    origin = anchors.mean(0)
    length = xp.sqrt(xp.mean(xp.sum((anchors - origin) ** 2, -1)))

    def channels(values: Numeric, fill: float = 0.0) -> Numeric:
        return _slotted(values + np.zeros(rig.channels), rig.counts, fill)[..., None]

    return Model(
        sensors=((rig.positions - origin) / length).T[:, None, :, None],
        axes=xp.moveaxis(_slotted(rig.axes, rig.counts, 0.0), -1, 0)[..., None],
        offset=channels(rig.offset / MICROTESLA),
        limit=channels(rig.limit / MICROTESLA),
        absolute=channels(1.0 if rig.noise is None else rig.noise.absolute / MICROTESLA),
        relative=channels(1.0 if rig.noise is None or rig.noise.floor else rig.noise.relative),
        strength=None if rig.moment is None else rig.moment * (MU0_OVER_4PI / MICROTESLA) / length**3,
        volume=None if rig.volume is None else rig.volume.rescaled(origin, length),
        origin=origin,
        length=length,
        counts=rig.counts,
        noise_known=rig.noise is not None and not rig.noise.floor,
    )


def _check_counts(rig: Rig) -> None:
    if rig.channels < (6 if rig.moment is None else 5):
        raise InputError(
            f"this rig cannot determine a pose: it has {rig.channels} channels, and a pose needs 6 "
            "(5 if the magnet's strength is given)"
        )


def _check_rank(model: Model) -> None:
    probes = np.random.default_rng(0).normal(size=(2, 3, 1, 1, 8))
    _, by_position, by_moment = response(model.sensors - probes[0], probes[1], model.axes)
    jacobian = np.concatenate([by_position, by_moment]).reshape(6, -1, 8).T
    rank = np.linalg.matrix_rank(jacobian, rtol=1e-9).max()
    if rank < model.unknowns:
        raise InputError(
            f"this rig cannot determine a pose: its sensors' positions and axes fix only {rank} of the "
            f"{model.unknowns} unknowns. Spread the sensors out, or vary their axes"
        )


def prepare(
    model: Model, readings: Float[Numeric, "lanes channels"], conditions: Conditions, partial: bool = False
) -> Frames:
    """Scale and weight the readings, and leave out those that are missing or clipped.

    A frame with too few channels for a pose of its own is left out whole, unless `partial` frames are wanted.
    """
    raw, noise, background = stored((model.slotted(readings), conditions.noise.T, conditions.background.T))
    usable = abs(raw) < jnp.minimum(model.limit, 1e15)
    raw = jnp.where(usable, raw, 0)
    background = total(model.axes * background[:, None, None]) / MICROTESLA
    values = jnp.where(usable, raw - model.offset - background, 0)
    power = total(values * values)
    silent = (total(total(abs(raw))) == 0) | (total(power) == 0)
    used = jnp.where(silent, 0, total(total(usable.astype(raw.dtype))))

    scale = lax.stop_gradient(jnp.where(silent, 1, (total(jnp.sqrt(jnp.sqrt(power))) / len(power)) ** 2))
    values, power = values / scale, power / scale**2
    absolute, relative, _ = noise / scale
    # An estimated relative part stands for the error in the magnet's own field, not in any offset under it.
    level = raw if model.noise_known else values * scale
    variance = noise_variance(absolute * model.absolute, relative * model.relative, level)
    variance = _within_precision(jnp.where(usable, variance, 0), power)
    usable &= used >= (1 if partial else model.unknowns)
    frames = Frames(
        values,
        jnp.where(usable, lax.rsqrt(variance), 0),
        jnp.where(usable, lax.rsqrt(1 + power), 0),
        scale,
        used,
        None if model.strength is None else model.strength / scale,
    )
    return stored(frames)


def _within_precision(variance: Array, power: Array) -> Array:
    """Raise variances that the arithmetic cannot honour.

    The normal equations square the ratio between the best channel and the rest. A channel far better than the
    second-best sensor adds next to nothing to the position, so holding it back costs no accuracy.
    """
    resolution, ratio = (2e-5, 1e2) if variance.dtype == jnp.float32 else (1e-9, 1e5)
    variance += resolution**2 * (power + 1e-2)
    quality = power / total(variance)
    best = total(quality, jnp.maximum)
    second = total(jnp.where(quality < best, quality, 0), jnp.maximum)
    second = jnp.where(total((quality == best).astype(power.dtype)) > 1, best, second)
    return jnp.maximum(variance, power / (len(variance) * ratio**2 * jnp.maximum(second, 1)))


def each_start(frames: Any, starts: int) -> Any:
    """`frames` repeated for each of several starts, to match poses (6, starts, lanes) flattened to (6, ·)."""
    return jax.tree.map(lambda a: jnp.tile(a, starts), frames)


def in_si(model: Model, frames: Frames, pose: Array) -> tuple[Float[Numeric, "lanes 3"], Float[Numeric, "lanes 3"]]:
    """Position (m) and moment (A·m²) of poses (6, lanes); NaN for a frame with too few channels."""
    position, moment = (model.origin + model.length * pose[:3].T, (model.moment_unit * frames.scale * pose[3:]).T)
    known = (frames.used >= model.unknowns)[:, None]
    return jnp.where(known, position, jnp.nan), jnp.where(known, moment, jnp.nan)


def from_si(model: Model, frames: Frames, position: Array, moment: Array) -> Float[Numeric, "6 lanes"]:
    """The inverse of `in_si`. A missing pose becomes a harmless one."""
    pose = jnp.concatenate(
        [((position - model.origin) / model.length).T, moment.T / (model.moment_unit * frames.scale)]
    )
    return jnp.where(jnp.isfinite(pose).all(0), pose, ANYWHERE)
