"""The online loop: the policy gradients, distillation and Online DPO."""

from rayrl.cluster.engines import EngineFleet
from rayrl.errors import RunError, UserError

from .flow import GroupFlow
from .run import Run
from .step_metrics import StepTimer, outcome_metrics, outcome_rows


async def train_online(run: Run, flow: GroupFlow, engines: EngineFleet) -> None:
    """While this waits, trains and syncs, `flow` goes on generating and scoring for the steps to come."""
    await engines.sync(run.step)
    await run.begin()
    while run.continues():
        timer, metrics, failure = StepTimer(), None, None
        with timer("wait"):
            batch = await run.stop.unless_requested(flow.next_batch())
        if not batch:
            break
        try:
            with timer("train"):
                await engines.make_room()
                metrics = await run.train(batch)
        finally:
            if metrics is None:  # a signal or an error came first
                flow.policy.return_batch()
        if metrics is None:
            break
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

        run.folder.logs.write_samples(run.step + 1, samples)
        run.folder.logs.write_groups(outcome_rows(run.step + 1, outcomes))
        metrics |= timer.metrics() | flow.metrics()
        metrics |= outcome_metrics(outcomes, metrics["time/step"])
        await run.end_step(metrics, num_rows=sum(outcome.final for outcome in outcomes), failure=failure)
    flow.abort()
    await run.end()
