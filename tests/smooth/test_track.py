import numpy as np
import pytest

import mptjax as mpt
from benchmarks.common import mahalanobis, rms
from mptjax import Status
from mptjax.metrics import fluctuation_level, noise_level
from tests.support import CUBE, PAPER, assert_lowers_for_accelerators, poses, readings_of, simulated

BLIND = CUBE.replace(noise=None)
TIMES = np.arange(1500) / 1e3


def test_halves_the_error_of_the_papers_best_method():
    truth = simulated("paper", recordings=200)
    found = mpt.track(PAPER.replace(noise=None), truth.readings, truth.times)
    assert noise_level(found.position, truth.position).mean() <= 0.005
    assert noise_level(found.velocity, truth.velocity).mean() <= 0.285
    turns = np.diff(truth.velocity, axis=1).any((1, 2))  # with no turn, the level divides by zero
    assert fluctuation_level(found.velocity, truth.velocity)[turns].mean() <= 0.9
    assert noise_level(found.moment, truth.moment).mean() <= 0.0125
    assert fluctuation_level(found.moment, truth.moment).mean() <= 0.11
    assert 0.90 < np.mean(mahalanobis(found, truth.position) < 7.815) < 0.98
    assert found.ok.mean() > 0.99
    assert np.median(found.noise.relative) == pytest.approx(0.03, rel=0.05)


def test_a_long_recording_has_honest_errors_across_its_windows():
    truth = simulated("cube", 3000)
    found = mpt.track(BLIND, truth.readings, truth.times + 1.7e9)
    assert found.ok.all() and found.times[1] - found.times[0] == pytest.approx(1e-3, rel=1e-3)
    assert rms(found.position - truth.position) < 7e-5
    assert 0.9 < np.mean(mahalanobis(found, truth.position) < 7.815) < 0.99
    for name in ("velocity", "angular_velocity"):
        assert noise_level(getattr(found, name), getattr(truth, name)) < 0.15
        assert np.mean(abs(getattr(found, name) - getattr(truth, name)) < 2 * getattr(found, f"{name}_error")) > 0.9
    assert abs(np.sum(found.angular_velocity * found.moment, -1)).max() < 1e-5


def other_motions():
    still, turn = np.ones((len(TIMES), 1)), 2 * np.pi * 50 * TIMES
    tilted, circle = still * [0.018, 0.024, 0.04], np.stack([np.cos(turn), np.sin(turn), 0 * turn], -1)
    flight = TIMES % 0.238
    yield pytest.param(still * [0.04, 0.05, 0.06], tilted, 0.2, id="at rest")
    yield pytest.param(0.05 + 0.03 * circle, 0.04 * circle + [0, 0, 0.03], 1.05, id="20 frames a turn")
    yield pytest.param(
        np.column_stack([0.04 * still, 0.05 * still, 0.012 + 4.9 * flight * (0.238 - flight)]), tilted, 0.5, id="ball"
    )
    yield pytest.param(*poses(len(TIMES), 0), 1.01, id="independent")


@pytest.mark.parametrize(("position", "moment", "share"), list(other_motions()))
@pytest.mark.parametrize("rig", [CUBE, PAPER], ids=["cube", "paper"])
def test_is_never_worse_than_single_frames(rig, position, moment, share):
    readings, blind = readings_of(rig, position, moment, seed=0), rig.replace(noise=None)
    assert rms(mpt.track(blind, readings, TIMES).position - position) <= share * rms(
        mpt.locate(blind, readings).position - position
    )


