"""The pair solver against the number of sensors, and `locate` on two: `python -m benchmarks.pairs [CHECKOUT]`.

Given another checkout, the two also take turns on the same readings, each in a process of its own.
"""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import jax
import numpy as np

import mptjax as mpt
from benchmarks.common import announce, header, row, sphere_rig

SENSORS, FRAMES = (2, 8, 32, 128), 4096
JUDGED = {8: 4096, 128: 128}
"""The frames on which all pairs are solved, to compare errors."""
BESIDE = [("locate", "paper", 50_000), ("locate_pairs", "cube", FRAMES), ("track_hybrid", "cube", FRAMES)]
REPEATS = 3


@functools.cache
def recording(name, frames):
    """A scenario's, or that of so many sensors on a sphere."""
    setup = mpt.scenario(name) if isinstance(name, str) else mpt.Scenario.of(sphere_rig(name), strength=0.05)
    return setup.rig, jax.device_get(setup.simulate(frames, seed=2027))


def measure(method, name, frames, every=1, **options):
    """Seconds on the clock and on the processor, the rms error (mm) and the share of good frames, for one call."""
    rig, truth = recording(name, frames)
    arguments = (rig, truth.readings[::every]) + (truth.times,) * ("track" in method)
    start = np.array([time.perf_counter(), time.process_time()])
    result = jax.block_until_ready(getattr(mpt, method)(*arguments, **options))
    times = np.array([time.perf_counter(), time.process_time()]) - start
    squares = np.sum(np.square(result.position - truth.position[::every], dtype=float), -1)
    return [*times.tolist(), 1e3 * np.nanmean(squares).item() ** 0.5, result.ok.mean().item()]


def in_turns(*calls):
    """The least of each figure of each call, after a first one."""
    return np.array([[call() for call in calls] for _ in range(REPEATS + 1)])[1:].min(0)


def scaling():
    header("function", "sensors", "µs a frame", "over a quarter of the sensors", "the same in processor time")
    # Unfused, the hybrid does the same work with the pair solver's compilations.
    for method, options in (("locate_pairs", {}), ("track_hybrid", {"fused": False})):
        times = in_turns(*(functools.partial(measure, method, count, FRAMES, **options) for count in SENSORS))[:, :2]
        for index, count in enumerate(SENSORS):
            row(method, count, 1e6 * times[index, 0] / FRAMES, *(times[index] / times[index - 1] if index else "  "))
    header("sensors", "frames", "rms error (mm)", "over that of all weighted pairs")
    for count, frames in JUDGED.items():
        best, every = (
            measure("locate_pairs", count, FRAMES, FRAMES // frames, average=average)[2]
            for average in ("informative", "weighted")
        )
        row(count, frames, best, best / every)


def beside(worker):
    def ask(case):
        print(json.dumps(case), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    header("function", "scenario", "times as fast", "in processor time", "error over the other's", "ok", "the other's")
    for case in BESIDE:
        ours, theirs = in_turns(functools.partial(measure, *case), functools.partial(ask, case))
        row(*case[:2], *theirs[:2] / ours[:2], ours[2] / theirs[2], ours[3], theirs[3])


def main(checkout=None):
    announce()
    scaling()
    if checkout:
        environment = os.environ | {"PYTHONPATH": str(Path(checkout).resolve())}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-P", __file__, "--serve"], env=environment, **pipes) as worker:
            beside(worker)


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        for line in sys.stdin:
            print(json.dumps(measure(*json.loads(line))), flush=True)
    else:
        main(*sys.argv[1:])
