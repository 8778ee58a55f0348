"""A disturbance is a linear term: functions of time, times patterns over the channels."""

import abc
import dataclasses
from typing import Self

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Float

from mptjax._core.arrays import Numeric
from mptjax.conditions.clock import When
from mptjax.conditions.scene import Scene, Step
from mptjax.conditions.term import Term
from mptjax.rig.instrument import MICROTESLA
from mptjax.solve.model import Model


class Disturbance(eqx.Module):
    """It adds `basis` @ `coefficients` @ `patterns` to the readings. The coefficients are in tesla.

    Every leaf has a leading axis of recordings.
    """

    coefficients: Numeric

    @abc.abstractmethod
    def basis(self, when: When) -> Float[Numeric, "#recordings #frames functions"]:
        """Its functions of time."""

    @abc.abstractmethod
    def patterns(self, model: Model) -> Float[Numeric, "patterns channels"]:
        """What each channel reads of a unit of each of its parts."""

    @property
    def is_steady(self) -> bool:
        """Whether it is the same in every frame."""
        return False

    @jax.default_matmul_precision("highest")
    def amplitudes(self, when: When) -> Float[Numeric, "recordings #frames patterns"]:
        """The size (T) of each pattern in each frame."""
        return self.basis(when).astype(self.coefficients.dtype) @ self.coefficients

    @jax.default_matmul_precision("highest")
    def readings(self, model: Model, when: When) -> Float[Numeric, "recordings #frames channels"]:
        """What it adds (T) to each frame."""
        return self.amplitudes(when) @ self.patterns(model)


class Sought(Disturbance, Term):
    """A disturbance that an investigation looks for. A new kind gives its basis, patterns, proposals and finding."""

    def refitted(self, scene: Scene) -> tuple[Self, Step]:
        columns, patterns = (
            np.asarray(self.basis(scene.when), float)[0, :, None],
            np.asarray(self.patterns(scene.model), float),
        )
        step = scene.fitted(columns, patterns, np.asarray(self.coefficients[0], float) / MICROTESLA)
        return dataclasses.replace(self, coefficients=(MICROTESLA * step.values[None]).astype(scene.model.dtype)), step
