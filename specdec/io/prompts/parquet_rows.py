"""Streams the rows of a Parquet file."""

import os
from collections.abc import Iterator
from typing import Any

from specdec.io.prompts.fields import Fields
from specdec.io.prompts.source import Source

_BATCH_ROWS = 256


def parquet_rows(source: Source) -> Iterator[tuple[int, Fields]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise source.error(None, "Parquet needs pyarrow. Install specdec[parquet]") from None

    try:
        with open(os.path.expanduser(source.name), "rb") as file:
            batches = pyarrow.parquet.ParquetFile(file).iter_batches(_BATCH_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                pairs = [(name, _nested(value)) for name, value in row.items()]
                yield number, Fields(pairs, from_table=True)
    except (OSError, ValueError, pyarrow.ArrowException) as error:
        problem = f"cannot read it as Parquet ({str(error).rstrip('.'):.200}). Check the file"
        raise source.error(None, problem) from error


def _nested(value: Any) -> Any:
    """A column's objects all share one set of keys, so null stands for a key that was absent."""
    if isinstance(value, dict):
        return Fields([(key, _nested(item)) for key, item in value.items() if item is not None])
    return [_nested(item) for item in value] if isinstance(value, list) else value
