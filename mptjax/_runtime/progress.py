"""The progress bar of long jobs, and of long calls in a notebook."""

import contextlib
import contextvars
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

Show = Callable[[float, str], None]

PATIENCE = 2.0
"""The seconds that a call in a notebook takes before it shows a bar."""


class _Stage(NamedTuple):
    """The part of a call's bar that the running code fills. `state` holds the share done and the remark."""

    state: list[Any]
    start: float
    width: float


_stage: contextvars.ContextVar[_Stage | None] = contextvars.ContextVar("stage", default=None)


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


@contextlib.contextmanager
def watched(title: str) -> Iterator[None]:
    """In a notebook, show a bar once the code within has taken a while. `stage`, `counted` and `remarking` move it."""
    if "ipykernel" not in sys.modules or _stage.get() or threading.current_thread() is not threading.main_thread():
        yield
        return
    state: list[Any] = [0.0, ""]
    done = threading.Event()

    def watch() -> None:
        if not done.wait(PATIENCE):
            with _notebook_bar(title) as show:
                while show(*state) or not done.wait(0.2):
                    pass

    # The copied context tells the kernel which cell the bar belongs to.
    watcher = threading.Thread(target=contextvars.copy_context().run, args=(watch,), daemon=True)
    watcher.start()
    token = _stage.set(_Stage(state, 0.0, 1.0))
    try:
        yield
    finally:
        _stage.reset(token)
        done.set()
        watcher.join()


@contextlib.contextmanager
def _notebook_bar(title: str) -> Iterator[Show]:
    """A bar in plain HTML, as Rich's needs ipywidgets."""
    from IPython.display import display

    def content(share: float, remark: str) -> dict[str, str]:
        bar = f'{title} <progress value="{share:.3f}"></progress> {remark}'
        return {"text/html": bar, "text/plain": f"{title} {share:.0%} {remark}"}

    handle = display(content(0, ""), raw=True, display_id=True)
    try:
        yield lambda share, remark: handle.update(content(share, remark), raw=True)
    finally:
        handle.update({"text/plain": ""}, raw=True)


@contextlib.contextmanager
def stage(start: float, end: float) -> Iterator[None]:
    """Let the code within fill this part of the present stage."""
    if (outer := _stage.get()) is None:
        yield
        return
    token = _stage.set(_Stage(outer.state, outer.start + start * outer.width, (end - start) * outer.width))
    try:
        yield
    finally:
        _stage.reset(token)
        outer.state[0] = max(outer.state[0], outer.start + end * outer.width)


def counted(items: Iterable[Any], count: int) -> Iterator[Any]:
    """`items`, each of which fills an equal share of the stage. The bar never moves back."""
    for done, item in enumerate(items, 1):
        if now := _stage.get():
            now.state[0] = max(now.state[0], now.start + now.width * done / count)
        yield item


@contextlib.contextmanager
def remarking(remark: str) -> Iterator[None]:
    state = now.state if (now := _stage.get()) else [0.0, ""]
    state[1] = remark
    try:
        yield
    finally:
        state[1] = ""
