"""One recording's sample, linearised about its fitted poses, and linear unknowns fitted to what those leave.

With Q the projection that removes a frame's pose Jacobian, unknowns θ with columns Φ solve (Σ ΦᵀQΦ)θ = Σ ΦᵀQr.
Which unknowns to try depends on the readings, so this runs on the host, in float64.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mptjax._core.statistics import chi_square_quantile, variance_factor
from mptjax.conditions.clock import When
from mptjax.conditions.evidence import Evidence, Leverage, Posed
from mptjax.solve.model import Model

STUDENT = 4.0
"""The degrees of freedom of the Student's t that weights the frames, so that a wrong pose has next to no say."""
BLOCKS = 16
"""Residuals are correlated in time, so a score's variance is judged from its scatter over this many stretches."""
SIGNIFICANT = 4.5
"""How rare, in deviations, a term's gain must be: 3 in a million, which allows for the dozens that are tried."""
SEPARABLE = 1e-5
"""A combination of unknowns of which the poses leave less than this share cannot be told from them at all."""
CACHED = 256
"""The frames whose products fit a core's cache."""
MOST_UNKNOWNS = 1600
"""A term with more unknowns would take longer to fit than the recording takes to track."""

Columns = Float[np.ndarray, "frames #channels functions"]
Patterns = Float[np.ndarray, "patterns channels"]


class Equations(NamedTuple):
    """The normal `matrix` of some unknowns, the part that the poses have `absorbed`, and the `scores` Σ ΦᵀQr."""

    matrix: np.ndarray
    absorbed: np.ndarray
    scores: np.ndarray


class Step(NamedTuple):
    """New `values` of some unknowns, and the `effect` (µT) of that change on each reading.

    `gain` is the chi-square that the values explain, and `change` what this step adds. The gain is significant if
    `evidence` exceeds one. `unresolved` is the variance (µT²) of an error in every channel that would move the poses
    as much as the values' own error does.
    """

    values: np.ndarray
    effect: np.ndarray
    gain: float
    change: float
    evidence: float
    unresolved: float


