"""The magnet's shape, as the cylinder whose multipoles explain the residuals best."""

from typing import ClassVar

import jax
import numpy as np
import scipy

from mptjax._core.arrays import Numeric, Scalar
from mptjax._core.statistics import chi_square_quantile
from mptjax.conditions.scene import SIGNIFICANT, Scene, Step
from mptjax.conditions.term import Term
from mptjax.results import Finding
from mptjax.solve.several.layout import apart
from mptjax.sources.cylinder import ORDERS, CylinderMagnet, coefficient, multipole

MAGNETISATION = 1e6
"""A/m: about that of neodymium, which turns a strength into the size of the smallest magnet that has it."""
VOLUME, ASPECT = 0.7, 1.5
"""The priors' deviations of the logarithms of the volume, about that size, and of the height over the diameter.

The leading multipole fixes only one combination of the two sizes, and the next is often too faint to see.
"""
CLEARANCE = 0.7
"""The bounding radius is at most this share of the magnet's closest approach, beyond which the series fails."""


def cylinders(diameter: Numeric, height: Numeric) -> CylinderMagnet:
    """A magnet for each recording, whose sizes may be zero for a point."""
    return jax.tree.unflatten(jax.tree.structure(CylinderMagnet(1, 1)), [diameter, height])


class Shape(Term):
    """The `size` (m) of a cylinder: its diameter, then its height."""

    size: np.ndarray
    is_simple: ClassVar[bool] = True

    @classmethod
    def proposals(cls, scene: Scene, fitted: list[Term]) -> list[Term]:
        return [] if any(isinstance(term, cls) for term in fitted) else [cls(np.zeros(2))]

    def refitted(self, scene: Scene) -> tuple["Shape", Step]:
        model = scene.model
        position, moment = (apart(a).reshape(-1, 3) for a in (scene.posed.position, scene.posed.moment))
        counted = np.tile(scene.dof > 0, model.magnets) & moment.any(1)
        strength = np.median(np.linalg.norm(moment[counted], axis=1))
        position = np.where(counted, ((position - model.origin) / model.length).T, 1e3)
        moment = np.where(counted, moment.T / model.moment_unit, 1)
        offset = model.sensors - position[:, None, None].astype(model.dtype)
        closest = float(np.quantile(np.linalg.norm(offset, axis=0).min((0, 1))[counted], 0.02))
        # In units of that distance every term is of a similar size. Several magnets share one shape.
        terms = [
            multipole(order, offset / closest, moment[:, None, None].astype(model.dtype), model.axes)
            for order in ORDERS[1:]
        ]
        columns = np.array([model.unslotted(term).T for term in terms], float) / closest**3
        columns = columns.reshape(len(terms), model.magnets, -1, model.channels).sum(1).transpose(1, 2, 0)
        patterns, unit = np.ones((1, model.channels)), closest * float(model.length)
        matrix, _, scores = scene.equations(columns, patterns)
        now = _coefficients(self.size / unit)
        target = matrix @ now + scores

        def gain(size: np.ndarray) -> Scalar:
            values = _coefficients(size)
            return 2 * target @ values - np.einsum("i...,ij,j...->...", values, matrix, values)

        volume = strength / MAGNETISATION / unit**3
        sizes, vectors = np.linalg.eigh(matrix[:2, :2])
        whitening = np.pad(vectors / np.sqrt(sizes.clip(1e-30)), ((0, len(now) - 2), (0, 0)))
        inflation = scene.less(columns @ (whitening @ whitening.T @ scores)).inflation(columns, patterns, whitening, 2)

        def cost(logs: np.ndarray) -> np.ndarray:
            prior = ((2 * logs[0] + logs[1] - np.log(4 * volume / np.pi)) / VOLUME) ** 2 + (
                (logs[1] - logs[0]) / ASPECT
            ) ** 2
            return np.where(np.hypot(*np.exp(logs)) < 2 * CLEARANCE, prior - gain(np.exp(logs)) / inflation, 1e30)

        grid = np.stack(np.meshgrid(*[np.linspace(np.log(0.01), np.log(2 * CLEARANCE), 200)] * 2)).reshape(2, -1)
        starts = np.column_stack([grid, np.log(self.size / unit + 1e-9)])
        size = np.exp(scipy.optimize.minimize(cost, starts[:, cost(starts).argmin()], method="Nelder-Mead", tol=1e-4).x)
        change, explained = _coefficients(size) - now, float(gain(size))
        evidence = explained / inflation / float(chi_square_quantile(np.array(2), SIGNIFICANT))
        return type(self)(size * unit), Step(
            size, columns @ change, explained, change @ matrix @ change / inflation, evidence, 0.0
        )

    def finding(self, scene: Scene, timed: bool) -> Finding:
        return described(self.size)


def described(size: np.ndarray) -> Finding:
    diameter, height = (float(f"{1e3 * length:.2g}") for length in size)
    return Finding("shape", f"the magnet is a cylinder of about {diameter:g} × {height:g} mm (diameter × height)")


def _coefficients(size: np.ndarray) -> np.ndarray:
    return np.array([coefficient(order, *(size / 2) ** 2) for order in ORDERS[1:]])
