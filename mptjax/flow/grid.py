"""Cells to gather statistics in."""

import dataclasses
from typing import Any

import jax
import numpy as np

from mptjax._core.arrays import across_axes
from mptjax._core.errors import InputError
from mptjax.rig.volume import Cylinder, Volume

MAX_CELLS = 300_000


@dataclasses.dataclass(frozen=True, repr=False)
class Grid:
    """Equal steps in x, y and z or, in a `cylinder`, in r, theta and z. Vectors' components follow these."""

    edges: dict[str, np.ndarray]
    cylinder: Cylinder | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(edges) - 1 for edges in self.edges.values())

    @property
    def coordinates(self) -> dict[str, Any]:
        """The cells' centres, as xarray takes them."""
        return {
            name: (name, (e[1:] + e[:-1]) / 2, {"units": "rad" if name == "theta" else "m"})
            for name, e in self.edges.items()
        }

    @property
    def volumes(self) -> np.ndarray:
        """Each cell's, in m³."""
        a, b, c = (np.diff(edges**2 / 2 if name == "r" else edges) for name, edges in self.edges.items())
        return a[:, None, None] * b[:, None] * c

    def _local(self, vectors: np.ndarray) -> np.ndarray:
        assert self.cylinder is not None
        return np.vstack([across_axes(self.cylinder.axis), self.cylinder.axis]).astype(vectors.dtype) @ vectors.T

    def cells(self, position: np.ndarray) -> np.ndarray:
        """The flat index of each position's cell; the number of cells for one outside."""
        place: Any = position.T
        if self.cylinder is not None:
            u, v, height = self._local(position - self.cylinder.base.astype(position.dtype))
            place = np.sqrt(u * u + v * v), np.arctan2(v, u), height
        index, inside = np.zeros(len(position), np.intp), np.ones(len(position), bool)
        for values, edges in zip(place, self.edges.values(), strict=True):
            count = len(edges) - 1
            steps = (values - float(edges[0])) * float(count / (edges[-1] - edges[0]))
            inside &= (steps >= 0) & (steps <= count * (1 + 1e-6))
            index = index * count + steps.clip(0, count - 1).astype(np.intp)
        return np.where(inside, index, np.prod(self.shape))

    def components(self, position: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """`vectors` (n, 3) at `position`, as (3, n) along the grid's directions."""
        if self.cylinder is None:
            return vectors.T
        (u, v, _), (a, b, along) = (
            self._local(position - self.cylinder.base.astype(position.dtype)),
            self._local(vectors),
        )
        radius = np.sqrt(u * u + v * v) + 1e-30
        return np.stack([(a * u + b * v) / radius, (b * u - a * v) / radius, along])

    def __repr__(self) -> str:
        return f"Grid({', '.join(f'{name}: {count}' for name, count in zip(self.edges, self.shape, strict=True))})"


def _edges(names: tuple[str, ...], low: Any, high: Any, shape: Any) -> dict[str, np.ndarray]:
    counts = np.asarray(shape)
    if counts.shape not in ((), (3,)) or counts.dtype.kind not in "iu" or counts.min() < 1:
        raise InputError(f"shape must be one or three positive whole numbers of cells, got {shape}")
    if (counts := np.broadcast_to(counts, 3)).prod(dtype=float) > MAX_CELLS:
        raise InputError(f"a grid of {shape} is over the limit of {MAX_CELLS:,} cells")
    return {
        name: np.linspace(float(a), float(b), n + 1) for name, a, b, n in zip(names, low, high, counts, strict=True)
    }


def cartesian(volume: Volume, shape: int | tuple[int, int, int] = 10) -> Grid:
    """That many cells along x, y and z, over the box that holds `volume`. One cell along an axis averages over it."""
    if not isinstance(volume, Volume):
        raise InputError(f"a grid needs a Box or a Cylinder, got {type(volume).__name__}")
    return Grid(_edges(("x", "y", "z"), volume.centre - volume.half_extent, volume.centre + volume.half_extent, shape))


def cylindrical(cylinder: Cylinder, shape: tuple[int, int, int] = (10, 1, 10)) -> Grid:
    """That many cells in r, theta and z. Theta turns right-handed about the axis, from x (or y, if the axis is x)."""
    if not isinstance(cylinder, Cylinder):
        raise InputError(f"a cylindrical grid needs a Cylinder, got {type(cylinder).__name__}")
    edges = _edges(("r", "theta", "z"), (0, -np.pi, 0), (cylinder.radius, np.pi, cylinder.height), shape)
    return Grid(edges, jax.tree.map(np.asarray, cylinder))
