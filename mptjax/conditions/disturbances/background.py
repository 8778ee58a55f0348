"""A uniform background field: whether a recording has one, and how it changes.

The field is linear between evenly spaced knots. The models are nested (none, constant, a line, then twice the
knots each time), so one Cholesky factor tells how much of the residual each of them explains.
"""

import contextlib
import functools
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mptjax._core.arrays import TINY, Numeric, fixed, namespace, only_where
from mptjax._core.statistics import median, variance_factor
from mptjax.conditions.clock import When
from mptjax.conditions.disturbances.disturbance import Disturbance
from mptjax.conditions.evidence import RESIDUAL, STRENGTH, UNIFORM, Evidence
from mptjax.conditions.scene import STUDENT
from mptjax.rig.instrument import MICROTESLA
from mptjax.solve.model import Model

EVIDENCE = 35.0
"""The gain in chi-square that a richer kind of model must show."""
CONSTANT_SHARE, DRIFT_SHARE = 0.01, 0.15
"""The share of the residual that a constant, and then a drift, must explain."""
MODEL_ERROR_SHARE, THIN_SHARE = 0.05, 0.25
"""What each must explain beyond that with model error, some of which any parameter absorbs, and with one spare
channel a frame. The curvature of such fits mimics a drift so well that they never find one by themselves.
"""
KNOT_PRICE = 7.5
"""The gain in chi-square that each further knot must bring; chance alone brings 3."""
NEGLIGIBLE = 0.1
"""A blur of this much is under half the error of a path, which is a third of one frame's or less."""
RIDGE = 1e-6
"""The share of its own and of the whole information that is added to each coefficient, against float32's rounding."""


class Background(Disturbance):
    """The `coefficients` are the field at the knots, (recordings, knots, 3)."""

    def basis(self, when: When) -> Numeric:
        return hats(when.share, self.coefficients.shape[1])

    def patterns(self, model: Model) -> Numeric:
        return model.channel_axes.T

    @property
    def is_steady(self) -> bool:
        return self.coefficients.shape[-2] == 1

    def amplitudes(self, when: When) -> Numeric:
        return self.coefficients if self.is_steady else between_knots(self.coefficients, when.share)


class Update(NamedTuple):
    """For each recording: `knots` in tesla, and `level` 0 for none, 1 for constant, more for drifting.

    `change` is the chi-square that this update gains, and `blur` what the field's own error adds to a frame's.
    """

    knots: Numeric
    level: Numeric
    change: Numeric
    blur: Numeric


def hats(share: Numeric, count: int) -> Numeric:
    """Each of `count` knots' part in the values at these shares of the way."""
    return (1 - abs((share * (count - 1))[..., None] - np.arange(count))).clip(0)


