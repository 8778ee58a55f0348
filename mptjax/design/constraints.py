"""Keeping a layout allowed. Every start is, and no step leaves the allowed set, so the result is too."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from mptjax._core.arrays import Numeric, Scalar, norm
from mptjax._core.checks import checked
from mptjax._core.errors import InputError
from mptjax.design.surface import project, scatter, size_of
from mptjax.rig.mount import Mount
from mptjax.rig.rig import Rig, check_rig
from mptjax.rig.volume import Volume

SLACK = 2e-5
"""What every clearance is exceeded by, as a share of the mount's size, so that it survives rounding."""
Layout = Float[Numeric, "sensors 3"]


class Constraints(NamedTuple):
    """`reach` is how far from the volume each sensor must stay so as not to clip, and `size` is the mount's."""

    mount: Mount
    volume: Volume | None
    reach: Float[Numeric, " sensors"]
    free: Numeric
    size: Scalar


def _mount_constraints(rig: Rig) -> Constraints:
    if rig.mount is None:
        raise InputError("a layout needs a [mount], which the rig does not give")
    if unknown := set(rig.mount.fixed) - set(rig.names):
        raise InputError(f"the mount fixes {', '.join(sorted(unknown))}, but the rig has no such sensor")
    free = ~np.isin(rig.names, rig.mount.fixed)
    return Constraints(rig.mount, None, np.zeros(rig.sensors), free, size_of(rig.mount.surface))


def project_to_mount(rig: Rig, positions: Any) -> Float[Array, "sensors 3"]:
    """The `positions` (sensors, 3), in m, moved onto the rig's mount: for use after each step of your own optimiser.

    Sensors slide along the surface out of the keep-out regions and to their spacing. Fixed ones, and any that
    cannot be made to fit, go back to where the `rig` has them. So if the rig's layout is allowed, the result is too.
    """
    check_rig(rig)
    return _projected(_mount_constraints(rig), rig.positions, checked(positions, "positions", (rig.sensors, 3)))


@jax.jit
def _projected(limits: Constraints, old: Layout, wanted: Layout) -> Layout:
    return allowed_move(limits, jnp.where(limits.free[:, None], project(limits.mount.surface, old), old), wanted)


def constraints_of(rig: Rig, volume: Volume, strength: float) -> Constraints:
    """Those of the mount, and freedom from clipping for a magnet of this `strength` anywhere in `volume`."""
    limits = _mount_constraints(rig)
    headroom = np.asarray(rig.range - np.abs(rig.offset)) / np.linalg.norm(rig.axes, axis=1)
    if headroom.min() <= 0:
        raise InputError(
            f"channel {rig.channel_names[headroom.argmin()]} clips with no magnet: its offset is beyond its range"
        )
    reach = np.zeros(rig.sensors)
    np.maximum.at(reach, rig.sensor_of_channel, _clipping_distances(rig, strength, headroom))
    return limits._replace(volume=volume, reach=reach)


def _clipping_distances(rig: Rig, strength: float, headroom: np.ndarray) -> np.ndarray:
    """For each channel, the distance beyond which the source's field is below `headroom` (T) in every direction."""
    if not np.isfinite(headroom).any():
        return np.zeros(rig.channels)
    distances, angles = np.geomspace(1e-5, 1e2, 1024), np.linspace(0, np.pi, 37)
    offsets = distances[:, None, None] * np.stack([np.sin(angles), 0 * angles, np.cos(angles)], -1)
    fields = Rig.triaxial(np.zeros((1, 3)), source=rig.source).measure(offsets, [0, 0, strength])
    largest = np.fmax.accumulate(np.linalg.norm(np.asarray(fields, float), axis=-1).max(1)[::-1])
    found = np.exp(np.interp(np.log(headroom), np.log(largest + 1e-300), np.log(distances[::-1])))
    return np.where(np.isfinite(headroom), found, 0)


@jax.jit
def _own_clearances(limits: Constraints, points: Numeric) -> tuple[Array, Numeric]:
    """How far `points` are outside the keep-out regions, and from the volume."""
    outside = [-region.depth(points) for region in limits.mount.keep_out] + [limits.size + 0 * points[..., 0]]
    return jnp.stack(outside).min(0), outside[-1] if limits.volume is None else limits.volume.distance(points)


def clearance(limits: Constraints, layout: Layout, others: Layout) -> Float[Array, " sensors"]:
    """How far each sensor of `layout` is within its tightest constraint, given where the `others` are."""
    apart = norm(layout[:, None] - others) + jnp.eye(len(layout)) * 1e3 * limits.size
    outside, away = _own_clearances(limits, layout)
    unclipped = jnp.where(limits.reach > 0, away - limits.reach, limits.size)
    tightest = jnp.minimum(jnp.minimum(outside, unclipped), apart.min(1) - limits.mount.spacing)
    return jnp.where(limits.free, tightest - SLACK * limits.size, limits.size)


