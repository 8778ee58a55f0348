"""`Conditions`: all that the solvers are told about a recording as a whole."""

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from mptjax._core.arrays import Numeric, namespace
from mptjax._core.errors import InputError
from mptjax.conditions.clock import When
from mptjax.conditions.disturbances.disturbance import Disturbance
from mptjax.results import Fault
from mptjax.solve.frames import NoiseLevel, Observed
from mptjax.solve.model import Model

Recordings = Float[Numeric, "recordings frames channels"]


class Conditions(eqx.Module):
    """What `estimate_conditions` found. Every leaf has the leading axes of the recordings.

    Attributes:
        noise: the channels' mean `absolute` (T) and `relative` noise, and a `tolerance` for the test of fit.
        model_error: whether the noise includes an error of the model, which is shared between frames.
        disturbances: linear terms, each with its `coefficients` (T) and its `basis` in time.
        usable: (frames or 1, channels), false for the readings to leave out; `None` if there are none.
        strength: the magnet's (A·m²), from a sample of the frames.
        tied: whether a second strength suits the recording as well.
        unfitted: whether a disturbance shows that the data cannot determine.
        faults: why channels are left out.
    """

    noise: NoiseLevel
    model_error: Numeric
    disturbances: tuple[Disturbance, ...]
    usable: Numeric | None
    strength: Numeric
    tied: Numeric
    unfitted: Numeric
    faults: tuple[Fault, ...] = eqx.field(static=True)
    frames: int = eqx.field(static=True)
    channels: int = eqx.field(static=True)

    def observed(self, model: Model, readings: Recordings, when: When | None = None) -> Observed:
        """All frames of the recordings or, with `when`, some whose unusable readings are already NaN."""
        if when is None and self.usable is not None:
            readings = namespace(readings, self.usable).where(self.usable, readings, np.nan)
        return observed(model, readings, self.noise, self.disturbances, when)

    def shaped(self, batch: tuple[int, ...]) -> "Conditions":
        """These conditions, whose one leading axis is that of the recordings, with these leading axes."""
        return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), self)

    def for_readings(self, shape: tuple[int, ...]) -> "Conditions":
        """The inverse of `shaped`, for readings of this `shape`. One recording's conditions serve a whole batch."""
        own, (*batch, frames, channels) = self.strength.shape, shape
        steady = all(term.is_steady for term in self.disturbances) and (
            self.usable is None or self.usable.shape[-2] == 1
        )
        if own not in ((), tuple(batch)) or channels != self.channels or not (steady or frames == self.frames):
            raise InputError(
                f"these conditions are those of readings of shape {(*own, self.frames, self.channels)}, not {shape}"
            )

        def flat(leaf: Numeric) -> Numeric:
            rest = leaf.shape[len(own) :]
            return namespace(leaf).broadcast_to(leaf, (*batch, *rest)).reshape(-1, *rest)

        return jax.tree.map(flat, self)


def observed(
    model: Model, readings: Recordings, noise: NoiseLevel, disturbances: tuple[Disturbance, ...], when: When | None
) -> Observed:
    """Frames with each recording's `noise` and `disturbances`. Without `when`, they are all its frames."""
    total: Numeric = np.zeros((1, 1, readings.shape[-1]), model.dtype)
    for term in disturbances:
        total = total + term.readings(model, when or When.each_frame(1 if term.is_steady else readings.shape[1]))
    return Observed(readings, total, NoiseLevel(*(part[..., None] for part in noise)))
