"""What the investigation of a recording can find and fit."""

import abc
from typing import ClassVar

import equinox as eqx

from mptjax.conditions.scene import Scene, Step
from mptjax.results import Finding


class Term(eqx.Module):
    """Something about one recording that explains part of its residuals."""

    mimicked: ClassVar[bool] = True
    """Whether a slow error of the model can pass for a little of it."""
    is_simple: ClassVar[bool] = False
    """Whether it has so few unknowns that it could not by chance explain what errors of all the gains do."""
    needs_one_strength: ClassVar[bool] = False
    """Whether it is fitted with all frames held to one strength, where they make a path."""

    @classmethod
    @abc.abstractmethod
    def proposals(cls, scene: Scene, fitted: list["Term"]) -> list["Term"]:
        """The terms of this kind that are worth trying beside those already `fitted`, at zero size."""

    @abc.abstractmethod
    def refitted(self, scene: Scene) -> tuple["Term", Step]:
        """The term after one step on a scene from which it has been taken off."""

    @abc.abstractmethod
    def finding(self, scene: Scene, timed: bool) -> Finding:
        """What to tell the user. Unless the recording is `timed`, its seconds are frames."""