def test_missing_values_spikes_and_a_gap():
    truth, random = simulated("cube", recordings=8), np.random.default_rng(0)
    dirty = truth.readings + 1e-5 * random.choice([-1, 0, 1], truth.readings.shape, p=[0.005, 0.99, 0.005])
    dirty[random.random(dirty.shape) < 0.05] = dirty[:, 240:260] = np.nan
    clean, found = (mpt.track(BLIND, readings, truth.times) for readings in (truth.readings, dirty))
    outside = np.r_[:240, 260:500]
    assert rms((found.position - truth.position)[:, outside]) < 1.5 * rms((clean.position - truth.position)[:, outside])
    assert (found.status[:, 240:260] == Status.INTERPOLATED).all()
    assert (found.position_error[:, 250] > 1.5 * clean.position_error[:, 250]).all()


@pytest.mark.parametrize("away", [np.nan, 2e-7])
def test_a_long_absence_is_left_empty(away):
    truth = simulated("cube")
    readings = truth.readings.copy()
    readings[200:350] = away * np.random.default_rng(0).normal(size=(150, 24))
    found, here = mpt.track(BLIND, readings, truth.times), np.r_[:200, 350:500]
    assert np.isnan(found.position[200:350]).all() and not found.ok[200:350].any()
    assert found.ok[here].all() and rms((found.position - truth.position)[here]) < 1.2e-4


def test_uneven_and_bad_times():
    truth = simulated("cube")
    kept = np.sort(np.random.default_rng(0).choice(500, 300, replace=False))
    times = truth.times[kept]
    times[[50, 100, 200, 250]] = times[49], 1e6, 0, np.nan
    found = mpt.track(BLIND, truth.readings[kept], times)
    assert np.flatnonzero(found.status).tolist() == [50, 100, 200, 250] and found.status.max() == Status.BAD_TIME
    assert noise_level(found.velocity[found.ok], truth.velocity[kept][found.ok]) < 0.2


@pytest.mark.parametrize("frames", [1, 2, 3])
def test_very_short_recordings(frames):
    truth = simulated("cube")
    found = mpt.track(CUBE, truth.readings[:frames], truth.times[:frames])
    assert found.ok.all() and rms(found.position - truth.position[:frames]) < 1e-3
    assert np.isfinite(found.velocity).all() == (frames > 1)


def test_a_true_tie_is_flagged():
    position, moment = np.tile([0.04, 0.05, 0.06], (500, 1)), np.tile([3.6e-4, 4.8e-4, 8e-4], (500, 1))
    everywhere = PAPER.replace(volume=mpt.Box([-1] * 3, [1] * 3), noise=None)
    assert (
        mpt.track(everywhere, readings_of(PAPER, position, moment, seed=0), TIMES[:500]).status & Status.AMBIGUOUS
    ).all()


def test_smoothness_can_be_set():
    truth = simulated("cube")
    stiff, loose = (mpt.track(CUBE, truth.readings, truth.times, smoothness=(0.1 * k, 15 * k)) for k in (1, 30))
    assert rms(np.diff(loose.velocity, axis=0)) > 5 * rms(np.diff(stiff.velocity, axis=0))
    with pytest.raises(mpt.InputError, match="times must have shape"):
        mpt.track(CUBE, truth.readings, truth.times[1:])


def test_two_sensors_with_no_volume_flag_a_wrong_solution():
    truth = simulated("paper", 500, 200)
    track = mpt.track(PAPER.replace(volume=None, noise=None), truth.readings, truth.times)
    astray = np.linalg.norm(track.position - truth.position, axis=-1) > 0.03
    assert astray.sum() > 50 and (astray & track.ok).sum() < 5 and track.ok.mean() > 0.95


def test_lowers_for_accelerators():
    assert_lowers_for_accelerators(mpt.track, PAPER.replace(noise=None), np.ones((40, 6)), TIMES[:40])


def test_the_last_frame_of_a_two_sensor_track_keeps_its_branch():
    truth = simulated("paper", recordings=200)
    found = mpt.track(PAPER.replace(noise=None), truth.readings, truth.times)
    assert found.ok[:, -1].mean() >= found.ok[:, -2].mean() - 0.005
    assert np.linalg.norm(found.position - truth.position, axis=-1)[:, -1].max() < 0.01
