"""The life of a run's folder: new, resumed, started again, finished."""

import hashlib
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Self

import yaml

from rayrl import notices, storage
from rayrl.config import Config
from rayrl.redaction import masking_secrets, without_secrets

from .atomic import recover, writing_folder
from .best import RECORD, Best
from .checkpoints import Checkpoint, Draft, Groups
from .code_file import CODE_FILE, masked_code, record_code
from .jsonl import Row, read_rows
from .lease import owning
from .logs import LOG_FILES, RunLogs
from .mirror import Mirror
from .resuming import (
    EVALUATION_DATA,
    STATUS,
    Inputs,
    check_folder,
    checkpoints_of,
    read_status,
    refusing_errors,
    require_empty,
)

# metrics.jsonl is last, since it tells that there is an attempt to move.
_RESULTS = ("tb", "eval", "best", RECORD, "snapshots", "final", "report.html", "wandb-id", *reversed(LOG_FILES))
_MIRRORED = (STATUS, CODE_FILE, "wandb-id", "tb", "eval", "logs", *LOG_FILES)


class RunFolder:
    """Everything that a run writes. Use it in a `with` block, and call `restore` before the first write.

    `home` may be in an object store. `path` is where the logs are written: `home`, or else a local copy.
    Its methods wait for storage, so the controller calls them by `storage.off_loop`.
    """

    def __init__(self, path: Path, config: Config, inputs: Inputs | None = None) -> None:
        self._mirror = Mirror(path) if storage.is_url(path) else None
        self.home = path if self._mirror else path.expanduser().absolute()
        self.path = self._mirror.local if self._mirror else self.home
        self.final_dir = self.home / "final"
        self.logs_dir = self.path / "logs"
        self.finished = False
        self.changed_options: set[str] = set()  # since the run last started
        self._config, self._inputs = config, inputs or Inputs()
        options = config.model_dump(mode="json")
        self.options: dict[str, Any] = without_secrets(options)
        self._masking = masking_secrets(options)
        self._logs = RunLogs(self.path, self._mirror)
        self._checkpoints = checkpoints_of(self.home, config)
        self._require_owner: Callable[[], None] = lambda: None
        self.best = Best(self.home, self._measure())

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._masking)
            ownership = stack.enter_context(ExitStack())  # it ends after the last push
            if self._mirror:
                stack.enter_context(self._mirror)
            stack.callback(self._logs.close)
            with refusing_errors(self.home):
                self._open(ownership)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def restore(self) -> Checkpoint | None:
        """Returns the newest whole checkpoint, and winds the logs back to it, or to nothing if there is none."""
        self._require_unfinished()
        self._require_owner()
        if checkpoint := self._checkpoints.newest():
            self._logs.rewind(checkpoint.step, checkpoint.log_sizes)
        else:
            self._logs.rewind(-1, {})
        return checkpoint

    @contextmanager
    def saving(self, step: int, state: dict[str, Any], groups: Callable[[], Groups] = tuple) -> Iterator[Draft]:
        """Yields a folder for the learners' state. The checkpoint holds the logs as they are now."""
        with self._checkpoints.saving(step, state, groups, self.logs.sync()) as draft:
            yield draft
            self._push()

    @contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """Yields a folder that becomes `final`, `best` or `snapshots/step-N` if the block succeeds.
        In a store it is that folder itself, for `upload_model`."""
        self._require_unfinished()
        self._require_owner()
        if self._mirror:
            yield self.home / name
        else:
            with writing_folder(self.path / name) as folder:
                yield folder

    @property
    def logs(self) -> RunLogs:
        """Returns the logs to write to, which a finished run does not allow."""
        self._require_unfinished()
        return self._logs

    def local_files(self) -> Path:
        """Returns `path`, after making sure that it holds all that the report reads."""
        if self._mirror:
            self._mirror.mend(everything=True)
        return self.path

    def history(self) -> list[Row]:
        return list(read_rows(self.local_files() / "metrics.jsonl"))

    def advice_given(self) -> set[str]:
        return {row["name"] for row in read_rows(self.local_files() / "advice.jsonl")}

    def finish(self) -> None:
        self.logs.sync()
        self._push(whole=True)
        self._write_status(finished=True)
        self._push()
        self.finished = True

    def _open(self, ownership: ExitStack) -> None:
        if (status := read_status(self.home)) is None:
            require_empty(self.home)
        if not (status and status["finished"]):
            self._require_owner = self._checkpoints.require_owner = ownership.enter_context(owning(self.home))
            status = read_status(self.home)  # another run may have ended just before it let go
        self.finished = bool(status and status["finished"])
        if not (self.finished or self._mirror):
            for parent in (self.path, *(self.path / name for name in ("checkpoints", "snapshots", "eval"))):
                recover(parent)
        changes = check_folder(self.home, self._config, self._inputs)
        if self._mirror:
            self._mirror.require_owner = self._require_owner
            self._mirror.pull(_MIRRORED)
        if self.finished:
            return
        steps = self._checkpoints.steps()
        if steps == [0] and not all(change.allowed for change in changes):
            self._checkpoints.clear()  # nothing was trained, so anything may still change
            steps = []
        if not steps:
            self._keep_earlier_attempt()
        if changes:
            notices.OPTIONS_CHANGED(changes="; ".join(map(str, changes)))
        self.changed_options = {change.name for change in changes}
        self._write_status(finished=False)
        record_code(self.path, self._inputs.code, step=steps[0] if steps else None)
        options = yaml.safe_dump(self.options, sort_keys=False, allow_unicode=True)
        storage.write(self.path / "config.yaml", options.encode())
        storage.make_folder(self.logs_dir)
        self._push()

    def _push(self, whole: bool = False) -> None:
        if self._mirror:
            self._mirror.push(whole)

    def _keep_earlier_attempt(self) -> None:
        """Moves what a run with no checkpoint had written to `attempts/`, since it starts again.
        What it had trained is not deleted."""
        last_step = max((row["step"] for row in self.history()), default=0)
        if last_step == 0:
            return self.best.clear()  # it is the starting model, which may now be another
        self._push(whole=True)
        taken, found = storage.listing(self.home / "attempts"), storage.listing(self.home)
        attempt = self.home / "attempts" / next(str(n) for n in itertools.count(1) if str(n) not in taken)
        storage.copy(self.home / STATUS, attempt / STATUS)
        for name in (name for name in ("config.yaml", CODE_FILE, *_RESULTS) if name in found):
            storage.rename(self.home / name, attempt / name)
            if self._mirror:
                self._mirror.forget(name)
        notices.STARTING_AGAIN(step=last_step, folder=attempt)

    def _measure(self) -> str:
        """Returns a fingerprint of all that an evaluation's score depends on,
        and that may change when a run resumes."""
        options, inputs = self.options, self._inputs
        how = {key: value for key, value in options["eval"].items() if key not in ("every", "before", "keep_best")}
        how |= {key: options["reward"][key] for key in ("url", "model_label")}
        how |= {f"loss.{key}": options["loss"][key] or None for key in ("function", "kwargs")}
        code = {
            what: parts
            for what, parts in masked_code(inputs.code).items()
            if not what.endswith(("filter", "advantage", "loop"))
        }
        parts = [
            {key: value for key, value in how.items() if value is not None},
            code,
            inputs.data.get(EVALUATION_DATA),
        ]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:16]

    def _write_status(self, finished: bool) -> None:
        status = {
            "finished": finished,
            "options": self.options,
            "models": self._inputs.models,
            "data": self._inputs.data,
        }
        storage.write(self.path / STATUS, (json.dumps(status, indent=2) + "\n").encode())

    def _require_unfinished(self) -> None:
        assert not self.finished, f"{self.path} holds a finished run"
