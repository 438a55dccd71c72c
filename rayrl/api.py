"""`rayrl.train` and `rayrl.evaluate`. Whatever can be checked is checked before an actor starts."""

import functools
import logging
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rayrl.check.installation import check_environment
from rayrl.check.resolve import check_data_options, chosen_engine, resolve_hardware, resolve_paths
from rayrl.cluster.connect import connect
from rayrl.cluster.nodes import cluster_gpus
from rayrl.cluster.placement import Placement, available_resources, plan_placement
from rayrl.config import Config
from rayrl.config.objective import objective_of
from rayrl.data import Data, Kind, open_data
from rayrl.device import GPU
from rayrl.errors import RunError, UserError
from rayrl.loops.controller import Training, evaluate_model
from rayrl.loops.stop import StopRequest
from rayrl.loops.wiring import UserCode
from rayrl.models.source import load_tokenizer
from rayrl.monitoring.console import console_logging
from rayrl.monitoring.monitor import Callback
from rayrl.monitoring.report import write_report
from rayrl.records import Metrics
from rayrl.rewards import prepare_rewards
from rayrl.runs import RunFolder
from rayrl.runs.redaction import masking_secrets

logger = logging.getLogger("rayrl")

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
) -> TrainResult:
    """Trains `config.model.name`, or resumes the run in `config.output_dir`.

    `rewards`, `dataset`, `eval_dataset` and `judge` take the place of the config's; `advantage` and `loss` take the
    place of the algorithm's. Each callback gets every step's number and metrics, and may return True to end the run.
    """
    started = time.monotonic()
    with console_logging():
        config = resolve_paths(config)
        objective = objective_of(config, advantage, loss)
        algorithm = objective.algorithm
        check_environment(chosen_engine(config) if algorithm.online else None)
        plan = prepare_rewards(config.reward, rewards, judge) if algorithm.online else None
        code = UserCode(plan, objective)
        read_data = functools.partial(
            _open_data, config, algorithm.data, load_tokenizer(config.model), dataset, eval_dataset
        )
        data = read_data()
        if data.train is None:
            raise UserError("There is nothing to train on: set data.path.")
        check_data_options(config, has_length=data.train.num_rows is not None, has_eval=bool(data.eval_sets))

        with RunFolder(Path(config.output_dir), config) as folder:
            if folder.finished:
                logger.info("The run in %s has already finished.", folder.path)
                return _result(folder, None)
            with connect(config.cluster.dashboard):
                config, placement = _place(config, code, train=True)
                stop = StopRequest()
                training = Training(config, placement, code, data, read_data, folder, callbacks, stop, started)
                try:
                    sample = stop.run(training.run())
                except OSError as error:
                    raise RunError(f"{error}. Once that is mended, run the same command again to resume.") from error
            write_report([folder.path])
            return _result(folder, sample)


def evaluate(config: Config, *, rewards: Rewards | None = None, eval_dataset: Any = None) -> Metrics:
    """Scores `config.model.name`. Its answers go to a new folder in `<output_dir>-eval`, so no run is touched."""
    with console_logging():
        config = resolve_paths(config)
        check_environment(chosen_engine(config))
        code = UserCode(prepare_rewards(config.reward, rewards))
        data = _open_data(config, "prompt", load_tokenizer(config.model), None, eval_dataset)
        if not data.eval_sets:
            raise UserError("There is nothing to evaluate on: set data.eval_path.")
        parent = Path(f"{config.output_dir}-eval")
        parent.mkdir(parents=True, exist_ok=True)
        folder = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=parent))
        with connect(config.cluster.dashboard), masking_secrets(config.model_dump(mode="json"), folder):
            config, placement = _place(config, code, train=False)
            metrics = StopRequest().run(evaluate_model(config, placement, code, data, folder))
        logger.info("The answers are in %s.", folder / "eval")
        return metrics


def _open_data(config: Config, kind: Kind, tokenizer: Any, dataset: Any, eval_dataset: Any) -> Data:
    return open_data(
        config.data,
        kind,
        tokenizer,
        seed=config.seed,
        num_epochs=config.num_epochs,
        dataset=dataset,
        eval_dataset=eval_dataset,
        max_eval_prompts=config.eval.max_prompts,
    )


def _place(config: Config, code: UserCode, train: bool) -> tuple[Config, Placement]:
    reward_model = code.rewards is not None and code.rewards.wants_gpu
    placement = plan_placement(config, available_resources(), train=train, reward_model=reward_model)
    logger.info("%s.", placement.describe())
    gpus = cluster_gpus(config.cluster) if placement.device is GPU else []
    return resolve_hardware(config, placement, gpus), placement


def _result(folder: RunFolder, sample: tuple[str, str] | None) -> TrainResult:
    history = folder.history()
    metrics = {name: value for row in history for name, value in row.items() if value is not None}
    return TrainResult(folder.final_dir, metrics, history[0], sample, stopped=not folder.finished)
