"""What the estimators share: users' arrays in as a batch of recordings, and results out in the users' shape."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from mptjax._core.arrays import Numeric, is_traced, namespace, working_dtype
from mptjax._runtime.blocks import block_size
from mptjax.conditions.clock import When
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.disturbances.background import Background
from mptjax.results import Fit, Status, flag
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig, checked_readings
from mptjax.solve.model import Model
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

    def on_host(self) -> "Job":
        """The job with concrete readings in NumPy and in the model's precision, for work that reads them often."""
        return self if is_traced(self.readings) else self._replace(readings=np.asarray(self.readings, self.model.dtype))

    def shaped(self, fields: Any) -> Any:
        """Leaves (recordings, frames, ·) in the user's shape."""
        return jax.tree.map(lambda leaf: leaf.reshape(self.shape + leaf.shape[2:]), fields)

    def as_fit(self, conditions: Conditions, rows: Rows) -> Fit:
        status = rows.status | flag(conditions.unfitted[:, None], Status.POOR_FIT)
        fields = self.shaped((rows.position, rows.moment, rows.covariance, rows.chi_square, rows.dof, status))
        return Fit(*fields, **self.findings(conditions))

    def findings(self, conditions: Conditions) -> dict[str, Any]:
        """The fields of a result that tell of the recording as a whole."""
        batch, (recordings, frames, _) = self.shape[:-1], self.readings.shape
        background = None
        for term in conditions.disturbances:
            if isinstance(term, Background) and self.rig.background != "none":
                field = term.amplitudes(When.each_frame(1 if term.is_steady else frames))
                background = self.shaped(namespace(field).broadcast_to(field, (recordings, frames, 3)))
        unfitted = conditions.unfitted.reshape(batch).copy()
        noise, faults = self._noise(conditions), conditions.faults
        return {"noise": noise, "background": background, "unfitted_background": unfitted, "faults": faults}

    def _noise(self, conditions: Conditions) -> Noise | None:
        """The rig's own if that was used, or else levels that broadcast against the readings."""
        model, noise, batch = self.model, self.rig.noise, self.shape[:-1]
        absolute, relative = (level.reshape((*batch, 1, 1) if batch else ()) for level in conditions.noise[:2])
        if model.noise_known and (
            is_traced(model, absolute) or ((absolute == model.stated[0]) & (relative == model.stated[1])).all()
        ):
            return noise
        if noise is not None and noise.absolute.ndim:
            absolute = absolute * model.unslotted(model.absolute)[:, 0]
        return jax.tree.unflatten(jax.tree.structure(Noise()), [absolute, relative])
