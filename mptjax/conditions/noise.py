"""The one noise estimator: the absolute and relative parts that best explain some residuals."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mptjax._core.arrays import Numeric, Scalar, is_traced, namespace
from mptjax._core.statistics import (
    GAUSSIAN_MEDIAN,
    OUTLYING,
    chi_square_quantile,
    median,
    quantile,
    replaced_rows,
    variance_factor,
)
from mptjax.conditions.evidence import Evidence, Posed, deviance
from mptjax.rig.instrument import MICROTESLA
from mptjax.rig.noise import noise_variance
from mptjax.solve.frames import NoiseLevel
from mptjax.solve.model import Model

RATIOS = np.array([0, 0.1, 0.22, 0.45, 0.8, 1.4, 2.5, 5, 14, 300])
"""The trial sizes of the relative noise at a typical reading, over the absolute noise."""
STAGES = (2, 3, len(RATIOS))
"""How many trials have been made after each stage."""
EVIDENCE = 16.0
"""The gain in −2 log likelihood (four deviations) that relative noise must show before it is believed."""
PROMISING = 1e-3
"""A likelihood that is to reach that evidence gains more than this from each trial, for each degree of freedom."""
STUDENT = 20.0
"""The degrees of freedom of the Student's t that limits each frame's say: close to Gaussian, but with tails."""
ONE_FRAME = 3.0
"""The most that one frame counts towards that evidence. Each frame that no trial explains counts half this against."""
CHANCE_SPREAD = 1.6
"""How many times its expected value the spread of the frames' chi-squares can be by chance, in a small sample."""
MODEL_ERROR, RELATIVE_TOLERANCE, WIDEST = 2.0, 4.0, 50.0
"""Factors on the test of fit: the one that shows model error, the least that goes with relative noise, the most."""


class Estimate(NamedTuple):
    """For each recording: the `level`, NaN if nothing shows it, and whether it holds `model_error`."""

    level: NoiseLevel
    model_error: Numeric


Misfits = Callable[[NoiseLevel, Any], tuple[Numeric, Numeric]]
"""Under trial levels (trials, recordings), each frame's chi-square and the rest of its −2 log likelihood.

The second argument is an index that picks those recordings.
"""


def noise_of_frames(
    model: Model, posed: Posed, hold: bool, block: int, guess: NoiseLevel, dof: Numeric, plain: Evidence | None = None
) -> Estimate:
    """The noise that the frames leave about their poses, by restricted maximum likelihood.

    `plain` is their evidence under the absolute part of the `guess` alone, if that is at hand.
    """

    def under(trials: NoiseLevel, which: Any) -> tuple[Numeric, Numeric]:
        count, recordings = trials.absolute.shape

        def repeated(leaf: Numeric) -> Numeric:
            if len(leaf) == 1:
                return leaf
            return leaf[which] if count == 1 else namespace(leaf).concatenate([leaf[which]] * count)

        frames = jax.tree.map(repeated, posed).with_noise(NoiseLevel(*(part.ravel() for part in trials)))
        chi_square, volume = (part.reshape(count, recordings, -1) for part in deviance(model, frames, hold, block))
        return chi_square, volume

    return _estimate(under, guess, dof, plain and (plain.chi_square[None], plain.volume[None]))


def _estimate(under: Misfits, guess: NoiseLevel, dof: Numeric, first: Any = None) -> Estimate:
    """The likeliest noise for frames with these `dof`, perhaps given the `first` trial's misfits.

    The parts of `guess` are equal at a typical reading.
    """
    mix = (np.stack([1 + 0 * RATIOS, RATIOS, 1 + 0 * RATIOS]) / np.hypot(1, RATIOS))[..., None]
    trials = NoiseLevel(*(share.astype(part.dtype) * part for share, part in zip(mix, guess, strict=True)))

    def misfits(some: slice, which: Any) -> tuple[Numeric, Numeric]:
        return under(NoiseLevel(*(part[some, which] for part in trials)), which)

    if is_traced(guess, dof):
        return _likeliest(trials, *misfits(slice(None), slice(None)), dof)[0]
    # Where the likelihood has stopped rising, the further trials cannot win.
    which = np.arange(len(dof))
    found: Any = misfits(slice(int(first is not None), STAGES[0]), slice(None))
    found = found if first is None else tuple(map(np.concatenate, zip(first, found, strict=True)))
    estimate, rising = _likeliest(NoiseLevel(*(part[: STAGES[0]] for part in trials)), found[0], found[1], dof)
    for stage in itertools.starmap(slice, itertools.pairwise(STAGES)):
        if not len(which := which[rising]):
            break
        found = tuple(np.concatenate([a[:, rising], b]) for a, b in zip(found, misfits(stage, which), strict=True))
        better, rising = _likeliest(
            NoiseLevel(*(part[: stage.stop, which] for part in trials)), found[0], found[1], dof[which]
        )
        estimate = replaced_rows(estimate, which, better)
    return estimate


