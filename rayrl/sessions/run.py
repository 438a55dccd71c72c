"""What both loops do around a step: schedule, evaluate, log, save, and stop."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial

from rayrl import notices
from rayrl.algorithms.critic import CRITIC
from rayrl.cluster.rewards import StoredGroup
from rayrl.cluster.supervision import Supervisor
from rayrl.config import Config
from rayrl.errors import RunError
from rayrl.imports import release_freed_memory
from rayrl.monitoring import Monitor
from rayrl.records import Metrics, StepSettings
from rayrl.runs import RunFolder
from rayrl.storage import off_loop, off_loop_context

from .buffer import RolloutBuffer
from .read_ahead import ReadAhead
from .schedules import adapt_kl_coeff, learning_rate
from .step_metrics import outcome_rows
from .stop import StopRequest
from .trainer import Batch, Trainer

MAX_FAILED_SAVES = 3  # in a row
MAX_NON_FINITE_STEPS = 3  # likewise
RELEASE_MEMORY_EVERY = 10  # steps
SAVE_AGAIN_SECONDS = 600  # after a save has failed, unless one is due sooner


@dataclass
class RunState:
    """A checkpoint holds these fields by name."""

    kl_coeff: float
    step: int = 0
    num_rows: int = 0  # that have met their final fate
    best: float | None = None  # in earlier versions' checkpoints, the score of best/
    evaluated_step: int = -1
    elapsed: float = 0.0
    ended_early: bool = False  # by a callback
    given_kl_coeff: float | None = None  # the option, from which `kl_coeff` has been adapted
    num_non_finite: int = 0  # the last steps, none of whose gradients was finite


@dataclass
class Run:
    config: Config
    folder: RunFolder
    monitor: Monitor
    stop: StopRequest
    supervisor: Supervisor
    trainer: Trainer
    rows: ReadAhead
    flow: RolloutBuffer | None  # online runs only
    evaluate: Callable[[int], Awaitable[Metrics]]
    started: float  # by time.monotonic

    def __post_init__(self) -> None:
        self._state = RunState(self.config.loss.kl_coeff, given_kl_coeff=self.config.loss.kl_coeff)
        self._learners = self.trainer.learners
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._resumed = self._has_ended = False
        # Always the same thread, since callbacks may keep what belongs to one, such as a database's connection.
        thread = ThreadPoolExecutor(1, "monitor")
        self._in_monitors_thread = partial(asyncio.get_running_loop().run_in_executor, thread)
        self._save_errors: list[OSError] = []  # since the last save that worked
        self._is_ahead = False  # the learners have taken a step that the state does not count yet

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
        checkpoint = await off_loop(self.folder.restore)
        state = checkpoint.state if checkpoint else {}
        await self.rows.start(state.get("data"), state.get("policy"))
        if checkpoint:
            self._state, restore = RunState(**state["run"]), self.rows.feed.restore
            if self.flow:
                self.flow.policy.load_state_dict(await asyncio.to_thread(restore, state["policy"]))
                groups = ((key, replace(group, prompt=restore(group.prompt))) for key, group in checkpoint.groups)
                stored = ((key, StoredGroup.of(group)) for key, group in groups)
                self.flow.restore(await off_loop(dict, stored))
            self._restore_kl_coeff()
            await self._learners.load(checkpoint.learner_dir)
            self._saved_step, self._resumed = self.step, True
            notices.RESUMING(step=self.step)
        if self.config.eval.keep_best:
            await off_loop(self.folder.best.begin, self.step, self._unrecorded_best())
            self._state.best = None
        self._clock_zero = self.started - self._state.elapsed

    def _restore_kl_coeff(self) -> None:
        """The adapted value holds only while the option that it began from does."""
        state, loss = self._state, self.config.loss
        is_changed = state.given_kl_coeff != loss.kl_coeff
        if state.given_kl_coeff is None:  # an earlier version's checkpoint
            is_changed = "loss.kl_coeff" in self.folder.changed_options
        if is_changed or loss.kl_target is None:
            state.kl_coeff = loss.kl_coeff
        state.given_kl_coeff = loss.kl_coeff

    def _unrecorded_best(self) -> float | None:
        """An earlier version kept the best score only in its checkpoints."""
        changed = self.folder.changed_options - {"eval.every", "eval.before"}
        return None if any(name.startswith(("eval.", "data.eval_path")) for name in changed) else self._state.best

    async def begin(self) -> None:
        if not self._resumed:
            await self._record(await self._evaluate() if self.config.eval.before else {})
        self.stop.can_save = True

    async def save_after_error(self) -> None:
        """Saves the last whole step, or says what is lost."""
        if self.flow:
            self.flow.abort()
        if not self.stop.can_save or self._has_ended:
            return
        if self._learners.in_mid_step or self._is_ahead:
            notices.NOT_SAVED_AFTER_ERROR(step=self.step + 1, loss=self._lost())
        elif await self._save(with_groups=True) and self.step:
            notices.SAVED_AFTER_ERROR(step=self.step)

    async def train(self, batch: Batch) -> Metrics | None:
        """None if a signal came before the first update. After it, the weights are no step's until this one ends."""
        training = asyncio.create_task(self.trainer.train(self._settings(len(batch)), batch))
        try:
            await self.stop.unless_requested(asyncio.wait([training]))
            if not training.done() and not await self._learners.abandon():
                notices.STEP_MUST_END(step=self.step + 1, saved_step=self._saved_step)
            metrics = await training
            self._is_ahead = metrics is not None
            return metrics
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

    async def end_step(self, metrics: Metrics, num_rows: int, failure: Exception | None = None) -> None:
        """`failure` is raised once the step has been recorded."""
        config, state, self._is_ahead = self.config, self._state, False
        state.step += 1
        state.num_rows += num_rows
        if "policy/kl" in metrics:
            metrics["policy/kl_coeff"] = state.kl_coeff
            state.kl_coeff = adapt_kl_coeff(config.loss, state.kl_coeff, metrics["policy/kl"])
        if metrics.get("train/skipped_updates"):
            notices.NOT_FINITE(step=state.step)
        if metrics.get("train/empty_updates"):
            notices.ALL_MASKED(step=state.step)
        else:
            is_lost = metrics.get("train/skipped_updates") and not metrics["train/grad_norm"]
            state.num_non_finite = state.num_non_finite + 1 if is_lost else 0
            failure = failure or (self._not_finite() if state.num_non_finite >= MAX_NON_FINITE_STEPS else None)
        try:
            if failure:
                raise failure
            if self._is_due(config.eval.every) or self._reached_end():
                metrics |= await self.stop.unless_requested(self._evaluate()) or {}
        finally:
            await self._record(metrics)
        if self._is_due(config.checkpoint.snapshot_every):
            await self._publish(f"snapshots/step-{state.step}")
        if self._save_is_due() and not await self._save() and len(self._save_errors) >= MAX_FAILED_SAVES:
            self._has_ended = True
            raise RunError(f"The last {MAX_FAILED_SAVES} saves failed ({self._save_errors[-1]}). {self._lost()}")
        if self._is_due(RELEASE_MEMORY_EVERY):
            release_freed_memory()

    def _save_is_due(self) -> bool:
        config, seconds = self.config.checkpoint, time.monotonic() - self._saved_at
        is_late = 0 < config.every_minutes * 60 <= seconds or (self._save_errors and seconds >= SAVE_AGAIN_SECONDS)
        # `end` saves the last step.
        return not (self.stopping or self._reached_end()) and bool(self._is_due(config.every) or is_late)

    def _not_finite(self) -> RunError:
        return RunError(
            f"No gradient of the last {self._state.num_non_finite} steps was finite, so they changed no weight. Look "
            "for NaN or infinity in the loss, the rewards and the model, or lower optim.lr."
        )

    async def end(self) -> None:
        warmup = self.config.critic.warmup_steps
        is_cut_short = self.stopping or self._state.ended_early
        if CRITIC in self.trainer.objective.auxiliary and 0 < self.step <= warmup and not is_cut_short:
            raise RunError(
                f"The run ended at step {self.step}, within critic.warmup_steps ({warmup}), so the policy was never "
                "trained. Lower that, or raise max_epochs, and run the command again."
            )
        if 0 < self.step == self._state.num_non_finite and not self.stopping:
            raise self._not_finite()
        is_due = self._state.evaluated_step != self.step and not self.stopping
        if is_due and (metrics := await self.stop.unless_requested(self._evaluate())):
            # The last step did not know that it was the last.
            await self._in_monitors_thread(self.monitor.amend, self.step, metrics)
        self._has_ended = True
        is_saved = await self._save(with_groups=self.stopping)
        if self.stopping and not is_saved:
            cause = self._save_errors[-1]
            raise RunError(f"The run has stopped, but step {self.step} could not be saved ({cause}). {self._lost()}")
        if self.stopping:
            return
        if error := await self._publish("final"):
            raise RunError(f"final/ could not be written ({error}). Once that is mended, run the same command again.")
        if self.flow:
            await off_loop(self.folder.logs.write_groups, outcome_rows(self.step, self.flow.close()))
        await off_loop(self.folder.finish)

    def _lost(self) -> str:
        saved, last = self._saved_step, self.step
        lost = {0: "No step is", 1: f"Step {last} is"}.get(last - saved, f"Steps {saved + 1} to {last} are")
        then = f"resumes from step {saved}" if saved else "starts again"
        return f"{lost} lost; the same command {then}."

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

    async def _record(self, metrics: Metrics) -> None:
        state = self._state
        state.elapsed = time.monotonic() - self._clock_zero
        metrics |= {"time/elapsed": state.elapsed, "cluster/restarts": self.supervisor.num_restarts}
        if (progress := self._progress(state.step, state.num_rows)) is not None:
            metrics["train/progress"] = progress
        try:
            state.ended_early = await self._in_monitors_thread(self.monitor.step, state.step, metrics)
        except OSError:
            if state.step and self.folder.logs.last_step != state.step:  # a step that the logs lack is not saved
                state.step, self._is_ahead = state.step - 1, True
            raise

    async def _evaluate(self) -> Metrics:
        state, start = self._state, time.monotonic()
        metrics = await self.evaluate(state.step)
        state.evaluated_step = state.step
        if not metrics:
            return {}
        merit = metrics.get("eval/accuracy", -metrics.get("eval/loss", float("inf")))
        has_scores = merit > -float("inf") and metrics.get("eval/unscored_share") != 1
        if self.config.eval.keep_best and has_scores:
            await self._publish("best", merit)
        return metrics | {"time/eval": time.monotonic() - start}

    async def _publish(self, name: str, score: float | None = None) -> OSError | None:
        """Returns what kept it from writing the model. With a `score`, it writes only one that is the best."""
        try:
            async with AsyncExitStack() as stack:
                if score is not None:
                    if not await off_loop(self.folder.best.is_beaten_by, score):
                        return None
                    await stack.enter_async_context(off_loop_context(self.folder.best.replacing(self.step, score)))
                await self._learners.export(
                    await stack.enter_async_context(off_loop_context(self.folder.publishing(name)))
                )
        except OSError as error:
            notices.EXPORT_FAILED(name=name, error=error)
            return error
        return None

    async def _save(self, with_groups: bool = False) -> bool:
        """Whether this step is now saved. `with_groups` saves it again if groups have finished since."""
        groups = {key: self.flow.kept[key] for key in self.flow.policy.kept} if self.flow else {}
        if self.step == self._saved_step and not (with_groups and groups):
            return True
        # Both positions are read before anything else can run: a prompt is in the one or the other.
        state = {"run": asdict(self._state), "data": self.rows.position}
        if self.flow:
            state["policy"] = self.flow.policy.state_dict()
        whole = partial(self.trainer.rewards.read_those_left, groups)  # a resume generates the others again
        try:
            async with off_loop_context(self.folder.saving(self.step, state, whole)) as draft:  # groups go on flowing
                draft.checksums.update(await self._learners.save(draft.learner_dir))
        except OSError as error:
            notices.SAVE_FAILED(step=self.step, error=error)
            self._save_errors, self._saved_at = [*self._save_errors, error], time.monotonic()
            return self.step == self._saved_step
        self._saved_step, self._saved_at, self._save_errors = self.step, time.monotonic(), []
        self.supervisor.progress_saved()
        await self._in_monitors_thread(self.monitor.saved, self.step, draft.folder)
        return True
