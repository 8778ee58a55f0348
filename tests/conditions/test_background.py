import numpy as np
import pytest

import mptjax as mpt
from benchmarks.common import rms
from tests.support import CUBE, EARTH, PAPER, readings_of, simulated


@pytest.mark.parametrize(("drift", "allowed"), [(0, 1.1), (2e-6, 1.5)])
@pytest.mark.parametrize("rig", [CUBE, CUBE.replace(noise=None)])
def test_earths_field_is_removed_by_default(rig, drift, allowed):
    truth = simulated("cube", 3000)
    field = EARTH + drift * np.sin(np.outer(truth.times, [1, 2, 3]))
    plain, found = (mpt.track(rig, truth.readings + np.tile(b, 8), truth.times) for b in (0 * field, field))
    assert plain.background is None and found.ok.mean() > 0.995
    assert rms(found.position - truth.position) < allowed * rms(plain.position - truth.position)
    assert rms(found.background - field) < 5e-8


def test_a_background_that_is_ruled_out_gives_no_good_frames():
    for noise in (CUBE.noise, None):
        assert not mpt.locate(
            CUBE.replace(background="none", noise=noise), simulated("cube").readings + np.tile(EARTH, 8)
        ).ok.any()


@pytest.mark.parametrize("size", [0.003, 0.03, 1])
def test_two_sensors_never_pass_a_wrong_track_as_good(size):
    truth, rig = simulated("paper", 3000), PAPER.replace(noise=mpt.Noise(1e-9))
    readings = readings_of(rig, truth.position, truth.moment, seed=0) + np.tile(size * EARTH, 2)
    found = mpt.track(rig.replace(noise=None), readings, truth.times)
    assert np.mean(found.ok & (np.linalg.norm(found.position - truth.position, axis=1) > 0.005)) < 0.002


def test_an_empty_recording_gives_offsets_and_noise():
    random, truth = np.random.default_rng(0), simulated("cube")
    offset, noise = random.normal(0, 3e-5, 24), random.uniform(1e-7, 4e-7, 24)
    empty = offset + noise * random.normal(size=(2000, 24))
    empty[3, 4] = 1e-2
    rig = mpt.with_empty(CUBE, empty)
    np.testing.assert_allclose(rig.offset, offset, atol=4e-8)
    np.testing.assert_allclose(rig.noise.absolute, noise, rtol=0.08)
    fit = mpt.locate(
        rig, readings_of(CUBE.replace(offset=offset, noise=mpt.Noise(noise)), truth.position, truth.moment, seed=1)
    )
    assert fit.ok.mean() > 0.99 and rms(fit.position - truth.position) < 5e-4


def test_a_rough_drift_is_followed_through_a_long_recording():
    truth = simulated("cube", 20_000)
    walk = np.cumsum(np.random.default_rng(404).normal(size=(20_000, 3)), 0)
    drift = np.tile(EARTH + 2e-6 * walk / np.ptp(walk, axis=0), 8)
    clean, found = (mpt.track(CUBE, truth.readings + field, truth.times) for field in (0, drift))
    assert rms(found.position - truth.position) < 1.5 * rms(clean.position - truth.position)
