import jax
import numpy as np
import pytest

import mptjax as mpt
from mptjax.rig.conventions import FileConventions
from tests.support import CUBE, dipole, poses


def test_channels_have_any_axes_and_offset():
    axes = [[[0, 0, 2]], [[1, 1, 0], [0, -1, 0]], np.eye(3)]
    rig = mpt.Rig(CUBE.positions[:3], axes, offset=1e-6 * np.arange(6))
    position, moment = poses(5, 0)
    b = dipole(position, moment, rig.positions)
    expected = np.column_stack([2 * b[:, 0, 2], b[:, 1, 0] + b[:, 1, 1], -b[:, 1, 1], b[:, 2]]) + rig.offset
    np.testing.assert_allclose(rig.measure(position, moment), expected, atol=1e-10)
    assert rig.channel_names == ("s1_x", "s2_x", "s2_y", "s3_x", "s3_y", "s3_z")


def test_selecting_sensors_keeps_the_columns_and_delays_of_those_that_stay(tmp_path):
    columns = tuple((name, (f"{name}a", f"{name}b", f"{name}c")) for name in CUBE.names)
    rig = CUBE.replace(conventions=FileConventions(columns=columns), delay=np.arange(8) / 1e4).select(
        [5, 1], ["p", "q"]
    )
    mpt.save_recording(tmp_path / "run.csv", rig, [0, 1], np.ones((2, 6)))
    assert (tmp_path / "run.csv").read_text().startswith("t_s,s6a,s6b,s6c,s2a,s2b,s2c\n")
    mpt.save_rig(rig, tmp_path / "rig.toml")
    np.testing.assert_allclose(mpt.load_rig(tmp_path / "rig.toml").delay, np.repeat([5e-4, 1e-4], 3))


@pytest.mark.parametrize("rows", [32_769, 16_385])
def test_large_vmapped_batches_give_the_right_rows(rows):
    position, moment = poses(rows, 1)
    with jax.enable_x64(rows < 20_000):
        found = jax.jit(jax.vmap(CUBE.measure))(position, moment)
    np.testing.assert_allclose(found, dipole(position, moment, CUBE.positions).reshape(rows, -1), atol=3e-9)


def test_cylinder_samples_are_uniform_and_nearest_points_are_nearest():
    cylinder = mpt.Cylinder([1, 2, 3], [1, 1, 0], 0.5, 2)
    inside = np.asarray(cylinder.sample(jax.random.key(0), (20_000,)))
    across, height = cylinder.split(inside)
    assert np.mean(np.linalg.norm(across, axis=1) < 0.25) == pytest.approx(0.25, abs=0.01)
    assert np.mean(height) == pytest.approx(1, abs=0.02)
    points = np.random.default_rng(0).normal(cylinder.centre, 1.5, (30, 3))
    brute = np.linalg.norm(points[:, None] - inside, axis=-1).min(1)
    assert np.all((cylinder.distance(points) <= brute + 1e-6) & (cylinder.distance(points) > brute - 0.15))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: mpt.Rig.triaxial([[0, 0]]), r"shape \(sensors, 3\)"),
        (lambda: mpt.Rig.triaxial([[0, 0, np.nan]]), "finite"),
        (lambda: mpt.Rig.triaxial(np.zeros((5000, 3))), "limit is 4,096"),
        (lambda: CUBE.replace(names=["a"] * 8), "named 'a'"),
        (lambda: CUBE.replace(noise=mpt.Noise([1, 2])), "each of 24 channels"),
        (lambda: mpt.Noise(-1), "not negative"),
        (lambda: mpt.Box([0, 0, 0], [1, 0, 1]), "below max"),
        (lambda: mpt.Cylinder([0, 0, 0], [0, 0, 0], 1, 1), "axis must not be zero"),
    ],
)
def test_bad_rigs_are_refused(build, message):
    with pytest.raises(mpt.InputError, match=message):
        build()


def test_an_upright_cylinders_extent_has_a_finite_gradient():
    slopes = jax.grad(lambda vessel: vessel.half_extent.sum())(mpt.Cylinder([0, 0, 0], [0, 0, 1], 0.05, 0.2))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes)) and float(slopes.radius) == pytest.approx(2)
