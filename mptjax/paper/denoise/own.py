"""A user's own Flax NNX module as a denoising network.

Like the two-way GRU it corrects a wavelet estimate, in units of the noise, so an answer of zero is the wavelet's.
"""

import dataclasses
import functools
import hashlib
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from mptjax._core.errors import InputError
from mptjax.paper.denoise.features import STEP_GAIN, TWO_WAY_INPUTS, steps
from mptjax.rig.callables import expect_shapes

WIDTHS = (6, 9, 3)
"""The features that a module may take, in the order of trial: position and direction; those with the step between
them; or either alone, as separate series."""
_TRIAL = (2, 64)
"""The batch and the frames that a module is tried on."""


@dataclasses.dataclass(frozen=True, eq=False)
class OwnNetwork:
    """All of a module but its parameters. `fixed` has its other state by name, and `layout` the order of all leaves."""

    graph: Any
    layout: Any
    shapes: dict[str, Any]
    fixed: dict[str, Any]
    width: int = 0

    def module(self, parameters: dict[str, Any], series: Any) -> Any:
        from flax import nnx

        # The module is put together inside the caller's trace, so layers that count random draws may do so.
        leaves = parameters | self.fixed
        network = nnx.merge(self.graph, jax.tree.map(lambda name: jnp.asarray(leaves[name]), self.layout))
        # Flax's recurrent layers keep their state in the parameters' precision, and fail on wider input.
        return network(series.astype(jnp.result_type(*self.shapes.values())))

    def __call__(self, parameters: dict[str, Any], inputs: Array) -> Array:
        """From the inputs of `features.two_way` to its nine outputs."""
        if self.width == 9:
            return self.module(parameters, inputs[..., :9]).astype(inputs.dtype)
        axis = -1 if self.width == 6 else 0
        answer = self.module(parameters, jnp.concatenate([inputs[..., :3], inputs[..., 6:9]], axis))
        position, direction = jnp.split(answer.astype(inputs.dtype), 2, axis)
        return jnp.concatenate([position, STEP_GAIN * steps(position), direction], -1)

    @property
    def buffers(self) -> dict[str, Any]:
        """The fixed state that belongs in a file: all but random keys."""
        return {name: a for name, a in self.fixed.items() if not jax.dtypes.issubdtype(a.dtype, jax.dtypes.prng_key)}

    @functools.cached_property
    def digest(self) -> str:
        """Of what it computes. It is the same in every process, so it can name checkpoints and compiled code."""
        inputs = jax.ShapeDtypeStruct((*_TRIAL, TWO_WAY_INPUTS), np.float32)
        with jax.core.eval_context():
            program = jax.jit(lambda *given: self(*given)).lower(self.shapes, inputs).as_text()
        return hashlib.sha256(program.encode()).hexdigest()

    def __repr__(self) -> str:
        return f"OwnNetwork({self.digest})"


def by_name(state: Any) -> dict[str, Any]:
    """The arrays of a module's state in order, under names such as `position.layers.0.weight`."""
    name = functools.partial(jax.tree_util.keystr, simple=True, separator=".")
    return {name(path).removesuffix(".value"): leaf for path, leaf in jax.tree.leaves_with_path(state)}


def taken_apart(module: Any) -> tuple[OwnNetwork, dict[str, Any]]:
    """A copy of `module` in evaluation mode, and its parameters by name."""
    from flax import nnx

    if not isinstance(module, nnx.Module):
        raise InputError(f"expected the name of a network or a Flax NNX module, got {type(module).__name__}")
    module = nnx.clone(module)
    module.eval()
    graph, state = nnx.split(module)
    parameters, everything = by_name(nnx.state(module, nnx.Param)), by_name(state)
    if not parameters:
        raise InputError(f"the network {type(module).__name__} has no parameters (nnx.Param) to train")
    shapes = {name: jax.ShapeDtypeStruct(a.shape, a.dtype) for name, a in parameters.items()}
    fixed = {name: a for name, a in everything.items() if name not in parameters}
    network = OwnNetwork(graph, jax.tree.unflatten(jax.tree.structure(state), everything), shapes, fixed)
    refusals = []
    for width in WIDTHS:
        given = jax.ShapeDtypeStruct((*_TRIAL, width), np.float32)
        try:
            expect_shapes(
                network.module, (shapes, given), f"for {given.shape}", functools.partial(operator.eq, given.shape)
            )
            return dataclasses.replace(network, width=width), parameters
        except InputError as error:
            refusals.append(error)
    # A width that the module takes, but answers wrongly, says more than one that it fails on.
    telling = min(refusals, key=lambda error: error.__cause__ is not None)
    raise InputError(
        f"the network {type(module).__name__} must map (batch, frames, features) to the same shape, "
        f"with 3, 6 or 9 features; {telling}"
    ) from telling.__cause__
