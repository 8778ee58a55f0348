"""Robust statistics over the last axis, for NumPy and JAX alike."""

from typing import Any

import jax
import numpy as np

from mptjax._core.arrays import Numeric, Scalar, Tree, namespace

GAUSSIAN_MEDIAN = 0.6744897501960817
"""The median size of a standard Gaussian."""
OUTLYING = 3.3
"""A frame whose chi-square is as rare as this many deviations (1 in 2,000) has no say in the noise."""


def quantile(values: Numeric, where: Numeric, share: float) -> Numeric:
    """That quantile of the values `where` true and not NaN; NaN if there are none."""
    xp = namespace(values, where)
    where = where & ~xp.isnan(values)
    ordered, count = xp.sort(xp.where(where, values, np.inf), axis=-1), where.sum(-1, keepdims=True)
    index = xp.maximum(xp.floor(share * (count - 1) + 0.5), 0).astype(np.int32)
    return xp.where(count > 0, xp.take_along_axis(ordered, index, -1), np.nan)[..., 0]


def median(values: Numeric, where: Numeric) -> Numeric:
    return quantile(values, where, 0.5)


def chi_square_quantile(dof: Scalar, sigmas: float) -> Scalar:
    """The chi-square that is as rare as `sigmas` standard deviations of a Gaussian (Wilson and Hilferty)."""
    dof = namespace(dof).maximum(dof, 1)
    variance = 2 / (9 * dof)
    root = 1 - variance + sigmas * variance**0.5
    return dof * root * root * root


def deviations(chi_square: Numeric, dof: Numeric) -> Numeric:
    """The inverse of `chi_square_quantile`."""
    dof = namespace(dof).maximum(dof, 1)
    return ((chi_square / dof) ** (1 / 3) - 1 + 2 / (9 * dof)) / (2 / (9 * dof)) ** 0.5


def variance_factor(chi_square: Numeric, dof: Numeric) -> Numeric:
    """The factor on the noise variance that these frames show, leaving out outliers and frames with no `dof`."""
    xp = namespace(chi_square, dof)
    rough = median(chi_square / chi_square_quantile(dof, 0.0), dof > 0)
    inlier = (dof > 0) & (chi_square <= rough[..., None] * chi_square_quantile(dof, OUTLYING))
    return xp.asarray(xp.where(inlier, chi_square, 0).sum(-1) / xp.where(inlier, dof, 0).sum(-1))


def rows_of(tree: Tree, which: Any) -> Tree:
    """The recordings `which` of each leaf."""
    return jax.tree.map(lambda leaf: leaf[which], tree)


def replaced_rows(whole: Tree, which: Any, part: Tree) -> Tree:
    """A copy of `whole`, in NumPy, with `part` in the place of the recordings `which`."""
    merged = jax.tree.map(np.array, whole)
    for leaf, values in zip(jax.tree.leaves(merged), jax.tree.leaves(part), strict=True):
        leaf[which] = values
    return merged


def choose(condition: Numeric, first: Any, second: Any) -> Any:
    """For each recording or frame, the leaves of `first` where `condition` holds and otherwise those of `second`."""
    xp = namespace(condition, first, second)
    if xp is np and not condition.any():
        return second
    return jax.tree.map(
        lambda a, b: xp.where(condition[..., *[None] * (b.ndim - condition.ndim)], a, b).astype(b.dtype), first, second
    )
