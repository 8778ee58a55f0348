import os

import numpy as np
import pandas as pd
import pytest

import mptjax as mpt
from benchmarks.common import rms
from tests.support import CUBE, EARTH, PAPER, readings_of, simulated


@pytest.fixture
def files(tmp_path, monkeypatch, run):
    monkeypatch.chdir(tmp_path)
    mpt.save_rig(CUBE, "rig.toml")
    assert (
        run("simulate", "--rig", "rig.toml", "--frames", 300, "--seed", 404, "-o", "run.csv", "--truth", "truth.csv")[0]
        == 0
    )
    return tmp_path


def test_demo(tmp_path, run):
    status, out, _ = run("demo", tmp_path)
    assert status == 0 and "RMS position error" in out and (tmp_path / "demo.png").stat().st_size > 20_000


@pytest.mark.parametrize(("method", "error"), [("smooth", 1e-4), ("fit", 5e-4), ("pairs", 7e-4), ("hybrid", 3e-4)])
def test_each_method_recovers_the_simulated_truth(files, run, method, error):
    status, out, _ = run("track", "run.csv", "--rig", "rig.toml", "-o", "track.csv", "--method", method)
    assert status == 0 and "frames: 300" in out and "typical error" in out
    assert float(out.split("fitted strength: ")[1].split()[0]) == pytest.approx(0.05, rel=0.01)
    assert rms(mpt.load_track("track.csv").position - mpt.load_track("truth.csv").position) < error


def test_bad_times_are_reported_by_row_and_no_times_need_a_rate(files, run):
    table = pd.read_csv("run.csv")
    table.assign(t_s=table.t_s.mask(table.index == 10, table.t_s[9])).to_csv("repeat.csv", index=False)
    assert "backward time in row 12\n" in run("track", "repeat.csv", "--rig", "rig.toml", "-o", "track.csv")[1]
    assert pd.read_csv("track.csv").status.value_counts().to_dict() == {"ok": 299, "BAD_TIME": 1}
    table.drop(columns="t_s").to_csv("bare.csv", index=False)
    status, _, error = run("track", "bare.csv", "--rig", "rig.toml", "-o", "track.csv")
    assert status == 1 and "--rate" in error
    assert run("track", "bare.csv", "--rig", "rig.toml", "-o", "track.csv", "--rate", 1000)[0] == 0
    np.testing.assert_allclose(pd.read_csv("track.csv").t_s, table.t_s)


def test_a_background_that_cannot_be_fitted_asks_for_an_empty_recording(files, run):
    rig, random = PAPER.replace(noise=mpt.Noise(1e-9), offset=np.tile(EARTH, 2)), np.random.default_rng(0)
    position, moment = simulated("paper").position[:1] + np.zeros((300, 1)), simulated("paper").moment[:1]
    mpt.save_rig(PAPER.replace(noise=None), "pair.toml")
    mpt.save_recording("still.npz", rig, np.arange(300), readings_of(rig, position, moment, seed=0))
    mpt.save_recording("empty.npz", rig, np.arange(900), random.normal(rig.offset, 1e-9, (900, 6)))
    status, _, error = run("track", "still.npz", "--rig", "pair.toml", "-o", "track.csv")
    assert status == 1 and "--empty" in error and not os.path.exists("track.csv")
    assert run("track", "still.npz", "--rig", "pair.toml", "-o", "track.csv", "--empty", "empty.npz")[0] == 0
    assert rms(mpt.load_track("track.csv").position - position) < 1e-3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("track gone.csv --rig rig.toml -o out.csv", "gone.csv: no such file"),
        ("track run.csv --rig run.csv -o out.csv", "run.csv: not valid TOML"),
        ("track truth.csv --rig rig.toml -o out.csv", "truth.csv, row 1: no column for 24"),
        ("track run.csv --rig rig.toml -o ./run.csv", "also an input"),
        ("track run.csv --rig rig.toml -o out.xlsx", "extension picks the format"),
        ("track run.csv --rig rig.toml -o run.csv/out.csv", "is not a folder"),
        ("track run.csv truth.csv --rig rig.toml -o out.csv", "the output is a folder"),
        ("track run.csv --rig rig.toml -o out.csv --denoiser gru", "go with --method hybrid"),
        ("track run.csv --rig rig.toml -o out.csv --rate 0", "must be a positive number"),
        ("simulate --rig rig.toml --frames 0 -o out.csv", "--frames must be from 1"),
        ("simulate --rig rig.toml --frames 5 -o out.csv --truth out.csv", "a file each"),
        ("report run.csv --rig rig.toml -o out.html", "run.csv, row 1: no column x_m"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(files, run, arguments, message):
    before = {path.name: path.read_bytes() for path in files.iterdir()}
    status, _, error = run(*arguments.split())
    assert status == 1 and message in error and error.count("\n") == 1
    assert {path.name: path.read_bytes() for path in files.iterdir()} == before
