"""The noise of a channel."""

from typing import Any

import equinox as eqx
import numpy as np

from mptjax._core.arrays import Numeric, is_traced, namespace
from mptjax._core.checks import as_floats, brief
from mptjax._core.errors import InputError


def noise_variance(absolute: Numeric, relative: Numeric, readings: Numeric) -> Numeric:
    """The noise law, in any one unit of field."""
    return absolute**2 + (relative * readings) ** 2


class Noise(eqx.Module):
    """Independent Gaussian noise, with variance = absolute² + (relative × reading)².

    `absolute` is in tesla, one value or one for each channel. `relative` is a fraction.
    A `floor`, such as an empty recording gives, only says how the channels compare: the solvers estimate the level
    from the readings, together with the relative part that a real rig's model error adds.
    """

    absolute: Numeric
    relative: Numeric
    floor: bool = eqx.field(static=True)

    def __init__(self, absolute: Any = 0.0, relative: Any = 0.0, *, floor: bool = False) -> None:
        self.absolute, self.relative = as_floats(absolute, "noise"), as_floats(relative, "relative noise")
        self.floor = floor
        for name, value in (("absolute", self.absolute), ("relative", self.relative)):
            if not is_traced(value) and not (np.isfinite(value).all() and np.min(value) >= 0):
                raise InputError(f"{name} noise must be finite and not negative, got {brief(value)}")

    def deviation(self, readings: Numeric) -> Numeric:
        """The standard deviation (T) of each of `readings` (..., channels)."""
        variance = noise_variance(self.absolute, self.relative, readings)
        xp = namespace(variance)
        return xp.where(variance == 0, 0, xp.where(variance == 0, 1, variance) ** 0.5)  # the root's slope at 0 is inf

    def __repr__(self) -> str:
        return f"Noise(absolute={brief(self.absolute)}, relative={brief(self.relative)})"
