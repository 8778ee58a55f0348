"""Fits with some sensors left out, and what such fits predict for those sensors."""

from typing import NamedTuple

import jax
import numpy as np

from mptjax._core.statistics import rows_of
from mptjax.results import Status
from mptjax.rig.noise import noise_variance
from mptjax.rig.rig import Rig
from mptjax.solve.fit import fit_recordings
from mptjax.solve.frames import Observed
from mptjax.solve.model import Model
from mptjax.solve.several.layout import apart
from mptjax.solve.verdict import Rows
from mptjax.uncertainty.bounds import linearise

FEWEST_SPARE = 3
"""The spare channels that must remain for the rest of a rig to vouch for itself."""
FAR = 7.0
"""A reading this many deviations from its prediction, and `GROSS` of its sensor's field, is far off."""
GROSS = 0.05
MOST_READINGS = 1 << 21
"""How many trial readings are held at once."""


class Prediction(NamedTuple):
    """Each (frames, channels): the `readings` that a fit expects, its `signal`, and the `limit` of a residual."""

    readings: np.ndarray
    signal: np.ndarray
    limit: np.ndarray


class Bench(NamedTuple):
    """One recording's frames, whose leaves are (1, frames or 1, ·), ready for trial fits."""

    rig: Rig
    model: Model
    observed: Observed
    block: int

    @property
    def readings(self) -> np.ndarray:
        return np.asarray(self.observed.readings[0])

    def frames(self, index: np.ndarray) -> "Bench":
        return self._replace(observed=jax.tree.map(lambda a: a[:, index] if a.shape[1] > 1 else a, self.observed))

    def fit(self, omitted: np.ndarray) -> Rows:
        """Quick fits, (trials, frames, ·), without the channels `omitted` (trials, frames or 1, channels)."""
        rest = self.observed._replace(readings=np.where(omitted, np.nan, self.readings))
        return fit_recordings(self.model, rest, self.block, thorough=False)

    def of_sensors(self, sensors: np.ndarray) -> np.ndarray:
        """For each sensor, a mask (1, channels) of its channels."""
        return self.rig.sensor_of_channel == np.reshape(sensors, (-1, 1, 1))

    def predict(self, fit: Rows) -> Prediction:
        rig, model, noise = self.rig, self.model, self.observed.noise
        signal, jacobian = (
            np.asarray(a, float) for a in linearise(rig, apart(fit.position[None]), apart(fit.moment[None]))
        )
        signal, covariance = signal.sum(0), fit.covariance.reshape(len(fit.status), -1, *fit.covariance.shape[-2:])
        readings = signal + np.asarray(rig.offset) + self.observed.disturbance[0]
        absolute, relative = (
            level[0, 0] * model.unslotted(a)[:, 0]
            for level, a in zip(noise, (model.absolute, model.relative), strict=False)
        )
        variance = noise_variance(absolute, relative, readings if model.noise_known else signal)
        variance += np.sum(jacobian @ covariance.swapaxes(0, 1) * jacobian, (0, -1))
        return Prediction(readings, signal, np.maximum(FAR * np.sqrt(abs(variance)), GROSS * rig.sensor_sizes(signal)))

    def far_off(self, sensors: np.ndarray) -> np.ndarray:
        """The readings, (frames, channels), whose absence mends a frame that fits poorly. Only `sensors` are tried."""
        found = np.zeros(self.readings.shape, bool)
        poor = np.flatnonzero(self.fit(np.zeros((1, 1, 1), bool)).status[0] & Status.POOR_FIT.value)
        omitted = self.of_sensors(sensors)
        for index in np.array_split(poor, 1 + len(poor) * omitted.size // MOST_READINGS) if len(poor) else ():
            part = self.frames(index)
            fits = part.fit(omitted)
            sound = (fits.status & ~Status.OUTSIDE_VOLUME.value == 0) & (fits.dof >= FEWEST_SPARE)
            best = np.where(sound, fits.chi_square / np.maximum(fits.dof, 1), np.inf).argmin(0), np.arange(len(index))
            expected = part.predict(rows_of(fits, best))
            found[index] = (
                (abs(part.readings - expected.readings) > expected.limit) & omitted[best[0], 0] & sound[best][:, None]
            )
        return found
