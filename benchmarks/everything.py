"""Every public function and command over sizes, sensor counts and precisions, beside a peer or a baseline.

Each case runs in a process of its own, so that its first call and peak memory are true ones. The closing list
ranks the cases by how little they gain on their baseline.
"""

import argparse
import itertools
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import mptjax as mpt
from benchmarks import peers
from benchmarks.common import announce, command, header, row, seconds, sphere_rig, steady

BY_SENSORS = [
    "locate",
    "track",
    "locate_pairs",
    "track_hybrid",
    "error_bound",
    "error_gain",
    "sensitivity",
    "error_map",
]
BY_SENSORS += ["dipole_field", "simulate", "calibrate", "diagnose", "save_recording", "load_recording"]
ONCE = [
    "solve_pair",
    "wavelet",
    "denoise_poses",
    "save_track",
    "load_track",
    "mean_velocity",
    "dispersion",
    "collisions",
    "save_report",
]
COMMANDS = ["demo", "simulate", "track", "report", "calibrate", "layout", "train"]
PAIR_FRAMES, READINGS = 3_000_000, 100_000_000
"""Caps on pairs × frames and on channels × frames, which keep a case to about a minute and a few GB."""


def calls(name, sensors, frames, folder):
    """Our call, and the baseline as (label, call, the frames that it does)."""
    from pandas import DataFrame, read_csv

    rig = sphere_rig(sensors, noise=mpt.Noise(5e-8)) if sensors > 2 else mpt.scenario("paper").rig
    truth = jax.device_get(mpt.simulate(rig, frames, strength=0.05, seed=2027))
    x, m, y, t, p = truth.position, truth.moment, truth.readings, truth.times, rig.positions
    few, some, path = min(frames, 200), min(frames, 20_000), folder / "table.csv"
    start, state = (
        np.hstack([x, m])[:some].astype(float),
        [a[0].astype(float) for a in (x, m, truth.velocity, truth.angular_velocity)],
    )
    track = mpt.Track(
        x, m, None, None, None, np.zeros(frames, int), t, truth.velocity, truth.angular_velocity, 0.01 + 0 * x
    )
    if name.startswith("load"):
        mpt.save_recording(path, rig, t, y) if name == "load_recording" else mpt.save_track(track, path)

    def numba():
        from benchmarks.numba_solver import gauss_newton

        return gauss_newton(p, y[:some].astype(float), start)

    def scikit_image():
        from skimage.restoration import denoise_wavelet

        return denoise_wavelet(
            x, wavelet="coif2", wavelet_levels=min(5, int(np.log2(frames / 11))), method="VisuShrink", channel_axis=-1
        )

    scipy = ("SciPy loop", lambda: peers.scipy_loop(p, y[:few].astype(float), start[:few]), few)
    kalman = ("filterpy", lambda: peers.kalman(p, y[:few].astype(float), rig.noise, 1e-3, state, (1e-4, 3)), few)
    bound = ("NumPy", lambda: peers.numpy_bound(p, start[:, :3], start[:, 3:], 2e-7), some)
    jacobian = ("NumPy", lambda: peers.field_and_jacobian(p, start[:, :3], start[:, 3:]), some)
    field = ("NumPy", lambda: peers.field(p, start[:, :3], start[:, 3:]), some)
    one_solve = ("`locate`", lambda: mpt.locate(rig, y), frames)
    histogram = ("`histogramdd`", lambda: [np.histogramdd(x, 10, weights=v) for v in (None, *truth.velocity.T)], frames)
    one_pass = ("one sort", lambda: np.sort(x, 0), frames)
    return {
        "locate": (lambda: mpt.locate(rig, y), ("Numba", numba, some)),
        "track": (lambda: mpt.track(rig, y, t), kalman),
        "locate_pairs": (lambda: mpt.locate_pairs(rig, y), scipy),
        "track_hybrid": (lambda: mpt.track_hybrid(rig, y, t), kalman),
        "solve_pair": (lambda: mpt.solve_pair(p[:2], y[:, :6].reshape(-1, 2, 3)), scipy),
        "error_bound": (lambda: mpt.error_bound(rig, x, m), bound),
        "error_gain": (lambda: mpt.error_gain(rig, x, m), bound),
        "error_map": (
            lambda: mpt.error_map(rig, z=0.05, direction=[1, 1, 1], strength=0.05, points=round(frames**0.5)),
            bound,
        ),
        "sensitivity": (lambda: mpt.sensitivity(rig, x, m), jacobian),
        "dipole_field": (lambda: mpt.dipole_field(x, m, p), field),
        "simulate": (lambda: mpt.simulate(rig, frames, strength=0.05), field),
        "calibrate": (lambda: mpt.calibrate(rig, y, (x, m)), one_solve),
        "diagnose": (lambda: mpt.diagnose(rig, y), one_solve),
        "wavelet": (lambda: mpt.denoise.wavelet(x), ("scikit-image", scikit_image, frames)),
        "denoise_poses": (lambda: mpt.denoise.denoise_poses(x, m), kalman),
        "save_recording": (
            lambda: mpt.save_recording(path, rig, t, y),
            ("pandas", lambda: DataFrame(y[:some]).to_csv(folder / "b.csv"), some),
        ),
        "save_track": (
            lambda: mpt.save_track(track, path),
            ("pandas", lambda: track.to_dataframe()[:some].to_csv(folder / "b.csv"), some),
        ),
        "load_recording": (lambda: mpt.load_recording(path, rig), ("pandas", lambda: read_csv(path), frames)),
        "load_track": (lambda: mpt.load_track(path), ("pandas", lambda: read_csv(path), frames)),
        "mean_velocity": (lambda: mpt.flow.mean_velocity(track, mpt.flow.cartesian(rig.volume)), histogram),
        "dispersion": (lambda: mpt.flow.dispersion(track, (0.01, 0.02)), one_pass),
        "collisions": (lambda: mpt.flow.collisions(track), one_pass),
        "save_report": (lambda: mpt.save_report(track, rig, folder / "report.html"), one_pass),
    }[name]


