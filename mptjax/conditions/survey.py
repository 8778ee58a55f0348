"""Rounds of fitting a sample of a recording's frames, until its noise and background are known."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import numpy as np

from mptjax._core.arrays import Numeric, Scalar, is_traced, namespace, repeat_while
from mptjax._core.statistics import choose, median, replaced_rows, rows_of
from mptjax._runtime.devices import fetched, on_host
from mptjax.conditions.clock import When
from mptjax.conditions.conditions import Conditions, observed, starts_at
from mptjax.conditions.disturbances.background import (
    Background,
    Update,
    between_knots,
    knot_count,
    unresolved_by,
    update_background,
)
from mptjax.conditions.evidence import STRENGTH, Evidence, Posed, evidence
from mptjax.conditions.noise import Estimate, noise_of_frames, scaled
from mptjax.conditions.sampling import Recordings, nominal_noise, sample_frames, uniform_part
from mptjax.conditions.strength import WEAK, mean_strength
from mptjax.conditions.suspicion import HINT, PATH_RUN, PLAIN, RUN, SIGN, has_bad_channel, structure, unseen_bend
from mptjax.results import Status
from mptjax.solve.fit import fit_recordings
from mptjax.solve.frames import NoiseLevel
from mptjax.solve.model import Model
from mptjax.solve.verdict import Rows

ROUNDS = {"float32": 12, "float64": 40}
SPARE = 4096
"""The degrees of freedom of a sample, which fix the noise to 1%."""
LARGE_SAMPLE, DRIFT_SAMPLE = 2048, 24 << 14
"""The frames that fix a background, and the readings that follow its drift."""
SAMPLED = (256, 8)
"""A sample may take one frame in so many of fits alone, and of a path, which a far fainter fault can bias."""
GLIMPSE = 128
"""A first sample only has to show that there is a drift, and takes the knots of so many frames, or of its runs."""
WHITE = 500
"""The degrees of freedom in which a shared error of a fifth of the variance could not hide."""
FEWEST = 8
"""A recording no longer than this is too short to show a background, or a constant strength."""
LENIENT = 30.0
"""The tolerance that goes with a guessed noise. A guess is no reason to doubt a fit and search again."""
ADRIFT, LOST = 0.25, 0.1
"""The fits are lost if under the first share can be trusted, or if they leave the second share of the reading."""
SETTLED = {"float32": 10.0, "float64": 1e-5}
"""The chi-square that a last update of the background may gain. In float64 it suits finite differences."""
RESTLESS = 100.0
"""The gain that shows a background to be undetermined."""
SCALABLE = 8.0
"""The factor on the noise within which evidence can be scaled: the floor that rounding sets has that much to spare."""
BLURRED = 3.0
"""A background is undetermined if its own error moves each pose as much as the noise moves its position."""


class Survey(NamedTuple):
    """Each field has a leading axis of recordings.

    `knots` and `level` are those of the background's `Update`. `bad_channel` and the `sign` of any structure say
    whether a closer look is due. `unresolved` is the background's, as in `Step`.
    `misfit` and `scale` are the typical residual and reading, in µT.
    """

    noise: NoiseLevel
    model_error: Numeric
    knots: Numeric
    level: Numeric
    strength: Numeric
    unfitted: Numeric
    bad_channel: Numeric
    white: Numeric
    unexplained: Numeric
    sign: Numeric
    misfit: Numeric
    scale: Numeric
    unresolved: Numeric
    strength_error: Numeric
    unseen_bend: Numeric

    @classmethod
    def plain(cls, noise: NoiseLevel, knots: int = 2) -> "Survey":
        count, dtype = len(noise.absolute), noise.absolute.dtype
        no, zero = np.zeros((5, count), bool), np.zeros((6, count), dtype)
        field, unknown = np.zeros((count, knots, 3), dtype), np.full(count, np.nan, dtype)
        return cls._make([noise, no[0], field, np.zeros(count, np.int32), unknown, *no[1:], *zero])

    @property
    def structured(self) -> Numeric:
        return (self.sign > SIGN) | self.model_error

    def conditions(self, frames: int, channels: int) -> Conditions:
        """The findings, with as simple a background as all the recordings are known to allow."""
        most = 2 if is_traced(self.level) else self.level.max()
        background = (Background(self.knots if most > 1 else self.knots[:, :1]),) if most else ()
        return Conditions(
            self.noise,
            self.model_error,
            self.white,
            self.strength,
            self.strength_error,
            self.unseen_bend,
            self.unfitted,
            self.unexplained,
            frames,
            channels,
            background,
        )


class Held(NamedTuple):
    """The `moment` at which each frame is examined, its `dof` there, and whether all are `pooled` to one strength.

    A recording is `unexplained` if they cannot share one.
    """

    moment: Numeric
    dof: Numeric
    pooled: bool
    unexplained: Numeric | bool = False


class Signs(NamedTuple):
    """A round's `update` from so many `frames`, whether its fits are `lost`, and the `dominance` of a uniform field."""

    update: Update
    frames: Numeric
    lost: Numeric
    dominance: Numeric


