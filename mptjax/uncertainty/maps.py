"""Maps of the error over a plane or a volume."""

from typing import TYPE_CHECKING, Any

import numpy as np

from mptjax._core.checks import as_direction
from mptjax._core.errors import InputError
from mptjax.rig.rig import Rig
from mptjax.rig.volume import Volume
from mptjax.uncertainty.bounds import over_poses

if TYPE_CHECKING:
    import xarray as xr

MAX_POSES = 10**9
_UNITS = {"position_error": "m", "orientation_error": "rad", "sigma1": "m/T", "sigma2": "A m^2/T"}


def spread_directions(count: int) -> np.ndarray:
    """Unit vectors spread evenly over a half sphere. A reversed magnet is seen exactly as well."""
    height, angle = (np.arange(count) + 0.5) / count, np.arange(count) * np.pi * (3 - 5**0.5)
    return np.stack([np.cos(angle) * np.sqrt(1 - height**2), np.sin(angle) * np.sqrt(1 - height**2), height], -1)


def error_map(
    rig: Rig,
    *,
    x: Any = None,
    y: Any = None,
    z: Any = None,
    direction: Any = "mean",
    strength: float | None = None,
    quantity: str = "bound",
    points: int = 60,
    orientations: int = 32,
) -> "xr.Dataset":
    """The error on a grid, as an xarray Dataset in SI units.

    Args:
        x, y, z: an axis's coordinates (m), or one number to cut a plane there. An axis that is not given has
            `points` values across the volume, and then points outside the volume are NaN.
        direction: the magnet's, or "mean" or "worst" over that many `orientations`.
        strength: in A·m², if the rig gives none.
        quantity: "bound" gives `position_error` and `orientation_error`, the RMS errors of `error_bound`.
            "gain" gives the paper's `sigma1` and `sigma2`.
    """
    import xarray as xr

    size = rig.moment if strength is None else strength
    if size is None:
        raise InputError("a map needs the magnet's strength: give `strength`, or [magnet] moment in the rig")
    if quantity not in ("bound", "gain"):
        raise InputError(f"quantity must be 'bound' or 'gain', got {quantity!r}")
    axes = {
        name: _axis(rig.volume, index, given, points)
        for index, (name, given) in enumerate(zip("xyz", (x, y, z), strict=True))
    }
    directions, shape = _directions(direction, orientations), tuple(np.size(values) for values in axes.values())
    if np.prod(shape, dtype=float) * len(directions) > MAX_POSES:
        raise InputError(
            f"a grid of {shape} with {len(directions)} orientations is over the limit of {MAX_POSES:,} poses"
        )
    grid = np.stack(np.meshgrid(*axes.values(), indexing="ij", copy=False), -1)
    worst = isinstance(direction, str) and direction == "worst"
    values = np.zeros((2, *shape))
    for along in directions:
        found = over_poses("errors" if quantity == "bound" else "gain", rig, grid, size * along)
        values = np.maximum(values, found) if worst else values + np.divide(found, len(directions))
    if rig.volume is not None and any(given is None for given in (x, y, z)):
        slack = 1e-5 * np.max(rig.volume.half_extent)
        values[:, np.asarray(rig.volume.depth(grid)) < -slack] = np.nan
    names = list(_UNITS)[:2] if quantity == "bound" else list(_UNITS)[2:]
    data = xr.Dataset(
        {name: (tuple("xyz"), field, {"units": _UNITS[name]}) for name, field in zip(names, values, strict=True)},
        {name: (name, np.atleast_1d(coordinates), {"units": "m"}) for name, coordinates in axes.items()},
    )
    return data.squeeze([name for name, coordinates in axes.items() if np.ndim(coordinates) == 0])


def _axis(volume: Volume | None, index: int, given: Any, points: int) -> np.ndarray:
    if given is not None:
        return np.asarray(given, float)
    if volume is None:
        raise InputError(f"the rig has no volume to span, so give the coordinates {'xyz'[index]}")
    return np.asarray(volume.centre)[index] + np.asarray(volume.half_extent)[index] * np.linspace(-1, 1, points)


def _directions(direction: Any, count: int) -> np.ndarray:
    if isinstance(direction, str):
        if direction not in ("mean", "worst"):
            raise InputError(f"direction must be a vector, 'mean' or 'worst', got {direction!r}")
        return spread_directions(count)
    return np.asarray(as_direction(direction, "direction"))[None]
