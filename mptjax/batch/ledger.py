"""Which output belongs to which recording, and whether it is up to date. A hidden file beside each output tells."""

import contextlib
import hashlib
import json
from collections import Counter
from pathlib import Path
from typing import Any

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


def _state(recording: Path, output: Path, job: str) -> dict[str, Any]:
    written = output.stat()
    return {"recording": str(recording.resolve()), "job": job, "size": written.st_size, "modified": written.st_mtime_ns}


def finished_summary(recording: Path, output: Path, job: str) -> list[str] | None:
    """The summary of `output`, if it is untouched since this very `job` made it."""
    entry = _entry(output)
    return (
        entry.get("summary") if output.is_file() and _state(recording, output, job).items() <= entry.items() else None
    )


def record(recording: Path, output: Path, job: str, summary: list[str]) -> None:
    with atomically(entry_path(output)) as partial:
        partial.write_text(json.dumps(_state(recording, output, job) | {"summary": summary}), "utf-8")


def output_paths(recordings: list[Path], folder: Path, suffix: str) -> list[Path]:
    """`run1-track.csv` for `run1.csv`. A name that clashes, now or with an earlier batch, gains a folder or a hash."""
    sources = [recording.resolve() for recording in recordings]
    options = [
        [
            folder / f"{name}-track{suffix}"
            for name in (
                given.stem,
                f"{source.parent.name}-{given.stem}",
                f"{given.stem}-{hashlib.sha256(bytes(source)).hexdigest()[:10]}",
            )
        ]
        for given, source in zip(recordings, sources, strict=True)
    ]
    uses, inputs = Counter(path.name.casefold() for paths in options for path in paths), set(sources)
    chosen = []
    for source, paths in zip(sources, options, strict=True):
        owners = {path: _entry(path).get("recording") for path in paths if path.resolve() not in inputs}
        mine = [path for path, owner in owners.items() if owner == str(source)]
        free = [path for path, owner in owners.items() if owner is None and uses[path.name.casefold()] == 1]
        chosen.append((mine + free + paths[-1:])[0])
    return chosen
