"""`locate`: each frame alone, from all its channels."""

import math

from jaxtyping import ArrayLike, Float

from mptjax.arrays import working_dtype
from mptjax.blocks import block_size, returned_like
from mptjax.faults.screening import screened
from mptjax.pipelines.recordings import as_fit, as_recordings
from mptjax.results import Fit
from mptjax.rig.rig import Rig
from mptjax.solve.fit import fit_recordings
from mptjax.solve.model import model_of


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
