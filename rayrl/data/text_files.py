"""What the readers of JSON and of tables share."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rayrl.config.data import DataConfig
from rayrl.errors import UserError

Rows = Iterator[tuple[str, Any]]  # (where, row)

MAX_DEPTH = 200  # of lists and objects within a row

_UNDECODED = re.compile("[\udc80-\udcff]")


def too_long(where: str, config: DataConfig) -> UserError:
    return UserError(f"{where}: the row is longer than data.max_row_chars ({config.max_row_chars:,} characters).")


def too_deep(where: str) -> UserError:
    return UserError(f"{where}: the row's lists and objects are nested over {MAX_DEPTH} deep, which is the limit.")


def check_decoded(text: str, path: Path, first_line: int) -> None:
    if not text.isascii() and (bad := _UNDECODED.search(text)):
        line = first_line + text.count("\n", 0, bad.start())
        raise UserError(
            f"{path}, line {line}: byte 0x{ord(bad[0]) - 0xDC00:02x} does not fit the encoding. "
            "Save the file as UTF-8, or set data.encoding (such as cp1252 or gbk)."
        )
