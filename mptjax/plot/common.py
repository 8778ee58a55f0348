"""What the plots share."""

from typing import Any

import numpy as np

from mptjax._core.errors import InputError
from mptjax.results import Poses

COLOURS = ("#0072b2", "#d55e00", "#009e73")
"""For x, y and z; told apart by colour-blind readers too."""


def axes_or_new(ax: Any, **options: Any) -> Any:
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    return plt.figure(layout="constrained").add_subplot(**options)


def usable_frames(track: Poses) -> np.ndarray:
    """Which frames of one recording are ok. There must be some."""
    if np.ndim(track.status) != 1:
        raise InputError(f"a plot shows one recording, but the frames have shape {np.shape(track.status)}")
    if not (ok := np.asarray(track.ok)).any():
        flags = ", ".join(f"{count:,} {name}" for name, count in track.flag_counts().items())
        raise InputError(
            "there is nothing to show: "
            + (f"all {len(ok):,} frames are flagged ({flags})" if flags else "the track is empty")
        )
    return ok


def thinned(frames: int, most: int) -> slice:
    return slice(None, None, -(-frames // most))


def literal(text: str) -> str:
    """A user's name, short enough for a label and safe from matplotlib's maths."""
    return (text if len(text) <= 20 else f"{text[:12]}…{text[-7:]}").replace("$", r"\$")
