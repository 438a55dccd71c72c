"""A checkpoint's finished groups, written and read one at a time: together they may be gigabytes."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgpack
import numpy as np

from rayrl import storage
from rayrl.data import json_codec
from rayrl.records import Completion, Image, ScoredGroup

ARRAYS = {"token_ids": "<i4", "logprobs": "<f4", "mask": "?"}


def write_groups(path: Path, groups: Callable[[], Iterable[tuple[int, ScoredGroup]]]) -> str:
    """Writes the file, and returns its checksum. `groups` is called again for each attempt."""
    return storage.write(path, lambda: _packed(groups()))


def _packed(groups: Iterable[tuple[int, ScoredGroup]]) -> Iterator[bytes]:
    for key, group in groups:
        rest = json.dumps(json_codec.encode(replace(group, completions=())))
        yield msgpack.packb([key, rest, list(map(_fields, group.completions))], unicode_errors="surrogatepass")


def read_groups(path: Path) -> Iterator[tuple[int, ScoredGroup]]:
    with storage.reading(path) as file:
        for key, rest, rows in msgpack.Unpacker(file, max_buffer_size=0, unicode_errors="surrogatepass"):
            yield key, replace(json_codec.decode(json.loads(rest)), completions=tuple(map(_completion, rows)))


def _fields(completion: Completion) -> dict[str, Any]:
    arrays = {name: getattr(completion, name).astype(dtype).tobytes() for name, dtype in ARRAYS.items()}
    images = [list(vars(image).values()) for image in completion.images]
    return vars(completion) | arrays | {"episode": json.dumps(json_codec.encode(completion.episode)), "images": images}


def _completion(fields: dict[str, Any]) -> Completion:
    fields |= {name: np.frombuffer(fields[name], dtype) for name, dtype in ARRAYS.items()}
    fields["branches"] = tuple(map(tuple, fields.pop("forks", None) or fields.get("branches", ())))  # format 2
    fields["images"] = tuple(Image(*values) for values in fields.get("images", ()))
    return Completion(**fields | {"episode": json_codec.decode(json.loads(fields.get("episode", "null")))})
