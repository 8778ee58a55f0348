"""What a layout is judged by."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric
from mptjax._core.errors import InputError
from mptjax._core.lanes import position_variance, sweep_with_determinant
from mptjax.design.velocity import velocity_variance
from mptjax.rig.callables import expect_shapes
from mptjax.rig.rig import Rig
from mptjax.uncertainty.information import Channels, covariance, orientation_variance

WORST_SHARE = 0.05


class Pool(NamedTuple):
    """Batches of `poses` about `origin`, a random key for each, and the `kicks` of `velocity_variance`."""

    poses: Float[Array, "*batches pose lanes"]
    keys: Array
    origin: Numeric
    kicks: Numeric | None

    def batch(self, index: Any) -> "Pool":
        return self._replace(poses=self.poses[index], keys=self.keys[index])


def _bounds(rig: Rig, batch: Pool, known_strength: bool = False, kept: Any = None) -> tuple[Array, Array]:
    """The bound (6, 6, poses) from the sensors that are `kept`, and the moments (3, poses)."""
    instrument = rig.instrument(batch.poses.dtype)
    position, moment = batch.poses[:3] - instrument.origin[:, None], batch.poses[3:]
    channels = Channels.of(rig, instrument)
    if kept is not None:
        channels = channels._replace(range=jnp.where(kept[:, None], channels.range, 0))  # as if always clipped
    return covariance(instrument, channels, position, moment, known_strength, rig.magnets or 1), moment


class Objective(NamedTuple):
    """`terms` maps a rig and a batch to arrays with the samples last, and `value` maps those to a number to lower.

    It may give a positive number for each of several cases, of which the worst counts.
    `score` turns that into what is reported, in `unit`. A batch takes about `cost` times the usual work, so that many
    times fewer are used. A `bounded` objective rests on the error bound, a `moving` one on simulated motion, and a
    `spare` one must do without any one sensor. `check` refuses a user's function of the wrong shape.
    """

    value: Callable[..., Array]
    score: Callable[[float], float]
    unit: str
    terms: Callable[[Rig, Pool], tuple[Array, ...]] = _bounds
    cost: int = 1
    bounded: bool = True
    moving: bool = False
    spare: bool = False
    check: Callable[[Rig, Pool], Any] = lambda rig, pool: None

    def suited_to(self, rig: Rig) -> "Objective":
        """With the `cost` for this rig. Losing each of up to 15 sensors gets full batches: the gain needs them."""
        cost = max(1, rig.sensors // 8) if self.spare else self.cost
        return self._replace(cost=cost * (rig.magnets or 1) ** 2) if self.bounded else self

    def channels(self, rig: Rig) -> int:
        """How many are sure to be there."""
        return rig.channels - self.spare * max(rig.counts)


def _without_each(rig: Rig, batch: Pool) -> tuple[Array]:
    without = jax.vmap(lambda kept: position_variance(_bounds(rig, batch, kept=kept)[0]))
    return (without(~np.eye(rig.sensors, dtype=bool)),)


def _velocities(rig: Rig, batch: Pool) -> tuple[Array]:
    assert batch.kicks is not None
    return (velocity_variance(*_bounds(rig, batch, known_strength=True), batch.kicks),)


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
    "lost-sensor": Objective(lambda each: each.mean(-1), _root, "m", _without_each, spare=True),
    "velocity": Objective(jnp.mean, _root, "m/s", _velocities, cost=8, moving=True),
}
OWN_COST = 8
"""Taken for a function of a rig and a key, which commonly draws about a thousand poses or frames."""


def _of_covariances(function: Callable[[Array], Array]) -> Objective:
    def check(rig: Rig, pool: Pool) -> None:
        given = jax.ShapeDtypeStruct((pool.poses.shape[-1], *[pool.poses.shape[-2]] * 2), pool.poses.dtype)
        wanted = f"the objective must map covariances {given.shape} to real numbers of shape () or ({len(given)}, ...)"
        expect_shapes(function, (given,), wanted, lambda shape: isinstance(shape, tuple))

    return Objective(lambda bound, moment: jnp.mean(function(bound.transpose(2, 0, 1))), float, "", check=check)


def _of_rig_and_key(function: Callable[[Rig, Array], Array]) -> Objective:
    def own(rig: Rig, batch: Pool) -> Array:
        return function(rig.replace(positions=rig.positions + batch.origin), batch.keys)

    def check(rig: Rig, pool: Pool) -> None:
        wanted = "the objective must map a rig and a key to one real number, of shape ()"
        expect_shapes(own, (rig, pool.batch(0)), wanted, lambda shape: shape == ())

    return Objective(jnp.mean, float, "", lambda *a: (jnp.reshape(own(*a), 1),), OWN_COST, bounded=False, check=check)


def _takes_a_rig(function: Callable[..., Any]) -> bool:
    """Whether it needs two arguments, or calls its first `rig`."""
    try:
        return "rig" in inspect.signature(function).bind(None).arguments
    except TypeError:
        return True
    except ValueError:  # it has no signature
        return False


def objective_of(choice: Any) -> Objective:
    """A named objective, or the user's function of the covariances (poses, 6, 6), or of a rig and a key."""
    if callable(choice):
        return _of_rig_and_key(choice) if _takes_a_rig(choice) else _of_covariances(choice)
    if not isinstance(choice, str) or choice not in OBJECTIVES:
        raise InputError(f"unknown objective {choice!r}; choose from {', '.join(OBJECTIVES)}, or pass a function")
    return OBJECTIVES[choice]
