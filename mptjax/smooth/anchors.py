"""Where the whole-trajectory fit starts: a pose for every frame that has one, and the magnet's strength."""

from typing import NamedTuple

from mptjax._core.arrays import Numeric, dot, namespace
from mptjax._runtime.traces import kernel_result
from mptjax.conditions.strength import mean_strength
from mptjax.results import Status
from mptjax.solve.model import Model
from mptjax.solve.verdict import Rows

VARIANCES = (1e-14, 1.0)
"""A start's variances are kept between float32's resolution and the rig's size."""
OTHER_MAGNET = 0.7
"""A frame whose strength is this far from the recording's in its logarithm, a factor of two, shows something else."""
AIMLESS = 0.1
"""The variance (rad²) of a direction at which a frame no longer shows a magnet."""


@kernel_result
class Chosen(NamedTuple):
    """For each frame: the pose and its variances, whether to start from it, and whether another path is as good."""

    pose: Numeric
    variance: Numeric
    anchored: Numeric
    ambiguous: Numeric


class Anchors(NamedTuple):
    """Each frame's `Chosen` start, and each recording's `strength` (recordings, 1) in the model's units.

    A frame is `present` if its readings look like that magnet at all.
    """

    chosen: Chosen
    strength: Numeric
    present: Numeric


def from_fits(model: Model, fits: Rows, given: Numeric | None = None) -> Anchors:
    """Start from the fits of single frames, which is safe when they have channels to spare.

    They also give each recording's strength, unless one (A·m²) that is not NaN is `given`.
    """
    xp = namespace(model, fits, given)
    found = xp.isfinite(fits.chi_square)
    # Components first, as NumPy is slow on short last axes.
    moment = xp.where(found, xp.moveaxis(fits.moment, -1, 0) / model.moment_unit, 1)
    size = xp.sqrt(dot(moment, moment) + 1e-30)
    position = xp.where(found, xp.moveaxis(fits.position - model.origin, -1, 0) / model.length, 0)
    spread, turn = (xp.where(found, sum(fits.covariance[..., i, i] for i in range(k, k + 3)), 1) for k in (0, 3))
    spread, turn = (
        xp.clip(a / 3, *VARIANCES) for a in (spread / model.length**2, turn / model.moment_unit**2 / size**2)
    )

    # Frames that are merely imprecise, or outside the volume, still start well.
    sound = fits.status & ~(Status.AMBIGUOUS | Status.OUTSIDE_VOLUME).value == 0
    if model.strength is None:
        # The best class of frames that the recording has gives the strength.
        rank = found * 1 + sound + (fits.status == 0)
        strength = mean_strength(size, turn, rank == xp.maximum(rank.max(-1, keepdims=True), 1))
        if given is not None:
            strength = xp.where(xp.isnan(given[:, None]), strength, given[:, None] / model.moment_unit)
    else:
        strength = xp.zeros((len(size), 1), size.dtype) + model.strength
    present = found & (abs(xp.log(size / strength)) < OTHER_MAGNET) & (turn < AIMLESS)
    pose, variance = xp.stack([*position, *(moment / size)], -1), xp.stack([spread, turn], -1)
    return Anchors(Chosen(pose, variance, sound & present, xp.zeros_like(found)), strength.astype(size.dtype), present)
