"""`locate_pairs`: the paper's solver."""

import functools
import math

import jax
import numpy as np
from jaxtyping import ArrayLike, Float

from mptjax.arrays import is_traced, namespace, working_dtype
from mptjax.blocks import block_size, map_blocks, returned_like
from mptjax.errors import InputError
from mptjax.pipelines.locate import as_recordings, findings
from mptjax.results import Fit, Status, flag
from mptjax.rig.rig import Rig
from mptjax.solve.model import model_of
from mptjax.solve.pairs import RUN, PairRows, pairs_block, pairs_block_size, sensor_pairs
from mptjax.survey.survey import FEWEST, survey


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
    _check_pairs(rig)
    count, frames, channels = recordings.shape
    found = survey(model, recordings, rig.background, block_size(math.prod(shape), channels), strength=True)
    xp = namespace(found, recordings)
    strength = found.strength + (np.nan if frames <= FEWEST and rig.moment is None else 0)
    rows = PairRows(recordings.reshape(-1, channels), found.conditions(frames), xp.repeat(strength, frames))

    def in_whole_runs(array: ArrayLike) -> ArrayLike:
        array = array.reshape(count, frames, -1)
        return xp.pad(array, ((0, 0), (0, -frames % RUN), (0, 0))).reshape(-1, array.shape[-1])

    rows = jax.tree.map(in_whole_runs, rows)
    solver = functools.partial(pairs_block, weighted=average == "weighted")
    fits = map_blocks(solver, model, rows._replace(strength=rows.strength[:, 0]), pairs_block_size(len(rows.readings)))
    fits = jax.tree.map(lambda a: a.reshape(count, -1, *a.shape[1:])[:, :frames], fits)
    fits = fits._replace(status=fits.status | flag(found.unfitted[:, None], Status.POOR_FIT))
    fit = Fit(*jax.tree.map(lambda a: a.reshape(shape + a.shape[2:]), fits), **findings(rig, model, found, shape))
    return returned_like(fit, readings)


def _check_pairs(rig: Rig) -> None:
    if not len(sensor_pairs(rig.counts)):
        raise InputError("the pair solver needs at least two three-axis sensors; use locate (--method fit)")
    if not is_traced(rig.axes):
        for sensor in np.flatnonzero(np.equal(rig.counts, 3)):
            if np.linalg.matrix_rank(np.asarray(rig.axes)[rig.sensor_of_channel == sensor], rtol=1e-4) < 3:
                raise InputError(f"the axes of sensor {rig.names[sensor]} lie in one plane, so it forms no pair")
