"""Sensors that are not linear, and all bend alike, as they do towards the end of their range."""

from typing import ClassVar

import numpy as np

from mptjax._core.arrays import Numeric, namespace
from mptjax._core.wording import in_units
from mptjax.conditions.scene import Scene, Step
from mptjax.conditions.term import Term
from mptjax.results import Finding
from mptjax.rig.instrument import MICROTESLA

POWERS = np.array([2, 3, 4])
"""Those of the reading's size that make the relative error. The first alone serves until the data ask for more."""
SHOWN = 4.0
"""How many standard errors of itself each must be. Only the few frames beside a sensor show it, and faintly."""
ABSURD = 1.0
"""Coefficients that add up to this much are no sensor's."""
DOUBT = 0.1
"""The share of the correction that stays in doubt, as a few powers only come close to a sensor's curve."""


class Bend(Term):
    """A reading y is too large by y · Σ `coefficients` · (|y|/`largest`)^power, and by as much in proportion beyond.

    Both leaves have a leading axis of recordings. The poses absorb most of it, unless their strength is held.
    """

    coefficients: Numeric
    largest: Numeric
    needs_one_strength: ClassVar[bool] = True

    def readings(self, readings: Numeric) -> Numeric:
        """What it adds (T) to `readings` (recordings, frames, channels)."""
        xp = namespace(self, readings)
        readings = xp.where(xp.isfinite(readings), readings, 0)
        size = xp.minimum(xp.abs(readings) / xp.maximum(self.largest, 1e-30)[:, None, None], 1)
        a, b, c = self.coefficients.T[..., None, None]
        return readings * size * size * (a + size * (b + size * c))

    def doubt(self, fields: np.ndarray) -> np.ndarray:
        """The relative error that may be left at these `fields` (T) of the first recording."""
        return DOUBT * abs(np.asarray(self.readings(fields[None, None]))[0, 0]) / fields

    @classmethod
    def proposals(cls, scene: Scene, fitted: list[Term]) -> list[Term]:
        readings, dtype = scene.posed.observed.readings[0, scene.dof > 0], scene.model.dtype
        largest = np.max(np.abs(readings), where=scene.weights[scene.dof > 0] > 0, initial=0)
        new = cls(np.zeros((1, len(POWERS)), dtype), np.full(1, largest, dtype))
        return [] if any(isinstance(term, cls) for term in fitted) else [new]

    def refitted(self, scene: Scene) -> tuple["Bend", Step]:
        # Without their noise, which would otherwise seem to explain itself.
        noise = np.divide(scene.residual, scene.weights, where=scene.weights > 0, out=0 * scene.residual)
        readings = np.where(scene.weights > 0, scene.posed.observed.readings[0] - MICROTESLA * noise, 0)
        size = np.minimum(abs(readings) / self.largest[0], 1)
        # The strength comes first, so that each power counts only for what those before it leave.
        rows = [scene.signal, readings * size * size / MICROTESLA]
        rows += [rows[1] * size, rows[1] * size * size]
        columns, patterns = np.stack(rows, 1).mT, np.ones((1, readings.shape[1]))
        matrix, _, scores = scene.equations(columns, patterns)
        lower, now = np.linalg.cholesky(matrix + np.eye(len(matrix))), np.append(0, self.coefficients[0])
        parts = lower.T @ now + np.linalg.solve(lower, scores)
        parts[2:] *= np.logical_or.accumulate(abs(parts[:1:-1]) > SHOWN)[::-1]
        values = np.linalg.solve(lower.T, parts)
        rest, gain = scene.less(columns @ (values - now)), float(parts[1:] @ parts[1:])
        # So few stretches see it that their scatter is only worth asking where the residuals are known to be slow.
        inflation = rest.inflation(columns, patterns, np.linalg.inv(lower.T), len(lower)) if rest.is_slow else 1.0
        change = float(np.sum((parts - lower.T @ now)[1:] ** 2))
        step = Step(
            values[1:],
            columns[..., 1:] @ (values - now)[1:],
            gain,
            change / inflation,
            gain / inflation / SHOWN**2 * (abs(values[1:]).sum() < ABSURD),
            0.0,
        )
        return type(self)(values[None, 1:].astype(self.largest.dtype), self.largest), step

    def finding(self, scene: Scene, timed: bool) -> Finding:
        size, at = 100 * float(self.coefficients.sum()), in_units(float(self.largest[0]), "T")
        return Finding("non-linear", f"sensors that are not linear, by {size:+.2g}% at {at}; corrected")
