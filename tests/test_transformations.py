"""Each numerical function under `jit`, `vmap`, `grad` and `jvp`, with default settings: fitted values are no constants.

The whole table compiles for a quarter of an hour, so most of its rows need `pytest -m slow`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mptjax as mpt
from tests.support import EARTH

KEY = 0
STEP, FINE_STEP = 2e-6, 1e-8
"""The second is for the wavelet, whose median has a kink wherever two details swap places."""


def fields(rig, readings):
    return (readings - rig.offset).reshape(len(readings), -1, 3)


def planar(rig, y):
    return fields(rig, y)[:, 0], fields(rig, y)[:, 1]


def poses(truth, y):
    """Noisy poses that follow the readings."""
    return truth.position + 1e-3 * y[:, :3] / abs(truth.readings[:, :3]).mean(), truth.moment


FUNCTIONS = {
    "dipole_field": lambda rig, y, t: mpt.dipole_field(t.position, t.moment, rig.positions),
    "measure": lambda rig, y, t: rig.measure(t.position, t.moment),
    "record": lambda rig, y, t: rig.record(jax.random.key(KEY), t.position, t.moment),
    "simulate": lambda rig, y, t: mpt.simulate(rig, 500, key=jax.random.key(KEY), strength=0.01).readings,
    "log_likelihood": lambda rig, y, t: mpt.log_likelihood(rig, y, t.position, t.moment),
    "sensitivity": lambda rig, y, t: mpt.sensitivity(rig, t.position, t.moment),
    "error_gain": lambda rig, y, t: 1 / mpt.error_gain(rig, t.position, t.moment)[0],
    "error_bound": lambda rig, y, t: 1 / mpt.error_bound(rig, t.position, t.moment)[:, 0, 0],
    "error_map": lambda rig, y, t: 1 / mpt.error_map(rig, z=0.04, strength=0.01, points=24, arrays=True).position_error,
    "beta_step": lambda rig, y, t: mpt.paper.beta_step(np.full(500, 0.3), *planar(rig, y), 1),
    "planar_solution": lambda rig, y, t: (
        1 / (1 + mpt.paper.planar_solution(*planar(rig, y), 0.1, 1, np.full(500, 0.3))[0] ** 2)
    ),
    "wavelet": lambda rig, y, t: mpt.denoise.wavelet(y),
    "denoise_poses": lambda rig, y, t: mpt.denoise.denoise_poses(*poses(t, y)).position,
    "solve_pair": lambda rig, y, t: nearest(mpt.solve_pair(rig.positions[:2], fields(rig, y)[:, :2]), t),
}
ESTIMATORS = {
    "locate": lambda rig, y, t: mpt.locate(rig, y),
    "track": lambda rig, y, t: mpt.track(rig, y, t.times),
    "locate_pairs": lambda rig, y, t: mpt.locate_pairs(rig, y),
    "track_hybrid": lambda rig, y, t: mpt.track_hybrid(rig, y, t.times),
}
QUICK = {(name, "cube") for name in ("measure", "record", "log_likelihood", "error_bound")}
"""The rows whose gradients are checked in every run."""


@pytest.fixture(autouse=True)
def _release_compiled_code():
    """An estimator's row compiles thousands of programs, and Linux allows a process only 65,530 memory maps."""
    jax.clear_caches()


def nearest(found, truth):
    position = jnp.where((found.valid & ~found.singular)[..., None], found.position, 1)
    return jnp.take_along_axis(
        position, ((position - truth.position[:, None]) ** 2).sum(-1).argmin(1)[:, None, None], 1
    )


@functools.cache
def recording(scenario):
    """Two sensors cannot always tell a background, and then flag every frame: this is the first in which they can."""
    with jax.enable_x64(False):
        setup = mpt.scenario(scenario)
        truth = jax.device_get(setup.simulate(500, seed=404, recordings=16 if scenario == "paper" else 1))
        fit = mpt.track(setup.rig.replace(noise=None), truth.readings + np.tile(EARTH, setup.rig.sensors), truth.times)
    first = np.flatnonzero(fit.ok.mean(1) > 0.9)[0]
    return setup.rig, jax.tree.map(lambda a: np.array(a[first] if a.ndim > 1 else a, float), truth)


