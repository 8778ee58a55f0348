import jax
import numpy as np
import pytest

import mptjax as mpt
from benchmarks.common import rms
from mptjax.paper.beta import follow
from mptjax.solve.planar import pose_at_angle
from tests.support import (
    CUBE,
    PAPER,
    assert_gradient,
    assert_lowers_for_accelerators,
    dipole,
    poses,
    readings_of,
    simulated,
)

SENSORS, UNIT_PAIR = PAPER.positions, np.array([[0.0, 0, 0], [1, 0, 0]])


def distance_to_truth(found, position):
    return np.where(found.valid, np.linalg.norm(found.position - position[:, None], axis=-1), np.inf).min(1)


@pytest.mark.parametrize(("dtype", "within", "share"), [(np.float64, 1e-7, 0.999), (np.float32, 1e-4, 0.99)])
def test_the_true_pose_is_among_the_solutions(dtype, within, share):
    position, moment = poses(20_000, 0, 0, 0.1, 1e-3)
    fields = dipole(position, moment, SENSORS)
    with jax.enable_x64(dtype == np.float64):
        found = mpt.solve_pair(SENSORS, fields.astype(dtype))
    assert found.position.dtype == dtype
    assert np.mean(distance_to_truth(found, position) < within) >= share
    misfit = (
        np.linalg.norm(dipole(found.position, found.moment, SENSORS) - fields[:, None], axis=-1)
        / np.linalg.norm(fields, axis=-1)[:, None]
    )
    assert misfit[found.valid].max() < 10 * within
    assert np.mean(found.valid.sum(1) == 2) == pytest.approx(0.965, abs=0.01)


def test_special_poses_and_any_pair_of_sensors():
    position = np.array(
        [[0.03, 0.05, 0], [0, 0.04, 0], [0.1, 0, 0.05], [0.03, 0, 0], [0.17, 0, 0], [0.03, 0.05, 0], [0, 0, 0.05]]
    )
    moment = 1e-3 * np.array([[1, 2, 0], [1, 2, 3], [3, 1, 2], [1, 2, 3], [2, 1, 1], [0, 0, 1], [0, 0, 0]])
    turn = np.linalg.qr(np.random.default_rng(0).normal(size=(3, 3)))[0]
    for sensors, x, m in ((SENSORS, position, moment), (SENSORS @ turn + 1, position @ turn + 1, moment @ turn)):
        found = mpt.solve_pair(sensors, np.tile(dipole(x, m, sensors), (2, 1, 1)))
        assert (distance_to_truth(found, np.tile(x, (2, 1)))[:5] < 1e-5).all()
        assert found.singular[5][found.valid[5]].all() and not found.singular[0, 0]
        assert not found.valid[6].any()


def test_planar_form_and_newton_on_beta(x64):
    position, moment = poses(200, 1, 0.2, 0.9, 1e7)
    b0, b1 = dipole(position, moment, UNIT_PAIR).transpose(1, 2, 0)
    beta = np.arctan2(position[:, 2], position[:, 1])
    closed = np.stack([pose_at_angle(beta, branch, b0, b1)[0][:3] for branch in (1.0, -1.0)], 1)
    followed = follow((position + np.array([0, 0, 0.002])).T, b0, b1)[:3]
    assert np.linalg.norm(closed - position.T[:, None], axis=0).min(0).max() < 1e-6
    assert np.mean(np.linalg.norm(followed - position.T[:, None], axis=0).min(0) < 1e-6) > 0.85


def test_solve_pair_is_differentiable_and_lowers(x64):
    fields = dipole(*poses(4, 2, strength=1e-3), SENSORS)

    def in_volume(arguments):
        found = mpt.solve_pair(0.1 * arguments[0], 1e-7 * arguments[1])
        return jax.numpy.where(found.valid[..., None], found.position, 0).sum()

    assert_gradient(in_volume, (10 * SENSORS, 1e7 * fields), 1e-6)
    assert_lowers_for_accelerators(mpt.solve_pair, SENSORS, fields)


def test_pair_solver_error_grows_linearly_from_zero():
    truth = simulated("paper", recordings=200)
    clean = readings_of(PAPER, truth.position, truth.moment)[:40]
    wobble = np.random.default_rng(0).normal(size=clean.shape)
    errors = [
        np.linalg.norm(mpt.locate_pairs(PAPER, clean * (1 + level * wobble)).position - truth.position[:40], axis=-1)
        for level in (0, 0.001, 0.004, 0.03)
    ]
    assert np.quantile(errors[0], 0.995) < 1e-5
    assert np.median(errors[2]) / np.median(errors[1]) == pytest.approx(4, rel=0.05)
    assert errors[3].mean() < 0.004


def test_weighted_pairs_come_close_to_the_full_fit_on_skewed_sensors():
    rig = CUBE.replace(axes=CUBE.axes + np.random.default_rng(0).normal(0, 0.1, (24, 3)), offset=3e-6)
    position, moment = poses(300, 3)
    readings = readings_of(rig, position, moment, seed=0)
    readings[5, :3], readings[6] = np.nan, np.nan
    weighted, best = (solver(rig, readings) for solver in (mpt.locate_pairs, mpt.locate))
    assert weighted.ok[5] and weighted.status[6] == mpt.Status.TOO_FEW_CHANNELS and weighted.covariance is None
    assert rms((weighted.position - position)[7:]) < 1.5 * rms((best.position - position)[7:])
    plain = mpt.locate_pairs(rig, readings_of(rig, position, moment), average="mean")
    assert np.quantile(np.linalg.norm(plain.position - position, axis=1), 0.98) < 1e-5


@pytest.mark.parametrize("shape", [(8, 1, 1), (4, 2, 1)], ids=["collinear", "planar"])
def test_informative_pairs_do_without_spoilt_sensors_on_flat_arrays(shape):
    positions = np.indices(shape).reshape(3, -1).T * [0.16 / shape[0], 0.1, 0] - [0.02, 0, 0.03]
    rig = CUBE.replace(positions=positions, noise=mpt.Noise(2e-8), range=1e-3, background="none")
    position, moment = poses(300, 8)
    readings = readings_of(rig, position, moment, seed=8)
    readings[::3, 0], readings[::5, 10], readings[1, 3:] = np.nan, 1e-3, np.nan
    fit, every = mpt.locate_pairs(rig, readings), mpt.locate_pairs(rig, readings, average="weighted")
    assert fit.status[1] == mpt.Status.TOO_FEW_CHANNELS and fit.ok.mean() > 0.97
    assert rms((fit.position - position)[2:]) < 1.3 * rms((every.position - position)[2:])


def test_pairs_need_three_axis_sensors():
    with pytest.raises(mpt.InputError, match="two three-axis sensors"):
        mpt.locate_pairs(mpt.Rig(CUBE.positions, np.random.default_rng(0).normal(size=(8, 3))), np.ones((2, 8)))
