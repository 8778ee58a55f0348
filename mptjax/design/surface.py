"""Points on a mount's surface. NumPy points are projected in float64."""

from typing import Any

import numpy as np

from mptjax._core.arrays import Numeric, Scalar, across_axes, namespace, norm
from mptjax.rig.mount import Plane
from mptjax.rig.volume import Box, Cylinder

Surface = Box | Cylinder | Plane


def size_of(surface: Surface) -> Any:
    """The diagonal (m) of a plane, or of the axis-aligned box that holds another surface."""
    return norm(surface.size if isinstance(surface, Plane) else 2 * surface.half_extent)


def project(surface: Surface, points: Numeric) -> Any:
    """The nearest points of a box's faces, a cylinder's side wall or a plane."""
    xp = namespace(surface, points)

    def within(values: Numeric, low: Scalar, high: Numeric) -> Numeric:
        # Unlike `clip`, this keeps the whole gradient on the boundary, where projected points lie.
        return xp.where(values < low, low, xp.where(values > high, high, values))

    if isinstance(surface, Plane):
        axes = across_axes(surface.normal)
        along = within(((points - surface.centre)[..., None, :] * axes).sum(-1), -surface.size / 2, surface.size / 2)
        return surface.centre + (along[..., None] * axes).sum(-2)
    if isinstance(surface, Cylinder):
        height = ((points - surface.base) * surface.axis).sum(-1, keepdims=True)
        across = points - surface.base - height * surface.axis + 1e-13 * surface.radius * across_axes(surface.axis)[0]
        outward = across / xp.sqrt(((across / surface.radius) ** 2).sum(-1, keepdims=True))
        return surface.base + within(height, 0, surface.height) * surface.axis + outward
    inside = within(points, surface.low, surface.high)
    face = xp.argmin(xp.minimum(points - surface.low, surface.high - points), -1)[..., None] == np.arange(3)
    return xp.where(face, xp.where(inside < surface.centre, surface.low, surface.high), inside)


def scatter(surface: Surface, random: np.random.Generator, count: int) -> np.ndarray:
    """Random points all over the surface, edges included."""
    fractions = random.uniform(-1.05, 1.05, (count, 3))
    if isinstance(surface, Plane):
        return project(surface, surface.centre + fractions[:, :2] * surface.size / 2 @ across_axes(surface.normal))
    if isinstance(surface, Cylinder):
        across = random.normal(size=(count, 2)) @ across_axes(surface.axis)
        return project(
            surface, surface.centre + fractions[:, :1] * surface.axis * surface.height / 2 + across * surface.radius
        )
    face = random.choice(3, count, p=1 / surface.half_extent / np.sum(1 / surface.half_extent))
    fractions[np.arange(count), face] = random.choice([-1.1, 1.1], count)
    return project(surface, surface.centre + fractions * surface.half_extent)
