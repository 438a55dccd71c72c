"""The controller: it builds a loop on a started cluster, and builds it again when the learners are lost."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rayrl.cluster.learners import LearnersLost
from rayrl.cluster.placement import Placement
from rayrl.cluster.supervision import Supervisor
from rayrl.errors import RunError
from rayrl.loops.offline import train_offline
from rayrl.loops.online import train_online
from rayrl.monitoring import Monitor
from rayrl.monitoring.monitor import Callback
from rayrl.prepare.preflight import Prepared
from rayrl.records import Metrics
from rayrl.runs import RunFolder
from rayrl.runs.logs import RunLogs
from rayrl.sampling import RolloutScheduler
from rayrl.storage import off_loop

from .buffer import RolloutBuffer
from .evaluation import AnswerEvaluator, LossEvaluator
from .read_ahead import ReadAhead
from .run import Run
from .stop import StopRequest
from .trainer import Trainer
from .wiring import Cluster, start_cluster


@dataclass
class Training:
    ready: Prepared  # with its config resolved, and its data at the beginning
    placement: Placement
    folder: RunFolder
    callbacks: Sequence[Callback]
    stop: StopRequest
    started: float

    async def run(self) -> tuple[str, str] | None:
        """Returns a prompt of the last evaluation, with its answer."""
        supervisor = Supervisor(self.ready.config.cluster)
        return await supervisor.run(self._run_with_restarts(supervisor))

    async def _run_with_restarts(self, supervisor: Supervisor) -> tuple[str, str] | None:
        async with start_cluster(self.ready, self.placement, supervisor, self.folder.logs_dir) as cluster:
            restart = False
            while True:
                try:
                    if restart:
                        await cluster.engines.sleep()
                        await cluster.learners.start()
                    return await self._run_from_checkpoint(cluster, supervisor)
                except LearnersLost as error:
                    self.stop.can_save = False
                    cluster.learners.stop()
                    if self.stop.requested.is_set():
                        raise RunError(f"The run stopped before it could save: {error}.") from None
                    supervisor.count_restart("the learners", error)
                    self.ready = replace(self.ready, data=self.ready.reopen_data())
                    self.started, restart = time.monotonic(), True

    async def _run_from_checkpoint(self, cluster: Cluster, supervisor: Supervisor) -> tuple[str, str] | None:
        config, sampling, objective = self.ready.config, self.ready.config.sampling, self.ready.objective
        assert self.ready.data.train is not None
        rows = ReadAhead(
            self.ready.data.train, depth=max(sampling.prompts_per_round or 0, 4 * sampling.prompts_per_step)
        )
        trainer = Trainer(objective, config.learner, config.seed, cluster.learners, cluster.rewards)
        flow = None
        evaluate: AnswerEvaluator | LossEvaluator = LossEvaluator(self.ready.data.eval_sets, trainer)
        with closing(rows), ExitStack() as cleanup:
            if objective.algorithm.online:
                policy = RolloutScheduler(
                    sampling,
                    rows,
                    num_engines=self.placement.num_engines,
                    seed=config.seed,
                    max_steps=config.max_steps,
                    deterministic=config.deterministic,
                )
                flow = RolloutBuffer(policy, rows, cluster.engines, cluster.rewards, cluster.teachers)
                cleanup.callback(flow.abort)
                evaluate = AnswerEvaluator(self.ready, cluster, self.folder.logs)
            monitor = Monitor(config, self.folder, self.callbacks)
            run = Run(config, self.folder, monitor, self.stop, supervisor, trainer, rows, flow, evaluate, self.started)
            await run.restore()
            with ExitStack() as shown:
                shown.push(await off_loop(monitor.__enter__))  # it reads the logs
                try:
                    if flow:
                        await train_online(run, flow, cluster.engines)
                    else:
                        await train_offline(run, rows, sampling.prompts_per_step)
                except LearnersLost:
                    raise
                except Exception:
                    with suppress(LearnersLost):  # the first error is the one to show
                        await run.save_after_error()
                    raise
        return evaluate.sample


async def evaluate_model(ready: Prepared, placement: Placement, folder: Path, logs_dir: Path) -> Metrics:
    async def run() -> Metrics:
        async with start_cluster(ready, placement, supervisor, logs_dir) as cluster:
            return await AnswerEvaluator(ready, cluster, RunLogs(folder))(0)

    supervisor = Supervisor(ready.config.cluster)
    return await supervisor.run(run())