class Scene(NamedTuple):
    """Arrays are (frames, ·), as in `Evidence` and `Leverage`, with each frame weighted to a variance of one.

    `when` and `posed` keep their axis of one recording. `rates` are those of the readings, in µT a second.
    `curvature` is that of all frames.
    """

    model: Model
    when: When
    posed: Posed
    residual: np.ndarray
    weights: np.ndarray
    signal: np.ndarray
    absorbed: np.ndarray
    dof: np.ndarray
    rates: np.ndarray
    curvature: float

    @classmethod
    def of(cls, model: Model, when: When, posed: Posed, left: Evidence, lever: Leverage, dof: np.ndarray) -> "Scene":
        chi_square, (weights, signal, absorbed) = (
            left.chi_square[0],
            (np.nan_to_num(np.array(a[0], float, order="C"), False) for a in lever),
        )
        # Rounding can leave nothing of the rows of a singular pose, which cannot then exceed one.
        regular = np.isfinite(chi_square) & (np.einsum("fkc,fkc->fk", absorbed, absorbed).max(1) < 1.5)
        dof, absorbed[~regular] = np.where(regular, dof, 0), 0
        say = np.sqrt(
            np.nan_to_num((dof > 0) * (STUDENT + dof) / (STUDENT * variance_factor(chi_square, dof) + chi_square))
        )
        # One step of Newton and Schulz takes rows that are orthonormal in float32 close to float64's precision.
        absorbed = 1.5 * absorbed - 0.5 * (absorbed @ absorbed.mT) @ absorbed
        scene = cls(
            model,
            when,
            posed,
            say[:, None] * np.nan_to_num(left.residual[0]),
            say[:, None] * weights,
            signal,
            absorbed,
            dof,
            0 * signal,
            float(np.nansum(left.curvature[0, dof > 0])),
        )
        return scene._replace(residual=scene.unabsorbed(scene.residual))

    def unabsorbed(self, weighted: Float[np.ndarray, "frames channels"]) -> Float[np.ndarray, "frames channels"]:
        """Q times these weighted readings."""
        return weighted - np.einsum("fkc,fk->fc", self.absorbed, np.einsum("fkc,fc->fk", self.absorbed, weighted))

    def less(self, effect: Float[np.ndarray, "#frames channels"]) -> "Scene":
        """The scene with `effect` (µT) taken off the readings, and the poses refitted to first order."""
        return self._replace(residual=self.residual - self.unabsorbed(self.weights * effect))

    def lag_products(self, lags: range = range(1, 2)) -> tuple[np.ndarray, np.ndarray]:
        """Each residual times the sum of those so many frames later, and for each frame how many the sample has."""
        frame, counted = np.asarray(self.when.frame[0]), self.dof > 0
        usual, later, count = np.median(np.diff(frame)), np.zeros(self.residual.shape), np.zeros(len(frame))
        for lag in lags:
            follows = (frame[lag:] - frame[:-lag] <= 2 * lag * usual) & counted[lag:] & counted[:-lag]
            later[:-lag] += follows[:, None] * self.residual[lag:]
            count[:-lag] += follows
        return self.residual * later, count

    @property
    def structured(self) -> float:
        """The chi-square that is shared between neighbouring frames."""
        return max(float(self.lag_products()[0].sum()), 0.0)

    @property
    def is_slow(self) -> bool:
        """Whether that is significant."""
        return bool(self.structured > SIGNIFICANT * self.dof.sum() ** 0.5)

    def equations(self, columns: Columns, patterns: Patterns) -> Equations:
        """For the unknowns (functions, patterns) that add `columns` @ unknowns @ `patterns` to the readings (µT)."""
        rows, size = self.weights[:, None] * columns.mT, columns.shape[-1] * len(patterns)
        if len(patterns) <= self.absorbed.shape[1]:
            rows = (rows[:, :, None] * patterns).reshape(len(rows), size, -1)
            raw, taken = (rows @ rows.mT).sum(0), (self.absorbed @ rows.mT).reshape(-1, size)
            absorbed = taken.T @ taken
        else:  # many patterns are cheaper to apply last
            own = rows.transpose(2, 1, 0) @ rows.transpose(2, 0, 1)
            raw = ((patterns * own.transpose(1, 2, 0)[:, :, None]) @ patterns.T).swapaxes(1, 2)
            each = np.kron(np.eye(rows.shape[1]), patterns)
            absorbed = each @ sum(self._absorbed(rows, part) for part in range(0, len(rows), CACHED)) @ each.T
        return Equations(raw.reshape(size, size) - absorbed, absorbed, self.scores(columns, patterns).sum(0))

    def _absorbed(self, rows: np.ndarray, first: int) -> np.ndarray:
        """What the poses of some frames absorb of unknowns that each channel has for itself."""
        some = slice(first, first + CACHED)
        taken = np.multiply(self.absorbed[some, :, None], rows[some, None], order="C").reshape(-1, rows[0].size)
        return taken.T @ taken

    def scores(self, columns: Columns, patterns: Patterns) -> Float[np.ndarray, "blocks unknowns"]:
        """Σ ΦᵀQr over each stretch of the sample."""
        starts = np.unique(np.arange(BLOCKS) * len(self.dof) // BLOCKS)
        sums = np.add.reduceat((self.weights * self.residual)[:, None] * columns.mT, starts)
        return (sums @ patterns.T).reshape(len(starts), -1)

    def fitted(self, columns: Columns, patterns: Patterns, values: Float[np.ndarray, "functions patterns"]) -> Step:
        """Better `values` of those unknowns.

        All get one Gaussian prior, as wide as the well determined ones show. So a combination that the data cannot
        separate from the poses stays at zero, and its likely size counts as `unresolved`.
        """
        matrix, absorbed, scores = self.equations(columns, patterns)
        sizes, vectors = np.linalg.eigh(matrix)
        taken = np.einsum("ij,ij->j", vectors, absorbed @ vectors)
        seen = sizes > SEPARABLE * (taken + taken.mean())
        sizes, now = np.where(seen, sizes, np.inf), values.ravel() @ vectors

        def effect(change: np.ndarray) -> np.ndarray:
            return np.einsum("fct,tc->fc", columns, (vectors @ change).reshape(values.shape) @ patterns)

        step = scores @ vectors / sizes
        best, count = (now + step) * seen, max(int(seen.sum()), 1)
        inflation = self.less(effect(step)).inflation(columns, patterns, vectors / np.sqrt(sizes), count)
        errors, prior = (
            np.where(seen, (inflation + self.curvature / count) / sizes, np.inf),
            np.median(best[seen] ** 2) if seen.any() else 0.0,
        )
        for _ in range(10):  # MacKay's iteration for the prior's variance
            trust = prior / (prior + errors)
            prior = np.sum((trust * best) ** 2) / (trust.sum() + 1e-30)
        gain, change = (float(np.sum(sizes[seen] * a[seen] ** 2)) for a in (best, trust * best - now))
        return Step(
            (vectors @ (trust * best)).reshape(values.shape),
            effect(trust * best - now),
            gain,
            change / inflation,
            gain / inflation / float(chi_square_quantile(np.array(count), SIGNIFICANT)),
            float(np.sum(prior * (1 - trust) * taken) / self.exposure),
        )

    def inflation(self, columns: Columns, patterns: Patterns, whitening: np.ndarray, count: int) -> float:
        """How many times the variance of `count` whitened scores exceeds that under independent residuals."""
        scatter = self.scores(columns, patterns) @ whitening
        return max(1.0, float(np.sum(scatter**2)) / count * len(scatter) / max(len(scatter) - 1, 1))

    @property
    def exposure(self) -> float:
        """The chi-square that the poses absorb of independent errors of 1 µT in every channel."""
        return float(np.sum(np.einsum("fkc,fkc->fc", self.absorbed, self.absorbed) * self.weights**2)) + 1e-30
