"""Fields that are not the magnet's."""

from typing import Any

import equinox as eqx
import numpy as np

from mptjax._core.arrays import Numeric, is_traced, namespace
from mptjax._core.checks import as_floats, checked
from mptjax._core.errors import InputError
from mptjax.rig.rig import Rig


class StrayField(eqx.Module):
    """Adds (axis·`uniform` + `offset`)·cos(2π·`frequency`·t + `phase`) to each channel, at its own time t.

    Args:
        uniform: a field (3,), in T, that is the same at every sensor.
        offset: in T, one value or one for each channel.
        frequency: in Hz. Zero is a steady field, and any other a line of hum.
        phase: in rad, one value or one for each channel.
        drifting: multiply by t, so that `uniform` and `offset` are in T/s.
    """

    uniform: Numeric
    offset: Numeric
    frequency: Numeric
    phase: Numeric
    drifting: bool = eqx.field(static=True)

    def __init__(
        self,
        uniform: Any = (0.0, 0.0, 0.0),
        *,
        offset: Any = 0.0,
        frequency: Any = 0.0,
        phase: Any = 0.0,
        drifting: bool = False,
    ) -> None:
        self.uniform = checked(uniform, "a uniform stray field", (3,))
        self.frequency = checked(frequency, "a stray field's frequency", ())
        self.offset, self.phase = (
            checked(value, name, as_floats(value, name).shape)
            for value, name in ((offset, "a stray field's offset"), (phase, "a stray field's phase"))
        )
        self.drifting = drifting

    def readings(self, rig: Rig, times: np.ndarray) -> Numeric:
        """What it adds (T) to the frames at `times` (s): (frames, channels)."""
        for name, value in (("offset", self.offset), ("phase", self.phase)):
            if np.shape(value) not in ((), (rig.channels,)):
                raise InputError(
                    f"a stray field's {name} must be one value or one for each of {rig.channels} channels, "
                    f"got {value.shape}"
                )
        # Whole cycles are dropped in float64 where that can be done: float32 loses the phase within minutes.
        frequency = self.frequency if is_traced(self.frequency) else np.asarray(self.frequency, float)
        delay = 0.0 if rig.delay is None else rig.delay
        angle = 2 * np.pi * (frequency * times[:, None] % 1 + frequency * delay) + self.phase
        wave = ((rig.axes * self.uniform).sum(-1) + self.offset) * namespace(angle).cos(angle)
        return wave * (times[:, None] + delay) if self.drifting else wave


def stray_readings(stray: Any, rig: Rig, times: np.ndarray) -> Any:
    """The sum of what one `StrayField` or a sequence of them adds; `None` if there are none."""
    fields = stray if isinstance(stray, list | tuple) else [] if stray is None else [stray]
    for field in fields:
        if not isinstance(field, StrayField):
            raise InputError(f"stray must be a StrayField or a list of them, got {type(field).__name__}")
    return sum(field.readings(rig, times) for field in fields) if fields else None
