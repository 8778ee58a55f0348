"""A disturbance is a linear term: functions of time, times patterns over the channels."""

import abc

import equinox as eqx
import jax
from jaxtyping import Float

from mptjax._core.arrays import Numeric
from mptjax.conditions.clock import When
from mptjax.solve.model import Model


class Disturbance(eqx.Module):
    """It adds `basis` @ `coefficients` @ `patterns` to the readings. The coefficients are in tesla."""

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
        return self.coefficients.shape[-2] == 1

    @jax.default_matmul_precision("highest")
    def amplitudes(self, when: When) -> Float[Numeric, "recordings #frames patterns"]:
        """The size (T) of each pattern in each frame."""
        return (
            self.coefficients
            if self.is_steady
            else self.basis(when).astype(self.coefficients.dtype) @ self.coefficients
        )

    @jax.default_matmul_precision("highest")
    def readings(self, model: Model, when: When) -> Float[Numeric, "recordings #frames channels"]:
        """What it adds (T) to each frame."""
        return self.amplitudes(when) @ self.patterns(model)
