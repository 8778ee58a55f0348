"""The interface of a field source, and the derivatives that autodiff gives any of them."""

import abc
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, Scalar, dot, is_number
from mptjax._core.checks import brief
from mptjax._core.errors import InputError
from mptjax._core.lanes import stored

MU0_OVER_4PI = 9.999999998679672e-8
"""μ₀/4π in T·m/A (CODATA 2022)."""

Vectors = Float[Numeric, "3 *#lanes"]


class Units(NamedTuple):
    """The `length` (m) and the `moment` (A·m²) that count as one. A field of one is then μ₀/4π · moment/length³."""

    length: Scalar
    moment: Scalar


class Reading(NamedTuple):
    """What channels read of a magnet, and its derivatives by the magnet's position and moment, each (3, ...)."""

    value: Numeric
    by_position: Numeric
    by_moment: Numeric


class Source(eqx.Module):
    """A magnet that is symmetric about its moment. Subclass it and write `field`; its leaves are differentiable."""

    unknowns: ClassVar[int] = 6
    """The numbers in a pose: three of position, then three of moment."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # Derivatives that were tuned for a parent's field would be those of another magnet.
        owner = next(kind for kind in cls.__mro__ if {"field", "response"} & set(vars(kind)))
        if "response" not in vars(owner):
            cls.response = Source.response  # type: ignore[method-assign]

    @abc.abstractmethod
    def field(self, offset: Float[Array, "3"], moment: Float[Array, "3"]) -> Float[Array, "3"]:
        """The field (T) at `offset` (m) from the magnet, whose `moment` is in A·m²."""

    def response(self, offset: Vectors, moment: Vectors, axis: Numeric, weight: Scalar, units: Units) -> Reading:
        """`weight`·`axis`·field and its derivatives, all in `units`. Components come first, and the rest broadcast."""

        def field(pose: Array, unit: Array) -> Array:
            found = checked_field(self, -units.length * pose[:3], unit * pose[3:])
            return (found / unit * (units.length**3 / MU0_OVER_4PI)).astype(pose.dtype)

        def with_slopes(pose: Array, unit: Array) -> Array:
            value, slope = jax.linearize(lambda p: field(p, unit), pose)
            return jnp.stack([value, *map(slope, jnp.eye(self.unknowns, dtype=pose.dtype))], 1)

        poses = jnp.concatenate(jnp.broadcast_arrays(-offset, moment))
        mapped = with_slopes
        for _ in poses.shape[1:]:
            mapped = jax.vmap(mapped, -1, -1)
        with jax.default_matmul_precision("highest"):
            rows = stored(mapped(poses, jnp.broadcast_to(units.moment, poses.shape[1:])))
        rows = dot(axis[:, None], rows) * weight
        return Reading(rows[0], rows[1:4], rows[4:])


def checked_field(source: Source, offset: Any, moment: Any) -> Array:
    """`source.field`, or a message that names the source and what is wrong with it."""
    import chex

    name = f"the source {type(source).__name__}"
    try:
        field = jnp.asarray(source.field(offset, moment))
    except InputError:
        raise
    except Exception as error:  # a user's code can raise anything
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise InputError(f"{name}: its field cannot be traced by JAX ({cause})") from error
    try:
        chex.assert_shape(field, (3,))
        chex.assert_type(field, float)
    except AssertionError:
        raise InputError(
            f"{name}: its field must return real numbers of shape (3,), got {field.dtype} of shape {field.shape}"
        ) from None
    return field


def check_finite(source: Source, length: float, strength: float) -> None:
    """Refuse a user's source whose field, or its derivative, is not finite at about `length` (m) from the magnet."""
    if type(source).response is not Source.response:
        return
    poses = np.random.default_rng(0).normal(size=(2, 3, 16))
    offset, moment = poses / np.linalg.norm(poses, axis=1, keepdims=True)
    offset *= np.geomspace(0.3, 3, offset.shape[1])
    found = jax.jit(lambda s: s.response(offset, moment, offset, 1.0, Units(length, strength)))(closed(source))
    for what, values in (("field", found.value[None]), ("field's derivative", np.concatenate(found[1:]))):
        if len(bad := np.flatnonzero(~np.isfinite(values).all(0))):
            at, pointing = brief(length * offset[:, bad[0]]), brief(strength * moment[:, bad[0]])
            raise InputError(
                f"the source {type(source).__name__}: its {what} is NaN or infinite at the offset {at} m, "
                f"with the moment {pointing} A·m²"
            )


class _Closed(Source):
    """A source whose counts, names and functions are held static, so that it can be an argument of a kernel."""

    numbers: Source
    rest: Source = eqx.field(static=True)

    def field(self, offset: Array, moment: Array) -> Array:
        return eqx.combine(self.numbers, self.rest).field(offset, moment)

    def response(self, offset: Vectors, moment: Vectors, axis: Numeric, weight: Scalar, units: Units) -> Reading:
        return eqx.combine(self.numbers, self.rest).response(offset, moment, axis, weight, units)


def closed(source: Source) -> Source:
    """`source` with only numbers for leaves."""
    return source if all(map(is_number, jax.tree.leaves(source))) else _Closed(*eqx.partition(source, is_number))