def allowed_move(limits: Constraints, old: Layout, wanted: Layout) -> Layout:
    """`wanted`, slid along the surface out of any violation. What cannot be mended stays at `old`."""

    def place(points: Layout) -> Layout:
        return jnp.where(limits.free[:, None], project(limits.mount.surface, points), old).astype(old.dtype)

    def push(_: Array, layout: Layout) -> Layout:
        margin, pullback = jax.vjp(lambda points: clearance(limits, place(points), layout), layout)
        (slope,) = pullback(jnp.ones_like(margin))
        distance = jnp.where(margin < 0, SLACK * limits.size - 1.02 * margin, 0) / (jnp.sum(slope**2, -1) + 1e-2)
        return place(layout + distance[:, None] * slope)

    def hold(layout: Layout) -> Layout:
        return jnp.where(clearance(limits, layout, layout)[:, None] < 0, old, layout)

    layout = hold(hold(lax.fori_loop(0, 3, push, place(wanted))))
    return jnp.where((clearance(limits, layout, layout) < 0).any(), old, layout)


def starting_layouts(
    limits: Constraints, given: Any, count: int, random: np.random.Generator
) -> tuple[Constraints, np.ndarray]:
    """`count` allowed layouts: the `given` one, moved as little as will do, and then random ones, some spread out.

    The constraints come back without the `reach` of sensors that cannot be kept from clipping.
    """
    mount, slack = limits.mount, 2 * SLACK * limits.size
    sites = scatter(mount.surface, random, max(4096, 64 * len(given)))
    _check_mount(limits, given, sites)
    sites = np.concatenate([project(mount.surface, given), sites])
    outside, away = (np.asarray(a) for a in _own_clearances(limits, sites))
    if not (outside > slack).any():
        raise InputError("the keep-out regions cover the whole mount")
    limits = limits._replace(reach=np.where(limits.reach + slack < away[outside > slack].max(), limits.reach, 0))
    usable = (outside > slack) & ((limits.reach[:, None] == 0) | (away > limits.reach[:, None] + slack))

    def build(style: str) -> np.ndarray | None:
        layout, direction = given.copy(), random.normal(size=3)
        gaps = np.linalg.norm(sites[:, None] - given[~limits.free], axis=-1).min(1, initial=limits.size)
        for sensor in np.flatnonzero(limits.free):
            if not len(choices := np.flatnonzero(usable[sensor] & (gaps > mount.spacing + slack))):
                return None
            if style == "given":
                merit = -np.linalg.norm(sites[choices] - given[sensor], axis=-1)
            elif style == "packed":
                merit = sites[choices] @ direction
            else:
                choices = random.choice(choices, random.choice([2, 6, 30]))
                merit = gaps[choices]
            layout[sensor] = sites[choices[merit.argmax()]]
            gaps = np.minimum(gaps, np.linalg.norm(sites - layout[sensor], axis=-1))
        return layout

    layouts: list[np.ndarray] = []
    for attempt in range(8 * count):
        layout = build("given" if attempt == 0 else "spread" if attempt < 2 * count else "packed")
        layouts += [] if layout is None else [layout]
        if len(layouts) == count:
            break
    if not layouts and limits.reach.any():
        return starting_layouts(limits._replace(reach=0 * limits.reach), given, count, random)
    if not layouts:
        raise InputError(
            f"found no room for {len(given)} sensors at a spacing of {1e3 * mount.spacing:.4g} mm on this mount"
        )
    return limits, np.resize(layouts, (count, *given.shape))


def _check_mount(limits: Constraints, given: np.ndarray, sites: np.ndarray) -> None:
    assert limits.volume is not None
    # The point of the mount nearest the volume's centre finds a cut that is too small for the random ones to hit.
    probes = np.concatenate([sites, project(limits.mount.surface, np.asarray(limits.volume.centre)[None])])
    if (depth := float(limits.volume.depth(probes).max())) > SLACK * limits.size:
        raise InputError(f"the mount cuts the volume, by {1e3 * depth:.3g} mm; sensors must stay outside it")
    fixed = given[~limits.free]
    apart = np.linalg.norm(fixed[:, None] - fixed, axis=-1) + np.eye(len(fixed)) * 1e9
    outside = np.asarray(_own_clearances(limits, given)[0])[~limits.free]
    for broken, cause in (
        (apart < limits.mount.spacing * (1 - 1e-9), "is closer to another than the spacing"),
        (outside < 0, "lies in a keep-out region"),
    ):
        if broken.any():
            raise InputError(f"the constraints cannot be met: a fixed sensor {cause}")
