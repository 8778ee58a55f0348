"""Tables whose columns have no names, and so go by position."""

import contextlib

import numpy as np

from mptjax._core.errors import InputError
from mptjax.io.columns import as_number
from mptjax.io.table import Table, as_text
from mptjax.rig.rig import Rig


def column_numbers(rig: Rig) -> list[int]:
    """The numbers that the rig gives for its channels' columns, if it gives one for each."""
    numbers = [as_number(given) for _, names in rig.conventions.columns for given in names]
    return [n for n in numbers if n is not None] if len(numbers) == rig.channels and None not in numbers else []


def reference_numbers(rig: Rig) -> list[int]:
    return [number for number in map(as_number, rig.conventions.reference or ()) if number is not None]


def is_unnamed(table: Table, rig: Rig) -> bool:
    return sum(not name for name in table.names) >= max(1, min(rig.channels, len(table.names) - 1))


def wrong_width(table: Table, rig: Rig, columns: int) -> InputError:
    return InputError(
        f"{table.path}: it has {columns} columns with no names, but the rig has {rig.channels} channels "
        "(a time column may come first); give each sensor's `columns` by number in the rig file"
    )


def by_position(table: Table, rig: Rig, clock: int | None) -> tuple[list[int], int | None]:
    """The channels' columns and the time's, which is `clock`, or else the first if there is one to spare."""
    taken = {clock, *(number - 1 for number in reference_numbers(rig))}
    columns = [i for i, name in enumerate(table.names) if not name and i not in taken]
    if len(columns) > rig.channels and table.ordered is None:  # a trailing separator makes an empty last column
        last = table.sample(columns[-1:]).columns[columns[-1]]
        columns = columns if any(as_text(last).to_pylist()) else columns[:-1]
    if len(columns) == rig.channels + 1 and clock is None:
        _check_time_is_first(table, columns[0], columns[-1])
        return columns[1:], columns[0]
    if len(columns) != rig.channels:
        raise wrong_width(table, rig, len(columns))
    return columns, clock


def _check_time_is_first(table: Table, first: int, last: int) -> None:
    """A time or a counter that comes last would otherwise move every channel by one column."""
    sample, steps = table.sample([first, last]), []
    with contextlib.suppress(InputError):  # a date is no reading
        steps = [np.diff(values[np.isfinite(values)]) for c in (first, last) for values in [table.numbers(sample, c)]]
    if not steps or min(map(len, steps)) < 3:
        return

    def is_even(step: np.ndarray) -> bool:
        return bool(np.median(step) > 0 and np.median(abs(step - np.median(step))) < 0.01 * np.median(step))

    if np.mean(steps[0] < 0) > 0.25 or (is_even(steps[1]) and (steps[1] > 0).all() and not is_even(steps[0])):
        raise InputError(
            f"{table.place(first)}: the table has no names and one column to spare, but this one does not rise as a "
            "time does; give each sensor's `columns` by number in the rig file"
        )
