"""`track_files`: a batch of recordings, in this process or on a Dask cluster."""

import hashlib
import itertools
import stat
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax

from mptjax._core.errors import InputError
from mptjax._runtime.progress import progress_bar
from mptjax._runtime.threads import cores, with_this_threads_settings
from mptjax.batch import ledger
from mptjax.batch.stream import Settings, tracked
from mptjax.io.atomic import PathLike, existing, remove_partials
from mptjax.io.formats import open_table
from mptjax.io.rig_writer import rig_text
from mptjax.io.writer import check_format
from mptjax.rig.rig import Rig

SMALL_BYTES = 8_000_000
"""Files below this size cannot keep every core busy alone, so several are solved at once."""
AT_ONCE = 5
"""How many for each core: enough to fill the smoother's blocks. Beyond four cores, Python's own lock sets the pace."""


class Outcome(NamedTuple):
    """What became of a recording: `state` is "tracked", "skipped" or "failed", and `lines` the summary or the error."""

    recording: Path
    output: Path
    state: str
    lines: list[str]


class _Job(NamedTuple):
    recording: Path
    output: Path
    rig: Rig
    settings: Settings
    x64: bool
    setup: str
    force: bool


def track_files(
    recordings: Iterable[PathLike],
    rig: Rig,
    folder: PathLike,
    settings: Settings = Settings(),
    *,
    format: str = "csv",
    client: Any = None,
    progress: bool = False,
    report: Callable[[Outcome], None] | None = None,
    force: bool = False,
) -> list[Outcome]:
    """Track each recording into `folder`. A bad file is reported in its outcome, and the rest go on.

    An output is skipped if it is finished and its recording, rig and settings are unchanged. With a
    `dask.distributed` `client`, the workers do the work; they must see the files under the same paths.
    `report` is called with each outcome while the batch goes on. `force` is that of `track_file`.
    """
    settings.check()
    suffix, folder = check_format(f"track.{format}"), Path(folder).absolute()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: with several recordings the output is a folder, but this is a file")
    sources = list({Path(path).resolve(): Path(path).absolute() for path in recordings}.values())
    weights = settings.weights and ledger.digest(settings.weights)
    x64 = jax.config.read("jax_enable_x64")
    setup = repr((rig_text(rig), settings._replace(weights=weights), x64))
    settings = settings._replace(weights=settings.weights and str(Path(settings.weights).absolute()))
    jobs = [
        _Job(*paths, rig, settings, x64, setup, force)
        for paths in zip(sources, ledger.output_paths(sources, folder, suffix), strict=True)
    ]
    outcomes, outputs = {}, [path for job in jobs for path in (job.output, ledger.entry_path(job.output))]
    remove_partials(outputs)
    with progress_bar("Tracking", progress) as show:
        for outcome in _here(jobs) if client is None else _on_cluster(client, jobs):
            outcomes[outcome.recording] = outcome
            show(len(outcomes) / len(jobs), outcome.recording.name)
            if report is not None:
                report(outcome)
    remove_partials(outputs)  # of workers that died
    return [outcomes[source] for source in sources]


def _attempt(job: _Job) -> Outcome:
    try:
        key = hashlib.sha256((ledger.digest(existing(job.recording)) + job.setup).encode()).hexdigest()
        if (lines := ledger.finished_summary(job.recording, job.output, key)) is not None:
            return Outcome(job.recording, job.output, "skipped", lines)
        summary, written = tracked(
            job.recording, job.rig, job.output, job.settings, None, job.force or _is_damaged(job)
        )
        ledger.record(job.recording, job.output, written, key, lines := summary.lines())
        return Outcome(job.recording, job.output, "tracked", lines)
    except Exception as error:  # whatever one file does, the others must finish
        return _failure(job, error)


def _is_damaged(job: _Job) -> bool:
    """Whether the output is this recording's own, unprotected, and no longer a table of any kind."""
    if not (job.output.is_file() and job.output.stat().st_mode & stat.S_IWUSR):
        return False
    try:
        return ledger.belongs_to(job.recording, job.output) and not open_table(job.output)
    except InputError:
        return True


def _failure(job: _Job, error: BaseException) -> Outcome:
    cause = str(error) if isinstance(error, InputError) else f"{job.recording}: {type(error).__name__}: {error}"
    return Outcome(job.recording, job.output, "failed", [cause])


def _here(jobs: list[_Job]) -> Iterator[Outcome]:
    for small, group in itertools.groupby(jobs, _is_small):
        if not small:
            yield from map(_attempt, group)
            continue
        with ThreadPoolExecutor(AT_ONCE * min(cores(), 4)) as pool:
            yield from pool.map(with_this_threads_settings(_attempt), group)


def _is_small(job: _Job) -> bool:
    return not job.recording.is_file() or job.recording.stat().st_size < SMALL_BYTES


def _attempt_on_worker(job: _Job) -> Outcome:
    with jax.enable_x64(job.x64):  # another machine has its own setting
        return _attempt(job)


def _on_cluster(client: Any, jobs: list[_Job]) -> Iterator[Outcome]:
    from distributed import as_completed

    # Dask reruns the task of a worker that dies.
    futures = {client.submit(_attempt_on_worker, job, pure=False): job for job in jobs}
    for future in as_completed(futures, loop=client.loop):
        try:
            yield future.result()
        except Exception as error:  # the workers kept dying, or the scheduler is gone
            yield _failure(futures[future], error)


def connect(scheduler: str) -> Any:
    """A client of the Dask scheduler at this address."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError('--scheduler needs the cluster extra: pip install "dask[distributed]"') from None
    try:
        return Client(scheduler, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach the scheduler at {scheduler}: {error}") from None
