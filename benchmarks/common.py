"""Timing, tables and test data for the benchmarks."""

import os
import platform
import subprocess
import sys
import time

import jax
import numpy as np

import mptjax as mpt
from mptjax._runtime.threads import cores


def announce():
    device = jax.devices()[0]
    print(f"{device.device_kind}, {cores()} cores, Python {platform.python_version()}, jax {jax.__version__}\n")


def row(*cells):
    print(
        "| "
        + " | ".join(f"{cell:.4g}" if isinstance(cell, float | np.floating) else str(cell) for cell in cells)
        + " |",
        flush=True,
    )


def header(*cells):
    print()
    row(*cells)
    row(*["---"] * len(cells))


def seconds(call):
    start = time.perf_counter()
    jax.block_until_ready(call())
    return time.perf_counter() - start


def steady(*calls, repeats=5):
    """The best time of each call after a first one. They take turns, so that a noisy machine treats all alike."""
    times = np.array([[seconds(call) for call in calls] for _ in range(repeats + 1)])[1:].min(0)
    return times if len(calls) > 1 else times[0]


def command(*arguments, cache=None):
    """Seconds and peak memory (MB) of a `mptjax` command in a new process."""
    environment = os.environ | ({} if cache is None else {"JAX_COMPILATION_CACHE_DIR": str(cache)})
    return process("-m", "mptjax", *arguments, environment=environment)


def process(*arguments, environment=None):
    # A small launcher in between keeps this process's own memory out of the child's peak.
    launcher = (
        "import resource, subprocess, sys, time; start = time.perf_counter();"
        "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
        "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)"
    )
    call = [sys.executable, "-S", "-c", launcher, sys.executable, *map(str, arguments)]
    return tuple(map(float, subprocess.run(call, env=environment, check=True, stdout=subprocess.PIPE).stdout.split()))


def rms(errors):
    return np.sqrt(np.mean(np.sum(np.square(errors, dtype=float), -1)))


def mahalanobis(result, position):
    """Each frame's squared position error in units of its covariance."""
    error = np.asarray(result.position - position, float)
    return np.einsum(
        "...i,...i", error, np.linalg.solve(result.covariance[..., :3, :3].astype(float), error[..., None])[..., 0]
    )


def noisy(rig, position, moment, random):
    clean = np.asarray(rig.measure(position, moment), float)
    return (clean + rig.noise.deviation(clean) * random.normal(size=clean.shape)).astype(
        jax.dtypes.canonicalize_dtype(float)
    )


def poses(low, high, strength, count, random):
    moment = random.normal(size=(count, 3))
    return random.uniform(low, high, (count, 3)), strength * moment / np.linalg.norm(moment, axis=1, keepdims=True)


def sphere_rig(sensors, random=None, **options):
    """Sensors 90 mm from the middle of the scenarios' cube: spread evenly, or at random."""
    height, angle = (2 * np.arange(sensors) + 1) / sensors - 1, np.arange(sensors) * np.pi * (3 - 5**0.5)
    outward = np.stack([np.cos(angle) * np.sqrt(1 - height**2), np.sin(angle) * np.sqrt(1 - height**2), height], -1)
    outward = outward if random is None else poses(0, 1, 1, sensors, random)[1]
    return mpt.Rig.triaxial(
        0.05 + 0.09 * outward, **({"volume": mpt.Box([0] * 3, [0.1] * 3), "noise": mpt.Noise(2e-7)} | options)
    )
