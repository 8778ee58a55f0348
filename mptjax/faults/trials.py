"""Fits with some sensors left out, and what such fits predict for those sensors."""

from typing import NamedTuple

import numpy as np

from mptjax.physics.dipole import MU0_OVER_4PI, response
from mptjax.results import Status
from mptjax.rig.noise import noise_variance
from mptjax.rig.rig import Rig
from mptjax.solve.fit import fit_recordings
from mptjax.solve.model import MICROTESLA, Conditions, Model
from mptjax.solve.verdict import Rows

FEWEST_SPARE = 3
"""The spare channels that must remain for the rest of a rig to vouch for itself."""
FAR = 7.0
"""A reading this many deviations from its prediction, and `GROSS` of its sensor's field, is far off."""
GROSS = 0.05


class Prediction(NamedTuple):
    """Each (frames, channels): the `readings` that a fit expects, its `signal`, and the `limit` of a residual."""

    readings: np.ndarray
    signal: np.ndarray
    limit: np.ndarray


class Bench(NamedTuple):
    """One recording's frames (frames, channels) with their conditions (1, frames or 1, 3), ready for trial fits."""

    rig: Rig
    model: Model
    readings: np.ndarray
    conditions: Conditions
    block: int

    def frames(self, index: np.ndarray) -> "Bench":
        conditions = Conditions(*(a[:, index] if a.shape[1] > 1 else a for a in self.conditions))
        return self._replace(readings=self.readings[index], conditions=conditions)

    def fit(self, omitted: np.ndarray) -> Rows:
        """Quick fits, (trials, frames, ·), without the channels `omitted` (trials, frames or 1, channels)."""
        return fit_recordings(
            self.model, np.where(omitted, np.nan, self.readings), self.conditions, self.block, thorough=False
        )

    def of_sensors(self, sensors: np.ndarray) -> np.ndarray:
        """For each sensor, a mask (1, channels) of its channels."""
        return self.rig.sensor_of_channel == np.reshape(sensors, (-1, 1, 1))

    def predict(self, fit: Rows) -> Prediction:
        rig, model = self.rig, self.model
        axes = np.asarray(rig.axes)
        offset = np.asarray(rig.positions)[rig.sensor_of_channel].T[:, None] - fit.position.T[..., None]
        signal, *slopes = response(offset, MU0_OVER_4PI * fit.moment.T[..., None].astype(float), axes.T[:, None])
        jacobian = np.concatenate([slopes[0], MU0_OVER_4PI * slopes[1]]).transpose(1, 2, 0)
        readings = signal + np.asarray(rig.offset) + self.conditions.background[0] @ axes.T
        absolute, relative = (
            self.conditions.noise[0, 0, i] * model.unslotted(a)[:, 0]
            for i, a in enumerate((model.absolute, model.relative))
        )
        variance = noise_variance(absolute * MICROTESLA, relative, readings if model.noise_known else signal) + np.sum(
            jacobian @ fit.covariance * jacobian, -1
        )
        return Prediction(readings, signal, np.maximum(FAR * np.sqrt(abs(variance)), GROSS * rig.sensor_sizes(signal)))

    def far_off(self, sensors: np.ndarray) -> np.ndarray:
        """The readings, (frames, channels), whose absence mends a frame that fits poorly. Only `sensors` are tried."""
        found = np.zeros(self.readings.shape, bool)
        poor = np.flatnonzero(self.fit(np.zeros((1, 1, 1), bool)).status[0] & Status.POOR_FIT.value)
        omitted = self.of_sensors(sensors)
        for index in np.array_split(poor, 1 + len(poor) * omitted.size // (1 << 21)) if len(poor) else ():
            part = self.frames(index)
            fits = part.fit(omitted)
            sound = (fits.status & ~Status.OUTSIDE_VOLUME.value == 0) & (fits.dof >= FEWEST_SPARE)
            best = np.where(sound, fits.chi_square / np.maximum(fits.dof, 1), np.inf).argmin(0), np.arange(len(index))
            expected = part.predict(Rows(*(field[best] for field in fits)))
            found[index] = (
                (abs(part.readings - expected.readings) > expected.limit) & omitted[best[0], 0] & sound[best][:, None]
            )
        return found
