"""Opens a data file, and hands it to the reader of its format."""

import io
import json
import lzma
import sys
import zipfile
import zlib
from pathlib import Path
from typing import IO

from fsspec.compression import compr
from fsspec.utils import infer_compression

from rayrl import notices, storage
from rayrl.config.data import DataConfig
from rayrl.errors import UserError

from .arrow_files import arrow_rows, parquet_rows
from .json_files import json_rows
from .tables import table_rows, workbook_rows
from .text_files import Rows

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
DATA_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".parquet")
_BINARY = dict.fromkeys((".parquet", ".pq", ".parq"), parquet_rows) | dict.fromkeys((".arrow", ".feather"), arrow_rows)
_WORKBOOKS = (".xlsx", ".xlsm")
OTHER_SUFFIXES = (*_BINARY, *_WORKBOOKS)  # in a folder these are often caches and notes, so they count only alone
_COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".zip")
_DAMAGED = (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error, zstd.ZstdError)


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in _COMPRESSED else path


def read_file(path: Path, config: DataConfig, once: notices.Once) -> Rows:
    suffix = uncompressed(path).suffix.lower()
    if suffix in (".xls", ".ods"):
        raise UserError(f"{path} is a spreadsheet that rayrl cannot read; save it as .xlsx or CSV.")
    try:
        with _open_bytes(path) as raw:
            if suffix in _BINARY:
                yield from _BINARY[suffix](raw, path)
                return
            if suffix in _WORKBOOKS:
                yield from workbook_rows(raw, path, config, once)
                return
            head = raw.read(256)
        if head.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
            raise UserError(f"{path} holds Parquet or Arrow data; give it a name that ends in .parquet or .arrow.")
        encoding = marked if (marked := json.detect_encoding(head)) != "utf-8" else config.encoding
        looks_like_json = head.decode(encoding, "ignore").lstrip("\ufeff \t\r\n").startswith(("{", "["))
        with io.TextIOWrapper(_open_bytes(path), encoding, "surrogateescape") as text:
            if suffix in JSON_SUFFIXES or (suffix not in DATA_SUFFIXES and looks_like_json):
                yield from json_rows(text, path, config)
            else:
                yield from table_rows(text, path, config, once, "\t,;|" if suffix == ".tsv" else ",;\t|")
    except (OSError, UnicodeError, *_DAMAGED) as error:
        raise UserError(f"{path} cannot be read: {error}") from None


def _open_bytes(path: Path) -> IO[bytes]:
    if path.suffix.lower() != ".zip":
        return compr[infer_compression(path.name)](storage.reading(path), mode="r")
    # fsspec would read the first entry, whatever else there is.
    with zipfile.ZipFile(storage.reading(path)) as archive:
        names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
        if len(names) != 1:
            raise UserError(f"{path} holds {len(names)} files; unpack it and give the folder.")
        return archive.open(names[0])
