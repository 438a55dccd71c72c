"""Rows from JSON and JSON Lines.

`datasets` would give every column one type (`007` becomes 7) and name no line when a file is broken.
"""

import json
import re
from pathlib import Path
from typing import IO, Any

from rayrl.config.data import DataConfig
from rayrl.errors import UserError

from .row import count_known_columns
from .text_files import Rows, check_decoded, too_deep, too_long

_BETWEEN_ROWS = re.compile(r"[\s,\ufeff\x1a]*")
_CHUNK_CHARS = 1 << 16
_ROWS_IN_ONE = 100  # a file that is one object may be as long as so many rows
_LIST_OF_ROWS = re.compile(r'"([^"]{1,100})"\s{0,99}:\s{0,99}\[\s{0,99}\{')
_BY_COLUMN = re.compile(r'\{\s*"[^"]*"\s*:\s*\{\s*"\d+"\s*:')


def json_rows(text: IO[str], path: Path, config: DataConfig) -> Rows:
    """Yields a file's objects, on one line each or not, bare or in an array. Only one is in memory at a time."""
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
            if len(buffer) - position > _longest(buffer[position : position + _CHUNK_CHARS], config):
                raise too_long(where, config) from None
            more = text.read(max(_CHUNK_CHARS, len(buffer) - position))
            buffer, position, at_end = buffer[position:] + more, 0, not more
            continue
        except ValueError as error:
            raise UserError(f"{where}: {error}.") from None
        except RecursionError:
            raise too_deep(where) from None
        check_decoded(buffer[position:end], path, line)
        for place, inner in [(where, row)] if in_array else _unwrapped(row, where, config):
            if inner is row and end - position > config.max_row_chars:
                raise too_long(where, config)
            yield place, inner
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


def _longest(start: str, config: DataConfig) -> int:
    """Returns the characters that an object which starts like this may have:
    more, if `_unwrapped` will find rows in it."""
    listed = _LIST_OF_ROWS.search(start)
    holds_rows = _BY_COLUMN.match(start) or (listed and not count_known_columns([listed[1]], config))
    return config.max_row_chars * (_ROWS_IN_ONE if holds_rows else 1)
