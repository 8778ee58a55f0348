"""Objectives, parametrisations and the projection. `benchmarks.design objectives` has the full studies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist

import mptjax as mpt
from mptjax.design import layout, samples
from mptjax.design.descent import Stage, value_of
from mptjax.design.objectives import Pool, objective_of
from mptjax.design.velocity import velocity_variance
from tests.design.test_layout import ANGLE, BED, RINGS, STUDY, WALL
from tests.sources.test_own_source import Dumbbell
from tests.support import readings_of


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.setattr(layout, "STAGES", (Stage(160, 1, 0.03),))
    monkeypatch.setattr(samples, "POOL", 400)


def rings(shape):
    radius, height = (jnp.repeat(shape[name], 4) for name in ("radius", "height"))
    return jnp.column_stack([radius * np.cos(ANGLE), radius * np.sin(ANGLE), height])


def fresh_poses(count):
    return jax.device_get(mpt.random_poses(jax.random.key(404), BED, 0.05, count))


def test_the_velocity_error_is_that_of_a_dense_gaussian():
    frames, (speed, spin, interval) = 101, (0.02, 2.0, 1e-3)
    root = np.random.default_rng(0).normal(size=(6, 6)) * np.repeat([1e-4, 3e-4], 3)[:, None]
    bound, bend = root @ root.T, np.diff(np.eye(frames), 2, axis=0)
    kicks = np.diag(np.repeat([speed * interval, 0.05 * spin * interval], 3) ** -2.0)
    posterior = np.linalg.inv(np.kron(np.eye(frames), np.linalg.inv(bound)) + np.kron(bend.T @ bend, kicks))
    central = np.kron(np.eye(frames)[51] - np.eye(frames)[49], np.eye(6)[:3]) / (2 * interval)
    found = jax.jit(velocity_variance)(
        bound[..., None], np.array([[0], [0.05], [0]]), np.array([speed, spin, interval])
    )
    assert found[0] == pytest.approx(np.trace(central @ posterior @ central.T), rel=0.01)


def test_the_lost_sensor_objective_is_the_bound_of_the_worst_smaller_rig():
    rig, pose = STUDY.replace(positions=RINGS * np.linspace(1, 1.3, 8)[:, None], moment=None), fresh_poses(128)
    pool = Pool(jnp.hstack(pose).T[None], jax.random.split(jax.random.key(0), 1), np.zeros(3), None)
    bounds = [mpt.error_bound(rig.select(np.delete(np.arange(8), lost)), *pose) for lost in range(8)]
    worst = max(np.einsum("nii", bound[:, :3, :3]).mean() for bound in bounds)
    assert value_of(rig, pool, objective_of("lost-sensor")) == pytest.approx(worst, rel=1e-3)


def test_the_command_designs_for_velocity_and_reports_clipping_that_cannot_be_avoided(tmp_path, run):
    mpt.save_rig(STUDY.replace(range=1e-4), tmp_path / "rig.toml")
    common = ("layout", "--rig", tmp_path / "rig.toml", "-o", tmp_path / "best.toml", "--starts", 1)
    status, out, _ = run(*common, "--objective", "velocity", "--rate", 500, "--speed", 0.3)
    before, after = (float(out.split(f" mm/s {word}")[0].split()[-1]) for word in ("before", "after"))
    assert status == 0 and after < 0.9 * before
    share = np.mean(abs(readings_of(mpt.load_rig(tmp_path / "best.toml"), *fresh_poses(50_000))) >= 1e-4)
    assert float(out.split("avoided: ")[1].split("%")[0]) == pytest.approx(100 * share, rel=0.1)
    assert "goes with --objective velocity" in run(*common, "--rate", 500)[2]


def test_an_objective_of_a_rig_and_a_key_finds_its_known_minimum():
    goal = np.array([0, 0.06, 0.15])

    def objective(rig, key):
        return jnp.sum((rig.positions[0] - goal) ** 2) + jax.random.uniform(key)

    found = mpt.optimise_layout(STUDY.replace(noise=None, source=Dumbbell()), objective=objective, starts=1)
    np.testing.assert_allclose(found.rig.positions[0], goal, atol=1e-3)
    assert found.after == pytest.approx(0.5, abs=0.15) and pdist(found.rig.positions).min() >= 0.01


def test_a_parametrisation_keeps_to_its_limits_and_out_of_the_volume():
    def objective(rig, key):
        return jnp.sum((rig.positions - np.array([0, 0, 0.12])) ** 2)

    start = {"radius": np.array([0.07, 0.08]), "height": np.array([0.02, 0.18])}
    family = mpt.Parametrisation(rings, start, low={"radius": np.array([0, 0.06]), "height": 0}, high=0.2)
    found = mpt.optimise_layout(STUDY.replace(mount=None), objective=objective, parametrisation=family, starts=2)
    np.testing.assert_allclose(found.parameters["radius"], [0.05, 0.06], atol=2e-4)
    np.testing.assert_allclose(found.parameters["height"], 0.12, atol=1e-3)
    np.testing.assert_allclose(found.rig.positions, rings(found.parameters), atol=1e-8)


def test_the_projection_keeps_a_users_own_steps_on_the_mount():
    hole = mpt.Box([-1, -1, 0.09], [1, 1, 0.11])
    rig, wanted = STUDY.replace(mount=mpt.Mount(WALL, 0.01, [hole], ["s2"])), RINGS * [1.5, 1.5, 0.5] + [0, 0, 0.005]
    wanted[3] = wanted[0] + [0, 0.002, 0.002]
    found = np.asarray(jax.jit(mpt.project_to_mount)(rig, wanted))
    np.testing.assert_allclose(np.hypot(*found.T[:2]), 0.06, rtol=1e-6)
    np.testing.assert_allclose(found[1:3], [RINGS[1], RINGS[2] + [0, 0, 0.005]], atol=1e-8)
    assert pdist(found).min() >= 0.01 and abs(found[4:, 2] - 0.1105).max() < 5e-4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"objective": lambda rig, key: rig.positions[0]}, r"of shape \(\), got \(3,\)"),
        ({"objective": lambda rig: 0.0}, "a rig and a key"),
        ({"objective": lambda bound: bound @ np.ones(5)}, r"covariances \(128, 6, 6\)"),
        ({"parametrisation": mpt.Parametrisation(lambda p: p, np.ones(3))}, r"shape \(8, 3\), got \(3,\)"),
        ({"parametrisation": mpt.Parametrisation(lambda p: p * RINGS + 0.01, 0.1)}, "in the volume"),
        ({"parametrisation": mpt.Parametrisation(lambda p: p * RINGS, 1.0, low=[1, 2])}, "a limit must be"),
    ],
)
def test_wrong_functions_are_told_the_shape_expected(options, message):
    with pytest.raises(mpt.InputError, match=message):
        mpt.optimise_layout(STUDY, starts=1, **options)


def test_two_sensors_cannot_spare_one():
    with pytest.raises(mpt.InputError, match="has 3 without its largest sensor"):
        mpt.optimise_layout(STUDY.select([0, 1]), objective="lost-sensor")
