"""A line in the residuals' spectrum: mains hum, a motor, or one of their harmonics."""

import dataclasses
import itertools
from typing import ClassVar

import equinox as eqx
import numpy as np
import scipy

from mptjax._core.arrays import Numeric, namespace
from mptjax._core.statistics import chi_square_quantile
from mptjax._core.wording import in_units
from mptjax.conditions.clock import When
from mptjax.conditions.disturbances.background import KNOT_PRICE, between_knots
from mptjax.conditions.disturbances.disturbance import Sought
from mptjax.conditions.scene import MOST_UNKNOWNS, Scene, Step
from mptjax.conditions.term import Term
from mptjax.results import Finding
from mptjax.rig.instrument import MICROTESLA
from mptjax.solve.model import Model

MOST_LINES = 12
FEWEST_CYCLES = 6
"""A slower wave is a drift: it cannot stand out from its surroundings in the spectrum."""
SURROUNDINGS = 15
"""How many independent frequencies on each side of a line give the level that it must stand out from."""
PROMINENT, RARE = 2.0, 5.0
"""A line is at least this many times that level, and as rare in noise as this many deviations."""
PADDING = 4
"""The spectrum is sampled this many times finer than it resolves."""
CYCLES_A_KNOT, FRAMES_A_KNOT = 8, 32
"""The fewest cycles and sampled frames between two knots of a line's envelope."""


class Hum(Sought):
    """A cosine and a sine of this `frequency` (Hz), as a `uniform` field or with a size for each channel.

    Mains and motors wander, so the `envelope` gives a relative size and a phase (rad) at evenly spaced knots.
    """

    frequency: Numeric
    envelope: Numeric
    uniform: bool = eqx.field(static=True)
    mimicked: ClassVar[bool] = False

    def basis(self, when: When) -> Numeric:
        xp, envelope = namespace(self, when), between_knots(self.envelope, when.share)
        angle = (2 * np.pi * (self.frequency[:, None] * when.seconds % 1)).astype(envelope.dtype) + envelope[..., 1]
        return envelope[..., :1] * xp.stack([xp.cos(angle), xp.sin(angle)], -1)

    def patterns(self, model: Model) -> Numeric:
        return model.channel_axes.T if self.uniform else np.eye(model.channels, dtype=model.dtype)

    @classmethod
    def proposals(cls, scene: Scene, fitted: list[Term]) -> list[Term]:
        """The strongest line as a uniform field; `refitted` gives each channel its own size if the data ask for it."""
        lines = [term for term in fitted if isinstance(term, cls)]
        frequency = _strongest_line(scene) if len(lines) < MOST_LINES else None
        if frequency is None:
            return []
        steady = np.array([[[1, 0], [1, 0]]], scene.model.dtype)
        return [cls(np.zeros((1, 2, 3), scene.model.dtype), np.array([frequency]), steady, True)]

    def refitted(self, scene: Scene) -> tuple["Hum", Step]:
        # A new line's frequency is only good for the unbroken stretch in which it was seen.
        near = scene if self.coefficients.any() else scene._replace(weights=scene.weights * _unbroken(scene)[:, None])
        line, step = Sought.refitted(self, near)
        if self.uniform and 2 * scene.model.channels <= MOST_UNKNOWNS:
            each = dataclasses.replace(
                line, coefficients=np.zeros((1, 2, scene.model.channels), line.envelope.dtype), uniform=False
            )
            each, more = Sought.refitted(each, near.less(step.effect))
            if more.evidence > 1:
                line = dataclasses.replace(
                    each, coefficients=each.coefficients + line.coefficients @ line.patterns(scene.model)
                )
                evidence, change = max(step.evidence, more.evidence), step.change + more.change
                step = more._replace(
                    effect=step.effect + more.effect, gain=step.gain + more.gain, change=change, evidence=evidence
                )
        if step.evidence < 1:
            return line, step
        followed, change = line._followed(scene.less(step.effect))
        effect = (followed.readings(scene.model, scene.when) - line.readings(scene.model, scene.when))[0] / MICROTESLA
        return followed, step._replace(effect=step.effect + effect, change=step.change + change)

    def _followed(self, scene: Scene) -> tuple["Hum", float]:
        """The line with a better envelope, on the fewest knots that will do, and the chi-square that this gains."""
        when, dtype = scene.when, self.envelope.dtype
        unit = dataclasses.replace(self, envelope=self.envelope * np.array([0, 1], dtype) + np.array([1, 0], dtype))
        turned = dataclasses.replace(unit, envelope=unit.envelope + np.array([0, np.pi / 2], dtype))
        rows = np.stack(
            [scene.unabsorbed(scene.weights * a.readings(scene.model, when)[0] / MICROTESLA) for a in (unit, turned)], 1
        )
        normal, score = rows @ rows.mT, np.einsum("fkc,fc->fk", rows, scene.residual)
        cycles = float(self.frequency[0] * np.ptp(when.seconds))
        most, best = min(cycles / CYCLES_A_KNOT, len(score) / FRAMES_A_KNOT), (-np.inf, self.envelope, 0.0)
        count = self.envelope.shape[1]
        while count == self.envelope.shape[1] or count - 1 <= most:
            matrix, target = _along_knots(np.asarray(when.share[0]), count, normal, score)
            step = np.linalg.solve(matrix + np.eye(2 * count), target)
            if (merit := step @ target - KNOT_PRICE * (count + np.log(count))) > best[0]:
                size, phase = between_knots(self.envelope, np.linspace(0, 1, count))[0].T
                moved = size + step[:count] + 1j * step[count:]
                knots = np.stack([abs(moved), np.unwrap(phase + np.angle(moved))], -1)
                best = merit, knots[None].astype(dtype), float(step @ target)
            count = 2 * count - 1
        return dataclasses.replace(self, envelope=best[1]), best[2]

    def finding(self, scene: Scene, timed: bool) -> Finding:
        (size, phase), seconds = self.envelope[0].T, float(np.ptp(scene.when.seconds))
        frequency = float(self.frequency[0] + (phase[-1] - phase[0]) / (2 * np.pi * seconds))
        sensors = 1 if self.uniform else len(scene.model.counts)
        peak = in_units(float(size.mean() * np.sqrt(np.sum(np.square(self.coefficients, dtype=float)) / sensors)), "T")
        name = f"{frequency:.4g} Hz hum of {peak}" if timed else f"hum of {peak}, at {frequency:.4g} cycles a frame"
        return Finding("hum", name + ("" if self.uniform else ", not uniform") + ", removed")


