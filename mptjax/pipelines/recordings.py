"""What the estimators share: users' arrays in as a batch of recordings, and results out in the users' shape."""

from typing import Any

import jax

from mptjax.arrays import Numeric, is_traced, namespace
from mptjax.results import Fault, Fit, Status, flag
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig, checked_readings
from mptjax.solve.model import MICROTESLA, Model
from mptjax.solve.verdict import RIVALLED, Rows
from mptjax.survey.survey import Survey


def as_recordings(rig: Rig, readings: Any) -> tuple[tuple[int, ...], Numeric]:
    """The shape of the frames, and the readings as (recordings, frames, channels)."""
    array = checked_readings(rig, readings)
    return array.shape[:-1], array.reshape(-1, *(array.shape[-2:-1] or (1,)), array.shape[-1])


def as_fit(rig: Rig, model: Model, found: Survey, faults: tuple[Fault, ...], rows: Rows, shape: tuple[int, ...]) -> Fit:
    """`rows` (recordings, frames, ·) as the result for frames of this `shape`."""
    rows = rows._replace(status=rows.status & ~RIVALLED | flag(found.unfitted[:, None], Status.POOR_FIT))
    fields = (field if field is None else field.reshape(shape + field.shape[2:]) for field in rows)
    return Fit(*fields, faults=faults, **findings(rig, model, found, shape))


def findings(rig: Rig, model: Model, found: Survey, shape: tuple[int, ...]) -> dict[str, Any]:
    """The `noise` and `background` fields of a result with frames of this `shape`."""
    batch, frames = shape[:-1], shape[-1] if shape else 1
    noise = rig.noise
    if not model.noise_known:
        levels = found.noise.reshape(*batch, 1, 1, 3) if batch else found.noise[0]
        pattern = MICROTESLA if noise is None else noise.absolute
        noise = jax.tree.unflatten(jax.tree.structure(Noise()), [levels[..., 0] * pattern, levels[..., 1]])
    background = None
    if rig.background != "none" and (is_traced(found.level) or found.level.any()):
        field = found.background(frames)
        background = namespace(field).broadcast_to(field, (len(found.level), frames, 3)).reshape(*shape, 3)
    return {"noise": noise, "background": background, "unfitted_background": found.unfitted.reshape(batch).copy()}
