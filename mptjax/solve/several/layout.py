"""Between the rows of several magnets together, and one recording for each magnet."""

import numpy as np
from jaxtyping import Float, Shaped

from mptjax._core.arrays import Numeric, namespace
from mptjax.results import Status
from mptjax.solve.verdict import Rows


def as_recordings(values: Shaped[Numeric, "recordings frames magnets ..."]) -> Numeric:
    """(recordings × magnets, frames, ·)."""
    return values.swapaxes(1, 2).reshape(-1, values.shape[1], *values.shape[3:])


def apart(vectors: Float[Numeric, "recordings frames n"]) -> Float[Numeric, "each frames 3"]:
    return as_recordings(vectors.reshape(*vectors.shape[:2], 3, -1).mT)


def together(vectors: Float[Numeric, "each frames 3"], magnets: int) -> Float[Numeric, "recordings frames n"]:
    """The inverse of `apart`."""
    each = vectors.reshape(-1, magnets, *vectors.shape[1:])
    return each.transpose(0, 2, 3, 1).reshape(len(each), -1, 3 * magnets)


def joint_pose(position: Numeric, moment: Numeric, magnets: int) -> tuple[Numeric, Numeric]:
    """Poses `together`. Where one of several magnets has none, it is absent."""
    if magnets == 1:
        return position, moment
    xp = namespace(position, moment)
    known = xp.isfinite(position[..., :1] + moment[..., :1])
    return together(xp.where(known, position, 0), magnets), together(xp.where(known, moment, 0), magnets)


def separated(rows: Rows) -> Rows:
    """`rows` (recordings, frames) as those of one magnet each, with NaN where it is absent."""
    if rows.flags is None:
        return rows
    xp, magnets, status = namespace(rows), rows.flags.shape[-1], as_recordings(rows.flags)
    there = status != Status.ABSENT.value
    position, moment = (xp.where(there[..., None], apart(a), np.nan) for a in rows[:2])
    covariance = xp.where(there[..., None, None], as_recordings(rows.covariance), np.nan)
    chi_square, dof, rivalled = (a.repeat(magnets, 0) for a in (rows.chi_square, rows.dof, rows.rivalled))
    unsure = None if rows.unsure is None else as_recordings(rows.unsure)
    return Rows(position, moment, covariance, xp.where(there, chi_square, np.nan), dof, status, rivalled, None, unsure)
