"""Seeded recordings with known truth."""

import dataclasses
import functools
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, unit
from mptjax._core.checks import check_rate
from mptjax._core.errors import InputError
from mptjax.rig.noise import Noise
from mptjax.rig.rig import Rig
from mptjax.rig.volume import Box, Volume
from mptjax.simulation.motion import Motion, trajectory
from mptjax.sources.source import closed

SPLITS = {"train": (1_000_001, 1800), "test": (1_000_002, 200)}
"""The seed and the number of trajectories of each scenario's standard sets."""


class Simulation(eqx.Module):
    """Readings (..., frames, channels) and the true motion (..., frames, 3) behind them, in SI units.

    `angular_velocity` leaves out the spin about the magnet's own axis, which no reading shows.
    """

    times: np.ndarray
    readings: Numeric
    position: Numeric
    moment: Numeric
    velocity: Numeric
    angular_velocity: Numeric


def add_noise(key: Array, rig: Rig, clean: Float[Array, "... channels"]) -> Float[Array, "... channels"]:
    """`clean` readings as the rig records them: with its noise, and clipped to its range."""
    if rig.noise is not None:
        clean = clean + rig.noise.deviation(clean) * jax.random.normal(key, clean.shape, clean.dtype)
    return jnp.clip(clean, -rig.range, rig.range)


def random_poses(key: Array, volume: Volume, strength: Any, count: int) -> tuple[Numeric, Numeric]:
    """Positions uniform in `volume`, and moments of the given `strength` with uniform directions."""
    position_key, direction_key = jax.random.split(key)
    return volume.sample(position_key, (count,)), strength * unit(jax.random.normal(direction_key, (count, 3)))


class Scenario(eqx.Module):
    """A magnet of `strength` (A·m²) that moves inside `walls`, recorded by `rig` at `rate` (Hz)."""

    rig: Rig
    strength: Numeric
    walls: Volume
    motion: Motion = Motion()
    rate: float = eqx.field(static=True, default=1000.0)

    @classmethod
    def of(cls, rig: Rig, *, strength: Any = None, motion: Motion | None = None, rate: float = 1000.0) -> "Scenario":
        """The standard motion on any rig: scaled to its volume, and kept to the inner 80% of it."""
        strength = rig.moment if strength is None else strength
        if rig.volume is None or strength is None:
            missing = "a volume ([volume])" if rig.volume is None else "the magnet's strength ([magnet] moment)"
            raise InputError(f"simulating needs {missing}, which the rig does not give")
        check_rate(rate)
        size = 2 * float(np.prod(rig.volume.half_extent)) ** (1 / 3)
        walls = rig.volume.rescaled(-0.25 * rig.volume.centre, 1.25)
        return cls(rig, strength, walls, motion or Motion(speed=1.4 * size), rate)

    def simulate(self, frames: int = 500, *, seed: int = 0, recordings: int | None = None) -> Simulation:
        """One recording, or a batch of `recordings` along a leading axis."""
        if frames < 1 or (recordings is not None and recordings < 1):
            raise InputError(f"need at least one frame and one recording, got {frames} and {recordings}")
        keys = jax.random.split(jax.random.key(seed), recordings or 1)
        self.rig.instrument(np.float32)  # refuses a faulty source, which a trace could not
        rig = self.rig if self.rig.source is None else self.rig.replace(source=closed(self.rig.source))
        arrays = _record(dataclasses.replace(self, rig=rig), keys, frames)
        return Simulation(np.arange(frames) / self.rate, *(a if recordings else a[0] for a in arrays))

    def split(self, name: str) -> Simulation:
        """The standard "train" (1,800) or "test" (200) trajectories of 500 frames."""
        if name not in SPLITS:
            raise InputError(f"unknown split {name!r}; choose from {', '.join(SPLITS)}")
        seed, recordings = SPLITS[name]
        return self.simulate(seed=seed, recordings=recordings)


@functools.partial(jax.jit, static_argnames="frames")
def _record(setup: Scenario, keys: Array, frames: int) -> tuple[Numeric, ...]:
    def one(key: Array) -> tuple[Numeric, ...]:
        motion_key, noise_key = jax.random.split(key)
        position, direction, *rates = trajectory(motion_key, setup.walls, setup.motion, frames, 1 / setup.rate)
        moment = setup.strength * direction
        return add_noise(noise_key, setup.rig, setup.rig.measure(position, moment)), position, moment, *rates

    return jax.vmap(one)(keys)


def scenario(name: str) -> Scenario:
    """A benchmark scenario in a 0.1 m cube: "paper" (two sensors, 3% noise) or "cube" (eight, 0.2 µT)."""
    volume = Box([0.0] * 3, [0.1] * 3)
    if name == "paper":
        rig = Rig.triaxial([[0, 0, 0], [0.1, 0, 0]], volume=volume, noise=Noise(relative=0.03))
        return Scenario.of(rig, strength=0.001)
    if name == "cube":
        corners = 0.1 * np.indices((2, 2, 2)).reshape(3, -1).T
        return Scenario.of(Rig.triaxial(corners, volume=volume, noise=Noise(absolute=2e-7)), strength=0.05)
    raise InputError(f"unknown scenario {name!r}; choose from paper, cube")


def simulate(
    rig: Rig,
    frames: int = 500,
    *,
    seed: int = 0,
    recordings: int | None = None,
    strength: float | None = None,
    motion: Motion | None = None,
    rate: float = 1000.0,
) -> Simulation:
    """Random motion in the rig's volume, and the readings that it gives. See `Scenario.of`."""
    setup = Scenario.of(rig, strength=strength, motion=motion, rate=rate)
    return setup.simulate(frames, seed=seed, recordings=recordings)