class Ruling(NamedTuple):
    """Whether to `restart` from the readings' uniform part, and if the background `helped` or is `undetermined`."""

    restart: Numeric
    helped: Numeric
    undetermined: Numeric


class _State(NamedTuple):
    """`plain` is the first round's answer, without a background."""

    trial: Survey
    plain: Survey
    round: Numeric
    done: Numeric


@dataclasses.dataclass(frozen=True)
class Surveyor:
    """Surveys recordings under the rig's background `mode`, in kernels of `block` rows, perhaps for a `path`.

    The methods between `survey` and the private ones are the decisions that a rig with no spare channel replaces.
    """

    model: Model
    mode: str
    block: int
    path: bool = False
    start: Numeric | None = None
    HELPED: ClassVar[float] = 1.05
    """The most misfit, over that with no background, at which a background is kept."""
    CONVERGED: ClassVar[int] = 4
    """The rounds that leave nothing of a small change in the background: each leaves a tenth."""

    def survey(self, readings: Recordings, strength: bool = False) -> Survey:
        """Survey each recording; for its `strength`, even if all else is known."""
        model, (_, frames, channels) = self.model, readings.shape
        mode = "none" if frames <= FEWEST and self.mode == "auto" else self.mode
        if model.noise_known and mode == "none" and not strength:
            return Survey.plain(nominal_noise(model, readings))
        readings = np.asarray(readings) if on_host(model, readings) else readings
        size = self._sample_size(frames, channels)
        with np.errstate(all="ignore"):
            fixed = dataclasses.replace(self, mode=mode)
            if frames == 1 and mode == "none" and not strength:
                return fixed._of_lone_frames(fetched(readings))
            if size > 2 * GLIMPSE and mode != "none" and not is_traced(model, readings):
                # Frames that a background swamps are slow to fit, and it gets a larger sample in any case.
                swamped = (uniform_part(model, fetched(readings[:, :: -(-frames // GLIMPSE)]))[1] > 1).all()
                size = 2 * GLIMPSE if swamped and not model.is_sparse else size
            knots = knot_count(frames if frames <= size else min(size, GLIMPSE, 8 * (size // self.run)))
            found = fixed._refined(readings, fixed._on_sample(readings, min(frames, size), knots), size)
        return found._replace(noise=nominal_noise(self.model, readings)) if model.noise_known else found

    def scouted(self, readings: Recordings, found: Survey) -> "Surveyor":
        """The surveyor of one recording, with a `start` for every frame from a fit of them all.

        Among many magnets few frames can be solved alone, but each can start the next. A sample has no such help.
        """
        seen = found.conditions(*readings.shape[1:]).observed(self.model, readings)
        fits = fit_recordings(self.model, seen.with_noise(self._guess(readings, seen.disturbance)), self.block)
        return dataclasses.replace(self, start=np.concatenate([fits.position, fits.moment], -1))

    @property
    def run(self) -> int:
        """How many frames in a row the sample takes."""
        return PATH_RUN if self.path else RUN

    def held(self, fits: Rows, counted: Numeric, strength: Numeric) -> Held:
        # A search for several magnets fails in some frames, which is no fault of the rig's.
        return Held(fits.moment, fits.dof if self.model.magnets == 1 else fits.dof * counted, False)

    def believes(self, estimate: NoiseLevel, guess: NoiseLevel, held: Held) -> Numeric:
        return namespace(estimate).isfinite(sum(estimate))

    def discounted(self, found: Survey, signs: Signs, first: Numeric) -> tuple[Survey, Signs]:
        return found, signs

    def ruling(self, signs: Signs, improved: Numeric) -> Ruling:
        update = signs.update
        undetermined = (update.blur > BLURRED) | (update.change > RESTLESS)
        return Ruling(signs.lost & (signs.dominance > 1), (update.level > 0) & improved, undetermined)

    def concluded(self, found: Survey, readings: Recordings) -> Survey:
        return found

    def last_sample(self, conditions: Conditions) -> int:
        """How many frames gave these conditions."""
        frames, refined = conditions.frames, bool(conditions.disturbances) and not is_traced(conditions)
        return min(frames, LARGE_SAMPLE if refined else self._sample_size(frames, conditions.channels))

    def _sample_size(self, frames: int, channels: int) -> int:
        # A short recording's track is not worth a survey that takes as long.
        spare = SPARE if not self.path else 0 if self.model.is_sparse else min(SPARE, 3 * frames)
        least = int(np.clip(spare // max(channels - self.model.unknowns, 1), 128 if self.model.is_sparse else 64, 512))
        return (
            least
            if self.run == 1
            else max(round(least / self.run) * self.run, min(frames // SAMPLED[self.path], LARGE_SAMPLE // 2))
        )

    def _of_lone_frames(self, readings: Recordings) -> Survey:
        """One frame cannot tell relative noise from absolute, so it needs no trials."""
        guess = nominal_noise(self.model, readings)
        law = guess._replace(relative=0 * guess.relative)
        trial = observed(self.model, readings, law._replace(tolerance=LENIENT * law.tolerance))
        fits = fit_recordings(self.model, trial, self.block)
        chi_square, dof = fits.chi_square[:, 0], fits.dof[:, 0]
        return Survey.plain(choose(dof > 0, scaled(law, (chi_square + 1e-12) / dof, dof), guess))

    def _refined(self, readings: Recordings, found: Survey, size: int) -> Survey:
        """Larger samples to settle a hint, and for a background, whose own error no smoothing averages away."""
        if is_traced(found):
            return found
        _, frames, channels = readings.shape

        def again(found: Survey, which: np.ndarray, larger: int, anew: bool = False) -> Survey:
            count = found.knots.shape[1] if anew else knot_count(larger)
            found = found._replace(knots=between_knots(found.knots, np.linspace(0, 1, count)))
            chosen = readings[which] if len(readings) > 1 else readings
            return replaced_rows(
                found, which, self._on_sample(chosen, larger, count, None if anew else rows_of(found, which))
            )

        hinted = np.flatnonzero(((found.sign > HINT) | found.model_error) & (found.sign < PLAIN) & (found.level == 0))
        if frames > size and self.run > 1 and len(hinted) and (self.model.magnets == 1 or self.start is not None):
            found = again(found, hinted, min(frames, LARGE_SAMPLE), anew=True)
        if frames > size and (found.level > 0).any():
            found = again(found, np.flatnonzero(found.level > 0), min(frames, LARGE_SAMPLE))
        if (most := min(frames, DRIFT_SAMPLE // max(channels, 24))) > LARGE_SAMPLE:
            for which in np.argwhere(found.level > 1):  # one at a time, to bound the memory
                found = again(found, which, most)
        return found

    def _guess(self, readings: Recordings, disturbance: Scalar = 0.0) -> NoiseLevel:
        guess = nominal_noise(self.model, readings, disturbance)
        if self.model.noise_known or self.model.is_sparse:
            return guess
        if self.model.magnets > 1:  # one could hide in another's relative noise
            return guess._replace(relative=0 * guess.relative)
        return guess._replace(tolerance=LENIENT * guess.tolerance)

    def _on_sample(self, readings: Recordings, size: int, knots: int, known: Survey | None = None) -> Survey:
        sample, index = sample_frames(readings, size, self.run)
        when = When.at(index, readings.shape[1])
        start = Survey.plain(self._guess(sample), knots)
        state = _State(start, start, start.level, start.unfitted)
        if known is not None:
            # With spare channels, a background that the larger sample does not show was a slow error of the smaller.
            given_up = known._replace(knots=start.knots, level=start.level, unresolved=start.unresolved)
            given_up = known if self.model.is_sparse else given_up
            given_up = given_up._replace(unfitted=start.unfitted | self.model.is_sparse, misfit=start.misfit + np.inf)
            state = _State(known, given_up, start.level + 1, start.unfitted)
        traced = is_traced(self.model, sample)

        def step(state: _State) -> _State:
            if traced or not state.done.any():
                return self._round(sample, when, state)
            # The few recordings that need more rounds must not make the whole batch take them.
            left = np.flatnonzero(~state.done)
            return replaced_rows(state, left, self._round(*rows_of((sample, when, state), left)))

        return self.concluded(repeat_while(lambda s: ~s.done.all(), step, state, traced).trial, readings)

    def _round(self, readings: Recordings, when: When, state: _State) -> _State:
        """Fit the sample under the trial conditions, and learn better ones from what is left."""
        model, xp = self.model, namespace(self.model, readings, state)
        waiting = xp.where(state.done[:, None, None], np.nan, readings)
        terms = (Background(state.trial.knots),) if xp is not np or state.trial.knots.any() else ()
        seen = observed(model, waiting, state.trial.noise, terms, when)._replace(
            start=starts_at(self.start, when.frame)
        )
        fits = fit_recordings(model, seen, self.block, thorough=model.magnets == 1)
        fitted, trusted = fits.status & Status.TOO_FEW_CHANNELS.value == 0, fits.status & ~Status.POOR_FIT.value == 0
        counted = xp.where(trusted.sum(-1, keepdims=True) > FEWEST, trusted, fitted)
        found = state.trial._replace(strength=median(xp.linalg.norm(fits.moment, axis=-1), counted))
        held = self.held(fits, counted, found.strength)
        posed, hold, dof = Posed(seen, fits.position, held.moment), held.pooled or model.strength is not None, held.dof
        if model.noise_known:
            left = evidence(model, posed, hold, self.block)
        else:
            (noise, model_error), left = self._with_noise(posed, hold, held)
            found = found._replace(noise=noise, model_error=model_error)
        misfit = left.deviation * xp.sqrt(left.chi_square / dof)
        tested, spare = left, dof * counted
        if self.path and not hold and model.magnets == 1:  # one strength leaves more of an error in sight
            common = mean_strength(left.strength, left.strength_variance, counted & (left.strength > 0))[:, 0]
            tested = evidence(model, posed.with_noise(found.noise).with_strength(common), True, self.block)
            found = found._replace(strength_error=median(tested.reduced[..., STRENGTH, STRENGTH], dof > 0) ** -0.5)
            tested, spare = choose(found.strength_error > WEAK, (left, spare), (tested, spare + (spare > 0)))
        if self.path:
            found = found._replace(unseen_bend=unseen_bend(tested, spare).astype(model.dtype))
        sign = structure(tested, spare, readings, self.run).astype(model.dtype)
        found = found._replace(
            bad_channel=has_bad_channel(model, left, dof, readings, found.noise),
            white=(sign < SIGN) & ~found.model_error & (spare.sum(-1) >= WHITE) & (self.run > 1),
            unexplained=xp.broadcast_to(held.unexplained, sign.shape),
            sign=sign,
            misfit=median(misfit, dof > 0),
            scale=median(left.scale, dof > 0),
        )
        if self.mode == "none":
            return state._replace(trial=choose(~state.done, found, state.trial), done=~state.done)

        lost = (trusted.sum(-1) < ADRIFT * fitted.sum(-1)) | (median(misfit / left.scale, dof > 0) > LOST)
        update = update_background(left, dof, when, found.knots, self.mode, held.pooled, found.model_error)
        uniform, dominance = update.knots[:, 0], 0 * update.change
        if xp is not np or lost.any() or model.is_sparse:
            uniform, dominance = uniform_part(model, readings)
        found = found._replace(unresolved=unresolved_by(update, left, dof, model.unknowns))
        signs = Signs(update, (dof > 0).sum(-1), lost & fitted.any(-1), dominance)
        after = self._next(state, *self.discounted(found, signs, state.round == 0), uniform)
        return after if xp is np else choose(~state.done, after, state)  # the host leaves out those that are done

    def _with_noise(self, posed: Posed, hold: bool, held: Held) -> tuple[Estimate, Evidence]:
        """The noise of the frames, and their evidence under it."""
        model, seen = self.model, posed.observed
        guess, plain = nominal_noise(model, seen.readings, seen.disturbance), None
        if not is_traced(posed):
            plain = evidence(model, posed.with_noise(guess._replace(relative=0 * guess.relative)), hold, self.block)
        estimate = noise_of_frames(model, posed, hold, self.block, guess, held.dof, plain)
        fallback = Estimate(guess, np.zeros(len(guess.absolute), bool))
        estimate = choose(self.believes(estimate.level, guess, held), estimate, fallback)
        posed, factor = posed.with_noise(estimate.level), estimate.level.absolute / guess.absolute
        if plain is None:
            return estimate, evidence(model, posed, hold, self.block)
        left = plain.under(factor)
        if len(other := np.flatnonzero((estimate.level.relative > 0) | ~(abs(np.log(factor)) < np.log(SCALABLE)))):
            some = jax.tree.map(lambda leaf: leaf[other] if len(leaf) > 1 else leaf, posed)
            left = replaced_rows(left, other, evidence(model, some, hold, self.block))
        return estimate, left

    def _next(self, state: _State, found: Survey, signs: Signs, uniform: Numeric) -> _State:
        """The background to try next or, if the rounds are over, to keep."""
        first, update = state.round == 0, signs.update
        plain = found if not is_traced(first) and first.all() else choose(first, found, state.plain)
        ruling = self.ruling(signs, (found.misfit <= self.HELPED * plain.misfit) | (self.mode != "auto"))
        restart = first & ruling.restart
        settled = (update.change < SETTLED[self.model.dtype.name]) | (first & (update.level == 0))
        done = (settled & ~restart) | (state.round + 1 >= ROUNDS[self.model.dtype.name])
        knots = choose(restart, uniform[:, None], update.knots)
        trial = found._replace(knots=knots, level=update.level, unfitted=ruling.undetermined)
        return _State(choose(done & ~ruling.helped, plain, trial), plain, state.round + 1, done)
