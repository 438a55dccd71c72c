"""Rows from JSON, CSV and Parquet files, each with its place in the file.

`datasets` would give every column one type (`007` becomes 7) and name no line when a file is broken, so text files
go through the standard library's parsers.
"""

import csv
import io
import itertools
import json
import logging
import lzma
import re
import sys
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import fsspec

from rayrl.config.data import DataConfig
from rayrl.errors import UserError

from .shapes import count_known_columns, plain_name

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

logger = logging.getLogger("rayrl")

Rows = Iterator[tuple[str, Any]]  # (where, row)

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
DATA_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_DAMAGED = (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)
_UNDECODED = re.compile("[\udc80-\udcff]")
_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_CHUNK_CHARS = 1 << 16
_MAX_TITLE_LINES = 50


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def read_file(path: Path, config: DataConfig) -> Rows:
    suffix = uncompressed(path).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise UserError(f"{path} is a spreadsheet; save it as CSV.")
    try:
        if suffix == ".parquet":
            yield from _parquet_rows(path)
            return
        with _open_bytes(path) as raw:
            head = raw.read(256)
        encoding = marked if (marked := json.detect_encoding(head)) != "utf-8" else config.encoding
        looks_like_json = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n").startswith(("{", "["))
        is_json = suffix in JSON_SUFFIXES or (suffix not in DATA_SUFFIXES and looks_like_json)
        with io.TextIOWrapper(_open_bytes(path), encoding, "surrogateescape") as text:
            yield from (_json_rows if is_json else _table_rows)(text, path, config)
    except (OSError, UnicodeError, RecursionError, *_DAMAGED) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def too_long(where: str, config: DataConfig) -> UserError:
    return UserError(f"{where}: the row is longer than data.max_row_chars ({config.max_row_chars:,} characters).")


def _open_bytes(path: Path) -> IO[bytes]:
    if path.suffix.lower() != ".zip":
        return fsspec.filesystem("file").open(path, compression="infer")
    with zipfile.ZipFile(path) as archive:  # fsspec would read the first entry, whatever else there is
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            raise UserError(f"{path} holds {len(names)} files; unpack it and give the folder.")
        return archive.open(names[0])


def _check_decoded(text: str, path: Path, first_line: int) -> None:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(
            f"{path}, line {line}: byte 0x{ord(bad[0]) - 0xDC00:02x} does not fit the encoding. "
            "Save the file as UTF-8, or set data.encoding (such as cp1252 or gbk)."
        )


def _parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    try:
        with _open_bytes(path) as raw, pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False) as file:
            numbers = itertools.count(1)
            for batch in file.iter_batches(256, use_threads=False):
                yield from ((f"{path}, row {next(numbers)}", row) for row in batch.to_pylist())
                pyarrow.default_memory_pool().release_unused()  # or Arrow's allocator keeps the finished row groups
    except pyarrow.ArrowException as error:
        raise UserError(f"{path} cannot be read as Parquet: {error}") from None


def _json_rows(text: IO[str], path: Path, config: DataConfig) -> Rows:
    """Objects one after another, on one line each or not, bare or in an array. Only one is in memory at a time."""
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats)
    buffer, position, line, in_array, at_end = "", 0, 1, False, False
    while True:
        gap = _BETWEEN_ROWS.match(buffer, position)
        assert gap
        position, line = gap.end(), line + gap[0].count("\n")
        where = f"{path}, line {line}"
        if buffer.startswith("]" if in_array else "[", position):
            position, in_array = position + 1, not in_array
            continue
        if at_end and position == len(buffer):
            if in_array:
                raise UserError(f"{where}: the file ends before the array's closing ]. Is it cut off?")
            return
        try:
            row, end = decoder.raw_decode(buffer, position)
        except json.JSONDecodeError as error:
            # The buffer can end inside a string, or inside a short token such as `-Infinity` or `\ud83d\ude00`.
            cut_short = error.msg.startswith("Unterminated") or error.pos > len(buffer) - 16
            if at_end or not cut_short:
                at = line + buffer.count("\n", position, error.pos)
                near = buffer[max(position, error.pos - 20) : error.pos + 20]
                cause = error.msg.removesuffix(" at") + ("" if at == line else f" on line {at}")
                raise UserError(f"{where}: not valid JSON: {cause}, near {near!r}.") from None
            if len(buffer) - position > config.max_row_chars:
                raise too_long(where, config) from None
            more = text.read(max(_CHUNK_CHARS, len(buffer) - position))
            buffer, position, at_end = buffer[position:] + more, 0, not more
            continue
        except ValueError as error:
            raise UserError(f"{where}: {error}.") from None
        if end - position > config.max_row_chars:
            raise too_long(where, config)
        _check_decoded(buffer[position:end], path, line)
        yield from [(where, row)] if in_array else _unwrapped(row, where, config)
        position, line = end, line + buffer.count("\n", position, end)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    row = dict(pairs)
    if len(row) < len(pairs):
        for key, value in pairs:
            if row[key] != value:
                raise ValueError(f"{key!r} is given twice, with different values")
    return row


