"""Layouts that a user's own parameters describe."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from mptjax._core.arrays import Numeric, as_precision, norm
from mptjax._core.checks import as_floats, checked
from mptjax._core.errors import InputError
from mptjax.design.descent import Space
from mptjax.design.samples import Samples
from mptjax.rig.callables import expect_shapes
from mptjax.rig.rig import Rig, with_closed_source
from mptjax.rig.volume import Volume

SCATTER = 0.25
"""How far the other starts lie from the user's, as a share of each parameter's size."""
TOLERANCE = 1e-5
"""By how much of the volume's size rounding may break a constraint, so that a sensor can sit on its wall."""


@dataclasses.dataclass(frozen=True, eq=False)
class Parametrisation:
    """A family of layouts, such as rings of some radii and heights.

    No sensor enters the volume and, if the rig has a mount, its spacing and keep-out regions hold. Its surface and
    fixed sensors are left to `place`.

    Attributes:
        place: a JAX function from the parameters to the sensors' positions (sensors, 3), in m, or to a whole `Rig`.
        parameters: a pytree of numbers or arrays to start from.
        low, high: optional limits: one number, or a pytree like `parameters`. Steps are scaled to the span between
            them or, without both, to the largest value in each array.
    """

    place: Callable[[Any], Any]
    parameters: Any
    low: Any = -np.inf
    high: Any = np.inf


class Parametrised(Space):
    """A state is the parameters as one vector, which `build` makes a rig of."""

    build: Callable[[Numeric], Rig] = eqx.field(static=True)
    unravel: Callable[[Any], Any] = eqx.field(static=True)
    low: Numeric
    high: Numeric
    size: Numeric
    volume: Volume

    @classmethod
    def of(
        cls, rig: Rig, family: Parametrisation, samples: Samples, count: int, random: np.random.Generator
    ) -> tuple["Parametrised", list[Any]]:
        """The space, and `count` starts in it."""
        given = jax.tree.map(lambda a: jnp.asarray(as_floats(a, "a parameter"), float), family.parameters)
        flat, unravel = ravel_pytree(given)
        if not len(start := np.asarray(checked(flat, "the parameters", flat.shape))):
            raise InputError("a parametrisation needs at least one parameter")
        low, high = (_flat_like(given, limit) for limit in (family.low, family.high))
        if not ((low <= start) & (start <= high)).all():
            raise InputError("the parameters must start between their limits `low` and `high`")
        largest = _flat_like(given, jax.tree.map(lambda a: float(abs(a).max()) or 1.0, given))

        def positions(parameters: Any) -> Any:
            return found.positions if isinstance(found := family.place(parameters), Rig) else found

        def build(state: Any) -> Rig:
            found = family.place(unravel(state))
            return found if isinstance(found, Rig) else rig.replace(positions=found)

        wanted = f"the parametrisation must give a Rig, or positions, of shape {rig.positions.shape}"
        expect_shapes(positions, (given,), wanted, lambda shape: shape == rig.positions.shape)
        size = np.where(np.isfinite(high - low), high - low, largest)
        space = cls(build, unravel, low, high, size, samples.volume)
        if not space.allows(start):
            raise InputError(
                "the first parameters put a sensor in the volume, in a keep-out region or closer than the spacing"
            )
        steps = SCATTER * size * random.normal(size=(count - 1, len(start)))
        return space, [start, *np.asarray(jax.jit(jax.vmap(lambda step: space.moved(start, step)))(steps))]

    def allows(self, state: Numeric) -> Array:
        rig = self.build(state)
        breaches = [self.volume.depth(rig.positions)]
        if rig.mount is not None:
            breaches += [region.depth(rig.positions) for region in rig.mount.keep_out]
            breaches += [jnp.triu(rig.mount.spacing - norm(rig.positions[:, None] - rig.positions), 1).ravel()]
        return jnp.concatenate(breaches).max() <= TOLERANCE * norm(self.volume.half_extent)

    def rig_at(self, state: Numeric) -> Rig:
        return with_closed_source(self.build(state))

    def sizes(self) -> Numeric:
        return self.size

    def moved(self, state: Numeric, step: Numeric) -> Array:
        wanted = jnp.clip(state + step, self.low, self.high).astype(state.dtype)

        # One parameter at a time, so that a ring held by the volume's wall can still change its height.
        def attempt(index: Array, state: Array) -> Array:
            trial = state.at[index].set(wanted[index])
            return jnp.where(self.allows(trial), trial, state)

        return lax.fori_loop(0, len(state), attempt, jnp.asarray(state))

    def result(self, rig: Rig, state: Numeric) -> tuple[Rig, Any]:
        return as_precision(self.build(state), float), jax.device_get(self.unravel(state))


def _flat_like(parameters: Any, values: Any) -> np.ndarray:
    """`values`, which may leave out the inner structure of `parameters`, as their flat vector."""

    def spread(value: Any, part: Any) -> Any:
        return jax.tree.map(lambda leaf: jnp.full(leaf.shape, value, leaf.dtype), part)

    try:
        return np.asarray(ravel_pytree(jax.tree.map(spread, values, parameters))[0])
    except (TypeError, ValueError):
        shapes = jax.tree.map(np.shape, parameters)
        raise InputError(f"a limit must be one number, or have the parameters' shapes {shapes}") from None
