"""Which arrays of a file are the recording.

A run is a group whose columns have the wanted names, or a matrix of the wanted width. A file may hold several.
"""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mptjax._core.errors import InputError
from mptjax.io.clock import Clock, is_clock, may_be_temperature
from mptjax.io.columns import key
from mptjax.io.labels import Label
from mptjax.io.request import Request, several_runs
from mptjax.io.table import Table, listed
from mptjax.io.tree import Array, Column, Place, Source, Tree, is_vector


class Run(NamedTuple):
    """The `columns` of the group or matrix at `place`, of which those at `wanted` were asked for.

    An `ordered` run is one table, which stands in the group above its `place`.
    """

    place: Place
    columns: list[Column]
    wanted: Sequence[int]
    ordered: bool

    @property
    def group(self) -> Place:
        return self.place[:-1] if self.ordered else self.place

    @property
    def first(self) -> Column:
        return self.columns[self.wanted[0]]

    @property
    def name(self) -> str:
        return "/".join(self.place) or "/"

    def __str__(self) -> str:
        return f"{self.name} ({self.first.frames:,} frames)"


def open_run(tree: Tree, request: Request) -> Table:
    """The table of the file's one run, or of the one that the request names."""
    if "rig" in tree.metadata:  # mptjax wrote it, in its own layout
        own = [array.shape[-1] for array in tree.arrays if array.place == ("readings",)]
        request = request._replace(dataset=None, time_column=None)
        request = request._replace(fits=lambda width: width in own) if own else request
    columns, unnamed, ordered = tree.vectors(), [], set(tree.ordered)
    clocks = [column for column in columns if column.frames > 1 and is_clock(column.label, request.time_column)]
    for matrix in (array for array in tree.arrays if not is_vector(array)):
        if _is_table(matrix) and (stored := tree.stored_names(matrix)):
            columns += tree.columns_of(matrix, *stored)
            ordered.add(matrix.place)
            continue
        unnamed.append(matrix)
        if len(matrix.shape) == 2 and matrix.shape.count(3) == 1:
            columns += tree.columns_of(matrix, matrix.shape[0] == 3, "xyz")
    runs = _named_runs(tree, columns, ordered, request)
    taken = {run.columns[i].place[:-1] for run in runs for i in run.wanted}
    for matrix in unnamed:
        across = _lies_across(tree, matrix, clocks, request)
        if matrix.place not in taken and _is_table(matrix) and request.fits(_width(matrix, across)):
            runs.append(_matrix_run(tree, matrix, across))

    order = {array.place: i for i, array in enumerate(tree.arrays)}
    runs.sort(key=lambda run: order.get(run.first.place, order.get(run.first.place[:-1], 0)))

    within = _dataset(tree, request.dataset, runs)
    if not (candidates := [run for run in runs if _under(run.place, within)]):
        inside = [matrix for matrix in unnamed if _under(matrix.place, within)]
        raise _no_run(tree, request, [column for column in columns if _under(column.place, within)], inside, clocks)
    run = _chosen(tree, candidates, within, clocks)
    table = _table(tree, run, [other for other in runs if other is not run], columns, request)
    if others := [str(other) for other in candidates if other.group != run.group and other.first.frames > 1]:
        table.note(f"{tree.path}: read {run}, and left {listed(others)}; [recording] dataset in the rig file chooses")
    return table


def _under(place: Place, group: Place) -> bool:
    return place[: len(group)] == group


def _named_runs(tree: Tree, columns: list[Column], ordered: set[Place], request: Request) -> list[Run]:
    """The smallest groups that have the wanted columns."""
    members: dict[Place, list[Column]] = {}
    for column in columns:
        for depth in range(len(column.place)):
            members.setdefault(column.place[:depth], []).append(column)
    runs: list[Run] = []
    taken: set[Place] = set()
    for group in sorted(members, key=len, reverse=True):
        free = [column for column in members[group] if column.place not in taken]
        free = [column for column in free if column.frames > 1] or free  # single values beside columns are settings
        direct = [column for column in free if column.place[:-1] == group]
        for found in filter(None, [direct] + [free] * (len(free) > len(direct))):
            with contextlib.suppress(InputError):
                is_ordered = group in ordered and found is direct
                runs.append(Run(group, found, request.columns(tree.table(found, len(found) * is_ordered)), is_ordered))
                taken |= {column.place for column in found}
                break
    return runs


def _is_table(matrix: Array) -> bool:
    """(frames, channels) either way round, or (frames, sensors, 3) where that can be told from (frames, 3, sensors)."""
    return len(matrix.shape) == 2 or (len(matrix.shape) == 3 and matrix.shape[1] != matrix.shape[2] == 3)


