"""The kinds of network denoiser: for each, its features and its network."""

import functools
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from mptjax._core.choices import NETWORKS
from mptjax._core.errors import InputError
from mptjax.paper.denoise import features
from mptjax.paper.denoise.own import by_name

OWN = "own"
"""The kind of a user's own module."""
FEATURES: dict[str, Callable[[features.Vectors, features.Vectors], features.Features]] = {
    "cnn": features.plain,
    "gru": features.plain,
    "small-hybrid": features.after_wavelet,
    "hybrid": features.two_way,
    OWN: features.two_way,
}
Parameters = dict[str, Any]


def check_kind(kind: str) -> None:
    if kind not in NETWORKS:
        raise InputError(f"unknown network {kind!r}; choose from {', '.join(NETWORKS)}")


def _network(kind: str, seed: int) -> Any:
    from flax import nnx

    from mptjax.paper.denoise.networks import CNN, GRU, Separate, TwoWayGRU

    if kind == "hybrid":
        return TwoWayGRU(features.TWO_WAY_INPUTS, nnx.Rngs(seed))
    return Separate(CNN if kind == "cnn" else GRU, nnx.Rngs(seed))


def initial_parameters(kind: str, seed: int) -> Parameters:
    """Random parameters by name, such as `position.layers.0.weight`."""
    from flax import nnx

    return by_name(nnx.state(_network(kind, seed)))


@functools.cache
def _structure(kind: str) -> tuple[Any, Any, Parameters]:
    from flax import nnx

    with jax.core.eval_context():
        graph, state = nnx.split(nnx.eval_shape(lambda: _network(kind, 0)))
    return graph, jax.tree.structure(state), by_name(state)


def parameter_shapes(kind: str) -> dict[str, tuple[int, ...]]:
    return {name: leaf.shape for name, leaf in _structure(kind)[2].items()}


def run_network(kind: str, parameters: Parameters, inputs: Array) -> Array:
    """The output of the network of this `kind`, in the precision of `inputs`."""
    from flax import nnx

    graph, tree, names = _structure(kind)
    return nnx.merge(graph, tree.unflatten([parameters[name].astype(inputs.dtype) for name in names]))(inputs)