def _along_knots(share: np.ndarray, count: int, normal: np.ndarray, score: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The normal equations of two unknowns that are linear between `count` knots, from each frame's own."""
    left = np.minimum((place := share * (count - 1)).astype(int), count - 2)
    sides = ((left, 1 - place + left), (left + 1, place - left))
    matrix, target = np.zeros((2, count, 2, count)), np.zeros((2, count))
    for i, (row, part) in itertools.product(range(2), sides):
        target[i] += np.bincount(row, part * score[:, i], count)
        for j, (column, other) in itertools.product(range(2), sides):
            matrix[i, :, j] += np.bincount(row * count + column, part * other * normal[:, i, j], count**2).reshape(
                count, -1
            )
    return matrix.reshape(2 * count, -1), target.ravel()


def _unbroken(scene: Scene) -> np.ndarray:
    """The frames of the sample's longest stretch with no long gap."""
    seconds = np.asarray(scene.when.seconds[0])
    steps = np.diff(seconds, prepend=seconds[0])
    stretch = np.cumsum(steps > FRAMES_A_KNOT * np.median(steps))
    return stretch == np.bincount(stretch, scene.dof > 0).argmax()


def _strongest_line(scene: Scene) -> float | None:
    """The frequency that stands out most from its surroundings in the residuals' spectrum, if any does."""
    inside = _unbroken(scene) & (scene.dof > 0)
    seconds, residual = np.asarray(scene.when.seconds[0], float)[inside], scene.residual[inside]
    if len(seconds) < 4 * SURROUNDINGS or not (tick := np.median(np.diff(seconds))) > 0:
        return None
    places = np.round((seconds - seconds[0]) / tick).astype(int)
    even = np.zeros((residual.shape[1], places[-1] + 1), np.float32)
    even[:, places] = residual.T * np.hanning(places[-1] + 3)[places + 1]
    size = scipy.fft.next_fast_len(PADDING * even.shape[1], real=True)
    spectrum = scipy.fft.rfft(even, size).view(np.float32).reshape(len(even), -1, 2)
    power = np.einsum("cfk,cfk->f", spectrum, spectrum)
    # The higher side, so that the flank of a slow error's spectrum is no line.
    width = PADDING * SURROUNDINGS * 2
    level = scipy.ndimage.median_filter(power, width + 1, mode="mirror")
    level = np.maximum(*(np.pad(level, width // 2, "edge")[start : start + len(level)] for start in (0, width)))
    dof = 2 * np.median(scene.dof[inside])
    needed = max(PROMINENT, chi_square_quantile(dof, RARE) / chi_square_quantile(dof, 0.0))
    excess = np.where(power > needed * level, power, 0)
    excess[: PADDING * FEWEST_CYCLES] = 0
    peaks = np.flatnonzero((excess[1:-1] > power[:-2]) & (excess[1:-1] >= power[2:])) + 1
    if not len(peaks):
        return None
    before, top, after = np.log(power[(peak := peaks[excess[peaks].argmax()]) - 1 : peak + 2])
    return float((peak + (after - before) / (2 * (2 * top - before - after))) / (size * tick))
