"""A user's own motion."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from mptjax._core.arrays import Numeric, unit
from mptjax.rig.callables import expect_shapes, expected_result
from mptjax.simulation.motion import Flight


def along(path: Callable[[Array], Any], times: Numeric) -> Flight:
    """The state on `path` at each of `times` (s), whose shape leads."""
    flat = jnp.asarray(times, float).ravel()

    def pose(time: Array) -> list[Array]:
        return [jnp.asarray(part, flat.dtype) for part in path(time)]

    def state(time: Array) -> Flight:
        (position, moment), (velocity, change) = jax.jvp(pose, (time,), (jnp.ones_like(time),))
        direction, turning = jax.jvp(unit, (moment,), (change,))
        return Flight(position, direction, velocity, jnp.cross(direction, turning))

    wanted = "the path must map one time to a position and a direction, each of shape (3,)"
    expect_shapes(pose, (flat[0],), wanted, lambda shapes: shapes == [(3,), (3,)])
    wanted = "the path must have a forward-mode derivative by the time (a diffrax solve needs ForwardMode)"
    states = expected_result(lambda: jax.vmap(state)(flat), wanted, lambda _: True)
    return Flight(*(a.reshape(*times.shape, 3) for a in states))
