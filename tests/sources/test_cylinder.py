import jax
import numpy as np
import pytest

import mptjax as mpt
from benchmarks.common import rms
from tests.support import CUBE, cylinder, poses


@pytest.mark.parametrize(("diameter", "height"), [(3, 6), (6, 1.5), (3, 12), (10, 10), (0.2, 20), (20, 0.2)])
def test_agrees_with_magpylib_beyond_twice_the_bounding_radius(diameter, height):
    magnet, (_, moment) = mpt.CylinderMagnet(diameter / 1e3, height / 1e3), poses(1000, 0)
    outward = np.vstack([poses(999, 1, strength=1)[1], moment[-1] / 0.05])
    position = (
        outward * np.hypot(diameter, height) / 1e3 * np.geomspace(5, 1, 1000)[:, None] ** (np.arange(1000) % 2)[:, None]
    )
    exact = cylinder(position, moment, np.zeros((1, 3)), diameter / 1e3, height / 1e3)[:, 0]
    measured = mpt.Rig.triaxial([[0, 0, 0]], source=magnet).measure(position, moment)
    for found in (measured, jax.vmap(magnet.field)(-position, moment)):
        assert (np.linalg.norm(found - exact, axis=1) / np.linalg.norm(exact, axis=1)).max() < 1e-3


def test_its_own_derivatives_are_those_of_autodiff(x64):
    class ByAutodiff(mpt.CylinderMagnet):
        def field(self, offset, moment):
            return super().field(offset, moment)

    tuned, derived = (
        mpt.sensitivity(CUBE.replace(source=kind(0.006, 0.02)), *poses(8, 2))
        for kind in (mpt.CylinderMagnet, ByAutodiff)
    )
    np.testing.assert_allclose(tuned, derived, atol=1e-11 * abs(derived).max())


def test_values_and_gradients_are_finite_inside():
    offset = np.array([[0, 0, 0], [0, 0, 1e-3], [1.5e-3, 0, 3e-3], [0, 0, 1e-9], [3e-3, 0, 0]], np.float32)
    slopes = jax.vmap(jax.jacrev(mpt.CylinderMagnet.field, (0, 1, 2)), (None, 0, None))
    magnet, moment = mpt.CylinderMagnet(3e-3, 6e-3), np.array([0, 0, 0.05], np.float32)
    rig = CUBE.replace(source=magnet)
    found = (slopes(magnet, offset, moment), rig.measure(offset, moment), mpt.sensitivity(rig, offset, moment))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(found))


def test_a_stated_rod_is_located_at_its_bound_and_kept_in_the_rig_file(tmp_path):
    mpt.save_rig(CUBE.replace(source=mpt.CylinderMagnet(3e-3, 12e-3)), tmp_path / "rig.toml")
    rig, (position, moment) = mpt.load_rig(tmp_path / "rig.toml"), poses(5000, 3)
    clean = cylinder(position, moment, rig.positions, 3e-3, 12e-3).reshape(5000, 24)
    fit = mpt.locate(rig, clean + np.random.default_rng(0).normal(0, 2e-7, clean.shape))
    bound = np.einsum("nii", mpt.error_bound(rig, position, moment)[:, :3, :3]).mean() ** 0.5
    assert fit.ok.mean() > 0.995 and rms(fit.position - position) == pytest.approx(bound, rel=0.05)
