"""Standard errors that also cover the slow error of a recording."""

from typing import Any

import numpy as np

from mptjax._core.arrays import Numeric, namespace, norm
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.evidence import Posed
from mptjax.conditions.slow import Slow, slow_covariance
from mptjax.pipelines.recordings import Job
from mptjax.results import Status, flag
from mptjax.solve.frames import Observed
from mptjax.solve.several.layout import joint_pose
from mptjax.solve.verdict import WIDE

Fields = dict[str, Numeric]
"""Those of a result, each (recordings × magnets, frames, ·)."""


def widened(
    job: Job, conditions: Conditions, observed: Observed, fields: Fields, slow: Slow, tick: Numeric | None = None
) -> Fields:
    """The fields with the `slow` error added. With a typical interval `tick` (s) they are a path's, with rates."""
    model, position, moment = job.model, fields["position"], fields["moment"]
    present: Any = (
        np.ones((1, 1, model.channels), bool) if conditions.usable is None else conditions.usable.any(1, keepdims=True)
    )
    hold = tick is not None or job.rig.moment is not None
    posed = Posed(observed._replace(doubt=None), *joint_pose(position, moment, model.magnets))
    extra = slow_covariance(model, posed, present, slow, hold, job.block)
    xp, covariance = namespace(extra, fields), fields["covariance"] + extra
    distance = _nearest_sensor(job, position)
    wide = xp.einsum("...ii", covariance[..., :3, :3]) > (WIDE * distance) ** 2
    result = fields | {"covariance": covariance, "status": fields["status"] | flag(wide, Status.AMBIGUOUS)}
    if tick is None:
        return result

    # A slow error changes as it decays over the smoothing length, and as the pose that it acts through changes.
    white, variances = (xp.einsum("...ii->...i", a) for a in (fields["covariance"], extra))
    span = xp.maximum(2 * xp.sqrt(white[..., :3].sum(-1)) / norm(fields["velocity_error"]), tick)
    decay = 2 * (1 - model.for_each_magnet(slow.persistence)[:, None] ** (span / tick)) / span**2
    pace = (decay + (2 * norm(fields["velocity"]) / distance) ** 2 + norm(fields["angular_velocity"]) ** 2)[..., None]
    turn = variances[..., 3:].mean(-1, keepdims=True) / norm(moment)[..., None] ** 2
    for name, variance in (("velocity_error", variances[..., :3]), ("angular_velocity_error", turn)):
        result[name] = xp.sqrt(fields[name] ** 2 + pace * variance).astype(model.dtype)
    return result


def _nearest_sensor(job: Job, position: Numeric) -> Numeric:
    model, xp = job.model, namespace(job.model, position)
    points, sensors = (position - model.origin) / model.length, model.sensors[:, 0, :, 0]
    squared = xp.einsum("...i,...i", points, points)[..., None] - 2 * points @ sensors + (sensors**2).sum(0)
    return model.length * xp.sqrt(xp.maximum(squared.min(-1), 0))
