"""Trained weights, and their safetensors files."""

import functools
from importlib import resources
from typing import Any

import equinox as eqx
import numpy as np
import safetensors
import safetensors.numpy

from mptjax._core.choices import NETWORKS
from mptjax._core.errors import InputError
from mptjax.io.atomic import PathLike, atomically, existing
from mptjax.paper.denoise.kinds import Parameters, check_kind, parameter_shapes

FORMAT = "1"
MAX_BYTES = 100_000_000


class Weights(eqx.Module):
    """The `parameters` of a network of this `kind`, and the `command` that trained them. A differentiable pytree."""

    parameters: Parameters
    kind: str = eqx.field(static=True)
    command: str = eqx.field(static=True, default="")

    def __repr__(self) -> str:
        return f"Weights({self.kind}, {sum(np.size(value) for value in self.parameters.values()):,} parameters)"


def write_tensors(path: PathLike, tensors: dict[str, Any], metadata: dict[str, str]) -> None:
    arrays = {name: np.asarray(value, order="C") for name, value in tensors.items()}
    with atomically(path) as partial:
        partial.write_bytes(safetensors.numpy.save(arrays, {"mptjax_format": FORMAT} | metadata))


def read_tensors(path: PathLike) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    if (source := existing(path)).stat().st_size > MAX_BYTES:
        raise InputError(f"{path}: a weights file may hold {MAX_BYTES // 10**6} MB at most")
    try:
        with safetensors.safe_open(source, "numpy") as file:
            metadata = file.metadata() or {}
            if "mptjax_format" not in metadata:
                raise InputError(f"{path}: these weights were not made by mptjax")
            if metadata["mptjax_format"] != FORMAT:
                raise InputError(
                    f"{path}: its format is {metadata['mptjax_format']}, but this version reads format {FORMAT}"
                )
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118 (not a dict)
    except (safetensors.SafetensorError, TypeError) as error:
        raise InputError(f"{path}: truncated, or not a safetensors file ({error})") from None


def save_weights(weights: Weights, path: PathLike) -> None:
    write_tensors(path, weights.parameters, {"kind": weights.kind, "command": weights.command})


def load_weights(path: PathLike) -> Weights:
    """Read weights, and check that they are whole and fit their kind of network."""
    tensors, metadata = read_tensors(path)
    if (kind := metadata.get("kind")) not in NETWORKS:
        raise InputError(f"{path}: made for the network {kind!r}; expected one of {', '.join(NETWORKS)}")
    expected = parameter_shapes(kind)
    for name in sorted(expected.keys() | tensors.keys()):
        found = tensors[name].shape if name in tensors else None
        if found != expected.get(name):
            raise InputError(f"{path}: {name} has shape {found}, but the {kind} network needs {expected.get(name)}")
        if not np.isfinite(tensors[name]).all():
            raise InputError(f"{path}: {name} holds values that are not finite")
    return Weights(tensors, kind, metadata.get("command", ""))


@functools.cache
def shipped_weights(kind: str) -> Weights:
    """The weights that come with the package."""
    check_kind(kind)
    with resources.as_file(resources.files("mptjax.paper.denoise") / "shipped" / f"{kind}.safetensors") as path:
        tensors, metadata = read_tensors(path)  # checking their shapes would import Flax
    return Weights(tensors, kind, metadata["command"])


def chosen_weights(denoiser: str | None, weights: Weights | PathLike | None) -> Weights | None:
    """What a `denoiser` and `weights` option ask for together; `None` is the wavelet alone."""
    if denoiser not in (None, "wavelet", *NETWORKS):
        raise InputError(f"unknown denoiser {denoiser!r}; choose from wavelet, {', '.join(NETWORKS)}")
    if weights is None:
        return None if denoiser == "wavelet" else shipped_weights(denoiser or "hybrid")
    loaded = weights if isinstance(weights, Weights) else load_weights(weights)
    if denoiser not in (None, loaded.kind):
        raise InputError(f"{weights}: these weights are for the {loaded.kind} network, not for {denoiser}")
    return loaded
