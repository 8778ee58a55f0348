"""One self-contained page on a track: its quality, its trajectory and its flow."""

import base64
import io
from collections.abc import Callable
from functools import partial
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from matplotlib.figure import Figure

from mptjax import flow, plot
from mptjax._core.errors import InputError
from mptjax._core.version import VERSION
from mptjax._core.wording import in_units
from mptjax.batch.summary import Summary, has_offsets
from mptjax.io.atomic import PathLike, atomically
from mptjax.pipelines.chunks import chunk_frames
from mptjax.pipelines.conditions import estimate_conditions
from mptjax.pipelines.diagnose import diagnose
from mptjax.plot.common import shown_magnets, thinned
from mptjax.report.view import interactive_view
from mptjax.results import Finding, Track
from mptjax.rig.rig import Rig
from mptjax.rig.volume import Box, Cylinder

WIDE, SQUARE = (10, 2.8), (5, 3.9)
PAIRS: dict[str, Any] = {
    "Distance between pairs": (
        flow.pair_distance,
        "distance",
        "density",
        (1e3, 1e-3),
        ("distance (mm)", "share (1/mm)"),
    ),
    "Dispersion of that distance": (
        flow.pair_dispersion,
        "lag",
        "dispersion",
        (1, 1e6),
        ("lag (s)", "mean squared change (mm²)"),
    ),
}


def save_report(track: Track, rig: Rig, path: PathLike, *, readings: Any = None, title: str = "Track") -> None:
    """Write an HTML page that opens offline. With the `readings` (T), it also shows residuals and faults."""
    if not isinstance(track, Track):
        raise InputError(f"a report needs a Track, got {type(track).__name__}")
    magnets, rig = shown_magnets(track), rig.replace(magnets=track.magnets)
    summary = Summary(offsets_known=has_offsets(rig))
    summary.add(track, 1 + np.arange(track.status.shape[-1]))
    quality = []
    if readings is not None:
        summary.faults |= {fault[:2]: str(fault) for fault in diagnose(rig, readings)}
        summary.findings = summary.findings or _findings(rig, readings, track.each_magnet()[0])
        quality = [
            _panel(caption, WIDE, partial(draw, rig, readings, track))
            for caption, draw in (
                ("Residual of each channel; a background shows as an offset", plot.residuals),
                ("Spectrum of the residuals; hum shows as lines, and a slow error as a rise", plot.residual_spectrum),
            )
        ]
    grid = _grid(track, rig)
    fields = {
        "Occupancy": flow.occupancy,
        "Mean velocity": flow.mean_velocity,
        "Granular temperature": flow.granular_temperature,
        "Rotation rate": flow.rotation_rate,
        "Orientation": flow.orientation_distribution,
    }

    def draw_field(statistic: Any, ax: Any) -> None:
        plot.flow_field(statistic(track, grid), ax=ax)

    quantities = ("position", "orientation", "velocity", "angular_velocity")
    template = resources.files("mptjax.report").joinpath("page.html").read_text("utf-8")
    page = (
        jinja2.Environment(autoescape=True)
        .from_string(template)
        .render(
            title=title,
            version=VERSION,
            facts=[line.partition(": ")[::2] for line in summary.lines()],
            quality=quality,
            view=interactive_view(track, rig),
            series=[
                _panel(f"{label} {q.replace('_', ' ')}".strip().capitalize(), WIDE, partial(plot.series, each, q))
                for q in quantities
                for each, label, _ in magnets
            ],
            transport=_transport(track),
            fields=[_panel(name, SQUARE, partial(draw_field, f)) for name, f in fields.items()]
            + [_panel("Spectrum", SQUARE, lambda ax: plot.spectrum(track, ax=ax))]
            + [_panel(name, SQUARE, partial(_draw_pairs, track, name)) for name in PAIRS if len(magnets) > 1],
        )
    )
    with atomically(path) as file:
        file.write_text(page, "utf-8")


def _draw_pairs(track: Track, name: str, ax: Any) -> None:
    statistic, along, quantity, (x_scale, y_scale), labels = PAIRS[name]
    found = statistic(track)
    x, y, error = x_scale * found[along], y_scale * found[quantity], y_scale * found[f"{quantity}_error"]
    ax.plot(x, y)
    ax.fill_between(x, y - 2 * error, y + 2 * error, alpha=0.3, linewidth=0)
    ax.set(xlabel=labels[0], ylabel=labels[1], ylim=(0, None))


def _findings(rig: Rig, readings: Any, track: Track) -> tuple[Finding, ...]:
    """What the start of the recording shows. A text track does not keep that."""
    start = slice(chunk_frames(rig.channels))
    timed = len(readings) == len(track.times) and np.isfinite(track.times[start]).any()
    return estimate_conditions(rig, readings[start], track.times[start] if timed else None).findings


def _panel(caption: str, size: tuple[float, float], draw: Callable[[Any], Any]) -> dict[str, Any]:
    """A picture or, if this track cannot give it, the reason."""
    figure, picture = Figure(size, layout="constrained"), io.BytesIO()
    try:
        draw(figure.add_subplot())
    except InputError as error:
        return {"caption": caption, "reason": str(error)}
    figure.savefig(picture, format="png", dpi=120)
    return {"caption": caption, "png": base64.b64encode(picture.getvalue()).decode()}


def _grid(track: Track, rig: Rig) -> flow.Grid:
    good = np.flatnonzero(track.ok)
    cells = int(np.clip(np.sqrt(len(good) / 100), 6, 30))
    if isinstance(rig.volume, Cylinder) and abs(rig.volume.axis[2]) > 0.9:
        return flow.cylindrical(rig.volume, (max(cells // 2, 4), 1, cells))
    points = track.position.reshape(-1, 3)[good[thinned(len(good), 100_000)]]
    # A drum lies on its side, and is seen along its axis.
    along = np.argmax(np.abs(rig.volume.axis)) if isinstance(rig.volume, Cylinder) else 1
    shape: Any = tuple(np.where(np.arange(3) == along, 1, cells))
    return flow.cartesian(rig.volume or Box(points.min(0) - 1e-4, points.max(0) + 1e-4), shape)


def _transport(track: Track) -> list[tuple[str, str]]:
    def diffusivity() -> str:
        found = flow.dispersion(track)
        parts = zip(1e6 * found.diffusivity.values, 1e6 * found.diffusivity_error.values, strict=True)
        return ", ".join(f"{value:,.1f} ± {error:,.1f}" for value, error in parts) + " mm²/s along x, y, z"

    def circulation() -> str:
        if (found := flow.circulation_times(track))["count"] < 2:
            return "not known: fewer than two whole round trips in height"
        mean, error = (in_units(float(value), "s") for value in (found.mean_time, found.mean_time_error))
        return f"{mean} ± {error} ({int(found['count']):,} round trips in height)"

    def collisions() -> str:
        found = flow.collisions(track)
        return f"{int(found['count']):,}, or {float(found.rate):.3g} ± {float(found.rate_error):.2g} a second"

    rows = []
    for name, describe in (("diffusivity", diffusivity), ("circulation time", circulation), ("collisions", collisions)):
        try:
            rows.append((name, describe()))
        except InputError as error:
            rows.append((name, f"not known: {error}"))
    return rows
