"""Random trajectories with sudden turns and wall bounces."""

import functools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import norm, unit
from mptjax.rig.volume import Volume


class Motion(eqx.Module):
    """Straight flight and steady rotation, both drawn anew at random moments.

    Velocity and angular velocity are isotropic Gaussian with RMS `speed` (m/s) and `spin` (rad/s). They are
    redrawn at the first frame, and then `turn_rate` times a second on average.
    """

    speed: float = 0.14
    spin: float = 22.0
    turn_rate: float = 10.0


def rotate(vector: Float[Array, "... 3"], turn: Float[Array, "... 3"]) -> Float[Array, "... 3"]:
    """`vector` turned by the rotation vector `turn` (Rodrigues' formula)."""
    angle, axis = norm(turn)[..., None], unit(turn)
    swept = jnp.cross(axis, vector)
    return vector + jnp.sin(angle) * swept + 2 * jnp.sin(angle / 2) ** 2 * jnp.cross(axis, swept)


class Flight(NamedTuple):
    """Each (..., 3). `spin` is the whole angular velocity, with the part about the magnet's own axis."""

    position: Array
    direction: Array
    velocity: Array
    spin: Array

    @property
    def visible_spin(self) -> Array:
        return self.spin - self.direction * jnp.sum(self.spin * self.direction, -1, keepdims=True)


def _flown(volume: Volume, start: Flight, seconds: Array | float) -> Flight:
    """One state after `seconds` without a turn, bounced off the walls."""
    free = start.position + seconds * start.velocity
    overshoot = free - volume.nearest(free)
    outward = volume.wall_normals(overshoot)
    velocity = start.velocity - 2 * jnp.sum(outward * jnp.sum(outward * start.velocity, -1, keepdims=True), 0)
    position = jnp.asarray(volume.nearest(free - 2 * overshoot))
    return Flight(position, unit(rotate(start.direction, seconds * start.spin)), velocity, start.spin)


def trajectory(key: Array, volume: Volume, motion: Motion, frames: int, interval: float) -> Flight:
    """The state at each frame, from a uniform start."""
    start_key, direction_key, turn_key, draw_key = jax.random.split(key, 4)
    turns = jax.random.bernoulli(turn_key, motion.turn_rate * interval, (frames,)).at[0].set(True)
    draws = jax.random.normal(draw_key, (frames, 2, 3)) * jnp.array([[motion.speed], [motion.spin]]) / 3**0.5

    def advance(state: Flight, event: tuple[Array, Array]) -> tuple[Flight, Array]:
        now = Flight(*state[:2], *jnp.where(*event, jnp.stack(state[2:])))
        return _flown(volume, now, interval), jnp.stack(now)

    start = (volume.sample(start_key, ()), unit(jax.random.normal(direction_key, (3,))), *draws[0])
    _, states = lax.scan(advance, Flight(*(jnp.asarray(v, draws.dtype) for v in start)), (turns, draws))
    return Flight(*states.swapaxes(0, 1))


def delayed(flight: Flight, volume: Volume, delay: Float[Array, " channels"], interval: float) -> Flight:
    """The trajectory `delay` (s) after each frame, (frames, channels, 3). Beyond its ends the magnet flies on."""
    frame = jnp.arange(len(flight.position))[:, None]
    latest = jnp.clip(frame + jnp.floor(delay / interval).astype(int), 0, len(frame) - 1)
    fly = jax.vmap(jax.vmap(functools.partial(_flown, volume)))
    return fly(Flight(*(a[latest] for a in flight)), delay - (latest - frame) * interval)
