"""`Fit` and `Track`."""

import dataclasses
from typing import TYPE_CHECKING, Any, Self

import jax
import numpy as np

from mptjax._core.arrays import Numeric, is_traced, namespace
from mptjax._core.errors import InputError
from mptjax.results.status import STATUS_NAMES, Fault, Finding, Status
from mptjax.rig.noise import Noise

if TYPE_CHECKING:
    import pandas as pd

COLUMNS = {
    "position": ("x_m", "y_m", "z_m"),
    "moment": ("mx_Am2", "my_Am2", "mz_Am2"),
    "position_error": ("sx_m", "sy_m", "sz_m"),
    "velocity": ("vx_m_s", "vy_m_s", "vz_m_s"),
    "angular_velocity": ("wx_rad_s", "wy_rad_s", "wz_rad_s"),
}
"""The table columns that come before `chi_square` and `status`."""
LATER_COLUMNS = {
    "velocity_error": ("svx_m_s", "svy_m_s", "svz_m_s"),
    "angular_velocity_error": ("swx_rad_s", "swy_rad_s", "swz_rad_s"),
}
"""The table columns that come after them."""


# Plain dataclasses, because building an Equinox module takes a fifth of a call on one frame.
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Poses:
    """The fields that `Fit` and `Track` share. Each has shape (..., frames, ·), in SI units.

    A frame with no answer holds NaN. `covariance` is 6 × 6, position first; `chi_square` is not reduced.
    `noise` is the noise that was used, given or estimated, and `background` the uniform field (T) that was
    taken off each frame. `unfitted_background` marks a recording whose background shows but cannot be determined.
    `faults` names the channels that were left out, and `findings` says what else the recording shows.
    A field that the method cannot give honestly is `None`.
    With a number of `magnets`, the axis before the frames' is theirs.
    """

    position: Numeric
    moment: Numeric
    covariance: Numeric | None
    chi_square: Numeric | None
    dof: Numeric | None
    status: Numeric
    noise: Noise | None = dataclasses.field(default=None, kw_only=True)
    background: Numeric | None = dataclasses.field(default=None, kw_only=True)
    unfitted_background: Numeric | bool = dataclasses.field(default=False, kw_only=True)
    faults: tuple[Fault, ...] = dataclasses.field(default=(), kw_only=True, metadata={"static": True})
    findings: tuple[Finding, ...] = dataclasses.field(default=(), kw_only=True, metadata={"static": True})
    magnets: int | None = dataclasses.field(default=None, kw_only=True, metadata={"static": True})

    @property
    def ok(self) -> Numeric:
        """Whether each frame is free of flags."""
        return self.status == 0

    @property
    def position_error(self) -> Numeric | None:
        """The standard error (m) of x, y and z."""
        if self.covariance is None:
            return None
        return namespace(self.covariance).diagonal(self.covariance, axis1=-2, axis2=-1)[..., :3] ** 0.5

    def magnet(self, index: Any) -> Self:
        """The result of one of the magnets, counted from 0. An `index` (..., magnets) puts them in another order."""
        if self.magnets is None:
            raise InputError("this result has no axis of magnets; give `magnets=` to have one")
        if np.ndim(index) == 0 and not -self.magnets <= index < self.magnets:
            raise InputError(f"the magnets count from 0 to {self.magnets - 1}, got {index}")
        batch = self.status.shape[:-2]
        at = (*np.indices((*batch, *[1] * np.ndim(index)), sparse=True)[: len(batch)], index)
        fields: dict[str, Any] = {
            name: namespace(value).broadcast_to(value, self.status.shape + value.shape[self.status.ndim :])[at]
            for name, value in vars(self).items()
            if isinstance(value, Numeric) and value.ndim >= self.status.ndim
        }
        return dataclasses.replace(self, **fields, magnets=self.magnets if np.ndim(index) else None)

    def each_magnet(self) -> list[Self]:
        """One result for each magnet, which is just this one if they are not counted."""
        return [self] if self.magnets is None else [self.magnet(index) for index in range(self.magnets)]

    def flag_counts(self) -> dict[str, int]:
        """How many frames carry each flag that occurs."""
        counts = {str(bit.name): int(np.count_nonzero(np.asarray(self.status) & int(bit))) for bit in Status}
        return {name: count for name, count in counts.items() if count}

    def columns(self) -> dict[str, np.ndarray]:
        """The columns of the track file, flattened over recordings and magnets, with `status` as bits."""

        def vectors(names: dict[str, tuple[str, str, str]]) -> dict[str, np.ndarray]:
            present = ((getattr(self, field, None), labels) for field, labels in names.items())
            return {
                label: np.asarray(values).reshape(-1, 3)[:, axis]
                for values, labels in present
                if values is not None
                for axis, label in enumerate(labels)
            }

        chi_square = {} if self.chi_square is None else {"chi_square": np.ravel(self.chi_square)}
        magnet = {}
        if self.magnets is not None:
            numbers = np.arange(1, self.magnets + 1, dtype=np.int32).reshape(-1, *[1] * (self.status.ndim > 1))
            magnet["magnet"] = np.broadcast_to(numbers, self.status.shape).ravel()
        return magnet | vectors(COLUMNS) | chi_square | {"status": np.ravel(self.status)} | vectors(LATER_COLUMNS)

    def to_dataframe(self) -> "pd.DataFrame":
        """One row a frame, with the columns of the track file. A batch is indexed by recording and frame."""
        import pandas as pd

        columns: dict[str, Any] = self.columns()
        columns["status"] = pd.Categorical.from_codes(columns["status"], pd.Index(STATUS_NAMES))
        table = pd.DataFrame(columns)
        table["status"] = table["status"].cat.remove_unused_categories()
        if self.status.ndim > 1:
            shape = (int(np.prod(self.status.shape[:-1])), self.status.shape[-1])
            table.index = pd.MultiIndex.from_product([range(n) for n in shape], names=["recording", "frame"])
        return table

    def __repr__(self) -> str:
        parts = [" × ".join(f"{n:,}" for n in np.shape(self.status) or (1,)) + " frames"]
        if not is_traced(self) and hasattr(self.status, "shape"):
            parts.append(f"{np.count_nonzero(self.ok):,} ok")
            parts += [f"{count:,} {name}" for name, count in self.flag_counts().items()]
        return f"{type(self).__name__}({', '.join(parts)})"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Fit(Poses):
    """Poses found frame by frame."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class Track(Poses):
    """A trajectory: poses with `times` (s), `velocity` (m/s), `angular_velocity` (rad/s) and standard errors.

    Spin about the magnet's own axis cannot be seen, so `angular_velocity` is perpendicular to `moment`.
    """

    times: Numeric
    velocity: Numeric | None
    angular_velocity: Numeric | None
    velocity_error: Numeric | None = None
    angular_velocity_error: Numeric | None = None

    def columns(self) -> dict[str, np.ndarray]:
        return {"t_s": np.broadcast_to(self.times, self.status.shape).ravel()} | super().columns()
