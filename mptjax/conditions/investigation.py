"""A closer look at one recording: add the term that explains most and refit, until none is significant."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from mptjax._core.arrays import Numeric
from mptjax._core.statistics import choose, median, rows_of
from mptjax._runtime.threads import in_parallel
from mptjax.conditions.bend import Bend
from mptjax.conditions.causes import NOT_A_MAGNET, SECOND_SOURCE, gain_errors, likeliest_cause, misfit_of
from mptjax.conditions.clock import When
from mptjax.conditions.conditions import observed, starts_at
from mptjax.conditions.delays import Delays
from mptjax.conditions.disturbances.background import (
    Background,
    between_knots,
    knot_count,
    unresolved_by,
    update_background,
)
from mptjax.conditions.disturbances.disturbance import Disturbance
from mptjax.conditions.disturbances.hum import Hum
from mptjax.conditions.disturbances.offsets import Offsets
from mptjax.conditions.evidence import Evidence, Posed, evidence, leverage
from mptjax.conditions.lag import lag_of
from mptjax.conditions.noise import Estimate, noise_of_frames
from mptjax.conditions.sampling import Recordings, nominal_noise, sample_frames
from mptjax.conditions.scene import Scene, Step
from mptjax.conditions.shape import Shape, cylinders
from mptjax.conditions.slow import Slow, slow_part
from mptjax.conditions.strength import WEAK, pooled_strength
from mptjax.conditions.survey import BLURRED, FEWEST, RESTLESS, Survey, Surveyor
from mptjax.conditions.suspicion import has_bad_channel
from mptjax.conditions.term import Term
from mptjax.results import Finding, Status
from mptjax.rig.instrument import MICROTESLA
from mptjax.solve.fit import fit_recordings
from mptjax.solve.verdict import UNEXPLAINED, Rows

KINDS: tuple[type[Term], ...] = (Offsets, Hum, Shape, Delays, Bend)
"""Every kind of term that is sought. A new one goes here."""
ADDITIVE = tuple(kind for kind in KINDS if issubclass(kind, Disturbance))
READINGS, FRAMES, RUN = 200_000, (512, 4096), 16
"""The sample has about so many readings, within these numbers of frames: half in one stretch, and half in runs."""
NOISE_FRAMES = 512
ROUNDS = 24
SETTLED = 4.0
"""The chi-square that a last round may gain, beyond one for each channel: the steps are then within their errors."""
CROWDED = 0.1
"""With a second source and this share of the reading left over, a fit may be of either magnet or of neither."""
UNRIVALLED = 0.5
"""The share of its gain that a term must keep beside errors of the sensors' gains."""
AS_GOOD = 0.8
"""A simple term stands anyway if it explains this share of what those do."""
MATERIAL = 0.1
"""A term that a slow error can mimic must explain this share of the slow error that it leaves."""


class Verdict(NamedTuple):
    """The recording's revised `survey`, its `terms`, its `slow` error, and what to tell the user."""

    survey: Survey
    terms: list[Term]
    slow: Slow
    findings: list[Finding]


@dataclasses.dataclass(frozen=True)
class Inquiry:
    """How recordings are investigated: for which `kinds` of term, and with what stated `delay` (channels,), if any.

    If `timed`, clocks are in seconds. For a `path`, the slow error is that with one strength for all frames.
    """

    surveyor: Surveyor
    kinds: tuple[type[Term], ...]
    delay: Numeric | None
    timed: bool
    path: bool

    def verdict(self, readings: Recordings, clock: np.ndarray, survey: Survey) -> Verdict:
        """On one recording, whose frames have these seconds on the `clock` (1, frames), given its `survey`."""
        sample, index = _sample(readings)
        case = _Case(self, sample, When.at(index, readings.shape[1], clock), survey)
        for _ in range(ROUNDS):
            if not case.improve():
                break
        return case.verdict()


def delay_of(terms: list[Term]) -> np.ndarray | None:
    """Each channel's delay, (1, channels), if the terms hold any."""
    parts = [term.seconds for term in terms if isinstance(term, Delays)]
    return np.sum(parts, 0)[None] if parts else None


def bend_of(terms: list[Term]) -> Bend | None:
    return next((term for term in terms if isinstance(term, Bend)), None)


def size_of(terms: list[Term]) -> np.ndarray | None:
    """The magnet's diameter and height, (1, 2), if the terms hold them."""
    return next((term.size[None] for term in terms if isinstance(term, Shape)), None)


