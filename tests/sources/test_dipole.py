import jax
import magpylib
import numpy as np
import pytest

import mptjax as mpt
from mptjax.sources.dipole import field, moment_behind
from mptjax.sources.source import Units
from tests.support import CUBE, poses


def test_field_agrees_with_magpylib(x64):
    position, moment = poses(20, 0)
    expected = np.array(
        [magpylib.misc.Dipole(position=x, moment=m).getB(CUBE.positions) for x, m in zip(position, moment, strict=True)]
    )
    error = np.linalg.norm(mpt.dipole_field(position, moment, CUBE.positions) - expected, axis=-1)
    assert (error < 1e-12 * np.linalg.norm(expected, axis=-1)).all()


def test_field_has_no_divergence_or_curl(x64):
    gradient = jax.jacfwd(lambda p: mpt.dipole_field([0, 0, 0], [0.3, -0.2, 0.5], p[None])[0])(
        np.array([0.02, 0.05, -0.03])
    )
    assert abs(np.trace(gradient)) < 1e-13 * abs(gradient).max()
    np.testing.assert_allclose(gradient, gradient.T, rtol=1e-12)


def test_analytic_derivatives_and_inverse(x64):
    offset, moment, axis = np.random.default_rng(1).normal(size=(3, 3))
    value, by_position, by_moment = mpt.Dipole().response(offset, moment, axis, 1.0, Units(1.0, 1.0))
    expected = jax.value_and_grad(lambda d, m: axis @ field(d, m), (0, 1))(offset, moment)
    np.testing.assert_allclose([value, *-by_position, *by_moment], np.hstack(jax.tree.leaves(expected)), rtol=1e-12)
    np.testing.assert_allclose(moment_behind(offset, field(offset, moment)), moment, rtol=1e-12)


def test_wrong_shape_is_named():
    with pytest.raises(mpt.InputError, match=r"moment must have shape \(\.\.\., 3\)"):
        mpt.dipole_field([0, 0, 0], [1, 0], CUBE.positions)
