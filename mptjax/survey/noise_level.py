"""The noise of a recording, from the residuals of a sample of its frames."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from mptjax.arrays import Numeric, namespace
from mptjax.rig.noise import noise_variance
from mptjax.solve.model import Model
from mptjax.statistics import chi_square_quantile, median, quantile, variance_factor
from mptjax.survey.residuals import Residuals
from mptjax.survey.sampling import Recordings, third_differences

RATIOS = np.array([0, 0.1, 0.22, 0.45, 0.8, 1.4, 2.5, 5, 14, 300])
"""The trial sizes of the relative noise at a typical reading, over the absolute noise."""
EVIDENCE = 16.0
"""The gain in −2 log likelihood that relative noise must show before it is believed."""


def estimate_noise(
    residuals_with: Callable[[Numeric], Residuals], guess: Float[Numeric, "recordings 3"], dof: Numeric
) -> Float[Numeric, "recordings 3"]:
    """The factors of `Conditions.noise`, by restricted maximum likelihood; NaN if no frame has any `dof`.

    `guess` holds absolute and relative factors that are equal at a typical reading. The third factor widens the
    test of fit by as much as the frames differ among themselves: model error, unlike noise, varies with the pose.
    """
    xp, counted = namespace(guess, dof), dof > 0
    trials = _trials(guess)
    found = residuals_with(trials)
    factor = variance_factor(found.chi_square, dof)[..., None]
    chi_square = found.chi_square / factor
    # Frames that no trial explains have no say, and Student's t limits that of the rest.
    wild = counted & ~(chi_square < chi_square_quantile(dof, 3.3)).any(0)
    counted = counted & ~wild
    deviance = dof * xp.log(factor) + (20 + dof) * xp.log1p(chi_square / 20) + found.volume
    gains = xp.where(counted, deviance[0] - deviance, 0)
    # Relative noise shows in most frames. Spikes, which a fit can half absorb, make it look good in only a few.
    shown = (gains.sum(-1) > EVIDENCE) & (xp.clip(gains, -3, 3).sum(-1) > EVIDENCE / 2 + 1.5 * wild.sum(-1))
    best = xp.argmax(xp.where(shown, gains.sum(-1), 0), 0)
    levels, chi_square = (a[best, np.arange(len(guess))] for a in (trials * xp.sqrt(factor), chi_square))

    middle = chi_square_quantile(dof, 0.0)
    excess = xp.log(chi_square / middle)
    expected = median(xp.log(middle / chi_square_quantile(dof, -0.674)), counted)
    # The lower quartile, because spikes in many frames would pass for spread in the upper one.
    observed = median(excess, counted) - quantile(excess, counted, 0.25)
    spread = xp.sqrt(xp.maximum(observed**2 - (1.6 * expected) ** 2, 0)) / 0.674
    # A relative part is the mark of model error, which grows fastest in the few frames closest to a sensor.
    tolerance = xp.clip(xp.exp(4 * spread), xp.where(best > 0, 4, 1), 50) * (1 + 3 / xp.sqrt(dof.sum(-1)))
    return xp.concatenate([levels[:, :2], tolerance[:, None]], -1)


def _trials(guess: Float[Numeric, "recordings 3"]) -> Float[Numeric, "trials recordings 3"]:
    mixes = np.stack([1 + 0 * RATIOS, RATIOS, 0 * RATIOS], -1) / np.hypot(1, RATIOS)[:, None]
    return (mixes[:, None] * guess).astype(guess.dtype)


def noise_from_roughness(
    model: Model, readings: Recordings, background: Numeric, guess: Float[Numeric, "recordings 3"]
) -> Numeric:
    """The same factors from the readings' third differences in time. Motion that is not smooth makes them too large.

    Every channel counts here, so with few sensors this tells absolute noise from relative far better than residuals.
    """
    xp, (rough, level) = namespace(model, readings, guess), third_differences(model, readings, background)
    squares = (rough**2).reshape(len(guess), -1)
    counted, trials = squares > 0, _trials(guess)
    absolute = trials[..., :1, None] * model.unslotted(model.absolute)[:, 0]
    variance = noise_variance(absolute, trials[..., 1:2, None], level).reshape(len(trials), len(guess), -1)
    ratio, count = xp.where(counted, squares / variance, 0), counted.sum(-1)

    def log_sum(values: Numeric) -> Numeric:
        return xp.log(xp.where(counted, values, 1)).sum(-1)

    def sum_up_to(most: Numeric) -> Numeric:
        return xp.minimum(ratio, most[..., None].astype(ratio.dtype)).sum(-1)

    # The geometric mean of a squared Gaussian is 0.281 of its mean. Spikes barely move it, and then are cut off.
    first = xp.exp((log_sum(squares) - (volume := log_sum(variance))) / count) / 0.281
    factor = sum_up_to(12 * first) / count
    deviance = volume + count * xp.log(factor) + sum_up_to(12 * factor) / factor
    levels = (trials * xp.sqrt(factor)[..., None])[
        xp.argmin(deviance + EVIDENCE * (RATIOS[:, None] > 0), 0), np.arange(len(guess))
    ]
    return levels + np.array([0, 0, 1.2], guess.dtype)
