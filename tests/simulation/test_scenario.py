import numpy as np
import pytest

import mptjax as mpt
from benchmarks.common import rms
from tests.support import CUBE, PAPER, readings_of, simulated


def test_paper_scenario_has_the_stated_statistics():
    truth = simulated("paper", recordings=200)
    assert 0.01 - 1e-8 <= truth.position.min() < 0.0101 and 0.0899 < truth.position.max() <= 0.09 + 1e-8
    assert rms(truth.velocity) == pytest.approx(0.14, rel=0.05)
    assert rms(truth.angular_velocity) == pytest.approx(22 * (2 / 3) ** 0.5, rel=0.05)
    np.testing.assert_allclose(np.linalg.norm(truth.moment, axis=-1), 1e-3, rtol=1e-5)
    redrawn = abs(np.diff(np.linalg.norm(truth.velocity, axis=-1))) > 1e-5
    assert redrawn.mean() == pytest.approx(0.01, rel=0.1)
    ratio = truth.readings / readings_of(PAPER, truth.position, truth.moment)
    assert np.median(abs(ratio - 1)) == pytest.approx(0.03 * 0.6745, rel=0.02)


def test_rates_are_those_of_the_path():
    truth = simulated("paper", recordings=200)
    step = np.diff(truth.position, axis=1) * 1e3 - truth.velocity[:, :-1]
    assert np.mean(np.linalg.norm(step, axis=-1) < 1e-4) > 0.99
    turn = np.diff(truth.moment, axis=1) * 1e3 - np.cross(truth.angular_velocity, truth.moment)[:, :-1]
    assert rms(turn) < 0.03 * rms(np.cross(truth.angular_velocity, truth.moment))


def test_seeds_repeat_and_a_tilted_cylinder_holds_the_tracer():
    rig = CUBE.replace(volume=mpt.Cylinder([0.03, 0.03, 0.03], [1, 1, 1], 0.02, 0.05), moment=0.05, range=1e-5)
    first, again, other = (mpt.simulate(rig, 3000, seed=seed) for seed in (1, 1, 2))
    assert np.array_equal(first.readings, again.readings) and not np.allclose(first.position, other.position)
    assert 0.0039 < rig.volume.depth(first.position).min() < 0.0045
    assert abs(first.readings).max() == pytest.approx(1e-5)
