"""Quick signs that a recording deserves a closer look. A false alarm costs only time."""

import numpy as np

from mptjax._core.arrays import Numeric, namespace
from mptjax._core.statistics import chi_square_quantile, median, variance_factor
from mptjax.conditions.conditions import Recordings
from mptjax.conditions.evidence import Evidence
from mptjax.solve.frames import NoiseLevel
from mptjax.solve.model import Model
from mptjax.solve.verdict import POOR

WORSE = 1.7
"""How many times the typical channel's residual a healthy one can have, given that poses absorb them unequally."""
WILD_SHARE = 0.01
"""The share of the frames that may fit poorly, before any channel is suspected."""
ABSURD = 0.1
"""A gross fault can pass for relative noise in every channel, but only for this much of it."""


def is_suspect(model: Model, left: Evidence, dof: Numeric, readings: Recordings, noise: NoiseLevel) -> Numeric:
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
