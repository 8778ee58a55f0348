"""What counts of a frame as it arrives: its interval, and the readings that are new."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, namespace
from mptjax.conditions.clock import LONGEST, SHORTEST
from mptjax.conditions.repeats import IMPOSSIBLE
from mptjax.solve.model import Model

MEMORY = 64
"""The frames over which the clock's habits, and the chance of a repeat, are averaged."""
BURSTY = 0.8
"""Stamps come in bursts if an interval is typically this share off the mean one. Dropping every other gives 0.7."""
UNLIKELY = 1e-3
"""A sensor, or a whole row, only repeats if chance would keep all its channels as they are less often than this."""


class Intake(NamedTuple):
    """The mean interval `tick` (s) and its `jitter`, after so many `frames`.

    Each channel has been at its `last` reading for so many frames (`still`); any stays by `chance` so often.
    """

    frames: Numeric
    tick: Numeric
    jitter: Numeric
    last: Numeric
    still: Numeric
    chance: Numeric

    @classmethod
    def blank(cls, channels: int) -> "Intake":
        return cls._make([*np.zeros(3), *np.zeros((2, channels)), np.float64(0.1)])

    @property
    def stuck(self) -> Numeric:
        return self.still * namespace(self).log(self.chance) < np.log(IMPOSSIBLE)


def taken(
    model: Model, before: Intake, readings: Float[Array, " channels"], interval: Array
) -> tuple[Intake, Array, Array]:
    """The next state, the `readings` with NaN for those that only repeat, and the `interval` (s) to go by."""
    timed = interval > 0
    frames = before.frames + timed
    gain = timed / jnp.clip(frames, 1, MEMORY)
    # One long pause is no habit.
    step = jnp.where(timed, jnp.minimum(interval, jnp.where(frames > MEMORY, MEMORY / 2 * before.tick, jnp.inf)), 0)
    tick = before.tick + gain * (step - before.tick)
    jitter = before.jitter + gain * (abs(step - tick) - before.jitter)
    own = timed & ((jitter < BURSTY * tick) | (interval > step))
    interval = jnp.where(own, jnp.clip(interval, SHORTEST * tick, LONGEST * tick), tick)

    same, compared = readings == before.last, jnp.isfinite(readings + before.last).sum()
    row = (same.sum() == compared) & (compared * jnp.log(before.chance) < np.log(UNLIKELY))
    of_sensor = np.equal(
        *np.broadcast_arrays(owner := np.repeat(np.arange(len(model.counts)), model.counts), owner[:, None])
    )
    sensor = (same | ~of_sensor).all(1) & (of_sensor.sum(1) * jnp.log(before.chance) < np.log(UNLIKELY))
    share = (same & ~before.stuck).sum() / jnp.maximum(compared, 1)
    chance = before.chance + (same.sum() < compared) * (jnp.maximum(share, 0.01) - before.chance) / MEMORY
    after = Intake(frames, tick, jitter, readings, jnp.where(same, before.still + ~row, 0), chance)
    return after, jnp.where(row | sensor | after.stuck, jnp.nan, readings), interval
