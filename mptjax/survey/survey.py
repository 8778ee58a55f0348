"""Rounds of fitting a sample of a recording's frames, until its noise and background are known."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from mptjax.arrays import Numeric, is_traced, namespace
from mptjax.blocks import repeat_while
from mptjax.results import Status
from mptjax.solve.fit import fit_recordings
from mptjax.solve.model import Conditions, Model
from mptjax.solve.verdict import is_sparse
from mptjax.statistics import chi_square_quantile, choose, median, variance_factor
from mptjax.survey.background import Background, between_knots, knot_count, update_background
from mptjax.survey.noise_level import estimate_noise
from mptjax.survey.residuals import Residuals, Sample, residuals
from mptjax.survey.sampling import Recordings, nominal_noise, sample_frames, third_differences, uniform_part

ROUNDS = 12
LARGE_SAMPLE, DRIFT_SAMPLE = 2048, 24 << 14
"""The frames that fix a background, and the readings that follow its drift."""
FEWEST = 8
"""A recording no longer than this is too short to show a background, or a constant strength."""


class Survey(NamedTuple):
    """Each field has a leading axis of recordings.

    `noise` holds the factors of `Conditions.noise`; `knots` and `level` describe the `Background`; `strength` is
    the median in A·m². `unfitted` marks a background that shows but cannot be determined, and `suspect` a recording
    in which some channels fit worse than the others. `misfit` holds the typical residual and reading, in µT.
    """

    noise: Numeric
    knots: Numeric
    level: Numeric
    strength: Numeric
    unfitted: Numeric
    suspect: Numeric
    misfit: Numeric

    @classmethod
    def plain(cls, noise: Numeric, knots: int = 2) -> "Survey":
        count, dtype = len(noise), noise.dtype
        return cls(
            noise,
            knots=np.zeros((count, knots, 3), dtype),
            level=np.zeros(count, np.int32),
            strength=np.full(count, np.nan, dtype),
            unfitted=np.zeros(count, bool),
            suspect=np.zeros(count, bool),
            misfit=np.zeros((count, 2), dtype),
        )

    def at(self, share: Numeric) -> Conditions:
        """The conditions, (recordings, frames or 1, 3), at these shares of the way through each recording."""
        return Conditions(self.noise[:, None], between_knots(self.knots, share))

    def each_frame(self, frames: int) -> Conditions:
        """The conditions of all frames, (recordings, frames or 1, 3)."""
        return Conditions(self.noise[:, None], self.background(frames))

    def background(self, frames: int) -> Numeric:
        """The background (T), (recordings, frames, 3), or with one frame if it is known not to drift."""
        if not is_traced(self.level) and self.level.max() < 2:
            return self.knots[:, :1]
        return between_knots(self.knots, np.arange(frames) / max(frames - 1, 1))


class _State(NamedTuple):
    """`plain` is the first round's answer, without a background, and `plain_misfit` its residual."""

    trial: Survey
    plain: Survey
    plain_misfit: Numeric
    round: Numeric
    done: Numeric


class _Evidence(NamedTuple):
    """A round's `update`, whether its fits are `lost`, and the readings' `uniform_part`."""

    update: Background
    lost: Numeric
    uniform: Numeric
    dominance: Numeric


