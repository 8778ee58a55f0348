"""Where the magnet can be."""

import abc
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, Scalar, across_axes, is_traced, namespace, norm, unit
from mptjax._core.checks import as_direction, brief, checked
from mptjax._core.errors import InputError


class Volume(eqx.Module):
    """A convex region, in metres."""

    @property
    @abc.abstractmethod
    def centre(self) -> Numeric:
        """The middle of the region, (3,)."""

    @property
    @abc.abstractmethod
    def half_extent(self) -> Numeric:
        """Half the sides of the axis-aligned box that holds the region, (3,)."""

    @abc.abstractmethod
    def place(self, fractions: Float[Numeric, "... 3"]) -> Float[Numeric, "... 3"]:
        """Map the unit cube onto the region, so that uniform points stay uniform."""

    @abc.abstractmethod
    def nearest(self, points: Float[Numeric, "... 3"]) -> Float[Numeric, "... 3"]:
        """The closest points of the region. Points inside stay where they are."""

    @abc.abstractmethod
    def depth(self, points: Float[Numeric, "... 3"]) -> Float[Numeric, "..."]:
        """The distance to the nearest wall from inside; negative outside."""

    @abc.abstractmethod
    def wall_normals(self, overshoot: Float[Numeric, "3"]) -> Float[Numeric, "walls 3"]:
        """The normals of the walls crossed by a point `overshoot` beyond the region; zero for the others."""

    @abc.abstractmethod
    def rescaled(self, origin: Scalar, length: Scalar) -> "Volume":
        """The same region in the coordinates (x − origin)/length."""

    def distance(self, points: Float[Numeric, "... 3"]) -> Float[Numeric, "..."]:
        """How far each point is from the region; zero inside."""
        return norm(points - self.nearest(points))

    def contains(self, points: Float[Numeric, "... 3"]) -> Numeric:
        """Whether each point is inside or on the surface."""
        return self.depth(points) >= 0

    def sample(self, key: Array, shape: tuple[int, ...]) -> Float[Numeric, "... 3"]:
        """Uniform random points."""
        return self.place(jax.random.uniform(key, (*shape, 3)))


class Box(Volume):
    """An axis-aligned box from the corner `low` to the corner `high`."""

    low: Numeric
    high: Numeric

    def __init__(self, low: Any, high: Any) -> None:
        self.low, self.high = checked(low, "box min", (3,)), checked(high, "box max", (3,))
        if not is_traced(self.low, self.high) and not np.less(self.low, self.high).all():
            raise InputError(f"box min {self.low.tolist()} must be below max {self.high.tolist()} on each axis")

    @property
    def centre(self) -> Numeric:
        return (self.low + self.high) / 2

    @property
    def half_extent(self) -> Numeric:
        return (self.high - self.low) / 2

    def place(self, fractions: Numeric) -> Numeric:
        return self.low + fractions * (self.high - self.low)

    def nearest(self, points: Numeric) -> Numeric:
        return jnp.clip(points, self.low, self.high)

    def depth(self, points: Numeric) -> Numeric:
        return jnp.minimum(points - self.low, self.high - points).min(-1)

    def wall_normals(self, overshoot: Numeric) -> Numeric:
        return jnp.diag(jnp.sign(overshoot))

    def rescaled(self, origin: Scalar, length: Scalar) -> "Box":
        return jax.tree.map(lambda corner: (corner - origin) / length, self)

    def __repr__(self) -> str:
        return f"Box({brief(self.low)}, {brief(self.high)})"


class Cylinder(Volume):
    """A cylinder that rises `height` along `axis` from the centre of its `base`."""

    base: Numeric
    axis: Numeric
    radius: Numeric
    height: Numeric

    def __init__(self, base: Any, axis: Any, radius: Any, height: Any) -> None:
        self.base = checked(base, "cylinder base", (3,))
        self.axis = as_direction(axis, "cylinder axis")
        self.radius = checked(radius, "cylinder radius", (), positive=True)
        self.height = checked(height, "cylinder height", (), positive=True)

    @property
    def centre(self) -> Numeric:
        return self.base + self.axis * self.height / 2

    @property
    def half_extent(self) -> Numeric:
        xp = namespace(self)
        return xp.abs(self.axis) * self.height / 2 + self.radius * norm(
            xp.cross(self.axis, np.eye(3, dtype=self.axis.dtype))
        )

    def point(self, radius: Numeric, angle: Numeric, height: Numeric) -> Float[Numeric, "... 3"]:
        """The point with these cylindrical coordinates."""
        u, v = across_axes(self.axis)
        across = jnp.cos(angle)[..., None] * u + jnp.sin(angle)[..., None] * v
        return self.base + jnp.asarray(radius)[..., None] * across + jnp.asarray(height)[..., None] * self.axis

    def split(self, points: Numeric) -> tuple[Float[Numeric, "... 3"], Float[Numeric, "..."]]:
        """Each point's offset from the axis, and its height above the base."""
        height = jnp.sum((points - self.base) * self.axis, -1)
        return points - self.base - height[..., None] * self.axis, height

    def place(self, fractions: Numeric) -> Numeric:
        area, turn, rise = jnp.moveaxis(fractions, -1, 0)
        return self.point(self.radius * jnp.sqrt(area), 2 * jnp.pi * turn, self.height * rise)

    def nearest(self, points: Numeric) -> Numeric:
        across, height = self.split(points)
        beyond_wall = 1 - self.radius / jnp.maximum(norm(across), self.radius)
        beyond_end = height - jnp.clip(height, 0, self.height)
        return points - beyond_wall[..., None] * across - beyond_end[..., None] * self.axis

    def depth(self, points: Numeric) -> Numeric:
        across, height = self.split(points)
        return jnp.minimum(self.radius - norm(across), jnp.minimum(height, self.height - height))

    def wall_normals(self, overshoot: Numeric) -> Numeric:
        along = self.axis * jnp.sum(overshoot * self.axis)
        parts = jnp.stack([along, overshoot - along])
        # On a tilted cylinder, rounding leaves a trace of each part in the other.
        return unit(parts) * (norm(parts) > 1e-2 * norm(overshoot))[:, None]

    def rescaled(self, origin: Scalar, length: Scalar) -> "Cylinder":
        scaled = [(self.base - origin) / length, self.axis, self.radius / length, self.height / length]
        return jax.tree.unflatten(jax.tree.structure(self), scaled)

    def __repr__(self) -> str:
        return f"Cylinder({', '.join(f'{name}={brief(value)}' for name, value in vars(self).items())})"
