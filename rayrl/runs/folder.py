"""The life of a run's folder: new, resumed, started again, finished."""

import fcntl
import itertools
import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from operator import attrgetter
from pathlib import Path
from typing import Any, Self

import yaml

from rayrl import notices
from rayrl.config import Config
from rayrl.config.options import all_options
from rayrl.config.schema import with_options
from rayrl.errors import UserError
from rayrl.storage import is_url, path_of, reaching

from .atomic import move, recover, remove_folder, write_file, writing_folder
from .checkpoints import Checkpoint, CheckpointStore, Draft, Groups, ObjectCheckpointStore
from .code_file import CODE_FILE, Codes, record_code
from .jsonl import Row, read_rows
from .logs import LOG_FILES, RunLogs
from .mirror import Mirror
from .options import BEFORE_THE_OPTION, KEPT_UNLESS_GIVEN, Change, by_dotted_name, find_changes
from .redaction import Redactor, masking_secrets, without_secrets

_RESULTS = ("tb", "eval", "best", "snapshots", "final", "report.html", "wandb-id", *reversed(LOG_FILES))
_MIRRORED = ("run.json", CODE_FILE, "wandb-id", "tb", "eval", *LOG_FILES)


def read_status(path: Path) -> dict[str, Any] | None:
    """`finished` and `options` of the run in this folder, or None if it holds no run.

    The options are kept apart from config.yaml, which people edit and pass to `--config`.
    """
    try:
        status = json.loads((path / "run.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return status if isinstance(status, dict) and {"finished", "options"} <= status.keys() else None


def as_begun(config: Config) -> Config:
    """A run that has trained goes on with its own values where a default or its recipe has changed, and without
    pictures if it began so. `output_dir` is resolved."""
    # A value that differs from the recipe's was set by the user after the config was loaded.
    keys = [key for key, value in config._retuned.values.items() if attrgetter(key)(config) == value]
    keys += [key for key in KEPT_UNLESS_GIVEN if not config.is_given(key)]
    if (recorded := recorded_options(config)) is None:
        return config
    for key in keys:  # one that the run's version lacked stays at its default
        section, _, name = key.rpartition(".")
        value = {name: recorded.get(key, all_options()[key].default)}
        config = with_options(config, **{section: value}) if section else config.model_copy(update=value)
    if config.model.vision_tower == "auto" and recorded.get("model.vision_tower", "off") == "off":
        config = with_options(config, model={"vision_tower": "off"})
    return config


def recorded_options(config: Config) -> dict[str, Any] | None:
    """By dotted name, the options of the run in `output_dir`, if that has trained."""
    home = path_of(config.output_dir)
    with suppress(OSError), reaching(home):  # `check_folder` says what is wrong
        if (status := read_status(home)) and (status["finished"] or any(_store(home, config).steps())):
            return BEFORE_THE_OPTION | by_dotted_name(status["options"])
    return None


def check_folder(home: Path, config: Config) -> list[Change]:
    """Refuses a folder that this run cannot start or resume in, and writes nothing. Returns the options that differ."""
    try:
        with reaching(home):
            status = read_status(home)
            if status is None:
                _require_empty(home)
                return []
            steps = _store(home, config).steps()
    except OSError as error:
        raise UserError(f"output_dir {home} cannot be used: {error}") from None
    changes = find_changes(status["options"], without_secrets(config.model_dump(mode="json")))
    if status["finished"] and changes:
        raise UserError(
            f"The run in {home} has finished, with other options ({'; '.join(map(str, changes))}). Use another "
            f"output_dir; to train its model further, also set model.name to {home / 'final'}."
        )
    if any(steps) and (refused := "; ".join(str(change) for change in changes if not change.allowed)):
        raise UserError(
            f"The run in {home} cannot resume with these options changed: {refused}. "
            "Change them back, or use another output_dir."
        )
    return changes


def _require_empty(home: Path) -> None:
    if not home.exists():
        if not is_url(home) and not (above := next(parent for parent in home.parents if parent.exists())).is_dir():
            raise NotADirectoryError(f"{above} is a file")
        return
    names = (path.name for path in home.iterdir())
    foreign = sorted(name for name in names if not name.startswith((".lock", ".run.json.", "lost+found")))
    if foreign and read_status(home) is None:  # another run may have just begun
        raise UserError(
            f"output_dir {home} is not a run's folder, and is not empty (it holds {foreign[0]}). "
            "Choose a new or empty folder."
        )


def _store(home: Path, config: Config) -> CheckpointStore:
    return (ObjectCheckpointStore if is_url(home) else CheckpointStore)(home / "checkpoints", config.checkpoint.keep)


class RunFolder:
    """Everything that a run writes. Use it in a `with` block, and call `restore` before the first write.

    `home` may be in an object store. `path` is where the logs are written: `home`, or else a local copy.
    """

    def __init__(self, path: Path, config: Config, code: Codes | None = None) -> None:
        self._mirror = Mirror(path) if is_url(path) else None
        self.home = path if self._mirror else path.expanduser().absolute()
        self.path = self._mirror.local if self._mirror else self.home
        self.final_dir = self.home / "final"
        self.logs_dir = self.path / "logs"
        self.finished = False
        self._config, self._code = config, code or {}
        options = config.model_dump(mode="json")
        self.options: dict[str, Any] = without_secrets(options)
        self._masking, self._redact = masking_secrets(options, self.logs_dir), Redactor(options)
        self._logs = RunLogs(self.path)
        self._checkpoints = _store(self.home, config)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._masking)
            stack.enter_context(self._mirror or nullcontext())
            stack.callback(self._logs.close)
            try:
                with reaching(self.home):
                    self._open(stack)
            except OSError as error:
                raise UserError(f"output_dir {self.home} cannot be used: {error}") from None
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def restore(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, and wind the logs back to it, or to nothing if there is none."""
        self._require_unfinished()
        with reaching(self.home):
            checkpoint = self._checkpoints.newest()
        if checkpoint:
            self._logs.rewind(checkpoint.step, checkpoint.log_sizes)
        else:
            self._logs.rewind(-1, {})
        return checkpoint

    @contextmanager
    def saving(self, step: int, state: dict[str, Any], groups: Groups = ()) -> Iterator[Draft]:
        """Yield a folder for the learners' state. The checkpoint holds the logs as they are now."""
        with self._checkpoints.saving(step, state, groups, self.logs.sync()) as draft:
            yield draft
            self._push()

    def checkpoint_of(self, step: int) -> Path:
        return self._checkpoints.folder_of(step)

    def publishing(self, name: str) -> AbstractContextManager[Path]:
        """Yield a folder that becomes `final`, `best` or `snapshots/step-N` if the block succeeds."""
        self._require_unfinished()
        return nullcontext(self.home / name) if self._mirror else writing_folder(self.path / name)

    @property
    def logs(self) -> RunLogs:
        """To write to."""
        self._require_unfinished()
        return self._logs

    def history(self) -> list[Row]:
        return list(read_rows(self.path / "metrics.jsonl"))

    def advice_given(self) -> set[str]:
        return {row["name"] for row in read_rows(self.path / "advice.jsonl")}

    def finish(self) -> None:
        self.logs.sync()
        self._push()
        self._write_status(finished=True)
        self._push()
        self.finished = True

    def _open(self, stack: ExitStack) -> None:
        status = read_status(self.home)
        if status is None:
            _require_empty(self.home)
        if not self._mirror and not (status and status["finished"]):
            self.path.mkdir(parents=True, exist_ok=True)
            self._lock(stack)
            status = read_status(self.home)  # another run may have ended just before the lock was taken
        self.finished = bool(status and status["finished"])
        if not self.finished:
            for parent in (self.path, *(self.path / name for name in ("checkpoints", "snapshots", "eval"))):
                recover(parent)
        changes = check_folder(self.home, self._config)
        steps = [] if self.finished else self._checkpoints.steps()
        if steps == [0] and not all(change.allowed for change in changes):
            remove_folder(self._checkpoints.path)  # nothing was trained, so any option may still change
            steps = []
        if not (self.finished or steps):
            self._keep_earlier_attempt()
        if self._mirror:
            self._mirror.pull(_MIRRORED)
        if self.finished:
            return
        if changes:
            notices.OPTIONS_CHANGED(changes="; ".join(map(str, changes)))
        self._write_status(finished=False)
        record_code(self.path, self._code, self._redact, step=steps[0] if steps else None)
        write_file(
            self.path / "config.yaml", yaml.safe_dump(self.options, sort_keys=False, allow_unicode=True).encode()
        )
        self.logs_dir.mkdir(exist_ok=True)
        self._push()

    def _push(self) -> None:
        if self._mirror:
            self._mirror.push()

    def _lock(self, stack: ExitStack) -> None:
        file = stack.enter_context((self.path / ".lock").open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {self.path}. Stop it, or use another output_dir.") from None
        except OSError as error:  # Lustre without its flock option, and some FUSE mounts
            notices.NOT_LOCKED(path=self.path, cause=error.strerror)
        else:
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough while a forked child lives

    def _keep_earlier_attempt(self) -> None:
        """With no checkpoint the run starts again. What it had trained is moved out of the way, not deleted."""
        last_step = max((row["step"] for row in read_rows(self.home / "metrics.jsonl")), default=0)
        if last_step == 0:
            return
        folders = (self.home / "attempts" / str(number) for number in itertools.count(1))
        attempt = next(folder for folder in folders if not folder.exists())
        if not self._mirror:
            attempt.mkdir(parents=True)
        (attempt / "run.json").write_bytes((self.home / "run.json").read_bytes())
        for name in ("config.yaml", CODE_FILE, *_RESULTS):
            if (self.home / name).exists():
                move(self.home / name, attempt / name)
        notices.STARTING_AGAIN(step=last_step, folder=attempt)

    def _write_status(self, finished: bool) -> None:
        status = {"finished": finished, "options": self.options}
        write_file(self.path / "run.json", (json.dumps(status, indent=2) + "\n").encode())

    def _require_unfinished(self) -> None:
        assert not self.finished, f"{self.path} holds a finished run"
