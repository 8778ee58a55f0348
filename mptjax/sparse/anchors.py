"""The noise, the strength and the start of a track, from each frame's several solutions."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mptjax._core.arrays import Numeric, fixed, is_traced, namespace, repeat_for
from mptjax._core.statistics import choose, replaced_rows, rows_of, variance_factor
from mptjax.conditions.clock import Timing
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.evidence import Posed, evidence, leverage
from mptjax.conditions.noise import Estimate, noise_of_frames, noise_of_residuals
from mptjax.conditions.sampling import Recordings, nominal_noise, sample_frames, third_differences
from mptjax.conditions.scene import Scene
from mptjax.conditions.slow import Slow, slow_part
from mptjax.conditions.strength import change_of_strength, held_at
from mptjax.conditions.survey import FEWEST, LARGE_SAMPLE
from mptjax.conditions.suspicion import HINT, PATH_RUN, structure
from mptjax.results import Finding
from mptjax.smooth.anchors import Anchors
from mptjax.smooth.tiling import over_windows
from mptjax.smooth.window import Smoothed
from mptjax.solve.fit import fit_recordings
from mptjax.solve.frames import NoiseLevel, Observed
from mptjax.solve.model import Model
from mptjax.solve.verdict import RIVAL, Rows
from mptjax.sparse.branches import at_minima, choose_block, common_strength, near_leaps, options_of

SAMPLE = 64
"""The frames whose solutions vote on the strength, and the fewest that check the noise."""
AGREEMENT = 0.3
"""How far, in log variance, the residuals may be from the roughness's noise, beyond four standard errors."""
ROUGH_TOLERANCE = 1.2
"""The tolerance that goes with that noise, which the residuals have borne out only so far."""
RUN = 4
SLOW = (
    "the magnet's strength seems to wander, as with offsets, a background or wrong gains; the errors allow for it. "
    "So few channels cannot tell which: give --empty, or calibrate"
)


def with_one_magnet(model: Model, readings: Recordings, conditions: Conditions, block: int) -> Conditions:
    """`conditions` for a track: the strength that suits most frames, and the noise about poses that are held to it."""
    given = conditions
    xp, (recordings, frames, _) = namespace(model, readings, conditions), readings.shape
    readings = conditions.observed(model, readings).readings
    strength, tied = xp.ones((recordings, 1), model.dtype), None
    if model.strength is None:
        votes = conditions.observed(model, *sample_frames(readings, min(frames, SAMPLE)))
        logarithm, tied = common_strength(options_of(model, votes, strength, False))
        strength = xp.exp(logarithm)[:, None].astype(model.dtype)
    else:
        strength = strength * model.strength
    seen = _sample(model, readings, conditions)

    def examined(strength: Numeric) -> tuple[Posed, Numeric]:
        best = options_of(model, seen, strength, True)
        return held_at(model, seen, best.pose[:, :, 0], strength, xp.isfinite(best.cost[..., 0]))

    def refined(strength: Numeric) -> Numeric:
        posed, dof = examined(strength)
        return (strength * (1 + change_of_strength(model, evidence(model, posed, True, block), dof))).astype(
            model.dtype
        )

    if model.dtype == np.float64 and model.strength is None:  # rounding at singular poses leaves the vote rough
        strength = repeat_for(2, refined, strength, xp is not np)
    posed, dof = examined(strength)
    if not model.noise_known:
        noise, model_error = _noise(model, readings, conditions, posed, dof, block)
        given, posed = dataclasses.replace(given, noise=noise, model_error=model_error), posed.with_noise(noise)
    left = evidence(model, posed, True, block)
    strength = strength * (1 + change_of_strength(model, left, dof))
    given = dataclasses.replace(given, strength=(strength[:, 0] * model.moment_unit).astype(model.dtype), tied=tied)
    if is_traced(given, left) or model.channels > model.source.unknowns or frames <= 2 * FEWEST:
        return given
    return _slow(model, readings, given, np.flatnonzero(structure(left, dof, seen.readings, 1) > HINT), block)


