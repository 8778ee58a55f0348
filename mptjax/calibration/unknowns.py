"""What a calibration fits, and what is known of it beforehand."""

from typing import NamedTuple

import numpy as np

from mptjax._core.statistics import chi_square_quantile
from mptjax.rig.rig import Rig
from mptjax.sources.cylinder import CylinderMagnet

DRAWING = 0.03
"""How far a sensor may be from its drawing, as a share of the typical distance to the magnet."""
MISSTATED = 0.5
"""A stated strength this far from the fits', in its logarithm, is a slip of the pen or of a unit."""
SIZE = 0.3
"""The deviation of the logarithms of a magnet's sizes, about those that the recording showed on a first fit."""
CHANGED = 3.0
"""The sensors differ from their drawing if the chi-square of the difference is so many deviations too large."""
UNDETERMINED = 0.75
"""A value that keeps this share of its prior's spread is not determined by the data."""


class Priors(NamedTuple):
    """How far the true rig may be from its drawing, as standard deviations.

    `position` is in m (by default 3% of the typical distance to the magnet), `gain` is a share of each axis (or an
    angle), `offset` is in T, and `strength` is a share of the rig's, if it gives one.
    """

    position: float | None = None
    gain: float = 0.05
    offset: float = 1e-4
    strength: float = 0.05


class Unknowns(NamedTuple):
    """A rig's values, and the reference's `mismatch`: its marker's offset (m), then each recording's lag (s).

    `log_size` is that of a fitted cylinder. It is empty if there is none, as `mismatch` is with no reference.
    """

    positions: np.ndarray
    axes: np.ndarray
    offset: np.ndarray
    log_strength: np.ndarray
    log_size: np.ndarray
    mismatch: np.ndarray

    @classmethod
    def of(cls, rig: Rig, strength: float, log_size: np.ndarray, mismatch: np.ndarray) -> "Unknowns":
        positions, axes, offset = map(np.asarray, (rig.positions, rig.axes, rig.offset))
        return cls(positions, axes, offset, np.log([strength]), log_size, mismatch)

    @property
    def vector(self) -> np.ndarray:
        return np.concatenate([part.ravel() for part in self])

    def holding(self, vector: np.ndarray) -> "Unknowns":
        """The inverse of `vector`."""
        parts = np.split(vector, np.cumsum([part.size for part in self])[:-1])
        return Unknowns(*(part.reshape(own.shape) for part, own in zip(parts, self, strict=True)))

    def in_rig(self, rig: Rig) -> Rig:
        source = CylinderMagnet(*np.exp(self.log_size)) if self.log_size.size else rig.source
        strength = np.exp(self.log_strength[0])
        return rig.replace(positions=self.positions, axes=self.axes, offset=self.offset, moment=strength, source=source)


def prior_of(
    rig: Rig, priors: Priors, start: Unknowns, distance: float, leeway: np.ndarray
) -> tuple[Unknowns, Unknowns]:
    """The mean and the spread for the drawn `rig`, whose sensors are typically this `distance` (m) from the magnet.

    What the drawing does not give is expected at the `start`. `leeway` is the spread of the mismatch.
    """
    strength = float(np.exp(start.log_strength[0]))
    if rig.moment is not None and abs(np.log(rig.moment / strength)) <= MISSTATED:
        strength = float(rig.moment)
    spread = Unknowns(
        np.full((rig.sensors, 3), priors.position or DRAWING * distance),
        priors.gain * np.linalg.norm(rig.axes, axis=1, keepdims=True) * np.ones(3),
        np.full(rig.channels, priors.offset),
        np.array([10.0 if rig.moment is None else priors.strength]),
        np.full(start.log_size.shape, SIZE),
        leeway,
    )
    return Unknowns.of(rig, strength, start.log_size, 0 * leeway), spread


def as_drawn_if_right(rig: Rig, values: Unknowns, covariance: np.ndarray) -> Unknowns:
    """The `values`, unless they differ from the `rig`'s sensors only by chance. Then the best, given those sensors."""
    drawn = values._replace(
        positions=np.asarray(rig.positions), axes=np.asarray(rig.axes), offset=np.asarray(rig.offset)
    )
    own, errors = sum(part.size for part in drawn[:3]), np.sqrt(abs(np.diag(covariance)))
    change, correlation = ((values.vector - drawn.vector) / errors)[:own], covariance / np.outer(errors, errors)
    pull = np.linalg.solve(correlation[:own, :own], change)
    if change @ pull > chi_square_quantile(np.array(own), CHANGED):
        return values
    return drawn.holding(np.append(drawn.vector[:own], (values.vector - errors * (correlation[:, :own] @ pull))[own:]))


def scale_error(rig: Rig, covariance: np.ndarray) -> float:
    """The relative standard error of the rig's size."""
    arms = (rig.positions - rig.positions.mean(0)).ravel()
    return float(np.sqrt(abs(arms @ covariance[: len(arms), : len(arms)] @ arms)) / (arms @ arms))


def undetermined(rig: Rig, errors: Unknowns, spread: Unknowns) -> tuple[str, ...]:
    """The names of the values whose `errors` keep most of their prior's `spread`."""
    kept = errors.holding(errors.vector / spread.vector)
    groups = (
        ("position", np.arange(rig.sensors), kept.positions.max(1)),
        ("gains", rig.sensor_of_channel, kept.axes.max(1)),
        ("offsets", rig.sensor_of_channel, kept.offset),
    )
    return tuple(
        f"{rig.names[s]} {what}" for what, sensor, share in groups for s in np.unique(sensor[share > UNDETERMINED])
    )
