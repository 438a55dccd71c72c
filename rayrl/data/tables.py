"""Rows from CSV, TSV and Excel files. Every cell stays text."""

import csv
import datetime
import io
import itertools
import logging
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import IO

from rayrl.config.data import DataConfig
from rayrl.errors import UserError
from rayrl.notices import WarnOnce

from .messages import plain_name
from .shapes import count_known_columns
from .text_files import Rows, check_decoded, too_long

_MAX_TITLE_LINES = 50
_SURE_NAMES = ("prompt", "question", "problem", "instruction", "messages", "conversations", "text")


def table_rows(text: IO[str], path: Path, config: DataConfig, tell: WarnOnce, delimiters: str) -> Rows:
    lines = _lines(text, path, config)
    head = list(itertools.islice(lines, _MAX_TITLE_LINES))
    if not head:
        return
    start, delimiter = _find_header(head, delimiters, path, config, tell)
    padded = delimiter + " " in head[start]
    csv.field_size_limit(max(csv.field_size_limit(), config.max_row_chars))
    records = _records(itertools.chain(head[start:], lines), start + 1, delimiter, padded, path)
    where, cells = next(records)
    header = [name.strip() for name in cells]
    names = [plain_name(name) for name in header if name]
    if len(set(names)) < len(names):
        raise UserError(f"{where}: two columns are named {Counter(names).most_common(1)[0][0]!r}.")
    width = max(i for i, name in enumerate(header, 1) if name)
    for where, cells in records:
        stripped = [cell.strip() for cell in cells]
        if sum(map(len, cells)) > config.max_row_chars:
            raise too_long(where, config)
        if stripped == header:
            tell(where, f"{where} repeats the header; it is not data.", logging.INFO)
        elif any(stripped):
            if len(cells) < width or any(stripped[len(header) :]):
                raise UserError(
                    f"{where}: the header has {width} columns but this row has {len(cells)}. "
                    f"Give every column a cell, and put quotes around a cell that holds {delimiter!r}."
                )
            if stripped[0].lower().rstrip(":") in ("total", "totals", "subtotal"):
                tell(where, f"{where} looks like a row of totals, but is read as data. Remove it if it is one.")
            pairs = enumerate(zip(header, stripped if padded else cells, strict=False), 1)
            yield where, {name or f"column_{i}": cell for i, (name, cell) in pairs if name or cell}


def workbook_rows(file: IO[bytes], path: Path, config: DataConfig, tell: WarnOnce) -> Rows:
    """The one sheet that has a known column, read as the CSV file that it would be saved as."""
    import openpyxl

    try:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)
    except KeyError as error:
        raise UserError(f"{path} is not an Excel workbook: {error}.") from None
    with closing(book):
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # some programs record them wrongly
        sheets = [
            sheet
            for sheet in book.worksheets
            if any(count_known_columns(row, config) for row in itertools.islice(sheet.values, _MAX_TITLE_LINES))
        ] or book.worksheets[:1]
        if len(sheets) > 1:
            names = ", ".join(sheet.title for sheet in sheets)
            raise UserError(f"{path} has data on several sheets ({names}); save each as a file of its own.")
        rows = list(sheets[0].values)
    dated = (n for n, row in enumerate(rows, 1) if any(isinstance(cell, datetime.date | datetime.time) for cell in row))
    if number := next(dated, None):
        tell(path, f"{path}, row {number} holds a date. If it was typed as 1/2 or the like, format it as text.")
    width, text = max(map(len, rows), default=0), io.StringIO(newline=None)
    csv.writer(text).writerows([*row, *[None] * (width - len(row))] for row in rows)
    text.seek(0)
    yield from table_rows(text, path, config, tell, ",")


def _lines(text: IO[str], path: Path, config: DataConfig) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(config.max_row_chars + 2), ""), 1):
        if len(line) > config.max_row_chars + 1:
            raise too_long(f"{path}, line {number}", config)
        check_decoded(line, path, number)
        yield line.lstrip("\ufeff").rstrip("\x1a")


def _records(lines: Iterator[str], number: int, delimiter: str, padded: bool, path: Path) -> Rows:
    """Many programs write TSV with no quoting, so there a quote that encloses no cell is part of the text."""
    again: deque[str] = deque()
    taken: list[str] = []
    width = 0  # of the header

    def next_line() -> str | None:
        if (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
        return line

    while True:
        try:
            cells = next(csv.reader(iter(next_line, None), delimiter=delimiter, skipinitialspace=padded, strict=True))
            if delimiter == "\t" and len(taken) > 1 < width and all(line.count("\t") + 1 == width for line in taken):
                raise csv.Error  # each line is a whole row, and their quotes pair up by chance
        except StopIteration:
            return
        except csv.Error as error:
            if delimiter != "\t":
                raise UserError(
                    f'{path}, line {number}: broken quoting ({error}). Put quotes around the whole cell, and write "" '
                    "for a quote inside it."
                ) from None
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].removesuffix("\n").split(delimiter)
        yield f"{path}, line {number}", cells
        number, width = number + len(taken), width or len(cells)
        taken.clear()


def _find_header(lines: list[str], delimiters: str, path: Path, config: DataConfig, tell: WarnOnce) -> tuple[int, str]:
    """The first line, and the delimiter, that give the most known column names."""

    def cells_of(index: int, delimiter: str) -> list[str]:
        return [text for cell in lines[index].split(delimiter) if (text := cell.strip().strip('"'))]

    def rank(choice: tuple[int, str]) -> tuple[int, bool]:
        num_known = count_known_columns(cells := cells_of(*choice), config)
        return num_known, num_known > 0 and len(cells) > 1

    start, delimiter = max(itertools.product(range(len(lines)), delimiters), key=rank)
    cells, num_known = cells_of(start, delimiter), rank((start, delimiter))[0]
    # A row of data may well hold a word such as `input`.
    follows_data = start > 0 and len(cells_of(start - 1, delimiter)) == len(cells)
    sure_names = {plain_name(name) for name in (*_SURE_NAMES, config.prompt_column) if name}
    is_sure = num_known > 1 or any(plain_name(cell) in sure_names for cell in cells)
    phrases = [] if is_sure else [cell for cell in cells if len(cell.split()) > 2]
    if not num_known or (not is_sure and (follows_data or any(cell.endswith("?") for cell in phrases))):
        raise UserError(
            f"{path}, line 1: found no header with a prompt column; the file starts with {lines[0].strip()[:80]!r}. "
            "Add a header such as `prompt,answer`, or set data.prompt_column."
        )
    if phrases:
        tell(
            (path, "header"), f"{path}: line {start + 1} is taken for the header. If it is a row of data, add a header."
        )
    if any(line.strip() for line in lines[:start]):
        level = logging.WARNING if follows_data else logging.INFO
        tell((path, "title"), f"{path}: the header is on line {start + 1}; the lines above it are not data.", level)
    return start, delimiter
