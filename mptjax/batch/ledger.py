"""Which output belongs to which recording, and whether it is up to date. A hidden file beside each output tells."""

import contextlib
import hashlib
import json
import os
from collections import Counter
from pathlib import Path
from typing import Any

from mptjax._core.version import VERSION
from mptjax.io.atomic import atomically


def digest(path: Path | str) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def entry_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.json")


def _entry(output: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(entry := json.loads(entry_path(output).read_text("utf-8")), dict):
            return entry
    return {}


def _state(recording: Path, written: os.stat_result, job: str) -> dict[str, Any]:
    """The version is that of the process that does the work, which on a cluster is not the client."""
    state = {"recording": str(recording.resolve()), "job": job, "version": VERSION}
    return state | {"size": written.st_size, "modified": written.st_mtime_ns}


def belongs_to(recording: Path, output: Path) -> bool:
    return _entry(output).get("recording") == str(recording.resolve())


def finished_summary(recording: Path, output: Path, job: str) -> list[str] | None:
    """The summary of `output`, if it is untouched since this very `job` made it."""
    entry = _entry(output)
    is_current = output.is_file() and _state(recording, output.stat(), job).items() <= entry.items()
    return entry.get("summary") if is_current else None


def record(recording: Path, output: Path, written: os.stat_result, job: str, summary: list[str]) -> None:
    with atomically(entry_path(output)) as partial:
        partial.write_text(json.dumps(_state(recording, written, job) | {"summary": summary}), "utf-8")


def output_paths(recordings: list[Path], folder: Path, suffix: str) -> list[Path]:
    """`run1-track.csv` for `run1.csv`. A name that clashes, now or with an earlier batch, gains a folder or a hash."""
    sources = [recording.resolve() for recording in recordings]
    stems = [Path(path.stem).stem if path.suffix.lower() == ".gz" else path.stem for path in recordings]
    options = [
        [
            folder / f"{name}-track{suffix}"
            for name in (
                stem,
                f"{source.parent.name}-{stem}",
                f"{stem}-{hashlib.sha256(bytes(source)).hexdigest()[:10]}",
            )
        ]
        for stem, source in zip(stems, sources, strict=True)
    ]
    uses, inputs = Counter(path.name.casefold() for paths in options for path in paths), set(sources)
    chosen = []
    for source, paths in zip(sources, options, strict=True):
        owners = {path: _entry(path).get("recording") for path in paths if path.resolve() not in inputs}
        mine = [path for path, owner in owners.items() if owner == str(source)]
        free = [path for path, owner in owners.items() if owner is None and uses[path.name.casefold()] == 1]
        chosen.append((mine + free + paths[-1:])[0])
    return chosen
