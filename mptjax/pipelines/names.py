"""Keeping each magnet's place from one chunk of a recording to the next."""

from typing import Generic, TypeVar

import numpy as np
import scipy

from mptjax.results import Poses

Result = TypeVar("Result", bound=Poses)

ELSEWHERE = 1.0
"""How far apart two magnets count that share no frame, in the spread of all that are seen."""


class Names(Generic[Result]):
    """Magnets are matched where two chunks overlap or, if they do not show there, by their strengths."""

    def __init__(self) -> None:
        self.last: tuple[np.ndarray, np.ndarray, np.ndarray] | None = None

    def kept(self, result: Result, rows: np.ndarray) -> Result:
        """The `result` of the next chunk, whose frames have these rising `rows`, in the order of those before."""
        if (result.magnets or 1) == 1:
            return result
        ok, every = np.asarray(result.ok)[..., None], max(1, len(rows) // 1000)
        position = np.where(ok, result.position, np.nan)
        sizes = np.ma.masked_invalid(np.linalg.norm(np.where(ok, result.moment, np.nan)[..., ::every, :], axis=-1))
        strength = np.ma.median(sizes, -1).filled(np.nan)
        if self.last is not None:
            earlier, before, known = self.last
            _, there, here = np.intersect1d(earlier, rows, return_indices=True)
            order = np.zeros(strength.shape, int)
            for index in np.ndindex(order.shape[:-1]):
                steps = np.linalg.norm(before[index][:, None, there] - position[index][:, here], axis=-1)
                apart = np.ma.median(np.ma.masked_invalid(steps), -1)
                apart = (apart / (apart.filled(0).max() + 1e-30)).filled(ELSEWHERE)
                unlike = np.nan_to_num(abs(np.log(known[index][:, None] / strength[index])), nan=ELSEWHERE)
                order[index] = scipy.optimize.linear_sum_assignment(apart + unlike)[1]
            result, position = result.magnet(order), np.take_along_axis(position, order[..., None, None], -3)
            strength = np.where(np.isnan(known), np.take_along_axis(strength, order, -1), known)
        self.last = rows, position, strength
        return result
