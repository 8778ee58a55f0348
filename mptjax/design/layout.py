"""`optimise_layout`, and the sweep over the number of sensors."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from mptjax._core.arrays import Numeric, as_precision
from mptjax._core.backend import on_cpu
from mptjax._core.checks import as_vectors
from mptjax._core.errors import InputError
from mptjax._runtime.progress import progress_bar
from mptjax._runtime.threads import in_parallel
from mptjax.design.constraints import constraints_of, starting_layouts
from mptjax.design.descent import Design, Stage, descend, evaluate, turnable, with_design
from mptjax.design.objectives import objective_of
from mptjax.design.surface import project
from mptjax.rig.rig import Rig
from mptjax.rig.volume import Box
from mptjax.simulation.scenario import random_poses
from mptjax.solve.model import model_of
from mptjax.sources.source import Source, closed

BATCH, POOL = 128, 1600
"""Poses in a batch, and batches in a pool. One pool is for the descent, one for choosing, one for the final score."""
STAGES = (Stage(150, 1, 0.03), Stage(200, 4, 0.01), Stage(150, 24, 0.002))
"""Many starts get a rough descent, and after each stage the best quarter goes on to a finer one."""


class Layout(NamedTuple):
    """The new `rig`, and the objective `before` and `after`, in `unit`, on poses that the search never saw."""

    rig: Rig
    before: float
    after: float
    unit: str

    def __repr__(self) -> str:
        return f"Layout({self.rig.sensors} sensors, {self.before:.4g} → {self.after:.4g} {self.unit})"


def optimise_layout(
    rig: Rig,
    *,
    objective: str | Callable[[Any], Any] = "position",
    poses: tuple[Any, Any] | None = None,
    starts: int = 32,
    seed: int = 0,
    progress: bool = False,
) -> Layout:
    """Move the sensors over the rig's `mount`, and turn the single-axis ones, to lower the error bound.

    The bound takes the strength as unknown, so the layout does not depend on knowing it well.

    Args:
        objective: "position" or "orientation" (the RMS error), "worst" (the RMS position error of the worst 5% of
            poses), "logdet" (of the position's covariance), or a JAX function of the covariances (poses, 6, 6).
        poses: your own positions and moments, each (n, 3), in place of uniform ones in the volume.
        starts: how many layouts to start from. The first is the rig's own.
    """
    rig = as_precision(rig, float)
    _check(rig, poses, starts)
    assert rig.mount is not None
    goal, random = objective_of(objective), np.random.default_rng(seed)
    origin = project(rig.mount.surface, rig.positions[0])
    pools, volume, strength = _pools(rig, poses, seed, origin)
    limits = constraints_of(rig, volume, strength)
    positions = starting_layouts(limits, rig.positions, starts, random)
    axes = random.normal(size=(starts, rig.channels, 3))
    axes *= (np.linalg.norm(rig.axes, axis=-1) / np.linalg.norm(axes, axis=-1))[..., None]
    axes = np.where(turnable(rig, limits) & (np.arange(starts) > 0)[:, None, None], axes, rig.axes)
    designs = [Design(*pair) for pair in zip(positions - origin, axes, strict=True)]
    local = limits._replace(mount=rig.mount.moved(-origin), volume=volume.rescaled(origin, 1))
    moving = rig.replace(source=rig.source and closed(rig.source))

    def improve(job: tuple[list[Design], Stage, int]) -> list[Design]:
        group = jax.tree.map(lambda *a: np.resize(np.array(a, pools[0].dtype), (width, *a[0].shape)), *job[0])
        found = descend.compiled(objective=goal)(moving, local, group, pools[0], job[1], jax.random.key(job[2]))
        return [Design(*pair) for pair in zip(*jax.device_get(found), strict=True)][: len(job[0])]

    def value(design: Design, pool: int) -> float:
        design = jax.tree.map(lambda a: np.asarray(a, pools[0].dtype), design)
        return float(evaluate.compiled(objective=goal)(moving, design, pools[pool]))

    width, own = 2 if on_cpu() else starts, designs[0]
    with progress_bar("Optimising", progress) as show:
        for number, stage in enumerate(STAGES):
            jobs = [(designs[i : i + width], stage, random.integers(1 << 30)) for i in range(0, len(designs), width)]
            designs = [design for group in in_parallel(improve, jobs) for design in group]
            designs += [own] * (stage is STAGES[-1])
            values = in_parallel(lambda design: value(design, 1), designs)
            designs = [designs[i] for i in np.argsort(values)[: max(4, len(designs) // 4)]]
            show((number + 1) / len(STAGES), f"{goal.score(min(values)):.4g} {goal.unit}")
    positions = np.where(limits.free[:, None], project(rig.mount.surface, designs[0].positions + origin), rig.positions)
    best = with_design(rig, Design(positions, np.where(turnable(rig, limits), designs[0].axes, rig.axes)))
    model_of(best.replace(moment=None), np.dtype(np.float32))  # refuses a rig that still cannot determine a pose
    before, after = (goal.score(value(Design(r.positions - origin, r.axes), 2)) for r in (rig, best))
    return Layout(best, before, after, goal.unit)


def _check(rig: Rig, poses: Any, starts: int) -> None:
    needs: dict[str, Any] = {"a [mount]": rig.mount, "its [noise]": rig.noise}
    if poses is None:
        needs |= {"a [volume]": rig.volume, "the magnet's strength ([magnet] moment)": rig.moment}
    if missing := [name for name, value in needs.items() if value is None]:
        raise InputError(f"a layout needs {' and '.join(missing)}, which the rig does not give")
    if rig.channels < (needed := rig.instrument(float).source.unknowns):
        raise InputError(f"too few channels: the rig has {rig.channels}, and a pose needs {needed}")
    if not 1 <= starts <= 4096:
        raise InputError(f"starts must be from 1 to 4,096, got {starts}")


def _pools(rig: Rig, poses: Any, seed: int, origin: Numeric) -> tuple[list[jax.Array], Any, Any]:
    """Three pools of poses about `origin`, the region that they fill, and the largest strength."""
    volume, count = rig.volume, 3 * POOL * BATCH
    if poses is None:
        assert volume is not None
        strength: Any = rig.moment
        drawn = np.hstack(random_poses(jax.random.key(seed), volume.rescaled(origin, 1), strength, count))
    else:
        given = np.hstack(
            [np.reshape(a, (-1, 3)) for a in np.broadcast_arrays(*(as_vectors(a, "poses") for a in poses))]
        )
        if not len(given := given[np.isfinite(given).all(1) & given[:, 3:].any(1)]):
            raise InputError("none of the poses has a finite position and a moment")
        volume = volume or Box(given[:, :3].min(0) - 1e-9, given[:, :3].max(0) + 1e-9)
        strength = max(np.linalg.norm(given[:, 3:], axis=1).max(), rig.moment or 0)
        drawn = given[np.random.default_rng(seed).integers(len(given), size=count)] - np.append(origin, [0, 0, 0])
    return [jnp.asarray(pool.swapaxes(1, 2)) for pool in drawn.reshape(3, POOL, BATCH, -1)], volume, strength


def with_sensor_count(rig: Rig, count: int) -> Rig:
    """The rig's fixed sensors, then its free ones, repeated under new names as often as it takes to make `count`."""
    fixed = np.isin(rig.names, () if rig.mount is None else rig.mount.fixed)
    if count < max(int(fixed.sum()), 1):
        raise InputError(f"{count} sensors are too few: the mount fixes {fixed.sum()}, and a rig needs at least one")
    order = np.append(np.flatnonzero(fixed), np.resize(np.flatnonzero(~fixed | fixed.all()), count - fixed.sum()))
    spare = (
        name for number in range(1, 2 * count + rig.sensors) if (name := f"s{number}") not in map(str.lower, rig.names)
    )
    return rig.select(order, [rig.names[i] if i not in order[:k] else next(spare) for k, i in enumerate(order)])


def sensor_sweep(
    rig: Rig,
    counts: Iterable[int] = (3, 4, 5, 6, 8, 10, 12, 16, 24, 32),
    *,
    target: float | None = None,
    **options: Any,
) -> list[Layout]:
    """The best layout for each number of sensors, up to the first whose objective is at most `target`.

    Counts that give fewer than six channels are skipped. The `options` are those of `optimise_layout`.
    """
    layouts: list[Layout] = []
    needed = (rig.source or Source).unknowns
    for count in counts:
        if (trial := with_sensor_count(rig, max(count, len(rig.mount.fixed) if rig.mount else 0))).channels >= needed:
            layouts.append(optimise_layout(trial, **options))
            if target is not None and layouts[-1].after <= target:
                break
    if not layouts:
        raise InputError(f"too few channels: none of these counts gives the {needed} that a pose needs")
    return layouts
