"""Remembering what was built from a rig, so that a call on one frame does not build it again."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import jax
import numpy as np

from mptjax._core.arrays import is_number, is_traced
from mptjax._core.backend import default_device

Built = TypeVar("Built")


def remembered(build: Callable[..., Built], tree: Any, *options: Hashable) -> Built:
    """`build(tree, *options)`, or its last result for a `tree` of equal content. A traced one is built anew."""
    leaves, structure = jax.tree.flatten(tree)
    if is_traced(leaves):
        return build(tree, *options)
    return _built(build, structure, tuple(_content(leaf) for leaf in leaves), options)


def _content(leaf: Any) -> tuple[Any, ...]:
    if not is_number(leaf):
        return (leaf,)
    array = np.asarray(leaf)
    return array.tobytes(), array.dtype, array.shape


@functools.lru_cache(64)
def _built(build: Callable[..., Any], structure: Any, contents: tuple[Any, ...], options: tuple[Any, ...]) -> Any:
    leaves = [np.frombuffer(*c[:2]).reshape(c[2]) if len(c) > 1 else c[0] for c in contents]
    with jax.core.eval_context():  # what is kept must not belong to a caller's trace
        return build(structure.unflatten(leaves), *options)


def on_device(*values: Hashable) -> Any:
    """`values`, kept on the device, because sending a model there takes a sixth of a call on one frame."""
    return _on_device(values, default_device())


@functools.lru_cache(32)
def _on_device(values: tuple[Hashable, ...], device: Any) -> Any:
    with jax.core.eval_context():
        return jax.device_put(values)
