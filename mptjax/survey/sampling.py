"""The sample of frames that stands for a recording, and first guesses from it."""

import jax
import numpy as np
from jaxtyping import Float

from mptjax.arrays import Numeric, dot, namespace
from mptjax.solve.model import MICROTESLA, Model
from mptjax.statistics import median

Recordings = Float[Numeric, "recordings frames channels"]


def sample_frames(readings: Recordings, size: int) -> tuple[Recordings, Numeric]:
    """`size` evenly spaced frames that hold readings, padded with NaN, and how far through the recording each is."""
    xp, frames = namespace(readings), readings.shape[1]
    stride = max(1, frames // (64 * size))
    usable = (abs(readings[:, ::stride]) > 0).sum(-1) >= 2
    count, slot = usable.sum(-1, keepdims=True), np.arange(size)
    rank = xp.where(count > size, slot * (count - 1) // max(size - 1, 1), xp.minimum(slot, usable.shape[1] - 1))
    index = stride * xp.take_along_axis(xp.argsort(~usable, axis=-1, stable=True), rank, -1)
    chosen = readings[np.arange(len(readings))[:, None], index]
    return xp.where((slot < count)[..., None], chosen, np.nan), index / max(frames - 1, 1)


def channel_axes(model: Model) -> Float[Numeric, "channels 3"]:
    return model.unslotted(model.axes[..., 0].transpose(1, 2, 0))


def fields_of(model: Model, sample: Recordings, background: Numeric = None) -> Recordings:
    """The readings in µT, less their offsets and any `background` (T), with NaN where they are clipped."""
    xp = namespace(model, sample, background)
    offset, limit = (model.unslotted(a)[:, 0] for a in (model.offset, model.limit))
    if background is not None:
        offset = offset + dot(channel_axes(model).T, xp.moveaxis(background, -1, 0)[..., None]) / MICROTESLA
    values = sample / MICROTESLA
    return xp.where(abs(values) < limit, values - offset, np.nan)


def third_differences(model: Model, readings: Recordings, background: Numeric = None) -> tuple[Recordings, Recordings]:
    """A sample of them in µT, scaled like white noise, and the field at each. Smooth motion adds little."""
    frames = readings.shape[1]
    a, b, c, d = (
        fields_of(model, readings[:, i : frames - 3 + i : max(2, frames // 1024)], background) for i in range(4)
    )
    return (a - 3 * b + 3 * c - d) / 20**0.5, (b + c) / 2


def nominal_noise(model: Model, sample: Recordings, background: Numeric = None) -> Float[Numeric, "recordings 3"]:
    """The rig's noise if it is known, else a guess of 1%, as the factors of `Conditions.noise`."""
    xp, dtype = namespace(model, sample), model.length.dtype
    if model.noise_known:
        return np.ones((len(sample), 3), dtype)
    size = abs(fields_of(model, sample, background)).reshape(len(sample), -1)
    typical = xp.nan_to_num(median(size, size > 0), nan=1) / model.unslotted(model.absolute).mean()
    return xp.stack([0.01 * typical, 0.01 + 0 * typical, 1 + 0 * typical], -1).astype(dtype)


@jax.default_matmul_precision("highest")
def uniform_part(model: Model, sample: Recordings) -> tuple[Float[Numeric, "recordings 3"], Numeric]:
    """The uniform field (T) closest to the channels' medians: a start when the background swamps the magnet.

    Also gives how many times larger that field is than the typical rest of a reading.
    """
    xp = namespace(model, sample)
    values = fields_of(model, sample).mT
    middle, axes = (median(values, xp.isfinite(values)), channel_axes(model))
    rows = xp.isfinite(middle)[..., None] * axes
    normal = rows.mT @ rows + 1e-6 * np.eye(3)
    uniform = xp.linalg.solve(normal, rows.mT @ xp.nan_to_num(middle)[..., None])
    rest = abs(values - rows @ uniform).reshape(len(values), -1)
    return uniform[..., 0] * MICROTESLA, xp.sqrt(((rows @ uniform) ** 2).mean((1, 2))) / median(rest, xp.isfinite(rest))
