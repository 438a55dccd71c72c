"""Opens a run's training data and evaluation sets."""

from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, Literal

from rayrl.config.data import DataConfig
from rayrl.errors import UserError
from rayrl.models.chat import Chat
from rayrl.models.vision import Vision
from rayrl.notices import logger
from rayrl.seeds import derive_seed

from .cursor import Cursor
from .feed import Feed, describe_skips, usable_rows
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
    renderer: Renderer
    sources: list[Source]
    eval_sources: list[Source]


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
    renderer = (ScoringRenderer if use == "scoring" else Renderer)(config, chat, vocab_size, use == "episodes")
    feed = Feed(cursors, renderer, config, seed, num_epochs) if cursors else None

    sets = [(source.name, source, source.examples()) for source in eval_sources]
    for cursor in cursors if config.holdout else []:
        name = "holdout" if len(cursors) == 1 else f"holdout_{cursor.source.name}"
        sets.append((name, cursor.source, cursor.examples(held_out=True)))
    found: dict[str, list[tuple[Example, Record]]] = {}
    for name, source, examples in sets:
        if name in found:
            raise UserError(f"Two evaluation sets are named {name!r}. Name their sources with NAME=PATH.")
        if source.may_be_endless and max_eval_prompts is None:
            raise UserError(f"{source.label} is a stream; set eval.max_prompts to say how much of it to evaluate on.")
        found[name], skipped = usable_rows(source, examples, renderer, max_eval_prompts)
        if skipped:
            logger.warning("Evaluation on %s skips %s.", source.label, describe_skips(skipped))

    overlap = Overlap({name: [example for example, _ in rows] for name, rows in found.items()}, kind == "task")
    overlap.report(example for cursor in tables for example in cursor.examples())
    if feed and any(source.is_stream for source in sources):
        feed.on_draw = overlap.watch
    eval_sets = {name: [record for _, record in rows] for name, rows in found.items()}
    return Data(feed, eval_sets, chat, renderer, sources, eval_sources)


def _has_pictures(tables: list[Cursor], eval_sources: list[Source], limit: int | None) -> bool:
    training = (cursor.source.examples() for cursor in tables)
    evaluation = (islice(source.examples(), limit) for source in eval_sources if limit or not source.may_be_endless)
    return any(example.pictures for example in chain(*training, *evaluation))
