"""Quick signs that a recording deserves a closer look. A false alarm costs only time."""

import numpy as np

from mptjax._core.arrays import TINY, Numeric, namespace
from mptjax._core.statistics import chi_square_quantile, median, variance_factor
from mptjax.conditions.evidence import RESIDUAL, SHAPE, Evidence
from mptjax.conditions.sampling import Recordings
from mptjax.solve.frames import NoiseLevel
from mptjax.solve.model import Model
from mptjax.solve.verdict import POOR

RUN, PATH_RUN = 3, 12
"""The frames in a row of a sample. A wave of any period shows at a lag of one or two; a path needs keener tests."""
SIGN = 3.5
"""How rare, in deviations, a sign must be. Together the tests stop 1 clean recording in 400."""
WORSE = 1.7
"""How many times the typical channel's residual a healthy one can have, given that poses absorb them unequally."""
WILD_SHARE = 0.01
"""The share of the frames that may fit poorly, before any channel is suspected."""
ABSURD = 0.1
"""A gross fault can pass for relative noise in every channel, but only for this much of it."""


def has_bad_channel(model: Model, left: Evidence, dof: Numeric, readings: Recordings, noise: NoiseLevel) -> Numeric:
    """Whether some channel is lifeless, or fits worse than the rest, or many frames do."""
    xp = namespace(left, dof)
    counted, sizes, chi_square = dof > 0, xp.abs(left.residual).mT, left.chi_square
    typical = median(sizes, counted[:, None] & (sizes > 0))
    worse = typical > (WORSE + 5 / xp.sqrt(counted.sum(-1, keepdims=True))) * median(typical, typical > 0)[:, None]
    wild = counted & (chi_square > variance_factor(chi_square, dof)[:, None] * chi_square_quantile(dof, POOR))
    missing = xp.isnan(readings)
    varies = (xp.where(missing, -np.inf, readings).max(1) > xp.where(missing, np.inf, readings).min(1)).all(-1)
    absurd = (noise.relative > ABSURD) & (not model.noise_known)
    return worse.any(-1) | (wild.sum(-1) > WILD_SHARE * counted.sum(-1) + 0.5) | ~varies | absurd


def is_structured(left: Evidence, dof: Numeric) -> Numeric:
    """Whether the residuals of a sample in runs are correlated, or offset, or look like those of a magnet's shape."""
    xp, chi_square = namespace(left, dof), left.chi_square
    # Every frame is scaled to the same chi-square, so that none can raise an alarm alone.
    say = xp.where((dof > 0) & xp.isfinite(chi_square), dof / chi_square, 0).astype(left.residual.dtype)
    residual = xp.where(say[..., None] > 0, left.residual, 0) * xp.sqrt(say)[..., None]
    products = [xp.einsum("rfc,rfc->rf", residual[:, lag:], residual[:, :-lag]) for lag in range(1, RUN)]
    correlated = [terms.sum(1) ** 2 > SIGN**2 * (terms**2).sum(1) for terms in products]
    means = xp.einsum("rfc->rc", residual) ** 2 / (xp.einsum("rfc,rfc->rc", residual, residual) + TINY)
    score, information = (xp.where(say > 0, say * left.reduced[..., SHAPE, i], 0).sum(1) for i in (RESIDUAL, SHAPE))
    # A frame's channels share its degrees of freedom.
    spare = dof.max(1)
    offset = means.mean(-1) * spare > chi_square_quantile(spare, SIGN)
    return xp.stack([*correlated, offset, score**2 > SIGN**2 * information]).any(0)


def shows_near_sensors(model: Model, left: Evidence, counted: Numeric, readings: Recordings) -> Numeric:
    """Whether the runs closest to a sensor share an error in that sensor's residuals or in the magnet's strength.

    The poses absorb nearly all of such an error, and it biases them by many times a path's standard error.
    """
    xp, runs = namespace(left, counted), counted.shape[1] // PATH_RUN

    def in_runs(values: Numeric) -> Numeric:
        return values[:, : runs * PATH_RUN].reshape(len(values), runs, PATH_RUN, *values.shape[2:])

    strength, variance = left.strength[..., 0], left.strength[..., 1]
    weights = xp.where(counted & (variance > 0) & (model.strength is None), 1 / variance, 0)
    excess = xp.where(weights > 0, strength - median(strength, counted)[:, None], 0)
    excess = excess - (weights * excess).sum(-1, keepdims=True) / (weights.sum(-1, keepdims=True) + TINY)
    of_strength = in_runs(excess * xp.sqrt(weights)).clip(-SIGN, SIGN).sum(2) ** 2 / PATH_RUN

    sizes = xp.nan_to_num(xp.abs(in_runs(readings)[:, :, PATH_RUN // 2]))
    loudest = xp.take_along_axis(in_runs(left.residual), sizes.argmax(-1)[..., None, None], -1)[..., 0]
    loudest = xp.where(in_runs(counted), loudest, 0)
    of_residual = loudest.sum(2) ** 2 / ((loudest**2).sum(2) + TINY)
    order, dof = xp.argsort(-sizes.max(-1), axis=-1), np.arange(1, runs + 1)
    # Any number of the closest runs may be tested, so each test is a little stricter.
    totals = xp.cumsum(xp.take_along_axis(xp.stack([of_strength, of_residual]), order[None], -1), -1)
    return (totals > chi_square_quantile(dof, SIGN + 0.3)).any((0, 2))
