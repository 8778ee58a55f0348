"""Things that happen to the tracer: circulations, visits to a region, and collisions. None spans a gap."""

from typing import Any

import numpy as np
import xarray as xr
from scipy.ndimage import maximum_filter1d

from mptjax._core.checks import as_direction
from mptjax._core.errors import InputError
from mptjax.flow.runs import Run, Tracks, runs_of
from mptjax.rig.volume import Volume

REACH = 6
"""A collision's change of velocity is measured between this many frames before it and as many after."""


def _durations(runs: list[Run], spans: list[tuple[np.ndarray, np.ndarray]]) -> xr.Dataset:
    """Events from their first and last frames in each run. Those cut by a gap are dropped."""
    recording, start, duration, lengths = [], [], [], []
    for number, (run, (first, last)) in enumerate(zip(runs, spans, strict=True)):
        whole = run.stretch[first] == run.stretch[last]
        recording.append(np.full(whole.sum(), number))
        start.append(run.times[first[whole]])
        duration.append(run.times[last[whole]] - start[-1])
        lengths.append(np.bincount(run.stretch, run.weights) if len(run) else np.zeros(0))
    times, stretches = np.concatenate(duration), np.sort(np.concatenate(lengths))
    # A long event is the likelier to be cut, so each counts by one over the time in which it could have begun.
    longer = np.searchsorted(stretches, times)
    room = np.append(np.cumsum(stretches[::-1])[::-1], 0)[longer] - times * (len(stretches) - longer)
    weight = 1 / np.maximum(room, 0.01 * stretches.sum())
    weight /= weight.sum() or 1
    mean = weight @ times if len(times) else np.nan
    error = np.sqrt(np.sum((weight * (times - mean)) ** 2) / (1 - 1 / len(times))) if len(times) > 1 else np.nan
    seconds = {"units": "s"}
    events = {"recording": ("event", np.concatenate(recording)), "start": ("event", np.concatenate(start), seconds)}
    summary = {"mean_time": ((), mean, seconds), "mean_time_error": ((), error, seconds), "count": len(times)}
    return xr.Dataset(events | {"duration": ("event", times, seconds), "weight": ("event", weight)} | summary)


def circulation_times(
    tracks: Tracks, *, axis: Any = (0, 0, 1), levels: tuple[float, float] | None = None
) -> xr.Dataset:
    """The `duration` of each round trip along `axis`, from above both `levels` (m) to below both and back.

    By default they are the 30th and 70th percentiles of the height. `mean_time` allows for the trips that gaps cut.
    """
    runs, along = runs_of(tracks), np.asarray(as_direction(axis, "axis"))
    heights = [run.get("position") @ along for run in runs]
    low, high = np.quantile(np.concatenate(heights), [0.3, 0.7]) if levels is None else sorted(levels)
    spans = []
    for run, height in zip(runs, heights, strict=True):
        beyond = np.flatnonzero((height < low) | (height > high))
        up, together = height[beyond] > high, np.diff(run.stretch[beyond]) == 0
        arrivals = beyond[1:][up[1:] & ~up[:-1] & together]
        spans.append((arrivals[:-1], arrivals[1:]))
    return _durations(runs, spans).assign_attrs(levels=[low, high])


def residence_times(tracks: Tracks, region: Volume) -> xr.Dataset:
    """The `duration` of each visit to `region`, a Box or Cylinder. `mean_time` allows for the visits that gaps cut."""
    if not isinstance(region, Volume):
        raise InputError(f"the region must be a Box or a Cylinder, got {type(region).__name__}")
    runs, spans = runs_of(tracks), []
    for run in runs:
        inside = np.asarray(region.contains(run.get("position")))
        crossings = np.flatnonzero(inside[1:] != inside[:-1])[int(inside[:1].sum()) :]
        entries, exits = crossings[: len(crossings) // 2 * 2].reshape(-1, 2).T
        spans.append((entries[run.joined[entries]] + 1, exits[run.joined[entries]] + 1))
    return _durations(runs, spans)


def collisions(tracks: Tracks, *, threshold: float = 4.5) -> xr.Dataset:
    """Sudden changes of velocity by more than `threshold` standard errors, and their `rate` (1/s).

    Each event has its `recording`, `frame`, `time`, `position`, `velocity_change` and `significance`. Steady
    acceleration, as in free fall or on a circle, does not count.
    """
    runs = runs_of(tracks, "velocity_error")
    found = [_collisions(run, threshold) for run in runs]
    events = {name: np.concatenate([part[name] for part in found]) for name in found[0]}
    count, time = len(events["time"]), sum(run.weights[_inner(run)].sum() for run in runs if len(run))
    units = {"time": "s", "position": "m", "velocity_change": "m/s"}
    data: dict[str, Any] = {
        name: (("event", "component")[: a.ndim], a, {"units": units.get(name, "1")}) for name, a in events.items()
    }
    data["recording"] = ("event", np.repeat(np.arange(len(runs)), [len(part["time"]) for part in found]))
    rates = {
        name: ((), value / time if time else np.nan, {"units": "1/s"})
        for name, value in (("rate", count), ("rate_error", count**0.5))
    }
    return xr.Dataset(data | rates | {"count": count}, {"component": ["x", "y", "z"]})


def _inner(run: Run) -> np.ndarray:
    """The frames that have a few more of their own stretch on both sides."""
    return np.flatnonzero(run.stretch[4:] == run.stretch[:-4]) + 2


def _collisions(run: Run, threshold: float) -> dict[str, np.ndarray]:
    velocity, error, at = run.get("velocity"), run.get("velocity_error"), _inner(run)
    sharpness = np.zeros(len(run))
    sharpness[at] = np.linalg.norm(velocity[at + 1] - velocity[at - 1], axis=-1) / (
        run.times[at + 1] - run.times[at - 1]
    )
    if len(at):
        at = np.flatnonzero((sharpness == maximum_filter1d(sharpness, 5)) & (sharpness > np.append(0, sharpness[:-1])))
    first, last = (np.searchsorted(run.stretch, run.stretch[at], side) for side in ("left", "right"))
    # Measuring no further than half-way to a comparable neighbour keeps close collisions apart.
    spacing = np.diff(at, prepend=-4 * REACH, append=len(run) + 4 * REACH)
    rival = [np.roll(sharpness[at], shift) > 0.5 * sharpness[at] for shift in (1, -1)]
    back, ahead = (
        np.where(near, (gap // 2).clip(1, REACH), REACH)
        for near, gap in zip(rival, (spacing[:-1], spacing[1:]), strict=True)
    )
    before, after = np.maximum(at - back, first), np.minimum(at + ahead, last - 1)
    change = velocity[after] - velocity[before]
    edges = [(at + k * REACH).clip(first, last - 1) for k in (-3, -2, -1, 1, 2, 3)]
    slopes = [
        (velocity[edges[i + 1]] - velocity[edges[i]])
        / np.maximum(run.times[edges[i + 1]] - run.times[edges[i]], run.tick)[:, None]
        for i in (0, 1, 3, 4)
    ]
    steady = np.median(slopes, 0)
    excess = change - steady * (run.times[after] - run.times[before])[:, None]
    significance = np.linalg.norm(excess, axis=-1) / np.sqrt(np.mean(error[after] ** 2 + error[before] ** 2, -1))
    sudden = (significance > threshold) & (sharpness[at] > 3 * np.linalg.norm(steady, axis=-1))
    found = {"frame": run.frames[at], "time": run.times[at], "position": run.get("position")[at]}
    return {
        name: values[sudden]
        for name, values in (found | {"velocity_change": change, "significance": significance}).items()
    }