def measure(name, sensors, frames):
    with tempfile.TemporaryDirectory() as folder:
        ours, (label, theirs, done) = calls(name, sensors, frames, Path(folder))
        first = seconds(ours)
        best = min(seconds(ours) for _ in range(1 if frames > 10_000 else 5))
        memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
        print(json.dumps([first, best, memory, label, steady(theirs, repeats=1) * frames / done / best]))


def functions(options):
    header(
        "function", "sensors", "frames", "precision", "first (s)", "steady (s)", "peak (MB)", "baseline", "faster by"
    )
    cases = [
        *itertools.product(BY_SENSORS, options.sensors),
        *((name, 2 if name == "solve_pair" else 8) for name in ONCE),
    ]
    gaps = []
    for (name, sensors), frames, bits in itertools.product(cases, options.frames, options.bits):
        if options.only and name not in options.only:
            continue
        frames = min(frames, READINGS // (3 * sensors * (6 if name == "sensitivity" else 1)))
        if name in ("locate_pairs", "track_hybrid"):
            frames = min(frames, PAIR_FRAMES // (sensors * (sensors - 1) // 2))
        environment = os.environ | {"JAX_ENABLE_X64": str(int(bits == 64)), "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        call = [sys.executable, "-m", "benchmarks.everything", "--case", name, str(sensors), str(frames)]
        found = json.loads(subprocess.run(call, env=environment, check=True, stdout=subprocess.PIPE).stdout)
        row(f"`{name}`", sensors, f"{frames:,}", f"float{bits}", *found)
        if found[3] not in ("`locate`", "one sort"):  # these give a scale, and are no peers
            gaps.append(
                (found[-1], f"{name}, {sensors} sensors, {frames:,} frames, float{bits}: {found[-1]:.2g}× {found[3]}")
            )
    print("\nLeast gain first:", *(text for _, text in sorted(gaps)[:12]), sep="\n- ")


def commands(options):
    header("command, eight sensors", "frames", "first run (s)", "second run (s)", "peak (MB)")
    with tempfile.TemporaryDirectory() as name:
        at = Path(name).joinpath
        mount = mpt.Mount(mpt.Box([-0.01] * 3, [0.11] * 3), 0.01)
        mpt.save_rig(mpt.scenario("cube").rig.replace(moment=0.05, mount=mount), at("rig.toml"))
        for frames, verb in itertools.product(options.frames, COMMANDS):
            sized = {
                "simulate": ("--frames", frames, "-o", at("run.csv")),
                "track": (at("run.csv"), "-o", at("track.csv")),
                "report": (at("track.csv"), "-o", at("report.html")),
                "calibrate": (at("run.csv"), "-o", at("fitted.toml")),
            }
            unsized = {
                "demo": (at("demo"),),
                "layout": ("-o", at("best.toml")),
                "train": ("gru", "--trajectories", 100, "--epochs", 10, "-o", at("w")),
            }
            if verb in sized or frames == options.frames[0]:
                arguments = (sized | unsized)[verb] + (() if verb == "demo" else ("--rig", at("rig.toml")))
                first, second = (command(verb, *arguments, cache=at(f"cache-{verb}-{frames}")) for _ in range(2))
                row(f"`{verb}`", f"{frames:,}" if verb in sized else "", first[0], *second)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*BY_SENSORS, *ONCE, "commands"])
    for option, default in (("--sensors", [2, 8, 32, 128]), ("--frames", [100, 10**6]), ("--bits", [32, 64])):
        parser.add_argument(option, nargs="+", type=int, default=default)
    parser.add_argument("--case", nargs=3, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.case:
        measure(chosen.case[0], *map(int, chosen.case[1:]))
    else:
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the cases need the GPU's memory
        announce()
        functions(chosen)
        if not chosen.only or "commands" in chosen.only:
            commands(chosen)
