"""`Conditions`: all that the solvers are told about a recording as a whole."""

import dataclasses

import jax
import numpy as np

from mptjax._core.arrays import Numeric, namespace
from mptjax._core.errors import InputError
from mptjax.conditions.bend import Bend
from mptjax.conditions.clock import When
from mptjax.conditions.disturbances.disturbance import Disturbance
from mptjax.conditions.sampling import Recordings
from mptjax.conditions.slow import Slow
from mptjax.results import Fault, Finding
from mptjax.solve.frames import NoiseLevel, Observed, trust_of
from mptjax.solve.model import Model
from mptjax.solve.verdict import UNEXPLAINED
from mptjax.sources.source import Source


# A plain dataclass, because an Equinox module would take a third of a call on one frame.
@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Conditions:
    """What `estimate_conditions` found. Every leaf has the leading axes of the recordings, and `None` means none.

    Attributes:
        noise: the channels' mean `absolute` (T) and `relative` noise, and a `tolerance` for the test of fit.
        model_error: whether the noise includes an error of the model.
        white: whether the noise has shown itself to be independent from frame to frame, and so to be no misfit.
        strength: the magnet's (A·m²), from a sample of the frames.
        strength_error: the relative error of the strength in one frame, for a path; else zero.
        unseen_bend: how far from linear, at 1 mT, the sensors may be without its showing; for a path, else zero.
        unfitted: whether a disturbance shows that the data cannot determine.
        disturbances: linear terms, each with its `coefficients` (T) and its `basis` in time.
        source: the magnet's fitted shape, in place of the rig's point.
        bend: how the sensors are not linear.
        delay: how long after its frame's time each channel is read, on the `clock`.
        slow: the error that neighbouring frames share.
        usable: (frames or 1, channels), false for the readings to leave out.
        repeated: the frames that hold nothing new.
        unexplained: whether the recording is not that of one magnet on this rig, so that no frame can be trusted.
        path_strength: the strength that a path gives, where single frames are too noisy for that; else NaN.
        tied: whether a second strength suits the recording as well.
        start: for each frame, the poses of several magnets that were hard to find; else NaN.
        clock: each frame's seconds from the first, or its number if there were no times.
        shift: what evens out each time stamp (s).
        faults, findings: why channels are left out, and what else the readings show.
    """

    noise: NoiseLevel
    model_error: Numeric
    white: Numeric
    strength: Numeric
    strength_error: Numeric
    unseen_bend: Numeric
    unfitted: Numeric
    unexplained: Numeric
    frames: int = dataclasses.field(metadata={"static": True})
    channels: int = dataclasses.field(metadata={"static": True})
    disturbances: tuple[Disturbance, ...] = ()
    source: Source | None = None
    bend: Bend | None = None
    delay: Numeric | None = None
    slow: Slow | None = None
    usable: Numeric | None = None
    repeated: Numeric | None = None
    path_strength: Numeric | None = None
    tied: Numeric | None = None
    start: Numeric | None = None
    clock: Numeric | None = None
    shift: Numeric | None = None
    faults: tuple[Fault, ...] = dataclasses.field(default=(), metadata={"static": True})
    findings: tuple[Finding, ...] = dataclasses.field(default=(), metadata={"static": True})

    def when(self, index: Numeric | None = None) -> When:
        """The frames at `index` (recordings, ·), or all of them."""
        return When.at(np.arange(self.frames)[None] if index is None else index, self.frames, self.clock)

    def observed(self, model: Model, readings: Recordings, index: Numeric | None = None) -> Observed:
        """All frames of the recordings or, with their `index`, some whose unusable readings are already NaN."""
        if index is None and self.usable is not None:
            readings = namespace(readings, self.usable).where(self.usable, readings, np.nan)
        when = None if all(term.is_steady for term in self.disturbances) else self.when(index)
        seen = observed(model, readings, self.noise, self.disturbances, when, self.source, self.bend, self.white)
        return seen if self.start is None else seen._replace(start=starts_at(self.start, index))

    def for_each_magnet(self, model: Model) -> "Conditions":
        """The conditions that hold for whole recordings, with each magnet of the `model` as a recording of its own."""
        if model.magnets == 1:
            return self
        whole = {field.name: field.default for field in dataclasses.fields(self) if field.default in (None, ())}
        return jax.tree.map(model.for_each_magnet, dataclasses.replace(self, **whole))

    def shaped(self, batch: tuple[int, ...]) -> "Conditions":
        """These conditions, whose one leading axis is that of the recordings, with these leading axes."""
        return jax.tree.map(lambda leaf: leaf.reshape(batch + leaf.shape[1:]), self)

    def for_readings(self, shape: tuple[int, ...]) -> "Conditions":
        """The inverse of `shaped`, for readings of this `shape`. One recording's conditions serve a whole batch."""
        own, (*batch, frames, channels) = self.strength.shape, shape
        steady = all(term.is_steady for term in self.disturbances) and self.clock is None and self.shift is None
        steady &= self.start is None and (self.usable is None or self.usable.shape[-2] == 1)
        if own not in ((), tuple(batch)) or channels != self.channels or not (steady or frames == self.frames):
            raise InputError(
                f"these conditions are those of readings of shape {(*own, self.frames, self.channels)}, not {shape}"
            )

        def flat(leaf: Numeric) -> Numeric:
            rest = leaf.shape[len(own) :]
            return namespace(leaf).broadcast_to(leaf, (*batch, *rest)).reshape(-1, *rest)

        return jax.tree.map(flat, self)


def starts_at(start: Numeric | None, index: Numeric | None) -> Numeric | None:
    """The starts of the frames at `index` (recordings, ·), or of all."""
    return (
        start if start is None or index is None else namespace(start, index).take_along_axis(start, index[..., None], 1)
    )


def observed(
    model: Model,
    readings: Recordings,
    noise: NoiseLevel,
    disturbances: tuple[Disturbance, ...] = (),
    when: When | None = None,
    source: Source | None = None,
    bend: Bend | None = None,
    white: Numeric | bool = False,
) -> Observed:
    """Frames with each recording's `noise`, `disturbances`, `source` and `bend`. What is steady needs no `when`."""
    total: Numeric = np.zeros((1, 1, readings.shape[-1]), model.dtype)
    for term in sorted(disturbances, key=lambda term: not term.is_steady):
        total = total + term.readings(model, When.any() if term.is_steady or when is None else when)
    if bend is not None:
        total = total + bend.readings(readings)
    source = source and jax.tree.map(lambda leaf: leaf[:, None], source)
    return Observed(readings, total, trust_of(noise, UNEXPLAINED + white), source)
