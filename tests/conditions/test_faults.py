import functools

import jax
import numpy as np
import pytest

import mptjax as mpt
from benchmarks.common import rms
from tests.support import EARTH

ANGLE = np.pi / 2 * np.arange(12) + np.repeat([0, np.pi / 4, 0], 4)
POSITIONS = np.column_stack([0.07 * np.cos(ANGLE), 0.07 * np.sin(ANGLE), np.repeat([0.01, 0.06, 0.11], 4)])
RIG = mpt.Rig.triaxial(POSITIONS, volume=mpt.Cylinder([0, 0, 0], [0, 0, 1], 0.05, 0.12))


@functools.cache
def truth():
    return jax.device_get(mpt.simulate(RIG.replace(noise=mpt.Noise(2e-7)), 3000, strength=0.1, seed=404))


def wrapped(values):
    limit = np.quantile(abs(values), 0.9)
    return (values + limit) % (2 * limit) - limit


PLANTED = {
    "dead: s5_y": (np.s_[:, 13], lambda y: 0),
    "stuck: s5_x": (np.s_[:, 12], lambda y: y[0, 12]),
    "stuck: s5_z": (np.s_[1500:, 14], lambda y: y[1500, 14]),
    "clipped: s5_y": (np.s_[:, 13], lambda y: np.clip(y[:, 13], *np.quantile(abs(y[:, 13]), 0.85) * np.array([-1, 1]))),
    "far off: s5_y": (np.s_[:, 13], lambda y: wrapped(y[:, 13])),
    "flipped: s5_z": (np.s_[:, 14], lambda y: -y[:, 14]),
    "axes swapped: s5_x and s5_z": (np.s_[:, [12, 14]], lambda y: y[:, [14, 12]]),
    "cables swapped: s2 and s5": (np.s_[:, [3, 4, 5, 12, 13, 14]], lambda y: y[:, [12, 13, 14, 3, 4, 5]]),
}


@pytest.mark.parametrize(
    ("fault", "earth"), [(fault, 0) for fault in PLANTED] + [("flipped: s5_z", 1), ("cables swapped: s2 and s5", 1)]
)
def test_a_planted_fault_is_named_and_left_out(fault, earth):
    clean = truth().readings + earth * np.tile(EARTH, 12)
    readings, (place, values), without = clean.copy(), PLANTED[fault], clean.copy()
    readings[place] = values(clean)
    without[:, np.isin(RIG.sensor_of_channel, RIG.sensor_of_channel[place[1]])] = np.nan
    fit = mpt.locate(RIG, readings)
    assert list(map(str, fit.faults)) == [fault] and fit.ok.mean() > 0.99
    assert rms(fit.position - truth().position) < 1.5 * rms(mpt.locate(RIG, without).position - truth().position)


def test_clean_recordings_raise_no_alarm():
    resting = (
        np.round(
            (RIG.measure([0.01, 0, 0.05], [0, 0.06, 0.08]) + np.random.default_rng(0).normal(0, 5e-8, (300, 36))) / 2e-7
        )
        * 2e-7
    )
    for readings in (truth().readings, truth().readings + np.tile(EARTH, 12), truth().readings[:50], resting):
        assert mpt.diagnose(RIG, readings) == ()


@pytest.mark.parametrize("factor", [1e3, 1e-3])
def test_a_wrong_unit_shows_as_an_implausible_strength(factor):
    assert [fault.kind for fault in mpt.diagnose(RIG, factor * truth().readings)] == ["implausible strength"]


def test_readings_at_the_range_are_named_as_clipped():
    limit = np.where(np.arange(36) == 4, np.quantile(abs(truth().readings[:, 4]), 0.9), np.inf)
    assert list(map(str, mpt.diagnose(RIG.replace(range=limit), np.clip(truth().readings, -limit, limit)))) == [
        "clipped: s2_y"
    ]
