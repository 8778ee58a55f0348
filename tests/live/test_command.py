"""`mptjax live`, through real pipes and pseudo-terminals, and the sifting of its lines."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import mptjax as mpt
from mptjax._core.parts import Part
from mptjax.io.arriving import Frames
from tests.support import CUBE, simulated

TRUTH = simulated("cube", 3000)
HEADER = ",".join(["t_s", *CUBE.channel_names]).encode()
ROWS = [
    ",".join([f"{t:.3f}", *(f"{1e6 * b:.3f}" for b in y)]).encode()
    for t, y in zip(TRUTH.times, TRUTH.readings, strict=True)
]
BOOT = [b"\xfe\x00ets Jul 29 2019 12:21:46", b"rst:0x1 (POWERON_RESET),boot:0x13", b"found 8 sensors"]
needs_terminals = pytest.mark.skipif(sys.platform == "win32", reason="no pseudo-terminals")


def mptjax(*words, **pipes):
    return subprocess.Popen([sys.executable, "-m", "mptjax", *words, "--rig", "rig.toml"], **pipes)


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(sys.path))
    monkeypatch.chdir(tmp_path)
    mpt.save_rig(CUBE, "rig.toml")


def sifted(lines, rate=None, size=7):
    frames, text = (
        Frames("port", CUBE, rate),
        [b"\n".join([*lines[i : i + size], b""]) for i in range(0, len(lines), size)],
    )
    return Part.joined(
        [part for part in [*map(frames.part, text), frames.part(b"", last=True)] if part]
    ), frames.skipped


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def lines_of(name):
    if not os.path.exists(name):
        return 0
    with open(name, "rb") as file:
        return file.read().count(b"\n")


@pytest.mark.parametrize("size", [1, 7, 500])
@pytest.mark.parametrize("start", [[ROWS[0][90:]], [*BOOT, HEADER], [ROWS[0][90:], *BOOT]])
@pytest.mark.parametrize("separator", [b",", b"\t", b" "])
def test_what_is_no_frame_is_counted_and_skipped(start, size, separator):
    garbled = [ROWS[3].replace(b".", b"\xff", 4), ROWS[40][:70] + ROWS[41], ROWS[42][:60], b"I2C timeout", HEADER]
    lines = [*start, *ROWS[:3], garbled[0], *ROWS[4:40], *garbled[1:], *ROWS[43:60]]
    part, skipped = sifted([line.replace(b",", separator) for line in lines], size=size)
    kept = np.r_[:3, 4:40, 43:60]
    np.testing.assert_allclose(part.times, TRUTH.times[kept], atol=1e-9)
    np.testing.assert_allclose(part.readings, TRUTH.readings[kept], atol=1e-9)
    assert skipped == len(garbled) + len(start) - (HEADER in start)


def test_a_garbled_row_keeps_its_place_on_a_given_rate():
    bare = [row.partition(b",")[2] for row in ROWS[:30]]
    part, _ = sifted([*bare[:10], bare[10][:-30], b"I2C timeout", *bare[11:]], rate=100)
    np.testing.assert_allclose(part.times, np.r_[:10, 11:30] / 100)
    with pytest.raises(mpt.InputError, match="--rate HZ"):
        sifted(bare)
    with pytest.raises(mpt.InputError, match="no line has the readings of the rig's 24 channels"):
        sifted(BOOT)


def test_a_simulation_through_a_pipe_is_tracked_and_saved():
    source = mptjax(
        "simulate", "--frames", "1500", "--seed", "404", "--truth", "truth.csv", "-o", "-", stdout=subprocess.PIPE
    )
    with (
        source,
        mptjax("live", "-o", "track.parquet", "--save", "run.csv", stdin=source.stdout, stdout=subprocess.PIPE) as live,
    ):
        assert b"frames: 1,500" in live.communicate()[0] and live.returncode == 0
    track, truth = mpt.load_track("track.parquet"), mpt.load_track("truth.csv")
    assert track.ok[1000:].all() and abs(track.position - truth.position)[track.ok].max() < 2e-3
    times, readings = mpt.load_recording("run.csv", CUBE)
    np.testing.assert_allclose(mpt.Tracker(CUBE).update(readings, times).position, track.position, atol=1e-5)


@needs_terminals
@pytest.mark.parametrize("ending", ["interrupt", "kill", "unplug"])
def test_a_serial_port_shows_on_a_terminal_and_any_ending_keeps_the_recording(ending, monkeypatch):
    import pty

    monkeypatch.setenv("TERM", "xterm")
    (device, port), (terminal, display), shown = pty.openpty(), pty.openpty(), bytearray()

    def watch():
        with open(terminal, "rb", 0) as screen, pytest.raises(OSError):  # at its end
            while block := screen.read(4096):
                shown.extend(block)
            raise OSError

    words = ("live", "--port", os.ttyname(port), "--save", "run.csv", "-o", "track.csv")
    with mptjax(*words, stdout=subprocess.DEVNULL, stderr=display) as live, open(device, "wb") as sensor:
        os.close(display)
        (watcher := threading.Thread(target=watch)).start()
        try:
            wait_until(lambda: b"waiting" in shown)
            sensor.write(b"\r\n".join([*BOOT, *ROWS[:500], ROWS[500][:50]]))
            sensor.flush()
            wait_until(lambda: lines_of("run.csv") > 500 and (ending == "kill" or b"500 frames" in shown))
            sensor.close() if ending == "unplug" else live.send_signal(
                signal.SIGINT if ending == "interrupt" else signal.SIGKILL
            )
            assert live.wait(60) == {"interrupt": 0, "kill": -signal.SIGKILL, "unplug": 1}[ending]
        finally:
            live.kill()
            watcher.join()
            os.close(port)
    np.testing.assert_allclose(mpt.load_recording("run.csv", CUBE).readings, TRUTH.readings[:500], atol=1e-9)
    assert b"Traceback" not in shown and (b"it was lost" in shown) == (ending == "unplug")
    if ending != "kill":
        assert all(words in shown for words in (b"top: x, y", b"side: x, z", b"1,000 frames/s", b"3 lines skipped"))
        assert len(mpt.load_track("track.csv").times) == 500


def test_no_recording_is_replaced(run):
    mpt.save_recording("run.csv", CUBE, TRUTH.times, TRUTH.readings)
    assert "--force" in run("live", "--rig", "rig.toml", "--save", "run.csv")[2]
    assert "is not a track" in run("live", "--rig", "rig.toml", "-o", "run.csv")[2]
    assert "name a .csv or .tsv" in run("live", "--rig", "rig.toml", "--save", "new.h5")[2]
    assert "cannot be opened" in run("live", "--rig", "rig.toml", "--port", "no-such-port")[2]
