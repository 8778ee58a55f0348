"""Simulate a tracer, track it, print the error and save a picture."""

import argparse
from pathlib import Path

from mptjax.cli.options import add_force

_OUTPUTS = {
    "demo-rig.toml": "rig file",
    "demo-recording.csv": "simulated recording",
    "demo-truth.csv": "simulated truth",
    "demo-track.csv": "track",
    "demo.png": "picture",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", nargs="?", type=Path, default=Path("mptjax-demo"), help="for the files (mptjax-demo)")
    add_force(parser)


def run(options: argparse.Namespace) -> None:
    import numpy as np

    import mptjax as mpt
    from mptjax._core.wording import in_units
    from mptjax.io.replacing import check_replaceable
    from mptjax.io.rig_writer import in_lab_units
    from mptjax.io.save import save_poses
    from mptjax.plot.figures import save_figure, track_overview

    setup, folder = mpt.scenario("cube"), options.folder
    for name, kind in _OUTPUTS.items():
        check_replaceable(folder / name, kind, options.force)
    rig, truth = in_lab_units(setup.rig.replace(moment=setup.strength)), setup.simulate(2000, seed=1)
    mpt.save_rig(rig, folder / "demo-rig.toml")
    mpt.save_recording(folder / "demo-recording.csv", rig, truth.times, truth.readings)
    save_poses(folder / "demo-truth.csv", truth.times, position=truth.position, moment=truth.moment)
    print("Simulated 2,000 frames of a magnet among eight sensors. Tracking (the first run compiles) ...", flush=True)

    times, readings = mpt.load_recording(folder / "demo-recording.csv", rig)
    fit, track = mpt.locate(rig, readings), mpt.track(rig, readings, times)
    for name, result in (("frame by frame", fit), ("whole trajectory", track)):
        error = np.sqrt(np.mean(np.sum((result.position - np.asarray(truth.position)) ** 2, -1)))
        print(f"  RMS position error, {name}: {in_units(error, 'm')}")
    mpt.save_track(track, folder / "demo-track.csv")
    save_figure(track_overview(rig, track, truth), folder / "demo.png")
    print(f"Wrote {folder / 'demo.png'}, with the rig, the recording, the truth and the track beside it")
