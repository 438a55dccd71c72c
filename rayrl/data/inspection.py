"""What `rayrl data` and `rayrl check` show."""

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from rayrl.config.data import DataConfig
from rayrl.errors import Unusable
from rayrl.images import PLACE, TAG
from rayrl.notices import logger
from rayrl.records import Prompt

from .feed import no_usable_row
from .rendering import Renderer
from .shapes import Kind
from .sources import Source, find_sources

_NUM_EXAMPLES = 8


@dataclass(frozen=True)
class Survey:
    num_rows: int  # rows looked at, skipped ones included
    is_complete: bool  # whether those are all the rows
    examples: list[Any]  # the first usable rows of each source, as Prompt or ScoredGroup
    prompt_tokens: dict[str, int]  # min, p50, p90, p99 and max over the usable rows
    response_tokens: dict[str, int]  # the same for SFT and DPO, else empty
    skipped: list[tuple[str, str]]  # (file and line, reason)


def read_rows(config: DataConfig, kind: Kind | None = None) -> Iterator[dict[str, Any]]:
    """The rows of `config.path` as JSON data: what rayrl takes from each, then the columns that it only passes on."""
    for source in find_sources(config.path, None, config, kind, "train", sees_images=True):
        skipped: Counter[str] = Counter()
        for example in source.examples():
            if example.problem:
                logger.warning("%s is skipped because %s.", example.where, example.problem)
                skipped[example.problem] += 1
                continue
            if not (example.prompt or example.is_raw):
                logger.warning("%s would be skipped and counted, because the prompt is empty.", example.where)
            names = ("response",) if len(example.responses) == 1 else ("chosen", "rejected")
            row: dict[str, Any] = {"system": example.system} if example.system else {}
            row["prompt"] = example.prompt
            row |= zip(names, example.responses, strict=True) if example.responses else {"answer": example.answer}
            row |= {key: value for key, value in example.columns.items() if key not in (*row, *example.used)}
            text = json.dumps(row, default=str)
            yield json.loads(text.replace(json.dumps(PLACE)[1:-1], TAG), parse_constant=str)
        if skipped.total() > example.number:
            raise no_usable_row(source, skipped)


def survey(sources: list[Source], renderer: Renderer, limit: int) -> Survey:
    """Tokenises the first `limit` rows of each source."""
    examples, skipped, prompt_lengths, is_complete = [], [], [], True
    response_lengths: list[int] = []
    for source in sources:
        rows, records = source.examples(), []
        for example in itertools.islice(rows, limit):
            try:
                records.append(renderer.render(example, example.number, 0, source.name))
            except Unusable as reason:
                skipped.append((example.where, str(reason)))
        is_complete &= next(rows, None) is None
        examples += records[:_NUM_EXAMPLES]
        for record in records:
            prompt_lengths.append(len((record if isinstance(record, Prompt) else record.prompt).token_ids))
            response_lengths += [] if isinstance(record, Prompt) else [len(c.token_ids) for c in record.completions]
    num_rows = len(prompt_lengths) + len(skipped)
    return Survey(
        num_rows, is_complete, examples, _percentiles(prompt_lengths), _percentiles(response_lengths), skipped
    )


def _percentiles(lengths: list[int]) -> dict[str, int]:
    points = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100} if lengths else {}
    return {name: int(np.percentile(lengths, point, method="inverted_cdf")) for name, point in points.items()}
