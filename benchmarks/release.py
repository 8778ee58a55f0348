"""This checkout beside another, in one run: `python -m benchmarks.release CHECKOUT [CASE ...]`.

Each checkout gets a process of its own, with an empty cache, and the two take turns on the same readings. A case gives
its errors, the time of its first call and its best steady time. Set MEASURED to the folder of the measured runs to
include them.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import mptjax as mpt

REPEATS, SECONDS = 5, 3.0
"""Each side is timed this often, and for at least this long."""
EARTH = np.array([2e-5, 0, 4.6e-5])


def rms(errors):
    return float(np.sqrt(np.nanmean(np.sum(np.square(errors, dtype=float), -1))))


def sphere(sensors, noise=5e-8):
    height, angle = (2 * np.arange(sensors) + 1) / sensors - 1, np.arange(sensors) * np.pi * (3 - 5**0.5)
    outward = np.stack([np.cos(angle) * np.sqrt(1 - height**2), np.sin(angle) * np.sqrt(1 - height**2), height], -1)
    return mpt.Rig.triaxial(0.05 + 0.09 * outward, volume=mpt.Box([0] * 3, [0.1] * 3), noise=mpt.Noise(noise))


def recording(name, frames, recordings=None):
    setup = mpt.scenario(name) if isinstance(name, str) else mpt.Scenario.of(sphere(name), strength=0.05)
    return setup.rig, jax.device_get(setup.simulate(frames, seed=2027, recordings=recordings))


def judged(truth):
    def errors(result):
        found = {"position": rms(result.position - truth.position), "ok": float(result.ok.mean())}
        if getattr(result, "velocity", None) is not None:
            found["velocity"] = float(mpt.metrics.noise_level(np.nan_to_num(result.velocity), truth.velocity).mean())
        return found | {"moment": rms(result.moment - truth.moment)}

    return errors


def solver(method, name, frames, recordings=None, blind=False, field=None):
    def prepare():
        rig, truth = recording(name, frames, recordings)
        readings = truth.readings if field is None else truth.readings + np.tile(field(frames), rig.sensors).astype("f")
        arguments = (rig.replace(noise=None) if blind else rig, readings) + (truth.times,) * ("track" in method)
        return lambda: getattr(mpt, method)(*arguments), judged(truth)

    return prepare


def walk(frames):
    steps = np.cumsum(np.random.default_rng(2027).normal(size=(frames, 3)), 0)
    return EARTH + 2e-6 * steps / np.ptp(steps, axis=0)


def over_poses(name):
    def prepare():
        rig, truth = recording("cube", 1_000_000)
        return lambda: getattr(mpt, name)(rig, truth.position, truth.moment), lambda a: {"size": float(abs(a).mean())}

    return prepare


def roots():
    rig, truth = recording("paper", 100_000)
    fields = np.asarray(mpt.dipole_field(truth.position, truth.moment, rig.positions))

    def errors(found):
        close = np.linalg.norm(found.position - truth.position[:, None], axis=-1) < 1e-4
        return {"found": float((close & found.valid).any(1).mean())}

    return lambda: mpt.solve_pair(rig.positions, fields), errors


def simulation():
    setup = mpt.scenario("cube")
    return lambda: setup.simulate(1_000_000), lambda found: {"size": float(abs(found.readings).mean())}


def layout():
    ring = 0.06 * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    bed, wall = (mpt.Cylinder([0, 0, 0], [0, 0, 1], radius, 0.2) for radius in (0.05, 0.06))
    options = {"volume": bed, "mount": mpt.Mount(wall, 0.01), "noise": mpt.Noise(2e-7), "moment": 0.05}
    rig = mpt.Rig.triaxial([[*point, z] for z in (0, 0.2) for point in ring], **options)
    return lambda: mpt.optimise_layout(rig), lambda found: {"bound": found.after}


def calibration():
    drawn, random = sphere(12, 2e-7), np.random.default_rng(2027)
    positions, axes = drawn.positions + random.normal(0, 1e-3, (12, 3)), drawn.axes + random.normal(0, 0.03, (36, 3))
    true = drawn.replace(positions=positions, axes=axes, offset=random.normal(0, 1e-5, 36))
    readings = np.asarray(mpt.simulate(true, 5000, strength=0.05, seed=2027, rate=200).readings)
    return lambda: mpt.calibrate(drawn.replace(noise=None), readings), lambda found: {"residual": found.after}


def measured():
    folder = Path(os.environ["MEASURED"])
    given, drawn = (mpt.load_rig(folder / name) for name in ("rig.toml", "rig-as-drawn.toml"))
    runs = [mpt.load_recording(folder / f"run{n}.csv", given).readings for n in "123"]
    true = [mpt.load_track(folder / f"run{n}-reference.csv") for n in "123"]
    known = [np.vstack([getattr(poses, name) for poses in true[:2]]) for name in ("position", "moment")]

    def errors(found):
        return {
            f"{name} {n + 1}": float(np.median(np.linalg.norm(mpt.locate(rig, y).position - true[n].position, axis=1)))
            for name, rig in (("drawn", drawn), ("authors'", given), ("calibrated", found.rig))
            for n, y in enumerate(runs)
        }

    return lambda: mpt.calibrate(drawn, np.vstack(runs[:2]), known), errors


CASES = {
    "locate": solver("locate", "cube", 1_000_000),
    "locate-100,000": solver("locate", "cube", 100_000, blind=True),
    "locate-100": solver("locate", "cube", 100),
    "locate-1": solver("locate", "cube", 1),
    "locate-1-no-noise": solver("locate", "cube", 1, blind=True),
    "locate-2-sensors": solver("locate", "paper", 100_000),
    "locate-32-sensors": solver("locate", 32, 200_000),
    "locate-128-sensors": solver("locate", 128, 50_000),
    "track": solver("track", "cube", 500, 200, blind=True),
    "track-100,000": solver("track", "cube", 100_000, blind=True),
    "track-100": solver("track", "cube", 100),
    "track-32-sensors": solver("track", 32, 50_000),
    "track-paper": solver("track", "paper", 500, 200, blind=True),
    "track-paper-100,000": solver("track", "paper", 100_000, blind=True),
    "track-earth": solver("track", "cube", 20_000, 4, blind=True, field=lambda frames: EARTH),
    "track-drift": solver("track", "cube", 20_000, 4, blind=True, field=walk),
    "locate_pairs": solver("locate_pairs", "cube", 10_000),
    "track_hybrid": solver("track_hybrid", "paper", 500, 200),
    "solve_pair": roots,
    "error_bound": over_poses("error_bound"),
    "sensitivity": over_poses("sensitivity"),
    "simulate": simulation,
    "layout": layout,
    "calibrate": calibration,
} | ({"measured": measured} if "MEASURED" in os.environ else {})


def serve(name):
    """Answer each line of input with the time of one call, and the first also with its errors."""
    call, errors = CASES[name]()
    print(flush=True)
    for count, _ in enumerate(sys.stdin):
        start = time.perf_counter()
        result = jax.block_until_ready(call())
        print(json.dumps([time.perf_counter() - start, None if count else errors(result)]), flush=True)


def compare(name, checkouts, cache):
    workers = []
    for side, checkout in enumerate(checkouts):
        environment = os.environ | {"PYTHONPATH": str(checkout), "JAX_COMPILATION_CACHE_DIR": f"{cache}/{name}{side}"}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        workers.append(subprocess.Popen([sys.executable, "-P", __file__, "--serve", name], env=environment, **pipes))
        workers[-1].stdout.readline()

    def ask(worker):
        print(file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    (first, theirs), (our_first, ours) = map(ask, workers)
    times = [[ask(worker)[0] for worker in workers]]
    while np.sum(times, 0).min() < (SECONDS if len(times) >= REPEATS else 3 * SECONDS):
        times.append([ask(worker)[0] for worker in workers])
    for worker in workers:
        worker.communicate()
    steady, errors = np.min(times, 0), ", ".join(f"{key} {ours[key] / theirs[key]:.3f}" for key in ours)
    print(
        f"| {name} | {our_first / first:.2f} | {steady[1] / steady[0]:.2f} | {1e3 * steady[1]:.4g} | {errors} |",
        flush=True,
    )


if __name__ == "__main__":
    if sys.argv[1] == "--serve":
        serve(sys.argv[2])
    else:
        print("| this over the other | first call | steady | steady (ms) | results |\n|---|---|---|---|---|")
        with tempfile.TemporaryDirectory() as folder:
            for case in sys.argv[2:] or CASES:
                compare(case, (Path(sys.argv[1]).resolve(), Path(__file__).resolve().parents[1]), folder)
