"""Rows from Parquet and Arrow files, and from the tables of `datasets`."""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from rayrl.errors import UserError

from .row import ArrowRow
from .text_files import Rows


def parquet_rows(file: IO[bytes], path: Path) -> Rows:
    import pyarrow.parquet

    def batches() -> Iterator[Any]:
        with pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            yield from table.iter_batches(256, use_threads=False)

    return _rows(batches(), path, "Parquet")


def arrow_rows(file: IO[bytes], path: Path) -> Rows:
    """Reads Arrow's file format, which is also Feather, or its stream format, which `datasets` writes."""
    import pyarrow.ipc

    def batches() -> Iterator[Any]:
        is_stream = file.read(6) != b"ARROW1"
        file.seek(0)
        if is_stream:
            yield from pyarrow.ipc.open_stream(file)
        else:
            table = pyarrow.ipc.open_file(file)
            yield from map(table.get_batch, range(table.num_record_batches))

    return _rows(batches(), path, "Arrow")


def row_reader(schema: Any) -> Callable[[dict[str, Any]], ArrowRow]:
    """Returns a function that converts a table's rows, keeping narrow floats as they were written.
    Python would widen a float32's 0.1 to 0.10000000149011612."""
    narrow = {field.name: field.type for field in schema if "float" in str(field.type)}  # 64 bits are a `double`
    return lambda row: ArrowRow(row, **{name: _as_written(row[name], narrow[name]) for name in narrow.keys() & row})


def with_undecoded_images(dataset: Any) -> Any:
    """Turns off a dataset's decoding of images: as pixels, they would not fit in memory."""
    import datasets

    for name, feature in (dataset.features or {}).items():
        if isinstance(feature, datasets.Image):
            dataset = dataset.cast_column(name, datasets.Image(decode=False))
        elif isinstance(getattr(feature, "feature", None), datasets.Image):
            dataset = dataset.cast_column(name, datasets.List(datasets.Image(decode=False)))
    return dataset


def _as_written(value: Any, kind: Any) -> Any:
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return value | {f.name: _as_written(value[f.name], f.type) for f in kind.fields if f.name in value}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    width = {"float": np.float32, "halffloat": np.float16}.get(str(kind)) if isinstance(value, float) else None
    return float(str(width(value))) if width else value


def _rows(batches: Iterator[Any], path: Path, name: str) -> Rows:
    import pyarrow

    numbers = itertools.count(1)
    try:
        for batch in batches:
            yield from (
                (f"{path}, row {next(numbers)}", row) for row in map(row_reader(batch.schema), batch.to_pylist())
            )
            pyarrow.default_memory_pool().release_unused()  # or Arrow's allocator keeps the finished row groups
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as {name}: {error}") from None
