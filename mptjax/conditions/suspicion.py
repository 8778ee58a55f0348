"""Quick signs that a recording deserves a closer look. A false alarm costs only time."""

import numpy as np
from jaxtyping import Float

from mptjax._core.arrays import TINY, Numeric, namespace, only_where
from mptjax._core.statistics import chi_square_quantile, deviations, median, variance_factor
from mptjax.conditions.evidence import CUBE, RESIDUAL, SHAPE, STRENGTH, Evidence
from mptjax.conditions.sampling import Recordings
from mptjax.rig.instrument import MICROTESLA
from mptjax.solve.frames import NoiseLevel
from mptjax.solve.model import Model
from mptjax.solve.verdict import POOR

Runs = Float[Numeric, "recordings runs frames channels"]

RUN, PATH_RUN = 3, 12
"""The frames in a row of a sample. A wave of any period shows at a lag of one or two; a path needs keener tests."""
HINT, SIGN, PLAIN = 3.0, 4.0, 8.0
"""In deviations: what calls for a larger sample, what calls for an investigation, and what does so at once."""
CERTAIN = 5.0
"""What is enough to flag a recording that cannot be investigated: chance gives it a few times in a million."""
ANY_NUMBER = 0.3
"""The deviations that it costs to take the best of all numbers of the closest runs."""
WORSE = 1.7
"""How many times the typical channel's residual a healthy one can have, given that poses absorb them unequally."""
WILD_SHARE = 0.01
"""The share of the frames that may fit poorly, before any channel is suspected."""
USUAL = 0.02
"""How far from linear a magnetometer is at 1 mT. Data sheets give up to 1% of ranges of that order."""
ABSURD, BEYOND_STATED = 0.1, 2.0
"""A fit can spread a gross fault over all channels. It then shows as this much relative noise, or as this many times
the stated variance.
"""


def has_bad_channel(model: Model, left: Evidence, dof: Numeric, readings: Recordings, noise: NoiseLevel) -> Numeric:
    """Whether some channel is lifeless, or fits worse than the rest, or many frames do."""
    xp = namespace(left, dof)
    counted, chi_square = dof > 0, left.chi_square
    sizes = xp.abs(only_where(counted, left.residual).mT.copy())
    typical = median(sizes, sizes > 0)
    usual = median(typical, typical > 0)[:, None]
    if model.magnets > 1:  # they absorb most of some channels' noise, and none of others'
        usual = usual * ((model.channels - model.alone.unknowns) / (model.channels - model.unknowns)) ** 0.5
    worse = typical > (WORSE + 5 / xp.sqrt(counted.sum(-1, keepdims=True))) * usual
    factor = variance_factor(chi_square, dof)
    wild = counted & (chi_square > factor[:, None] * chi_square_quantile(dof, POOR))
    varies = (xp.nanmax(readings, 1, initial=-np.inf) > xp.nanmin(readings, 1, initial=np.inf)).all(-1)
    absurd = factor > BEYOND_STATED if model.noise_known else noise.relative > ABSURD
    return worse.any(-1) | (wild.sum(-1) > WILD_SHARE * counted.sum(-1) + 0.5) | ~varies | absurd


def structure(left: Evidence, dof: Numeric, readings: Recordings, run: int) -> Numeric:
    """The strongest sign, in deviations, that the residuals of a sample in runs are not white noise.

    They may be correlated, or offset, or look like a magnet's shape or like sensors that are not linear. The frames
    may be held to a strength that is a little off.
    """
    xp = namespace(left, dof)
    say, normal = _pooled(left, dof)
    residual = only_where(say > 0, left.residual) * xp.sqrt(say)[..., None]
    products = [xp.einsum("rfc,rfc->rf", residual[:, lag:], residual[:, :-lag]) for lag in range(1, RUN)]
    signs = [xp.abs(terms.sum(1)) / xp.sqrt((terms**2).sum(1) + TINY) for terms in products]
    means = xp.einsum("rfc->rc", residual) ** 2 / (xp.einsum("rfc,rfc->rc", residual, residual) + TINY)
    signs.append(deviations(means.mean(-1) * dof.max(1), dof.max(1)))  # the channels share a frame's freedom

    signs += [xp.abs(normal[:, row, RESIDUAL]) / xp.sqrt(xp.abs(normal[:, row, row]) + TINY) for row in (SHAPE, CUBE)]
    if RUN < run <= dof.shape[1]:
        runs = dof.shape[1] // run
        sizes = xp.nan_to_num(xp.abs(readings[:, run // 2 : runs * run : run])) / MICROTESLA
        in_runs = residual[:, : runs * run].reshape(len(residual), runs, run, -1)
        signs += [_lasting(in_runs, sizes), _near_sensors(in_runs, sizes)]
    return xp.nan_to_num(xp.stack(signs)).max(0)


def unseen_bend(left: Evidence, dof: Numeric) -> Numeric:
    """The RMS of the sensors' relative error at 1 mT, given this sample and what is `USUAL`, and at most that."""
    xp, normal = namespace(left, dof), _pooled(left, dof)[1]
    variance = 1 / (xp.abs(normal[:, CUBE, CUBE]) + USUAL**-2)
    return xp.fmin(xp.sqrt(variance + (variance * normal[:, CUBE, RESIDUAL]) ** 2), USUAL)


def _pooled(left: Evidence, dof: Numeric) -> tuple[Numeric, Numeric]:
    """Each frame's say, and their normal equations together, with the strength eliminated."""
    xp, chi_square = namespace(left, dof), left.chi_square
    # Every frame is scaled to the same chi-square, so that none can raise an alarm alone.
    say = xp.where((dof > 0) & xp.isfinite(chi_square), dof / chi_square, 0).astype(left.residual.dtype)
    normal = xp.einsum("rf,rfij->rij", say, only_where(say > 0, left.reduced))
    by_strength = normal[:, STRENGTH] / xp.sqrt(xp.maximum(normal[:, STRENGTH, STRENGTH], 1))[:, None]
    return say, normal - by_strength[:, None] * by_strength[..., None]


def _lasting(in_runs: Runs, sizes: Float[Numeric, "recordings runs channels"]) -> Numeric:
    """How far the residuals' sums over each run exceed those of white noise.

    Each channel counts by the size of its reading, which suits an error of its gain and one of its offset alike.
    """
    xp, run = namespace(in_runs, sizes), in_runs.shape[2]
    products = (in_runs * sizes[:, :, None]) @ in_runs.mT
    own = xp.einsum("rnii->rni", products)
    scatter = (xp.einsum("rnij,rnij->r", products, products) - (own**2).sum((1, 2))) / (run * (run - 1))
    expected = own.sum((1, 2)) + TINY
    dof = (expected / run) ** 2 / (scatter + TINY)  # Satterthwaite's
    return deviations(dof * xp.abs(xp.einsum("rnij->r", products)) / expected, dof)


def _near_sensors(in_runs: Runs, sizes: Float[Numeric, "recordings runs channels"]) -> Numeric:
    """How far the loudest channel's residual keeps one sign through the runs that are closest to a sensor.

    The poses absorb nearly all of an error there, and it biases them by many times a path's standard error.
    """
    xp, runs = namespace(in_runs, sizes), sizes.shape[1]
    loudest = xp.take_along_axis(in_runs, sizes.argmax(-1)[..., None, None], -1)[..., 0]
    lasting = xp.take_along_axis(loudest.sum(2) ** 2 / ((loudest**2).sum(2) + TINY), xp.argsort(-sizes.max(-1)), -1)
    return deviations(xp.cumsum(lasting, -1), np.arange(1, runs + 1)).max(-1) - ANY_NUMBER
