"""Turning what users pass into arrays, or into a message that says what was expected."""

from typing import Any

import jax
import numpy as np

from mptjax._core.arrays import Numeric, is_traced, namespace
from mptjax._core.errors import InputError


def as_floats(value: Any, name: str) -> Numeric:
    """`value` as a floating array of its own kind. A masked array's gaps become NaN."""
    try:
        array = namespace(value).asarray(value)
        if array.dtype.kind == "c":
            raise ValueError("it is complex")
        if array.dtype not in (np.float32, np.float64):
            array = array.astype(float)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of real numbers: {error}") from None
    return np.where(value.mask, np.nan, array) if isinstance(value, np.ma.MaskedArray) else array


def as_vectors(value: Any, name: str) -> Numeric:
    """`value` as a floating array of shape (..., 3)."""
    array = as_floats(value, name)
    if array.shape[-1:] != (3,):
        raise InputError(f"{name} must have shape (..., 3), got {array.shape}")
    return array


def as_poses(position: Any, moment: Any) -> tuple[Numeric, Numeric, tuple[int, ...]]:
    """Both as vectors, and the shape (..., 3) that they broadcast to."""
    x, m = as_vectors(position, "position"), as_vectors(moment, "moment")
    try:
        return x, m, np.broadcast_shapes(x.shape, m.shape)
    except ValueError:
        raise InputError(f"position {x.shape} and moment {m.shape} do not broadcast together") from None


def check_rate(rate: float | int) -> None:
    if not 0 < rate < np.inf:
        raise InputError(f"the rate must be a positive number of frames a second, got {rate}")


def checked(value: Any, name: str, shape: tuple[int, ...], *, positive: bool = False) -> Numeric:
    """`value` as a finite array of `shape`."""
    array = as_floats(value, name)
    if array.shape != shape:
        raise InputError(f"{name} must have shape {shape}, got {array.shape}")
    if not is_traced(array):
        if not np.isfinite(array).all():
            raise InputError(f"{name} must be finite, got {array.tolist()}")
        if positive and not (np.asarray(array) > 0).all():
            raise InputError(f"{name} must be positive, got {array.tolist()}")
    return array


def as_direction(value: Any, name: str) -> Numeric:
    """`value` as a unit vector."""
    vector = checked(value, name, (3,))
    length = namespace(vector).linalg.norm(vector)
    if not is_traced(length) and length == 0:
        raise InputError(f"{name} must not be zero")
    return vector / length


def brief(value: Any) -> str:
    """A few digits of a small array, for representations."""
    if is_traced(value) or not isinstance(value, np.ndarray | np.generic | jax.Array):
        return repr(value)
    return np.array2string(np.asarray(value), separator=", ", threshold=6, formatter={"all": "{:.4g}".format})
