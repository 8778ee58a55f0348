"""What a channel reads because it is read before or after its frame's time.

The magnet's path through a frame comes from the poses of the frames around: a parabola through seven where that
fits, and else a cubic, unless the velocity changes suddenly. A collision a share τ of the way to the next frame shows
as 1 − τ of its kick at this frame and τ at the next. The path is then a parabola up to that corner, and takes the kick
there.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mptjax._core.arrays import TINY, Numeric, dot, namespace, norm, normalised
from mptjax._core.lanes import Count, map_tiles, stored, tile_size, total
from mptjax._runtime.blocks import frame_by_frame, map_blocks
from mptjax._runtime.kernels import Kernel
from mptjax.conditions.clock import When
from mptjax.results import Status
from mptjax.rig.instrument import ANYWHERE, MICROTESLA
from mptjax.rig.noise import noise_variance
from mptjax.solve.fit import fit_recordings
from mptjax.solve.frames import NoiseLevel, Observed
from mptjax.solve.model import Model
from mptjax.solve.several.layout import separated
from mptjax.solve.verdict import Rows
from mptjax.sources.source import Source

AROUND = 3
"""The frames on each side that shape the path."""
GAP = 3.5
"""Frames more than this many typical intervals apart are no neighbours."""
CLEAR = 2.0
"""A corner or a curvature counts by half where it is this many times its error."""
THIRD = 0.15
"""A steady spin's third derivative, over the cube of its speed, acts like this much error in each pose."""
CORNER_DOUBT = 0.22
"""The share of a corner's kick that is in doubt in each channel. All share that error, so it is generous."""
SHARED = 8.0
"""What a doubt far beyond the noise adds to the factor on a path's covariance: it triples the standard errors."""
RESIDUE = 0.01
"""The share of the whole effect that is in doubt, as the delays and the path are only estimates."""
LEG = 0.2
"""A squared kick beside a corner is its leg's curvature if under this share of the corner's, or else another one."""
SMOOTH = 2.0
"""The frames around lie on a parabola if their squared distances from it are under so many times their variance."""
UNKNOWN_SPEED = 0.1
"""What a pose may do in an interval, in rig sizes and radians, where no neighbour shows it."""


def _parabola() -> list[list[float]]:
    """The weights of the velocities around in a fitted slope, a fitted curvature, and the orthonormal remainders."""
    powers = np.vander(np.arange(-AROUND, AROUND + 1), increasing=True)
    rows = np.vstack([np.linalg.pinv(powers[:, :3])[1:] * [[1], [2]], np.linalg.qr(powers)[0].T[3:]])
    return (-np.cumsum(rows, 1)[:, :-1]).tolist()


_PARABOLA = _parabola()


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
    fits = fit_recordings(model, observed.leniently(), block, thorough=False)
    rough = lagged(model, observed, fits, when, delay, block).leniently()
    final = lagged(model, observed, fit_recordings(model, rough, block, thorough=False), when, delay, block)
    return final, fit_recordings(model, final, block)


def lagged(model: Model, observed: Observed, fits: Rows, when: When, delay: Numeric, block: int) -> Observed:
    """`observed`, with what each channel's `delay` (recordings, channels) adds along the path through the `fits`."""
    effect, doubt, _ = lag_of(model, observed, fits, when, delay, block)
    return observed._replace(disturbance=observed.disturbance + effect, doubt=doubt)


def widening_by_lag(observed: Observed, noise: NoiseLevel) -> Numeric:
    """The factor on a path's covariance. The doubt is one error of all channels, and it pulls the neighbours."""
    if observed.doubt is None:
        return np.ones((1, 1), noise.absolute.dtype)
    xp = namespace(observed, noise)
    variance = noise_variance(noise.absolute[:, None, None], noise.relative[:, None, None], observed.readings)
    share = xp.pad(xp.nan_to_num(observed.doubt**2 / variance).mean(-1), ((0, 0), (1, 1)))
    share = xp.maximum(share[:, 1:-1], xp.maximum(share[:, :-2], share[:, 2:]))
    return 1 + SHARED * share / (1 + share)


def lag_of(model: Model, observed: Observed, fits: Rows, when: When, delay: Numeric, block: int) -> tuple[Numeric, ...]:
    """For each reading: what its delay adds (T), the doubt about that, and its rate of change (T/s)."""
    xp, frames = namespace(fits, when), fits.status.shape[1]
    if model.magnets > 1:
        source, when, delay = jax.tree.map(model.for_each_magnet, (observed.source, when, delay))
        each = lag_of(model.alone, observed._replace(source=source), separated(fits), when, delay, block)
        effect, doubt, rate = (a.reshape(-1, model.magnets, *a.shape[1:]) for a in each)
        return effect.sum(1), norm(doubt, 1), rate.sum(1)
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
def _lag_block(model: Model, rows: _Around, count: Count) -> tuple[Numeric, ...]:
    return map_tiles(lambda part: _lag(model, part), rows, tile_size(len(rows.poses), model.channels), count)


