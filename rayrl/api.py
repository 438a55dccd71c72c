"""`rayrl.train` and `rayrl.evaluate`. Whatever can be checked is checked before an actor starts."""

import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rayrl import notices
from rayrl.cluster.connect import connect
from rayrl.config import Config
from rayrl.errors import RunError, UserError
from rayrl.imports import frozen_heap, keep_heap_small
from rayrl.monitoring.console import console_logging
from rayrl.monitoring.monitor import Callback, check_callbacks
from rayrl.monitoring.report import write_report
from rayrl.prepare.inputs import inputs_of
from rayrl.prepare.preflight import Prepared, prepare
from rayrl.prepare.resolve import place, resolve_paths
from rayrl.prepare.reward_trial import require_working_rewards
from rayrl.records import Metrics
from rayrl.redaction import masking_secrets
from rayrl.runs import RunFolder, hub
from rayrl.runs.mirror import Mirror
from rayrl.runs.resuming import as_begun
from rayrl.sessions.controller import Training, evaluate_model
from rayrl.sessions.stop import StopRequest
from rayrl.storage import is_url, make_folder, path_of

Function = Callable[..., Any]
Rewards = Function | str | Sequence[Function | str]


@dataclass(frozen=True)
class TrainResult:
    final_dir: Path
    """The trained model. It does not exist yet if the run was `stopped`."""
    metrics: Metrics
    """The last value of every metric."""
    initial_metrics: Metrics
    """The evaluation before training."""
    sample: tuple[str, str] | None = None
    """An evaluation prompt, and the trained model's answer."""
    stopped: bool = False
    """A signal ended the run early. The same call resumes it."""


def train(
    config: Config,
    *,
    rewards: Rewards | None = None,
    dataset: Any = None,
    eval_dataset: Any = None,
    judge: Function | None = None,
    advantage: Function | None = None,
    loss: Function | None = None,
    callbacks: Sequence[Callback] = (),
    filter: Function | None = None,
    tools: Sequence[Function | str] | None = None,
    environment: Any = None,
    agent: Function | str | None = None,
) -> TrainResult:
    """Trains `config.model.name`, or resumes the run in `config.output_dir`.

    `rewards`, `dataset`, `eval_dataset`, `judge`, `tools`, `environment` and `agent` take the place of the config's;
    `advantage` and `loss` take the place of the algorithm's, and `filter` that of the test for flat groups. Each
    callback gets every step's number and metrics, and may return True to end the run.
    """
    started = time.monotonic()
    functions: dict[str, Any] = {"advantage": advantage, "loss": loss, "filter": filter}
    with console_logging(), masking_secrets(config.model_dump(mode="json")):
        config = as_begun(resolve_paths(config))
        check_callbacks(callbacks)
        given = {"rewards": rewards, "judge": judge, "tools": tools, "environment": environment, "agent": agent}
        ready = prepare(config, dataset=dataset, eval_dataset=eval_dataset, **given | functions)
        config = ready.config
        if ready.data.train is None:
            hint = ", or max_steps if the environment or agent makes up its own tasks" if ready.agent else ""
            raise UserError(f"There is nothing to train on: set data.path{hint}.")
        repo = hub.create_repo(config.hub) if config.hub.repo else None

        with RunFolder(path_of(config.output_dir), ready.recorded, inputs_of(ready, functions)) as folder:
            if folder.finished:
                notices.ALREADY_FINISHED(folder=folder.home)
                result = _result(folder, None)
            else:
                result = _result(folder, _train(ready, folder, callbacks, started))
        if repo and not result.stopped:
            hub.push(result.final_dir, repo)
        return result


def evaluate(
    config: Config,
    *,
    rewards: Rewards | None = None,
    eval_dataset: Any = None,
    tools: Sequence[Function | str] | None = None,
    environment: Any = None,
    agent: Function | str | None = None,
) -> Metrics:
    """Scores `config.model.name`. Its answers go to a new folder in `<output_dir>-eval`, so no run is touched."""
    options = config.model_dump(mode="json")
    with console_logging(), masking_secrets(options), ExitStack() as stack:
        config = resolve_paths(config)
        given: dict[str, Any] = {"tools": tools, "environment": environment, "agent": agent}
        ready = prepare(config, trains=False, rewards=rewards, eval_dataset=eval_dataset, **given)
        config = ready.config
        if not ready.data.eval_sets:
            raise UserError("There is nothing to evaluate on: set data.eval_path.")
        _try_rewards(ready)
        home = (
            path_of(f"{config.output_dir.rstrip('/')}-eval")
            / f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(4)}"
        )
        folder = stack.enter_context(Mirror(home)).local if is_url(home) else home
        make_folder(logs_dir := folder / "logs" if is_url(home) else folder)
        with connect(config.cluster.dashboard):
            metrics = StopRequest().run(evaluate_model(*place(ready, train=False), folder, logs_dir))
        notices.ANSWERS_WRITTEN(folder=home / "eval")
        return metrics


def _train(ready: Prepared, folder: RunFolder, callbacks: Sequence[Callback], started: float) -> tuple[str, str] | None:
    _try_rewards(ready)
    keep_heap_small()
    with connect(ready.config.cluster.dashboard), frozen_heap():
        stop = StopRequest()
        training = Training(*place(ready, train=True), folder, callbacks, stop, started)
        try:
            sample = stop.run(training.run())
        except OSError as error:
            raise RunError(f"{error}. Once that is mended, run the same command again to resume.") from error
    write_report([folder.local_files()])
    return sample


def _try_rewards(ready: Prepared) -> None:
    if ready.rewards:
        require_working_rewards(ready.rewards, ready.config, ready.trial_rows, ready.data.chat.tokenizer)


def _result(folder: RunFolder, sample: tuple[str, str] | None) -> TrainResult:
    history = folder.history()
    metrics: Metrics = {}
    for row in history:
        if "time/eval" in row:  # a score that the last evaluation withheld must not be taken from an earlier one
            metrics = {name: value for name, value in metrics.items() if not name.startswith("eval/")}
        metrics |= {name: value for name, value in row.items() if value is not None}
    return TrainResult(folder.final_dir, metrics, history[0], sample, stopped=not folder.finished)
