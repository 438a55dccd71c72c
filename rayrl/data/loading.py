"""Opens a run's training data and evaluation sets."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal

from rayrl.config.data import DataConfig
from rayrl.errors import Unusable, UserError
from rayrl.models.chat import Chat
from rayrl.models.vision import Vision
from rayrl.notices import logger
from rayrl.seeds import derive_seed

from .cursor import Cursor
from .feed import Feed, describe_skips, gives_nothing, no_usable_row
from .overlap import Overlap
from .rendering import Record, Renderer
from .scoring import ScoringRenderer
from .shapes import Example, Kind
from .sources import Source, find_sources

Use = Literal["plain", "episodes", "scoring"]


@dataclass(frozen=True)
class Data:
    train: Feed | None
    eval_sets: dict[str, list[Any]]  # of Prompt or ScoredGroup, as the feed
    chat: Chat


def open_data(
    config: DataConfig,
    kind: Kind,
    tokenizer: Any,
    *,
    seed: int,
    num_epochs: int | None,
    dataset: Any = None,
    eval_dataset: Any = None,
    max_eval_prompts: int | None = None,
    vocab_size: int | None = None,
    use: Use = "plain",
    vision: Vision | None = None,
) -> Data:
    """`dataset` and `eval_dataset` take the place of the config's paths. `num_epochs` None is for ever.
    The chat keeps `vision` only if there are pictures, or may be."""
    sources = find_sources(config.path, dataset, config, kind, "train", bool(vision))
    if config.weights and len(config.weights) != len(sources):
        raise UserError(f"data.weights has {len(config.weights)} values for {len(sources)} training sources.")
    cursors = [Cursor(source, config, derive_seed(seed, "data", index)) for index, source in enumerate(sources)]
    tables = [cursor for cursor in cursors if not cursor.source.is_stream]
    eval_sources = find_sources(config.eval_path, eval_dataset, config, kind, "test", bool(vision))
    if vision and not _has_pictures(tables, eval_sources, max_eval_prompts):
        may_come = vision.is_asked_for or use == "episodes" or len(tables) < len(cursors)
        if not (may_come and use != "scoring" and vision.is_usable):
            vision = None
            for source in (*sources, *eval_sources):
                source.reader.sees_images = False
    chat = Chat(tokenizer, config, vision=vision)
    renderer = renderer_for(use, config, chat, vocab_size)
    feed = Feed(cursors, renderer, config, seed, num_epochs) if cursors else None

    sets = [(source.name, source, source.examples()) for source in eval_sources]
    for cursor in cursors if config.holdout else []:
        name = "holdout" if len(cursors) == 1 else f"holdout_{cursor.source.name}"
        sets.append((name, cursor.source, cursor.examples(held_out=True)))
    found: dict[str, list[tuple[Example, Record]]] = {}
    for name, source, examples in sets:
        if name in found:
            raise UserError(f"Two evaluation sets are named {name!r}. Name their sources with NAME=PATH.")
        found[name] = _eval_set(source, examples, renderer, max_eval_prompts)

    overlap = Overlap({name: [example for example, _ in rows] for name, rows in found.items()}, kind == "task")
    overlap.report(example for cursor in tables for example in cursor.examples())
    if feed and any(source.is_stream for source in sources):
        feed.on_draw = overlap.watch
    return Data(feed, {name: [record for _, record in rows] for name, rows in found.items()}, chat)


def renderer_for(use: Use, config: DataConfig, chat: Chat, vocab_size: int | None) -> Renderer:
    return (ScoringRenderer if use == "scoring" else Renderer)(config, chat, vocab_size, use == "episodes")


def _has_pictures(tables: list[Cursor], eval_sources: list[Source], limit: int | None) -> bool:
    training = (cursor.examples(held_out=held_out) for cursor in tables for held_out in (False, True))
    evaluation = (islice(source.examples(), limit) for source in eval_sources if limit or not source.may_be_endless)
    return any(example.pictures for example in chain(*training, *evaluation))


def _eval_set(
    source: Source, examples: Iterable[Example], renderer: Renderer, limit: int | None
) -> list[tuple[Example, Record]]:
    if source.may_be_endless and limit is None:
        raise UserError(f"{source.label} is a stream; set eval.max_prompts to say how much of it to evaluate on.")
    records = []
    skipped: Counter[str] = Counter()
    for example in examples:
        try:
            records.append((example, renderer.render(example, example.number, 0, source.name)))
        except Unusable as reason:
            skipped[str(reason)] += 1
        if len(records) == limit or gives_nothing(source, skipped):
            break
    if not records:
        raise no_usable_row(source, skipped)
    if skipped:
        logger.warning("Evaluation on %s skips %s.", source.label, describe_skips(skipped))
    return records