def survey(
    model: Model, readings: Recordings, mode: str, block: int, spare: int = 4096, strength: bool = False
) -> Survey:
    """Survey each recording, on a sample with about `spare` degrees of freedom, solved in blocks of `block`.

    `mode` is the rig's background; `strength` asks for that even if all else is known.
    The findings are constants to differentiation.
    """
    recordings, frames, channels = readings.shape
    if frames <= FEWEST and mode == "auto":
        mode = "none"
    if model.noise_known and mode == "none" and not strength:
        return _nothing_to_find(recordings, model.length.dtype)
    if is_traced(model, readings):
        model, readings = lax.stop_gradient((model, readings))
    else:
        readings = np.asarray(readings)
    size = min(frames, int(np.clip(spare // max(channels - model.unknowns, 1), 128 if is_sparse(model) else 64, 512)))
    with np.errstate(all="ignore"):
        if frames == 1 and mode == "none" and not strength:
            return Survey.plain(_noise_of_lone_frames(model, readings, block))
        found = _survey_sample(model, readings, mode, size, block)
        if is_traced(found):
            return found
        # A background's own error is common to all frames, and no smoothing averages it away.
        if frames > size and len(again := np.flatnonzero(found.level > 0)):
            found = _refined(model, readings, mode, min(frames, LARGE_SAMPLE), block, found, again)
        if (size := min(frames, DRIFT_SAMPLE // max(channels, 24))) > LARGE_SAMPLE:
            for index in np.flatnonzero(found.level > 1):  # one at a time, to bound the memory
                found = _refined(model, readings, mode, size, block, found, slice(index, index + 1))
    return found


def _refined(model: Model, readings: Recordings, mode: str, size: int, block: int, found: Survey, which: Any) -> Survey:
    """`found`, with the recordings `which` surveyed again on a sample of this `size`."""
    found = found._replace(knots=between_knots(found.knots, np.linspace(0, 1, knot_count(size))))
    chosen = readings[which] if len(readings) > 1 else readings
    finer = _survey_sample(model, chosen, mode, size, block, Survey(*(field[which] for field in found)))
    for whole, part in zip(found, finer, strict=True):
        whole[which] = part
    return found


@functools.lru_cache(8)
def _nothing_to_find(recordings: int, dtype: np.dtype) -> Survey:
    return Survey.plain(np.ones((recordings, 3), dtype))


def _noise_of_lone_frames(model: Model, readings: Recordings, block: int) -> Numeric:
    """One frame cannot tell relative noise from absolute, so it needs no trials: its chi-square gives the level."""
    xp, guess = namespace(model, readings), nominal_noise(model, readings)
    trial = guess * np.array([1, 0, 30], guess.dtype)
    fits = fit_recordings(model, readings, Conditions(trial[:, None], 0 * trial[:, None]), block)
    level = trial[:, :1] * xp.sqrt((fits.chi_square + 1e-12) / fits.dof)
    noise = xp.concatenate([level, 0 * level, 1 + 3 / xp.sqrt(fits.dof)], -1)
    return xp.where(fits.dof > 0, noise, guess).astype(guess.dtype)


def _survey_sample(
    model: Model, readings: Recordings, mode: str, size: int, block: int, known: Survey | None = None
) -> Survey:
    sample, share = sample_frames(readings, size)
    guess = nominal_noise(model, sample)
    if not (model.noise_known or is_sparse(model)):
        guess = guess * np.array([1, 1, 30], guess.dtype)  # a guess is no reason to doubt a fit and search again
    start = Survey.plain(guess, knot_count(size))
    state = _State(start, start, start.strength, start.level, start.unfitted)
    if known is not None:
        state = state._replace(
            trial=known,
            plain=known._replace(unfitted=~start.unfitted),
            plain_misfit=np.full_like(start.strength, np.inf),
            round=start.level + 1,
        )
    traced = is_traced(model, sample)

    def step(state: _State) -> _State:
        if traced or not state.done.any():
            return _round(model, sample, share, mode, block, state)
        # The few recordings that need more rounds must not make the whole batch take them.
        left, merged = np.flatnonzero(~state.done), jax.tree.map(np.array, state)
        part = _round(model, sample[left], share[left], mode, block, jax.tree.map(lambda a: a[left], state))
        for whole, values in zip(jax.tree.leaves(merged), jax.tree.leaves(part), strict=True):
            whole[left] = values
        return merged

    found = repeat_while(lambda s: ~s.done.all(), step, state, traced).trial
    if _is_thin(model, mode) and readings.shape[1] > 2 * FEWEST:
        # Far more is left over than the readings' own roughness, and more than a fair model's error.
        rough = abs(third_differences(model, readings)[0]).reshape(len(readings), -1)
        left, scale = found.misfit.T
        found = found._replace(
            unfitted=found.unfitted | ((left > 3 * median(rough, rough > 0)) & (left > 0.01 * scale))
        )
    return found


def _is_thin(model: Model, mode: str) -> bool:
    """Whether a background must be told from one spare channel a frame."""
    return sum(model.counts) <= 6 and mode == "auto"


def _round(model: Model, readings: Recordings, share: Numeric, mode: str, block: int, state: _State) -> _State:
    """Fit the sample under the trial conditions, and learn better ones from what is left."""
    xp, shape = namespace(model, readings, state), readings.shape[:2]
    conditions = state.trial.at(share)
    fits = fit_recordings(model, xp.where(state.done[:, None, None], np.nan, readings), conditions, block)
    fitted, trusted = (fits.status & Status.TOO_FEW_CHANNELS.value == 0, fits.status & ~Status.POOR_FIT.value == 0)
    counted = xp.where(trusted.sum(-1, keepdims=True) > FEWEST, trusted, fitted)
    strengths = xp.linalg.norm(fits.moment, axis=-1)
    found = state.trial._replace(strength=median(strengths, counted))

    # Six channels leave no residual, but a magnet's strength is constant, and that leaves one.
    pooled = sum(model.counts) == 6 and model.strength is None and shape[1] > FEWEST
    moment = fits.moment * (found.strength[:, None] / strengths)[..., None] if pooled else fits.moment
    dof = xp.where(counted if pooled else fitted, fits.dof + pooled, 0)

    def residuals_with(noise: Numeric) -> Residuals:
        sample = Sample(readings, conditions._replace(noise=noise[..., None, :]), fits.position, moment)
        return residuals(model, sample, pooled or model.strength is not None, block)

    if not model.noise_known:
        guess = nominal_noise(model, readings, conditions.background)
        estimate = estimate_noise(residuals_with, guess, dof)
        # Strengths that scatter by far more than any sensor's noise belong to different magnets.
        credible = xp.isfinite(estimate).all(-1) & ((not pooled) | (estimate[:, :2] < 15 * guess[:, :2]).all(-1))
        found = found._replace(noise=choose(credible, estimate, guess))
    left = residuals_with(found.noise)
    # A gross fault can pass for relative noise in every channel, but only for an absurd amount of it.
    absurd = (found.noise[:, 1] > 0.1) & (not model.noise_known)
    found = found._replace(suspect=_uneven(left, dof, readings) | absurd)
    if mode == "none":
        return state._replace(trial=found, done=~state.done)

    misfits = left.deviation * xp.sqrt(left.chi_square / dof)
    adrift = trusted.sum(-1) < 0.25 * fitted.sum(-1)
    lost = adrift | (median(misfits / left.scale, dof > 0) > 0.1)
    update = update_background(left, dof, share, found.knots, mode, pooled, found.noise[:, 2] > 2)
    thin, lost = _is_thin(model, mode), lost & fitted.any(-1)
    misfit = xp.stack([median(misfits, dof > 0), median(left.scale, dof > 0)], -1)
    if thin and model.volume is None:
        # Nothing chooses among each frame's solutions, so their strengths tell nothing.
        update, lost, misfit = (
            update._replace(level=xp.where(state.round == 0, 0, update.level)),
            lost & False,
            0 * misfit,
        )
    evidence = _Evidence(update, lost, *uniform_part(model, readings))
    return choose(
        ~state.done, _next(state, found._replace(misfit=misfit), evidence, mode, thin, (dof > 0).sum(-1)), state
    )


def _next(state: _State, found: Survey, evidence: _Evidence, mode: str, thin: bool, frames: Numeric) -> _State:
    """The background to try next or, if the rounds are over, to keep. `thin` evidence is one spare channel a frame."""
    first = state.round == 0
    (update, lost, uniform, dominance), misfit = evidence, found.misfit[:, 0]
    plain, plain_misfit = choose(first, (found, misfit), (state.plain, state.plain_misfit))
    # Two sensors read a uniform field as a magnet at rest half-way between them, and fit that well.
    certain = (dominance > 6) & thin
    restart = first & (certain | (lost & (thin | (dominance > 1))))
    done = ~restart & ((update.change < 10) | (first & (update.level == 0))) | (state.round + 1 >= ROUNDS)

    # With thin evidence, only the magnet's moving about fixes a background; otherwise the fit's curvature mimics one.
    undetermined = (update.blur > (2000 / frames if thin else 3)) | (update.change > 100)
    helped = (update.level > 0) & ((misfit <= (0.75 if thin else 1.05) * plain_misfit) | (mode != "auto"))
    if thin:
        helped = certain | (helped & ~undetermined)
        undetermined |= update.level == 0
    trial = found._replace(
        knots=choose(restart, uniform[:, None], update.knots), level=update.level, unfitted=undetermined
    )
    return _State(choose(done & ~helped, plain, trial), plain, plain_misfit, state.round + 1, done)


def _uneven(left: Residuals, dof: Numeric, readings: Recordings) -> Numeric:
    """Whether some channel is lifeless, or fits worse than the rest, or many frames do. A false alarm costs time."""
    xp, counted = namespace(left, dof), dof > 0
    typical = median(left.channels.mT, counted[:, None] & (left.channels.mT > 0))
    worse = typical > (1.7 + 5 / xp.sqrt(counted.sum(-1, keepdims=True))) * median(typical, typical > 0)[:, None]
    wild = counted & (left.chi_square > variance_factor(left.chi_square, dof)[:, None] * chi_square_quantile(dof, 4.0))
    varies = (
        xp.where(xp.isnan(readings), -np.inf, readings).max(1) > xp.where(xp.isnan(readings), np.inf, readings).min(1)
    ).all(-1)
    return worse.any(-1) | (wild.sum(-1) > 0.01 * counted.sum(-1) + 0.5) | ~varies
