"""Where sensors may go."""

from typing import Any

import equinox as eqx

from mptjax._core.arrays import Numeric, Scalar, is_traced
from mptjax._core.checks import as_direction, checked
from mptjax._core.errors import InputError
from mptjax.rig.volume import Box, Cylinder, Volume


class Plane(eqx.Module):
    """A flat board around `centre` (m) with the given `normal`.

    `size` (m) is its width and length. For a normal along x, y or z these run along the other two axes in order.
    """

    centre: Numeric
    normal: Numeric
    size: Numeric

    def __init__(self, centre: Any, normal: Any, size: Any) -> None:
        self.centre = checked(centre, "plane centre", (3,))
        self.normal = as_direction(normal, "plane normal")
        self.size = checked(size, "plane size", (2,), positive=True)

    def rescaled(self, origin: Numeric, length: Scalar) -> "Plane":
        """The same plane in the coordinates (x − origin)/length."""
        return Plane((self.centre - origin) / length, self.normal, self.size / length)


class Mount(eqx.Module):
    """The constraints of a layout: a cylinder's side wall, a box's faces or a plane, and what to avoid there.

    Sensors stay `spacing` (m) apart and out of every `keep_out` region. Those named in `fixed` do not move.
    """

    surface: Box | Cylinder | Plane
    spacing: Numeric
    keep_out: tuple[Volume, ...]
    fixed: tuple[str, ...] = eqx.field(static=True)

    def __init__(
        self, surface: Box | Cylinder | Plane, spacing: Any = 0.0, keep_out: Any = (), fixed: Any = ()
    ) -> None:
        if not isinstance(surface, Box | Cylinder | Plane):
            raise InputError(f"a mount's surface must be a Box, Cylinder or Plane, got {type(surface).__name__}")
        self.surface, self.keep_out, self.fixed = surface, tuple(keep_out), tuple(fixed)
        self.spacing = checked(spacing, "mount spacing", ())
        if not is_traced(self.spacing) and self.spacing < 0:
            raise InputError(f"mount spacing must not be negative, got {self.spacing}")

    def moved(self, shift: Numeric) -> "Mount":
        keep_out = [region.rescaled(-shift, 1) for region in self.keep_out]
        return Mount(self.surface.rescaled(-shift, 1), self.spacing, keep_out, self.fixed)
