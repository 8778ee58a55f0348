"""The report's interactive view of the rig and the path."""

import html
import itertools

import numpy as np
import plotly.graph_objects as go
from numpy.typing import ArrayLike

from mptjax.plot.common import COLOURS, MAGNET_COLOURS, shown_magnets, thinned
from mptjax.plot.space import outline
from mptjax.results import Track
from mptjax.rig.rig import Rig


def interactive_view(track: Track, rig: Rig) -> str:
    """An HTML fragment that holds plotly.js itself, so that it needs no network."""

    def trace(points: ArrayLike, **style: object) -> go.Scatter3d:
        return go.Scatter3d(**dict(zip("xyz", 1e3 * np.asarray(points, np.float32).T, strict=True)), **style)

    magnets = shown_magnets(track)
    frames, times = track.status.shape[-1], np.asarray(track.each_magnet()[0].times)
    shown, timed = thinned(frames, 20_000 // len(magnets)), np.isfinite(times).any()
    progress = times[shown] - np.nanmin(times) if timed else np.arange(frames)[shown]
    line = {
        "color": np.nan_to_num(progress),
        "colorscale": "Viridis",
        "width": 3,
        "colorbar": {"title": "time (s)" if timed else "frame", "len": 0.6},
    }
    # plotly reads a few HTML tags in its labels.
    names = [html.escape(name) for name in rig.names]
    traces = [
        trace(
            np.where(each.ok[shown, None], each.position[shown], np.nan),
            mode="lines",
            line={"color": colour, "width": 3} if label else line,
            name=label or "path",
        )
        for (each, label, _), colour in zip(magnets, itertools.cycle(MAGNET_COLOURS), strict=False)
    ]
    traces += [
        trace(
            rig.positions,
            mode="markers",
            text=names,
            marker={"color": COLOURS[1], "size": 4, "symbol": "square"},
            name="sensor",
        )
    ]
    if rig.volume is not None:
        traces.append(
            trace(outline(rig.volume), mode="lines", line={"color": "grey"}, hoverinfo="skip", showlegend=False)
        )
    scene = {f"{axis}axis": {"title": f"{axis} (mm)"} for axis in "xyz"} | {
        "aspectmode": "data",
        "camera": {"eye": {"x": 1.6, "y": -1.6, "z": 1.1}},
    }
    figure = go.Figure(
        traces,
        {
            "scene": scene,
            "showlegend": bool(magnets[0][1]),
            "height": 560,
            "margin": dict.fromkeys("lrtb", 0),
            "template": "plotly_white",
        },
    )
    config = {"displaylogo": False, "showSendToCloud": False}  # that button would upload the track
    return figure.to_html(full_html=False, include_plotlyjs=True, div_id="view", config=config)
