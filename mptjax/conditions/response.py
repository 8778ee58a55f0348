"""How the fitted background and noise respond to the rig and the readings, so that gradients pass through them.

Each is the fixed point of a step that the survey takes, so its derivative is the fixed point of that step's. Nothing
is added to a call that is not differentiated.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mptjax._core.arrays import Numeric, is_traced, norm, repeat_for
from mptjax._core.statistics import OUTLYING, chi_square_quantile, median, variance_factor
from mptjax.conditions.conditions import Conditions
from mptjax.conditions.disturbances.background import Background, update_background
from mptjax.conditions.evidence import Posed, evidence
from mptjax.conditions.sampling import Recordings, nominal_noise, sample_frames
from mptjax.conditions.survey import Surveyor
from mptjax.results import Status
from mptjax.rig.instrument import ANYWHERE
from mptjax.solve.fit import fit_recordings
from mptjax.solve.model import Model

Fitted = tuple[Numeric, Numeric, Numeric | None]
"""The absolute and the relative noise, and the background's knots if there is one."""


def responding(surveyor: Surveyor, readings: Recordings, conditions: Conditions, noise: bool) -> Conditions:
    """`conditions`, which were found with no gradients, with their derivatives; those of the `noise` too, if asked."""
    noise &= not surveyor.model.noise_known
    terms = conditions.disturbances
    knots = terms[0].coefficients if terms and isinstance(terms[0], Background) and surveyor.mode != "none" else None
    if knots is None and not noise:
        return conditions
    size = surveyor.last_sample(conditions)

    @jax.custom_jvp
    def fitted(model: Model, readings: Recordings, found: Conditions) -> Fitted:
        return found.noise.absolute, found.noise.relative, None if knots is None else found.disturbances[0].coefficients

    @fitted.defjvp
    def derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Fitted, Fitted]:
        found, values = primals[2], jax.tree.map(jnp.asarray, fitted(*primals))

        def step(model: Model, readings: Recordings, field: Numeric | None) -> Fitted:
            start = found if field is None else _with_background(found, field)
            return _step(dataclasses.replace(surveyor, model=model), readings, start, size, field is not None)

        linear, zero = jax.linearize(step, *primals[:2], values[2])[1], jax.tree.map(jnp.zeros_like, values)
        if knots is None:
            return values, linear(*tangents[:2], None)

        if not is_traced(values):
            return values, repeat_for(surveyor.CONVERGED, lambda last: linear(*tangents[:2], last[2]), zero, False)

        # Under `jit` a background may turn out to be zero, and then one round is enough.
        def again(last: Fitted, needed: Numeric) -> tuple[Fitted, None]:
            return lax.cond(needed, lambda: linear(*tangents[:2], last[2]), lambda: last), None

        return values, lax.scan(again, zero, (np.arange(surveyor.CONVERGED) == 0) | values[2].any())[0]

    absolute, relative, field = fitted(surveyor.model, readings, conditions)
    conditions = _with_noise(conditions, absolute, relative) if noise else conditions
    return conditions if field is None else _with_background(conditions, field)


def _with_noise(conditions: Conditions, absolute: Numeric, relative: Numeric) -> Conditions:
    return dataclasses.replace(conditions, noise=conditions.noise._replace(absolute=absolute, relative=relative))


def _with_background(conditions: Conditions, knots: Numeric) -> Conditions:
    return dataclasses.replace(conditions, disturbances=(Background(knots), *conditions.disturbances[1:]))


def _step(surveyor: Surveyor, readings: Recordings, found: Conditions, size: int, background: bool) -> Fitted:
    model, block = surveyor.model, surveyor.block
    readings = readings if found.usable is None else jnp.where(found.usable, readings, np.nan)
    sample, index = sample_frames(readings, size, surveyor.run)
    if not model.noise_known:  # the ratio of the noise's parts is one of a few multiples of the typical reading
        typical = nominal_noise(model, sample, found.observed(model, sample, index).disturbance).absolute
        found = _with_noise(found, found.noise.absolute * typical / lax.stop_gradient(typical), found.noise.relative)
    seen = found.observed(model, sample, index)
    fits = fit_recordings(model, seen, block)
    counted = fits.status & ~Status.POOR_FIT.value == 0
    # A frame with no say must not put NaN into the gradient.
    position = jnp.where(
        counted[..., None], fits.position, model.origin.repeat(model.magnets) + ANYWHERE * model.length
    )
    fits = fits._replace(moment=jnp.where(counted[..., None], fits.moment, model.moment_unit))
    held = surveyor.held(fits, counted, jnp.nan_to_num(median(norm(fits.moment), counted), nan=1.0))
    seen = seen._replace(readings=jnp.where(counted[..., None], sample, np.nan))
    left = evidence(model, Posed(seen, position, held.moment), held.pooled or model.strength is not None, block)
    dof, chi_square = held.dof * counted, lax.stop_gradient(left.chi_square)
    inlier = (dof > 0) & (chi_square <= variance_factor(chi_square, dof)[:, None] * chi_square_quantile(dof, OUTLYING))
    total = (jnp.where(inlier, left.chi_square, 0).sum(-1) + 1e-30).astype(model.dtype)
    growth = jnp.sqrt(total / lax.stop_gradient(total))
    field = None
    if background:
        knots = found.disturbances[0].coefficients
        start = knots if knots.shape[1] > 1 else knots.repeat(2, 1)
        update = update_background(left, dof, found.when(index), start, surveyor.mode, held.pooled, found.model_error)
        field = jnp.where(knots.any((1, 2), keepdims=True), update.knots[:, : knots.shape[1]], 0).astype(knots.dtype)
    return found.noise.absolute * growth, found.noise.relative * growth, field