def _sample(readings: Recordings) -> tuple[np.ndarray, np.ndarray]:
    """One unbroken stretch shows a line's frequency, and the runs show the rest of the recording."""
    _, frames, channels = readings.shape
    size = int(np.clip(READINGS // channels, *FRAMES))
    index = np.arange(frames)
    if frames > size:
        spread = np.asarray(sample_frames(readings, size // 2, RUN)[1][0])
        start = min(max(spread[len(spread) // 2] - size // 4, 0), frames - size // 2)
        index = np.union1d(spread, start + np.arange(size // 2))
    live = (np.abs(readings[0, index]) > 0).any(1)
    index = index[live] if live.any() else index
    return np.asarray(readings[:, index]), index[None]


class _Case:
    """The state of one investigation. `scene` and `left` are what the last look at the sample showed."""

    scene: Scene
    left: Evidence

    def __init__(self, inquiry: Inquiry, sample: np.ndarray, when: When, survey: Survey) -> None:
        self.inquiry, self.sample, self.when, self.survey = inquiry, sample, when, survey
        self.model, self.block = inquiry.surveyor.model, inquiry.surveyor.block
        self.terms: list[Term] = []
        self.rejected: set[type[Term]] = set()
        self.unresolved = 0.0
        self.fits: Rows | None = None
        self.look()
        if inquiry.delay is not None:
            self.look()

    def look(self) -> None:
        """Fit the sample under all that is known so far, and estimate the noise of what is left."""
        model, terms, noise = self.model, self.terms, self.survey.noise
        added = (Background(self.survey.knots), *(term for term in terms if isinstance(term, Disturbance)))
        size, delay = size_of(terms), delay_of(terms) if self.inquiry.delay is None else self.inquiry.delay[None]
        source = None if size is None else cylinders(*size.T.astype(model.dtype))
        seen = observed(model, self.sample, noise, added, self.when, source, bend_of(terms)).leniently()
        seen = seen._replace(start=starts_at(self.inquiry.surveyor.start, self.when.frame))
        rates = None
        if delay is not None and self.fits is not None:
            effect, doubt, rates = lag_of(model, seen, self.fits, self.when, delay.astype(model.dtype), self.block)
            seen = seen._replace(disturbance=seen.disturbance + effect, doubt=doubt)
        self.fits = fits = fit_recordings(model, seen, self.block, thorough=False)
        # A noise that holds a gross misfit makes every frame imprecise, and then those must show what is wrong.
        ignored = Status.POOR_FIT | Status.OUTSIDE_VOLUME | (Status.AMBIGUOUS if self.survey.model_error[0] else 0)
        counted = (fits.status & ~ignored.value == 0) & ~fits.rivalled
        posed, hold, dof = Posed(seen, fits.position, fits.moment), model.strength is not None, fits.dof * counted
        self.survey = self.survey._replace(strength=median(np.linalg.norm(fits.moment, axis=-1), counted))
        self.pooled = pooled_strength(fits, counted) if model.magnets == 1 else None
        if not model.noise_known and counted.sum() > FEWEST:
            some, spare = rows_of((posed, dof), np.s_[:, :: -(-dof.size // NOISE_FRAMES)])
            guess = nominal_noise(model, some.observed.readings, some.observed.disturbance)
            estimate = noise_of_frames(model, some, hold, self.block, guess, spare)
            noise, error = choose(np.isfinite(sum(estimate.level)), estimate, Estimate(noise, self.survey.model_error))
            self.survey = self.survey._replace(noise=noise, model_error=error)
        self.left, self.scene = self.examined(posed.with_noise(noise), hold, np.asarray(dof[0]))
        if rates is None and Delays in self.inquiry.kinds:
            rates = lag_of(model, seen, fits, self.when, np.zeros((1, model.channels), model.dtype), self.block)[2]
        if rates is not None:
            self.scene = self.scene._replace(rates=np.nan_to_num(rates[0]) / MICROTESLA)

    def examined(self, posed: Posed, hold: bool, dof: np.ndarray) -> tuple[Evidence, Scene]:
        left, lever = evidence(self.model, posed, hold, self.block), leverage(self.model, posed, hold, self.block)
        return left, Scene.of(self.model, self.when, posed, left, lever, dof)

    def held(self) -> Scene:
        """The last look with all frames held to one strength, where that shows more."""
        scene = self.scene
        free = self.inquiry.path and self.model.strength is None
        if not free or self.pooled is None or self.survey.strength_error[0] > WEAK:
            return scene
        return self.examined(scene.posed.with_strength(self.pooled), True, scene.dof + (scene.dof > 0))[1]

    def improve(self) -> bool:
        """One round. Returns whether it changed anything much."""
        if np.count_nonzero(self.scene.dof) <= 2 * FEWEST:
            return False
        taken, change = self.step_background() if self.terms else (np.zeros((1, 1)), 0.0)
        scene, held = self.scene.less(taken), functools.cache(self.held)

        def refitted(term: Term) -> tuple[Term, Step]:
            return term.refitted(held().less(taken) if term.needs_one_strength else scene)

        def best_of(kinds: Iterable[type[Term]]) -> tuple[Term, Step] | None:
            trials = itertools.chain(
                *in_parallel(lambda kind: list(map(refitted, kind.proposals(scene, self.terms))), kinds)
            )
            ranked = sorted(
                (trial for trial in trials if trial[1].gain > change + scene.curvature), key=lambda t: -t[1].gain
            )
            return next(
                (trial for trial in ranked if _is_real(trial[0], trial[1], scene, trial[1].effect) and stands(*trial)),
                None,
            )

        def stands(term: Term, step: Step) -> bool:
            """Whether a new term is still needed once the sensors' gains have explained what they can."""
            before = held().less(taken) if term.needs_one_strength else scene
            rest = before.less(step.effect)
            if not (rest.is_slow or self.survey.model_error[0]):
                return True
            gains = gain_errors(before)
            if term.is_simple and step.gain > AS_GOOD * np.sum(before.residual**2 - before.less(gains).residual ** 2):
                return True
            again = term.refitted(rest.less(gains))[1]
            return bool(again.evidence > 1 and again.gain > UNRIVALLED * step.gain)

        steps = []
        for index, term in enumerate(self.terms):
            self.terms[index], step = refitted(term)
            scene, taken, change = scene.less(step.effect), taken + step.effect, change + step.change
            steps.append(step)
        self.unresolved = sum((step.unresolved for step in steps), 0.0)
        settled, kinds = change < SETTLED + self.model.channels, set(self.inquiry.kinds) - self.rejected
        best = best_of(kind for kind in self.inquiry.kinds if kind in kinds and not kind.needs_one_strength)
        if best is None and settled:  # these take another look
            best = best_of(kind for kind in kinds if kind.needs_one_strength)
        if best is not None:
            self.terms.append(best[0])
        elif settled:
            # What came later may have explained what an earlier term only mimicked.
            real = [_is_real(term, step, scene) for term, step in zip(self.terms, steps, strict=True)]
            if all(real):
                return False
            self.rejected |= {type(term) for term, kept in zip(self.terms, real, strict=True) if not kept}
            self.terms = list(itertools.compress(self.terms, real))
        self.look()
        return True

    def step_background(self) -> tuple[np.ndarray, float]:
        """Take a step of the uniform background, and return its effect (µT) and the chi-square that it gains."""
        scene = self.scene
        if (mode := self.inquiry.surveyor.mode) == "none":
            return np.zeros((1, 1)), 0.0
        survey, count = self.survey, knot_count(len(scene.dof))
        knots = between_knots(survey.knots, np.linspace(0, 1, count))
        update = update_background(self.left, scene.dof[None], self.when, knots, mode, False, survey.model_error)
        unfitted = (update.level > 0) & ((update.blur > BLURRED) | (update.change > RESTLESS))
        unresolved = unresolved_by(update, self.left, scene.dof[None], self.model.unknowns)
        self.survey = survey._replace(
            knots=update.knots.astype(knots.dtype), level=update.level, unfitted=unfitted, unresolved=unresolved
        )
        effect = Background(self.survey.knots - knots).readings(self.model, self.when)[0] / MICROTESLA
        return np.asarray(effect, float), float(update.change[0])

    def verdict(self) -> Verdict:
        if self.terms:
            self.look()
        scene, survey, model = self.scene, self.survey, self.model
        slow = slow_part(self.held(), self.unresolved)
        shared = slow.is_shown
        if (bend := bend_of(self.terms)) is not None:
            slow, survey = slow.at_least(bend.doubt), survey._replace(unseen_bend=0 * survey.unseen_bend)
        findings = [term.finding(scene, self.inquiry.timed) for term in self.terms]
        if shared or survey.model_error[0] or model.noise_known:
            findings += likeliest_cause(scene, shared)
        bad = has_bad_channel(model, self.left, scene.dof[None], self.sample, survey.noise)
        white = ~survey.model_error & (not scene.is_slow)
        allowed = CROWDED if any(finding.kind == SECOND_SOURCE for finding in findings) else UNEXPLAINED
        unexplained = (shared or survey.model_error[0]) and misfit_of(scene, shared) > allowed
        if unexplained and not findings:
            findings.append(NOT_A_MAGNET)
        return Verdict(
            survey._replace(bad_channel=bad, white=white, unexplained=np.array([unexplained])),
            self.terms,
            slow,
            findings,
        )


def _is_real(term: Term, step: Step, scene: Scene, effect: np.ndarray | None = None) -> bool:
    """Whether the term is significant, and no mere shadow of what the `scene` holds once its `effect` is taken off."""
    if step.evidence <= 1 or not term.mimicked:
        return bool(step.evidence > 1)
    rest = scene if effect is None else scene.less(effect)
    return not rest.is_slow or bool(step.gain > MATERIAL * rest.structured)
