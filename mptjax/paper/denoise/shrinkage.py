"""Wavelet denoising by VisuShrink, on arrays (frames, series)."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import pywt
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, Same, is_traced, namespace, working_dtype
from mptjax._core.backend import on_cpu
from mptjax._core.checks import as_floats
from mptjax._core.errors import InputError
from mptjax._core.lanes import Count, stored
from mptjax._core.series import filled
from mptjax._core.statistics import GAUSSIAN_MEDIAN
from mptjax._runtime.blocks import map_blocks
from mptjax._runtime.devices import returned_like
from mptjax._runtime.kernels import Kernel

COMPILED_FROM = 1 << 17
"""Each length compiles anew, for a second. NumPy does fewer values than this in a few milliseconds."""


def wavelet(series: Any, *, wavelet: str = "coif2", levels: int = 5, boundary: str = "slope") -> Numeric:
    """Each component of `series` (..., frames, components), its wavelet details soft-thresholded at σ√(2 ln frames).

    σ comes from the median of the finest details. `wavelet` is any orthogonal one of PyWavelets. `boundary` is
    "slope", which carries each end's trend on, or "symmetric", scikit-image's mirror, which flattens the ends.
    Values that are not finite are gaps: they stay NaN, and do not spread. A flat array is one component.
    """
    values = as_floats(series, "series")
    if not values.ndim or not values.size:
        raise InputError(f"series must have shape (..., frames, components), got {values.shape}")
    if boundary not in ("slope", "symmetric"):
        raise InputError(f"boundary must be 'slope' or 'symmetric', got {boundary!r}")
    if wavelet not in pywt.wavelist(kind="discrete") or not pywt.Wavelet(wavelet).orthogonal:
        raise InputError(f"{wavelet!r} is not an orthogonal wavelet of PyWavelets, such as coif2, db4 or sym8")
    if not 1 <= levels <= 20:
        raise InputError(f"levels must be from 1 to 20, got {levels}")
    rows = (values[:, None] if values.ndim == 1 else values).mT
    count, frames = math.prod(rows.shape[:-1]), rows.shape[-1]
    xp, flat = namespace(values), rows.reshape(count, frames)
    gappy = is_traced(flat) or not np.isfinite(flat).all()
    known = xp.isfinite(flat) if gappy else None
    whole = (flat if known is None else filled(flat, known)).astype(working_dtype(flat), copy=False)
    options: dict[str, Any] = {"name": wavelet, "levels": levels, "keep_slope": boundary == "slope"}
    if xp is np and flat.size <= COMPILED_FROM:
        smooth = _shrunk(whole, known, **options)
    else:
        size = min(count, max(1, (1 << 16 if on_cpu() else 1 << 24) // frames))
        smooth = map_blocks(_shrink_block, None, (whole, known), size, **options)
    return returned_like(smooth.reshape(rows.shape).mT.reshape(values.shape), series)


@Kernel
def _shrink_block(shared: None, rows: tuple[Array, Array | None], count: Count, **options: Any) -> Numeric:
    return _shrunk(*rows, **options)


def _shrunk(rows: Numeric, known: Numeric | None, name: str, levels: int, keep_slope: bool) -> Numeric:
    """The denoised `rows` (series, frames), whose gaps have been filled."""
    xp, (low, high, *_) = namespace(rows), pywt.Wavelet(name).filter_bank
    values, frames = stored(rows.T), rows.shape[1]
    finest = _analysed(values, high)
    # Zero details do not count. A fused multiply-add leaves the rounding error of one product in their place.
    counted = abs(finest) > np.finfo(values.dtype).eps / 2 * abs(_analysed(values, low))
    if known is not None:
        # A detail is mostly made of the two samples under the middle of its filter.
        centre = 2 * np.arange(len(finest)) + 1 - np.argsort(np.abs(high))[-2:, None]
        counted &= known.T[centre.clip(0, frames - 1)].all(0)
    threshold = median_size(finest, counted) * (math.sqrt(2 * math.log(frames)) / GAUSSIAN_MEDIAN)
    margin = min(frames - 1, 3 << levels) if keep_slope else 0
    coarse, details = _carried_on(values, margin, min(frames, 3 << levels >> 1)), []
    for _ in range(levels):
        detail = _analysed(coarse, high)
        details.append((detail - xp.clip(detail, -threshold, threshold), len(coarse)))
        coarse = _analysed(coarse, low)
    for detail, length in reversed(details):
        coarse = _synthesised(coarse, stored(detail), low, high)[:length]
    smooth = coarse[margin : margin + frames].T
    return smooth if known is None else xp.where(known, smooth, np.nan)


def _analysed(values: Same, taps: list[float]) -> Same:
    """Convolve with mirrored ends and keep every other sample, as PyWavelets does."""
    size, count = len(taps), (len(values) + len(taps) - 1) // 2
    index = np.pad(np.arange(len(values)), (size - 2, size), "symmetric")
    phases = stored([values[index[start::2]] for start in (0, 1)])
    return stored(sum(tap * phases[k % 2][k // 2 : k // 2 + count] for k, tap in enumerate(reversed(taps))))


def _synthesised(coarse: Same, detail: Same, low: list[float], high: list[float]) -> Same:
    half = len(low) // 2
    count = len(coarse) - half + 1
    phases = [
        sum(low[2 * k + tap] * coarse[k : k + count] + high[2 * k + tap] * detail[k : k + count] for k in range(half))
        for tap in (1, 0)
    ]
    return stored(namespace(coarse).stack(phases, 1).reshape(2 * count, -1))


def _carried_on(values: Same, margin: int, span: int) -> Same:
    """`values` with `margin` more frames at each end: the trend of the last `span` carried on, the rest mirrored."""
    if not margin:
        return values
    centred = (np.arange(span) - (span - 1) / 2).astype(values.dtype)[:, None]
    steps = np.arange(1, margin + 1, dtype=values.dtype)[:, None]

    def beyond(inward: Numeric) -> Numeric:
        slope = (centred * inward[:span]).sum(0) / np.sum(centred**2)
        return inward[1 : margin + 1] - 2 * slope * steps

    return namespace(values).concatenate([beyond(values)[::-1], values, beyond(values[::-1])])


def median_size(values: Float[Numeric, "n ..."], counted: Numeric) -> Numeric:
    """The median of |values| where `counted`, along the first axis; zero if none is.

    Positive floats are ordered like their bits, so counting finds the median a bit at a time, far faster than a sort.
    """
    if namespace(values) is np:
        return np.ma.median(np.ma.masked_array(abs(values), ~counted), 0).filled(0).astype(values.dtype)
    sizes = jnp.where(counted, jnp.abs(values), jnp.inf)
    integer = jnp.int32 if values.dtype == jnp.float32 else jnp.int64
    bits = stored(lax.bitcast_convert_type(lax.stop_gradient(sizes), integer))
    count = jnp.sum(counted, 0, dtype=integer)

    def refine(step: Array, found: Array) -> Array:
        trial = found | (jnp.ones((), integer) << (8 * bits.itemsize - 2 - step).astype(integer))
        return jnp.where(2 * jnp.sum(bits < trial, 0, dtype=integer) < count, trial, found)

    middle = lax.fori_loop(0, 8 * bits.itemsize - 1, refine, jnp.zeros_like(count))
    lower = jnp.max(jnp.where(bits <= middle, sizes, 0), 0)
    upper = jnp.where(
        2 * jnp.sum(bits <= middle, 0) > count, lower, jnp.min(jnp.where(bits > middle, sizes, jnp.inf), 0)
    )
    return jnp.where(count > 0, (lower + upper) / 2, 0)
