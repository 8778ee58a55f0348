"""Offsets and noise from a recording without the magnet."""

from typing import Any

import numpy as np

from mptjax._core.errors import InputError
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig, checked_readings

MOST_FRAMES = 100_000
"""A longer recording is thinned evenly to this many, which fix an offset to a 300th of the noise."""
SPIKE = 6.0
"""A reading this many typical deviations off, some five standard ones, does not count."""
BORROWED = 10
"""Each channel's noise is drawn towards the typical one, as if that had been seen in this many frames."""


def with_empty(rig: Rig, readings: Any) -> Rig:
    """The rig with each channel's offset, Earth's field included, and noise floor taken from empty `readings` (T)."""
    values = np.asarray(checked_readings(rig, readings)).reshape(-1, rig.channels)
    values = values[:: -(-len(values) // MOST_FRAMES)].astype(float)
    values = np.ma.masked_where(~(abs(values) < np.asarray(rig.limit)), values)
    if values.count(0).max() < 2:
        raise InputError("an empty recording needs at least two frames with readings")
    deviations = abs(values - np.ma.median(values, 0))
    # The mean keeps a coarse channel from seeming free of noise; the median keeps a spike from counting.
    values = np.ma.masked_where(
        deviations > SPIKE * np.ma.maximum(np.ma.median(deviations, 0), deviations.mean(0)), values
    )
    offset, noise = values.mean(0).filled(np.asarray(rig.offset)), values.std(0).filled(0)
    if not (noise > 0).any():
        return rig.replace(offset=offset)
    typical = np.median(noise[noise > 0])
    count = values.count(0) * (noise > 0)
    return rig.replace(
        offset=offset, noise=Noise(np.sqrt((count * noise**2 + BORROWED * typical**2) / (count + BORROWED)), floor=True)
    )
