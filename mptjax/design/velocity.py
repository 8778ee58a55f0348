"""The smoother's velocity error, from the bound for one frame.

`track` takes the velocity to change by random kicks. While the bound R changes little over the few frames that it
smooths, its posterior is Wiener's: at the frequency ω (rad a frame) a path with kicks of covariance Q has the power
P = Q/(2 sin ½ω)⁴, and the error that remains has the power P − P(P + R)⁻¹P. The velocity through a frame is a central
difference, which multiplies that by sin²ω.
"""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, norm
from mptjax._core.lanes import identity, outer, position_variance, sweep
from mptjax.simulation.scenario import Scenario

_TANGENTS = 2.0 ** np.arange(-7, 3)
"""tan ½ω. In octaves the trapezoid rule is within 1%, for smoothing over anything from no frames to ten."""
_OMEGA = 2 * np.arctan(_TANGENTS)
_BENDING = (2 * np.sin(_OMEGA / 2)) ** 4
_WEIGHTS = np.log(2) / np.pi * np.sin(_OMEGA) ** 3 / _BENDING
SAMPLE = (500, 200)
"""The frames and recordings that the kicks are measured on: a thousand turns of the standard motion, so to 2%."""


def kicks_of(setup: Scenario, seed: int) -> np.ndarray:
    """The RMS change in a frame of a component of the velocity (m/s) and of the spin (rad/s); and the frame's time."""
    truth = setup.simulate(SAMPLE[0], seed=seed, recordings=SAMPLE[1])
    velocity, spin = (np.diff(np.asarray(a, float), axis=1) ** 2 for a in (truth.velocity, truth.angular_velocity))
    # A magnet that never turns still needs a prior of some width. The visible spin has only two components.
    return np.array([velocity.mean() ** 0.5 + 1e-9, (1.5 * spin.mean()) ** 0.5 + 1e-6, 1 / setup.rate])


def velocity_variance(
    bound: Float[Array, "pose pose lanes"], moment: Float[Array, "3 lanes"], kicks: Float[Numeric, "3"]
) -> Float[Array, " lanes"]:
    """The mean squared error (m²/s²) of the smoothed velocity, given each frame's `bound` and `kicks_of` the motion."""
    speed, spin, interval = kicks
    sizes = jnp.stack(jnp.broadcast_arrays(speed, spin * norm(moment, 0))) * interval
    noise = (bound / outer(jnp.repeat(sizes, 3, 0)))[:, :, None] * _BENDING[:, None].astype(bound.dtype)
    remaining = 3 + position_variance(sweep(identity(len(noise), noise) + noise, len(noise)))
    return speed**2 * jnp.sum(_WEIGHTS[:, None].astype(bound.dtype) * remaining, 0)