def knot_count(sample: int) -> int:
    """One for each 8 frames of a small sample, and each 64 of a large one, rounded to a power of two, plus one."""
    return (1 << max(1, min(sample // 8, 64), sample // 64).bit_length() - 1) + 1


def between_knots(knots: Float[Numeric, "recordings knots n"], share: Float[Numeric, "... frames"]) -> Numeric:
    """The values, (recordings, frames, n), at these shares of the way through each recording."""
    xp = namespace(knots, share)
    place = xp.atleast_2d(share)[..., None] * (knots.shape[1] - 1)
    index = xp.minimum(place.astype(np.int32), knots.shape[1] - 2)
    before, after = (xp.take_along_axis(knots, index + step, 1) for step in (0, 1))
    return before + (after - before) * (place - index).astype(before.dtype)


@functools.cache
def _hierarchy(knots: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The nested basis at the knots, its inverse, and how many functions each level takes."""
    share = np.linspace(0, 1, knots)
    basis, sizes = [np.ones(knots), 2 * share - 1], [0, 1, 2]
    while len(basis) < knots:
        cells = len(basis) - 1
        basis += [np.maximum(1 - abs(2 * (share * cells - cell) - 1), 0) for cell in range(cells)]
        sizes.append(len(basis))
    return np.array(basis).T, np.linalg.inv(np.array(basis).T), np.array(sizes)


@jax.default_matmul_precision("highest")
def update_background(
    left: Evidence, dof: Numeric, when: When, knots: Numeric, mode: str, free_strength: bool, imperfect: Numeric
) -> Update:
    """One Gauss-Newton step from `knots`, with every frame's pose eliminated, and the simplest model that fits.

    With `free_strength`, the strength that the frames are held to is itself an unknown. `imperfect` marks the
    recordings that show model error.
    """
    xp, (recordings, count, _), chi_square = namespace(left, dof, when, knots), knots.shape, left.chi_square
    factor = xp.fmax(variance_factor(chi_square, dof), 0.25)[:, None]
    counted = (dof > 0) & xp.isfinite(xp.einsum("rfij->rf", left.reduced))
    weight, reduced = (
        only_where(counted, (STUDENT + dof) / (STUDENT * factor + chi_square)),
        only_where(counted, left.reduced),
    )
    absorbed = xp.einsum("rf,rfij->rij", weight, only_where(counted, left.raw))

    # Copies: JAX remembers an array's type by its identity, and would carry it from x64 mode into the other.
    at_knots, from_knots, sizes = map(np.array, _hierarchy(count))
    matrix, target = _over_knots(reduced, weight, when.share, at_knots, free_strength)
    diagonal = xp.diagonal(matrix, axis1=1, axis2=2)
    ridge = RIDGE * (10 * diagonal + diagonal[:, :3].mean(-1, keepdims=True) + absorbed[:, :1, 0] / dof.shape[1])
    lower = xp.linalg.cholesky(matrix + (ridge + TINY)[..., None] * np.eye(3 * count))
    current = lower.mT @ (from_knots @ knots).reshape(recordings, -1, 1) / MICROTESLA
    proposed = current + xp.linalg.solve(lower, target[..., None])
    # With one spare channel the fit is far from linear, and noise alone explains more than it should.
    doubt = MODEL_ERROR_SHARE * imperfect + THIN_SHARE * (dof.max(-1) <= 1)
    level = _simplest(proposed[..., 0] ** 2, sizes, dof.sum(-1), doubt, mode)

    proposed = proposed * (np.arange(3 * count) < 3 * xp.asarray(sizes)[level][:, None])[..., None]
    coefficients = xp.linalg.solve(lower.mT, proposed).reshape(knots.shape)
    absorbed = absorbed / xp.maximum(counted.sum(1), 1)[:, None, None]
    blur = xp.trace(xp.linalg.solve(lower[:, :3, :3] @ lower[:, :3, :3].mT, absorbed), axis1=1, axis2=2)
    change = ((proposed - current) ** 2).sum((1, 2))
    return Update(xp.nan_to_num(at_knots @ coefficients * MICROTESLA), level, change, blur)


def unresolved_by(update: Update, left: Evidence, dof: Numeric, unknowns: int) -> Numeric:
    """The variance (µT²) of an error in every channel that would move the poses as much as the background's does."""
    xp = namespace(update, left, dof)
    # Its three unknowns have an error of one in chi-square each, and may also have taken up all the poses' bias.
    blur = update.blur * (1 + xp.where(dof > 0, left.curvature, 0).sum(-1) / 3)
    variance = blur / unknowns * median(left.deviation, dof > 0) ** 2
    return xp.where((update.level > 0) & (blur > NEGLIGIBLE), variance, 0).astype(left.deviation.dtype)


def _over_knots(
    reduced: Numeric, weight: Numeric, share: Numeric, at_knots: np.ndarray, free_strength: bool
) -> tuple[Numeric, Numeric]:
    """The normal equations of the coefficients of the basis `at_knots`, summed over the frames with their `weight`."""
    (recordings, frames), count = share.shape, len(at_knots)
    near = hats(share, count)
    weighted = near * weight[..., None]
    # A frame lies between two knots, so it adds to their own blocks and to the one between them, and to no other.
    blocks = reduced[..., UNIFORM, UNIFORM].reshape(recordings, frames, 9).astype(near.dtype)
    own, between = (weights.mT @ blocks for weights in (weighted * near, weighted[..., :-1] * near[..., 1:]))
    xp, basis = namespace(blocks, near), at_knots[..., None]
    before, after = (xp.pad(between, ((0, 0), ends, (0, 0)))[:, :, None] for ends in ((1, 0), (0, 1)))
    rows = own[:, :, None] * basis + before * np.roll(basis, 1, 0) + after * np.roll(basis, -1, 0)
    matrix = at_knots.T @ rows.reshape(recordings, count, -1)
    matrix = matrix.reshape(recordings, count, count, 3, 3).swapaxes(2, 3).reshape(recordings, 3 * count, 3 * count)
    coupling, target = (
        (at_knots.T @ (weighted.mT @ reduced[..., UNIFORM, i].astype(near.dtype))).reshape(recordings, -1)
        for i in (STRENGTH, RESIDUAL)
    )
    if free_strength:
        ratio = coupling / ((weight * reduced[..., STRENGTH, STRENGTH]).sum(1, keepdims=True) + TINY)
        matrix = matrix - ratio[:, None] * coupling[..., None]
        target = target - ratio * (weight * reduced[..., STRENGTH, RESIDUAL]).sum(1, keepdims=True)
    # Rounding in a frame's elimination can leave a trace of negative curvature.
    matrix = (matrix + matrix.mT) / 2
    if xp is np:
        with contextlib.suppress(np.linalg.LinAlgError):
            # A tenth of the time shows that there is none beyond what the ridge covers.
            np.linalg.cholesky(matrix + RIDGE / 10 * matrix[:, :1, :1] * np.eye(3 * count))
            return matrix, target
    lowest = xp.linalg.eigvalsh(fixed(matrix))[:, :1, None]
    return matrix - 2 * lowest.clip(max=0) * np.eye(3 * count), target


def _simplest(gains: Numeric, sizes: np.ndarray, dof: Numeric, doubt: Numeric, mode: str) -> Numeric:
    """The level to use, given the chi-square that each coefficient gains over those before it."""
    xp = namespace(gains)
    drifts = xp.cumsum(gains[:, 3:], -1)[:, 3 * sizes[2:] - 4] - KNOT_PRICE * (sizes[2:] - 1)
    best = 2 + xp.argmax(drifts, -1)
    if mode != "auto":
        return best if mode == "drifting" else xp.ones_like(best)
    constant = gains[:, :3].sum(-1) > xp.maximum(EVIDENCE, (CONSTANT_SHARE + doubt) * dof)
    drifting = (drifts.max(-1) > xp.maximum(EVIDENCE, (DRIFT_SHARE + doubt) * dof)) & (doubt < THIN_SHARE)
    return xp.where(drifting, best, constant)
