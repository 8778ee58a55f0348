"""Parquet files as tables."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from mptjax.io import limits
from mptjax.io.labels import attributes, label, remarks
from mptjax.io.table import BATCH_VALUES, METADATA_PREFIX, SAMPLE_ROWS, Batch, Table, reading
from mptjax.io.triples import with_triples


def open_parquet(path: Path) -> Table:
    with reading(path, "Parquet"), pq.ParquetFile(path) as file:
        limits.check_width(path, file.metadata.num_columns)
        size = 4 * file.metadata.num_rows * file.metadata.num_columns
        limit = max(limits.MAX_UNPACKED_BYTES, limits.MAX_RATIO * path.stat().st_size)
        limits.check_unpacked(path, size, limit, "Save it in several files")
        schema, texts = file.schema_arrow, _texts(file.metadata.metadata)
        shared = _shared_attributes(texts)
    names = schema.names

    def read(numbers: Sequence[int], others: Sequence[int], sample: bool) -> Iterator[Batch]:
        wanted, done = [*numbers, *others], 0
        step = SAMPLE_ROWS if sample else max(1, BATCH_VALUES // len(wanted))
        with reading(path, "Parquet"), pq.ParquetFile(path, buffer_size=1 << 18, pre_buffer=False) as file:
            for part in file.iter_batches(step, columns=[names[i] for i in wanted]):
                rows, done = done + 1 + np.arange(len(part)), done + len(part)
                yield Batch({i: part[names[i]] for i in wanted}, rows, done / file.metadata.num_rows)

    stated = [attributes(_texts(field.metadata)) for field in schema]
    labels = [label(name, stated[i], [shared], (i, len(names))) for i, name in enumerate(names)]
    own = {key.removeprefix(METADATA_PREFIX): text for key, text in texts.items() if key.startswith(METADATA_PREFIX)}
    nested = [i for i, field in enumerate(schema) if not pa.types.is_primitive(field.type) and field.name != "status"]
    return with_triples(
        Table(path, names, read, labels, metadata=own, remarks=lambda: remarks([shared, *stated])), nested
    )


def _texts(metadata: Mapping[bytes, bytes] | None) -> dict[str, str]:
    return {key.decode(errors="replace"): value.decode(errors="replace") for key, value in (metadata or {}).items()}


def _shared_attributes(texts: dict[str, str]) -> dict[str, Any]:
    """The file's metadata, with the `attrs` of the pandas table that it came from."""
    found = {key: text for key, text in texts.items() if not key.lower().startswith(("arrow:", "pandas", "mptjax_"))}
    return attributes(found | json.loads(texts.get("PANDAS_ATTRS", "{}")))
