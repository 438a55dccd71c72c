"""A checkpoint's finished groups, written and read one at a time: together they may be gigabytes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import msgpack
import numpy as np

from rayrl.data import json_codec
from rayrl.records import Completion, ScoredGroup

ARRAYS = {"token_ids": "<i4", "logprobs": "<f4", "mask": "?"}


def write_groups(path: Path, groups: Iterable[tuple[int, ScoredGroup]]) -> None:
    with path.open("wb") as file:
        for key, group in groups:
            rest = json.dumps(json_codec.encode(replace(group, completions=())))
            completions = [
                vars(each) | {name: getattr(each, name).astype(dtype).tobytes() for name, dtype in ARRAYS.items()}
                for each in group.completions
            ]
            msgpack.pack([key, rest, completions], file, unicode_errors="surrogatepass")


def read_groups(path: Path) -> Iterator[tuple[int, ScoredGroup]]:
    with path.open("rb") as file:
        for key, rest, rows in msgpack.Unpacker(file, max_buffer_size=0, unicode_errors="surrogatepass"):
            completions = tuple(
                Completion(**row | {name: np.frombuffer(row[name], dtype) for name, dtype in ARRAYS.items()})
                for row in rows
            )
            yield key, replace(json_codec.decode(json.loads(rest)), completions=completions)
