"""The offline loop: SFT, DPO and reward models."""

from rayrl.sessions.read_ahead import ReadAhead
from rayrl.sessions.run import Run
from rayrl.sessions.step_metrics import StepTimer


async def train_offline(run: Run, rows: ReadAhead, rows_per_step: int) -> None:
    await run.begin()
    while run.continues():
        position, timer, metrics = rows.position, StepTimer(), None
        try:
            batch = await run.stop.unless_requested(rows.take(rows_per_step))
            with timer("train"):
                metrics = await run.train(batch) if batch else None
        finally:
            if metrics is None:
                rows.position = position  # a resumed run reads these rows again
        if not batch or metrics is None:
            break
        await run.end_step(metrics | timer.metrics(), num_rows=len(batch))
    await run.end()
