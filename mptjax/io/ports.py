"""Lines as they arrive from a pipe or a serial port."""

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mptjax._core.errors import InputError
from mptjax.io.limits import MAX_LINE_BYTES

READ_BYTES, WAITING = 1 << 16, 256
"""The most bytes of one read, and the most reads that may wait. Beyond that, a pipe's writer has to."""
AT_ONCE = 1 << 19
"""The bytes that are taken on at a time, when many have waited."""
PAUSE, PATIENCE = 0.01, 0.1
"""The seconds for which a trickle is left to gather, and after which nothing is passed on too."""

Read = Callable[[], bytes]
"""Waits for the next bytes, and gives none at the end."""


class Arrival(NamedTuple):
    """Whole lines, and the `time.monotonic` at which the first came."""

    lines: bytes
    since: float


def standard_input() -> Read:
    return lambda: os.read(sys.stdin.fileno(), READ_BYTES)


def serial_port(device: str, baud: int) -> Read:
    try:
        import serial
    except ImportError:
        raise InputError("--port needs the serial extra: pip install pyserial") from None
    try:
        port = serial.Serial(device, baud)
    except (OSError, ValueError) as error:
        raise InputError(f"{device}: cannot be opened: {error}") from None
    return lambda: port.read(max(1, min(port.in_waiting, READ_BYTES)))


class Lines:
    """Reads on a thread of its own, so that a port's small buffer never overflows while frames are worked on.

    `failure` is what ended the reading, if not its end. An unfinished last line is `cut`, and left out.
    """

    def __init__(self, read: Read) -> None:
        self.waiting: queue.Queue[Arrival | None] = queue.Queue(WAITING)
        self.failure: OSError | None = None
        self.cut = False
        threading.Thread(target=self._read, args=(read,), daemon=True).start()

    def _read(self, read: Read) -> None:
        rest = b""
        try:
            while block := read():
                whole, ending, rest = (rest + block).replace(b"\r", b"\n").rpartition(b"\n")
                rest = rest[-MAX_LINE_BYTES:]
                if ending:
                    self.waiting.put(Arrival(whole + ending, time.monotonic()))
        except OSError as error:
            self.failure = error
        self.cut = bool(rest.strip())
        self.waiting.put(None)

    def arrivals(self, stop: threading.Event) -> Iterator[Arrival]:
        """What has come each time, until the end or until told to `stop`."""
        ended = False
        while not ended:
            ended, found, size = stop.is_set(), list[Arrival](), 0
            with contextlib.suppress(queue.Empty):
                while len(found) < WAITING and (ended or size < AT_ONCE):
                    if (arrival := self.waiting.get(not found, PATIENCE)) is None:
                        ended = True
                        break
                    found.append(arrival)
                    size += len(arrival.lines)
            yield Arrival(b"".join(part.lines for part in found), found[0].since if found else time.monotonic())
            time.sleep(PAUSE * self.waiting.empty())
