"""The terminal's view of a live track."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from rich.console import Console, Group
from rich.live import Live
from rich.panel import Panel
from rich.table import Table
from rich.text import Text

from mptjax._core.wording import in_units
from mptjax.batch.live import Progress
from mptjax.results import STATUS_NAMES
from mptjax.rig.rig import Rig
from mptjax.solve.start import spread_points

COLUMNS, ROWS = 30, 12
"""The most characters of a view. Each is twice as high as it is wide."""
REFRESH, LOGGING = 0.1, 2.0
"""The seconds between two pictures on a terminal, and between two reports to a log."""


def status_lines(progress: Progress) -> list[str]:
    """Where each magnet is, how the stream is doing, and what is wrong."""
    if progress.latest is None:
        return ["waiting for frames, and compiling if this is the first run"]
    magnets, lines = progress.latest.each_magnet(), []
    for number, each in enumerate(magnets, 1):
        assert each.position_error is not None and each.velocity is not None
        axes = zip("xyz", 1e3 * each.position[-1], 1e3 * each.position_error[-1], strict=True)
        place = "  ".join(f"{axis} {value:8.2f} ± {error:.2f}" for axis, value, error in axes)
        speed, status = np.linalg.norm(each.velocity[-1]), STATUS_NAMES[each.status[-1]]
        lines.append(f"{number}: " * (len(magnets) > 1) + f"{place} mm  {speed:.3f} m/s  {status}")
    counts = f"{progress.frames:,} frames, {progress.ok:,} ok, {progress.skipped:,} lines skipped"
    lines.append(f"{progress.rate:,.0f} frames/s, lag {in_units(progress.lag, 's')}; {counts}")
    return lines + [f"fault: {fault}" for fault in progress.faults[:6]]


class View:
    """The vessel (dots) and the sensors (crosses) along two `axes`."""

    def __init__(self, rig: Rig, axes: list[int]) -> None:
        inside = np.zeros((0, 3)) if rig.volume is None else np.asarray(rig.volume.place(spread_points(4000)))
        points, self.axes = np.concatenate([inside, rig.positions])[:, axes], axes
        margin = np.ptp(rig.positions, axis=0).max() / 3 * (rig.volume is None)
        self.low, extent = points.min(0) - margin, np.ptp(points, axis=0) + 2 * margin
        self.cell = np.max(extent / [COLUMNS - 1, 2 * (ROWS - 1)]) * np.array([1, 2])
        self.blank = np.full(np.rint(extent / self.cell).astype(int) + 1, " ")
        self._mark(self.blank, inside, ".")
        self._mark(self.blank, np.asarray(rig.positions), "+")

    def _mark(self, picture: np.ndarray, points: np.ndarray, mark: str) -> None:
        cells = np.rint((points[:, self.axes] - self.low) / self.cell)
        picture[*cells[((cells >= 0) & (cells < picture.shape)).all(1)].astype(int).T] = mark

    def showing(self, positions: list[Any]) -> Panel:
        picture = self.blank.copy()
        for number, position in enumerate(positions, 1):
            self._mark(picture, position, str(number) if positions[1:] else "O")
        text = Text("\n".join(map("".join, picture.T[::-1])), no_wrap=True)
        text.highlight_regex(r"[O\d]", "bold reverse")
        return Panel(text, title="top: x, y" if self.axes[1] == 1 else "side: x, z", width=COLUMNS + 4)


@contextlib.contextmanager
def screen(rig: Rig) -> Iterator[Callable[[Progress], None]]:
    """A function that shows the progress on the standard error: in place on a terminal, else line by line."""
    console, last = Console(stderr=True), time.monotonic()
    views = [View(rig, axes) for axes in ([0, 1], [0, 2])] if console.is_terminal else []
    with Live(console=console, auto_refresh=False, transient=True) if views else contextlib.nullcontext() as live:

        def show(progress: Progress) -> None:
            nonlocal last
            if time.monotonic() < last + (REFRESH if views else LOGGING):
                return
            last, text = time.monotonic(), Text("\n".join(status_lines(progress)))
            if live is None:
                return console.print(text, soft_wrap=True)
            magnets, both = [] if progress.latest is None else progress.latest.each_magnet(), Table.grid()
            both.add_row(*(view.showing([each.position[-1:] for each in magnets]) for view in views))
            live.update(Group(text, both), refresh=True)

        yield show
