"""Reconstruct the magnet's position and orientation from recordings."""

import argparse
import contextlib
import sys
from collections import Counter
from pathlib import Path

from mptjax._core.choices import FORMATS, METHODS, NETWORKS
from mptjax._core.errors import InputError
from mptjax.cli.options import add_magnets, add_recording_options, add_rig_and_output, usable_rig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("recordings", nargs="+", type=Path, metavar="RECORDING")
    add_rig_and_output(parser, "OUT", "a .csv, .tsv, .parquet, .npz or .h5 file; for several recordings, a folder")
    methods = "smooth (default): the whole trajectory; fit: each frame alone; pairs, hybrid: the paper's"
    parser.add_argument("--method", choices=METHODS, default="smooth", help=methods)
    add_magnets(parser)
    add_recording_options(parser)
    parser.add_argument("--denoiser", choices=("wavelet", *NETWORKS), help="for --method hybrid")
    parser.add_argument("--weights", help="for --method hybrid: your own, from mptjax train")
    parser.add_argument("--format", choices=FORMATS, help="of the files in a folder (csv)")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="hand the files to this Dask scheduler's workers")


def run(options: argparse.Namespace) -> int:
    from mptjax._runtime.progress import progress_bar
    from mptjax.batch.files import Outcome, connect, track_files
    from mptjax.batch.stream import Settings, track_file
    from mptjax.io.atomic import check_output, remove_partials

    rig, output = usable_rig(options), Path(options.output)
    settings = Settings(options.method, options.rate, options.denoiser, options.weights)
    if len(options.recordings) == 1 and output.suffix and not (output.is_dir() or options.output.endswith("/")):
        if options.scheduler or options.format:
            raise InputError(f"{output}: with --scheduler or --format the output is a folder")
        check_output(output, [options.rig, options.empty])
        remove_partials([output])
        with progress_bar("Tracking") as show:
            summary = track_file(options.recordings[0], rig, output, settings, show, force=options.force)
        print(f"Wrote {output}", *summary.lines(), sep="\n  ")
        return 0

    if output.suffix.lower()[1:] in FORMATS and not output.is_dir():
        raise InputError(f"{output}: with several recordings the output is a folder; --format picks the files' format")

    def report(outcome: Outcome) -> None:
        if outcome.state == "failed":
            print(f"mptjax: error: {outcome.lines[0]}", file=sys.stderr)
        else:
            verb = "Wrote" if outcome.state == "tracked" else "Skipped, as up to date:"
            print(f"{verb} {output / outcome.output.name}", *outcome.lines, sep="\n  ", flush=True)

    with connect(options.scheduler) if options.scheduler else contextlib.nullcontext() as client:
        kind = options.format or "csv"
        outcomes = track_files(
            options.recordings,
            rig,
            output,
            settings,
            format=kind,
            client=client,
            progress=True,
            report=report,
            force=options.force,
        )
    states = Counter(outcome.state for outcome in outcomes)
    print(", ".join(f"{count} {state}" for state, count in states.items()))
    return int("failed" in states)
