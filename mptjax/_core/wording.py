"""Numbers as people read them."""

from typing import SupportsFloat


def in_units(value: SupportsFloat, unit: str) -> str:
    """Three digits, with the prefix that suits: 0.000305 m is "0.305 mm"."""
    value = float(value)
    size, prefix = next(
        (pair for pair in ((1.0, ""), (1e-3, "m"), (1e-6, "µ")) if abs(value) >= pair[0] / 10), (1e-9, "n")
    )
    return f"{value / size:.3g} {prefix}{unit}"
