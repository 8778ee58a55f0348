"""Every public function and command over sizes, sensor counts and precisions, beside a peer or a baseline.

Each case gets a new process for each number of sensors and precision, and takes its sizes from the smallest up. So a
first call includes what that size newly compiles, and the peak memory is the process's so far. The closing lists rank
the gaps.
"""

import argparse
import functools
import multiprocessing
import os
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

import mptjax as mpt
from benchmarks.cases import CASES, STRENGTH, Data, rig_of
from benchmarks.common import announce, header, row, seconds, steady


class Timed(NamedTuple):
    name: str
    sensors: int
    frames: int
    bits: int
    first: float
    steady: float
    memory: float
    gain: float

    def __str__(self):
        return f"`{self.name}`, {self.sensors} sensors, {self.frames:,} frames, float{self.bits}"


def in_new_process(function, *arguments):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.cases"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def simulate(folder, sensors, frames):
    folder.mkdir()
    truth = mpt.simulate(rig_of(sensors), frames, strength=STRENGTH, seed=2027)
    for name, values in vars(truth).items():
        np.save(folder / f"{name}.npy", values)


def measure(name, source, sensors, sizes, bits):
    """For each size: the first call, the best later one, and the peak memory in MB."""
    jax.config.update("jax_enable_x64", bits == 64)
    jax.config.update("jax_enable_compilation_cache", False)
    os.environ["JAX_ENABLE_X64"] = str(int(bits == 64))  # for the commands
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for frames in sizes:
            call = CASES[name].prepare(Data(source, sensors, frames, Path(folder)))
            if name.startswith("mptjax "):
                (first, _), (later, memory) = call(), call()
            else:
                first, later = seconds(call), seconds(call)
                later = min([later] + [seconds(call) for _ in range(min(10, int(0.5 / later)))])
                memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
            found.append((first, later, memory))
    return found


@functools.cache
def baseline_seconds(baseline, source, sensors, frames):
    some = min(frames, baseline.most)
    with tempfile.TemporaryDirectory() as folder:
        return steady(baseline.prepare(Data(source, sensors, some, Path(folder)), some), repeats=2) * frames / some


def run(name, options, folder):
    case = CASES[name]
    for sensors in options.sensors if "sensors" in case.varies else [case.sensors]:
        if not (source := folder / str(sensors)).exists():
            in_new_process(simulate, source, sensors, max(options.frames))
        sizes = sorted({frames if options.uncapped else min(frames, case.most(sensors)) for frames in options.frames})
        sizes = sizes if "frames" in case.varies else sizes[:1]
        for bits in options.bits if "bits" in case.varies else [32]:
            for frames, found in zip(sizes, in_new_process(measure, name, source, sensors, sizes, bits), strict=True):
                gain = baseline_seconds(case.baseline, source, sensors, frames) / found[1]
                size = f"{frames:,}" if "frames" in case.varies else ""
                row(f"`{name}`", sensors, size, f"float{bits}", *found, case.baseline.label, gain)
                yield Timed(name, sensors, frames, bits, *found, gain)


def rank(results, large):
    """The gaps, and how the time of a frame grows with the sensors on inputs of over `large` frames."""
    ranked = [r for r in results if CASES[r.name].baseline.peer]
    lists = {
        "Least gain on a peer, large inputs": ([r for r in ranked if r.frames > large], lambda r: r.gain, "{:.2g}×"),
        "Most time lost to a peer": (ranked, lambda r: r.steady * (r.gain - 1), "{:.2g} s"),
        "Longest wait for the first call": (results, lambda r: r.steady - r.first, "{:.2g} s"),
    }
    for title, (cases, measure, style) in lists.items():
        worst = {}
        for result in sorted(cases, key=measure):
            worst.setdefault(result.name, f"{result}: {style.format(abs(measure(result)))}")
        print(f"\n{title}:", *list(worst.values())[:6], sep="\n- ")
    print("\nMicroseconds for each frame and sensor, in float32:")
    for name in ("locate", "track"):
        chosen = [r for r in results if r.name == name and r.bits == 32 and r.frames > large]
        print(
            f"- `{name}`:", ", ".join(f"{1e6 * r.steady / r.frames / r.sensors:.3g} with {r.sensors}" for r in chosen)
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES), metavar="CASE")
    for option, default in (("--sensors", [2, 8, 32, 128]), ("--frames", [100, 10**6]), ("--bits", [32, 64])):
        parser.add_argument(option, nargs="+", type=int, default=default)
    parser.add_argument("--uncapped", action="store_true", help="give all frames even to cases that then take hours")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # several processes share a GPU's memory
    announce()
    header("case", "sensors", "frames", "precision", "first (s)", "steady (s)", "peak (MB)", "baseline", "faster by")
    with tempfile.TemporaryDirectory() as folder:
        results = [result for name in options.only for result in run(name, options, Path(folder))]
    rank(results, min(options.frames))


if __name__ == "__main__":
    main()
