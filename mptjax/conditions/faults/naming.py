"""Telling from a bad channel's readings what is wrong with it."""

import numpy as np

from mptjax._core.statistics import median
from mptjax.conditions.faults.trials import Prediction
from mptjax.results import Fault
from mptjax.rig.rig import Rig

FAR_OFF = "far off"
EXPLAINED = 0.3
"""Another wiring explains a channel if it leaves under this share of the misfit."""
MOSTLY = 0.7
"""The share of a channel's wrong readings that must have one value, for that value to name the fault."""
APPROACHED = 0.6
"""A ceiling is reached by way of readings above this share of it. An overflow code is one value too, but is not."""
WRAPPED = 0.1
"""The largest share of the values in the middle half of their range, if the upper half are negative ones."""


def lifeless(rig: Rig, readings: np.ndarray) -> dict[int, Fault]:
    """Channels that give nothing, or one value, while most of the others vary. Keys are channel indices."""
    lowest, highest = np.fmin.reduce(readings), np.fmax.reduce(readings)
    flat = ~(highest > lowest)
    if flat.mean() > 0.5:
        return {}
    kinds = np.select([~(abs(highest) > 0), abs(highest) >= np.asarray(rig.limit)], ["dead", "clipped"], "stuck")
    return {int(c): Fault(str(kinds[c]), (rig.channel_names[c],)) for c in np.flatnonzero(flat)}


def unsigned(rig: Rig, readings: np.ndarray) -> list[Fault]:
    """Signed counts that were logged as unsigned: no reading is negative, and all lie near 0 or 2ⁿ steps."""
    values = readings[:: max(1, len(readings) // 1024)]
    values = np.unique(values[np.isfinite(values)])
    if len(values) < 16 or values[0] < 0:
        return []
    step, top = np.diff(values).min(), values[-1]
    bits, middle = round(float(np.log2(top / step))), np.mean(abs(values / top - 0.5) < 0.25)
    if abs(top / step / 2**bits - 1) > 0.05 or middle > WRAPPED or not 0.1 < np.mean(values > top / 2) < 0.9:
        return []
    return [
        Fault(
            "unsigned counts",
            (),
            f"negative readings wrap round; subtract {2**bits:,} from counts of {2 ** (bits - 1):,} or more",
        )
    ]


def lasting(rig: Rig, readings: np.ndarray, expected: Prediction, bad: np.ndarray) -> list[Fault]:
    """The faults of the channels `bad`, which are far off in most frames."""
    names, sensor = rig.channel_names, rig.sensor_of_channel
    rest = expected.readings - np.asarray(rig.offset)
    faults = []
    for channel in np.flatnonzero(bad):
        # A wiring fault may come before or after the offset is added.
        options = np.stack(
            [expected.readings, rest + rig.offset[channel], -expected.readings, rig.offset[channel] - rest]
        )
        apart = abs(options - readings[:, channel, None]).mT
        misfit = median(apart, np.isfinite(apart))
        variant, other = np.unravel_index(np.nan_to_num(misfit, nan=np.inf).argmin(), misfit.shape)
        explained = misfit[variant, other] < EXPLAINED * misfit[0, channel]
        if explained and other == channel and variant >= 2:
            faults.append(Fault("flipped", (names[channel],)))
        elif other == channel or not explained:
            wrong = (abs(readings - expected.readings) > expected.limit)[:, channel]
            faults.append(erratic(rig, readings, wrong, channel))
        elif sensor[other] == sensor[channel]:
            faults.append(Fault("axes swapped", tuple(names[c] for c in sorted((channel, other)))))
        else:
            faults.append(Fault("cables swapped", tuple(rig.names[s] for s in sorted(sensor[[channel, other]]))))
    return list(dict.fromkeys(faults))


def erratic(rig: Rig, readings: np.ndarray, wrong: np.ndarray, channel: int | np.integer) -> Fault:
    """The fault of a channel that is far off in the frames `wrong`."""
    values, kind = readings[wrong, channel], FAR_OFF
    at_ceiling = abs(values) >= np.fmax.reduce(abs(readings[:, channel])) * (1 - 1e-4)
    if at_ceiling.mean() > MOSTLY and len(set(values)) <= max(2, (1 - MOSTLY) * len(values)):
        approached = np.sum(abs(readings[~wrong, channel]) > APPROACHED * abs(values).max()) >= 2
        to_the_end = wrong[-1] and np.ptp(np.flatnonzero(wrong)) < 1.1 * len(values)
        kind = "stuck" if to_the_end else "clipped" if approached else FAR_OFF
    elif np.mean(values == np.median(values)) > MOSTLY:
        kind = "dead" if np.median(values) == 0 else "stuck"
    return Fault(kind, (rig.channel_names[channel],))
