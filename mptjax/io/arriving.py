"""A recording that is still being made: its lines are sifted, and then read as a text file's are."""

import contextlib
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from mptjax._core.errors import InputError
from mptjax._core.parts import Part
from mptjax.io.lines import encoding_of, memory_blocks
from mptjax.io.recording import RecordingReader
from mptjax.io.text import open_text
from mptjax.rig.rig import Rig

ROWS, MOST_LINES = 6, 2000
"""The rows of numbers that show the layout, and the lines within which they must come."""

_NUMBER = re.compile(rb"(?<![\w.])\d")


def _shape(line: bytes) -> tuple[int, ...]:
    """What all rows of a table have in common, whatever separates their cells."""
    counts = tuple(map(line.count, b",;\t|"))
    return counts if any(counts) else (len(line.split()),)


class Frames:
    """Turns lines into frames. The first rows give the layout, and any line that does not suit it is `skipped`."""

    def __init__(self, name: str, rig: Rig, rate: float | None) -> None:
        self.name, self.rig, self.rate = Path(name), rig, rate
        self.reader: RecordingReader | None = None
        self.skipped, self._frames, self._held = 0, 0, list[bytes]()
        self._header, self._shape, self._rows = b"", tuple[int, ...](), list[bytes]()

    def part(self, text: bytes, last: bool = False) -> Part | None:
        """The frames in these lines, and in any that were held back to find the layout."""
        lines = [line for line in text.split(b"\n") if line.strip()]
        if self.reader is None:
            self._held += lines
            lines = self._begun(last)
        suited = np.array([_shape(line) == self._shape for line in lines], bool)
        # A garbled row still stands for a frame's time, and a message does not.
        timed = [fits or self._numbers(line) > 1 / 3 for fits, line in zip(suited, lines, strict=True)]
        numbers, self._frames = self._frames + np.cumsum(timed) - 1, self._frames + sum(timed)
        parts = self._read([line for line, fits in zip(lines, suited, strict=True) if fits], numbers[suited])
        self.skipped += len(lines) - sum(len(part.rows) for part in parts)
        return Part.joined(parts) if parts else None

    def _numbers(self, line: bytes) -> float:
        """How many it has for each of the rig's channels."""
        return len(_NUMBER.findall(line)) / self.rig.channels

    def _begun(self, last: bool) -> list[bytes]:
        """The lines from the first row on, once they show the layout."""
        held, channels = self._held, self.rig.channels
        rows = [index for index, line in enumerate(held) if self._numbers(line) > 1 / 2]
        if len(rows) < (1 if last else ROWS):
            if last or len(held) > MOST_LINES:
                start = f"; it begins {held[0][:60].decode(errors='replace')!r}" if held else ""
                raise InputError(f"{self.name}: no line has the readings of the rig's {channels} channels{start}")
            return []
        self._shape = Counter(_shape(held[index]) for index in rows[::-1]).most_common(1)[0][0]
        rows = [index for index in rows if _shape(held[index]) == self._shape]
        above = [line for line in held[: rows[0]] if _shape(line) == self._shape or line.startswith(b"#")]
        self._header = b"".join(line.decode(encoding_of(line), "replace").encode() + b"\n" for line in above)
        self._rows = [held[index] for index in rows[-ROWS:]]
        try:
            reader = RecordingReader(open_text(self.name, self._blocks), self.rig, self.rate)
        except InputError:
            if last or len(rows) > 3 * ROWS:  # or it may only have been a garbled row
                raise
            return []
        if not reader.timed:
            raise InputError(f"{self.name}: it has no time column; add one named t_s, or give the rate with --rate HZ")
        if reader.long_form is not None:
            raise InputError(f"{self.name}: it has a line for each sensor, but a live frame must be one line")
        self.reader, self.skipped, self._held = reader, rows[0] - len(above), []
        return held[rows[0] :]

    def _blocks(self, length: int) -> Iterator[tuple[bytes, float]]:
        """The table that the reader sees: the header, and the rows at hand."""
        text = self._header.removeprefix(b"\xef\xbb\xbf") + b"\n".join([*self._rows, b""])
        return memory_blocks(self.name, text)(length)

    def _read(self, rows: list[bytes], numbers: np.ndarray) -> list[Part]:
        """Halving finds the rows that the reader refuses."""
        if not rows or self.reader is None:
            return []
        self._rows, half = rows, len(rows) // 2
        with contextlib.suppress(InputError):
            if len((part := Part.joined(list(self.reader.parts()))).rows) == len(rows):
                return [part._replace(times=part.times if self.rate is None else numbers / self.rate, rows=numbers + 1)]
        return self._read(rows[:half], numbers[:half]) + self._read(rows[half:], numbers[half:]) if half else []