def along(name, scenario, earth):
    """The function's values and which count, given a step each in the positions, axes, offsets and readings."""
    rig, truth = recording(scenario)
    rig = rig.replace(noise=None, moment=None) if name in ESTIMATORS else rig
    rig, size, random = (
        jax.tree.map(lambda a: np.array(a, float), rig),
        np.median(abs(truth.readings)),
        np.random.default_rng(1),
    )
    values = [rig.positions, rig.axes, rig.offset, truth.readings + earth * np.tile(EARTH, rig.sensors)]
    scales = (0.1, size / np.median(abs(values[3])), size, size)
    ways = [scale * random.normal(size=a.shape) for a, scale in zip(values, scales, strict=True)]
    ways[3] += size * random.normal(size=rig.channels) * np.sin(np.arange(500) / 40)[:, None]
    if name in ESTIMATORS:
        values[3][10], values[3][20, 1] = np.nan, np.nan

    def function(steps):
        positions, axes, offset, readings = (a + step * way for a, step, way in zip(values, steps, ways, strict=True))
        found = (FUNCTIONS | ESTIMATORS)[name](
            rig.replace(positions=positions, axes=axes, offset=offset), readings, truth
        )
        return (found.position, found.ok[:, None]) if name in ESTIMATORS else (found, jnp.isfinite(found))

    return function


def rows(quick=()):
    for name in FUNCTIONS | ESTIMATORS:
        for scenario in ("cube", "paper"):
            always = (name, scenario) in quick
            yield pytest.param(name, scenario, marks=() if always else pytest.mark.slow, id=f"{name}-{scenario}")


def cases(name, scenario):
    """With and without Earth's field: the function with zeros for what does not count, and its central differences."""
    for earth in (False, True):
        function = along(name, scenario, earth)
        kept = np.asarray(function(np.zeros(4))[1])
        if name in ESTIMATORS:
            assert kept.mean() > 0.8 or (earth and scenario == "paper" and name != "track")

        def masked(steps, function=function, kept=kept):
            return jnp.where(kept, function(steps)[0], 0).ravel()

        size = FINE_STEP if name in ("wavelet", "denoise_poses", "track_hybrid") else STEP
        yield masked, np.array([(masked(step) - masked(-step)) / (2 * size) for step in size * np.eye(4)])


@pytest.mark.parametrize(("name", "scenario"), list(rows(QUICK)))
def test_gradients_match_central_differences(name, scenario, x64):
    for function, differences in cases(name, scenario):
        # Weights that add up each step's whole effect, so that no sum happens to cancel.
        sizes = np.linalg.norm(differences, axis=1)
        weights = differences / np.where(sizes > 0, sizes, 1)[:, None]
        pull = jax.vjp(function, np.zeros(4))[1]
        np.testing.assert_allclose([pull(row)[0][i] for i, row in enumerate(weights)], sizes, rtol=0.02)
        assert sizes.any() or not function(np.zeros(4)).any()


@pytest.mark.parametrize(("name", "scenario"), list(rows()))
def test_tangents_match_central_differences(name, scenario, x64):
    for function, differences in cases(name, scenario):
        tangents = np.array([jax.jvp(function, (np.zeros(4),), (step,))[1] for step in np.eye(4)])
        errors, sizes = (np.linalg.norm(a, axis=1) for a in (tangents - differences, differences))
        assert (errors <= 0.02 * sizes).all(), (errors, sizes)


@pytest.mark.parametrize(("name", "scenario"), list(rows()))
def test_jit_and_vmap_keep_the_values_and_float32_gradients_are_finite(name, scenario):
    plain, in_earths_field = (along(name, scenario, earth) for earth in (False, True))
    steps = np.outer([0, 1e-3], np.ones(4)).astype("f")
    for step, *traced in zip(steps, *jax.jit(jax.vmap(plain))(steps), strict=True):
        values, kept = plain(step)
        both = np.broadcast_to(kept & traced[1], values.shape)
        assert both.mean() > 0.8
        assert np.linalg.norm((traced[0] - values)[both]) < 2e-3 * np.linalg.norm(values[both])
    for function in (plain, in_earths_field):
        assert np.isfinite(jax.grad(lambda s, f=function: jnp.where(*f(s)[::-1], 0).sum())(steps[0])).all()
