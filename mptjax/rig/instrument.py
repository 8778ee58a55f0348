"""The one measurement model: what every channel reads of a magnet, and the derivatives of that.

Lengths are measured from the middle of the sensors in units of the rig's size, and fields in microtesla or a multiple
of it. Everything is then of order one, at any scale and in float32.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Shaped

from mptjax._core.arrays import Numeric, Scalar, dot, is_traced, namespace
from mptjax._core.lanes import total
from mptjax.sources.source import MU0_OVER_4PI, Reading, Source, Units, closed

MICROTESLA = 1e-6
"""The unit of field. Squares of tesla would come close to underflow in float32."""
ANYWHERE = 3.1
"""Each coordinate of a stand-in pose, which keeps the arithmetic of an unusable frame or an absent magnet finite."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Instrument:
    """Sensors and a source. Channel arrays are (slots, sensors, ·): every sensor has as many slots as the largest."""

    sensors: Numeric
    axes: Numeric
    source: Source
    origin: Numeric
    length: Numeric
    counts: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of(positions: Numeric, axes: Numeric, counts: tuple[int, ...], source: Source) -> "Instrument":
        """From the sensors' `positions` (m) and the channels' `axes`."""
        xp = namespace(positions, axes)
        anchors = lax.stop_gradient(positions) if is_traced(positions) else positions
        # An origin that float32 holds exactly keeps a rig precise however far from zero it stands.
        origin = anchors.mean(0).astype(np.float32).astype(anchors.dtype)
        length = xp.sqrt(xp.mean(xp.sum((anchors - anchors.mean(0)) ** 2, -1)))
        length = xp.where(length > 0, length, 1)
        sensors, axes = ((positions - origin) / length).T, xp.moveaxis(_slotted(axes, counts, 0.0), -1, 0)
        return Instrument(sensors[:, None, :, None], axes[..., None], closed(source), origin, length, counts)

    def read(self, pose: Float[Numeric, "pose ... lanes"], weight: Scalar = 1.0, scale: Scalar = 1.0) -> Reading:
        """Each channel's signal times `weight`, (slots, sensors, lanes), and its derivatives by the `pose`.

        The pose is one for all sensors or, with the slots' and sensors' axes, one for each. The signal and the
        pose's moment are both in units of `scale`.

        The pose of several magnets has each coordinate for all of them in turn, so that `each_magnet` only has to
        reshape it. Their signals add, and one with no moment is absent: it has no derivatives either.
        """
        pose = pose[:, None, None] if pose.ndim == 2 else pose
        units = Units(self.length, self.moment_unit * scale)
        if len(pose) == Source.unknowns:
            return self.source.response(self.sensors - pose[:3], pose[3:], self.axes, weight, units)
        each = jnp.reshape(pose, (Source.unknowns, -1, *pose.shape[1:]))
        each = jnp.where(there := is_present(each), each, ANYWHERE)
        offset, axes = self.sensors[:, None] - each[:3], self.axes[:, None]
        value, *slopes = self.source.response(offset, each[3:], axes, weight * there, units)
        return Reading(total(jnp.asarray(value)), *(slope.reshape(-1, *slope.shape[2:]) for slope in slopes))

    @property
    def channels(self) -> int:
        return sum(self.counts)

    @property
    def moment_unit(self) -> Scalar:
        """The moment (A·m²) that is one in the instrument's units."""
        return self.length**3 * (MICROTESLA / MU0_OVER_4PI)

    @property
    def channel_axes(self) -> Float[Numeric, "channels 3"]:
        return self.unslotted(self.axes[..., 0].transpose(1, 2, 0))

    def slotted(self, values: Shaped[Numeric, "channels ..."], fill: float = 0.0) -> Numeric:
        """Values of the channels as (slots, sensors, ...), with `fill` in an empty slot."""
        return _slotted(values, self.counts, fill)

    def each_slot(self, values: Scalar) -> Float[Numeric, "slots sensors 1"]:
        """One value, or one for each channel, laid out to broadcast against a `Reading`."""
        return self.slotted(values + np.zeros(self.channels))[..., None]

    def unslotted(self, values: Shaped[Numeric, "slots sensors ..."]) -> Shaped[Numeric, "channels ..."]:
        """The inverse of `slotted`."""
        if min(self.counts) == max(self.counts):
            return values.swapaxes(0, 1).reshape(-1, *values.shape[2:])
        sensor, slot = np.nonzero(np.arange(max(self.counts)) < np.array(self.counts)[:, None])
        return values[slot, sensor]

    def nearest_sensor(self, position: Float[Numeric, "3 lanes"]) -> Float[Array, " lanes"]:
        """The distance to it."""
        return jnp.sqrt(total(total((self.sensors[:, 0] - position[:, None]) ** 2), jnp.minimum))


def each_magnet(pose: Numeric) -> Array:
    """The poses (pose, lanes) of any number of magnets as those of one, with the magnets side by side in the lanes."""
    return jnp.reshape(pose, (Source.unknowns, -1))


def is_present(pose: Array) -> Array:
    """Whether there is a magnet at each of these poses of one."""
    return dot(pose[3:], pose[3:]) > 0


def _slotted(values: Numeric, counts: tuple[int, ...], fill: float) -> Numeric:
    xp, slots = namespace(values), max(counts)
    if min(counts) == slots:
        return values.reshape(len(counts), slots, *values.shape[1:]).swapaxes(0, 1)
    slot = np.arange(slots)[:, None]
    present = slot < np.array(counts)
    index = np.where(present, np.cumsum((0, *counts[:-1])) + slot, 0)
    return xp.where(present.reshape(present.shape + (1,) * (values.ndim - 1)), values[index], fill)
