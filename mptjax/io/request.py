"""What a caller wants from a file, which tells a run from whatever else the file holds."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from mptjax._core.errors import InputError
from mptjax.io.table import Table, listed


class Request(NamedTuple):
    """`columns` finds the wanted columns of a table by name, or raises `InputError`.

    `fits` says whether a matrix with so many unnamed columns would do. `dataset` and `time_column` are the rig file's.
    """

    columns: Callable[[Table], Sequence[int]] = lambda table: range(len(table.names))
    fits: Callable[[int], bool] = lambda width: True
    dataset: str | None = None
    time_column: str | int | None = None


def several_runs(path: Path, runs: Sequence[str], example: str) -> InputError:
    return InputError(
        f"{path}: it holds {len(runs)} data sets that could be the recording: {listed(runs, 20)}. "
        f'Choose one in the rig file, as in [recording] dataset = "{example}"'
    )
