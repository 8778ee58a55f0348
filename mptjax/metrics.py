"""The paper's measures of a denoiser (Eqs 10 to 13). Series are (..., frames, components)."""

import numpy as np
from numpy.typing import ArrayLike

from mptjax._core.arrays import Numeric, namespace
from mptjax._core.checks import as_floats
from mptjax._core.errors import InputError

__all__ = ["fluctuation_level", "improvement", "noise_level", "pseudo_log", "spectrum"]

Series = ArrayLike


def _checked(*series: Series) -> list[Numeric]:
    arrays = [as_floats(values, "a series") for values in series]
    if arrays[0].ndim < 2 or any(array.shape != arrays[0].shape for array in arrays):
        raise InputError(f"expected series of one shape (..., frames, components), got {[a.shape for a in arrays]}")
    return arrays


def noise_level(estimate: Series, truth: Series) -> Numeric:
    """N = ‖estimate − truth‖/‖truth‖ (Eq 10), over the frames and components of each series; inf for a zero truth."""
    estimate, truth = _checked(estimate, truth)
    with np.errstate(divide="ignore", invalid="ignore"):
        return (((estimate - truth) ** 2).sum((-2, -1)) / (truth**2).sum((-2, -1))) ** 0.5


def fluctuation_level(estimate: Series, truth: Series) -> Numeric:
    """N_f (Eq 11): the `noise_level` of the forward differences."""
    return noise_level(*(a[..., 1:, :] - a[..., :-1, :] for a in _checked(estimate, truth)))


def improvement(noisy: Numeric, denoised: Numeric) -> Numeric:
    """I (Eq 12), in per cent, from a level before and after denoising."""
    return 100 * (noisy - denoised) / noisy


def spectrum(series: Series, rate: float) -> tuple[Numeric, Numeric]:
    """Frequencies (Hz) and the one-sided amplitude spectrum (..., frequencies, components) at `rate` frames a second.

    A sine of amplitude A at one of the frequencies gives A there.
    """
    (values,) = _checked(series)
    xp, frames = namespace(values), values.shape[-2]
    index = xp.arange(frames // 2 + 1)
    sides = xp.where((index == 0) | (2 * index == frames), 1, 2)[:, None]
    return index * (rate / frames), abs(xp.fft.rfft(values, axis=-2)) * sides / frames


def pseudo_log(values: ArrayLike, resolution: float = 0.0) -> Numeric:
    """sign(x)·log₁₀(1 + |x|/10^C), the paper's axis for velocities (Eq 13), with C = `resolution`."""
    x = as_floats(values, "values")
    xp = namespace(x)
    return xp.sign(x) * xp.log10(1 + abs(x) / 10.0**resolution)
