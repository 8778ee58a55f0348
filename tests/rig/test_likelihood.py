import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.stats import norm

import mptjax as mpt
from benchmarks.design import DRAG, fitted_drag, settling
from tests.sources.test_own_source import Dumbbell
from tests.support import CUBE, poses, readings_of

RIG = CUBE.replace(noise=mpt.Noise(np.linspace(1e-7, 3e-7, 24), 0.01), range=5e-5, offset=1e-6)


def test_the_likelihood_is_scipys_without_missing_and_clipped_readings():
    position, moment = poses(50, 0)
    readings, clean = readings_of(RIG, position, moment, seed=0).clip(-5e-5, 5e-5), readings_of(RIG, position, moment)
    readings[3], readings[5, 2] = np.nan, np.nan
    terms = norm.logpdf(readings, clean, np.hypot(RIG.noise.absolute, 0.01 * clean))
    assert (abs(readings) == 5e-5).sum() > 5
    expected = np.sum(terms, -1, where=abs(readings) < 5e-5)
    np.testing.assert_allclose(mpt.log_likelihood(RIG, readings, position, moment), expected, rtol=1e-5)
    slopes = jax.jit(jax.grad(lambda r, y, x: mpt.log_likelihood(r, y, x, moment).sum(), (0, 1, 2)))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(slopes(RIG, readings, position)))


def test_recorded_readings_have_the_rigs_noise_and_range():
    position, moment = poses(2000, 1)
    readings, clean = (
        np.asarray(RIG.record(jax.random.PRNGKey(0), position, moment)),
        readings_of(RIG, position, moment),
    )
    errors = ((readings - clean) / np.hypot(RIG.noise.absolute, 0.01 * clean))[abs(clean) < 4e-5]
    assert errors.std() == pytest.approx(1, abs=0.02) and abs(readings).max() == pytest.approx(5e-5)


def test_a_drag_coefficient_fitted_to_raw_readings_is_within_its_stated_error():
    times = np.arange(200) / 1e3
    position, direction = jax.jit(jax.vmap(settling, (None, 0)))(np.array([np.log(DRAG), 0, 0]), times)
    readings = np.stack([readings_of(CUBE, position, 0.05 * direction, seed) for seed in range(40)])
    drag, error = jax.jit(jax.vmap(lambda y: fitted_drag(CUBE, y, times)))(readings)
    scores = np.asarray((drag - DRAG) / error)
    assert error.max() < 0.01 * DRAG and abs(scores).max() < 3.5 and 0.7 < np.sqrt(np.mean(scores**2)) < 1.3


def test_an_optax_step_changes_only_the_trainable_leaves():
    rig = CUBE.replace(moment=0.05)
    free, fixed = eqx.partition(rig, rig.trainable())
    slope = jax.jit(jax.grad(lambda free: jnp.sum((1e6 * eqx.combine(free, fixed).measure(*poses(5, 0))) ** 2)))(free)
    optimiser = optax.adamw(1e-3)
    new = eqx.combine(
        optax.apply_updates(free, optimiser.update(slope, optimiser.init(free), free)[0]), fixed
    ).replace()
    assert np.isinf(new.range).all() and new.noise.absolute == 2e-7 and new.moment == 0.05
    assert all((getattr(new, name) != getattr(rig, name)).all() for name in ("positions", "axes", "offset"))
    rig = rig.replace(source=Dumbbell())
    assert jax.tree.leaves(eqx.filter(rig, rig.trainable("source"))) == [0.016, 1.0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mpt.log_likelihood(CUBE, np.ones((5, 24)), *poses(4, 0)), r"must have shape \(5, 3\), got \(4, 3\)"),
        (lambda: mpt.log_likelihood(CUBE.replace(noise=mpt.Noise()), np.ones(24), *poses(1, 0)), "above zero"),
        (lambda: CUBE.record(0, *poses(1, 0)), "expected a random key"),
        (lambda: CUBE.trainable("noise"), "cannot be trained"),
        (lambda: CUBE.trainable("delay"), "gives no delay"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(mpt.InputError, match=message):
        call()
