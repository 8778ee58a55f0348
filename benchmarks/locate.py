"""`locate` and `solve_pair`: speed beside Numba and SciPy, and accuracy against the Cramér-Rao bound."""

import sys

import jax
import numpy as np

import mptjax as mpt
from benchmarks import peers
from benchmarks.common import announce, header, mahalanobis, noisy, poses, rms, row, seconds, sphere_rig, steady


def speed(random):
    from benchmarks.numba_solver import gauss_newton

    rig, frames = mpt.scenario("cube").rig, 1_000_000
    position, moment = poses(0.01, 0.09, 0.05, frames, random)
    readings = noisy(rig, position, moment, random)
    wide, starts = readings.astype(float), np.hstack([position, moment]) + random.normal(0, 1e-3, (frames, 6))
    print(f"First call, on 10,000 frames: {seconds(lambda: mpt.locate(rig, readings[:10_000])):.2f} s")
    solvers = {
        "`locate`": (frames, lambda: mpt.locate(rig, readings).position),
        "Numba Gauss-Newton": (frames, lambda: gauss_newton(rig.positions, wide, starts)[:, :3]),
        "SciPy loop": (500, lambda: peers.scipy_loop(rig.positions, wide[:500], starts[:500])[:, :3]),
    }
    rates = [count for count, _ in solvers.values()] / steady(*(call for _, call in solvers.values()))
    header("cube", "frames/s", "`locate` is faster by", "RMS error (mm)")
    for (name, (count, call)), rate in zip(solvers.items(), rates, strict=True):
        row(name, f"{rate:,.0f}", rates[0] / rate, 1e3 * rms(call() - position[:count]))
    single = steady(
        lambda: [mpt.locate(rig, readings[i : i + 1]).position for i in range(200)],
        lambda: peers.scipy_loop(rig.positions, wide[:200], starts[:200]),
    )
    print(f"\nOne frame: locate {5 * single[0]:.3f} ms, SciPy {5 * single[1]:.3f} ms")

    pair = mpt.scenario("paper").rig
    clean = np.asarray(pair.measure(position[:100_000], moment[:100_000]))
    times = steady(
        lambda: mpt.solve_pair(pair.positions, clean.reshape(-1, 2, 3)),
        lambda: peers.scipy_loop(pair.positions, clean[:500].astype(float), starts[:500]),
    )
    ours, theirs = (100_000, 500) / times
    print(f"Two sensors: solve_pair {ours:,.0f} frames/s, SciPy {theirs:,.0f}; faster by {ours / theirs:.0f}")


def sources(random):
    point = mpt.scenario("cube").rig
    rigs = (point, point.replace(source=mpt.CylinderMagnet(0.003, 0.006)))
    position, moment = poses(0.01, 0.09, 0.05, 300_000, random)
    readings = [noisy(rig, position, moment, random) for rig in rigs]
    times = steady(*(lambda rig=rig, y=y: mpt.locate(rig, y) for rig, y in zip(rigs, readings, strict=True)))
    print(f"A stated cylinder takes {times[1] / times[0]:.2f} times as long as a point")


def roots(random):
    sensors, (position, moment) = mpt.scenario("paper").rig.positions, poses(0, 0.1, 1e-3, 100_000, random)
    with jax.enable_x64():
        fields = np.asarray(mpt.dipole_field(position, moment, sensors))
        for dtype, within in ((np.float64, 1e-6), (np.float32, 1e-3)):
            found = mpt.solve_pair(sensors, fields.astype(dtype))
            close = np.linalg.norm(found.position - position[:, None], axis=-1) < 0.1 * within
            print(f"solve_pair, {dtype.__name__}: true pose to {within} L in {(close & found.valid).any(1).mean():.3%}")


def accuracy(random, frames=50_000):
    cube, inner, quiet = mpt.scenario("cube").rig, (0.01, 0.09), mpt.Noise(5e-8)
    grid = np.indices((4, 4, 1)).reshape(3, -1).T / 30
    above = ([0, 0, 0.02], [0.1, 0.1, 0.07])
    cases = [("cube", cube, inner, 1, 0), ("cube, no volume or noise", cube, inner, 1, 0)]
    cases += [("4 × 4 plane", mpt.Rig.triaxial(grid, volume=mpt.Box(*above), noise=cube.noise), above, 1, 0)]
    cases += [(f"{n} at random", sphere_rig(n, random, noise=quiet), inner, 1, 0) for n in (4, 4, 8, 16, 32)]
    cases += [
        (f"{name} {change}", rig, box, *how)
        for name, rig, box, *_ in (cases[0], cases[2], cases[3])
        for change, how in CHANGES
    ]
    header("rig", "RMS error / bound", "ok", "ok yet 6σ off", "95% regions cover")
    for name, rig, box, scale, shift in cases:
        rig = rig.replace(
            positions=scale * rig.positions + shift, volume=rig.volume.rescaled(-shift / scale, 1 / scale)
        )
        position, moment = poses(*(scale * np.array(box) + shift), 0.05 * scale**3, frames, random)
        bound = np.sqrt(np.einsum("nii", mpt.error_bound(rig, position, moment)[:, :3, :3].astype(float)).mean())
        fit = mpt.locate(
            rig.replace(volume=None, noise=None) if "no volume" in name else rig, noisy(rig, position, moment, random)
        )
        distance = mahalanobis(fit, position)
        row(
            name,
            rms(fit.position - position) / bound,
            f"{fit.ok.mean():.3%}",
            np.sum(fit.ok & (distance > 36)),
            f"{np.mean(distance < 7.815):.1%}",
        )


CHANGES = (("× 0.01", (0.01, 0)), ("× 100", (100, 0)), ("moved 10 m", (1, 10)))

if __name__ == "__main__":
    announce()
    for part in sys.argv[1:] or ("speed", "sources", "roots", "accuracy"):
        globals()[part](np.random.default_rng(2027))
