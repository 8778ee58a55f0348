"""Keys, gradients, own paths, delays and stray fields."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mptjax as mpt
from tests.support import CUBE, EARTH, readings_of, simulated

QUIET = mpt.Rig(CUBE.positions[:3], [[[0, 0, 2]], [[1, 1, 0], [0, -1, 0]], np.eye(3)], moment=0.05, volume=CUBE.volume)
DELAY = 1e-3 * np.array([0, 0.25, 0.5, 0.75, 1.5, -0.5])


def circle(t, xp=jnp):
    around = xp.stack([xp.cos(30 * t), xp.sin(30 * t), 0 * t], -1)
    return 0.05 + 0.02 * around, 3 * around


class Scaled(mpt.Dipole):
    """With a leaf that is no number."""

    gain: float
    name: str = "scaled"

    def response(self, offset, moment, axis, weight, units):
        return super().response(offset, moment, axis, self.gain * weight, units)


def test_a_traced_rig_and_key_give_the_gradient(x64):
    def changed(values):
        return CUBE.replace(
            positions=CUBE.positions + values[0],
            source=Scaled(1 + 30 * values[1]),
            delay=1e-4 + values[2],
            noise=mpt.Noise(2e-7 + 1e-2 * values[3]),
            volume=mpt.Box([0] * 3, values[4] + np.full(3, 0.1)),
            moment=0.05,
        )

    @jax.jit
    @jax.value_and_grad
    def size(values, key):
        return jnp.sum(mpt.simulate(changed(values), 50, key=key).readings ** 2)

    key = jax.random.key(3)
    ahead, behind = (np.array([size(sign * step, key)[0] for step in 1e-8 * np.eye(5)]) for sign in (1, -1))
    np.testing.assert_allclose(size(np.zeros(5), key)[1], (ahead - behind) / 2e-8, rtol=1e-4)


def test_a_key_gives_the_recording_of_its_seed():
    found = mpt.scenario("paper").simulate(key=jax.random.key(404))
    np.testing.assert_array_equal(found.readings, simulated("paper").readings)


def test_each_channel_reads_a_path_and_the_stray_fields_at_its_own_time():
    offsets, phases = 1e-6 * np.arange(6), np.arange(6.0)
    stray = [
        mpt.StrayField(EARTH, offset=offsets),
        mpt.StrayField([0, 1e-4, 0], drifting=True),
        mpt.StrayField(offset=2e-6, frequency=50, phase=phases),
    ]
    found = mpt.simulate(QUIET.replace(delay=DELAY), 40, path=circle, stray=stray)
    t = found.times[:, None] + DELAY
    position, direction = circle(t, np)
    expected = np.einsum("fcc->fc", readings_of(QUIET, position, 0.05 * direction / 3))
    expected = expected + QUIET.axes @ EARTH + offsets + 1e-4 * QUIET.axes[:, 1] * t
    np.testing.assert_allclose(found.readings, expected + 2e-6 * np.cos(100 * np.pi * t + phases), atol=1e-10)
    np.testing.assert_allclose(found.velocity, np.cross([0, 0, 30], found.position - 0.05), atol=1e-5)
    np.testing.assert_allclose(found.angular_velocity, np.tile([0, 0, 30], (40, 1)), atol=1e-4)


def test_delays_in_random_motion_are_the_frames_of_a_faster_recording():
    def flown(pace, delay):
        motion = mpt.Motion(speed=3.0 * pace, spin=100.0 * pace, turn_rate=0.0)
        return mpt.simulate(QUIET.replace(delay=delay), 160, motion=motion)

    fast, slow = flown(0.25, 0.0), flown(1.0, DELAY)  # one path, with four frames for one
    frames = 4 * np.arange(1, 38)[:, None] + np.round(4000 * DELAY).astype(int)
    assert len(np.unique(np.sign(fast.velocity), axis=0)) > 1  # it bounces
    np.testing.assert_allclose(
        slow.readings[1:38], np.asarray(fast.readings)[frames, np.arange(6)], rtol=1e-4, atol=2e-9
    )


def test_hum_keeps_its_phase_for_hours():
    times = 1e4 + np.arange(20) / 1e3
    found = mpt.StrayField(offset=1.0, frequency=jnp.float32(50)).readings(QUIET.replace(delay=jnp.zeros(6)), times)
    np.testing.assert_allclose(found[:, 0], np.cos(100 * np.pi * times), atol=1e-5)


def test_the_command_adds_stray_fields(tmp_path, run):
    mpt.save_rig(QUIET, tmp_path / "rig.toml")
    common = ("simulate", "--rig", tmp_path / "rig.toml", "--frames", 40, "--moment", 1e-12, "-o")
    stray = "--background 20 0 -46 --drift 0 100 0 --hum 50 1 0 0 --hum 150 0 0 2 --offsets 1 2 3 4 5 -6"
    assert run(*common, tmp_path / "b.npz", *stray.split())[0] == 0
    t, readings = mpt.load_recording(tmp_path / "b.npz", QUIET)
    field = np.column_stack([20 + np.cos(100 * np.pi * t), 100 * t, -46 + 2 * np.cos(300 * np.pi * t)])
    np.testing.assert_allclose(1e6 * readings, field @ QUIET.axes.T + [1, 2, 3, 4, 5, -6], atol=1e-3)
    status, _, error = run(*common, tmp_path / "c.npz", "--offsets", 1, 2)
    assert status == 1 and "each of 6 channels" in error


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": lambda t: jnp.zeros(3)}, r"each of shape \(3,\)"),
        ({"path": lambda t: circle(t, np)}, r"each of shape \(3,\), but it fails"),
        ({"path": circle, "motion": mpt.Motion()}, "not both"),
        ({"seed": 1, "key": 1}, "not both"),
        ({"key": 1}, "expected a random key"),
        ({"stray": EARTH}, "must be a StrayField"),
        ({"stray": mpt.StrayField(offset=[1, 2])}, "each of 6 channels"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(mpt.InputError, match=message):
        mpt.simulate(QUIET, 10, **options)
