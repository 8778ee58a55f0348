"""A text file, plain or gzipped and in any usual encoding, as blocks of whole lines in UTF-8."""

import codecs
import contextlib
import gzip
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from mptjax._core.errors import InputError
from mptjax.io import limits
from mptjax.io.table import reading

_GUESS_BYTES = 1 << 16
_SMALL_BYTES = 1 << 20
"""A file up to this size is read once, and not for each look at it."""

Blocks = Callable[[int], Iterator[tuple[bytes, float]]]
"""Gives whole lines of about so many bytes, each time with the share of the file read."""


def encoding_of(content: bytes) -> str:
    """That of a byte-order mark, as UTF-16 has, or else the first of these that fits."""
    if content.isascii():  # as most files are, which spares them a tenth of a second's import
        return "utf-8"
    from bs4 import UnicodeDammit

    return UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"]).original_encoding or "utf-8"


def file_blocks(path: Path) -> Blocks:
    size, packed = path.stat().st_size, path.suffix.lower() == ".gz"
    content = path.read_bytes() if size <= _SMALL_BYTES else None

    @contextlib.contextmanager
    def opened() -> Iterator[tuple[IO[bytes], IO[bytes]]]:
        with (
            path.open("rb") if content is None else io.BytesIO(content) as raw,
            reading(path, "gzip" if packed else "text"),
        ):
            yield raw, gzip.GzipFile(fileobj=raw) if packed else raw  # type: ignore[misc]

    with opened() as (_, file):
        head = file.read(_GUESS_BYTES)
    # An even length that ends at a line's end cuts no character, in any of the encodings.
    whole = (head.rfind(b"\n") + 1) & ~1 if len(head) == _GUESS_BYTES else 0
    encoding = encoding_of(head[: whole or None])

    def blocks(length: int) -> Iterator[tuple[bytes, float]]:
        with opened() as (raw, file):
            text = None if encoding == "utf-8" else io.TextIOWrapper(file, encoding, "replace", newline="")
            done = 0
            for block in whole_lines(path, lambda: file.read(length) if text is None else text.read(length).encode()):
                if (done := done + len(block)) > max(limits.ANY_RATIO_BYTES, limits.MAX_RATIO * raw.tell()):
                    raise InputError(f"{path}: it unpacks to more than {limits.MAX_RATIO} times its size; unpack it")
                yield block.removeprefix(codecs.BOM_UTF8), raw.tell() / size

    return blocks


def memory_blocks(path: Path, content: bytes) -> Blocks:
    def blocks(length: int) -> Iterator[tuple[bytes, float]]:
        file = io.BytesIO(content)
        return ((block, file.tell() / len(content)) for block in whole_lines(path, lambda: file.read(length)))

    return blocks


def whole_lines(path: Path, read: Callable[[], bytes]) -> Iterator[bytes]:
    """A last line with no ending comes alone, since it may have been cut short."""
    rest = b""
    while block := read():
        if b"\n" not in block:
            rest, block = b"", (rest + block).replace(b"\r", b"\n")
        end = block.rfind(b"\n") + 1
        if max(len(rest) + block.find(b"\n"), len(block) - end) > limits.MAX_LINE_BYTES:
            raise InputError(f"{path}: a line is longer than the limit of {limits.MAX_LINE_BYTES >> 20} MB")
        if end:
            yield rest + memoryview(block)[:end] if rest else block[:end]
        rest = block[end:]
    yield rest
