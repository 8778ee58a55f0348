"""Imperfect rigs under default settings: `python -m benchmarks.imperfect [cures] [false_findings] [cost]`.

No default was tuned on these two rigs.
"""

import sys
import tempfile
from pathlib import Path

import jax
import numpy as np
import scipy.signal

import mptjax as mpt
from benchmarks.common import announce, command, header, rms, row, sphere_rig, steady

SEED, RATE = 2027, 500.0
ROD = mpt.CylinderMagnet(0.004, 0.01)


def drum():
    """Eleven sensors on a helix around a drum that lies on its side."""
    turn = np.linspace(0, 1, 11)
    points = np.column_stack([0.16 * turn - 0.01, 0.075 * np.cos(17 * turn), 0.075 * np.sin(17 * turn)])
    return mpt.Rig.triaxial(points, volume=mpt.Cylinder([0, 0, 0], [1, 0, 0], 0.06, 0.14), noise=mpt.Noise(1.5e-7))


RIGS = {"drum, 11 sensors": drum(), "sphere, 6 sensors": sphere_rig(6, noise=mpt.Noise(1e-7))}


def recorded(rig, frames, effects=(), seed=SEED):
    """A simulation with the named effects."""
    random, stray = np.random.default_rng(seed), []
    if "shape" in effects:
        rig = rig.replace(source=ROD)
    if "delays" in effects:
        rig = rig.replace(delay=(np.arange(rig.sensors) - (rig.sensors - 1) / 2) / rig.sensors / RATE)
    if "hum" in effects:
        stray += [mpt.StrayField([8e-7, 3e-7, -5e-7], frequency=59.97)]
        stray += [mpt.StrayField(offset=random.normal(0, 3e-7, rig.channels), frequency=179.91)]
    if "offsets" in effects:
        stray += [mpt.StrayField([2e-5, 0, 4.6e-5], offset=random.normal(0, 3e-6, rig.channels))]
    truth = jax.device_get(mpt.simulate(rig, frames, seed=seed, strength=0.1, rate=RATE, stray=stray))
    readings = np.array(truth.readings)
    if "filtered noise" in effects:
        exact = np.asarray(rig.measure(truth.position, truth.moment))
        readings = exact + scipy.signal.lfilter([0.19**0.5], [1, -0.9], readings - exact, axis=0)
    if "wrong gains" in effects:
        readings *= random.normal(1, 0.02, rig.channels)
    return truth, readings.astype("f")


def cures(frames=10_000):
    cases = [[], ["shape"], ["delays"], ["hum"], ["offsets"], ["shape", "delays", "hum"], ["shape", "hum", "offsets"]]
    for name, rig in RIGS.items():
        header(name, "error over perfect", "ok (%)", "6 errors off", "covered (%)", "found")
        perfect = None
        for effects in [*cases, ["filtered noise"], ["wrong gains"]]:
            truth, readings = recorded(rig, frames, effects)
            track = mpt.track(rig.replace(noise=None), readings, truth.times)
            error = (track.position - truth.position)[track.ok]
            sigmas, perfect = abs(error) / track.position_error[track.ok], perfect or rms(error)
            figures = (
                rms(error) / perfect,
                100 * track.ok.mean(),
                (sigmas > 6).any(1).sum(),
                100 * np.mean(sigmas < 1.96),
            )
            row(", ".join(effects) or "perfect", *figures, ", ".join(dict.fromkeys(f.kind for f in track.findings)))


def false_findings(count=100):
    header(f"of {count} clean recordings, with a finding or a fault", "`locate`", "`track`")
    for name, rig in (RIGS | {"`cube`": mpt.scenario("cube").rig, "`paper`": mpt.scenario("paper").rig}).items():
        for frames in (500, 5000):
            truth = jax.device_get(mpt.simulate(rig, frames, seed=SEED, recordings=count, strength=0.1, rate=RATE))
            results = (solve(rig.replace(noise=None), truth.readings, truth.times) for solve in (mpt.locate, mpt.track))
            row(f"{name}, {frames:,} frames", *(len({f.recording for f in r.findings + r.faults}) for r in results))


def cost():
    true, effects = RIGS["drum, 11 sensors"], ("shape", "delays", "hum")
    rig = true.replace(noise=None)
    header("shape, delays and hum", "frames", "clean (s)", "imperfect (s)", "ratio", "peak memory (MB)")
    for frames in (100_000, 1_000_000):
        (truth, clean), (_, spoilt) = recorded(true, frames), recorded(true, frames, effects)
        for solve in (mpt.locate, mpt.track):
            times = steady(*(lambda y=y, f=solve, t=truth.times: f(rig, y, t) for y in (clean, spoilt)), repeats=2)
            row(f"`{solve.__name__}`", f"{frames:,}", *times, times[1] / times[0], "")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        mpt.save_rig(rig, folder / "rig.toml")
        for frames in (1_000_000, 3_000_000):
            runs = []
            for each in ((), effects):
                truth, readings = recorded(true, frames, each)
                mpt.save_recording(folder / "run.parquet", rig, truth.times, readings)
                arguments = (
                    "track",
                    folder / "run.parquet",
                    "--rig",
                    folder / "rig.toml",
                    "-o",
                    folder / "out.parquet",
                )
                runs.append([command(*arguments) for _ in range(1 + (frames == 1_000_000))][-1])
            row("`mptjax track`", f"{frames:,}", runs[0][0], runs[1][0], runs[1][0] / runs[0][0], runs[1][1])


if __name__ == "__main__":
    announce()
    for part in sys.argv[1:] or ("cures", "false_findings", "cost"):
        globals()[part]()
