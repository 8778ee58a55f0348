"""The probability of readings, given the poses."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import TINY, is_traced
from mptjax._core.errors import InputError
from mptjax.rig.instrument import MICROTESLA
from mptjax.rig.noise import Noise, noise_variance
from mptjax.rig.rig import checked_readings


def log_likelihood(rig: Any, readings: Any, position: Any, moment: Any) -> Float[Array, "..."]:
    """The log density (..., frames) of `readings` (T) from a magnet at `position` (m) with `moment` (A·m²).

    It is −½ Σ ((reading − μ)²/σ² + log 2πσ²) over the channels, where μ is `rig.measure` and σ the rig's noise at μ:
    the density of `rig.record`. NaN and clipped readings are left out. All channels see the one pose of their frame,
    so the rig's `delay` plays no part.
    """
    values = checked_readings(rig, readings)
    noise = rig.noise
    if noise is None or not (is_traced(noise) or np.all(np.add(noise.absolute, noise.relative) > 0)):
        raise InputError("a likelihood needs the rig's noise ([noise]), above zero in every channel")
    expected = rig.measure(position, moment)
    try:
        np.broadcast_shapes(values.shape, expected.shape)
    except ValueError:
        raise InputError(
            f"for readings of shape {values.shape}, position and moment must have shape {(*values.shape[:-1], 3)}, "
            f"got {(*expected.shape[:-1], 3)}"
        ) from None
    return _log_density(noise, rig.limit, values, expected)


@jax.jit
def _log_density(noise: Noise, limit: Array, readings: Array, expected: Array) -> Array:
    kept = abs(readings) < limit
    # What is left out is replaced before any arithmetic, since its NaN would reach the gradient.
    seen, mean = (jnp.where(kept, a / MICROTESLA, 1) for a in (readings, expected))
    variance = noise_variance(noise.absolute / MICROTESLA, noise.relative, mean) + TINY
    terms = (seen - mean) ** 2 / variance + jnp.log(variance) + math.log(2 * math.pi * MICROTESLA**2)
    return -0.5 * jnp.sum(terms, -1, where=kept)
