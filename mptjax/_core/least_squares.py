"""The one least-squares loop: Gauss-Newton or, with damping, Levenberg-Marquardt, on many problems side by side."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from mptjax._core.arrays import is_traced, namespace, repeat_while

FACTOR = 8.0
"""What the damping is divided by after a step that helps, and multiplied by after one that does not."""
LIGHT, HOPELESS = 1e-5, 1e2
"""Heavy damping makes any step small, so a small step shows convergence only below `LIGHT`, or if no damping helps."""


class Problem(NamedTuple):
    """The parts of a least-squares problem. Points are pytrees, with any lanes on the last axis.

    `examine(point, count)` linearises it there, on that iteration. `propose(point, linearised, damping, count)` gives
    the next point, and whether the lane has settled. `improves(new, old)` compares two linearisations.
    """

    examine: Callable[..., Any]
    propose: Callable[..., tuple[Any, Any]]
    improves: Callable[[Any, Any], Any] | None = None


class Damping(NamedTuple):
    """The share by which the normal equations' diagonal is raised at `first`, and the `least` that it falls to."""

    first: float
    least: float


class Minimum(NamedTuple):
    """The best `point`, the problem `linearised` there, and the lanes that are still `active`: not settled."""

    point: Any
    linearised: Any
    active: Any


def minimise(problem: Problem, start: Minimum, iterations: Any, damping: Damping | None = None) -> Minimum:
    """Iterate from `start`, whose linearisation only gives the shapes. Without `damping`, every step is taken.

    A lane stops for good when it has settled, so that no frame depends on its neighbours.
    """
    xp = namespace(start)

    def select(condition: Any, first: Any, second: Any) -> Any:
        if np.ndim(condition) == 0 and xp is np:
            return first if condition else second
        return jax.tree.map(lambda a, b: xp.where(condition, a, b), first, second)

    def iterate(state: tuple[Any, Minimum, Any, Any]) -> tuple[Any, Minimum, Any, Any]:
        count, best, level, trial = state
        point, linearised = trial, problem.examine(trial, count)
        if damping is not None:
            assert problem.improves is not None
            better = best.active & (
                best.linearised is None or problem.improves(linearised, best.linearised) | (count == 0)
            )
            point, linearised = select(better, (point, linearised), (best.point, best.linearised))
            level = xp.where(better, xp.maximum(level / FACTOR, damping.least), xp.maximum(level * FACTOR, LIGHT))
        trial, settled = problem.propose(point, linearised, level, count)
        if damping is not None:
            settled &= (level <= LIGHT) | (level >= HOPELESS)
        active = best.active & ~settled
        return count + 1, Minimum(point, linearised, active), level, select(active, trial, point)

    dtype = jax.tree.leaves(start.point)[0].dtype
    level = None if damping is None else xp.full(np.shape(start.active), damping.first, dtype)
    state = (np.int32(0), start, level, start.point)
    return repeat_while(lambda s: (s[0] < iterations) & s[1].active.any(), iterate, state, is_traced(start))[1]
