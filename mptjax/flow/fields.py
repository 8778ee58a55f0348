"""Statistics on a grid. A cell that was never visited is NaN."""

from collections.abc import Callable
from typing import Any

import numpy as np
import xarray as xr

from mptjax._core.checks import as_direction
from mptjax._core.errors import InputError
from mptjax._runtime.threads import in_parallel
from mptjax.flow.grid import MAX_CELLS, Grid
from mptjax.flow.runs import BLOCKS, Run, Tracks, jackknife, pieces, runs_of

Terms = Callable[[Run, slice, np.ndarray], list[np.ndarray]]


def _sums(
    runs: list[Run], grid: Grid, terms: Terms, bins: int = 1, bin_of: Any = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's frames, and for each block its time and time-weighted `terms`: (blocks, 1 + terms, cells, bins)."""
    cells, work = int(np.prod(grid.shape)), list(pieces(runs))
    for run in runs:
        _ = len(run) and run.weights  # computed once, before the threads share it

    def gather(block: int) -> np.ndarray:
        sums: Any = 0
        for _, run, part in (piece for piece in work if piece[0] == block):
            position, time = run.get("position", part), run.weights[part]
            index = grid.cells(position) if bin_of is None else grid.cells(position) * bins + bin_of(run, part)
            weights = [None, time, *(time * term for term in terms(run, part, position))]
            sums += np.array(
                [np.bincount(index, weight, (cells + 1) * bins)[: cells * bins] for weight in weights], float
            )
        return sums

    found = np.array(np.broadcast_arrays(*in_parallel(gather, range(BLOCKS)))).reshape(BLOCKS, -1, cells, bins)
    if not (count := found[:, 0].sum((0, 2)).astype(int)).any():
        raise InputError("no usable frame lies inside the grid")
    return count, found[:, 1:] if bin_of else found[:, 1:, :, 0]


def _dataset(
    grid: Grid, count: np.ndarray, extra: dict[str, Any], **fields: tuple[tuple[np.ndarray, np.ndarray], str]
) -> xr.Dataset:
    """Each field is ((value, error), unit), with the cells on its last axis and any `extra` dimension before them."""
    dims, data = tuple(grid.edges), {}
    for name, (pair, unit) in fields.items():
        for label, values in zip((name, f"{name}_error"), pair, strict=True):
            values = np.where(count > 0, values, np.nan).T
            data[label] = (
                dims + tuple(extra)[: values.ndim - 1],
                values.reshape(grid.shape + values.shape[1:]),
                {"units": unit},
            )
    return xr.Dataset(data | {"count": (dims, count.reshape(grid.shape))}, grid.coordinates | extra)


def occupancy(tracks: Tracks, grid: Grid) -> xr.Dataset:
    """`occupancy`, the share of its time in the grid that the tracer spends in each cell; `density` is per m³."""
    count, sums = _sums(runs_of(tracks), grid, lambda *_: [])
    share = jackknife(lambda s: s[0] / s[0].sum(), sums)
    density = (share[0] / grid.volumes.ravel(), share[1] / grid.volumes.ravel())
    return _dataset(grid, count, {}, occupancy=(share, "1"), density=(density, "1/m^3"))


def mean_velocity(tracks: Tracks, grid: Grid) -> xr.Dataset:
    """`velocity`, with a `component` along each of the grid's directions."""
    count, sums = _sums(
        runs_of(tracks, "velocity"), grid, lambda run, part, at: [*grid.components(at, run.get("velocity", part))]
    )
    return _dataset(
        grid, count, {"component": list(grid.edges)}, velocity=(jackknife(lambda s: s[1:] / s[0], sums), "m/s")
    )


def granular_temperature(tracks: Tracks, grid: Grid) -> xr.Dataset:
    """`temperature` = ⟨|v − v̄|²⟩/3, about each cell's mean velocity. Shear within a cell adds to it.

    `track` gives each velocity's mean and variance given the readings. The mean has lost both the noise and some
    true motion to smoothing, and adding the variance restores that: ⟨v²⟩ = ⟨mean²⟩ + ⟨variance⟩. A track with no
    `velocity_error` is not corrected, and then the attribute `corrected` is 0.
    """
    runs = runs_of(tracks, "velocity")

    def terms(run: Run, part: slice, position: np.ndarray) -> list[np.ndarray]:
        velocity = run.get("velocity", part)
        squares = np.einsum("ni,ni->n", velocity, velocity, dtype=float)
        if run.track.velocity_error is not None:
            squares += np.einsum("ni,ni->n", *[run.get("velocity_error", part)] * 2)
        return [*grid.components(position, velocity), squares]

    count, sums = _sums(runs, grid, terms)
    found = jackknife(lambda s: (s[4] / s[0] - ((s[1:4] / s[0]) ** 2).sum(0)) / 3, sums)
    corrected = all(run.track.velocity_error is not None for run in runs)
    return _dataset(grid, count, {}, temperature=(found, "m^2/s^2")).assign_attrs(corrected=int(corrected))


def rotation_rate(tracks: Tracks, grid: Grid) -> xr.Dataset:
    """`rate`, the mean speed at which the magnet's axis turns, and the mean `angular_velocity`.

    Spin about that axis is unseen, so a tracer of random orientation shows 2/3 of its true mean angular velocity.
    """

    def terms(run: Run, part: slice, position: np.ndarray) -> list[np.ndarray]:
        spin = run.get("angular_velocity", part)
        return [*grid.components(position, spin), np.sqrt(np.einsum("ni,ni->n", spin, spin))]

    count, sums = _sums(runs_of(tracks, "angular_velocity"), grid, terms)
    rate, vector = jackknife(lambda s: s[4] / s[0], sums), jackknife(lambda s: s[1:4] / s[0], sums)
    return _dataset(
        grid, count, {"component": list(grid.edges)}, rate=(rate, "rad/s"), angular_velocity=(vector, "rad/s")
    )


def orientation_distribution(tracks: Tracks, grid: Grid, *, axis: Any = None, bins: int = 10) -> xr.Dataset:
    """`density` of the `cosine` between the moment and `axis` (the grid's z). Random orientation gives 0.5."""
    if not 1 <= bins <= 10 * MAX_CELLS / np.prod(grid.shape):
        raise InputError(f"bins must be positive, and bins × cells at most {10 * MAX_CELLS:,}; got {bins} bins")
    along = np.asarray(
        as_direction(axis if axis is not None else grid.cylinder.axis if grid.cylinder else [0, 0, 1], "axis")
    )

    def bin_of(run: Run, part: slice) -> np.ndarray:
        moment = run.get("moment", part)
        cosine = moment @ along.astype(moment.dtype) / (np.sqrt(np.einsum("ni,ni->n", moment, moment)) + 1e-30)
        return ((cosine + 1) * (bins / 2)).clip(0, bins - 1).astype(np.intp)

    count, sums = _sums(runs_of(tracks, "moment"), grid, lambda *_: [], bins, bin_of)
    found = jackknife(lambda s: s[0].T / s[0].sum(-1) * (bins / 2), sums)
    return _dataset(grid, count, {"cosine": (2 * np.arange(bins) + 1) / bins - 1}, density=(found, "1"))
