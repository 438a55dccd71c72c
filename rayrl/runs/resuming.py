"""Whether a start fits the run that its folder holds, and what it takes over from that run. Nothing here writes."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import zip_longest
from pathlib import Path
from typing import Any

from rayrl import storage
from rayrl.config import Config, with_options
from rayrl.config.options import all_options
from rayrl.errors import UserError
from rayrl.models.identity import changed, pinned

from .checkpoints import CheckpointStore, ObjectCheckpointStore
from .code_file import Codes, changed_code
from .options import BEFORE_THE_OPTION, KEPT_UNLESS_GIVEN, Change, by_dotted_name, find_changes

STATUS = "run.json"
EVALUATION_DATA, TRAINING_DATA, IMAGES = "the evaluation data", "the training data", "the training data's images"
UNREAD = "-"  # in place of an image's checksum


@dataclass(frozen=True)
class Inputs:
    """What a run's options do not show: the user's code, and fingerprints of the models and data that they name."""

    code: Codes = field(default_factory=dict)
    models: Mapping[str, str] = field(default_factory=dict)
    data: Mapping[str, str] = field(default_factory=dict)


def read_status(path: Path) -> dict[str, Any] | None:
    """`finished`, `options`, `models` and `data` of the run in this folder, or None if it holds no run.

    The options are kept apart from config.yaml, which people edit and pass to `--config`.
    """
    try:
        status = json.loads(storage.read(path / STATUS))
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    is_status = isinstance(status, dict) and {"finished", "options"} <= status.keys()
    return {"models": {}, "data": {}} | status if is_status else None


def checkpoints_of(home: Path, config: Config) -> CheckpointStore:
    kind = ObjectCheckpointStore if storage.is_url(home) else CheckpointStore
    return kind(home / "checkpoints", config.checkpoint.keep)


@contextmanager
def refusing_errors(home: Path) -> Iterator[None]:
    """Turns an error of the storage into a UserError that names the folder."""
    try:
        yield
    except OSError as error:
        raise UserError(f"output_dir {home} cannot be used: {error}") from None


def as_begun(config: Config) -> Config:
    """The config with what it takes over from a run in `output_dir` that has trained: the values of the options in
    KEPT_UNLESS_GIVEN, the commits of its models, and the absence of images. `output_dir` must be resolved."""
    if (status := _trained_status(config)) is None:
        return config
    recorded = BEFORE_THE_OPTION | by_dotted_name(status["options"])
    kept = {key: recorded.get(key, all_options()[key].default) for key in KEPT_UNLESS_GIVEN if not config.is_given(key)}
    if config.model.vision_tower == "auto" and recorded.get("model.vision_tower", "off") == "off":
        kept["model.vision_tower"] = "off"
    return pinned(with_options(config, kept), status["models"])


def has_trained(config: Config) -> bool:
    """Whether `output_dir` holds a run that has finished, or has a checkpoint past step 0."""
    return _trained_status(config) is not None


def _trained_status(config: Config) -> dict[str, Any] | None:
    with refusing_errors(home := storage.path_of(config.output_dir)):
        status = read_status(home)
        return status if status and (status["finished"] or any(checkpoints_of(home, config).steps())) else None


def check_folder(home: Path, config: Config, inputs: Inputs) -> list[Change]:
    """Refuses a folder that this run cannot start or resume in. Returns what differs."""
    with refusing_errors(home):
        if (status := read_status(home)) is None:
            require_empty(home)
            return []
        changes = find_changes(status["options"], config.model_dump(mode="json"))
        if status["finished"]:
            changes = [change for change in changes if not change.name.startswith("hub.")]  # a push comes after
            others = [*changed_code(home, inputs.code), *_changed_data(status["data"], inputs.data)]
            _refuse_finished(home, changes, [*others, *changed(status["models"], inputs.models)])
            return []
        steps = checkpoints_of(home, config).steps()
    own_options = f"If its recipe has changed since it began, resume it with --config {home / 'config.yaml'}"
    if any(steps) and (refused := "; ".join(str(change) for change in changes if not change.allowed)):
        raise UserError(
            f"The run in {home} cannot resume with these options changed: {refused}. "
            f"Change them back, or use another output_dir. {own_options}"
        )
    if config.max_steps and config.max_steps < max(steps, default=0):
        raise UserError(
            f"The run in {home} is at step {max(steps)}, past max_steps ({config.max_steps}). To end it there, set "
            f"max_steps to {max(steps)}. {own_options}"
        )
    # A checkpoint compares the training data itself, since it knows which rows have been drawn.
    files = [f"the files of {key}" for key in changed(status["models"], inputs.models)]
    files += [IMAGES] * (IMAGES in _changed_data(status["data"], inputs.data))
    if any(steps) and files:
        raise UserError(
            f"The run in {home} cannot resume, because {' and '.join(files)} have changed since it began. "
            "Restore them, or use another output_dir."
        )
    return changes + [Change(name, "as they were", "changed") for name in files]


def _changed_data(earlier: Mapping[str, str], found: Mapping[str, str]) -> list[str]:
    """The names of the data that have changed. An image that could not be read, then or now, is no change."""
    pairs = zip_longest(earlier.get(IMAGES, "").split(), found.get(IMAGES, "").split())
    are_same = all(old == new or UNREAD in (old, new) for old, new in pairs)
    return [key for key in changed(earlier, found) if not (key == IMAGES and are_same)]


def _refuse_finished(home: Path, changes: list[Change], others: list[str]) -> None:
    """Refuses a finished run if this start has other options, code, models or data."""
    causes = [f"with other options ({'; '.join(map(str, changes))})"] if changes else []
    causes += [f"before a change to {' and '.join(others)}"] if others else []
    if causes:
        raise UserError(
            f"The run in {home} has finished, {', and '.join(causes)}. Use another output_dir; to train its model "
            f"further, also set model.name to {home / 'final'}."
        )


def require_empty(home: Path) -> None:
    """Refuses a folder that holds files but no run."""
    if not storage.is_url(home):
        above = next(path for path in (home, *home.absolute().parents) if storage.exists(path))
        if not storage.is_folder(above):
            raise NotADirectoryError(f"{above} is a file")
    foreign = [
        name for name in storage.listing(home) if not name.startswith((".lock", "..lock", ".run.json.", "lost+found"))
    ]
    if foreign and read_status(home) is None:  # another run may have just begun
        raise UserError(
            f"output_dir {home} is not a run's folder, and is not empty (it holds {foreign[0]}). "
            "Choose a new or empty folder."
        )
