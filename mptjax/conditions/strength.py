"""The one strength that all frames share."""

from mptjax._core.arrays import Numeric, namespace
from mptjax._core.statistics import OUTLYING, chi_square_quantile
from mptjax.conditions.evidence import RESIDUAL, STRENGTH, Evidence, Posed
from mptjax.solve.frames import Observed
from mptjax.solve.model import Model

WEAK = 0.03
"""Fits of single frames overstate the strength by twice its relative variance. Beyond this error a path shows that."""
LARGEST_CHANGE = 0.2
"""The most that one linear step may change the strength."""


def held_at(model: Model, seen: Observed, pose: Numeric, strength: Numeric, counted: Numeric) -> tuple[Posed, Numeric]:
    """The frames at poses with a unit direction and this `strength`, in the model's units, and their `dof`."""
    xp, moment = namespace(seen, pose), (model.moment_unit * strength)[..., None] * pose[..., 3:]
    spare = xp.isfinite(seen.readings).sum(-1) - (model.source.unknowns - 1)
    return Posed(seen, model.origin + model.length * pose[..., :3], moment), xp.where(counted, spare.clip(0), 0)


def change_of_strength(model: Model, left: Evidence, dof: Numeric) -> Numeric:
    """The relative change, (recordings, 1), that frames held to one strength ask for together."""
    xp = namespace(left, dof)
    counted = (dof > 0) & (left.chi_square < chi_square_quantile(dof, OUTLYING)) & (model.strength is None)
    pull, stiffness = (xp.where(counted, left.reduced[..., STRENGTH, i], 0).sum(1) for i in (RESIDUAL, STRENGTH))
    return xp.clip(pull / (stiffness + 1), -LARGEST_CHANGE, LARGEST_CHANGE)[:, None]
