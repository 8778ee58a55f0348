"""The progress bar of long jobs."""

import contextlib
import sys
from collections.abc import Callable, Iterator

Show = Callable[[float, str], None]


@contextlib.contextmanager
def progress_bar(title: str, wanted: bool = True) -> Iterator[Show]:
    """A function that shows the share done and a remark. It draws on a terminal or in a notebook, never in a log."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

    console = Console(stderr=True, soft_wrap=True)
    columns = (
        TextColumn(title),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    shown = wanted and (console.is_terminal or console.is_jupyter)
    # Output for the same terminal is printed above the bar. Output for a file or a pipe must stay on its way there.
    with Progress(
        *columns, console=console, transient=True, disable=not shown, redirect_stdout=sys.stdout.isatty()
    ) as bar:
        task = bar.add_task("", total=1.0)
        yield lambda share, remark: bar.update(task, completed=share, description=remark)
