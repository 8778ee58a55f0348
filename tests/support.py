"""Rigs, data and an independent forward model for the tests."""

import functools
from pathlib import Path

import jax
import numpy as np
import pytest

import mptjax as mpt
from mptjax.io.rig_writer import in_lab_units

ROOT = Path(__file__).parents[1]
MEASURED = ROOT.parent / "shared" / "data" / "zju"
needs_measured = pytest.mark.skipif(not MEASURED.is_dir(), reason="the measured recordings are not here")

CUBE, PAPER = in_lab_units(mpt.scenario("cube").rig), mpt.scenario("paper").rig
EARTH = np.array([2e-5, 0, 4.6e-5])


def dipole(position, moment, points):
    """The textbook formula in NumPy."""
    offset = points - np.asarray(position, float)[..., None, :]
    distance = np.linalg.norm(offset, axis=-1, keepdims=True)
    moment = np.asarray(moment, float)[..., None, :]
    return 0.9999999998679672e-7 * (
        3 * offset * np.sum(offset * moment, -1, keepdims=True) / distance**5 - moment / distance**3
    )


def cylinder(position, moment, points, diameter, height):
    """magpylib's exact field (frames, points, 3) of a cylinder whose `moment` has one strength."""
    import magpylib
    from scipy.spatial.transform import Rotation

    (x, y, z), strength = np.asarray(moment, float).T, np.linalg.norm(moment[0])
    magnet = magpylib.magnet.Cylinder(
        magnetization=(0, 0, strength / (np.pi * diameter**2 * height / 4)),
        dimension=(diameter, height),
        position=position,
        orientation=Rotation.from_euler("yz", np.column_stack([np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)])),
    )
    return magnet.getB(points).reshape(len(position), -1, 3)


def readings_of(rig, position, moment, seed=None):
    """Readings by `dipole` or `cylinder`, with the rig's noise if there is a seed."""
    size = () if rig.source is None else (float(rig.source.diameter), float(rig.source.height))
    field = (cylinder if size else dipole)(position, moment, rig.positions, *size)
    clean = np.sum(field[..., rig.sensor_of_channel, :] * rig.axes, -1) + rig.offset
    if seed is None:
        return clean
    return clean + np.hypot(rig.noise.absolute, rig.noise.relative * clean) * np.random.default_rng(seed).normal(
        size=clean.shape
    )


def poses(count, seed, low=0.01, high=0.09, strength=0.05):
    random = np.random.default_rng([seed, 1])
    moment = random.normal(size=(count, 3))
    return random.uniform(low, high, (count, 3)), strength * moment / np.linalg.norm(moment, axis=1, keepdims=True)


def waved(seed, seconds=4.0, rate=250, speed=1):
    """Times, and the pose at any time of a magnet that is waved and turned."""
    pace, phase = np.random.default_rng(seed).uniform(2, 9, (2, 6))

    def pose(times):
        waves = np.sin(speed * times[..., None] * pace + phase)
        turned = waves[..., 3:] + [0.3, 0, 0]
        return 0.05 + 0.028 * waves[..., :3], 0.05 * turned / np.linalg.norm(turned, axis=-1, keepdims=True)

    return np.arange(0, seconds, 1 / rate), pose


def several_waved(seeds, seconds=2.0, rate=500):
    """Times, and the poses (magnets, frames, 3) of waved magnets, each in a slab of the cube that is its own."""
    times = np.arange(0, seconds, 1 / rate)
    position, moment = np.stack([waved(seed)[1](times) for seed in seeds], 1)
    position[..., 2] = np.linspace(0.03, 0.07, len(seeds))[:, None] + (position[..., 2] - 0.05) / 3
    return times, position, moment


def readings_of_all(rig, position, moment, seed):
    """`readings_of` several magnets, (magnets, frames, 3)."""
    others = zip(position[1:], moment[1:], strict=True)
    return readings_of(rig, position[0], moment[0], seed) + sum(readings_of(rig, *pose) for pose in others)


def readings_in_turn(rig, pose, times, delay):
    """Noisy readings of three-axis sensors, each read its `delay` after the `times`."""
    return np.hstack([readings_of(rig, *pose(times + d), seed=s)[:, 3 * s : 3 * s + 3] for s, d in enumerate(delay)])


@functools.cache
def simulated(name, frames=500, recordings=None):
    return jax.device_get(mpt.scenario(name).simulate(frames, seed=404, recordings=recordings))


def assert_gradient(function, argument, step, rtol=1e-4):
    """The gradient agrees with a central difference along a random direction."""
    direction = jax.tree.map(lambda a: np.random.default_rng(0).normal(size=np.shape(a)), argument)
    value_and_grad = jax.jit(jax.value_and_grad(function))
    ahead, behind = (
        value_and_grad(jax.tree.map(lambda a, d, s=s: a + s * d, argument, direction))[0] for s in (step, -step)
    )
    slope = sum(
        np.sum(g * d)
        for g, d in zip(
            *map(
                jax.tree.leaves,
                (value_and_grad(jax.tree.map(lambda a, d: a + 0 * d, argument, direction))[1], direction),
            ),
            strict=True,
        )
    )
    assert slope != 0
    np.testing.assert_allclose(slope, (ahead - behind) / (2 * step), rtol=rtol)


def assert_lowers_for_accelerators(function, *arguments):
    text = jax.export.export(jax.jit(function), platforms=("cuda", "tpu"))(*arguments).mlir_module()
    assert "callback" not in text
    assert "lapack" not in text
