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
from mptjax.sources.source import Source

SAFE_DOF = 5
"""With fewer spare channels than this, a wrong pose can fit well, so a good fit does not end the search."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Model(Instrument):
    """`absolute` and `relative` say how the channels' noises compare, and average one.

    `stated` holds the rig's own mean absolute (T) and relative noise, which count if `noise_known`.
    `strength` is the magnet's, if it is known. Several `magnets` are always sought with their strengths free.
    `starts` is the `Starts` of a thorough search, if not the usual one.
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
    magnets: int = dataclasses.field(metadata={"static": True})

    @property
    def unknowns(self) -> int:
        """How many numbers one frame has to determine."""
        return self.magnets * (self.source.unknowns - (self.strength is not None))

    @property
    def is_sparse(self) -> bool:
        return self.channels < self.unknowns + SAFE_DOF

    @property
    def most_magnets(self) -> int:
        """How many these channels can determine."""
        return max(1, (self.channels - SAFE_DOF) // self.source.unknowns)

    @property
    def alone(self) -> "Model":
        """The model of one of the magnets."""
        return self if self.magnets == 1 else dataclasses.replace(self, magnets=1)

    @functools.cached_property
    def traced(self) -> bool:
        return is_traced(self)

    @property
    def dtype(self) -> np.dtype:
        return self.length.dtype

    def for_each_magnet(self, values: Numeric) -> Numeric:
        """`values` (recordings, ·) repeated for the magnets of each."""
        return values if self.magnets == 1 else values.repeat(self.magnets, 0)

    def holding(self, hold: bool) -> "Model":
        """The model for poses whose moments can only turn or, if not `hold`, are free."""
        return dataclasses.replace(self, strength=np.ones((), self.dtype) if hold else None)


def channels_needed(rig: Rig) -> int:
    """For poses of unknown strength."""
    magnets = rig.magnets or 1
    return magnets * Source.unknowns + SAFE_DOF * (magnets > 1)


def model_of(rig: Rig, dtype: np.dtype, starts: Any = None) -> Model:
    """The model of `rig`, which must be able to determine a pose."""
    return remembered(_checked, rig, dtype, starts)


def _checked(rig: Rig, dtype: np.dtype, starts: Any) -> Model:
    traced, magnets = is_traced(rig), rig.magnets or 1
    instrument, noise = rig.instrument(dtype if traced else np.dtype(float)), rig.noise or Noise(1.0)
    model = Model(
        **vars(instrument),
        offset=instrument.each_slot(rig.offset / MICROTESLA),
        limit=instrument.each_slot(rig.limit / MICROTESLA),
        absolute=instrument.each_slot(_pattern(noise.absolute)),
        relative=instrument.each_slot(1.0 if noise.floor else _pattern(noise.relative)),
        stated=namespace(noise).stack([noise.absolute.mean(), noise.relative.mean()]),
        strength=None if rig.moment is None or magnets > 1 else rig.moment / instrument.moment_unit,
        volume=None if rig.volume is None else rig.volume.rescaled(instrument.origin, instrument.length),
        noise_known=rig.noise is not None and not noise.floor,
        starts=starts,
        magnets=magnets,
    )
    if magnets > model.most_magnets:
        raise InputError(
            f"this rig's {rig.channels} channels can determine at most {model.most_magnets} of the {magnets} magnets: "
            f"each has {model.source.unknowns} unknowns, and {SAFE_DOF} channels must be spare to tell a wrong answer"
        )
    if rig.channels < model.unknowns:
        size = model.source.unknowns
        raise InputError(
            f"this rig cannot determine a pose: it has {rig.channels} channels, and a pose needs {size} "
            f"({size - 1} if the magnet's strength is given)"
        )
    if not traced:
        _check_rank(model.alone)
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
