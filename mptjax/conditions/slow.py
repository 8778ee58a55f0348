"""The part of the residuals that neighbouring frames share, which no smoothing averages away.

The product of each residual with the next frame's shows it. It is fitted as a variance for each channel that grows
with its sensor's field, and is carried to the pose through one frame's gain, without reduction.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric
from mptjax._core.lanes import Count, gram, map_tiles, outer, own_blocks, product, tile_size, total
from mptjax._runtime.blocks import frame_by_frame, map_blocks
from mptjax._runtime.kernels import Kernel
from mptjax.conditions.evidence import Posed
from mptjax.conditions.scene import SEPARABLE, Scene
from mptjax.rig.instrument import MICROTESLA
from mptjax.solve.frames import Observed, from_si, pose_units, prepare
from mptjax.solve.model import Model
from mptjax.solve.newton import linearised, normal_equations, solved
from mptjax.solve.several.layout import as_recordings

STEPS = np.array([0, 2, 4, 8, 16, 32, 64, 128.0])
"""The fields, in typical ones, at which the relative error may rise. A sensor is least linear beside the magnet."""
SHOWN = 4.0
"""How many standard errors of itself a part must be."""
LASTING = range(1, 13)
"""The lags that together show a faint error, and how fast a plain one decays."""
MARGIN = 2.0
"""The factor on the variance. A slow error is only a few draws, and the few that the poses absorb are never seen."""
STRETCHES = 4
"""A drift or a passing source is not steady, so the level is that of the worst of so many stretches."""


class Slow(NamedTuple):
    """A channel's slow variance (µT²) is `absolute`, plus its sensor's squared field times each of the `relative` parts
    whose step, in `typical` fields, that field exceeds.

    `persistence` is the correlation from one frame to the next. `unresolved` is the part of `absolute` that comes from
    disturbances which the poses absorb, and which no residual shows.
    """

    absolute: Numeric
    relative: Numeric
    typical: Numeric
    persistence: Numeric
    unresolved: Numeric

    @classmethod
    def none(cls, dtype: np.dtype, recordings: int = 1) -> "Slow":
        zero = np.zeros(recordings, dtype)
        return cls(zero, np.zeros((recordings, len(STEPS)), dtype), zero + 1, zero + 1, zero)

    @property
    def is_shown(self) -> bool:
        """Whether the residuals of any recording show a slow error."""
        return bool((self.absolute > self.unresolved).any() or self.relative.any())

    def with_unresolved(self, variance: Numeric) -> "Slow":
        variance = variance.astype(self.absolute.dtype)
        return self._replace(absolute=self.absolute + variance, unresolved=self.unresolved + variance)

    def at_least(self, share: Callable[[np.ndarray], np.ndarray]) -> "Slow":
        """One recording's slow error, with a relative one of no less than `share` of each field (T)."""
        least = share(np.append(STEPS[1:], 2 * STEPS[-1]) * float(self.typical[0]) * MICROTESLA) ** 2
        levels = np.maximum.accumulate(np.maximum(np.cumsum(self.relative, -1), least), -1)
        return self._replace(relative=np.diff(levels, prepend=0).astype(self.relative.dtype))

    def only_unresolved(self) -> "Slow":
        return self._replace(absolute=self.unresolved, relative=0 * self.relative)


def sensor_fields(scene: Scene) -> Float[np.ndarray, "frames channels"]:
    """For each channel, the size (µT) of what its sensor reads of the magnet."""
    counts = scene.model.counts
    return np.repeat(np.sqrt(np.add.reduceat(scene.signal**2, np.cumsum((0, *counts[:-1])), -1)), counts, -1)


def slow_part(scene: Scene, unresolved: float = 0.0) -> Slow:
    """The slow error that the scene shows, beside an `unresolved` variance (µT²). A wrong strength is none."""
    if np.count_nonzero(scene.dof) <= len(STEPS):
        return Slow.none(scene.model.dtype)
    scene = scene.less(
        scene.fitted(scene.signal[..., None], np.ones((1, scene.model.channels)), np.zeros((1, 1))).effect
    )
    sizes, absorbed, weights = sensor_fields(scene), scene.absorbed, scene.weights
    typical, kept = float(np.median(sizes[scene.dof > 0])), (1 - np.einsum("fkc,fkc->fc", absorbed, absorbed)).clip(0)
    # Each product over its deviation under white noise. A frame's channels share its degrees of freedom.
    say = np.sqrt(scene.dof[:, None] / (weights > 0).sum(1, keepdims=True).clip(1)) / (kept + SEPARABLE) * (weights > 0)
    laws = [1 + 0 * sizes, *(sizes**2 * (sizes > step * typical) for step in STEPS)]
    columns = np.stack([say * _left_of(absorbed, kept, weights**2 * law) for law in laws], -1)

    def fitted(lags: range) -> tuple[np.ndarray, float]:
        """The parts that these lags show, and their mean product."""
        products, count = scene.lag_products(lags)
        stretches = np.arange(STRETCHES) * len(count) // STRETCHES
        normal = np.add.reduceat(count[:, None, None] * (columns.mT @ columns), stretches)
        target = np.add.reduceat(np.einsum("fck,fc->fk", columns, say * products), stretches)
        parts = _significant_parts(normal.sum(0), target.sum(0))
        information = parts @ normal @ parts + 1e-30
        worst = max(1.0, np.max(target @ parts / information - information**-0.5))
        return worst * parts, products.sum() / max(count.sum(), 1)

    (brief, first), (lasting, later) = fitted(range(1, 2)), fitted(LASTING)
    relative = MARGIN * np.diff(np.maximum(np.cumsum(brief[1:]), np.cumsum(lasting[1:])), prepend=0)
    persistence = np.clip(later / first, 0, 1) ** (1 / (np.mean(LASTING) - 1)) if brief.any() and first > 0 else 1.0
    parts = (MARGIN * max(brief[0], lasting[0]) + unresolved, relative, typical, persistence, unresolved)
    return Slow(*(np.array([part], scene.model.dtype) for part in parts))


