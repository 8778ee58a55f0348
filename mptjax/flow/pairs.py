"""How far apart magnets are that were tracked together, and how that distance wanders."""

import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
import xarray as xr

from mptjax._core.errors import InputError
from mptjax.flow.runs import BLOCKS, Tracks, jackknife, pieces, runs_of
from mptjax.flow.transport import mean_squared_displacement
from mptjax.results import Track


def _distances(tracks: Tracks) -> dict[str, list[Track]]:
    """For each pair, tracks whose x is its distance, and which are ok where both magnets are."""
    found: dict[str, list[Track]] = {}
    for track in tracks if isinstance(tracks, Iterable) else [tracks]:
        if not isinstance(track, Track) or (track.magnets or 1) < 2:
            raise InputError("statistics of pairs need a Track of several magnets, as from mptjax.track(magnets=2)")
        for (i, one), (k, other) in itertools.combinations(enumerate(track.each_magnet(), 1), 2):
            distance = np.linalg.norm(np.asarray(one.position - other.position), axis=-1, keepdims=True)
            pair = dataclasses.replace(one, position=distance * np.array([1, 0, 0]), status=one.status | other.status)
            found.setdefault(f"{i}-{k}", []).append(pair)
    return found


def pair_distance(tracks: Tracks, bins: int = 30) -> xr.Dataset:
    """The `mean_distance` of each `pair` of magnets, and the `density` (1/m) of the distance over all pairs."""
    pairs = {name: runs_of(each) for name, each in _distances(tracks).items() if any(t.ok.any() for t in each)}
    if not pairs:
        raise InputError("no frame is usable: no two magnets are ever ok together")
    edges = np.linspace(0, max(run.get("position").max(initial=0) for runs in pairs.values() for run in runs), bins + 1)
    sums, shares = np.zeros((BLOCKS, 3, len(pairs))), np.zeros((BLOCKS, bins))
    for index, runs in enumerate(pairs.values()):
        for block, run, part in pieces(runs):
            distance, time = run.get("position", part)[:, 0], run.weights[part]
            sums[block, :, index] += len(time), time.sum(), time @ distance
            shares[block] += np.histogram(distance, edges, weights=time)[0]
    mean, density = jackknife(lambda s: s[2] / s[1], sums), jackknife(lambda s: s / s.sum() / edges[1], shares)
    data: dict[str, Any] = {"count": ("pair", sums[:, 0].sum(0).astype(int))}
    for name, axis, unit, both in (("mean_distance", "pair", "m", mean), ("density", "distance", "1/m", density)):
        data |= {label: (axis, a, {"units": unit}) for label, a in zip((name, f"{name}_error"), both, strict=True)}
    return xr.Dataset(data, {"pair": list(pairs), "distance": ("distance", edges[1:] - edges[1] / 2, {"units": "m"})})


def pair_dispersion(tracks: Tracks, lags: Any = None) -> xr.Dataset:
    """`dispersion`, the mean squared change of the distance between two magnets at `lags` (s), over all pairs.

    It is zero while they move as one body, however that moves.
    """
    found = mean_squared_displacement([track for each in _distances(tracks).values() for track in each], lags)
    return found.sel(component="x", drop=True).rename(msd="dispersion", msd_error="dispersion_error")
