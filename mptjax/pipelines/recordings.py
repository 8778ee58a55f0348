"""What the estimators share: users' arrays in as a batch of recordings, and results out in the users' shape."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from mptjax._core.arrays import Numeric, is_traced, namespace, working_dtype
from mptjax._core.backend import on_cpu
from mptjax._runtime.blocks import block_size
from mptjax._runtime.devices import on_host
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.disturbances.background import Background
from mptjax.conditions.lag import fit_along_path
from mptjax.results import Fit, Status, flag
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig, checked_readings
from mptjax.solve.fit import fit_recordings
from mptjax.solve.frames import Observed
from mptjax.solve.model import Model
from mptjax.solve.several.layout import separated
from mptjax.solve.verdict import Rows
from mptjax.sparse.pair import solver_model


class Job(NamedTuple):
    """`readings` (recordings, frames, channels), the `shape` of the user's frames, and a kernel's `block` size."""

    rig: Rig
    model: Model
    readings: Numeric
    shape: tuple[int, ...]
    block: int

    @classmethod
    def of(cls, rig: Rig, readings: Any) -> "Job":
        array = checked_readings(rig, readings)
        shape, model = array.shape[:-1], solver_model(rig, working_dtype(array))
        recordings = array.reshape(-1, *(shape[-1:] or (1,)), rig.channels)
        return cls(rig, model, recordings, shape, block_size(math.prod(shape), rig.channels))

    def converted(self) -> "Job":
        """The job with readings on the host in NumPy and in the model's precision, for work that reads them often."""
        return self._replace(readings=np.asarray(self.readings, self.model.dtype)) if on_host(self.readings) else self

    def uploaded(self) -> "Job":
        """The job with its readings on their way to the accelerator, if there is one, where all later steps stay."""
        return self if on_cpu() or is_traced(self.readings) else self._replace(readings=jax.device_put(self.readings))

    def shaped(self, fields: Any) -> Any:
        """Leaves (recordings, frames, ·) in the user's shape."""
        return jax.tree.map(lambda leaf: leaf.reshape(self.shape + leaf.shape[2:]), fields)

    def by_magnet(self, fields: Any) -> Any:
        """Leaves (recordings × magnets, frames, ·) in the user's shape, where counted magnets have an axis."""
        magnets = () if self.rig.magnets is None else (self.rig.magnets,)
        return self._replace(shape=self.shape[:-1] + magnets + self.shape[-1:]).shaped(fields)

    def fitted(self, conditions: Conditions) -> tuple[Observed, Rows]:
        """The frames under these conditions, and the fit of each magnet in each: (recordings × magnets, frames)."""
        observed = conditions.observed(self.model, self.readings)
        if conditions.delay is None:
            return observed, separated(fit_recordings(self.model, observed, self.block))
        observed, rows = fit_along_path(self.model, observed, conditions.when(), conditions.delay, self.block)
        return observed, separated(rows)

    def as_fit(self, conditions: Conditions, rows: Rows) -> Fit:
        status = self.flagged(conditions, rows.status)
        fields = self.by_magnet((rows.position, rows.moment, rows.covariance, rows.chi_square, rows.dof, status))
        return Fit(*fields, **self.findings(conditions))

    def flagged(self, conditions: Conditions, status: Numeric) -> Numeric:
        """`status` (recordings × magnets, frames), with the flags that the conditions give."""
        each = self.model.for_each_magnet
        status = status | flag(each(conditions.unfitted | conditions.unexplained)[:, None], Status.POOR_FIT)
        if conditions.repeated is None:
            return status
        starved = each(conditions.repeated) & (status & (Status.TOO_FEW_CHANNELS | Status.INTERPOLATED).value > 0)
        return status & ~flag(starved, Status.TOO_FEW_CHANNELS) | flag(starved, Status.REPEATED)

    def findings(self, conditions: Conditions) -> dict[str, Any]:
        """The fields of a result that tell of the recording as a whole."""
        batch, (recordings, frames, _) = self.shape[:-1], self.readings.shape
        background = None
        for term in conditions.disturbances:
            if isinstance(term, Background) and self.rig.background != "none":
                field = term.coefficients if term.is_steady else term.amplitudes(conditions.when())
                shape = (recordings * self.model.magnets, frames, 3)
                background = self.by_magnet(namespace(field).broadcast_to(self.model.for_each_magnet(field), shape))
        unfitted = conditions.unfitted.reshape(batch).copy()
        found = {"faults": conditions.faults, "findings": conditions.findings, "unfitted_background": unfitted}
        return {"noise": self._noise(conditions), "background": background, "magnets": self.rig.magnets} | found

    def _noise(self, conditions: Conditions) -> Noise | None:
        """The rig's own if that was used, or else levels that broadcast against the readings."""
        model, noise, batch = self.model, self.rig.noise, self.shape[:-1]
        absolute, relative = (level.reshape((*batch, 1, 1) if batch else ()) for level in conditions.noise[:2])
        if model.noise_known and (
            model.traced or is_traced(absolute) or ((absolute == model.stated[0]) & (relative == model.stated[1])).all()
        ):
            return noise
        if noise is not None and noise.absolute.ndim:
            absolute = absolute * model.unslotted(model.absolute)[:, 0]
        return jax.tree.unflatten(jax.tree.structure(Noise()), [absolute, relative])
