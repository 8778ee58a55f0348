"""Quick signs that a recording deserves a closer look. A false alarm costs only time."""

import numpy as np

from mptjax._core.arrays import TINY, Numeric, namespace
from mptjax._core.statistics import chi_square_quantile, median, variance_factor
from mptjax.conditions.evidence import RESIDUAL, SHAPE, Evidence
from mptjax.conditions.sampling import Recordings
from mptjax.solve.frames import NoiseLevel
from mptjax.solve.model import Model
from mptjax.solve.verdict import POOR, Rows

RUN = 3
"""The frames in a row that a sample needs for these tests. A wave of any period shows at a lag of one or two."""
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


def strength_varies(fits: Rows, counted: Numeric, strength: Numeric) -> Numeric:
    """Whether a run of frames disagrees with the recording's `strength`, as when the poses absorb an error."""
    xp = namespace(fits, counted)
    squared = xp.einsum("...i,...i", fits.moment, fits.moment)
    variance = (
        xp.einsum("...i,...i", (fits.covariance[..., 3:, 3:] * fits.moment[..., None, :]).sum(-1), fits.moment)
        / squared
    )
    # The fits may have had a guess for the noise.
    variance = variance * variance_factor(fits.chi_square, fits.dof * counted)[:, None]
    # The strength is a median of all frames, so it is only as sharp as a typical one over their number's root.
    variance = variance + np.pi / 2 * median(variance, counted)[:, None] / counted.sum(-1, keepdims=True)
    off = counted & ((xp.sqrt(squared) - strength[:, None]) ** 2 > SIGN**2 * variance)
    return (off[:, 1:] & off[:, :-1]).sum(-1) >= RUN - 1
