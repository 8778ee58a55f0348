"""The sample of frames that stands for a recording, and first guesses from it."""

import jax
import numpy as np
from jaxtyping import Float

from mptjax._core.arrays import Numeric, Scalar, namespace
from mptjax._core.statistics import median
from mptjax._runtime.devices import fetched
from mptjax.rig.instrument import MICROTESLA
from mptjax.solve.frames import NoiseLevel
from mptjax.solve.model import Model

Recordings = Float[Numeric, "recordings frames channels"]

GUESS = 0.01
"""The share of a typical reading that is taken for noise until it has been estimated."""
TYPICAL_OF = 512
"""The readings whose median is taken for the typical one."""
SCAN, GROUP = 8192, 48
"""A long recording is sampled from at least this many of its frames, in evenly spaced groups of so many."""
CLOSE_SHARE = 3
"""One run in this many is taken where the magnet is close to a sensor, where a fault of the model shows first."""


def sample_frames(readings: Numeric, size: int, run: int = 1) -> tuple[Numeric, Numeric]:
    """`size` frames of each recording that hold readings, padded with NaN, and their indices, on the host.

    They are evenly spaced or, with a `run`, come in roughly evenly spaced runs of that many in a row.
    """
    xp, frames = namespace(readings), readings.shape[1]
    scanned = np.arange(frames)
    if frames > (most := max(SCAN, 8 * size)):
        group = GROUP if run > 1 else 1
        scanned = (np.linspace(0, frames - group, most // group).astype(int)[:, None] + np.arange(group)).ravel()
    sizes = readings if len(scanned) == frames else xp.take(readings, scanned, 1)
    with np.errstate(over="ignore", invalid="ignore"):
        power = xp.einsum("...c,...c", sizes, sizes)
        if xp is not np or np.isnan(power).any():
            power = xp.einsum("...c,...c", *[xp.where(xp.isnan(sizes), 0, sizes)] * 2)
    order, count = xp.argsort(power == 0, axis=-1, stable=True), (power > 0).sum(-1, keepdims=True)
    slot, runs = np.arange(size), -(-size // run)
    close = runs // CLOSE_SHARE if run > 1 and size < len(scanned) else 0
    place, gaps = np.arange(runs - close), max(runs - close - 1, 1)
    first = place * (count - run) // gaps
    if run > 1:  # evenly spaced runs could all meet a hum at one phase
        slack = xp.maximum((count - run) // gaps - run, 0)
        first = first + (slack * (place**2 * 2**0.5 % 1) * (place < gaps)).astype(first.dtype)
    if close:
        # The least of a run, so that a spike does not count.
        lasting = (
            xp.take_along_axis(power, order[:, : len(scanned) // run * run], -1).reshape(len(order), -1, run).min(-1)
        )
        # From the very closest down, ever more thinly, so that each size of field has some.
        ranks = np.arange(close) + np.geomspace(1, max(lasting.shape[1] // 4 - close, 1), close).astype(int) - 1
        first = xp.sort(xp.concatenate([first, run * xp.argsort(-lasting, axis=-1)[:, ranks]], -1), axis=-1)
    rank = xp.where(count > size, first[:, slot // run] + slot % run, slot).clip(0, len(scanned) - 1)
    index = xp.asarray(scanned)[xp.take_along_axis(order, rank, -1)]
    chosen = readings[np.arange(len(readings))[:, None], index]
    return fetched((xp.where((slot < count)[..., None], chosen, np.nan), index))


def fields_of(model: Model, sample: Recordings, disturbance: Scalar = 0.0) -> Recordings:
    """The readings in µT, less their offsets and a `disturbance` (T), with NaN where they are clipped."""
    offset, limit = (model.unslotted(a)[:, 0] for a in (model.offset, model.limit))
    values = sample / MICROTESLA
    xp = namespace(model, sample, disturbance)
    return xp.where(xp.abs(values) < limit, values - (offset + disturbance / MICROTESLA), np.nan)


def third_differences(model: Model, readings: Recordings, disturbance: Scalar = 0.0) -> tuple[Numeric, Numeric]:
    """A sample of them in µT, scaled like white noise, and the field at each. Smooth motion adds little."""
    frames = readings.shape[1]
    a, b, c, d = (
        fields_of(model, fetched(readings[:, i : frames - 3 + i : max(2, frames // 1024)]), disturbance)
        for i in range(4)
    )
    return (a - 3 * b + 3 * c - d) / 20**0.5, (b + c) / 2


def nominal_noise(model: Model, sample: Numeric, disturbance: Scalar = 0.0) -> NoiseLevel:
    """The rig's noise if it is known, else a guess whose two parts are equal at a typical reading."""
    ones = np.ones(len(sample), model.dtype)
    if model.noise_known:
        return NoiseLevel(model.stated[0] * ones, model.stated[1] * ones, ones)
    xp = namespace(model, sample, disturbance)
    some = np.s_[:, :: 1 + 2 * (sample[0].size // TYPICAL_OF // 2)]
    disturbance = disturbance[some] if isinstance(disturbance, Numeric) else disturbance
    size = xp.abs(fields_of(model, sample[some], disturbance)).reshape(len(sample), -1)
    typical = xp.nan_to_num(median(size, size > 0), nan=1).astype(model.dtype)
    return NoiseLevel(GUESS * MICROTESLA * typical, GUESS * ones, ones)


@jax.default_matmul_precision("highest")
def uniform_part(model: Model, sample: Recordings) -> tuple[Float[Numeric, "recordings 3"], Numeric]:
    """The uniform field (T) closest to the channels' medians: a start when the background swamps the magnet.

    Also gives how many times larger that field is than the typical rest of a reading.
    """
    xp = namespace(model, sample)
    values = fields_of(model, sample).mT
    middle = median(values, xp.isfinite(values))
    rows = xp.isfinite(middle)[..., None] * model.channel_axes
    normal = rows.mT @ rows + 1e-6 * np.eye(3)
    uniform = xp.linalg.solve(normal, rows.mT @ xp.nan_to_num(middle)[..., None])
    rest = abs(values - rows @ uniform).reshape(len(values), -1)
    return uniform[..., 0] * MICROTESLA, xp.sqrt(((rows @ uniform) ** 2).mean((1, 2))) / median(rest, xp.isfinite(rest))
