"""The one strength that all frames share."""

from mptjax._core.arrays import TINY, Numeric, namespace, norm
from mptjax._core.statistics import OUTLYING, chi_square_quantile, median
from mptjax.conditions.evidence import RESIDUAL, STRENGTH, Evidence, Posed
from mptjax.solve.frames import Observed
from mptjax.solve.model import Model
from mptjax.solve.verdict import Rows

WEAK = 0.03
"""Fits of single frames overstate the strength by twice its relative variance. Beyond this error a path shows that."""
ASIDE, SAME_STRENGTH = 75.0, 0.01
"""A frame has no say in the strength if it is off by this many variances, and by this share."""
LARGEST_CHANGE = 0.2
"""The most that one linear step may change the strength."""


def held_at(model: Model, seen: Observed, pose: Numeric, strength: Numeric, counted: Numeric) -> tuple[Posed, Numeric]:
    """The frames at poses with a unit direction and this `strength`, in the model's units, and their `dof`."""
    xp, moment = namespace(seen, pose), (model.moment_unit * strength)[..., None] * pose[..., 3:]
    spare = xp.isfinite(seen.readings).sum(-1) - (model.source.unknowns - 1)
    return Posed(seen, model.origin + model.length * pose[..., :3], moment), xp.where(counted, spare.clip(0), 0)


def mean_strength(size: Numeric, variance: Numeric, counted: Numeric) -> Numeric:
    """The mean, (recordings, 1), of the frames' strengths near their median, weighted by their relative `variance`."""
    xp = namespace(size, variance, counted)
    some = slice(None, None, max(1, size.shape[1] // 65536))
    middle = xp.nan_to_num(median(size[:, some], counted[:, some]), nan=1)[:, None]
    excess = xp.where(counted, size / middle - 1, 0)
    weight = xp.where(counted & (excess**2 < ASIDE * variance + SAME_STRENGTH**2), 1 / (variance + 1e-8), 0)
    return middle * (1 + (weight * excess).sum(-1, keepdims=True) / (weight.sum(-1, keepdims=True) + TINY))


def pooled_strength(fits: Rows, counted: Numeric) -> Numeric:
    """The `mean_strength` (A·m²) of these fits. A median's error would show as a misfit beside the sensors."""
    size = norm(fits.moment)
    variance = namespace(fits).einsum("...ii", fits.covariance[..., 3:, 3:]) / (3 * size**2)
    return mean_strength(size, variance, counted & (size > 0))[:, 0]


def change_of_strength(model: Model, left: Evidence, dof: Numeric) -> Numeric:
    """The relative change, (recordings, 1), that frames held to one strength ask for together."""
    xp = namespace(left, dof)
    counted = (dof > 0) & (left.chi_square < chi_square_quantile(dof, OUTLYING)) & (model.strength is None)
    pull, stiffness = (xp.where(counted, left.reduced[..., STRENGTH, i], 0).sum(1) for i in (RESIDUAL, STRENGTH))
    return xp.clip(pull / (stiffness + 1), -LARGEST_CHANGE, LARGEST_CHANGE)[:, None]
