"""The folder in which compiled code is kept between runs.

It is JAX's own cache, so JAX's settings choose the folder and turn it off.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from mptjax._core.backend import setting

FOLDER, LEAST_TIME = "jax_compilation_cache_dir", "jax_persistent_cache_min_compile_time_secs"
KEPT_DAYS = 60
"""The age at which an entry leaves mptjax's own folder. Each release and each rig adds some megabytes."""

_lock = threading.Lock()
_compiling: list[dict[str, Any]] = []
"""The user's own settings, once for each compilation that is under way."""


@contextlib.contextmanager
def caching() -> Iterator[Path | None]:
    """Keep all that is compiled within, in the folder that this gives. JAX's settings are put back afterwards."""
    with _lock:
        before = _compiling[0] if _compiling else {name: setting(name) for name in (FOLDER, LEAST_TIME)}
        folder = _usable(before[FOLDER]) if setting("jax_enable_compilation_cache") else None
        if not _compiling and folder:
            jax.config.update(FOLDER, folder)
            jax.config.update(LEAST_TIME, 0.0)
            _quieten(True)
        _compiling.append(before)
    try:
        yield Path(folder) if folder and "://" not in folder else None
    finally:
        with _lock:
            _compiling.pop()
            if not _compiling:
                for name, value in before.items():
                    jax.config.update(name, value)
                _quieten(False)
                if not before[FOLDER]:
                    compilation_cache.reset_cache()


def _quieten(quiet: bool) -> None:
    """jaxlib 0.10 logs a risk of SIGILL for each cached kernel that it loads, wrongly (jax-ml/jax#38445).

    Its logs have no finer switch than their level. Real failures are exceptions.
    """
    if jax.__version_info__ < (0, 11):
        from jaxlib import utils

        utils.absl_set_min_log_level(3 if quiet else int(os.environ.get("TF_CPP_MIN_LOG_LEVEL", "1")))


@functools.cache
def _usable(chosen: str | None) -> str | None:
    """The folder that the user has `chosen` or else mptjax's own, made fit for use."""
    folder = chosen
    with contextlib.suppress(OSError):  # a read-only home only costs time
        if not chosen and os.access(own := platformdirs.user_cache_dir("mptjax", ensure_exists=True), os.W_OK):
            folder = own
        if folder:
            _tidy(Path(folder), 0 if chosen else time.time() - KEPT_DAYS * 86400)
    return folder


def _tidy(folder: Path, oldest: float) -> None:
    """JAX warns of an entry that it cannot read, but never writes it again. Each new or changed one is checked once."""
    from jax._src.compilation_cache import decompress_executable

    def is_intact(content: bytes) -> bool:
        try:
            return bool(decompress_executable(content))
        except Exception:  # zlib's or zstandard's, whichever JAX uses
            return False

    stamp, marker = folder / "mptjax-checked", folder / f"mptjax-checking-{os.getpid()}"
    checked = stamp.stat().st_mtime_ns if stamp.exists() else 0
    marker.touch()  # its time is by the file system's clock, and from before the search
    for entry in folder.iterdir():
        with contextlib.suppress(OSError):  # another run has removed it
            state = entry.stat()
            changed = entry.name.endswith("-cache") and max(state.st_mtime_ns, state.st_ctime_ns) >= checked
            if state.st_mtime < oldest or (changed and not is_intact(entry.read_bytes())):
                entry.unlink()
    marker.replace(stamp)
