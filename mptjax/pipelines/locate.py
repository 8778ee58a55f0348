"""`locate`: each frame alone, from all its channels."""

import math
from typing import Any

import jax
from jaxtyping import ArrayLike, Float

from mptjax.arrays import Numeric, is_traced, namespace, working_dtype
from mptjax.blocks import block_size, returned_like
from mptjax.faults.screening import screened
from mptjax.results import Fault, Fit, Status, flag
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig
from mptjax.solve.fit import fit_recordings
from mptjax.solve.model import MICROTESLA, Model, checked_readings, model_of
from mptjax.solve.verdict import RIVALLED, Rows
from mptjax.survey.survey import Survey


def locate(rig: Rig, readings: Float[ArrayLike, "... frames channels"]) -> Fit:
    """The maximum-likelihood pose of each frame of `readings` (T), with no initial guess.

    NaN and clipped channels are left out frame by frame. The rig's volume and strength are used if it has them.
    The noise (unless the rig gives it) and any background are estimated for each recording, and faulty channels
    are left out and named in `faults`. With six channels
    and neither noise nor strength known, no residual is left to tell the noise, and `covariance` is `None`.
    """
    shape, recordings = as_recordings(rig, readings)
    model = model_of(rig, working_dtype(recordings))
    block = block_size(math.prod(shape), rig.channels)
    recordings, found, faults = screened(rig, model, recordings, block)
    rows = fit_recordings(model, recordings, found.each_frame(recordings.shape[1]), block)
    if rig.noise is None and rig.channels == model.unknowns:
        rows = rows._replace(covariance=None)
    return returned_like(as_fit(rig, model, found, faults, rows, shape), readings)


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
    xp, batch, frames = namespace(found), shape[:-1], shape[-1] if shape else 1
    noise = rig.noise
    if not model.noise_known:
        levels = found.noise.reshape(*batch, 1, 1, 3) if batch else found.noise[0]
        pattern = MICROTESLA if noise is None else noise.absolute
        noise = jax.tree.unflatten(jax.tree.structure(Noise()), [levels[..., 0] * pattern, levels[..., 1]])
    background = None
    if rig.background != "none" and (is_traced(found) or found.level.any()):
        background = xp.broadcast_to(found.background(frames), (len(found.level), frames, 3)).reshape(*shape, 3)
    return {"noise": noise, "background": background, "unfitted_background": found.unfitted.reshape(batch).copy()}
