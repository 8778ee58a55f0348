"""Array conventions that every layer shares."""

import functools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Numeric: TypeAlias = jax.Array | np.ndarray
"""A NumPy array, a JAX array or a tracer. Host code keeps NumPy as NumPy, so that float64 survives."""
Scalar: TypeAlias = Numeric | np.number | float | int
"""A number, or an array of them that broadcasts."""
Tree = TypeVar("Tree")
Same = TypeVar("Same", bound=Numeric)
"""An array of either kind, in a function that returns the kind that it is given."""

TINY = 1e-20
"""Added to a divisor of order one, so that an empty lane stays finite."""

_NUMBERS = (np.ndarray, float, np.generic, jax.Array)
_PLAIN = {np.ndarray, np.int32, np.float32, np.float64, np.bool_, float, int, bool}


def _holds(kind: type, trees: Any) -> bool:
    # NumPy is ruled out first because JAX's types are slow to test for, which shows in a call on one frame.
    others = {type(leaf): leaf for leaf in jax.tree_util.tree_leaves(trees) if type(leaf) not in _PLAIN}
    return bool(others) and any(isinstance(leaf, kind) for leaf in others.values())


def is_traced(*trees: Any) -> bool:
    """Whether any leaf is being traced by `jit`, `vmap` or `grad`, so that its value cannot be read."""
    return _holds(jax.core.Tracer, trees)


def namespace(*trees: Any) -> ModuleType:
    """`jax.numpy` if any leaf is a JAX array, otherwise `numpy`."""
    return jnp if _holds(jax.Array, trees) else np


def is_number(leaf: Any) -> bool:
    """Whether a leaf is a float or an array. A user's source may also hold counts, names and functions."""
    return isinstance(leaf, _NUMBERS)


def as_precision(tree: Tree, dtype: Any, xp: ModuleType = np) -> Tree:
    """`tree` with its floating leaves as arrays of this `dtype`."""
    return jax.tree.map(
        lambda a: xp.asarray(a, dtype) if is_number(a) and jnp.issubdtype(jnp.result_type(a), jnp.floating) else a, tree
    )


def fixed(tree: Tree) -> Tree:
    """`tree` with no gradient. Under `grad` alone its leaves are then concrete, and come as NumPy arrays."""
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else np.asarray(leaf), lax.stop_gradient(tree))


def repeat_while(again: Callable[[Tree], Any], step: Callable[[Tree], Tree], state: Tree, traced: bool) -> Tree:
    """`lax.while_loop` inside a trace; otherwise a Python loop, which compiles only the steps that it takes."""
    if traced:
        return lax.while_loop(again, step, state)
    while again(state):
        state = step(state)
    return state


def repeat_for(count: int, step: Callable[[Tree], Tree], state: Tree, traced: bool) -> Tree:
    """`repeat_while` for a `count` of steps, which can be differentiated in reverse."""
    if traced:
        return lax.fori_loop(0, count, lambda _, last: step(last), state)
    return functools.reduce(lambda last, _: step(last), range(count), state)


def only_where(kept: Numeric, values: Same) -> Same:
    """`values` with zeros where not `kept`, whose axes are their leading ones."""
    if (xp := namespace(kept, values)) is np and kept.all():
        return values
    return xp.where(kept.reshape(kept.shape + (1,) * (values.ndim - kept.ndim)), values, 0)


def working_dtype(array: Numeric) -> np.dtype:
    """The precision to compute in: that of `array`, or float32 while JAX's x64 mode is off."""
    return np.dtype(jax.dtypes.canonicalize_dtype(array.dtype))


def matmul(a: Numeric, b: Numeric) -> jax.Array:
    """A matrix product at full precision, which accelerators do not give by default."""
    return jnp.matmul(a, b, precision="highest")


def norm(vectors: Same, axis: int = -1) -> Same:
    """The Euclidean norm, with a zero gradient (not NaN) at zero."""
    xp, squared = namespace(vectors), (vectors * vectors).sum(axis)
    return xp.where(squared == 0, 0, xp.sqrt(xp.where(squared == 0, 1, squared)))


def unit(vectors: Same, axis: int = -1) -> Same:
    """Vectors scaled to length one. Zero stays zero."""
    xp = namespace(vectors)
    length = xp.expand_dims(norm(vectors, axis), axis)
    return vectors / xp.where(length == 0, 1, length)


def perpendiculars(direction: Same) -> tuple[Same, Same]:
    """Two unit vectors that make a right-handed frame with the unit vector `direction`, all (3, ...)."""
    xp, (x, y, z) = namespace(direction), direction
    sign = xp.where(z < 0, -1, 1).astype(z.dtype)
    a = -1 / (sign + z)
    b = x * y * a
    return xp.stack([1 + sign * x * x * a, sign * b, -sign * x]), xp.stack([b, sign + y * y * a, -y])


def across_axes(axis: Numeric) -> Numeric:
    """Two directions (2, 3) that make a right-handed frame with the unit `axis`. The first is near x, or else y."""
    xp = namespace(axis)
    first = xp.where(abs(axis[0]) > 0.9, np.array([0.0, 1, 0]), np.array([1.0, 0, 0]))
    first = unit(first - axis * (first * axis).sum())
    return xp.stack([first, xp.cross(axis, first)])


def dot(a: Numeric | Sequence[Numeric], b: Numeric | Sequence[Numeric]) -> Any:
    """The dot product over the first axis, written out because XLA's reductions are slow on short axes."""
    return sum((a[i] * b[i] for i in range(1, len(a))), a[0] * b[0])


def cross(a: Numeric, b: Numeric) -> jax.Array:
    """The cross product over the first axis."""
    return jnp.stack([a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]])


def normalised(vector: Numeric) -> jax.Array:
    """Scaled to length one over the first axis. For the kernels, whose vectors are of order one."""
    return lax.rsqrt(dot(vector, vector) + TINY) * vector