def _unwrapped(row: Any, where: str, config: DataConfig) -> Rows:
    """Opens {"data": [rows]} and pandas' {column: {row number: value}}, and passes on anything else."""
    values = list(row.values()) if isinstance(row, dict) else []
    if values and all(isinstance(value, dict) and value and all(map(str.isdigit, value)) for value in values):
        rows = [{name: cells.get(key) for name, cells in row.items()} for key in {k: 0 for v in values for k in v}]
    else:
        lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
        if len(lists) != 1 or count_known_columns(row, config) or not count_known_columns(lists[0][0], config):
            yield where, row
            return
        rows = lists[0]
    for number, inner in enumerate(rows, 1):
        yield f"{where}, row {number}", inner


def _lines(text: IO[str], path: Path, config: DataConfig) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(config.max_row_chars + 2), ""), 1):
        if len(line) > config.max_row_chars + 1:
            raise too_long(f"{path}, line {number}", config)
        _check_decoded(line, path, number)
        yield line.lstrip("\ufeff").rstrip("\x1a")


def _find_header(lines: list[str], path: Path, config: DataConfig) -> tuple[int, str]:
    """The first line, and the delimiter, that give the most known column names."""

    def rank(choice: tuple[int, str]) -> tuple[int, bool]:
        cells = [cell.strip().strip('"') for cell in lines[choice[0]].split(choice[1])]
        num_known = count_known_columns(cells, config)
        return num_known, num_known > 0 and sum(map(bool, cells)) > 1

    delimiters = "\t,;|" if uncompressed(path).suffix.lower() == ".tsv" else ",;\t|"
    best = max(itertools.product(range(len(lines)), delimiters), key=rank)
    if not rank(best)[0]:
        raise UserError(
            f"{path}, line 1: found no header with a prompt column; the file starts with {lines[0].strip()[:80]!r}. "
            "Add a header such as `prompt,answer`, or set data.prompt_column."
        )
    return best


def _table_rows(text: IO[str], path: Path, config: DataConfig) -> Rows:
    """Every cell stays text."""
    lines = _lines(text, path, config)
    head = list(itertools.islice(lines, _MAX_TITLE_LINES))
    if not head:
        return
    start, delimiter = _find_header(head, path, config)
    if any(line.strip() for line in head[:start]):
        logger.info("%s: the header is on line %d; the lines above it are not data.", path, start + 1)
    padded = delimiter + " " in head[start]
    csv.field_size_limit(max(csv.field_size_limit(), config.max_row_chars))
    reader = csv.reader(itertools.chain(head[start:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = start + 1
    try:
        header = [name.strip() for name in next(reader)]
        names = [plain_name(name) for name in header if name]
        if len(set(names)) < len(names):
            raise UserError(f"{path}, line {line}: two columns are named {max(names, key=names.count)!r}.")
        width = max(i for i, name in enumerate(header, 1) if name)
        line = start + reader.line_num + 1
        for cells in reader:
            where, line = f"{path}, line {line}", start + reader.line_num + 1
            stripped = [cell.strip() for cell in cells]
            if sum(map(len, cells)) > config.max_row_chars:
                raise too_long(where, config)
            if stripped == header:
                logger.info("%s repeats the header; it is not data.", where)
            elif any(stripped):
                if len(cells) < width or any(stripped[len(header) :]):
                    raise UserError(
                        f"{where}: the header has {width} columns but this row has {len(cells)}. "
                        f"Give every column a cell, and put quotes around a cell that holds {delimiter!r}."
                    )
                pairs = enumerate(zip(header, stripped if padded else cells, strict=False), 1)
                yield where, {name or f"column_{i}": cell for i, (name, cell) in pairs if name or cell}
    except csv.Error as error:
        raise UserError(
            f'{path}, line {line}: broken quoting ({error}). Put quotes around the whole cell, and write "" for a '
            "quote inside it."
        ) from None
