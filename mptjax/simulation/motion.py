"""Random trajectories with sudden turns and wall bounces."""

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


def trajectory(
    key: Array, volume: Volume, motion: Motion, frames: int, interval: float
) -> tuple[Array, Array, Array, Array]:
    """Position, direction, velocity and visible angular velocity, each (frames, 3), from a uniform start."""
    start_key, direction_key, turn_key, draw_key = jax.random.split(key, 4)
    turns = jax.random.bernoulli(turn_key, motion.turn_rate * interval, (frames,)).at[0].set(True)
    draws = jax.random.normal(draw_key, (frames, 2, 3)) * jnp.array([[motion.speed], [motion.spin]]) / 3**0.5

    def advance(state: tuple[Array, ...], event: tuple[Array, Array]) -> tuple[tuple[Array, ...], Array]:
        position, direction, rates = state
        velocity, spin = jnp.where(*event, rates)
        now = jnp.stack([position, direction, velocity, spin - direction * jnp.sum(spin * direction)])
        free = position + interval * velocity
        overshoot = free - volume.nearest(free)
        outward = volume.wall_normals(overshoot)
        velocity -= 2 * jnp.sum(outward * jnp.sum(outward * velocity, -1, keepdims=True), 0)
        position = jnp.asarray(volume.nearest(free - 2 * overshoot))
        return (position, unit(rotate(direction, interval * spin)), jnp.stack([velocity, spin])), now

    start = (volume.sample(start_key, ()), unit(jax.random.normal(direction_key, (3,))), draws[0])
    _, states = lax.scan(advance, jax.tree.map(lambda v: v.astype(draws.dtype), start), (turns, draws))
    return states[:, 0], states[:, 1], states[:, 2], states[:, 3]
