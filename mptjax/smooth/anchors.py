"""Where the whole-trajectory fit starts: a pose for every frame that has one, and the magnet's strength."""

import functools
from typing import NamedTuple

import numpy as np
from jax import lax

from mptjax.arrays import Numeric, is_traced, namespace
from mptjax.blocks import frame_by_frame, map_blocks
from mptjax.results import Status
from mptjax.smooth.branches import Chosen, Options, choose_block, common_strength, options_block
from mptjax.smooth.tiling import over_windows
from mptjax.smooth.timing import Timing
from mptjax.solve.model import Conditions, Model
from mptjax.solve.verdict import Rows
from mptjax.statistics import chi_square_quantile, choose, median, variance_factor
from mptjax.survey.noise_level import estimate_noise, noise_from_roughness
from mptjax.survey.residuals import Residuals, Sample, residuals
from mptjax.survey.sampling import Recordings, nominal_noise, sample_frames
from mptjax.survey.survey import Survey


class Anchors(NamedTuple):
    """Each frame's `Chosen` start, and each recording's `strength` (recordings, 1) in the model's units.

    A frame is `present` if its readings look like that magnet at all.
    """

    chosen: Chosen
    strength: Numeric
    present: Numeric


def from_fits(model: Model, fits: Rows) -> Anchors:
    """Start from the fits of single frames, which is safe when they have channels to spare."""
    xp = namespace(model, fits)
    found = xp.isfinite(fits.chi_square)
    moment = xp.where(found[..., None], fits.moment / model.moment_unit, 1)
    size = xp.sqrt(xp.einsum("...i,...i", moment, moment) + 1e-30)
    position = xp.where(found[..., None], (fits.position - model.origin) / model.length, 0)
    spread = xp.where(found, xp.einsum("...ii", fits.covariance[..., :3, :3]), 1) / model.length**2
    turn = xp.where(found, xp.einsum("...ii", fits.covariance[..., 3:, 3:]), 1) / model.moment_unit**2 / size**2
    variance = xp.clip(xp.stack([spread, turn], -1) / 3, 1e-14, 1)

    # Frames that are merely imprecise, or outside the volume, still start well.
    sound = fits.status & ~(Status.AMBIGUOUS | Status.OUTSIDE_VOLUME).value == 0
    if model.strength is None:
        # The best class of frames that the recording has gives the strength.
        rank = found * 1 + sound + (fits.status == 0)
        strength = _mean_strength(size, variance[..., 1], rank == xp.maximum(rank.max(-1, keepdims=True), 1))
    else:
        strength = xp.zeros((len(size), 1), size.dtype) + model.strength
    present = found & (abs(xp.log(size / strength)) < 0.7) & (variance[..., 1] < 0.1)
    pose = xp.concatenate([position, moment / size[..., None]], -1)
    return Anchors(Chosen(pose, variance, sound & present, xp.zeros_like(found)), strength.astype(size.dtype), present)


