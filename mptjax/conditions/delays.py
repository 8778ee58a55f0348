"""Sensors, or the channels of each, that are read in turn."""

import dataclasses
from typing import Self

import equinox as eqx
import numpy as np

from mptjax._core.wording import in_units
from mptjax.conditions.scene import MOST_UNKNOWNS, Scene, Step
from mptjax.conditions.term import Term
from mptjax.results import Finding


class Delays(Term):
    """Each channel's delay in `seconds`: its sensor's or, if `within`, its own beyond that.

    They average zero, because a common delay only moves the whole path in time, which no reading shows.
    """

    seconds: np.ndarray
    within: bool = eqx.field(static=True)

    @classmethod
    def proposals(cls, scene: Scene, fitted: list[Term]) -> list[Self]:
        model, taken = scene.model, {term.within for term in fitted if isinstance(term, cls)}
        kinds = {False, max(model.counts) > 1} - taken if model.channels <= MOST_UNKNOWNS else set()
        return [cls(np.zeros(model.channels), within) for within in sorted(kinds)]

    def refitted(self, scene: Scene) -> tuple[Self, Step]:
        counts = np.array(scene.model.counts)
        sensors = np.repeat(np.eye(len(counts)), counts, 1)
        patterns = np.eye(counts.sum()) - (sensors.T / counts) @ sensors
        if not self.within:
            patterns = sensors - sensors.mean(1, keepdims=True)
        values = np.linalg.lstsq(patterns.T, self.seconds)[0]
        step = scene.fitted(scene.rates[..., None], patterns, values[None])
        return dataclasses.replace(self, seconds=step.values[0] @ patterns), step

    def finding(self, scene: Scene, timed: bool) -> Finding:
        span = in_units(float(np.ptp(self.seconds)), "s") if timed else f"{np.ptp(self.seconds):.2g} of a frame"
        return Finding("delays", f"{'axes' if self.within else 'sensors'} read in turn, over {span}; allowed for")
