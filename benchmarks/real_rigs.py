"""Calibration and background fields. Give the folder of the measured runs (see docs/benchmarks.md) to include them."""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
from scipy.spatial.transform import Rotation

import mptjax as mpt
from benchmarks.common import announce, command, header, noisy, poses, rms, row, sphere_rig


def aligned(found, position):
    """The errors that remain after the best similarity."""
    a, b = (x - x.mean(0) for x in (found.astype(float), position))
    u, singular, v = np.linalg.svd(a.T @ b)
    return a @ u @ v * singular.sum() / np.sum(a**2) - b


def calibration(folder, random):
    header(
        "no reference, 5,000 frames",
        "as drawn (mm)",
        "calibrated (mm)",
        "true rig (mm)",
        "command (s)",
        "peak memory (MB)",
    )
    for sensors in (8, 12, 16):
        drawn = sphere_rig(sensors, noise=None)
        axes = Rotation.from_rotvec(random.normal(0, np.radians(2), (sensors, 3))).as_matrix() * random.normal(
            1, 0.03, (sensors, 3, 1)
        )
        errors = {
            "positions": drawn.positions + random.normal(0, 1e-3, (sensors, 3)),
            "offset": random.normal(0, 1e-5, 3 * sensors),
        }
        true = drawn.replace(axes=axes.reshape(-1, 3), noise=mpt.Noise(2e-7), **errors)
        waved = mpt.simulate(true, 5000, strength=0.05, seed=2027, rate=200)
        mpt.save_rig(drawn, folder / "drawn.toml")
        mpt.save_recording(folder / "waved.csv", drawn, waved.times, waved.readings)
        cost = command(
            "calibrate",
            folder / "waved.csv",
            "--rig",
            folder / "drawn.toml",
            "-o",
            folder / "fitted.toml",
            cache=folder / "cache",
        )
        position, moment = poses(0.01, 0.09, 0.05, 5000, random)
        readings = noisy(true, position, moment, random)
        rigs = (drawn, mpt.load_rig(folder / "fitted.toml").replace(moment=None), true)
        row(
            f"{sensors} sensors",
            *(1e3 * rms(aligned(mpt.locate(rig, readings).position, position)) for rig in rigs),
            *cost,
        )


def background(random):
    setup, earth = mpt.scenario("cube"), np.array([2e-5, 0, 4.6e-5])
    header(
        "error over that with no background",
        "Earth's field",
        "and a 2 µT ramp",
        "and a 2 µT wave",
        "and a 2 µT random walk",
    )
    for frames in (500, 20_000):
        truth, share = (
            jax.device_get(setup.simulate(frames, seed=2027, recordings=10)),
            np.linspace(0, 1, frames)[:, None],
        )
        walk = np.cumsum(random.normal(size=(frames, 3)), 0)
        drifts = (
            0 * share,
            share * [0.6, 0, 0.8],
            np.sin(2 * np.pi * share * [1, 2, 3]) / 2,
            walk / np.ptp(walk, axis=0),
        )
        for name, solve in (("locate", mpt.locate), ("track", lambda rig, y, t=truth.times: mpt.track(rig, y, t))):
            fields = (0 * earth, *(earth + 2e-6 * drift for drift in drifts))
            errors = [
                rms(solve(setup.rig.replace(noise=None), truth.readings + np.tile(b, 8)).position - truth.position)
                for b in fields
            ]
            row(f"`{name}`, {frames:,} frames", *(error / errors[0] for error in errors[1:]))


def measured(folder):
    given, drawn = (mpt.load_rig(folder / name) for name in ("rig.toml", "rig-as-drawn.toml"))
    runs = [
        (mpt.load_recording(folder / f"run{n}.csv", given), mpt.load_track(folder / f"run{n}-reference.csv"))
        for n in "123"
    ]
    known = [
        np.vstack(parts)
        for parts in zip(*((run.readings, true.position, true.moment) for run, true in runs[:2]), strict=True)
    ]
    rigs = {
        "as drawn": drawn,
        "the authors' calibration": given,
        "`calibrate` on runs 1 and 2": mpt.calibrate(drawn, known[0], known[1:]).rig,
    }
    header("median error (mm), frames ok of 63", "run 1", "run 2", "run 3")
    for name, rig in rigs.items():
        fits = [(mpt.locate(rig, run.readings), true) for run, true in runs]
        row(
            name,
            *(
                f"{1e3 * np.median(np.linalg.norm(fit.position - true.position, axis=1)):.3f}, {fit.ok.sum()}"
                for fit, true in fits
            ),
        )
    for name, solve in (("locate", mpt.locate), ("track", mpt.track)):
        fits = [(solve(rigs["`calibrate` on runs 1 and 2"], run.readings, run.times), true) for run, true in runs]
        ratios = (rms((fit.position - true.position)[fit.ok]) / rms(fit.position_error[fit.ok]) for fit, true in fits)
        row(f"true over stated error, `{name}`", *ratios)


if __name__ == "__main__":
    announce()
    for name in sys.argv[1:]:
        measured(Path(name))
    background(np.random.default_rng(2027))
    with tempfile.TemporaryDirectory() as name:
        calibration(Path(name), np.random.default_rng(2027))
