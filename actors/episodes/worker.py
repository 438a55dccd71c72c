"""The processes that run users' tools, environments and agents.

The first loads the user's code, and then only forks: each of the others runs one episode at a time, on its main thread.
So a fault costs one episode, and a new worker takes milliseconds however much the code imports.
"""

import asyncio
import gc
import importlib
import os
import random
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, cast

from rayrl.agents.link import Job, Policy, Report
from rayrl.agents.plan import AgentPlan
from rayrl.agents.programs import Program
from rayrl.errors import UserError
from rayrl.rewards.calling import Caller
from rayrl.rewards.results import Failure, failed

from ..reward.worker import load_callers
from ..workers import ToActor, run_spawned

# Its input closes when the rollout actor ends, however that dies. The workers then get a moment to close.
GUARD = "trap '' TERM; read _; kill -s TERM 0; sleep 3; kill -s KILL 0"


class Interrupted(KeyboardInterrupt):
    """The episode is over. Neither `except Exception` nor an event loop holds this up."""


class Link(ToActor):
    """The rollout actor. Any other attribute is a method of the episode's conversation there."""

    def __getattr__(self, method: str) -> Any:
        return partial(self._ask, method)

    def _ask(self, method: str, *args: Any) -> Any:
        self.send((method, *args))
        if (answer := self.receive()) is None:
            raise Interrupted
        if isinstance(answer, Exception):
            raise answer
        return answer


def fork_workers(connection: socket.socket) -> None:
    subprocess.Popen(["/bin/sh", "-c", GUARD])
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    link = Link(connection)
    plan: AgentPlan = link.receive()
    try:
        plan.rewards.prepare_imports()
        program = Program(plan)
    except Exception as error:
        return link.send(("failed", str(error) if isinstance(error, UserError) else failed(error).detail))
    if plan.form == "agent":  # or each worker would, as the client makes its first call
        importlib.import_module("openai.resources.chat")
    gc.freeze()  # so that a worker's collections do not copy the pages that it shares
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    link.send(("loaded",))
    while descriptors := socket.recv_fds(connection, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as own:
            if os.fork() == 0:
                try:
                    os.close(connection.detach())
                    own.set_inheritable(False)
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    serve(Link(own), plan, program)
                finally:
                    os._exit(0)


def serve(link: Link, plan: AgentPlan, program: Program) -> None:
    runner = asyncio.Runner()  # one loop for the worker's life, since async clients stay bound to theirs
    rewards = load_callers(plan.rewards, runner)
    link.send(("forked", os.getpid()))
    while job := link.receive():
        link.send(("begun",))
        link.send(("report", run_episode(job, link, program, runner, rewards)))


def run_episode(
    job: Job, link: Link, program: Program, runner: asyncio.Runner, rewards: Mapping[str, Caller]
) -> Report:
    report = Report()
    _seed(job.seed)
    try:
        signal.signal(signal.SIGTERM, _interrupt)
        program.run(job, cast(Policy, link), report, runner, rewards)
    except Interrupted:
        runner.run(_end_tasks())
        raise
    except (Exception, SystemExit, asyncio.CancelledError) as error:
        report.failure = Failure("error", str(error)) if isinstance(error, UserError) else failed(error)
    finally:
        signal.signal(signal.SIGTERM, _ignore)
        with suppress(ConnectionError):
            link.send(("closing",))
        program.close()
    return report


def _ignore(*_: Any) -> None:
    """Unlike SIG_IGN, this does not pass to the programs that `close` starts."""


def _interrupt(*_: Any) -> None:
    signal.signal(signal.SIGTERM, _ignore)
    raise Interrupted


async def _end_tasks() -> None:
    """So that their `finally` blocks run."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()}
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def _seed(seed: int) -> None:
    """Forked workers would otherwise all draw the same numbers."""
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed % 2**32)
    if torch := sys.modules.get("torch"):
        torch.default_generator.manual_seed(seed)


if __name__ == "__main__":
    run_spawned(fork_workers)
