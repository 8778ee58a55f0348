"""`Tracker` and `mptjax live`: `python -m benchmarks.live [accuracy] [latency] [stream]`."""

import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np

import mptjax as mpt
from benchmarks import peers
from benchmarks.common import announce, header, mahalanobis, process, row
from benchmarks.track import kalman
from mptjax.io.rig_writer import in_lab_units
from mptjax.metrics import noise_level

CUBE = mpt.scenario("cube")
RIG, EARTH, LATE = in_lab_units(CUBE.rig.replace(noise=None)), np.tile([2e-5, 0, 4.6e-5], 8), np.s_[:, 1000:]


def accuracy():
    """After the first second. The EKF has no background, and is told the noise, the strength and the start."""
    tuning, truth = (jax.device_get(CUBE.simulate(3000, seed=s, recordings=n)) for s, n in ((1, 2), (2027, 20)))

    def levels(truth, position, velocity):
        return noise_level(position[LATE], truth.position[LATE]).mean(), noise_level(
            velocity[LATE], truth.velocity[LATE]
        ).mean()

    trials = {
        w: levels(tuning, *kalman(CUBE, tuning, w)[0][:2]) for w in itertools.product((3e-5, 1e-4, 3e-4), (0.3, 1, 3))
    }
    header("`cube`", "position N", "velocity N", "95% regions cover (%)", "ok (%)")
    for wander in {min(trials, key=lambda w, i=i: trials[w][i]) for i in (0, 1)}:
        row(f"EKF, wander {wander}", *levels(truth, *kalman(CUBE, truth, wander)[0][:2]), "", "")
    tracks = [mpt.Tracker(RIG).update(readings + EARTH, truth.times) for readings in truth.readings]
    track = jax.tree.map(lambda *parts: np.stack(parts), *tracks)
    covered = np.mean(mahalanobis(track, truth.position)[LATE] < 7.815)
    row("`Tracker`", *levels(truth, track.position, track.velocity), 100 * covered, 100 * track.ok[LATE].mean())


def latency(frames=6000):
    truth, tracker = jax.device_get(CUBE.simulate(frames, seed=2027)), mpt.Tracker(RIG)
    readings, pose = truth.readings.astype(float), np.hstack([truth.position, truth.moment])[:1].astype(float)
    fields, taken = readings + EARTH, {"`update`": [], "SciPy from the last frame": []}
    start = time.perf_counter()
    tracker.update(fields[:1], truth.times[:1])
    print(f"\nThe first call takes {time.perf_counter() - start:.1f} s")
    for part in np.array_split(np.arange(1, frames), 6):  # in turns, so that a noisy machine treats both alike
        for (name, times), i in itertools.product(taken.items(), part.tolist()):
            start = time.perf_counter()
            if name == "`update`":
                tracker.update(fields[i : i + 1], truth.times[i : i + 1])
            else:
                pose = peers.scipy_loop(RIG.positions, readings[i : i + 1], pose)
            times.append(time.perf_counter() - start)
    header("one frame (µs)", "median", "mean", "99th percentile", "longest")
    for name, times in taken.items():
        row(name, *1e6 * np.array([np.median(times), np.mean(times), np.quantile(times, 0.99), np.max(times)]))


def stream():
    header("`mptjax live`, saving both files", "frames", "frames a second", "peak memory (MB)")
    with tempfile.TemporaryDirectory() as name:
        os.chdir(name)
        mpt.save_rig(RIG, "rig.toml")
        live = f"{sys.executable} -m mptjax live --rig rig.toml -o track.csv --save saved.csv --force 2> log.txt"
        for label, frames in (
            ("a full pipe", 1000),
            ("a full pipe", 200_000),
            ("a full pipe", 1_000_000),
            ("no magnet", 100_000),
        ):
            truth = CUBE.simulate(frames, seed=2027)
            readings = np.asarray(truth.readings) + EARTH
            readings -= (label == "no magnet") * np.asarray(RIG.measure(truth.position, truth.moment))
            mpt.save_recording("run.csv", RIG, np.arange(frames) / 5000, readings)
            taken, memory = process("-c", f"import os; os.system('cat run.csv | {live}')")
            if frames > 1000:  # the first run only fills the cache
                row(label, f"{frames:,}", f"{frames / taken:,.0f}", memory)
        mpt.save_rig(in_lab_units(CUBE.rig), "noisy.toml")
        source = f"{sys.executable} -m mptjax simulate --rig noisy.toml --frames 50000 --rate 5000 -o -"
        subprocess.run(f"{source} | {live}", shell=True, check=True, stdout=subprocess.DEVNULL)
        print("\nAt the real rate:", Path("log.txt").read_text("utf-8").splitlines()[-1])
        os.chdir(Path(__file__).parents[1])


if __name__ == "__main__":
    announce()
    for part in sys.argv[1:] or ("accuracy", "latency", "stream"):
        globals()[part]()
