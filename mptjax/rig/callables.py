"""Calling a user's function, so that a wrong one gets one message and not a trace."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from mptjax._core.errors import InputError


def shapes_of(result: Any) -> Any:
    """A real array's shape as a tuple, a list of those for a sequence, and a description of anything else."""
    if isinstance(result, tuple | list):
        return [shapes_of(part) for part in result]
    if not hasattr(result, "dtype"):
        return type(result).__name__
    return tuple(result.shape) if jnp.issubdtype(result.dtype, jnp.floating) else f"{result.dtype} {result.shape}"


def expected_result(call: Callable[[], Any], wanted: str, fits: Callable[[Any], bool]) -> Any:
    """The result of `call`, or an error that says what is `wanted` if it fails or its `shapes_of` do not fit."""
    try:
        result = call()
    except InputError:
        raise
    except Exception as error:  # a user's code can raise anything
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(f"{wanted}, but it fails ({cause})") from error
    if not fits(shapes := shapes_of(result)):
        raise InputError(f"{wanted}, got {shapes}")
    return result


def expect_shapes(function: Callable[..., Any], arguments: tuple, wanted: str, fits: Callable[[Any], bool]) -> None:
    """The checks of `expected_result` on a JAX `function`, without computing anything."""
    expected_result(lambda: jax.eval_shape(lambda *given: function(*given), *arguments), wanted, fits)
