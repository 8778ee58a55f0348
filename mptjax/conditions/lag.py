"""What a channel reads because it is read before or after its frame's time.

The magnet's path between frames comes from the poses of the frames around. Over one interval it is the chord, plus
the curvature that its neighbours show, plus a corner if the velocity changes suddenly at both ends: a collision a
share τ of the way through shows as 1 − τ of its kick at the first frame, and τ at the second.
"""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mptjax._core.arrays import TINY, Numeric, dot, namespace, normalised
from mptjax._core.lanes import map_tiles, stored, tile_size, total
from mptjax._runtime.blocks import frame_by_frame, map_blocks
from mptjax._runtime.kernels import Kernel
from mptjax.conditions.clock import When
from mptjax.results import Status
from mptjax.rig.instrument import MICROTESLA
from mptjax.solve.fit import fit_recordings
from mptjax.solve.frames import ANY_FIT, Observed
from mptjax.solve.model import Model
from mptjax.solve.verdict import Rows
from mptjax.sources.source import Source

AROUND = 3
"""The frames on each side that shape the path."""
GAP = 3.5
"""Frames more than this many typical intervals apart are no neighbours."""
CLEAR = 3.0
"""A curvature or a corner counts by half where it is this many times its error."""
CORNER_DOUBT = 0.2
"""The share of a corner's kick that is uncertain, as its time and its two sides are only estimates."""
UNKNOWN_SPEED = 0.1
"""What a pose may do in an interval, in rig sizes and radians, where no neighbour shows it."""


class _Around(NamedTuple):
    """For each frame: the `poses` around it and their `errors` in the model's units, and their `seconds` from it."""

    poses: Numeric
    errors: Numeric
    seconds: Numeric
    delay: Numeric
    source: Source | None


def fit_along_path(model: Model, observed: Observed, when: When, delay: Numeric, block: int) -> tuple[Observed, Rows]:
    """The fits of frames whose channels have these delays, and the frames with the delays' effect."""
    # The first fits only have to show the path, and fit poorly for want of it.
    lenient = observed.noise._replace(tolerance=ANY_FIT * observed.noise.tolerance)
    fits = fit_recordings(model, observed._replace(noise=lenient), block, thorough=False)
    rough = lagged(model, observed, fits, when, delay, block)._replace(noise=lenient)
    final = lagged(model, observed, fit_recordings(model, rough, block, thorough=False), when, delay, block)
    return final, fit_recordings(model, final, block)


def lagged(model: Model, observed: Observed, fits: Rows, when: When, delay: Numeric, block: int) -> Observed:
    """`observed`, with what each channel's `delay` (recordings, channels) adds along the path through the `fits`."""
    effect, doubt, _ = lag_of(model, observed, fits, when, delay, block)
    return observed._replace(disturbance=observed.disturbance + effect, doubt=doubt)


def lag_of(model: Model, observed: Observed, fits: Rows, when: When, delay: Numeric, block: int) -> tuple[Numeric, ...]:
    """For each reading: what its delay adds (T), the doubt about that (T), and its rate of change (T/s)."""
    xp, frames = namespace(fits, when), fits.status.shape[1]
    sound = (fits.status & (Status.TOO_FEW_CHANNELS | Status.AMBIGUOUS).value == 0)[..., None]
    poses = xp.concatenate([(fits.position - model.origin) / model.length, fits.moment / model.moment_unit], -1)
    variances = xp.einsum("...ii->...i", fits.covariance)
    errors = xp.stack(
        [variances[..., :3].mean(-1) / model.length**2, variances[..., 3:].mean(-1) / model.moment_unit**2], -1
    )
    index = np.arange(frames)[:, None] + np.arange(-AROUND, AROUND + 1)
    inside, index = (index >= 0) & (index < frames), index.clip(0, frames - 1)
    seconds = xp.where(inside, xp.take(when.seconds, index, 1) - when.seconds[..., None], np.nan).astype(model.dtype)
    around = _Around(
        xp.take(xp.where(sound, poses, np.nan), index, 1),
        xp.abs(errors) ** 0.5,
        seconds,
        delay[:, None],
        observed.source,
    )
    return frame_by_frame(lambda rows: map_blocks(_lag_block, model, rows, block), around)


@Kernel
def _lag_block(model: Model, rows: _Around, count: Array) -> tuple[Numeric, ...]:
    return map_tiles(lambda part: _lag(model, part), rows, tile_size(len(rows.poses), model.channels), count)


