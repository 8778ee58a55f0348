"""Fields that differ from channel to channel: sensors' offsets, a fixed magnet or steel nearby, and their drift."""

from typing import Self

import equinox as eqx
import numpy as np

from mptjax._core.arrays import Numeric
from mptjax._core.wording import in_units
from mptjax.conditions.clock import When
from mptjax.conditions.disturbances.disturbance import Sought
from mptjax.conditions.scene import MOST_UNKNOWNS, Scene
from mptjax.conditions.term import Term
from mptjax.results import Finding
from mptjax.solve.model import Model

HIGHEST_ORDER = 4
"""Faster changes of each channel by itself cannot be told from an error of the model that follows the magnet."""


class Offsets(Sought):
    """One value for each channel, times the Legendre polynomial of this `order` over the recording."""

    order: int = eqx.field(static=True)

    @property
    def is_steady(self) -> bool:
        return self.order == 0

    def basis(self, when: When) -> Numeric:
        x = 2 * when.share[..., None] - 1
        before, value = 0 * x, 1 + 0 * x
        for n in range(self.order):
            before, value = value, ((2 * n + 1) * x * value - n * before) / (n + 1)
        return value

    def patterns(self, model: Model) -> Numeric:
        return np.eye(model.channels, dtype=model.dtype)

    @classmethod
    def proposals(cls, scene: Scene, fitted: list[Term]) -> list[Self]:
        model, taken = scene.model, {term.order for term in fitted if isinstance(term, cls)}
        orders = [order for order in range(min(max(taken, default=0) + 2, HIGHEST_ORDER) + 1) if order not in taken]
        zeros = np.zeros((1, 1, model.channels), model.dtype)
        return [cls(zeros, order) for order in orders if model.channels <= MOST_UNKNOWNS]

    def finding(self, scene: Scene, timed: bool) -> Finding:
        size = float(np.sqrt(np.mean(np.square(self.coefficients, dtype=float))))
        if self.order:
            return Finding("offset drift", f"offsets that drift by about {in_units(2 * size, 'T')}, removed")
        return Finding(
            "offsets", f"fixed fields or offsets of about {in_units(size, 'T')} that differ by channel, removed"
        )
