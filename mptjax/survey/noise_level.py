"""The noise of a recording, from the residuals of a sample of its frames."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Array, Float

from mptjax.arrays import Numeric, namespace
from mptjax.solve.verdict import chi_square_quantile
from mptjax.survey.residuals import Residuals
from mptjax.survey.statistics import median, quantile, variance_factor

RATIOS = np.array([0, 0.1, 0.25, 0.6, 1.5, 4, 12, 300])
"""The trial sizes of the relative noise at a typical reading, over the absolute noise."""
EVIDENCE = 12.0
"""The gain in −2 log likelihood that relative noise must show before it is believed."""


def estimate_noise(
    residuals_with: Callable[[Numeric], Residuals], guess: Float[Array, "recordings 3"], dof: Numeric
) -> Float[Array, "recordings 3"]:
    """The factors of `Conditions.noise`, by restricted maximum likelihood; NaN if no frame has any `dof`.

    `guess` holds absolute and relative factors that are equal at a typical reading. The third factor widens the
    test of fit by as much as the frames differ among themselves: model error, unlike noise, varies with the pose.
    """
    xp, counted = namespace(guess, dof), dof > 0
    mixes = np.stack([1 + 0 * RATIOS, RATIOS, 0 * RATIOS], -1) / np.hypot(1, RATIOS)[:, None]
    trials = (mixes[:, None] * guess).astype(guess.dtype)
    found = residuals_with(trials)
    factor = variance_factor(found.chi_square, dof)[..., None]
    chi_square = found.chi_square / factor
    # Student's t over whole frames, so that a few wild ones do not decide.
    deviance = dof * xp.log(factor) + (20 + dof) * xp.log1p(chi_square / 20) + found.volume
    best = xp.argmin(xp.where(counted, deviance, 0).sum(-1) + EVIDENCE * (RATIOS[:, None] > 0), 0)
    levels, chi_square = (a[best, np.arange(len(guess))] for a in (trials * xp.sqrt(factor), chi_square))

    middle = chi_square_quantile(dof, 0.0)
    excess = xp.log(chi_square / middle)
    expected = median(xp.log(chi_square_quantile(dof, 0.674) / middle), counted)
    observed = quantile(excess, counted, 0.75) - median(excess, counted)
    spread = xp.sqrt(xp.maximum(observed**2 - (1.3 * expected) ** 2, 0)) / 0.674
    tolerance = xp.exp(xp.minimum(4 * spread, 4)) * (1 + 3 / xp.sqrt(dof.sum(-1)))
    return xp.concatenate([levels[:, :2], tolerance[:, None]], -1)