def _likeliest(trials: NoiseLevel, chi_square: Numeric, volume: Numeric, dof: Numeric) -> tuple[Estimate, Numeric]:
    """The best of the trials, and whether further ones are worth making.

    The tolerance widens the test of fit by as much as the frames differ among themselves: model error, unlike noise,
    varies with the pose.
    """
    xp, counted = namespace(trials, chi_square, dof), dof > 0
    factor = variance_factor(chi_square, dof)[..., None]
    chi_square = chi_square / factor
    wild = counted & ~(chi_square < chi_square_quantile(dof, OUTLYING)).any(0)
    costs = dof * xp.log(factor) + (STUDENT + dof) * xp.log1p(chi_square / STUDENT) + volume
    first, last = (xp.where(counted, costs[k - 1] - costs[k], 0).sum(-1) for k in (1, -1))
    rising, still_rising = first > 0, last > xp.minimum(PROMISING * dof.sum(-1), EVIDENCE / 8)
    counted = counted & ~wild
    gains = xp.where(counted, costs[0] - costs, 0)
    # Relative noise shows in most frames. Spikes, which a fit can half absorb, make it look good in only a few.
    widespread = 2 * xp.clip(gains, -ONE_FRAME, ONE_FRAME).sum(-1) > EVIDENCE + ONE_FRAME * wild.sum(-1)
    best = xp.argmax(xp.where((gains.sum(-1) > EVIDENCE) & widespread & rising, gains.sum(-1), 0), 0)
    at = best, np.arange(len(best))
    # A relative part is the mark of model error, which grows fastest in the few frames closest to a sensor.
    tolerance = xp.clip(_unevenness(chi_square[at], dof, counted), xp.where(best > 0, RELATIVE_TOLERANCE, 1), WIDEST)
    law = NoiseLevel(xp.asarray(trials.absolute)[at], xp.asarray(trials.relative)[at], tolerance)
    return Estimate(scaled(law, factor[at][..., 0], dof.sum(-1)), tolerance > MODEL_ERROR), still_rising


def scaled(law: NoiseLevel, factor: Numeric, dof: Numeric) -> NoiseLevel:
    """`law` with its variance times a `factor` known from so many `dof`. The tolerance allows for its error."""
    parts = law.absolute * factor**0.5, law.relative * factor**0.5, law.tolerance * (1 + 3 / dof**0.5)
    return NoiseLevel(*(part.astype(law.absolute.dtype) for part in parts))


def _unevenness(chi_square: Numeric, dof: Numeric, counted: Numeric) -> Numeric:
    """The factor on chi-square at four deviations of its spread among the frames, beyond what noise gives."""
    xp, middle = namespace(chi_square, dof), chi_square_quantile(dof, 0.0)
    excess = xp.log(chi_square / middle)
    expected = median(xp.log(middle / chi_square_quantile(dof, -GAUSSIAN_MEDIAN)), counted)
    # The lower quartile, because spikes in many frames would pass for spread in the upper one.
    observed = median(excess, counted) - quantile(excess, counted, 0.25)
    return xp.exp(4 * xp.sqrt(xp.maximum(observed**2 - (CHANCE_SPREAD * expected) ** 2, 0)) / GAUSSIAN_MEDIAN)


def noise_of_residuals(residuals: Numeric, readings: Numeric, guess: NoiseLevel, pattern: Scalar = 1.0) -> Estimate:
    """The noise of independent `residuals` of `readings`, both (recordings, groups, ·) in µT or NaN.

    A group counts as a frame. `pattern` says how the absolute noises along the last axis compare.
    """
    xp = namespace(residuals, readings, guess)
    counted = xp.abs(residuals) > 0
    # Short last axes are slow to reduce.
    counted, squares, readings, pattern = (
        xp.moveaxis(xp.broadcast_to(a, counted.shape), -1, 0)[:, None].copy()
        for a in (counted, xp.where(counted, residuals, 0) ** 2, xp.where(counted, readings, 0), pattern)
    )

    def under(trials: NoiseLevel, which: Any) -> tuple[Numeric, Numeric]:
        absolute = trials.absolute[..., None] / MICROTESLA * pattern[:, :, which]
        variance = noise_variance(absolute, trials.relative[..., None], readings[:, :, which])
        return (squares[:, :, which] / variance).sum(0) + 1e-30, (counted[:, :, which] * xp.log(variance)).sum(0)

    return _estimate(under, guess, counted.sum(0)[0])