def _sample(model: Model, readings: Recordings, conditions: Conditions) -> Observed:
    size = int(np.clip(readings.shape[1] // 12, SAMPLE, LARGE_SAMPLE // 2))
    return conditions.observed(model, *sample_frames(readings, min(readings.shape[1], size), RUN))


def with_responding_noise(model: Model, readings: Recordings, conditions: Conditions) -> Conditions:
    """`conditions`, whose noise `with_one_magnet` found with no gradients, with the derivatives of the roughness's."""
    if model.noise_known or readings.shape[1] <= 2 * FEWEST:
        return conditions
    readings = conditions.observed(model, readings).readings
    live = jax.checkpoint(lambda m, r, c: _roughness(m, r, _sample(m, r, c)))(model, readings, conditions)

    def following(found: Numeric, part: Numeric) -> Numeric:
        part = jnp.where(part > 0, part, 1)
        return found * (part / lax.stop_gradient(part))

    absolute, relative = map(following, conditions.noise[:2], live[:2])
    return dataclasses.replace(conditions, noise=NoiseLevel(absolute, relative, conditions.noise.tolerance))


def from_branches(model: Model, observed: Observed, conditions: Conditions, time: Timing, block: int) -> Anchors:
    """Start from the path through each frame's solutions that keeps one strength and does not jump."""
    frames, strength = observed.readings.shape[1], conditions.strength[:, None] / model.moment_unit
    held = options_of(*fixed((model, observed, strength)), True)
    chosen = over_windows(choose_block, None, (held, fixed(time.intervals).astype(model.dtype)), frames)
    step = max(1, frames // LARGE_SAMPLE)
    seen, some = jax.tree.map(lambda a: a[:, ::step], (observed, chosen))

    def stepped(held: Numeric) -> Numeric:
        posed, dof = held_at(model, seen, at_minima(model, seen, held, some, block).pose, held, some.anchored)
        return (held * (1 + change_of_strength(model, evidence(model, posed, True, block), dof))).astype(model.dtype)

    def following(live: Numeric) -> Numeric:
        """The strength that the poses were fitted at, with the derivatives of a better one."""
        return fixed(strength) + (live - fixed(live))

    if is_traced(model, observed, strength):  # the second step leaves the value, and corrects the derivative
        start: Numeric = jnp.asarray(strength, model.dtype)
        better = repeat_for(2, lambda last: stepped(following(last)), start, is_traced(held))
    else:
        better = stepped(strength)
    chosen, strength = at_minima(model, observed, following(better), chosen, block), better
    tied = False if conditions.tied is None else conditions.tied[:, None]
    return Anchors(chosen._replace(ambiguous=chosen.ambiguous | tied), strength, chosen.anchored)


def reviewed(
    model: Model, observed: Observed, time: Timing, anchors: Anchors, smoothed: Smoothed, block: int
) -> tuple[Anchors, Rows | None]:
    """The anchors with the frames that the smoothed path casts doubt on, and the fits of those that stand alone."""
    chosen = anchors.chosen
    if model.volume is None:  # with one, few wrong solutions are left to follow
        chosen = chosen._replace(ambiguous=chosen.ambiguous | near_leaps(smoothed.pose[..., :3], time))
    # With no neighbours to lean on, a frame that the common strength does not suit is best fitted freely.
    lone = smoothed.loose & ~(chosen.anchored & smoothed.fixes_a_pose & (smoothed.chi_square < RIVAL))
    anchors = Anchors(chosen, anchors.strength, lone)
    if not is_traced(lone) and not lone.any():
        return anchors, None
    readings = namespace(lone, observed).where(lone[..., None], observed.readings, np.nan)
    return anchors, fit_recordings(model, observed._replace(readings=readings), block)


def _noise(
    model: Model, readings: Recordings, conditions: Conditions, posed: Posed, dof: Numeric, block: int
) -> Estimate:
    """The noise that the readings' third differences show, if the residuals bear it out, and else the residuals' own.

    Every channel counts in the differences, so they tell absolute noise from relative far better. Motion that is not
    smooth makes them too large.
    """
    xp, seen = namespace(model, posed), posed.observed
    guess, found = (
        nominal_noise(model, seen.readings, seen.disturbance),
        Estimate(conditions.noise, conditions.model_error),
    )
    rough, agrees = found, np.zeros(len(readings), bool)
    if readings.shape[1] > 2 * FEWEST:
        level = _roughness(model, readings, seen)
        rough = Estimate(level._replace(tolerance=xp.full_like(level.tolerance, ROUGH_TOLERANCE)), agrees)
        factor = variance_factor(evidence(model, posed.with_noise(rough.level), True, block).chi_square, dof)
        agrees = abs(xp.log(factor)) < AGREEMENT + 4 * xp.sqrt(2 / dof.sum(-1))
    if is_traced(agrees) or not agrees.all():
        estimate = noise_of_frames(model, posed, True, block, guess, dof)
        found = choose(xp.isfinite(sum(estimate.level)) & (dof.sum(-1) > FEWEST), estimate, found)
    return choose(agrees, rough, found)


def _roughness(model: Model, readings: Recordings, seen: Observed) -> NoiseLevel:
    differences = third_differences(model, readings, seen.disturbance.mean(1, keepdims=True))
    guess = nominal_noise(model, seen.readings, seen.disturbance)
    return noise_of_residuals(*differences, guess, model.unslotted(model.absolute)[:, 0]).level


def _slow(model: Model, readings: Recordings, conditions: Conditions, hinted: np.ndarray, block: int) -> Conditions:
    """`conditions` with the slow error of the `hinted` recordings, which only the strength's residual shows."""
    slow, findings = conditions.slow or Slow.none(model.dtype, len(readings)), conditions.findings
    unfitted = np.array(conditions.unfitted)
    for recording in hinted:
        own = rows_of(conditions, slice(recording, recording + 1))
        sample, index = sample_frames(readings[recording][None], min(readings.shape[1], LARGE_SAMPLE), PATH_RUN)
        seen, strength = own.observed(model, sample, index), own.strength[:, None] / model.moment_unit
        best = options_of(model, seen, strength, True)
        posed, dof = held_at(model, seen, best.pose[:, :, 0], strength, np.isfinite(best.cost[..., 0]))
        left, lever = evidence(model, posed, True, block), leverage(model, posed, True, block)
        part = slow_part(
            Scene.of(model, own.when(index), posed, left, lever, np.asarray(dof[0])), float(slow.unresolved[recording])
        )
        if part.is_shown:
            slow = replaced_rows(slow, [recording], part)
            findings += (Finding("slow error", SLOW, int(recording)),)
            # A background that leaves such an error is a wrong one, by any amount.
            unfitted[recording] |= any(term.coefficients.any() for term in own.disturbances)
    return (
        conditions
        if findings == conditions.findings
        else dataclasses.replace(conditions, slow=slow, unfitted=unfitted, findings=findings)
    )
