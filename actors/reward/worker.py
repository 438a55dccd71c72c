"""The process that runs reward functions, on its main thread. It gets a group and answers call by call."""

import asyncio
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from rayrl import user_code
from rayrl.errors import UserError
from rayrl.rewards import RewardSpec
from rayrl.rewards.calling import Caller, configured
from rayrl.rewards.grading import formulas
from rayrl.rewards.results import failed
from rayrl.rewards.view import GroupView

from .. import limits
from ..workers import ToActor, run_spawned

READY, STOP_CLOCK, START_CLOCK = "ready", "stop clock", "start clock"


def load_callers(spec: RewardSpec, runner: asyncio.Runner) -> dict[str, Caller]:
    """Loads the reward functions, by name.
    `runner` is for the worker's whole life, since async clients stay bound to their loop."""
    spec.prepare_imports()
    callers = {}
    for reward in spec.rewards:
        if reward.source is not None:
            try:
                function = configured(user_code.load(reward.source, spec.home), spec.kwargs.get(reward.name, {}))
            except UserError:
                raise
            except Exception as error:
                raise UserError(f"A worker could not load the reward {reward.name}:\n{failed(error).detail}") from None
            callers[reward.name] = Caller(function, reward.style, reward.timeout, runner)
    return callers


async def serve_concurrently(actor: ToActor, callers: dict[str, Caller]) -> None:
    async def answer(number: int, group: GroupView, name: str, indices: tuple[int, ...]) -> None:
        results = await callers[name].beside_others(group, indices)
        if limits.is_short_of_files():  # which may be other groups' doing: each call is made again, away from them
            os._exit(1)
        actor.send((number, results))

    async with asyncio.TaskGroup() as tasks:
        while job := await asyncio.to_thread(actor.receive):
            tasks.create_task(answer(*job))


def serve(connection: socket.socket) -> None:
    actor = ToActor(connection)

    @contextmanager
    def off_the_clock() -> Iterator[None]:
        actor.send(STOP_CLOCK)
        try:
            yield
        finally:
            actor.send(START_CLOCK)

    try:
        spec, concurrent = actor.receive()
        callers = load_callers(spec, asyncio.Runner())
    except UserError as error:
        return actor.send(error)
    formulas.while_loading = off_the_clock
    limits.adopt_orphans()
    surroundings = limits.Surroundings()
    actor.send(READY)
    if concurrent:
        return asyncio.run(serve_concurrently(actor, callers))
    while job := actor.receive():
        group, calls = job
        for name, *how in calls:
            surroundings.restore()
            actor.send(callers[name](group, *how))


if __name__ == "__main__":
    run_spawned(serve)
