"""Each magnet's motion: Kalman filters for several sizes of kick side by side, mixed by how well each predicts.

A state is the position, the direction and the rates of both, in the model's units and typical intervals.
Arrays are (·, modes, magnets).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import dot, normalised
from mptjax._core.lanes import diagonal, identity, outer, product, sweep_with_determinant, total
from mptjax.sources.source import Source

POSE = Source.unknowns
KICKS = np.array([[1e-5, 1e-4], [3e-3, 3e-3], [0.1, 1e-4], [2, 2]], np.float32).T
"""Each mode's variance of a kick, in position and direction, over the `pace`: flight, curve, wall, collision."""
SWITCHES = np.array(
    [[0.975, 0.005, 0.01, 0.01], [0.02, 0.96, 0.01, 0.01], [0.4, 0.05, 0.54, 0.01], [0.75, 0.1, 0.05, 0.1]], np.float32
)
"""The chance of going from each mode to each in a frame."""
PACE_MEMORY = 100.0
"""The frames over which the mean squared speed is taken."""
STRANGE, STALE = 40.0, 10.0
"""The filter starts again after a sighting with this chi-square under every mode, or so many frames without one."""


class Motion(NamedTuple):
    """Each mode's `mean`, `covariance` and `weight`; the mean squared speeds, or `pace`; the last sighting's `age`."""

    mean: Array
    covariance: Array
    weight: Array
    pace: Array
    age: Array

    @classmethod
    def blank(cls, magnets: int) -> "Motion":
        lanes, size = (len(SWITCHES), magnets), 2 * POSE
        shapes = ((size, *lanes), (size, size, *lanes))
        return cls._make([*map(np.zeros, shapes), np.ones(lanes), np.zeros((2, magnets)), np.full(magnets, STALE)])


def _rows(groups: Array) -> Array:
    return jnp.repeat(groups, 3, 0)


def _moved(mean: Array, span: Array) -> Array:
    """Straight on, with the direction along a great circle."""
    position, direction, velocity, turn = mean.reshape(4, 3, *mean.shape[1:])
    bend = jnp.minimum(dot(turn, turn) * span**2, 1)
    ahead = normalised(direction * (1 - bend / 2) + span * turn * (1 - bend / 6))
    turn = turn * (1 - bend / 2) - direction * bend / span
    return jnp.concatenate([position + span * velocity, ahead, velocity, turn - ahead * dot(ahead, turn)])


def expected(motion: Motion, span: Array) -> Float[Array, "pose magnets"]:
    """The pose after this `span` of time."""
    return _moved(jnp.sum(motion.mean * motion.weight, 1), span)[:POSE]


def mixed(motion: Motion) -> tuple[Array, Array]:
    """The mean and the covariance over all modes."""
    mean = jnp.sum(motion.mean * motion.weight, 1)
    return mean, jnp.sum((motion.covariance + outer(motion.mean - mean[:, None])) * motion.weight, 2)


def followed(motion: Motion, span: Array, pose: Array, noise: Float[Array, "pose pose magnets"], seen: Array) -> Motion:
    """`motion` after this `span`, and a sighting of each magnet that is `seen`, at `pose` with this `noise`."""
    joint = motion.weight[:, None] * SWITCHES[..., None]
    weight = total(joint)
    shares = joint / weight
    mean = jnp.sum(motion.mean[:, :, None] * shares, 1)
    spread = motion.covariance[:, :, :, None] + outer(motion.mean[:, :, None] - mean[:, None])
    covariance = jnp.sum(spread * shares, 2)

    blur = diagonal(noise).reshape(2, 3, -1).mean(1)
    kicks = identity(POSE, covariance) * _rows((motion.pace + 1e-2 * blur)[:, None] * KICKS[..., None] * span)
    xx, vx, vv = covariance[:POSE, :POSE], covariance[POSE:, :POSE], covariance[POSE:, POSE:] + kicks
    xx, vx, mean = xx + span * (vx + vx.swapaxes(0, 1) + span * vv), vx + span * vv, _moved(mean, span)

    noise, surprise = noise[:, :, None], pose[:, None] - mean[:POSE]
    inverse, log_determinant = sweep_with_determinant(xx + noise, POSE)
    gain = product(jnp.concatenate([xx, vx]), -inverse)
    chi_square = -total(surprise * total(inverse * surprise[:, None]))
    # As products with the noise, so that a wide prior cancels nothing.
    left, vv = product(gain, noise + 0 * xx), vv - product(gain[POSE:], vx.swapaxes(0, 1))
    after = jnp.concatenate([left, jnp.concatenate([left[POSE:].swapaxes(0, 1), vv])], 1)
    cost = chi_square + log_determinant
    weight *= jnp.exp((cost.min(0) - cost) / 2)
    step = jnp.sum(gain * surprise, 1)
    updated = Motion(
        mean + step, (after + after.swapaxes(0, 1)) / 2, weight / total(weight), motion.pace, 0 * motion.age
    )

    stale, again = motion.age >= STALE, ~(chi_square.min(0) < STRANGE) | ~(diagonal(after) > 0).all((0, 1))
    last = jnp.sum(motion.mean * motion.weight, 1)
    velocity = jnp.where(stale, 0, jnp.nan_to_num((pose - last[:POSE]) / span))
    doubt = identity(POSE, noise) * (velocity**2 + _rows(motion.pace + 4 * blur))[:, None]
    zero = 0 * doubt
    fresh = jnp.concatenate([jnp.concatenate([noise, zero]), jnp.concatenate([zero, doubt])], 1)
    begun = updated._replace(
        mean=jnp.concatenate([pose, velocity])[:, None],
        covariance=fresh,
        weight=jnp.full_like(weight, 1 / len(SWITCHES)),
    )
    now = Motion(*(jnp.where(stale | again, a, b) for a, b in zip(begun, updated, strict=True)))

    speeds = (jnp.sum(now.mean[POSE:] * now.weight, 1) ** 2).reshape(2, 3, -1).mean(1)
    pace = motion.pace + (speeds - motion.pace) / jnp.where(again & ~stale, 2, PACE_MEMORY)
    waited = jnp.concatenate(
        [jnp.concatenate([xx, vx]), jnp.concatenate([vx.swapaxes(0, 1), covariance[POSE:, POSE:] + kicks])], 1
    )
    unseen = Motion(mean, jnp.where(stale, 0, waited), total(joint), motion.pace, motion.age + span)
    return Motion(*(jnp.where(seen, a, b) for a, b in zip(now._replace(pace=pace), unseen, strict=True)))
