"""A closer look at one recording: add the term that explains most and refit, until none is significant."""

import dataclasses
from typing import NamedTuple

import numpy as np

from mptjax._core.arrays import Numeric
from mptjax._core.statistics import choose, median, rows_of
from mptjax.conditions.causes import likeliest_cause
from mptjax.conditions.clock import When
from mptjax.conditions.conditions import observed
from mptjax.conditions.delays import Delays
from mptjax.conditions.disturbances.background import Background, between_knots, knot_count, update_background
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
from mptjax.conditions.survey import BLURRED, FEWEST, RESTLESS, Survey, Surveyor
from mptjax.conditions.suspicion import has_bad_channel
from mptjax.conditions.term import Term
from mptjax.results import Finding, Status
from mptjax.rig.instrument import MICROTESLA
from mptjax.solve.fit import fit_recordings
from mptjax.solve.frames import ANY_FIT
from mptjax.solve.verdict import Rows

KINDS: tuple[type[Term], ...] = (Offsets, Hum, Shape, Delays)
"""Every kind of term that is sought. A new one goes here."""
ADDITIVE = tuple(kind for kind in KINDS if issubclass(kind, Disturbance))
READINGS, FRAMES, RUN = 200_000, (512, 4096), 16
"""The sample has about so many readings, within these numbers of frames: half in one stretch, and half in runs."""
NOISE_FRAMES = 512
ROUNDS = 24
SETTLED = 4.0
"""The chi-square that a last round may gain, beyond one for each channel: the steps are then within their errors."""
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
    index = index[(np.abs(readings[0, index]) > 0).any(1)]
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
        seen = observed(
            model, self.sample, noise._replace(tolerance=0 * noise.tolerance + ANY_FIT), added, self.when, source
        )
        rates = None
        if delay is not None and self.fits is not None:
            effect, doubt, rates = lag_of(model, seen, self.fits, self.when, delay.astype(model.dtype), self.block)
            seen = seen._replace(disturbance=seen.disturbance + effect, doubt=doubt)
        self.fits = fits = fit_recordings(model, seen, self.block, thorough=False)
        counted = fits.status & ~(Status.POOR_FIT | Status.OUTSIDE_VOLUME).value == 0
        posed, hold, dof = Posed(seen, fits.position, fits.moment), model.strength is not None, fits.dof * counted
        self.survey = self.survey._replace(strength=median(np.linalg.norm(fits.moment, axis=-1), counted))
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

    def improve(self) -> bool:
        """One round. Returns whether it changed anything much."""
        if np.count_nonzero(self.scene.dof) <= 2 * FEWEST:
            return False
        scene, change = self.with_background(self.scene) if self.terms else (self.scene, 0.0)
        steps = []
        for index, term in enumerate(self.terms):
            self.terms[index], step = term.refitted(scene)
            scene, change = scene.less(step.effect), change + step.change
            steps.append(step)
        self.unresolved = sum(step.unresolved for step in steps)
        settled = change < SETTLED + self.model.channels
        trials = [
            term.refitted(scene)
            for kind in self.inquiry.kinds
            if kind not in self.rejected
            for term in kind.proposals(scene, self.terms)
        ]
        trials = [trial for trial in trials if _is_real(*trial, scene.less(trial[1].effect))]
        if trials and (best := max(trials, key=lambda trial: trial[1].gain))[1].gain > change:
            self.terms.append(best[0])
        elif settled:
            # What came later may have explained what an earlier term only mimicked.
            needless = [term for term, step in zip(self.terms, steps, strict=True) if not _is_real(term, step, scene)]
            if not needless:
                return False
            self.terms = [term for term in self.terms if all(term is not other for other in needless)]
            self.rejected |= {type(term) for term in needless}
        self.look()
        return True

    def with_background(self, scene: Scene) -> tuple[Scene, float]:
        """The scene after a step of the uniform background, and the chi-square that this gains."""
        if (mode := self.inquiry.surveyor.mode) == "none":
            return scene, 0.0
        survey, count = self.survey, knot_count(len(scene.dof))
        knots = between_knots(survey.knots, np.linspace(0, 1, count))
        update = update_background(self.left, scene.dof[None], self.when, knots, mode, False, survey.model_error)
        unfitted = (update.level > 0) & ((update.blur > BLURRED) | (update.change > RESTLESS))
        self.survey = survey._replace(knots=update.knots.astype(knots.dtype), level=update.level, unfitted=unfitted)
        effect = Background(self.survey.knots - knots).readings(self.model, self.when)[0] / MICROTESLA
        return scene.less(np.asarray(effect, float)), float(update.change[0])

    def verdict(self) -> Verdict:
        if self.terms:
            self.look()
        scene, survey, model = self.scene, self.survey, self.model
        held = scene
        if self.inquiry.path and model.strength is None:
            posed = scene.posed
            moment = posed.moment * (survey.strength[:, None] / np.linalg.norm(posed.moment, axis=-1))[..., None]
            held = self.examined(posed._replace(moment=moment), True, scene.dof + (scene.dof > 0))[1]
        slow = slow_part(held, self.unresolved)
        shared = bool(slow.absolute > slow.unresolved or slow.relative.any())
        findings = [term.finding(scene, self.inquiry.timed) for term in self.terms]
        if shared or survey.model_error[0] or model.noise_known:
            findings += likeliest_cause(scene, shared)
        bad = has_bad_channel(model, self.left, scene.dof[None], self.sample, survey.noise)
        return Verdict(survey._replace(bad_channel=bad), self.terms, slow, findings)


def _is_real(term: Term, step: Step, rest: Scene) -> bool:
    return step.evidence > 1 and not (term.mimicked and step.gain < MATERIAL * rest.structured)
