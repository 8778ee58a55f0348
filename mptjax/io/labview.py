"""The header of a LabVIEW measurement file (.lvm), which is a text table."""

import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from mptjax._core.errors import InputError
from mptjax.io.dialect import Dialect, first_lines
from mptjax.io.table import Batch, Table

SIGNATURE = b"LabVIEW Measurement"


class Header(NamedTuple):
    """`spacing` is the first time and the step, for a file that leaves its X_Value column empty."""

    dialect: Dialect
    attributes: dict[str, Any]
    spacing: tuple[float, float] | None


def is_header(line: str, separator: str) -> bool:
    """Whether a line is from the header that LabVIEW can repeat for each segment."""
    return re.match(r"(?!nan|inf)[a-z*]", line.partition(separator)[0], re.IGNORECASE) is not None


def read_header(path: Path, head: bytes) -> Header:
    lines = [line.rstrip("\r") for line in first_lines(head, 1000)]
    separator = "," if lines[0][len(SIGNATURE) :].startswith(",") else "\t"
    at = next((n for n, line in enumerate(lines[:-1]) if line.startswith("X_Value") and lines[n + 1]), None)
    if at is None:
        raise InputError(f"{path}: this LabVIEW file has no row of names that begins X_Value, with data below it")
    stated = {cells[0]: cells for line in lines[:at] if (cells := line.split(separator))}
    names, first = lines[at].split(separator), lines[at + 1].split(separator)
    if names[-1] == "Comment" and len(first) < len(names):  # most rows leave it off
        names.pop()
    decimal = "," if separator != "," and "," in "".join(first[: len(names) - (names[-1] == "Comment")]) else "."

    def each(key: str) -> list[str]:
        return [*stated.get(key, [])[1:], *[""] * len(names)][: len(names) - 1]

    spacing = None
    if not first[0]:
        try:
            starts, steps = ({float(v.replace(",", ".")) for v in each(key) if v} for key in ("X0", "Delta_X"))
            (step,) = steps
        except ValueError:
            raise InputError(
                f"{path}: it has no times, and its channels do not share one Delta_X; save it with one X column"
            ) from None
        spacing = min(starts, default=0.0), step
    attributes = {"units": ["", *each("Y_Unit_Label")], "timeunit": each("X_Unit_Label")[0] or "s"}
    # With an X column for each channel, the first is the clock.
    names = ["time"] + [f"X_Value {i + 2}" if name == "X_Value" else name for i, name in enumerate(names[1:])]
    return Header(Dialect(separator, decimal, names, at + 1, at + 2, numeric=(0,), segments=True), attributes, spacing)


def timed(table: Table, header: Header) -> Table:
    """The table with its first column filled from the header's spacing, if the file leaves it empty."""
    if header.spacing is None:
        return table
    start, step = header.spacing

    def read(numbers: Sequence[int], others: Sequence[int], sample: bool) -> Iterator[Batch]:
        done = 0
        for batch in table.read(numbers, [*others, 1], sample):
            times, done = start + step * np.arange(done, done + len(batch.rows)), done + len(batch.rows)
            yield batch._replace(columns=batch.columns | {0: times})

    return dataclasses.replace(table, read=read)
