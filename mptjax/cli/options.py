"""Options that several commands share."""

import argparse
from pathlib import Path
from typing import Any


def add_rig_and_output(parser: argparse.ArgumentParser, output: str, meaning: str) -> None:
    parser.add_argument("--rig", required=True, type=Path, help="the rig file (TOML)")
    parser.add_argument("-o", "--output", required=True, metavar=output, help=meaning)


def add_recording_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--empty", type=Path, metavar="RECORDING", help="one without the magnet, for offsets and noise")
    parser.add_argument("--rate", type=float, metavar="HZ", help="frames a second, in place of a time column")


def seed(text: str) -> int:
    if not 0 <= (value := int(text)) < 2**31:
        raise ValueError(text)
    return value


def usable_rig(options: argparse.Namespace) -> Any:
    """The rig of `--rig`, checked, with the offsets and noise of `--empty`."""
    import numpy as np

    import mptjax as mpt
    from mptjax._core.errors import about
    from mptjax.solve.model import model_of

    rig = mpt.load_rig(options.rig)
    with about(options.rig):
        model_of(rig, np.dtype(np.float32))
    if options.empty is None:
        return rig
    readings = mpt.load_recording(options.empty, rig).readings
    with about(options.empty):
        return mpt.with_empty(rig, readings)
