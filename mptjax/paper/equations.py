"""The steps of the paper's Section 2, in SI units, with vectors on the last axis. Leading axes broadcast.

As in the paper, the magnet is a point dipole, sensor 0 is at the origin and sensor 1 at (`separation`, 0, 0).
`branch` is +1 or −1, and picks one of the two crossings of the circles of Eq 3.
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, norm
from mptjax._core.checks import as_floats, as_poses, as_vectors
from mptjax._core.errors import InputError
from mptjax.paper.beta import newton_step
from mptjax.solve.planar import pose_at_angle, turned
from mptjax.sources.source import MU0_OVER_4PI

Vectors = Float[Numeric, "... 3"]


def rotation(beta: Any) -> Float[Array, "... 3 3"]:
    """R(β) of Eq 5, which turns by `beta` (rad) about the sensors' line. It takes the plane z = 0 to the plane at β."""
    angle = jnp.asarray(as_floats(beta, "beta"))[..., None]
    return jnp.moveaxis(turned(jnp.eye(3, dtype=angle.dtype), jnp.cos(angle), jnp.sin(angle)), 0, -2)


def planar_solution(b0: Any, b1: Any, separation: Any, branch: Any = 1, beta: Any = 0.0) -> tuple[Vectors, Vectors]:
    """Eqs 1 to 6: the position (m) and moment (A·m²) that give the fields `b0` and `b1` (T).

    The magnet is taken to lie in the plane z = 0 turned by `beta` (rad). The pose gives `b0` exactly, and `b1` too
    if the plane and the branch are right.
    """
    arguments, size = _scaled(beta, branch, b0, b1)
    pose, length = jnp.moveaxis(pose_at_angle(*arguments)[0], 0, -1), as_floats(separation, "separation")[..., None]
    return length * pose[..., :3], (size[..., None] * length**3 / MU0_OVER_4PI) * pose[..., 3:]


def misfit(beta: Any, b0: Any, b1: Any, branch: Any = 1) -> Float[Array, "..."]:
    """‖B − h(B, β)‖ of Eq 7, in T: how far the `planar_solution` at `beta` is from giving `b1`."""
    arguments, size = _scaled(beta, branch, b0, b1)
    return size * norm(pose_at_angle(*arguments)[1], 0)


def beta_step(beta: Any, b0: Any, b1: Any, branch: Any = 1) -> Float[Array, "..."]:
    """The β (rad) after one step of Newton's method on Eq 7, of at most 0.2 rad."""
    return newton_step(*_scaled(beta, branch, b0, b1)[0])


def pair_average(position: Any, moment: Any, weights: Any = 1.0) -> tuple[Vectors, Vectors]:
    """The mean of the pairs' poses, (..., pairs, 3), with optional `weights` (..., pairs). NaN is left out."""
    x, m, shape = as_poses(position, moment)
    if len(shape) < 2:
        raise InputError(f"position and moment must have shape (..., pairs, 3), got {shape}")
    known = jnp.isfinite(x + m).all(-1, keepdims=True)
    share = known * as_floats(weights, "weights")[..., None]
    mean_x, mean_m = (jnp.sum(share * jnp.where(known, a, 0), -2) / jnp.sum(share, -2) for a in (x, m))
    return mean_x, mean_m


def _scaled(beta: Any, branch: Any, b0: Any, b1: Any) -> tuple[tuple[Array, Array, Array, Array], Array]:
    """The arguments broadcast, with components first and fields in units of the size of `b1`; and that size."""
    angle, sign, first, second = (
        as_floats(beta, "beta"),
        as_floats(branch, "branch"),
        as_vectors(b0, "b0"),
        as_vectors(b1, "b1"),
    )
    try:
        shape = np.broadcast_shapes(angle.shape, sign.shape, first.shape[:-1], second.shape[:-1])
    except ValueError:
        shapes = f"{angle.shape}, {sign.shape}, {first.shape} and {second.shape}"
        raise InputError(f"beta, branch, b0 and b1 do not broadcast together: their shapes are {shapes}") from None
    size = jnp.broadcast_to(norm(second), shape)
    first, second = (jnp.moveaxis(b / size[..., None], -1, 0) for b in (first, second))
    angle, sign = (jnp.broadcast_to(a, shape).astype(size.dtype) for a in (angle, sign))
    return (angle, sign, jnp.asarray(first), jnp.asarray(second)), size