def _lag(model: Model, around: _Around) -> tuple[Numeric, ...]:
    poses, seconds, errors = stored([jnp.transpose(a) for a in (around.poses, around.seconds, around.errors)])
    errors, here = jnp.repeat(jnp.nan_to_num(errors), 3, 0) + TINY**0.5, jnp.nan_to_num(poses[:, AROUND], nan=3.0)
    spans = jnp.diff(seconds, axis=0)
    tick = jnp.nan_to_num(jnp.fmin(spans[AROUND - 1], spans[AROUND]), nan=1.0) + TINY
    spans = jnp.where((spans > 0) & (spans < GAP * tick), spans / tick, jnp.nan)
    velocities = stored(jnp.diff(poses, axis=1) / spans)
    sides = _side(velocities, spans, errors), _side(-velocities[:, ::-1], spans[::-1], errors)
    delay = model.slotted(jnp.transpose(around.delay)) / tick
    ahead = delay >= 0
    chord, curve, kick, corner, span, loose = (
        jnp.where(ahead, a[..., None, None, :], b[..., None, None, :]) for a, b in zip(*stored(sides), strict=True)
    )
    share = jnp.abs(delay) / span
    depth = jnp.maximum(jnp.minimum(share * (1 - corner), (1 - share) * corner), 0)
    moved = stored(here[:, None, None] + span * (share * chord - share * (1 - share) / 2 * curve - depth * kick))
    strength = jnp.sqrt(dot(here[3:], here[3:]))
    moved = jnp.concatenate([moved[:3], normalised(moved[3:] / strength) * strength])

    instrument = model if around.source is None else dataclasses.replace(model, source=around.source)
    then, now = instrument.read(moved), instrument.read(here)
    vague = span * (share * loose + CORNER_DOUBT * depth * abs(kick))
    slopes = jnp.concatenate([then.by_position, then.by_moment])
    rate = total(slopes * ((sides[0][0] - sides[1][0]) / 2)[:, None, None]) / tick
    known = jnp.isfinite(poses[0, AROUND])
    parts = (then.value - now.value, jnp.sqrt(total((slopes * vague) ** 2) + TINY), rate)
    return tuple(MICROTESLA * model.unslotted(jnp.where(known, part, 0)).T for part in parts)


def _side(velocities: Array, spans: Array, errors: Array) -> tuple[Array, ...]:
    """The interval after the middle frame: its chord's velocity, curvature, corner's kick and time, and length.

    Last comes how far all that may be off, for each interval that passes.
    """

    def size(vector: Array) -> Array:
        return jnp.nan_to_num(total((vector / errors) ** 2) / len(vector), nan=jnp.inf, posinf=jnp.inf)

    def clear(squared: Array) -> Array:
        """The share of a second difference that is more than its noise, whose variance is six times a pose's."""
        return 1 - 1 / (1 + (squared / (6 * CLEAR**2)) ** 2)

    before, first, second, after = (velocities[:, i + 1] - velocities[:, i] for i in range(AROUND - 2, AROUND + 2))
    # A corner spoils two kicks in a row, so one of these two is clean.
    curve = jnp.nan_to_num(jnp.where(size(before) < size(after), before, after))
    curve *= clear(size(curve))
    first, second = jnp.nan_to_num(first - curve), jnp.nan_to_num(second - curve)
    kick = first + second
    corner = jnp.clip(total(second * kick / errors**2) / (len(kick) * size(kick) + TINY), 0, 1)
    real = clear(size(kick) * jnp.minimum(corner, 1 - corner) ** 2)
    odd = second - corner * kick
    chord, behind = velocities[:, AROUND], velocities[:, AROUND - 1]
    unknown = jnp.where(jnp.isnan(behind), UNKNOWN_SPEED, abs(first) + abs(jnp.nan_to_num(before)))
    loose = jnp.where(
        jnp.isnan(chord), unknown, abs(odd) * clear(size(odd)) / 2 + CORNER_DOUBT * abs(first) * clear(size(first))
    )
    # Where the path is smooth, the velocity through the frame is less noisy than the chord's.
    chord = (
        jnp.nan_to_num(jnp.where(jnp.isnan(chord), behind, chord)) - first * (1 - clear(size(first))) * (1 - real) / 2
    )
    return chord, curve, kick * real, corner, jnp.nan_to_num(spans[AROUND], nan=1.0), loose
