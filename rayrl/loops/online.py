"""The online loop: the policy gradients, distillation and Online DPO."""

from rayrl.cluster.engines import EngineWorkerGroup
from rayrl.cluster.rewards import StoredGroup
from rayrl.cluster.supervision import ActorLost
from rayrl.errors import RunError, UserError
from rayrl.records import Metrics
from rayrl.sessions.buffer import RolloutBuffer
from rayrl.sessions.run import Run
from rayrl.sessions.step_metrics import StepTimer, outcome_metrics, outcome_rows
from rayrl.storage import off_loop


async def train_online(run: Run, flow: RolloutBuffer, engines: EngineWorkerGroup) -> None:
    """While this waits, trains and syncs, `flow` goes on generating and scoring for the steps to come."""
    await engines.sync(run.step)
    await run.begin()
    while run.continues():
        timer, failure = StepTimer(), None
        with timer("wait"):
            batch = await _next_batch(run, flow)
        if not batch:
            break
        with timer("train"):
            metrics = await _train(run, flow, engines, batch)
        if metrics is None:
            continue
        try:
            with timer("sync"):
                gap = await engines.sync(run.step + 1)
            metrics = {"policy/logprob_gap": gap, "policy/probe_gap": gap, **metrics}
        except (RunError, UserError) as error:  # the learners' step is whole all the same
            failure = error
            flow.abort()
        samples = await flow.fetch(batch[: run.config.log.groups_per_step])
        del batch
        outcomes = flow.advance(run.step + 1)

        await off_loop(run.folder.logs.write_samples, run.step + 1, samples)
        await _write_faulty(run, flow, run.step + 1)
        await off_loop(run.folder.logs.write_groups, outcome_rows(run.step + 1, outcomes))
        metrics |= timer.metrics() | flow.metrics()
        metrics |= outcome_metrics(outcomes, metrics["time/step"])
        await run.end_step(metrics, num_rows=sum(outcome.final for outcome in outcomes), failure=failure)
    flow.abort()
    await _write_faulty(run, flow, run.step)
    await run.end()


async def _next_batch(run: Run, flow: RolloutBuffer) -> list[StoredGroup] | None:
    try:
        return await run.stop.unless_requested(flow.next_batch())
    except RunError:  # as when every episode fails
        await _write_faulty(run, flow, run.step + 1)
        raise


async def _write_faulty(run: Run, flow: RolloutBuffer, step: int) -> None:
    if (groups := await flow.drain_faulty()) and run.config.log.groups_per_step:
        await off_loop(run.folder.logs.write_samples, step, groups)


async def _train(run: Run, flow: RolloutBuffer, engines: EngineWorkerGroup, batch: list[StoredGroup]) -> Metrics | None:
    """None if a signal came first, or some groups were lost with their node. The batch then goes back to `flow`."""
    metrics = None
    try:
        await engines.sleep()
        return (metrics := await run.train(batch))
    except ActorLost as error:
        loss = error
    finally:
        if metrics is None:
            flow.policy.return_batch()
    await flow.replace_lost(loss)
    await run.stop.unless_requested(engines.sync(run.step))  # they may have been paused
    return None
