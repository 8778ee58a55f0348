"""Derivatives of a least-squares pose, from its being a minimum and not from the steps that found it."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.lanes import diagonal, identity, inners, sweep, total
from mptjax._core.least_squares import Minimum, Problem, minimise
from mptjax.solve.frames import Frames
from mptjax.solve.model import Model
from mptjax.solve.newton import Poses, advance, linearised, pinned, with_strength

NEWTON_STEPS = 9


def _slope(model: Model, frames: Frames, pose: Poses) -> Poses:
    rows = linearised(model, frames, with_strength(frames, pose))
    return -inners([(rows.jacobian, rows.residual)], 1)[0]


def _compliance(model: Model, frames: Frames, pose: Poses) -> Float[Array, "pose pose lanes"]:
    """Minus the inverse Hessian of χ²/2, or zero where that is not positive definite.

    It is the exact Hessian, not JᵀJ: they differ by the residual, and most where it matters, near a singular pose.
    """
    size = len(pose)
    basis = jnp.broadcast_to(jnp.eye(size, dtype=pose.dtype)[..., None], (size, *pose.shape))
    hessian = jax.vmap(lambda v: jax.jvp(lambda p: _slope(model, frames, p), (pose,), (v,))[1])(basis)
    hessian = pinned((hessian + hessian.swapaxes(0, 1)) / 2, frames, pose)[0]
    probe = diagonal(sweep(lax.stop_gradient(hessian), size)) * diagonal(hessian)
    regular = jnp.all((probe < 0) & (probe > -0.5 / jnp.finfo(pose.dtype).eps), 0)
    return jnp.where(regular, sweep(jnp.where(regular, hessian, identity(size, hessian)), size), 0)


def polished(model: Model, frames: Frames, pose: Poses) -> Poses:
    """`pose` after full Newton steps. Gauss-Newton only creeps where the readings have no exact solution."""

    def step(pose: Array, count: Array) -> Array:
        return total(_compliance(model, frames, pose) * _slope(model, frames, pose)[:, None])

    problem = Problem(step, lambda pose, step, *_: (advance(model, pose, step), ~step.any(0)))
    trial = minimise(problem, Minimum(pose, pose, jnp.ones(pose.shape[1], bool)), NEWTON_STEPS).point
    return jnp.where(
        linearised(model, frames, trial).chi_square < linearised(model, frames, pose).chi_square, trial, pose
    )


@jax.custom_jvp
def stationary(model: Model, frames: Frames, pose: Poses) -> Poses:
    """`pose`, which must minimise chi-square, with the derivatives that follow from its doing so."""
    return pose


@stationary.defjvp
def _derivative(primals: tuple[Model, Frames, Array], tangents: tuple[Any, ...]) -> tuple[Poses, Poses]:
    model, frames, pose = *primals[:2], stationary(*primals)
    push = jax.jvp(lambda m, f: _slope(m, f, pose), (model, frames), tangents[:2])[1]
    change = total(_compliance(model, frames, pose) * push[:, None])
    return pose, jax.jvp(with_strength, (frames, pose), (tangents[1], change))[1]