def _mean_strength(size: Numeric, variance: Numeric, counted: Numeric) -> Numeric:
    xp = namespace(size, variance, counted)
    some = slice(None, None, max(1, size.shape[1] // 65536))
    middle = xp.nan_to_num(median(size[:, some], counted[:, some]), nan=1)[:, None]
    excess = size / middle - 1
    weight = (counted & (excess**2 < 75 * variance + 1e-4)) / (variance + 1e-8)
    return middle * (1 + (weight * excess).sum(-1, keepdims=True) / (weight.sum(-1, keepdims=True) + 1e-20))


def from_branches(
    model: Model, readings: Recordings, found: Survey, time: Timing, block: int
) -> tuple[Anchors, Survey]:
    """Start from the path through each frame's solutions that keeps one strength and does not jump.

    That path also tells the noise better than the survey could, so the survey comes back too.
    """
    if is_traced(model, readings, found, time):
        model, readings, found, time = lax.stop_gradient((model, readings, found, time))
    xp, (recordings, frames, _) = namespace(model, readings, found), readings.shape

    def options(readings: Recordings, conditions: Conditions, strength: Numeric, hold: bool) -> Options:
        solve = functools.partial(map_blocks, options_block, (model, np.bool_(hold)), size=1024)
        return frame_by_frame(solve, (readings, conditions, strength))

    sample, share = sample_frames(readings, min(frames, 64))
    strength, tied = xp.ones((recordings, 1), model.length.dtype), np.zeros(recordings, bool)
    if model.strength is None:
        logarithm, tied = common_strength(options(sample, found.at(share), strength, False))
        strength = xp.exp(logarithm)[:, None].astype(strength.dtype)
    else:
        strength = strength * model.strength
    rough = None
    if not model.noise_known and frames > 16:
        guess = nominal_noise(model, sample, found.at(share).background)
        rough = noise_from_roughness(model, readings, found.knots.mean(1, keepdims=True), guess)

    def refined(readings: Recordings, share: Numeric, pose: Numeric, counted: Numeric) -> tuple[Survey, Numeric]:
        """Better values of the noise and the strength, from residuals about poses that were held to `strength`."""
        moment = (model.moment_unit * strength)[..., None] * pose[..., 3:]
        posed = Sample(readings, found.at(share), model.origin + model.length * pose[..., :3], moment)
        dof = xp.where(counted, xp.maximum(xp.isfinite(readings).sum(-1) - 5, 0), 0)
        noise, change = _noise_and_strength(model, posed, dof, rough, block)
        return found._replace(noise=noise), (strength * (1 + change)).astype(strength.dtype)

    best = options(sample, found.at(share), strength, True)
    found, strength = refined(sample, share, best.pose[:, :, 0], xp.isfinite(best.cost[..., 0]))
    held = options(readings, found.each_frame(frames), strength, True)
    chosen = over_windows(choose_block, None, (held, time.intervals.astype(strength.dtype)), frames)
    some = slice(None, None, max(1, frames // 2048))
    share = np.arange(frames)[some] / max(frames - 1, 1)
    found, strength = refined(readings[:, some], share, chosen.pose[:, some], chosen.anchored[:, some])
    return Anchors(chosen._replace(ambiguous=chosen.ambiguous | tied[:, None]), strength, chosen.anchored), found


def _noise_and_strength(
    model: Model, posed: Sample, dof: Numeric, rough: Numeric | None, block: int
) -> tuple[Numeric, Numeric]:
    """The noise factors (the `rough` ones, if the residuals bear them out), and the strength's relative change."""
    xp, noise = namespace(model, posed), posed.conditions.noise[:, 0]

    def residuals_with(noise: Numeric) -> Residuals:
        conditions = posed.conditions._replace(noise=noise[..., None, :])
        return residuals(model, posed._replace(conditions=conditions), True, block)

    left = residuals_with(noise if rough is None else rough)
    if not model.noise_known:
        agrees = (rough is not None) & (
            abs(xp.log(variance_factor(left.chi_square, dof))) < 0.3 + 6 / xp.sqrt(dof.sum(-1))
        )
        if is_traced(agrees) or not agrees.all():
            guess = nominal_noise(model, posed.readings, posed.conditions.background)
            estimate = estimate_noise(residuals_with, guess, dof)
            noise = choose(xp.isfinite(estimate).all(-1) & (dof.sum(-1) > 8), estimate, noise)
            left = choose(agrees, left, residuals_with(noise))
        noise = noise if rough is None else choose(agrees, rough, noise)
    counted = (dof > 0) & (left.chi_square < chi_square_quantile(dof, 3.5)) & (model.strength is None)
    pull, stiffness = (xp.where(counted, left.reduced[..., 3, i], 0).sum(-1, keepdims=True) for i in (4, 3))
    return noise, xp.clip(pull / (stiffness + 1), -0.2, 0.2)
