"""`mptjax track` as a command: start-up, long files beside pyarrow's own time, peak memory, and many small files."""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pyarrow.csv
import pyarrow.parquet

import mptjax as mpt
from benchmarks.common import announce, command, header, row, seconds
from mptjax.io.rig_writer import in_lab_units

SETUP = mpt.scenario("cube")
RIG = in_lab_units(SETUP.rig)


def track(folder, *arguments):
    return command("track", *arguments, "--rig", folder / "rig.toml", cache=folder / "cache")


def start_up(folder):
    print(f"--help: {min(command('--help')[0] for _ in range(5)):.2f} s")
    truth = jax.device_get(SETUP.simulate(1000, seed=1))
    mpt.save_recording(folder / "small.csv", RIG, truth.times, truth.readings)
    header("1,000 frames", "first run (s)", "second run (s)")
    for method in ("smooth", "fit", "pairs", "hybrid"):
        times = [track(folder, folder / "small.csv", "-o", folder / "out.csv", "--method", method)[0] for _ in range(3)]
        row(method, times[0], min(times[1:]))


def many_files(folder):
    truth = jax.device_get(SETUP.simulate(400_000, seed=2))
    header("frames a file", "method", "one file (s)", "200 files (s)", "allowed (s)")
    for lengths in ((50, 500), (200, 2000)):
        ends = np.cumsum(np.random.default_rng(0).integers(*lengths, 200))
        paths = [folder / f"part{i}.csv" for i in range(200)]
        for path, start, stop in zip(paths, [0, *ends], ends, strict=False):
            mpt.save_recording(path, RIG, truth.times[start:stop], truth.readings[start:stop])
        mpt.save_recording(folder / "whole.csv", RIG, truth.times[: ends[-1]], truth.readings[: ends[-1]])
        for method in ("smooth", "fit"):
            whole = (folder / "whole.csv", "-o", folder / "out.csv", "--method", method)
            one = min(track(folder, *whole)[0] for _ in range(2))
            many = min(
                track(folder, *paths, "-o", tempfile.mkdtemp(dir=folder), "--method", method)[0] for _ in range(2)
            )
            row("{} to {:,}".format(*lengths), method, one, many, 2 * one + 5)


def agreement(folder):
    """A file of three chunks against the functions, and against `track` made to take it in one piece."""
    truth = jax.device_get(SETUP.simulate(550_000, seed=2027))
    times, earth = truth.times, np.tile([2e-5, 0, 4.6e-5], 8)
    cases = {
        "`cube`": (RIG, 0),
        "noise not given": (RIG.replace(noise=None), 0),
        "Earth's field": (RIG, earth),
        "and a 2 µT wave": (RIG, earth + 2e-6 * np.sin(times / 110)[:, None]),
    }
    header("RMS and largest difference, in standard errors", "`fit`, `locate`", "`smooth`, `track`", "`smooth`, uncut")
    for name, (rig, background) in cases.items():
        readings, cells = (truth.readings + background).astype(np.float32), []
        mpt.save_recording(folder / "run.npz", rig, times, readings)
        with mock.patch("mptjax.pipelines.track.longest_chunk", return_value=len(times)):
            uncut = mpt.track(rig, readings, times)
        for method, wholes in (
            ("fit", [mpt.locate(rig, readings)]),
            ("smooth", [mpt.track(rig, readings, times), uncut]),
        ):
            mpt.track_file(folder / "run.npz", rig, folder / "out.parquet", mpt.Settings(method))
            found = mpt.load_track(folder / "out.parquet")
            differences = ((found.position - whole.position) / whole.position_error for whole in wholes)
            cells += [f"{np.sqrt(np.mean(d**2)):.3f}, {abs(d).max():.2f}" for d in differences]
        row(name, *cells)


def long_files(folder):
    header("cube", "frames", "time (s)", "peak memory (MB)", "pyarrow + solve (s)", "ratio")
    piece = jax.device_get(SETUP.simulate(10**6, seed=3)).readings
    formats = {
        "parquet": (pyarrow.parquet.read_table, pyarrow.parquet.write_table),
        "csv": (pyarrow.csv.read_csv, pyarrow.csv.write_csv),
    }
    for frames in (10**6, 10**7):
        readings = np.concatenate([piece[:: (-1) ** i] for i in range(frames // 10**6)])
        mpt.locate(RIG, piece)
        solve = seconds(lambda y=readings: mpt.locate(RIG, y).status)
        for kind, (read, write) in formats.items():
            source, output = folder / f"long.{kind}", folder / f"long-track.{kind}"
            mpt.save_recording(source, RIG, np.arange(frames) / 1e3, readings)
            elapsed, memory = [
                track(folder, source, "-o", output, "--method", "fit") for _ in range(1 + (frames == 10**6))
            ][-1]
            table = read(output)
            if kind == "csv":  # the track's own precision, which is quicker to write
                table = table.cast(
                    pyarrow.schema(
                        [
                            (f.name, "float32" if f.type == "double" and f.name != "t_s" else f.type)
                            for f in table.schema
                        ]
                    )
                )
            floor = (
                solve
                + seconds(lambda r=read, s=source: r(s).num_rows)
                + seconds(lambda w=write, t=table, o=output: w(t, o))
            )
            row(f"fit, {kind}", f"{frames:,}", elapsed, memory, floor, elapsed / floor)
        runs = [
            track(folder, folder / "long.parquet", "-o", folder / "out.parquet") for _ in range(1 + (frames == 10**6))
        ]
        row("smooth, parquet", f"{frames:,}", *runs[-1], "", "")


if __name__ == "__main__":
    announce()
    with tempfile.TemporaryDirectory() as name:
        mpt.save_rig(RIG, Path(name) / "rig.toml")
        for part in sys.argv[1:] or ("start_up", "many_files", "agreement", "long_files"):
            globals()[part](Path(name))
