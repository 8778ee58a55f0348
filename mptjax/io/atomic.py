"""Outputs that appear whole or not at all, and never replace an input."""

import contextlib
import os
import secrets
import stat
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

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
    """A hidden file to write. Once the block has finished it takes the name `path`, and any old file's mode."""
    check_output(path)
    target = Path(path).resolve()
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        with _claimed(partial) as claim:
            _copy_access(target, partial, stat.S_IRUSR | stat.S_IWUSR)  # a private file is private from the start
            yield partial
            os.fsync(claim.fileno())
            _copy_access(target, partial, 0)
            if sys.platform == "win32":  # which cannot rename an open file
                claim.close()
            partial.replace(target)
    except OSError as error:
        if error.filename not in (None, str(partial)):
            raise
        raise InputError(f"{path}: cannot be written: {error.strerror or error}") from None
    finally:
        partial.unlink(missing_ok=True)


def _copy_access(target: Path, partial: Path, extra: int) -> None:
    with contextlib.suppress(OSError):  # there is no target, or its file system has no modes
        old = target.stat()
        partial.chmod(stat.S_IMODE(old.st_mode) | extra)
        if sys.platform != "win32":
            os.chown(partial, -1, old.st_gid)


def _lock(file: IO[bytes], wait: bool) -> None:
    """A lock that ends with the process. Windows needs none, since it will not delete an open file."""
    if sys.platform != "win32":
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))


def _claimed(partial: Path) -> IO[bytes]:
    """The new file, which `remove_partials` leaves alone while it is open."""
    while True:
        file = partial.open("wb")
        with contextlib.suppress(OSError):  # on a file system with no locks, no partial is removed
            _lock(file, wait=True)
        if partial.exists():  # it was not removed before the lock took hold
            return file
        file.close()


def remove_partials(paths: Iterable[PathLike]) -> None:
    """Delete what killed runs left behind on their way to these `paths`, but not what a live run is writing."""
    targets = {Path(path).resolve() for path in paths}
    for folder in {target.parent for target in targets}:
        for partial in folder.glob(".*.????????.partial"):
            if folder / partial.name[1:].rsplit(".", 2)[0] in targets:
                with contextlib.suppress(OSError), partial.open("rb+") as file:
                    _lock(file, wait=False)
                    if sys.platform == "win32":
                        file.close()
                    partial.unlink()


def existing(path: PathLike) -> Path:
    """`path`, which must be a file with something in it."""
    source = Path(path)
    if not source.is_file():
        raise InputError(f"{source}: {'this is a folder, not a file' if source.is_dir() else 'no such file'}")
    if not source.stat().st_size:
        raise InputError(f"{source}: the file is empty")
    return source
