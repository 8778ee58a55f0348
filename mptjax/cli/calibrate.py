"""Fit each sensor's position, gains, offsets and delay, and the magnet, with or without reference poses."""

import argparse
from pathlib import Path
from typing import Any

from mptjax._core.errors import InputError, about
from mptjax.cli.options import add_recording_options, add_rig_and_output, printing_notes, usable_rig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recordings", nargs="+", type=Path, metavar="RECORDING")
    add_rig_and_output(parser, "RIG", "the calibrated rig file")
    meaning = "the true poses; one file for each recording, in the same order, which may be the recording itself"
    parser.add_argument("--reference", action="extend", nargs="+", type=Path, default=[], metavar="POSES", help=meaning)
    add_recording_options(parser)


def run(options: argparse.Namespace) -> None:
    import numpy as np

    import mptjax as mpt
    from mptjax._core.wording import in_units
    from mptjax.calibration.calibrate import calibrated
    from mptjax.calibration.takes import Take
    from mptjax.io.replacing import check_replaceable

    inputs = [options.rig, options.empty, *options.recordings, *options.reference]
    check_replaceable(options.output, "rig file", options.force, inputs)
    if options.reference and len(options.reference) != len(options.recordings):
        raise InputError(
            f"give one --reference for each of the {len(options.recordings)} recordings, not {len(options.reference)}"
        )
    rig = usable_rig(options)
    references = options.reference or (options.recordings if rig.conventions.reference else [])
    with printing_notes():
        recordings = [mpt.load_recording(path, rig, rate=options.rate) for path in options.recordings]
        poses = [
            _poses(path, source, rig, recording.times, options.rate)
            for path, source, recording in zip(references, options.recordings, recordings, strict=False)
        ]
    with about(", ".join(map(str, options.recordings))):
        known = poses or [np.full((len(recording.times), 6), np.nan) for recording in recordings]
        takes = [Take(r.readings.astype(float), p, r.times) for r, p in zip(recordings, known, strict=True)]
        found = calibrated(rig, takes, bool(poses))
    mpt.save_rig(found.rig, options.output)

    measure, errors = (
        "position error" if poses else "residual",
        [in_units(e, found.unit) for e in (found.before, found.after)],
    )
    lines = [f"median {measure} on {found.held_out:,} held-out frames: {errors[0]} before, {errors[1]} after"]
    if found.improved:
        lines.append(f"fitted strength: {float(found.rig.moment or 0):.4g} A·m²")
        if not poses:
            lines.append(
                f"scale: uncertain by {100 * found.scale_error:.2g}%; only the drawn positions fix it and the frame"
            )
        lines.append(
            "not determined by the data, and left near the drawing: " + (", ".join(found.undetermined) or "nothing")
        )
    else:
        lines.append("calibration did not make the rig better, so the file holds its sensors unchanged")
    for finding in found.findings:
        where = f"{options.recordings[finding.recording]}: " if finding.kind == "lag" and len(takes) > 1 else ""
        lines.append(f"found: {where}{finding}")
    print(f"Wrote {options.output}", *lines, *(f"fault: {fault}" for fault in found.faults), sep="\n  ")


def _poses(path: Path, source: Path, rig: Any, times: Any, rate: float | None) -> Any:
    """The position and moment (frames, 6) that the file `path` gives for each frame of the recording `source`."""
    import numpy as np

    import mptjax as mpt
    from mptjax.calibration.reference import poses_at

    if path.exists() and path.samefile(source):
        inside = mpt.load_track(path, rig=rig, rate=rate)
        return np.hstack([inside.position, inside.moment])
    if np.isnan(times).all():
        raise InputError(
            f"{source}: it has no time column to match the reference by; add one named t_s, or give --rate HZ"
        )
    reference = mpt.load_track(path)
    with about(path):
        return np.hstack(poses_at(reference, times))
