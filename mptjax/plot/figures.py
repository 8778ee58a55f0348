"""Whole figures for the commands. They need no display."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure

from mptjax.io.atomic import PathLike, atomically
from mptjax.plot import space
from mptjax.plot.time import series
from mptjax.results import Track
from mptjax.rig.rig import Rig
from mptjax.simulation.scenario import Simulation


def save_figure(figure: Figure, path: PathLike) -> None:
    with atomically(path) as partial:
        figure.savefig(partial, format="png", dpi=110)


def track_overview(rig: Rig, track: Track, truth: Simulation) -> Figure:
    """The path in the rig, and the position and velocity over their true values (dashed)."""
    figure = Figure((11, 4.6), layout="constrained")
    axes: Any = figure.subplot_mosaic("AB;AC", width_ratios=(2, 3), per_subplot_kw={"A": {"projection": "3d"}})
    space.trajectory(track, space.rig(rig, axes["A"]))
    for key, quantity, true in (("B", "position", 1e3 * truth.position), ("C", "velocity", truth.velocity)):
        series(track, quantity, axes[key]).plot(truth.times, np.asarray(true), "k--", linewidth=0.6)
    axes["B"].set_title("tracked (colour) and true (dashed)", loc="left", fontsize="medium")
    return figure


def layout_comparison(before: Rig, after: Rig) -> Figure:
    figure = Figure((9, 5), layout="constrained")
    for ax, rig, title in zip(
        figure.subplots(1, 2, subplot_kw={"projection": "3d"}), (before, after), ("before", "after"), strict=True
    ):
        space.rig(rig, ax).set_title(title)
    return figure
