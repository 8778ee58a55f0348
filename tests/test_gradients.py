"""The derivative is that of what a function returns, under default settings: fitted values are no constants."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mptjax as mpt
from tests.support import CUBE, EARTH, simulated

WEIGHTS = 1 + np.random.default_rng(0).normal(size=(500, 3))


def along(name, field, solve):
    """A summary of the result, as a function of one step each in positions, axes, offsets and readings."""
    rig, truth = mpt.scenario(name).rig.replace(noise=None, moment=None), simulated(name)
    rig = jax.tree.map(lambda leaf: np.array(leaf, float), rig)
    readings, size = truth.readings + np.tile(field, rig.sensors), np.median(abs(truth.readings))
    readings[10], readings[20, 1] = np.nan, np.nan
    random, ok = np.random.default_rng(1), solve(rig, readings, truth.times).ok
    ways = [
        scale * random.normal(size=a.shape) for a, scale in ((rig.positions, 0.1), (rig.axes, 1), (rig.offset, size))
    ]
    ways.append(size * WEIGHTS[:, :1] * random.normal(size=rig.channels))
    assert ok.mean() > 0.9

    def summary(steps):
        values = (rig.positions, rig.axes, rig.offset, readings)
        positions, axes, offset, moved = (a + step * way for a, step, way in zip(values, steps, ways, strict=True))
        found = solve(rig.replace(positions=positions, axes=axes, offset=offset), moved, truth.times)
        return jnp.sum(jnp.where(ok[:, None], found.position, 0) * WEIGHTS)

    return summary


@pytest.mark.parametrize(
    ("name", "field", "solve"),
    [("cube", EARTH, mpt.locate), ("cube", EARTH, mpt.track), ("paper", 0 * EARTH, mpt.track)],
    ids=["locate in Earth's field", "track in Earth's field", "track on two sensors"],
)
def test_gradients_match_central_differences(name, field, solve, x64):
    summary = along(name, field, solve)
    # With two sensors, rounding picks among copies of a start, so the result has steps of a nanometre.
    differences = [(summary(step) - summary(-step)) / 4e-5 for step in 2e-5 * np.eye(4)]
    np.testing.assert_allclose(jax.grad(summary)(np.zeros(4)), differences, rtol=0.02)


def test_the_smoothness_can_be_traced_and_differentiated():
    truth = simulated("cube")

    def roughness(smoothness):
        return jnp.sum(
            jnp.diff(mpt.track(CUBE, truth.readings, truth.times, smoothness=smoothness).velocity, axis=0) ** 2
        )

    value, slope = jax.jvp(roughness, (jnp.array([0.3, 50]),), (jnp.array([0.3, 0]),))
    assert float(value) == pytest.approx(float(roughness((0.3, 50))), rel=1e-3)
    assert float(slope) == pytest.approx(float(roughness((0.306, 50)) - roughness((0.294, 50))) / 0.04, rel=0.02)


def test_under_jit_what_cannot_be_cured_is_flagged():
    truth, rig = simulated("cube"), CUBE.replace(noise=None)
    flipped = truth.readings * np.where(np.arange(24) == 7, -1, 1)
    hum = truth.readings + 1e-6 * np.sin(2 * np.pi * 50 * truth.times)[:, None]
    batch = np.stack([truth.readings, flipped, hum]).astype("f")
    ok = jax.jit(lambda readings: mpt.locate(rig, readings).ok)(batch)
    assert ok[0].mean() > 0.99 and not ok[1:].any() and mpt.locate(rig, batch).ok.mean() > 0.99
