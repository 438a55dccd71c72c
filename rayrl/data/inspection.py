"""Reads rows as `rayrl data` shows them."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from rayrl import notices
from rayrl.config.data import DataConfig
from rayrl.images import PLACE, TAG

from .screening import no_usable_row
from .shapes import Kind
from .sources import find_sources


def read_rows(config: DataConfig, kind: Kind | None = None) -> Iterator[dict[str, Any]]:
    """Yields the rows of `config.path` as JSON data: what rayrl takes from each,
    then the columns that it only passes on."""
    for source in find_sources(config.path, None, config, kind, "train", sees_images=True):
        skipped: Counter[str] = Counter()
        for example in source.examples():
            if example.exclusion:
                notices.ROW_SKIPPED(where=example.where, reason=example.exclusion)
                continue
            if example.problem:
                notices.ROW_SKIPPED(where=example.where, reason=example.problem)
                skipped[example.problem] += 1
                continue
            if not (example.prompt or example.is_raw):
                notices.ROW_SKIPPED(where=example.where, reason="the prompt is empty")
            names = ("response",) if len(example.responses) == 1 else ("chosen", "rejected")
            row: dict[str, Any] = {"system": example.system} if example.system else {}
            row["prompt"] = example.prompt
            row |= zip(names, example.responses, strict=True) if example.responses else {"answer": example.answer}
            row |= {key: value for key, value in example.columns.items() if key not in (*row, *example.used)}
            text = json.dumps(row, default=str)
            yield json.loads(text.replace(json.dumps(PLACE)[1:-1], TAG), parse_constant=str)
        if skipped.total() > example.number:
            raise no_usable_row(source.label, skipped)
