"""How a rig's files are written."""

import equinox as eqx


class FileConventions(eqx.Module):
    """Units and column names. The numerics never look at these.

    `count` and `volt` are the fields of one count and one volt in `field_unit`. `columns` pairs sensor names with
    their columns, and `reference` has those of the true position and direction. A column is a name, or a number that
    counts from 1. `dataset` chooses among the runs of a file.
    """

    length_unit: str = eqx.field(static=True, default="m")
    field_unit: str = eqx.field(static=True, default="T")
    count: float | None = eqx.field(static=True, default=None)
    time_column: str | int | None = eqx.field(static=True, default=None)
    time_unit: str | None = eqx.field(static=True, default=None)
    columns: tuple[tuple[str, tuple[str | int, ...]], ...] = eqx.field(static=True, default=())
    dataset: str | None = eqx.field(static=True, default=None)
    volt: float | None = eqx.field(static=True, default=None)
    reference: tuple[str | int, ...] | None = eqx.field(static=True, default=None)
