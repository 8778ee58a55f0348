"""Outputs that appear whole or not at all, and never replace an input."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator
from pathlib import Path

from mptjax._core.errors import InputError

PathLike = str | os.PathLike[str]


def check_output(path: PathLike, inputs: Iterable[PathLike | None] = ()) -> None:
    """Refuse, before any work is done, an output that is a folder, cannot be made, or is one of the `inputs`."""
    target = Path(path)
    if target.is_dir():
        raise InputError(f"{target}: this is a folder; name a file to write")
    if target.exists() and not target.is_file():
        raise InputError(f"{target}: this is not an ordinary file, so it cannot be replaced")
    if not (parent := next(folder for folder in target.absolute().parents if folder.exists())).is_dir():
        raise InputError(f"{target}: cannot be written, because {parent} is not a folder")
    for source in inputs:
        if source is not None and target.exists() and Path(source).exists() and target.samefile(source):
            raise InputError(f"{target}: this is also an input, and would be overwritten; choose another output")


@contextlib.contextmanager
def atomically(path: PathLike) -> Iterator[Path]:
    """A hidden file to write, which takes the name `path` only once the block has finished."""
    check_output(path)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        yield partial
        with partial.open("rb+") as written:
            os.fsync(written.fileno())
        partial.replace(target)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def remove_partials(paths: Iterable[PathLike]) -> None:
    """Delete what killed runs left behind on their way to these `paths`."""
    targets = {Path(path).resolve() for path in paths}
    for folder in {target.parent for target in targets}:
        for partial in folder.glob(".*.????????.partial"):
            if folder / partial.name[1:].rsplit(".", 2)[0] in targets:
                partial.unlink(missing_ok=True)


def existing(path: PathLike) -> Path:
    """`path`, which must be a file with something in it."""
    source = Path(path)
    if not source.is_file():
        raise InputError(f"{source}: {'this is a folder, not a file' if source.is_dir() else 'no such file'}")
    if not source.stat().st_size:
        raise InputError(f"{source}: the file is empty")
    return source
