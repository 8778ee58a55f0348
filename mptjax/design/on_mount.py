"""Layouts in which every sensor is free on the mount."""

from typing import Any, NamedTuple

import equinox as eqx
import numpy as np

from mptjax._core.arrays import Numeric, namespace, norm, unit
from mptjax.design.constraints import Constraints, allowed_move, constraints_of, starting_layouts
from mptjax.design.descent import Space
from mptjax.design.samples import Samples
from mptjax.design.surface import project
from mptjax.rig.rig import Rig, with_closed_source

FULL_TURN = 4.0
"""The turn (rad) of an axis that counts as much as a move across the mount."""


class Design(NamedTuple):
    """The sensors' `positions` (sensors, 3) about the origin, and the channels' unit `directions` (channels, 3)."""

    positions: Any
    directions: Any


class OnMount(Space):
    """The `limits` are about `origin`. `turning` marks the channels of the free single-axis sensors."""

    rig: Rig
    limits: Constraints
    origin: Numeric
    turning: Numeric

    @classmethod
    def of(cls, rig: Rig, samples: Samples, count: int, random: np.random.Generator) -> tuple["OnMount", list[Any]]:
        """The space, and `count` starts in it."""
        limits, origin = constraints_of(rig, samples.volume, samples.strength), samples.descent.origin
        limits, positions = starting_layouts(limits, rig.positions, count, random)
        turning = (np.equal(rig.counts, 1) & limits.free)[rig.sensor_of_channel][:, None]
        drawn = random.normal(size=(count, rig.channels, 3))
        directions = unit(np.where(turning & (np.arange(count) > 0)[:, None, None], drawn, rig.axes))
        local = limits._replace(mount=limits.mount.moved(-origin), volume=samples.volume.rescaled(origin, 1))
        starts = [Design(*pair) for pair in zip(positions - origin, directions, strict=True)]
        return cls(with_closed_source(rig), local, origin, turning), starts

    def _placed(self, rig: Rig, surface: Any, wanted: Numeric, fixed: Numeric, directions: Numeric) -> Rig:
        xp = namespace(self, wanted)
        positions = xp.where(self.limits.free[:, None], project(surface, wanted), fixed)
        axes = xp.where(self.turning, unit(directions) * norm(rig.axes)[:, None], rig.axes)
        return eqx.tree_at(lambda r: (r.positions, r.axes), rig, (positions, axes if 1 in rig.counts else rig.axes))

    def rig_at(self, state: Design) -> Rig:
        fixed = self.rig.positions - self.origin
        return self._placed(self.rig, self.limits.mount.surface, state.positions, fixed, state.directions)

    def sizes(self) -> Design:
        return Design(self.limits.size, FULL_TURN)

    def moved(self, state: Design, step: Design) -> Design:
        positions = allowed_move(self.limits, state.positions, state.positions + step.positions)
        return Design(positions, unit(state.directions + step.directions))

    def result(self, rig: Rig, state: Design) -> tuple[Rig, None]:
        assert rig.mount is not None
        wanted, directions = (np.asarray(a, float) for a in state)
        return self._placed(rig, rig.mount.surface, wanted + self.origin, rig.positions, directions), None
