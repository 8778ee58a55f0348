"""Several magnets in simulations, files, commands, statistics and layouts."""

import dataclasses

import numpy as np
import pandas as pd
import pytest

import mptjax as mpt
from tests.support import CUBE, readings_of_all

TWO = CUBE.replace(magnets=2)


@pytest.fixture(scope="module")
def circling():
    """Two magnets on one axis, whose distance is 30 mm and swings by 5 mm once a second."""
    times = np.arange(4000) / 500
    centre = 0.05 + 0.02 * np.stack([np.cos(3 * times), np.sin(3 * times), 0 * times], -1)
    half = np.outer(0.015 + 0.0025 * np.sin(2 * np.pi * times), [0, 0, 1])
    position, status = np.stack([centre + half, centre - half]), np.zeros((2, len(times)), np.int32)
    status[1, 100:110] = mpt.Status.ABSENT
    velocity, covariance = np.gradient(position, times, axis=1), np.tile(1e-8 * np.eye(6), (*status.shape, 1, 1))
    fields = (position, 0 * position + [0, 0, 0.05], covariance, 1.0 + status, status + 12, status)
    return mpt.Track(*fields, times, velocity, 0 * velocity, magnets=2)


def test_simulated_fields_add():
    truth = mpt.simulate(CUBE.replace(noise=None), 50, magnets=2, strength=[0.05, 0.02], seed=404, recordings=3)
    assert truth.position.shape == (3, 2, 50, 3) and truth.readings.shape == (3, 50, 24)
    np.testing.assert_allclose(np.linalg.norm(truth.moment[0, :, 7], axis=-1), [0.05, 0.02], rtol=1e-5)
    expected = readings_of_all(CUBE, truth.position[1], truth.moment[1], None)
    np.testing.assert_allclose(truth.readings[1], expected, rtol=1e-3, atol=1e-9)
    with pytest.raises(mpt.InputError, match=r"shape \(..., 2, frames, 3\)"):
        TWO.measure(truth.position[:, 0], truth.moment[:, 0])


@pytest.mark.parametrize("suffix", ["csv", "parquet", "h5", "npz"])
def test_a_track_file_keeps_each_magnet(circling, tmp_path, suffix):
    mpt.save_track(circling, tmp_path / f"two.{suffix}")
    loaded = mpt.load_track(tmp_path / f"two.{suffix}")
    assert loaded.magnets == 2
    for name in ("times", "position", "velocity", "status", "chi_square", "position_error"):
        np.testing.assert_allclose(getattr(loaded, name), getattr(circling, name), rtol=1e-6)


def test_a_file_that_lacks_a_magnets_row_is_refused(circling, tmp_path):
    circling.to_dataframe()[:-1].to_csv(tmp_path / "two.csv", index=False)
    with pytest.raises(mpt.InputError, match="4,000 of magnet 1, 3,999 of magnet 2"):
        mpt.load_track(tmp_path / "two.csv")


def test_pair_statistics_match_the_known_swing(circling):
    found = mpt.flow.pair_distance(circling)
    assert float(found.mean_distance.sel(pair="1-2")) == pytest.approx(0.03, rel=2e-3)
    assert int(found["count"].sum()) == 3990
    assert float(found.density.sum() * (found.distance[1] - found.distance[0])) == pytest.approx(1)
    lags = np.array([0.1, 0.5, 1.0])
    dispersion = mpt.flow.pair_dispersion(circling, lags).dispersion
    np.testing.assert_allclose(dispersion, 0.005**2 * (1 - np.cos(2 * np.pi * lags)), rtol=0.03, atol=1e-12)
    with pytest.raises(mpt.InputError, match="several magnets"):
        mpt.flow.pair_distance(circling.magnet(0))


def test_flow_statistics_pool_the_magnets_or_take_one(circling):
    grid = mpt.flow.cartesian(CUBE.volume, (1, 1, 2))
    counts = [mpt.flow.occupancy(track, grid)["count"].values.ravel() for track in (circling, circling.magnet(0))]
    np.testing.assert_array_equal(counts, [[3990, 4000], [0, 4000]])


def test_plots_name_each_magnet_that_shows(circling):
    import matplotlib.pyplot as plt

    gone = dataclasses.replace(circling, status=circling.status + np.array([[0], [256]], np.int32))
    for draw in (mpt.plot.trajectory, mpt.plot.series, mpt.plot.spectrum):
        for track, names in ((circling, {"magnet 1", "magnet 2"}), (gone, {"magnet 1"})):
            assert {text.get_text() for text in draw(track).get_legend().texts if "magnet" in text.get_text()} == names
    plt.close("all")


def test_commands_from_a_simulation_to_a_report(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mpt.save_rig(TWO, "two.toml")
    mpt.save_rig(CUBE.replace(noise=None), "rig.toml")
    assert mpt.load_rig("two.toml").magnets == 2
    words = ("--frames", 1200, "--moment", 0.06, 0.04, "--seed", 404, "--truth", "truth.csv")
    assert run("simulate", "--rig", "two.toml", "-o", "run.csv", *words)[0] == 0
    status, out, _ = run("track", "run.csv", "--rig", "rig.toml", "--magnets", 2, "-o", "track.csv")
    assert status == 0 and "magnet 2: " in out
    assert pd.read_csv("track.csv").magnet[:4].tolist() == [1, 2, 1, 2]
    track, truth = mpt.load_track("track.csv"), mpt.load_track("truth.csv")
    assert track.ok.mean() > 0.9 and np.median(abs(track.position - truth.position)[track.ok]) < 1e-4
    assert run("report", "track.csv", "--rig", "rig.toml", "--recording", "run.csv", "-o", "report.html")[0] == 0
    assert all(words in (tmp_path / "report.html").read_text() for words in ("Magnet 2 velocity", "between pairs"))
    assert "at most 3 of the 5" in run("track", "run.csv", "--rig", "rig.toml", "--magnets", 5, "-o", "no.csv")[2]


@pytest.mark.slow
def test_a_layout_for_two_magnets_lowers_their_joint_bound():
    ring = [[0.06 * np.cos(a), 0.06 * np.sin(a), z] for z in (0, 0.2) for a in np.arange(5) * 2 * np.pi / 5]
    bed, wall = (mpt.Cylinder([0, 0, 0], [0, 0, 1], radius, 0.2) for radius in (0.05, 0.06))
    rig = mpt.Rig.triaxial(ring, volume=bed, mount=mpt.Mount(wall, 0.01), noise=CUBE.noise, moment=0.05, magnets=2)
    found, truth = mpt.optimise_layout(rig, starts=4), mpt.simulate(rig, 1, recordings=2000, seed=404)
    before, after = (np.median(mpt.error_bound(r, truth.position, truth.moment)[..., 2, 2]) for r in (rig, found.rig))
    assert found.after < found.before / 2 and after < before / 4
