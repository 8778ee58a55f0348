"""`locate_pairs`: the paper's solver."""

import functools
import math

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from mptjax.arrays import Numeric, is_traced, namespace, working_dtype
from mptjax.blocks import block_size, frame_by_frame, map_blocks, returned_like
from mptjax.errors import InputError
from mptjax.faults.screening import screened
from mptjax.pipelines.recordings import as_fit, as_recordings
from mptjax.results import Fit
from mptjax.rig.rig import Rig
from mptjax.solve.model import model_of
from mptjax.solve.pair_average import RUN, PairRows, pairs_block, pairs_block_size, sensor_pairs
from mptjax.survey.survey import FEWEST


def locate_pairs(rig: Rig, readings: Float[ArrayLike, "... frames channels"], *, average: str = "weighted") -> Fit:
    """The paper's pose for each frame of `readings` (T): the average of the solutions of all sensor pairs.

    Each pair takes Newton steps on β from the previous frame's β. The roots of `solve_pair` give the first start,
    and a new one wherever Newton's method fails. `average` is "mean", as in the paper, or "weighted", which
    favours the pairs that explain all channels and gives wild ones next to no say. Sensors with fewer than three
    axes form no pairs. `covariance` is `None`.
    """
    if average not in ("weighted", "mean"):
        raise InputError(f"average must be 'weighted' or 'mean', got {average!r}")
    shape, recordings = as_recordings(rig, readings)
    model = model_of(rig, working_dtype(recordings))
    check_pairs(rig)
    count, frames, channels = recordings.shape
    recordings, found, faults = screened(rig, model, recordings, block_size(math.prod(shape), channels), strength=True)
    xp = namespace(found, recordings)
    strength = found.strength + (np.nan if frames <= FEWEST and rig.moment is None else 0)
    series = PairRows(recordings, found.each_frame(frames), strength[:, None])

    def in_whole_runs(array: Numeric) -> Numeric:
        padding = [(0, 0), (0, -frames % RUN)] + [(0, 0)] * (array.ndim - 2)
        return xp.pad(array, padding) if array.shape[1] == frames else array

    size = pairs_block_size(count * (frames + -frames % RUN))
    solve = functools.partial(map_blocks, pairs_block, model, size=size, weighted=average == "weighted")
    rows = frame_by_frame(solve, jax.tree.map(in_whole_runs, series))
    return returned_like(
        as_fit(rig, model, found, faults, jax.tree.map(lambda a: a[:, :frames], rows), shape), readings
    )


def check_pairs(rig: Rig) -> None:
    if not len(sensor_pairs(rig.counts)):
        raise InputError("the pair solver needs at least two three-axis sensors; use locate (--method fit)")
    if not is_traced(rig.axes):
        for sensor in np.flatnonzero(np.equal(rig.counts, 3)):
            if np.linalg.matrix_rank(np.asarray(rig.axes)[rig.sensor_of_channel == sensor], rtol=1e-4) < 3:
                raise InputError(f"the axes of sensor {rig.names[sensor]} lie in one plane, so it forms no pair")
