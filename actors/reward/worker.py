"""The process that runs reward functions, on its main thread. It gets a group and answers call by call."""

import asyncio
import os
import pickle
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

from rayrl.errors import UserError
from rayrl.rewards import RewardPlan, equality, shipping
from rayrl.rewards.calling import Caller, Group
from rayrl.rewards.results import failed

HEADER_BYTES = 8
READY, STOP_CLOCK, START_CLOCK = "ready", "stop clock", "start clock"


def frame(payload: bytes) -> bytes:
    return len(payload).to_bytes(HEADER_BYTES) + payload


def receive(stream: BinaryIO) -> Any:
    """The next message, or None once the actor is gone."""
    size = int.from_bytes(stream.read(HEADER_BYTES))
    return pickle.loads(stream.read(size)) if size else None


def load_callers(plan: RewardPlan, runner: asyncio.Runner) -> dict[str, Caller]:
    """`runner` is for the worker's whole life, since async clients stay bound to their loop."""
    plan.prepare_imports()
    callers = {}
    for reward in plan.rewards:
        if reward.source is not None:
            try:
                function = shipping.configured(
                    shipping.load(reward.source, plan.home), plan.kwargs.get(reward.name, {})
                )
            except UserError:
                raise
            except Exception as error:
                raise UserError(f"A worker could not load the reward {reward.name}:\n{failed(error).detail}") from None
            callers[reward.name] = Caller(function, reward.style, reward.timeout, runner)
    return callers


async def serve_concurrently(stream: BinaryIO, send: Callable[[object], None], callers: dict[str, Caller]) -> None:
    async def answer(number: int, group: Group, name: str, indices: tuple[int, ...]) -> None:
        send((number, await callers[name].beside_others(group, indices)))

    async with asyncio.TaskGroup() as tasks:
        while job := await asyncio.to_thread(receive, stream):
            tasks.create_task(answer(*job))


def serve(connection: socket.socket) -> None:
    def send(message: object) -> None:
        connection.sendall(frame(pickle.dumps(message)))

    @contextmanager
    def off_the_clock() -> Iterator[None]:
        send(STOP_CLOCK)
        try:
            yield
        finally:
            send(START_CLOCK)

    stream = connection.makefile("rb")
    try:
        plan, concurrent = receive(stream)
        callers = load_callers(plan, asyncio.Runner())
    except UserError as error:
        send(error)
        return
    equality.while_loading = off_the_clock
    send(READY)
    if concurrent:
        return asyncio.run(serve_concurrently(stream, send, callers))
    while job := receive(stream):
        group, calls = job
        for name, indices in calls:
            send(callers[name](group, indices))


if __name__ == "__main__":
    os.set_inheritable(int(sys.argv[1]), False)
    with suppress(ConnectionError):
        serve(socket.socket(fileno=int(sys.argv.pop())))
