"""Derivatives of a least-squares pose, from its being a minimum and not from the steps that found it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax.lanes import diagonal, identity, sweep, total
from mptjax.solve.model import Frames, Model
from mptjax.solve.newton import Pose, advance, linearised, pinned, with_strength


def _slope(model: Model, frames: Frames, pose: Pose) -> Pose:
    rows = linearised(model, frames, with_strength(frames, pose))
    return -jnp.sum(rows.jacobian * rows.residual, 1)


def _compliance(model: Model, frames: Frames, pose: Pose) -> Float[Array, "6 6 lanes"]:
    """Minus the inverse Hessian of χ²/2, or zero where that is not positive definite.

    It is the exact Hessian, not JᵀJ: they differ by the residual, and most where it matters, near a singular pose.
    """
    basis = jnp.broadcast_to(jnp.eye(6, dtype=pose.dtype)[..., None], (6, *pose.shape))
    hessian = jax.vmap(lambda v: jax.jvp(lambda p: _slope(model, frames, p), (pose,), (v,))[1])(basis)
    hessian = pinned((hessian + hessian.swapaxes(0, 1)) / 2, frames, pose)[0]
    probe = diagonal(sweep(lax.stop_gradient(hessian), 6)) * diagonal(hessian)
    regular = jnp.all((probe < 0) & (probe > -0.5 / jnp.finfo(pose.dtype).eps), 0)
    return jnp.where(regular, sweep(jnp.where(regular, hessian, identity(6, hessian)), 6), 0)


def polished(model: Model, frames: Frames, pose: Pose) -> Pose:
    """`pose` after full Newton steps. Gauss-Newton only creeps where two sensors' readings have no exact solution."""

    def step(_: Array, pose: Pose) -> Pose:
        return advance(model, pose, total(_compliance(model, frames, pose) * _slope(model, frames, pose)[:, None]))

    trial = lax.fori_loop(0, 8, step, pose)
    return jnp.where(
        linearised(model, frames, trial).chi_square < linearised(model, frames, pose).chi_square, trial, pose
    )


@jax.custom_jvp
def stationary(model: Model, frames: Frames, pose: Pose) -> Pose:
    """`pose`, which must minimise chi-square, with the derivatives that follow from its doing so."""
    return pose


@stationary.defjvp
def _derivative(primals: tuple[Model, Frames, Pose], tangents: tuple[Any, ...]) -> tuple[Pose, Pose]:
    model, frames, pose = *primals[:2], stationary(*primals)
    push = jax.jvp(lambda m, f: _slope(m, f, pose), (model, frames), tangents[:2])[1]
    change = total(_compliance(model, frames, pose) * push[:, None])
    return pose, jax.jvp(with_strength, (frames, pose), (tangents[1], change))[1]
