"""Sweeps of the linear smoother, each of which learns the kicks' variances for the next."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float

from mptjax._core.lanes import stored
from mptjax.smooth.path import shifted
from mptjax.smooth.prior import Prior, by_coordinate, updated
from mptjax.smooth.riccati import Posterior, smooth_linear

FAINT = 1e-3
"""The precision of the pull towards staying put, which keeps a window with no data finite."""
GAP = 3.0
"""A frame that stands for this many intervals lies beside a gap."""


class Timeline(NamedTuple):
    """Each (frames, lanes): the `intervals` to the next frame, and the time that each frame `spans`.

    The velocity through a frame is the one before it plus `lean` times its kick. A frame is `seen` if it has readings,
    `inner` if such frames lie on both sides, and `blind` within a gap. `steady` (2, 1, lanes) is a fixed variance of
    the kicks, or zero.
    """

    intervals: Array
    spans: Array
    lean: Array
    seen: Array
    inner: Array
    blind: Array
    steady: Array

    @classmethod
    def of(cls, intervals: Array, seen: Bool[Array, "frames lanes"], steady: Array) -> "Timeline":
        intervals, index = jnp.where(intervals > 0, intervals, 1), jnp.arange(len(seen), dtype=np.int32)[:, None]
        spans = (intervals + shifted(intervals, -1)) / 2
        first, last = jnp.where(seen, index, len(seen)).min(0), jnp.where(seen, index, -1).max(0)
        inner = (index > first) & (index < last)
        lean = jnp.where(seen & ~inner, index == first, jnp.where(index == 0, 1, 1 - intervals / (2 * spans)))
        blind = ~seen & ~(shifted(seen, 1) & shifted(seen, -1)) | (spans > GAP)
        return stored(cls(intervals, spans, lean, seen, inner, blind, steady))

    def variances(self, prior: Prior) -> Float[Array, "2 frames lanes"]:
        """Those of the kicks. Nothing shows the collisions inside a gap, so it gets the window's average."""
        variance = prior.steady + prior.bursts
        capped = jnp.minimum(variance, 1e4 * prior.steady + 1e-4) * self.seen
        average = capped.sum(1, keepdims=True) / jnp.maximum(self.seen.sum(0), 1)
        variance = jnp.where(self.blind, jnp.maximum(variance, average), variance)
        return jnp.where(self.steady > 0, self.steady, variance) * self.spans


def swept(
    line: Timeline, normal: Array, kicks: Float[Array, "coordinates frames lanes"], prior: Prior, numbers: range
) -> tuple[Prior, Posterior]:
    """The prior after the sweeps with these `numbers`, and the posterior of the last.

    `normal` is (frames, 5, 6, lanes) or, to solve each coordinate alone, (frames, 1, 2, 5, lanes).
    """
    frames, size, _, *lanes = normal.shape

    def by_frame(values: Array) -> Array:
        return values.swapaxes(0, 1).reshape(frames, size, *lanes)

    def back(values: Array) -> Array:
        return stored(_finite(values).reshape(frames, len(kicks), -1).swapaxes(0, 1))

    def sweep(state: tuple[Prior, Posterior], number: Array) -> tuple[tuple[Prior, Posterior], None]:
        # The first kick is the unknown initial velocity.
        precision = stored(jnp.where(np.arange(frames)[:, None] == 0, FAINT, 1 / line.variances(state[0])))
        found = smooth_linear(normal, before, by_frame(by_coordinate(precision)), line.intervals, line.lean)
        return (
            updated(state[0], back(found.pull), back(found.stiffness), line.spans * line.inner, number),
            found,
        ), None

    before = by_frame(kicks)
    vector, matrix = jnp.zeros_like(before), jnp.zeros_like(normal[:, :, :size])
    blank = Posterior(vector, matrix, matrix, vector, vector)
    prior, found = lax.scan(sweep, (prior, blank), jnp.array(numbers, np.int32))[0]
    return prior, found._replace(step=back(found.step))


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)