def _lag(model: Model, around: _Around) -> tuple[Numeric, ...]:
    poses, seconds, errors = stored([jnp.transpose(a) for a in (around.poses, around.seconds, around.errors)])
    here, spans = jnp.nan_to_num(poses[:, AROUND], nan=ANYWHERE), jnp.diff(seconds, axis=0)
    tick = jnp.nan_to_num(jnp.fmin(spans[AROUND - 1], spans[AROUND]), nan=1.0) + TINY
    spans = jnp.where((spans > 0) & (spans < GAP * tick), spans / tick, jnp.nan)
    strength = jnp.sqrt(dot(here[3:], here[3:]))
    path = _path(stored(jnp.diff(poses, axis=1) / spans), jnp.nan_to_num(errors), strength)
    forward, velocity, curve, third, kick, corner, loose = (part[..., None, None, :] for part in path)

    u = forward * model.slotted(jnp.transpose(around.delay)) / tick
    past = jnp.maximum(u - corner, 0) / (1 - corner)
    moved = stored(here[:, None, None] + u * (velocity + u / 2 * curve + (u * u - 1) / 6 * third) + past * kick)
    moved = jnp.concatenate([moved[:3], normalised(moved[3:] / strength) * strength])
    instrument = model if around.source is None else dataclasses.replace(model, source=around.source)
    then, now = instrument.read(moved), instrument.read(here)
    slopes = stored(jnp.concatenate([then.by_position, then.by_moment]))
    parts = (
        then.value - now.value,
        jnp.sqrt(u * u * total((slopes * loose) ** 2) + (RESIDUE * (then.value - now.value)) ** 2 + TINY),
        forward * total(slopes * velocity) / tick,
    )
    return tuple(MICROTESLA * model.unslotted(jnp.where(jnp.isfinite(poses[0, AROUND]), a, 0)).T for a in parts)


class _Path(NamedTuple):
    """The path through a frame, in intervals. Time runs `forward` (1) or back (−1), so that any corner comes after.

    At the `corner` the path leaves its polynomial, to be `kick` away from it by the next frame. `loose` is how far it
    may be off for each interval that passes.
    """

    forward: Array
    velocity: Array
    curve: Array
    third: Array
    kick: Array
    corner: Array
    loose: Array


def _path(velocities: Array, errors: Array, strength: Array) -> _Path:
    turning = jnp.nan_to_num(jnp.fmin(*(total(velocities[3:, i] ** 2) for i in (AROUND - 1, AROUND)))) / strength**2
    errors = jnp.repeat(jnp.stack([errors[0], jnp.hypot(errors[1], THIRD * strength * turning**1.5)]), 3, 0) + TINY**0.5

    def size(vector: Array) -> Array:
        return jnp.nan_to_num(total((vector / errors) ** 2) / len(vector), nan=jnp.inf, posinf=jnp.inf)

    def clear(vector: Array) -> Array:
        """How far a third difference is more than its noise, whose variance is 20 times a pose's."""
        return 1 - 1 / (1 + (size(vector) / (20 * CLEAR**2)) ** 3)

    earlier, before, own, after, later = jnp.diff(velocities, axis=1).swapaxes(0, 1)
    # The sum and the first moment of three kicks give a corner whatever the middle pose, which that corner biases.
    first, middle, last = (jnp.nan_to_num(kick) for kick in (before, own, after))
    left, right = (jnp.where(size(k) < LEG * size(first + middle + last), k * clear(k), 0) for k in (earlier, later))
    change, moment = first + middle + last - 1.5 * (left + right), (last - right) - (first - left)
    time = total(moment * change / errors**2) / (len(change) * size(change) + TINY)
    corner, quiet_before = jnp.minimum(abs(time), 1 - 1 / GAP**2), size(before) <= size(after)
    sharp = stored(clear(jnp.nan_to_num(own - jnp.where(quiet_before, before, after))))

    forward = jnp.where((sharp > 0.5) & jnp.isfinite(before[0] + after[0]), time >= 0, quiet_before)
    forward &= jnp.isfinite(velocities[0, AROUND - 1])
    behind = jnp.where(forward, velocities[:, AROUND - 1], -velocities[:, AROUND])
    beside, leg = jnp.where(forward, before, after), jnp.where(forward, left, right)
    beside = jnp.where(jnp.isnan(beside), middle, beside)
    third, kick = (1 - sharp) * jnp.nan_to_num(own - beside), sharp * (1 - corner) * change
    curve = (1 - sharp) * beside + sharp * leg + third
    # What one corner does not explain is a second one.
    odd = sum(abs(part) * clear(part) for part in (moment - time * change, beside - leg))
    loose = jnp.where(jnp.isnan(own), abs(beside) + CLEAR * errors, sharp * odd / 2 + CORNER_DOUBT * abs(kick))
    loose = jnp.where(jnp.isnan(behind), UNKNOWN_SPEED, loose)
    sign, velocity = 2.0 * forward - 1, jnp.nan_to_num(behind) + curve / 2
    # Where a parabola fits all the frames around, it is far less noisy. That matters for a magnet that moves slowly.
    slope, bend, *rest = (
        total(np.array(row, velocities.dtype)[:, None, None] * velocities.swapaxes(0, 1)) for row in _PARABOLA
    )
    rough = stored(1 - 1 / (1 + (sum(map(size, rest)) / (len(rest) * SMOOTH)) ** 6))
    velocity, curve = (
        rough * a + (1 - rough) * jnp.nan_to_num(b) for a, b in ((velocity, sign * slope), (curve, bend))
    )
    return stored(_Path(sign, velocity, curve, rough * third, rough * kick, corner, rough * loose))
