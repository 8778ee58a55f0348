"""Track while the experiment runs, from lines on the standard input or a serial port."""

import argparse
import contextlib
import signal
import threading
from collections.abc import Iterator
from pathlib import Path

from mptjax._core.errors import InputError
from mptjax.cli.options import add_force, add_magnets, add_recording_options, usable_rig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rig", required=True, type=Path, help="the rig file (TOML)")
    parser.add_argument("--port", metavar="DEVICE", help="a serial port, such as /dev/ttyACM0 or COM3")
    parser.add_argument("--baud", type=int, default=115200, help="the port's speed (115200)")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="TRACK", help="save the track, in any format of mptjax track"
    )
    parser.add_argument("--save", type=Path, metavar="RECORDING", help="save the readings, as a .csv or .tsv file")
    add_force(parser)
    add_magnets(parser)
    add_recording_options(parser)


def run(options: argparse.Namespace) -> None:
    from mptjax._core.checks import check_rate
    from mptjax.batch.live import Outputs, follow
    from mptjax.io.arriving import Frames
    from mptjax.io.ports import Lines, serial_port, standard_input
    from mptjax.live.tracker import Tracker
    from mptjax.report.screen import screen

    _check_outputs(options)
    if options.rate is not None:
        check_rate(options.rate)
    rig, outputs = usable_rig(options), Outputs(options.output, options.save)
    frames = Frames(options.port or "standard input", rig, options.rate)
    lines = Lines(serial_port(options.port, options.baud) if options.port else standard_input())
    with _interruptible() as stop, screen(rig) as show:
        done = follow(lines, frames, Tracker(rig), outputs, show, stop)
    written = " and ".join(str(path) for path in outputs if path and done.frames)
    report = [
        f"frames: {done.frames:,}, of which {done.ok:,} ok",
        "flags: " + (", ".join(f"{count:,} {name}" for name, count in done.flags.items()) or "none"),
        f"lines skipped: {done.skipped:,}",
        *(f"fault: {fault}" for fault in done.faults),
        *(f"note: {note}" for note in (frames.reader.table.notes if frames.reader else ())),
    ]
    print(f"Wrote {written}" if written else "Ended", *report, sep="\n  ")
    if lines.failure is not None:
        raise InputError(f"{frames.name}: it was lost, as when a cable is pulled ({lines.failure})")


def _check_outputs(options: argparse.Namespace) -> None:
    from mptjax.io.atomic import check_output
    from mptjax.io.replacing import check_replaceable
    from mptjax.io.writer import check_format, is_binary

    inputs = [options.rig, options.empty, "/dev/stdin"]
    if options.output:
        check_format(options.output)
        check_replaceable(options.output, "track", options.force, inputs)
    if (save := options.save) is None:
        return
    check_output(save, inputs)
    if is_binary(save):
        raise InputError(f"{save}: only text stays readable if the run is cut off; name a .csv or .tsv file")
    if options.output and save.resolve() == options.output.resolve():
        raise InputError(f"{save}: the recording and the track need a file each")
    if save.exists() and save.stat().st_size and not options.force:
        raise InputError(f"{save}: it exists; choose another name, or give --force to replace it")


@contextlib.contextmanager
def _interruptible() -> Iterator[threading.Event]:
    """An event that Ctrl-C, a plain kill or a closed terminal sets, so that the files are finished."""
    stop, names = threading.Event(), ("SIGINT", "SIGTERM", "SIGHUP")
    before = {kind: signal.signal(kind, lambda *_: stop.set()) for kind in signal.Signals if kind.name in names}
    try:
        yield stop
    finally:
        for kind, handler in before.items():
            signal.signal(kind, handler)
