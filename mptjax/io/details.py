"""What a binary track file keeps beyond the columns of a text one, so that a result opens whole."""

import itertools
import json
from typing import Any

import msgspec
import numpy as np

from mptjax._core.errors import InputError
from mptjax.results import Fault, Finding, Poses
from mptjax.rig.noise import Noise

_POSE = ("x", "y", "z", "mx", "my", "mz")
_PAIRS = list(itertools.combinations_with_replacement(range(len(_POSE)), 2))
DETAIL_COLUMNS = {
    "dof": ("dof",),
    "background": tuple(f"background_{axis}_T" for axis in "xyz"),
    "covariance": tuple(f"cov_{_POSE[i]}_{_POSE[j]}" for i, j in _PAIRS),
}


class _Noise(msgspec.Struct):
    absolute: float | list[float]
    relative: float | list[float]
    floor: bool


class Overall(msgspec.Struct):
    """What a result says of the whole recording. A file that is written in chunks has `background` columns always."""

    noise: _Noise | None = None
    background: bool = False
    unfitted_background: bool = False
    faults: list[dict[str, Any]] = []
    findings: list[dict[str, Any]] = []

    def add(self, result: Poses, noise: bool = True) -> None:
        """Take in a chunk's `result`, and its `noise` in place of any before."""
        if noise and (used := result.noise) is not None:
            self.noise = _Noise(np.asarray(used.absolute).tolist(), np.asarray(used.relative).tolist(), used.floor)
        self.background |= result.background is not None
        self.unfitted_background |= bool(np.any(result.unfitted_background))
        faults, findings = (
            [item._asdict() | {"recording": int(item.recording)} for item in items]
            for items in (result.faults, result.findings)
        )
        kinds = {finding["kind"] for finding in self.findings}
        self.faults += [fault for fault in faults if fault not in self.faults]
        self.findings += [finding for finding in findings if finding["kind"] not in kinds]

    def text(self) -> str:
        return json.dumps(msgspec.to_builtins(self))


def detail_columns(result: Poses, always_background: bool = False) -> dict[str, np.ndarray]:
    frames, found = result.status.shape, {}
    if result.dof is not None:
        found["dof"] = np.broadcast_to(result.dof, frames).ravel()
    if result.background is not None or always_background:
        background = np.asarray(0 if result.background is None else result.background, result.position.dtype)
        found |= dict(
            zip(DETAIL_COLUMNS["background"], np.broadcast_to(background, (*frames, 3)).reshape(-1, 3).T, strict=True)
        )
    if result.covariance is not None:
        covariance = np.asarray(result.covariance)
        found |= {
            name: covariance[..., i, j].reshape(-1)
            for name, (i, j) in zip(DETAIL_COLUMNS["covariance"], _PAIRS, strict=True)
        }
    return found


def restored(columns: dict[str, np.ndarray], text: str | None) -> dict[str, Any]:
    """The fields of a `Track` that the `DETAIL_COLUMNS` and the `text` of an `Overall` give."""
    try:
        overall = msgspec.json.decode(text or "{}", type=Overall)
        faults = tuple(Fault(**fault)._replace(channels=tuple(fault["channels"])) for fault in overall.faults)
        findings = tuple(Finding(**finding) for finding in overall.findings)
    except (msgspec.DecodeError, TypeError, KeyError) as error:
        raise InputError(f"its mptjax_result is damaged: {error}") from None
    fields = {"faults": faults, "findings": findings, "unfitted_background": overall.unfitted_background}
    more: dict[str, Any] = {"dof": columns["dof"][..., 0] if "dof" in columns else None}
    if overall.noise is not None:
        more["noise"] = Noise(overall.noise.absolute, overall.noise.relative, floor=overall.noise.floor)
    if overall.background:
        more["background"] = columns.get("background")
    if "covariance" in columns:
        places = np.zeros((len(_POSE),) * 2, int)
        places[np.triu_indices_from(places)] = np.arange(len(_PAIRS))
        more["covariance"] = columns["covariance"][..., np.maximum(places, places.T)]
    return fields | more
