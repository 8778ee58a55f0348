"""How a rig's files are written."""

import equinox as eqx


class FileConventions(eqx.Module):
    """Units and column names. The numerics never look at these.

    `count` is the field of one count in `field_unit`, and `columns` pairs sensor names with their columns' names.
    """

    length_unit: str = eqx.field(static=True, default="m")
    field_unit: str = eqx.field(static=True, default="T")
    count: float | None = eqx.field(static=True, default=None)
    time_column: str | None = eqx.field(static=True, default=None)
    time_unit: str | None = eqx.field(static=True, default=None)
    columns: tuple[tuple[str, tuple[str, ...]], ...] = eqx.field(static=True, default=())
