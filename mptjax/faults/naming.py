"""Telling from a bad channel's readings what is wrong with it."""

import numpy as np

from mptjax.faults.trials import Prediction
from mptjax.results import Fault
from mptjax.rig.rig import Rig


def lifeless(rig: Rig, readings: np.ndarray) -> dict[int, Fault]:
    """Channels that give nothing, or one value, while most of the others vary. Keys are channel indices."""
    lowest, highest = np.fmin.reduce(readings), np.fmax.reduce(readings)
    flat = ~(highest > lowest)
    if flat.mean() > 0.5:
        return {}
    kinds = np.select([~(abs(highest) > 0), abs(highest) >= np.asarray(rig.limit)], ["dead", "clipped"], "stuck")
    return {int(c): Fault(str(kinds[c]), (rig.channel_names[c],)) for c in np.flatnonzero(flat)}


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
        misfit = np.nanmedian(abs(options - readings[:, channel, None]), 1)
        variant, other = np.unravel_index(np.nan_to_num(misfit, nan=np.inf).argmin(), misfit.shape)
        if other == channel and variant >= 2 and misfit[variant, other] < 0.3 * misfit[0, channel]:
            faults.append(Fault("flipped", (names[channel],)))
        elif other == channel or not misfit[variant, other] < 0.3 * misfit[0, channel]:
            faults.append(
                erratic(rig, readings, (abs(readings - expected.readings) > expected.limit)[:, channel], channel)
            )
        elif sensor[other] == sensor[channel]:
            faults.append(Fault("axes swapped", tuple(names[c] for c in sorted((channel, other)))))
        else:
            faults.append(Fault("cables swapped", tuple(rig.names[s] for s in sorted(sensor[[channel, other]]))))
    return list(dict.fromkeys(faults))


def erratic(rig: Rig, readings: np.ndarray, wrong: np.ndarray, channel: int | np.integer) -> Fault:
    """The fault of a channel that is far off in the frames `wrong`."""
    values, kind = readings[wrong, channel], "far off"
    if np.mean(abs(values) >= np.nanmax(abs(readings[:, channel])) * (1 - 1e-4)) > 0.7 and len(set(values)) <= max(
        2, 0.3 * len(values)
    ):
        # An overflow code is one value too, but it is not reached by way of the values just below it.
        kind = "clipped" if np.sum(abs(readings[~wrong, channel]) > 0.6 * abs(values).max()) >= 2 else "far off"
        kind = "stuck" if np.ptp(np.flatnonzero(wrong)) < 1.1 * len(values) and wrong[-1] else kind
    elif np.mean(values == np.median(values)) > 0.7:
        kind = "dead" if np.median(values) == 0 else "stuck"
    return Fault(kind, (rig.channel_names[channel],))
