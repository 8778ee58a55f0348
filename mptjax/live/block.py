"""The live step over a block of frames, from one flat array to another: each further array costs a call 5 µs.

Both begin with the state and a count of frames. Then come each frame's results or, going in, each frame's interval and
readings, and last the setup.
"""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array

from mptjax._core.arrays import Numeric, namespace
from mptjax._runtime.kernels import Kernel, for_one_frame, in_one_piece
from mptjax.live.motion import POSE
from mptjax.live.step import Latest, State, step

Layout = tuple[Any, tuple[tuple[tuple[int, ...], str], ...]]

BLOCK = 16
"""The most frames in a block. One size serves all calls, so that none but the first compiles."""
_WIDTHS = [{"covariance": POSE**2, "chi_square": 1, "dof": 1, "status": 1}.get(name, 3) for name in Latest._fields]
_PLACES = [
    slice(end - n, end) if n > 1 else end - 1 for n, end in zip(_WIDTHS, itertools.accumulate(_WIDTHS), strict=True)
]
WIDTH = sum(_WIDTHS)


def flat(tree: Any) -> Numeric:
    leaves = jax.tree.leaves(tree)
    return namespace(leaves).concatenate([leaf.ravel() for leaf in leaves])


def layout_of(tree: Any) -> Layout:
    return jax.tree.structure(tree), tuple((leaf.shape, leaf.dtype.name) for leaf in jax.tree.leaves(tree))


def unflattened(values: Numeric, layout: Layout) -> Any:
    """The inverse of `flat`, for the first of the `values`."""
    ends = itertools.pairwise([0, *itertools.accumulate(math.prod(shape) for shape, _ in layout[1])])
    return layout[0].unflatten(
        [values[a:b].reshape(shape).astype(kind) for (a, b), (shape, kind) in zip(ends, layout[1], strict=True)]
    )


def _live_block(given: Array, layout: Layout, careful: bool) -> Array:
    frames = functools.partial(_frames, layout=layout, careful=careful)
    return frames(given) if careful else in_one_piece(frames, given)


def _frames(given: Array, layout: Layout, careful: bool) -> Array:
    """For a setup of this `layout`. Unless `careful`, it stops at the first frame that is not plain."""
    setup = unflattened(given[-sum(math.prod(shape) for shape, _ in layout[1]) :], layout)
    blank = State.blank(setup)
    size, width = len(flat(blank)), setup.model.channels + 1
    count, frames = given[size], given[size + 1 :][: BLOCK * width].reshape(BLOCK, width)

    def advance(now: tuple[Array, ...]) -> tuple[Array, ...]:
        packed, done, results, _ = now
        state, latest, plain = step(
            setup, unflattened(packed, layout_of(blank)), frames[done, 1:], frames[done, 0], careful
        )
        row = jnp.concatenate([jnp.reshape(a, (len(a), -1)).astype(packed.dtype) for a in latest], 1)
        packed = jnp.where(taken := plain | careful, flat(state).astype(packed.dtype), packed)
        return packed, done + taken, lax.dynamic_update_index_in_dim(results, row, done, 0), taken

    results = jnp.zeros((BLOCK, setup.model.magnets, WIDTH), given.dtype)
    start: tuple[Array, ...] = (given[:size], jnp.int32(0), results, jnp.array(True))
    packed, done, results, _ = lax.while_loop(lambda now: now[3] & (now[1] < count), advance, start)
    return jnp.concatenate([packed, done[None].astype(packed.dtype), results.ravel()])


live_block = Kernel(_live_block, for_one_frame)


def unpacked(rows: np.ndarray) -> Latest:
    """The fields of results (..., `WIDTH`)."""
    position, moment, covariance, chi_square, dof, status, *rest = [rows[..., place] for place in _PLACES]
    covariance = covariance.reshape(*dof.shape, POSE, POSE)
    return Latest(position, moment, covariance, chi_square, dof.astype(np.int32), status.astype(np.int32), *rest)