def _width(matrix: Array, across: bool) -> int:
    return matrix.shape[0] if across else math.prod(matrix.shape[1:])


def _lies_across(tree: Tree, matrix: Array, clocks: list[Column], request: Request) -> bool:
    """Whether frames run along the second axis: by the width that fits, or else the clock's length, or the shape."""
    if len(matrix.shape) != 2:
        return False
    lengths, rows, columns = {clock.frames for clock in clocks}, *matrix.shape
    for upright, across in ((request.fits(columns), request.fits(rows)), (rows in lengths, columns in lengths)):
        if upright != across:
            return across
    return columns > rows if request.fits(rows) and abs(columns - rows) > 1 else tree.transposed


def _matrix_run(tree: Tree, matrix: Array, across: bool) -> Run:
    columns = tree.columns_of(matrix, across)
    return Run(matrix.place, columns, range(len(columns)), True)


def _dataset(tree: Tree, dataset: str | None, runs: list[Run]) -> Place:
    """The place that `dataset` names, with slashes or as MATLAB writes it: run(2).B."""

    def parts(name: str) -> list[str]:
        return re.findall(r"[^/.(){}]+", name.casefold())

    if not (wanted := parts(dataset or "")):
        return ()
    places = {array.place[: depth + 1] for array in tree.arrays for depth in range(len(array.place))}
    if found := [place for place in places if parts("/".join(place)) == wanted]:
        return min(found, key=lambda place: "/".join(place) != dataset)
    options = listed([run.name for run in runs], 20) if runs else _contents(tree)
    raise InputError(f"{tree.path}: it has no data set {dataset!r}; set [recording] dataset to one of {options}")


def _chosen(tree: Tree, runs: list[Run], within: Place, clocks: list[Column]) -> Run:
    def is_timed(run: Run) -> bool:
        return any(c.frames == run.first.frames and _under(run.place, c.place[:-1]) for c in clocks)

    def is_likely(run: Run) -> bool:
        """Not a row of settings, a square of coefficients, or a matrix that belies the clock beside it."""
        frames, belies = run.first.frames, not is_timed(run) and any(c.place[:-1] == run.group for c in clocks)
        return frames > 1 and (run.first.named or is_timed(run) or not (belies or frames == len(run.columns)))

    def rank(run: Run) -> int:
        return 0 if not run.first.named and key(run.place[-1]) == "readings" else 2 if run.ordered else 1

    runs = [run for run in runs if run.place == within and within] or list(filter(is_likely, runs)) or runs
    best: dict[Place, int] = {}
    for run in runs:
        best[run.group] = min(best.get(run.group, 2), rank(run))
    runs = [run for run in runs if rank(run) == best[run.group]]
    top = [run for run in runs if run.group == within]
    if len(top) == 1 and (is_timed(top[0]) or top[0].first.named or not any(map(is_timed, runs))):
        return top[0]
    if len(runs) > 1:
        raise several_runs(tree.path, [str(run) for run in runs], runs[0].name)
    return runs[0]


def _no_run(
    tree: Tree, request: Request, columns: list[Column], matrices: list[Array], clocks: list[Column]
) -> InputError:
    """Why the likeliest table will not do, and what the file holds."""
    cause = (
        f"{tree.path}: it holds no table; save `times` and `readings` (frames, channels), or an array for each column"
    )
    largest = max(matrices, key=lambda matrix: math.prod(matrix.shape), default=None)
    try:
        if largest is not None and math.prod(largest.shape) >= sum(column.frames for column in columns):
            if not _is_table(largest):
                raise InputError(
                    f"{tree.path}: {'/'.join(largest.place)} must have shape (frames, channels); "
                    "reshape it so that each sensor's x, y and z stand together"
                )
            columns = tree.columns_of(largest, _lies_across(tree, largest, clocks, request))
        elif columns:
            frames = Counter(column.frames for column in columns).most_common(1)[0][0]
            columns = sorted(columns, key=lambda column: column.frames != frames)
        if columns:
            request.columns(tree.table(columns, 0 if columns[0].named else len(columns)))
    except InputError as error:
        cause = str(error)
    return InputError(f"{cause}. The file holds {_contents(tree)}")


def _contents(tree: Tree) -> str:
    arrays = sorted(tree.arrays, key=lambda array: -math.prod(array.shape))
    shapes = [f"{'/'.join(array.place)} ({' × '.join(f'{size:,}' for size in array.shape)})" for array in arrays]
    return listed(tree.unread + shapes, 12) or "no arrays"


