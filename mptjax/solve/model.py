"""A rig as the solvers see it: its instrument, with the offsets, ranges, noise and volume in the same units."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mptjax._core.arrays import Numeric, Scalar, as_precision, is_traced, namespace
from mptjax._core.errors import InputError
from mptjax._runtime.memory import remembered
from mptjax.rig.instrument import MICROTESLA, Instrument
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig
from mptjax.rig.volume import Volume
from mptjax.sources.dipole import Dipole

SAFE_DOF = 5
"""With fewer spare channels than this, a wrong pose can fit well, so a good fit does not end the search."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Model(Instrument):
    """`absolute` and `relative` say how the channels' noises compare, and average one.

    `stated` holds the rig's own mean absolute (T) and relative noise, which count if `noise_known`.
    `strength` is the magnet's, if it is known. `starts` is the `Starts` of a thorough search, if not the usual one.
    """

    offset: Numeric
    limit: Numeric
    absolute: Numeric
    relative: Numeric
    stated: Numeric
    strength: Scalar | None
    volume: Volume | None
    noise_known: bool = dataclasses.field(metadata={"static": True})
    starts: Any = dataclasses.field(metadata={"static": True})

    @property
    def unknowns(self) -> int:
        """How many numbers one frame has to determine."""
        return self.source.unknowns - (self.strength is not None)

    @property
    def is_sparse(self) -> bool:
        return self.channels < self.unknowns + SAFE_DOF

    @functools.cached_property
    def traced(self) -> bool:
        return is_traced(self)

    @property
    def dtype(self) -> np.dtype:
        return self.length.dtype

    def holding(self, hold: bool) -> "Model":
        """The model for poses whose moments can only turn or, if not `hold`, are free."""
        return dataclasses.replace(self, strength=np.ones((), self.dtype) if hold else None)


def model_of(rig: Rig, dtype: np.dtype, starts: Any = None) -> Model:
    """The model of `rig`, which must be able to determine a pose."""
    return remembered(_checked, rig, dtype, starts)


def _checked(rig: Rig, dtype: np.dtype, starts: Any) -> Model:
    traced = is_traced(rig)
    instrument, noise = rig.instrument(dtype if traced else np.dtype(float)), rig.noise or Noise(1.0)
    model = Model(
        **vars(instrument),
        offset=instrument.each_slot(rig.offset / MICROTESLA),
        limit=instrument.each_slot(rig.limit / MICROTESLA),
        absolute=instrument.each_slot(_pattern(noise.absolute)),
        relative=instrument.each_slot(1.0 if noise.floor else _pattern(noise.relative)),
        stated=namespace(noise).stack([noise.absolute.mean(), noise.relative.mean()]),
        strength=None if rig.moment is None else rig.moment / instrument.moment_unit,
        volume=None if rig.volume is None else rig.volume.rescaled(instrument.origin, instrument.length),
        noise_known=rig.noise is not None and not noise.floor,
        starts=starts,
    )
    if rig.channels < model.unknowns:
        size = model.source.unknowns
        raise InputError(
            f"this rig cannot determine a pose: it has {rig.channels} channels, and a pose needs {size} "
            f"({size - 1} if the magnet's strength is given)"
        )
    if not traced:
        _check_rank(model)
    return as_precision(model, dtype, jnp if traced else np)


def _pattern(levels: Numeric) -> Numeric:
    xp, mean = namespace(levels), levels.mean()
    return xp.where(mean > 0, levels / xp.where(mean > 0, mean, 1), 1)


def _check_rank(model: Model) -> None:
    """What the sensors cannot tell of a point, they cannot be relied on to tell of any magnet."""
    if not np.ptp(model.sensors, axis=2).any():
        raise InputError("this rig cannot determine a pose: all its sensors are at one point")
    poses = np.random.default_rng(0).normal(size=(Dipole.unknowns, 8))
    _, *slopes = dataclasses.replace(model, source=Dipole()).read(poses)
    rank = np.linalg.matrix_rank(np.concatenate(slopes).reshape(len(poses), -1, 8).T, rtol=1e-9).max()
    if rank < model.unknowns:
        raise InputError(
            f"this rig cannot determine a pose: its sensors' positions and axes fix only {rank} of the "
            f"{model.unknowns} unknowns. Spread the sensors out, or vary their axes"
        )
