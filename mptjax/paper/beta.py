"""The paper's Newton iteration on β, the angle of the plane through the magnet and both sensors."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import dot
from mptjax.solve.planar import TINY, Vector, pose_at_angle

STEPS = 5
LONGEST = 0.2
"""The longest step (rad). The misfit is smooth only in narrow windows of β."""


@jax.jit
def newton_step(beta: Array, branch: Array, b0: Vector, b1: Vector) -> Array:
    """One Gauss-Newton step on Eq 7, of at most `LONGEST`. Vectors are in the pair's frame."""
    misfit, slope = jax.jvp(lambda angle: pose_at_angle(angle, branch, b0, b1)[1], (beta,), (jnp.ones_like(beta),))
    return beta - jnp.clip(jnp.nan_to_num(dot(misfit, slope) / (dot(slope, slope) + TINY)), -LONGEST, LONGEST)


def follow(previous: Vector, b0: Vector, b1: Vector) -> Float[Array, "pose 2 lanes"]:
    """The pose on each branch that Newton's method reaches from the β of the `previous` position."""
    branch = jnp.array([[1.0], [-1.0]], b0.dtype)
    b0, b1 = b0[:, None], b1[:, None]
    start = jnp.arctan2(previous[2], previous[1]) + 0 * branch
    beta = lax.fori_loop(0, STEPS, lambda _, beta: newton_step(beta, branch, b0, b1), start)
    return pose_at_angle(beta, branch, b0, b1)[0]