def _table(tree: Tree, run: Run, others: list[Run], columns: list[Column], request: Request) -> Table:
    """The run's columns, with the nearest clock and the file's other columns of their length."""
    wanted, frames = [run.columns[i] for i in run.wanted], run.first.frames
    for column in wanted:
        if column.frames != frames:
            short, long = sorted((column, run.first), key=lambda column: column.frames)
            raise InputError(
                f"{tree.path}: {'/'.join(short.place)} has {short.frames:,} values, but other columns have "
                f"{long.frames:,}; cut them to one length"
            )
    own = [column for column in run.columns if column.frames == frames]
    names, places = {key(column.place[-1]) for column in own}, {column.place for column in run.columns}
    foreign = {column.place for other in others for column in other.columns if not _under(run.place, other.place)}
    groups = {other.group for other in others if not _under(run.place, other.group)}
    outside = [c for c in columns if c.place not in places | foreign and c.place[:-1] not in groups]
    everything = own + [c for c in outside if c.frames == frames and key(c.place[-1]) not in names]

    def distance(column: Column) -> int:
        return len(run.first.place) - len(column.place) if _under(run.first.place, column.place[:-1]) else 99

    clocks = sorted((c for c in everything if is_clock(c.label, request.time_column)), key=distance)
    waveform = _waveform(tree, wanted)
    sure = [c for c in clocks if request.time_column or c.label.unit or not may_be_temperature(c.label)]
    clocks = sure if sure or waveform else clocks
    # LabVIEW gives a step of 1 to a waveform that has no clock.
    if waveform and (not clocks or (distance(clocks[0]) and run.first.attributes["wfincrement"][0] != 1)):
        clocks.insert(0, waveform)
        everything.append(waveform)
    beside = (c for c in run.columns + outside if c.place[:-1] == run.group and is_clock(c.label, request.time_column))
    if not clocks and (wrong := next((c for c in beside if c.frames > 1), None)):
        raise InputError(
            f"{tree.path}: there are {wrong.frames:,} times but {frames:,} frames in {run.name}; cut them to one length"
        )
    spare = {c.place for c in clocks if c.place[:-1] != clocks[0].place[:-1]}
    # The unit of time may be stated on the readings.
    everything = [
        column._replace(label=column.label._replace(time_unit=column.label.time_unit or run.first.label.time_unit))
        for column in everything
        if column.place not in spare
    ]
    table = tree.table(everything, len(own) * run.ordered)
    holders = {column.place[:depth] for column in wanted for depth in range(len(run.place) + 1, len(column.place))}
    if rivals := [c for c in clocks if c.place in spare and c.place[:-1] in holders]:
        _compare_clocks(tree.table([clocks[0], *rivals], 0), table)
    return table


def _waveform(tree: Tree, wanted: list[Column]) -> Column | None:
    """The clock that LabVIEW keeps as the start and the step of each channel."""
    timed = [column for column in wanted if isinstance(column.attributes.get("wfincrement"), np.ndarray)]
    if not timed:
        return None
    spacings = [(c.attributes["wfincrement"][0], c.attributes.get("wfxunitstring") or "s") for c in timed]
    step, unit = spacings[0]
    for column, (other, other_unit) in zip(timed, spacings, strict=True):
        if other_unit != unit or not np.isclose(other, step, rtol=1e-9, atol=0):
            raise InputError(
                f"{tree.path}: {'/'.join(timed[0].place)} is sampled every {step:g} {unit}, but "
                f"{'/'.join(column.place)} every {other:g} {other_unit}; resample the sensors to one rate"
            )
    start = timed[0].attributes.get("wfstartoffset", [0.0])[0]
    source = Source(lambda rows: start + step * np.arange(rows.start, rows.stop))
    return Column((*timed[0].place, "wf_increment"), timed[0].frames, source, Label(unit, aliases=("t",)), {})


def _compare_clocks(clocks: Table, table: Table) -> None:
    """Note a sensor whose own times are not those of the first."""
    sample = clocks.sample(range(len(clocks.names)))
    times = [Clock(clocks, column, None).seconds(sample) for column in sample.columns]
    step = np.ptp(times[0]) / max(len(times[0]) - 1, 1)
    for name, other in zip(clocks.names[1:], times[1:], strict=True):
        if (gap := abs(other - times[0]).max()) > step / 2:
            table.note(
                f"{table.path}: {name} is up to {gap:.3g} s from {clocks.names[0]}, which times every frame; "
                "a steady lag is the sensor's delay_ms"
            )
            return
