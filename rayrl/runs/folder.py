"""The life of a run's folder: new, resumed, started again, finished."""

import fcntl
import itertools
import json
import logging
import shutil
from collections.abc import Iterable
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Self

import yaml

from rayrl.config import Config
from rayrl.errors import UserError
from rayrl.records import Metrics, ScoredGroup

from .atomic import recover, remove_folder, write_file, writing_folder
from .checkpoints import Checkpoint, CheckpointStore, Draft, Groups
from .jsonl import Row, read_rows
from .logs import LOG_FILES, RunLogs
from .options import find_changes
from .redaction import masking_secrets, without_secrets

logger = logging.getLogger("rayrl")

_RESULTS = ("tb", "eval", "best", "snapshots", "final", "report.html", "wandb-id", *reversed(LOG_FILES))


def read_status(path: Path) -> dict[str, Any] | None:
    """`finished` and `options` of the run in this folder, or None if it holds no run.

    The options are kept apart from config.yaml, which people edit and pass to `--config`.
    """
    try:
        status = json.loads((path / "run.json").read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return None
    return status if isinstance(status, dict) and {"finished", "options"} <= status.keys() else None


class RunFolder:
    """Everything that a run writes. Use it in a `with` block, and call `restore` before the first write."""

    def __init__(self, path: Path, config: Config) -> None:
        self.path = path.expanduser().absolute()
        self.final_dir = self.path / "final"
        self.logs_dir = self.path / "logs"
        self.finished = False
        options = config.model_dump(mode="json")
        self.options: dict[str, Any] = without_secrets(options)
        self._masking = masking_secrets(options, self.logs_dir)
        self._logs = RunLogs(self.path)
        self._checkpoints = CheckpointStore(self.path / "checkpoints", config.checkpoint.keep)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(self._masking)
            stack.callback(self._logs.close)
            try:
                self._open(stack)
            except OSError as error:
                raise UserError(f"output_dir {self.path} cannot be used: {error}") from None
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._cleanup.__exit__(*exception)

    def restore(self) -> Checkpoint | None:
        """Return the newest whole checkpoint, and wind the logs back to it, or to nothing if there is none."""
        self._require_unfinished()
        checkpoint = self._checkpoints.newest()
        if checkpoint:
            self._logs.rewind(checkpoint.step, checkpoint.log_sizes)
        else:
            self._logs.rewind(-1, {})
        return checkpoint

    def saving(self, step: int, state: dict[str, Any], groups: Groups = ()) -> AbstractContextManager[Draft]:
        """Yield a folder for the learners' state. The checkpoint holds the logs as they are now."""
        self._require_unfinished()
        return self._checkpoints.saving(step, state, groups, self._logs.sync())

    def publishing(self, name: str) -> AbstractContextManager[Path]:
        """Yield a folder that becomes `final`, `best` or `snapshots/step-N` if the block succeeds."""
        self._require_unfinished()
        return writing_folder(self.path / name)

    def write_metrics(self, step: int, metrics: Metrics) -> None:
        self._require_unfinished()
        self._logs.write_metrics(step, metrics)

    def amend_metrics(self, step: int, metrics: Metrics) -> None:
        """Add metrics to the step that was written last."""
        self._require_unfinished()
        self._logs.amend_metrics(step, metrics)

    def write_groups(self, rows: Iterable[Row]) -> None:
        self._require_unfinished()
        self._logs.append("groups.jsonl", rows)

    def write_samples(self, step: int, groups: Iterable[ScoredGroup]) -> None:
        self._require_unfinished()
        self._logs.write_samples(step, groups)

    def write_answers(self, step: int, set_name: str, groups: Iterable[ScoredGroup]) -> None:
        self._require_unfinished()
        self._logs.write_answers(step, set_name, groups)

    def write_advice(self, step: int, name: str, text: str) -> None:
        self._require_unfinished()
        self._logs.append("advice.jsonl", [{"step": step, "name": name, "text": text}])

    def history(self) -> list[Row]:
        return list(read_rows(self.path / "metrics.jsonl"))

    def advice_given(self) -> set[str]:
        return {row["name"] for row in read_rows(self.path / "advice.jsonl")}

    def finish(self) -> None:
        self._require_unfinished()
        self._logs.sync()
        self._write_status(finished=True)
        self.finished = True

    def _open(self, stack: ExitStack) -> None:
        status = read_status(self.path)
        if status is None:
            self._claim()
        if not (status and status["finished"]):
            self._lock(stack)
            status = read_status(self.path)  # another run may have ended just before the lock was taken
        changes = find_changes(status["options"], self.options) if status else []
        listed = "; ".join(map(str, changes))

        if status and status["finished"]:
            if changes:
                raise UserError(
                    f"The run in {self.path} has finished, with other options ({listed}). Use another output_dir; "
                    f"to train its model further, also set model.name to {self.final_dir}."
                )
            self.finished = True
            return

        for parent in (self.path, self._checkpoints.path, self.path / "snapshots", self.path / "eval"):
            recover(parent)
        if self._checkpoints.steps() == [0] and not all(
            change.allowed for change in changes
        ):  # nothing was trained, so any option may still change
            remove_folder(self._checkpoints.path)
        if not self._checkpoints.steps():
            self._keep_earlier_attempt()
        elif refused := "; ".join(str(change) for change in changes if not change.allowed):
            raise UserError(
                f"The run in {self.path} cannot resume with these options changed: {refused}. "
                "Change them back, or use another output_dir."
            )
        if changes:
            logger.info(f"Options changed since this run last started: {listed}")
        self._write_status(finished=False)
        write_file(
            self.path / "config.yaml", yaml.safe_dump(self.options, sort_keys=False, allow_unicode=True).encode()
        )
        self.logs_dir.mkdir(exist_ok=True)

    def _claim(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        names = (path.name for path in self.path.iterdir())
        foreign = sorted(name for name in names if not name.startswith((".lock", ".run.json.", "lost+found")))
        if foreign and read_status(self.path) is None:  # another run may have just begun
            raise UserError(
                f"output_dir {self.path} is not a run's folder, and is not empty (it holds {foreign[0]}). "
                "Choose a new or empty folder."
            )

    def _lock(self, stack: ExitStack) -> None:
        file = stack.enter_context((self.path / ".lock").open("a"))
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another run is writing to {self.path}. Stop it, or use another output_dir.") from None
        except OSError as error:  # Lustre without its flock option, and some FUSE mounts
            logger.warning(f"{self.path} cannot be locked ({error.strerror}): make sure that no other run uses it.")
        else:
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)  # closing is not enough while a forked child lives

    def _keep_earlier_attempt(self) -> None:
        """With no checkpoint the run starts again. What it had trained is moved out of the way, not deleted."""
        last_step = max((row["step"] for row in self.history()), default=0)
        if last_step == 0:
            return
        folders = (self.path / "attempts" / str(number) for number in itertools.count(1))
        attempt = next(folder for folder in folders if not folder.exists())
        attempt.mkdir(parents=True)
        shutil.copy(self.path / "run.json", attempt)
        for name in ("config.yaml", *_RESULTS):
            if (self.path / name).exists():
                (self.path / name).rename(attempt / name)
        logger.warning(
            f"The last attempt reached step {last_step} but left no checkpoint, so training starts again. "
            f"Its logs are now in {attempt}."
        )

    def _write_status(self, finished: bool) -> None:
        status = {"finished": finished, "options": self.options}
        write_file(self.path / "run.json", (json.dumps(status, indent=2) + "\n").encode())

    def _require_unfinished(self) -> None:
        assert not self.finished, f"{self.path} holds a finished run"
