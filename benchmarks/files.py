"""`mptjax track` as a command: start-up, long files beside pyarrow's own time, peak memory, and many small files.

The part `reading` times `load_recording` beside pandas and, if MPTJAX_BASELINE names one, beside another checkout.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import h5py
import jax
import nptdms
import numpy as np
import pandas as pd
import pyarrow.csv
import pyarrow.parquet
import scipy.io

import mptjax as mpt
from benchmarks.common import announce, command, header, row, seconds, sphere_rig, steady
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


def _write_hdf5(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)


def _write_tdms(path, arrays):
    with nptdms.TdmsWriter(path) as file:
        file.write_segment([nptdms.ChannelObject("run", name, values) for name, values in arrays.items()])


def _load_seconds(checkout, rig, paths):
    """The best time of `load_recording` for each path, in a new process that runs this `checkout`."""
    script = (
        "import sys, timeit, mptjax as mpt; rig = mpt.load_rig(sys.argv[1]);"
        "print(*(min(timeit.repeat(lambda: mpt.load_recording(p, rig), number=1, repeat=4)) for p in sys.argv[2:]))"
    )
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    call = [sys.executable, "-W", "ignore", "-c", script, rig, *paths]
    return np.array(subprocess.check_output(call, cwd=checkout, env=environment).split(), float)


def reading(folder):
    random = np.random.default_rng(2027)
    header("CSV", "sensors", "frames", "`load_recording` (s)", "pandas (s)", "times as fast")
    for sensors, frames in ((8, 10**3), (8, 10**5), (2, 10**6), (8, 10**6), (128, 30_000)):
        rig, path = in_lab_units(sphere_rig(sensors)), folder / "run.csv"
        readings = random.normal(0, 30, (frames, rig.channels))
        for name, values in (("float32", readings.astype(np.float32)), ("three decimals", readings.round(3))):
            table = pd.DataFrame(values, columns=rig.channel_names)
            pyarrow.csv.write_csv(pyarrow.table({"t_s": np.arange(frames) / 1e3} | dict(table)), path)
            ours, theirs = steady(lambda p=path, r=rig: mpt.load_recording(p, r), lambda p=path: pd.read_csv(p))
            row(name, sensors, f"{frames:,}", ours, theirs, theirs / ours)

    frames = 500_000
    times, readings = np.arange(frames) / 1e3, random.normal(0, 30, (frames, RIG.channels)).round(3)
    table = pd.DataFrame(readings, columns=RIG.channel_names).assign(t_s=times)
    columns, matrix = {name: table[name].to_numpy() for name in table}, {"t_s": times, "B": readings}
    dated = table.drop(columns="t_s").assign(time=pd.to_datetime(1.7e9 + times, unit="s").round("us"))
    writers = {
        "numbers.csv": lambda path: table.to_csv(path, index=False),
        "dates.csv": lambda path: dated.to_csv(path, index=False),
        "spaces.txt": lambda path: table.to_csv(path, index=False, sep=" "),
        "columns.parquet": table.to_parquet,
        "matrix.npz": lambda path: np.savez(path, **matrix),
        "columns.npz": lambda path: np.savez(path, **columns),
        "matrix.h5": lambda path: _write_hdf5(path, matrix),
        "across.h5": lambda path: _write_hdf5(path, matrix | {"B": readings.T}),
        "columns.h5": lambda path: _write_hdf5(path, columns),
        "records.h5": lambda path: _write_hdf5(path, {"run": table.to_records(index=False)}),
        "matrix.mat": lambda path: scipy.io.savemat(path, matrix),
        "columns.mat": lambda path: scipy.io.savemat(path, columns),
        "columns.tdms": lambda path: _write_tdms(path, columns),
    }
    for name, write in writers.items():
        write(folder / name)
    checkouts = [Path(__file__).parents[1], *filter(None, [os.environ.get("MPTJAX_BASELINE")])]
    paths = [folder / name for name in writers]
    best = np.min([[_load_seconds(c, folder / "rig.toml", paths) for c in checkouts] for _ in range(2)], 0)
    header(f"{frames:,} frames of eight sensors", "time (s)", *["baseline (s)", "times as fast"] * len(checkouts[1:]))
    for name, (ours, *others) in zip(writers, best.T, strict=True):
        row(name, ours, *others, *(other / ours for other in others))


if __name__ == "__main__":
    announce()
    with tempfile.TemporaryDirectory() as name:
        mpt.save_rig(RIG, Path(name) / "rig.toml")
        for part in sys.argv[1:] or ("start_up", "many_files", "agreement", "long_files", "reading"):
            globals()[part](Path(name))
