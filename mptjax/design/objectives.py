"""What a layout is judged by. Each maps bounds (6, 6, poses) and moments (3, poses) to a number to lower."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from mptjax._core.errors import InputError
from mptjax._core.lanes import position_variance, sweep_with_determinant
from mptjax.uncertainty.information import orientation_variance

WORST_SHARE = 0.05


class Objective(NamedTuple):
    """`value` is averaged over batches of poses, and `score` turns that into what is reported, in `unit`."""

    value: Callable[[Array, Array], Array]
    score: Callable[[float], float]
    unit: str


def _worst(bound: Array, moment: Array) -> Array:
    variance = position_variance(bound)
    return lax.top_k(variance, max(1, round(WORST_SHARE * len(variance))))[0].mean()


def _log_determinant(bound: Array, moment: Array) -> Array:
    return sweep_with_determinant(1e12 * bound[:3, :3], 3)[1].mean() - 3 * jnp.log(1e12)


def _root(value: float) -> float:
    return value**0.5


OBJECTIVES = {
    "position": Objective(lambda bound, moment: position_variance(bound).mean(), _root, "m"),
    "orientation": Objective(lambda bound, moment: orientation_variance(bound, moment).mean(), _root, "rad"),
    "worst": Objective(_worst, _root, "m"),
    "logdet": Objective(_log_determinant, float, "log m^6"),
}


@functools.lru_cache(16)
def objective_of(choice: str | Callable[[Array], Array]) -> Objective:
    """A named objective, or the user's function of the covariances (poses, 6, 6)."""
    if callable(choice):
        return Objective(lambda bound, moment: jnp.mean(choice(bound.transpose(2, 0, 1))), float, "")
    if choice not in OBJECTIVES:
        raise InputError(f"unknown objective {choice!r}; choose from {', '.join(OBJECTIVES)}, or pass a function")
    return OBJECTIVES[choice]