def _left_of(absorbed: np.ndarray, kept: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """The diagonal of Q·diag(variances)·Q: what each residual holds of independent errors."""
    spread = (absorbed * variances[:, None]) @ absorbed.mT @ absorbed
    return variances * (2 * kept - 1) + np.einsum("fkc,fkc->fc", absorbed, spread)


def _significant_parts(normal: np.ndarray, target: np.ndarray) -> np.ndarray:
    """The least-squares fit, with no part negative, of as many unknowns as each add a significant gain."""
    scale = np.sqrt(np.diag(normal)) + 1e-30
    root = np.linalg.cholesky(normal / np.outer(scale, scale) + 1e-9 * np.eye(len(scale))).T
    target = np.linalg.solve(root.T, target / scale)
    chosen, best, left = list[int](), np.zeros(len(scale)), float(target @ target)
    while others := [i for i in range(len(scale)) if i not in chosen]:
        trials = [(scipy.optimize.nnls(root[:, [*chosen, i]], target), i) for i in others]
        (parts, misfit), index = min(trials, key=lambda trial: trial[0][1])
        if left - misfit**2 < SHOWN**2:
            break
        chosen, left = [*chosen, index], misfit**2
        best[chosen] = parts
    return best / scale


def slow_covariance(model: Model, posed: Posed, present: Numeric, slow: Slow, hold: bool, block: int) -> Numeric:
    """What `slow` adds to each magnet's covariance, in SI units, if the channels that are `present` all read it.

    The readings of `posed` are not used, so a frame that a track bridges gets as much as its neighbours.
    """
    rows = posed._replace(observed=posed.observed._replace(readings=present)), Slow(*(part[:, None] for part in slow))
    shared = model.holding(True), np.bool_(hold)
    return as_recordings(frame_by_frame(lambda part: map_blocks(_block, shared, part, block), rows))


@Kernel
def _block(shared: tuple[Model, Array], rows: tuple[Posed, Slow], count: Count) -> Array:
    model, hold = shared

    def tile(part: tuple[Posed, Slow]) -> Array:
        (seen, position, moment), slow = part
        known = jnp.isfinite(position + moment).all(1, keepdims=True)
        pose = jnp.concatenate(
            [(position - model.origin.repeat(model.magnets)) / model.length, moment / model.moment_unit], 1
        )
        instrument = model if seen.source is None else dataclasses.replace(model, source=seen.source)
        signal = instrument.read(jnp.where(known, pose, 3).T).value
        expected = MICROTESLA * model.unslotted(signal + model.offset).T + seen.disturbance
        readings = jnp.where(known & seen.readings, expected, jnp.nan)
        frames = prepare(model, Observed(readings, seen.disturbance, seen.trust, seen.source))
        pose = from_si(model, frames, position, moment)
        covariance = solved(frames, pose, normal_equations(model, frames, pose, hold), hold).covariance
        squares = total(jnp.asarray(signal) ** 2)
        beyond = squares > (STEPS.astype(pose.dtype)[:, None, None] * slow.typical) ** 2
        variance = slow.absolute + squares * total(beyond * slow.relative.T[:, None])
        spread = (jnp.sqrt(variance + 1e-30) * frames.weights / frames.scale).reshape(-1, len(position))
        gain = product(covariance, linearised(model, frames, pose, hold).jacobian * spread)
        own = own_blocks(gram(gain), model.magnets).reshape(*[len(pose) // model.magnets] * 2, model.magnets, -1)
        own *= outer(pose_units(model, frames))[:, :, None]
        return jnp.where(frames.used >= model.unknowns, own, 0).transpose(3, 2, 0, 1)

    return map_tiles(tile, rows, tile_size(len(rows[0].position), model.channels), count)
