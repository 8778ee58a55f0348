"""Surveying a rig with no spare channel. The magnet's constant strength leaves one residual a frame."""

import dataclasses
from typing import ClassVar

from mptjax._core.arrays import Numeric, namespace, norm, unit
from mptjax._core.statistics import median
from mptjax.conditions.sampling import Recordings, third_differences
from mptjax.conditions.survey import FEWEST, RESTLESS, Held, Ruling, Signs, Survey, Surveyor
from mptjax.solve.frames import NoiseLevel
from mptjax.solve.model import Model
from mptjax.solve.verdict import Rows

CREDIBLE = 15.0
"""Strengths that scatter by this many times the guessed noise, far more than any sensor's, are of different magnets."""
SCATTER = 0.3
"""Six readings of mere noise fit a pose too, but the logarithms of its strengths lie this far from their median."""
SWAMPED = 6.0
"""Two sensors read a uniform field as a magnet at rest half-way between them, and fit that well. Such a field is
certain once it is this many times the rest of the readings.
"""
MOTION = 2000.0
"""Only the magnet's moving about fixes a background, and then its blur times the frames stays under this."""
DEGENERATE = 4.0
"""The factor on the variance that a background's error leaves. The strength shifts with it, and moves every pose."""
ROUGHNESS, FAIR_MODEL = 3.0, 0.01
"""A disturbance is left if the misfit is this many times the readings' own roughness, and this share of them."""


def surveyor_for(model: Model, mode: str, block: int, path: bool) -> Surveyor:
    """The surveyor of any rig."""
    if model.channels > model.source.unknowns:
        return Surveyor(model, mode, block, path)
    return (_ThinSurveyor if mode == "auto" else _PoolingSurveyor)(model, mode, block, path)


@dataclasses.dataclass(frozen=True)
class _PoolingSurveyor(Surveyor):
    """Holds all frames to one strength. Their weights then change with the background, which slows the rounds."""

    CONVERGED: ClassVar[int] = 32

    @property
    def run(self) -> int:
        return 1

    def held(self, fits: Rows, counted: Numeric, strength: Numeric) -> Held:
        if self.model.strength is not None or counted.shape[1] <= FEWEST:
            return super().held(fits, counted, strength)
        xp = namespace(fits, strength)
        scatter = median(xp.abs(xp.log(norm(fits.moment) / strength[:, None])), counted)
        moment = strength[:, None, None] * unit(fits.moment)
        return Held(moment, counted * (fits.dof + 1), True, (scatter > SCATTER) & (self.model.volume is not None))

    def believes(self, estimate: NoiseLevel, guess: NoiseLevel, held: Held) -> Numeric:
        plausible = (estimate.absolute < CREDIBLE * guess.absolute) & (estimate.relative < CREDIBLE * guess.relative)
        return super().believes(estimate, guess, held) & (plausible | (not held.pooled))


@dataclasses.dataclass(frozen=True)
class _ThinSurveyor(_PoolingSurveyor):
    """Also has to tell from that one residual whether there is a background."""

    HELPED: ClassVar[float] = 0.75

    def discounted(self, found: Survey, signs: Signs, first: Numeric) -> tuple[Survey, Signs]:
        if self.model.volume is not None:
            return found, signs
        # Nothing chooses among each frame's solutions, so their strengths tell nothing.
        update = signs.update._replace(level=signs.update.level * ~first)
        return found._replace(misfit=0 * found.misfit), signs._replace(update=update, lost=signs.lost & False)

    def ruling(self, signs: Signs, improved: Numeric) -> Ruling:
        update, certain = signs.update, signs.dominance > SWAMPED
        undetermined = (update.blur * signs.frames > MOTION) | (update.change > RESTLESS) | (update.level == 0)
        return Ruling(certain | signs.lost, certain | (improved & ~undetermined), undetermined)

    def concluded(self, found: Survey, readings: Recordings) -> Survey:
        found = found._replace(unresolved=DEGENERATE * found.unresolved)
        if readings.shape[1] <= 2 * FEWEST:
            return found
        rough = (
            namespace(self.model, readings).abs(third_differences(self.model, readings)[0]).reshape(len(readings), -1)
        )
        left = (found.misfit > ROUGHNESS * median(rough, rough > 0)) & (found.misfit > FAIR_MODEL * found.scale)
        return found._replace(unfitted=found.unfitted | left)
