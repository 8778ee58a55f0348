"""Error maps and flow fields on a plane."""

from typing import Any

import numpy as np
from matplotlib.colors import LogNorm

from mptjax._core.errors import InputError
from mptjax.plot.common import axes_or_new

_LABELS = {
    "position_error": (1e3, "RMS position error (mm)"),
    "orientation_error": (180 / np.pi, "RMS orientation error (°)"),
    "sigma1": (1e-3, "σ1 (mm/µT)"),
    "sigma2": (1e-6, "σ2 (A·m²/µT)"),
    "occupancy": (100, "share of the time (%)"),
    "density": (1, "density (1/m³)"),
    "velocity": (1, "mean speed (m/s)"),
    "temperature": (1, "granular temperature (m²/s²)"),
    "rate": (1, "rotation rate (rad/s)"),
    "angular_velocity": (1, "mean angular speed (rad/s)"),
}


def _chosen(data: Any, name: str | None) -> str:
    name = name or next(iter(data.data_vars))
    if name not in data or name not in _LABELS:
        raise InputError(f"cannot plot {name!r}; choose from {', '.join(n for n in data.data_vars if n in _LABELS)}")
    return name


def _scaled(values: Any, dim: str) -> np.ndarray:
    return values[dim].values * (180 / np.pi if dim == "theta" else 1e3)


def _mesh(ax: Any, values: Any, name: str, **style: Any) -> Any:
    across, up = values.dims
    scale, label = _LABELS[name]
    mesh = ax.pcolormesh(
        _scaled(values, across), _scaled(values, up), scale * values.values.T, shading="nearest", **style
    )
    ax.figure.colorbar(mesh, ax=ax, label=label)
    ax.set(
        **{
            f"{side}label": "θ (°)" if dim == "theta" else f"{dim} (mm)"
            for side, dim in zip("xy", values.dims, strict=True)
        }
    )
    ax.set_aspect("auto" if "theta" in values.dims else "equal")
    return ax


def error_map(data: Any, name: str | None = None, ax: Any = None) -> Any:
    """A variable of `mptjax.error_map` on a plane, in the paper's units. A volume is cut at its middle z."""
    name = _chosen(data, name)
    values = data[name].isel(z=data.sizes["z"] // 2) if data[name].ndim == 3 else data[name]
    finite = _LABELS[name][0] * values.values[np.isfinite(values.values)]
    if values.ndim != 2 or not len(finite):
        raise InputError("there is nothing to show: the map must be of a plane or a volume, with some finite values")
    # Singular poses would stretch the scale over many decades.
    low, high = np.quantile(finite, [0.01, 0.99])
    limits = LogNorm(0.999 * low, 1.001 * high, clip=True)
    ax = _mesh(axes_or_new(ax), values.clip(max=1e30), name, norm=limits, cmap="viridis")
    ax.set_title(", ".join(f"{dim} = {1e3 * float(values[dim]):.4g} mm" for dim in "xyz" if dim not in values.dims))
    return ax


def flow_field(data: Any, name: str | None = None, ax: Any = None, *, across: str | None = None) -> Any:
    """A gridded result of `mptjax.flow`, averaged `across` one dimension (by default the one with fewest cells).

    A vector is drawn as arrows over its size. An orientation distribution is drawn as a curve for the whole grid.
    """
    name, count = _chosen(data, name), data["count"]
    if "cosine" in data.dims:
        ax = axes_or_new(ax)
        ax.stairs(
            data[name].weighted(count).mean(count.dims),
            np.linspace(-1, 1, data.sizes["cosine"] + 1),
            fill=True,
            alpha=0.6,
        )
        ax.axhline(0.5, color="0.4", linestyle=":", label="random orientation")
        ax.set(xlabel="cosine of the angle to the axis", ylabel="probability density")
        ax.legend(fontsize="small")
        return ax
    across = across or min((count.dims[i] for i in (1, 2, 0)), key=count.sizes.get)
    if across not in count.dims:
        raise InputError(f"across must be one of {', '.join(count.dims)}, got {across!r}")
    if name in ("occupancy", "density"):
        values = data[name].sum(across, min_count=1) / (data.sizes[across] if name == "density" else 1)
    else:
        values = data[name].weighted(count).mean(across)
    if "component" not in values.dims:
        return _mesh(axes_or_new(ax), values, name, cmap="viridis")
    size = np.sqrt((values**2).sum("component", skipna=False))
    ax = _mesh(axes_or_new(ax), size, name, cmap="YlGnBu", alpha=0.8)
    if (arrows := np.ma.masked_invalid([values.sel(component=dim).values.T for dim in size.dims])).any():
        ax.quiver(
            *(_scaled(size, dim) for dim in size.dims),
            *arrows,
            pivot="middle",
            scale=np.hypot(*arrows).max() * size.shape[0],
        )
    return ax
