"""Error maps beside NumPy, layouts beside regular ones and SciPy's differential evolution, and a fitted drag."""

import itertools
import sys
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy.optimize import differential_evolution

import mptjax as mpt
from benchmarks import peers
from benchmarks.common import announce, command, header, noisy, process, rms, row, seconds, steady
from mptjax.design.descent import value_of
from mptjax.design.objectives import Pool, objective_of
from mptjax.design.surface import project

BED, WALL = (mpt.Cylinder([0, 0, 0], [0, 0, 1], radius, 0.2) for radius in (0.05, 0.06))
STUDIES = {
    "cylinder": (BED, WALL),
    "box": (mpt.Box([0, 0, 0], [0.1, 0.1, 0.15]), mpt.Box([-0.01] * 3, [0.11, 0.11, 0.16])),
    "plane": (mpt.Box([-0.05, -0.05, 0.015], [0.05, 0.05, 0.06]), mpt.Plane([0, 0, 0], [0, 0, 1], [0.16, 0.16])),
}
SPACING = 0.01


def rings(count, levels, reach, twist, radius=0.06, middle=(0, 0, 0.1), phase=0.0):
    """`levels` equal rings spread over ± `reach` in height, each turned by `twist` of a gap from the last."""
    level, seat = np.divmod(np.arange(count), count // levels)
    angle = phase + 2 * np.pi * (seat + twist * level) / (count // levels)
    return middle + np.stack(
        [radius * np.cos(angle), radius * np.sin(angle), np.linspace(-reach, reach, levels)[level] * (levels > 1)], -1
    )


def regular(name, count):
    """Families of rings, helices, face patterns and grids, each over a range of sizes."""
    levels, twists = [n for n in (1, 2, 4, 8, 16) if count % n == 0], (0, 0.25, 0.382, 0.5)
    if name == "cylinder":
        return [rings(count, *shape) for shape in itertools.product(levels, np.arange(0.03, 0.1, 0.005), twists)]
    if name == "box":
        shapes = itertools.product(levels, np.arange(0.02, 0.09, 0.006), twists, (0, np.pi / 8, np.pi / 4))
        return [rings(count, n, reach, twist, 0.08, (0.05, 0.05, 0.075), phase) for n, reach, twist, phase in shapes]
    sizes, side = np.arange(0.01, 0.08, 0.003), {4: (2, 2), 8: (3, 3), 16: (4, 4)}[count]
    grid = np.indices((*side, 1)).reshape(3, -1).T / (side[0] - 1) * 2 - [1, 1, 0]
    layouts = [size * (grid[grid.any(1)] if count == 8 else grid) for size in sizes]
    for size, inner, phase in itertools.product(sizes, (0, 1, 2, 4), (0, np.pi / 4, np.pi / 12)):
        if inner < count - 2:
            core = rings(inner, 1, 0, 0, 0.4 * size * (inner > 1), (0, 0, 0)) if inner else np.zeros((0, 3))
            layouts.append(np.vstack([core, rings(count - inner, 1, 0, 0, size, (0, 0, 0), phase)]))
    return layouts


def study_rig(name, positions):
    volume, surface = STUDIES[name]
    return mpt.Rig.triaxial(
        positions, volume=volume, noise=mpt.Noise(2e-7), moment=0.05, mount=mpt.Mount(surface, SPACING)
    )


def pool(rig, seed, batches):
    poses = np.hstack(mpt.random_poses(jax.random.key(seed), rig.volume, 0.05, 128 * batches))
    keys = jax.random.split(jax.random.key(seed), batches)
    return Pool(jax.device_put(poses.reshape(batches, 128, 6).swapaxes(1, 2)), keys, np.zeros(3), None)


def score(rig, positions, poses):
    """The RMS position bound in mm, by the optimiser's own jitted objective; inf if the spacing is broken."""
    positions = project(rig.mount.surface, positions)
    if (np.linalg.norm(positions[:, None] - positions, axis=-1) + np.eye(len(positions))).min() < SPACING * (1 - 1e-6):
        return np.inf
    return 1e3 * value_of(rig.replace(positions=positions), poses, objective_of("position")) ** 0.5


def evolved(name, rig, budget):
    """Differential evolution over two coordinates a sensor, on 4,096 fixed poses, for `budget` seconds."""

    def placed(vector):
        u, v = vector.reshape(2, -1)
        if name == "plane":
            return np.stack([0.16 * u - 0.08, 0.16 * v - 0.08, 0 * u], -1)
        ring = np.stack([np.cos(2 * np.pi * u), np.sin(2 * np.pi * u)], -1)
        if name == "cylinder":
            return np.column_stack([0.06 * ring, 0.2 * v])
        ray = np.column_stack([ring * np.sin(np.pi * v)[:, None], np.cos(np.pi * v)])
        return rig.mount.surface.centre + 1.000001 * rig.mount.surface.half_extent * ray / abs(ray).max(
            1, keepdims=True
        )

    poses, end = pool(rig, 3, 32), time.perf_counter() + budget
    settings = {
        "maxiter": 10**6,
        "tol": 0,
        "polish": False,
        "seed": 0,
        "callback": lambda *_, **__: time.perf_counter() > end,
    }
    return placed(
        differential_evolution(
            lambda x: min(score(rig, placed(x), poses), 1e6), [(0, 1)] * 2 * rig.sensors, **settings
        ).x
    )


def rivals(*cases):
    header(
        "RMS bound (mm) on 204,800 fresh poses",
        "`optimise_layout`",
        "its time (s)",
        "best regular",
        "evolution, 10× the time",
    )
    for name, count in cases or itertools.product(STUDIES, (4, 8, 16)):
        layouts = regular(name, count)
        rig = study_rig(name, project(STUDIES[name][1], layouts[0]))
        fresh, rough = pool(rig, 2027, 1600), pool(rig, 4, 32)
        mpt.optimise_layout(rig, starts=1, seed=1)  # compiles, as the scores of the regular layouts do for the rival
        start, found = time.perf_counter(), mpt.optimise_layout(rig)
        elapsed = time.perf_counter() - start
        best = min(score(rig, layout, fresh) for layout in sorted(layouts, key=lambda p: score(rig, p, rough))[:8])
        row(
            f"{name}, {count}",
            score(rig, found.rig.positions, fresh),
            elapsed,
            best,
            score(rig, evolved(name, rig, 10 * elapsed), fresh),
        )


def study():
    with tempfile.TemporaryDirectory() as name:
        folder, start = Path(name), study_rig("cylinder", rings(8, 2, 0.1, 0.5))
        mpt.save_rig(start, folder / "rig.toml")
        elapsed, _ = command("layout", "--rig", folder / "rig.toml", "-o", folder / "best.toml", cache=folder / "cache")
        best = mpt.load_rig(folder / "best.toml").replace(moment=None)
    position, moment = jax.device_get(mpt.random_poses(jax.random.key(2027), BED, 0.05, 200_000))
    bounds = [
        1e3
        * np.einsum("nii", mpt.error_bound(r, position, moment, known_strength=False)[:, :3, :3]).mean(dtype=float)
        ** 0.5
        for r in (start, best)
    ]
    error = rms(mpt.locate(best, noisy(best, position, moment, np.random.default_rng(0))).position - position)
    print(
        f"Eight sensors: {bounds[0]:.4f} mm before, {bounds[1]:.4f} mm after, "
        f"locate {1e3 * error:.4f} mm; {elapsed:.1f} s as a command"
    )


def objectives(seed=2027, recordings=1000):
    """Each objective's layout, judged by `error_bound` on the sensors that are left, and by `track` itself.

    Every layout gets the same poses and paths, so the changes from the ordinary layout are paired.
    """
    start, blocks = study_rig("cylinder", rings(8, 2, 0.1, 0.5)), 10
    position, moment = jax.device_get(mpt.random_poses(jax.random.key(seed), BED, 0.05, 2_000_000))

    def bound_squares(rig):
        found = mpt.error_bound(rig, position, moment, known_strength=False)
        return np.einsum("nii", found[:, :3, :3]).reshape(blocks, -1).mean(1, dtype=float)

    def velocity_squares(rig):
        truth = jax.device_get(mpt.simulate(rig, seed=seed, recordings=recordings))
        error = mpt.track(rig, truth.readings, truth.times).velocity - truth.velocity
        return np.nanmean(np.sum(np.square(error, dtype=float), -1), -1), np.isnan(error).any(-1).sum()

    def compared(squares, ordinary):
        change = 100 * (squares - ordinary) / (ordinary.mean() + (ordinary.mean() * squares.mean()) ** 0.5)
        spread = change.std(ddof=1) / len(change) ** 0.5
        return f"{1e3 * squares.mean() ** 0.5:.4g} ({change.mean():+.2f} ± {spread:.2f}%)"

    header("Designed for", "its score", "bound (mm)", "worst sensor lost (mm)", "`track` (mm/s)", "empty frames")
    ordinary = None
    for objective in ("position", "velocity", "lost-sensor"):
        found = mpt.optimise_layout(start, objective=objective)
        lost = max((bound_squares(found.rig.select(np.delete(np.arange(8), sensor))) for sensor in range(8)), key=sum)
        velocity, empty = velocity_squares(found.rig)
        measures = (bound_squares(found.rig), lost, velocity)
        ordinary = ordinary or measures
        row(objective, 1e3 * found.after, *map(compared, measures, ordinary), empty)


def clipping(seed=2027):
    """The study with a range of 4,900 µT, which no place on the wall keeps the magnet from reaching."""
    found = mpt.optimise_layout(study_rig("cylinder", rings(8, 2, 0.1, 0.5)).replace(range=4.9e-3))
    position, moment = jax.device_get(mpt.random_poses(jax.random.key(seed), BED, 0.05, 200_000))
    readings = np.asarray(found.rig.record(jax.random.key(seed + 1), position, moment))
    error = rms(mpt.locate(found.rig.replace(moment=None), readings).position - position)
    print(f"{found}; on fresh poses {np.mean(abs(readings) >= found.rig.limit):.2e} clip, locate {1e3 * error:.4f} mm")


DRAG = 40.0


def settling(unknowns, time):
    """A fall from rest under linear drag. The unknowns are log(drag in 1/s), and the start's x and z in cm."""
    drag = jnp.exp(unknowns[0])
    fall = 9.81 / drag * (time + jnp.expm1(-drag * time) / drag)
    position = jnp.array([0.04 + unknowns[1] / 100, 0.05, 0.08 + unknowns[2] / 100 - fall])
    return position, jnp.array([jnp.sin(9 * time), 0, jnp.cos(9 * time)])


def fitted_drag(rig, readings, times, steps=400):
    """The maximum-likelihood drag by Adam, from half the truth and 3 mm off; and its error from the curvature."""

    def loss(unknowns):
        position, direction = jax.vmap(settling, (None, 0))(unknowns, times)
        return -mpt.log_likelihood(rig, readings, position, 0.05 * direction).sum()

    def step(_, state):
        change, moments = optimiser.update(jax.grad(loss)(state[0]), state[1])
        return state[0] + change, moments

    optimiser, start = (
        optax.adam(optax.cosine_decay_schedule(0.1, steps), b2=0.9),
        jnp.array([np.log(DRAG / 2), 0.2, -0.2]),
    )
    best = jax.lax.fori_loop(0, steps, step, (start, optimiser.init(start)))[0]
    return jnp.exp(best[0]), jnp.exp(best[0]) * jnp.linalg.inv(jax.hessian(loss)(best))[0, 0] ** 0.5


def drag(seed=2027, recordings=400):
    rig, true = mpt.scenario("cube").rig, np.array([np.log(DRAG), 0, 0])
    truth = mpt.simulate(rig, 200, seed=seed, recordings=recordings, strength=0.05, path=lambda t: settling(true, t))
    found, error = jax.device_get(jax.lax.map(lambda y: fitted_drag(rig, y, truth.times), truth.readings))
    scores = abs(found - DRAG) / error
    print(
        f"Drag of {DRAG} 1/s in {recordings} recordings: mean {found.mean():.4f}, scatter {found.std():.4f}, stated "
        f"error {error.mean():.4f}; {np.mean(scores < 1):.1%} within one and {np.mean(scores < 2):.1%} within two"
    )


def maps():
    rig, axis, moment = mpt.scenario("cube").rig, np.linspace(0.01, 0.09, 100), np.full(3, 0.05 / 3**0.5)
    grid = np.stack(np.meshgrid(axis, axis, axis, indexing="ij"), -1).reshape(-1, 3)

    def ours():
        return mpt.error_map(rig, x=axis, y=axis, z=axis, direction=moment, strength=0.05).position_error.values

    first = seconds(ours)
    times = steady(
        ours, lambda: peers.numpy_bound(rig.positions, grid, np.broadcast_to(moment, grid.shape), 2e-7), repeats=2
    )
    _, memory = process(
        "-c", "import mptjax as m; m.error_map(m.scenario('cube').rig, direction=[1, 1, 1], strength=0.05, points=100)"
    )
    print(
        f"A million poses: {times[0]:.2f} s ({first:.1f} s at first), NumPy {times[1]:.1f} s; "
        f"faster by {times[1] / times[0]:.1f}, in {memory:.0f} MB"
    )


if __name__ == "__main__":
    announce()
    for part in sys.argv[1:] or ("maps", "study", "objectives", "clipping", "drag", "rivals"):
        rivals((part.split("-")[0], int(part.split("-")[1]))) if "-" in part else globals()[part]()
