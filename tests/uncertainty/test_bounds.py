import jax
import numpy as np
import pytest

import mptjax as mpt
from tests.support import CUBE, PAPER, assert_gradient, poses, readings_of


def differences(rig, position, moment):
    steps = 1e-6 * np.eye(6)[:, None]
    ahead, behind = (readings_of(rig, position + s[..., :3], moment + s[..., 3:]) for s in (steps, -steps))
    return np.moveaxis(ahead - behind, 0, -1) / 2e-6


@pytest.mark.parametrize("rig", [PAPER, CUBE.replace(noise=mpt.Noise(np.linspace(1e-7, 3e-7, 24), 0.01))])
def test_against_finite_differences_and_numpy(x64, rig):
    position, moment = poses(8, 0)
    p = differences(rig, position, moment)
    np.testing.assert_allclose(mpt.sensitivity(rig, position, moment), p, rtol=1e-6, atol=1e-8 * abs(p).max())
    halves = np.split(np.linalg.pinv(p), 2, 1)
    np.testing.assert_allclose(mpt.error_gain(rig, position, moment), np.linalg.norm(halves, 2, (-2, -1)), rtol=1e-5)
    whitened = p / np.hypot(rig.noise.absolute, rig.noise.relative * readings_of(rig, position, moment))[..., None]
    free = np.linalg.inv(whitened.mT @ whitened)
    np.testing.assert_allclose(mpt.error_bound(rig, position, moment), free, rtol=1e-4)
    along = free @ np.hstack([0 * moment, moment])[..., None]
    held = free - along @ along.mT / np.sum(along[:, 3:, 0] * moment, -1)[:, None, None]
    np.testing.assert_allclose(
        mpt.error_bound(rig.replace(moment=0.05), position, moment), held, rtol=1e-3, atol=1e-7 * abs(free).max()
    )


def test_singular_poses_are_huge_and_never_nan():
    position = np.array([[0.03, 0.05, 0], [0.03, 0.05, 0], [0, 0, 0], [0.03, 0.05, 0]])
    moment = 1e-3 * np.array([[1, 1, 1], [0, 0, 1], [0, 0, 1], [0, 0, 0]])
    gain = mpt.error_gain(PAPER, position, moment)[0]
    bound = np.einsum("nii", mpt.error_bound(PAPER.replace(noise=mpt.Noise(1e-9)), position, moment)[:, :3, :3])
    assert (gain[1:] > 1e4 * gain[0]).all() and (bound[1:] > 1e8 * bound[0]).all()


def test_gradients_from_a_symmetric_pose(x64):
    position, moment = np.array([[0.05, 0.05, 0.05], [0.02, 0.03, 0.07]]), np.array([0, 0, 0.05])
    assert_gradient(
        lambda p: mpt.error_bound(CUBE.replace(positions=p), position, moment)[:, :3, :3].sum(), CUBE.positions, 1e-7
    )
    assert_gradient(lambda x: sum(mpt.error_gain(CUBE, x, moment)).sum(), position, 1e-9, rtol=0.2)


def test_maps_hold_the_bound_at_their_points():
    rig = CUBE.replace(moment=0.05, volume=mpt.Cylinder([0.05, 0.05, 0], [0, 0, 1], 0.04, 0.1))
    one, mean, worst = (
        mpt.error_map(rig, z=0.03, direction=d, points=9, orientations=8) for d in ([0, 0, 2], "mean", "worst")
    )
    bound = mpt.error_bound(rig, [float(one.x[3]), float(one.y[5]), 0.03], [0, 0, 0.05])
    assert float(one.position_error[3, 5]) == pytest.approx(np.trace(bound[:3, :3]) ** 0.5, rel=1e-4)
    assert float(one.orientation_error[3, 5]) == pytest.approx(np.trace(bound[3:5, 3:5]) ** 0.5 / 0.05, rel=1e-4)
    assert (
        np.isnan(one.position_error[0, 0])
        and (worst.position_error > mean.position_error).sum() == one.position_error.count()
    )


def test_a_traced_map_is_the_plain_one_and_has_its_derivative(x64):
    rig = CUBE.replace(moment=0.05, volume=mpt.Cylinder([0.05, 0.05, 0], [0, 0, 1], 0.04, 0.1))

    def mapped(positions, z):
        return mpt.error_map(rig.replace(positions=positions), z=z, points=4, orientations=2).position_error

    step = np.random.default_rng(0).normal(size=(8, 3))
    value, slope = jax.jit(lambda *at: jax.jvp(mapped, at, (step, 1.0)))(rig.positions, 0.03)
    ahead, behind = (mapped(rig.positions + s * step, 0.03 + s).values for s in (1e-7, -1e-7))
    np.testing.assert_allclose(value, (ahead + behind) / 2, rtol=1e-8)
    np.testing.assert_allclose(slope[1:3, 1:3], (ahead - behind)[1:3, 1:3] / 2e-7, rtol=1e-4)
