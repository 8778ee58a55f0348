"""How large the kicks are: a steady level for the whole window, and bursts where the data show a collision.

Both are variances per unit time, (2, ·): one for the position and one for the direction. Each pass scales them by
how much harder the data pull on the kicks than the variances predict, which climbs the marginal likelihood.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mptjax._core.lanes import stored
from mptjax.smooth.path import Path, Rates, shifted

THRESHOLD = 1.7
"""A burst grows only where the pull is this many times its expected square; noise alone seldom keeps that up."""
SHARING = 0.4
"""How much the position's evidence counts for a burst in the direction, and the other way round."""
STEADY_PASSES = 2
"""The first passes only find the overall level, in long strides."""
OVERALL, LOCAL = (0.2, 10.0), (0.1, 10.0)
"""How far one pass may scale the steady level, and a burst."""
HASTE = (1.5, 1.2)
"""The powers of those factors. The plain ones approach the likelihood's top from one side, and too slowly."""
CERTAIN = 10.0
"""A kick this many times its variance under noise alone is real from the start."""
PINNED = 0.7
"""The share of a kick's variance that the data must remove for it to need no threshold."""
GEOMETRIC = 1.6
"""The mean of the square of a Gaussian vector, over its geometric mean, for two or three components."""
DORMANT = 0.02
"""The least burst, as a share of the steady level, so that one can still grow."""


class Prior(NamedTuple):
    steady: Float[Array, "2 1 lanes"]
    bursts: Float[Array, "2 frames lanes"]


def by_group(values: Float[Array, "coordinates ..."]) -> Float[Array, "2 ..."]:
    """The mean over the position's coordinates, and over the direction's."""
    return stored(jnp.stack([(values[0] + values[1] + values[2]) / 3, (values[3] + values[4]) / 2]))


def by_coordinate(values: Float[Array, "2 ..."]) -> Float[Array, "coordinates ..."]:
    return jnp.stack([values[0]] * 3 + [values[1]] * 2)


def typical(squares: Array, where: Array) -> Array:
    """A mean square that outliers barely move: the geometric mean, scaled as for a Gaussian."""
    count = jnp.sum(where, -2, keepdims=True)
    logs = jnp.sum(jnp.where(where, jnp.log(squares + 1e-20), 0), -2, keepdims=True)
    return jnp.where(count > 0, GEOMETRIC * jnp.exp(logs / jnp.maximum(count, 1)), 0)


def first_prior(
    path: Path, found: Rates, variance: Float[Array, "2 frames lanes"], anchored: Array, spans: Array
) -> Prior:
    """A prior that errs towards too little smoothing, from poses with this `variance` where they are `anchored`."""
    noise = typical(variance, anchored) / GEOMETRIC
    steady = 1e-2 * noise + 1e-16
    for lag, allowance in ((1, 12), (2, 12), (8, 0)):
        bend = stored(shifted(path, lag) - 2 * path + shifted(path, -lag)) ** 2
        squares = jnp.stack([(bend[0] + bend[1] + bend[2]) / 3, (bend[3] + bend[4] + bend[5]) / 2])
        steady = jnp.maximum(steady, (typical(squares, anchored) - allowance * noise) * 3 / (2 * lag**3 + lag))
    squares = by_group(found.kicks**2)
    nearby = (shifted(variance, -1) + 4 * variance + shifted(variance, 1)) / jnp.minimum(spans, 1) ** 2
    sure = anchored & shifted(anchored, 1) & shifted(anchored, -1)
    return Prior(steady / 2, steady / 2 + jnp.where(sure & (squares > CERTAIN * nearby), squares / spans, 0))


def updated(prior: Prior, pull: Array, stiffness: Array, spans: Array, index: Array) -> Prior:
    """The prior for the pass after number `index`. `spans` is the time that each kick stands for, or zero."""
    observed, expected = by_group(pull**2), jnp.maximum(by_group(stiffness), 0)
    variance = (prior.steady + prior.bursts) * spans
    # In units of each kick's own variance these are degrees of freedom; the small constants stand for no evidence.
    overall = (jnp.sum(observed * spans, 1, keepdims=True) * prior.steady + 1e-3) / (
        jnp.sum(expected * spans, 1, keepdims=True) * prior.steady + 1e-3
    )
    overall = jnp.clip(overall, *OVERALL)
    own = jnp.clip((observed * variance + 1e-8) / (expected * variance + 1e-8), 1e-3, 1e3)
    local = stored(((1 - SHARING) * own + SHARING * own[::-1]) / THRESHOLD)
    early = index < STEADY_PASSES
    hasty = stored(overall ** HASTE[0])
    # XLA does not vectorise a power.
    change = jnp.where(early, hasty, jnp.clip(jnp.exp(HASTE[1] * jnp.log(local)), *LOCAL))
    # A kick that the data pin down by themselves needs no threshold: its variance is its own square.
    change = jnp.where(expected * variance > PINNED, jnp.clip(own, *LOCAL), change)
    steady = jnp.clip(prior.steady * jnp.where(early, hasty, overall), 1e-18, 1e3)
    return Prior(steady, jnp.clip(prior.bursts * change, DORMANT * steady, 1e4))
