"""What both loops do around a step: schedule, evaluate, log, save, and stop."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

from rayrl.cluster.rewards import StoredGroup
from rayrl.cluster.supervision import Supervisor
from rayrl.config import Config
from rayrl.errors import RunError, UserError
from rayrl.monitoring import Monitor
from rayrl.records import Metrics, StepSettings
from rayrl.runs import RunFolder

from .flow import GroupFlow
from .read_ahead import ReadAhead
from .schedules import adapt_kl_coeff, learning_rate
from .step_metrics import outcome_rows
from .stop import StopRequest
from .trainer import Batch, Trainer

logger = logging.getLogger("rayrl")

T = TypeVar("T")


@dataclass
class RunState:
    """A checkpoint holds these fields by name."""

    kl_coeff: float
    step: int = 0
    num_rows: int = 0  # that have met their final fate
    best: float | None = None
    evaluated_step: int = -1
    elapsed: float = 0.0
    ended_early: bool = False  # by a callback


@dataclass
class Run:
    config: Config
    folder: RunFolder
    monitor: Monitor
    stop: StopRequest
    supervisor: Supervisor
    trainer: Trainer
    rows: ReadAhead
    flow: GroupFlow | None  # online runs only
    evaluate: Callable[[int], Awaitable[Metrics]]
    started: float  # by time.monotonic

    def __post_init__(self) -> None:
        self._state = RunState(self.config.loss.kl_coeff)
        self._learners = self.trainer.learners
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._resumed = False
        self.num_samples = self.config.log.groups_per_step

    @property
    def step(self) -> int:
        """The number of steps taken, which is the policy's version."""
        return self._state.step

    @property
    def stopping(self) -> bool:
        return self.stop.requested.is_set()

    def continues(self) -> bool:
        return not (self._reached_end() or self.stopping)

    async def restore(self) -> None:
        checkpoint = await asyncio.to_thread(self.folder.restore)
        await self.rows.start(checkpoint.state["data"] if checkpoint else None)
        if checkpoint:
            self._state = RunState(**checkpoint.state["run"])
            if self.flow:
                self.flow.policy.load_state_dict(
                    await asyncio.to_thread(self.rows.feed.restore, checkpoint.state["policy"])
                )
                self.flow.kept = await asyncio.to_thread(dict, ((k, StoredGroup.of(g)) for k, g in checkpoint.groups))
            if self.config.loss.kl_target is None:
                self._state.kl_coeff = self.config.loss.kl_coeff
            await self._learners.load(checkpoint.learner_dir)
            self._saved_step, self._resumed = self.step, True
            logger.info("Resuming from step %d.", self.step)
        self._clock_zero = self.started - self._state.elapsed

    async def begin(self) -> None:
        if not self._resumed:
            self._record(await self._evaluate() if self.config.eval.before else {})
        self.stop.can_save = True

    async def interruptible(self, waiting: Coroutine[Any, Any, T]) -> T | None:
        """Waits between two steps, where the run can be saved: None after a signal, and a save before an error."""
        try:
            return await self.stop.unless_requested(waiting)
        except (RunError, UserError):
            await self._save()
            raise

    async def train(self, batch: Batch) -> Metrics | None:
        """None if a signal came before the first update. After it, the weights are no step's until this one ends."""
        training = asyncio.create_task(self.trainer.train(self._settings(len(batch)), batch))
        try:
            await self.stop.unless_requested(asyncio.wait([training]))
            if not training.done() and not await self._learners.abandon():
                logger.warning(
                    f"Step {self.step + 1} has begun its updates, so it must end before the run can be saved. If the "
                    f"run is killed first, all since step {self._saved_step} is lost, and it resumes from there."
                )
            return await training
        finally:
            training.cancel()

    def _settings(self, num_rows: int) -> StepSettings:
        state = self._state
        start, end = (
            self._progress(state.step, state.num_rows),
            self._progress(state.step + 1, state.num_rows + num_rows),
        )
        lr = self.config.optim.lr if start is None or end is None else learning_rate(self.config.optim, start, end)
        return StepSettings(state.step, lr, state.kl_coeff)

    async def end_step(self, metrics: Metrics, num_rows: int) -> None:
        config, state = self.config, self._state
        state.step += 1
        state.num_rows += num_rows
        if "policy/kl" in metrics:
            metrics["policy/kl_coeff"] = state.kl_coeff
            state.kl_coeff = adapt_kl_coeff(config.loss, state.kl_coeff, metrics["policy/kl"])
        if metrics.get("train/skipped_updates"):
            logger.warning("Step %d: the gradient was not finite, so an update was skipped.", state.step)
        if metrics.get("train/empty_updates"):
            logger.warning("Step %d: every token of an update was masked, so it was skipped.", state.step)
        if self._is_due(config.eval.every) or self._reached_end():
            try:
                metrics |= await self.stop.unless_requested(self._evaluate()) or {}
            except (RunError, UserError):
                self._record(metrics)
                await self._save()
                raise
        self._record(metrics)
        if self._is_due(config.checkpoint.snapshot_every):
            await self._publish(f"snapshots/step-{state.step}")
        minutes = (time.monotonic() - self._saved_at) / 60
        if not self.stopping and (
            self._is_due(config.checkpoint.every) or 0 < config.checkpoint.every_minutes <= minutes
        ):
            await self._save()

    async def end(self) -> None:
        metrics = None
        if self._state.evaluated_step != self.step and not self.stopping:
            metrics = await self.interruptible(self._evaluate())
        if not self.stopping and await self._publish("final"):
            if metrics:
                self.monitor.amend(self.step, metrics)  # the last step did not know that it was the last
            if self.flow:
                self.folder.write_groups(outcome_rows(self.step, self.flow.close()))
            self.folder.finish()
            return
        await self._save()
        if not self.stopping:
            raise RunError("final/ could not be written. Once that is mended, run the same command again.")

    def _reached_end(self) -> bool:
        return self._state.ended_early or self.step >= (self.config.max_steps or float("inf"))

    def _is_due(self, every: int) -> bool:
        return every > 0 and self.step % every == 0

    def _progress(self, step: int, num_rows: int) -> float | None:
        """The share of the run that is done, by whichever limit is nearer; unknown for a stream with no `max_steps`."""
        shares = [step / self.config.max_steps] if self.config.max_steps else []
        if self.config.num_epochs and self.rows.feed.num_rows:
            shares.append(num_rows / (self.config.num_epochs * self.rows.feed.num_rows))
        return min(1.0, max(shares)) if shares else None

    def _record(self, metrics: Metrics) -> None:
        state = self._state
        state.elapsed = time.monotonic() - self._clock_zero
        metrics |= {"time/elapsed": state.elapsed, "cluster/restarts": self.supervisor.num_restarts}
        if (progress := self._progress(state.step, state.num_rows)) is not None:
            metrics["train/progress"] = progress
        state.ended_early = self.monitor.step(state.step, metrics)

    async def _evaluate(self) -> Metrics:
        state, start = self._state, time.monotonic()
        metrics = await self.evaluate(state.step)
        state.evaluated_step = state.step
        if not metrics:
            return {}
        merit = metrics.get("eval/accuracy", -metrics.get("eval/loss", float("inf")))
        is_best = self.config.eval.keep_best and (state.best is None or merit > state.best)
        if is_best and await self._publish("best"):
            state.best = merit
        return metrics | {"time/eval": time.monotonic() - start}

    async def _publish(self, name: str) -> bool:
        try:
            with self.folder.publishing(name) as folder:
                await self._learners.export(folder)
        except OSError as error:
            logger.warning("%s/ could not be written (%s).", name, error)
            return False
        return True

    async def _save(self) -> None:
        groups = {key: self.flow.kept[key] for key in self.flow.policy.kept} if self.flow else {}
        if self.step == self._saved_step and not (self.stopping and groups):
            return
        # Both positions are read before anything else can run: a prompt is in the one or the other.
        state = {"run": asdict(self._state), "data": self.rows.position}
        if self.flow:
            state["policy"] = self.flow.policy.state_dict()
        whole = ((key, group.read(self.config.cluster.timeout)) for key, group in groups.items())
        try:
            with ExitStack() as saving:
                draft = saving.enter_context(self.folder.saving(self.step, state, whole))
                draft.checksums.update(await self._learners.save(draft.learner_dir))
                await asyncio.to_thread(saving.pop_all().close)  # groups go on flowing while the rest is written
        except OSError as error:
            logger.warning("Step %d could not be saved (%s). Earlier checkpoints are whole.", self.step, error)
        else:
            self._saved_step, self._saved_at = self.step, time.monotonic()
            self.supervisor.progress_saved()
