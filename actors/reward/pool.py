"""Worker processes that are killed and replaced when a reward function hangs, crashes or eats memory."""

import asyncio
import itertools
import os
import pickle
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from typing import Any

import cloudpickle
import psutil

from rayrl.errors import RunError, UserError
from rayrl.rewards.calling import Group
from rayrl.rewards.plan import Reward, RewardPlan
from rayrl.rewards.results import Failure, Result

from . import worker as worker_module
from .worker import HEADER_BYTES, START_CLOCK, STOP_CLOCK, frame

Call = tuple[Reward, tuple[int, ...]]  # a function, and the completions that it gets

TICK = 0.1  # seconds between looks at a busy worker
LOAD_TIMEOUT = 600.0  # a reward file may load a model as it is imported


class WorkerLost(Exception):
    """Its arguments are those of a Failure."""


class Worker:
    """Takes one group at a time."""

    concurrent = False

    def __init__(self, plan: RewardPlan, max_memory_gb: float) -> None:
        self._plan, self._max_memory_gb = plan, max_memory_gb
        self._processes: list[subprocess.Popen[bytes]] = []
        self._writer: asyncio.StreamWriter | None = None

    @property
    def alive(self) -> bool:
        return bool(self._processes) and self._processes[-1].poll() is None

    async def start(self) -> None:
        self.kill()
        ours, theirs = socket.socketpair()
        # The guard leads a process group, which it kills when its input closes. So the worker, and all that a
        # function started, end with this process however it dies, even in the middle of a call that holds the GIL.
        guard = subprocess.Popen(["/bin/sh", "-c", "read _; kill -s KILL 0"], stdin=subprocess.PIPE, process_group=0)
        self._processes = [guard]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", worker_module.__name__, str(theirs.fileno())],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=guard.pid,
            )
        self._processes.append(process)
        self._process, self._usage, self._loaded_gb = process, psutil.Process(process.pid), float("inf")
        self._reader, self._writer = await asyncio.open_unix_connection(sock=ours)
        self._unread = bytearray()
        self._send((self._plan, self.concurrent))
        try:
            reply = await self._receive(LOAD_TIMEOUT)
        except WorkerLost as lost:
            reply = RunError(
                f"A worker was lost while loading the rewards {', '.join(self._plan.names)}. {lost.args[1]}"
            )
        if isinstance(reply, UserError | RunError):
            self.kill()
            raise reply
        self._loaded_gb = self._memory_gb()

    async def run(self, group: Group, calls: list[Call]) -> list[list[Result]]:
        """The outcomes of the calls, up to and with the one that lost the worker, if one did."""
        self._send((group, [(reward.name, indices) for reward, indices in calls]))
        results = []
        for reward, indices in calls:
            try:
                # An async function times out inside the worker, which then lives on: leave it time to say so.
                results.append(await self._receive(reward.timeout, grace=0.5 if reward.whole_groups else 0.0))
            except WorkerLost as lost:
                self.kill()
                return [*results, [Failure(*lost.args)] * len(indices)]
        self._end_if_grown()
        return results

    def kill(self) -> None:
        if self._processes:
            with suppress(ProcessLookupError):
                os.killpg(self._processes[0].pid, signal.SIGKILL)
        while self._processes:
            with self._processes.pop() as process:  # closes its pipe and reaps it
                process.kill()
        if self._writer:
            self._writer.transport.abort()
            self._writer = None

    def _end_if_grown(self) -> None:
        """So that a slow leak costs no score."""
        if self._memory_gb() - self._loaded_gb > 0.8 * self._max_memory_gb:
            self.kill()

    def _send(self, message: object) -> None:
        if self._writer:
            self._writer.write(frame(cloudpickle.dumps(message)))

    async def _receive(self, timeout: float, grace: float = 0.0) -> Any:
        message = START_CLOCK
        while message in (START_CLOCK, STOP_CLOCK):
            limit = timeout if message == START_CLOCK else LOAD_TIMEOUT
            size = int.from_bytes(await self._read(HEADER_BYTES, limit, grace))
            message = pickle.loads(await self._read(size, limit, grace))
        return message

    async def _read(self, size: int, timeout: float, grace: float) -> bytes:
        ticks = 0  # not the clock's time, so that a stalled or suspended actor does not blame the function
        while len(self._unread) < size:
            if await self._read_more():
                continue
            ticks += 1
            if (code := self._process.poll()) is not None:
                how = f"exit code {code}" if code >= 0 else f"signal {-code} ({signal.strsignal(-code)})"
                raise WorkerLost("crash", f"Its process ended with {how}.")
            if self._memory_gb() - self._loaded_gb > self._max_memory_gb:
                raise WorkerLost("memory", f"It took over {self._max_memory_gb:g} GB (reward.max_memory_gb).")
            if ticks * TICK > timeout + grace:
                raise WorkerLost("timeout", f"It ran for over {timeout:g} s.")
        data = bytes(self._unread[:size])
        del self._unread[:size]
        return data

    async def _read_more(self) -> bool:
        """Takes in all that has arrived, often a whole group's answers. False after a tick in which nothing came."""
        try:
            async with asyncio.timeout(TICK):
                data = await self._reader.read(1 << 20)
        except TimeoutError:
            return False
        except ConnectionError:
            data = b""
        if not data:
            await asyncio.sleep(TICK)  # for the exit code
        self._unread += data
        return bool(data)

    def _memory_gb(self) -> float:
        with suppress(psutil.NoSuchProcess):
            return self._usage.memory_info().rss / 2**30
        return 0.0


class SharedWorker(Worker):
    """Awaits the async functions of many groups at once. If it is lost, it cannot tell which group is to blame."""

    concurrent = True

    def __init__(self, plan: RewardPlan, max_memory_gb: float) -> None:
        super().__init__(plan, max_memory_gb)
        self._answers: dict[int, asyncio.Future[list[Result] | None]] = {}
        self._numbers = itertools.count()
        self._starting = asyncio.Lock()

    async def ask(self, group: Group, call: Call) -> list[Result] | None:
        """None if the worker was lost."""
        async with self._starting:
            if not (self._answers or self.alive):
                await self.start()
        if not self._answers:
            self._listener = asyncio.create_task(self._listen())
        answer = self._answers[number := next(self._numbers)] = asyncio.get_running_loop().create_future()
        self._send((number, group, call[0].name, call[1]))
        return await answer

    async def _listen(self) -> None:
        silence = max(reward.timeout for reward in self._plan.rewards if reward.is_async)
        try:
            while self._answers:
                number, outcomes = await self._receive(silence, grace=0.5)
                self._answers.pop(number).set_result(outcomes)
            self._end_if_grown()
        except WorkerLost:
            self.kill()
            while self._answers:
                self._answers.popitem()[1].set_result(None)


class WorkerPool:
    def __init__(self, plan: RewardPlan, size: int, max_memory_gb: float, max_concurrent: int) -> None:
        kinds = {reward.is_async and max_concurrent > 1 for reward in plan.rewards if reward.source is not None}
        self._workers = [Worker(plan, max_memory_gb) for _ in range(size)]
        self._shared = [SharedWorker(plan, max_memory_gb) for _ in range(size if True in kinds else 0)]
        self._needed = [*(self._workers if False in kinds else []), *self._shared]  # the others start if they are used
        self._idle: asyncio.Queue[Worker] = asyncio.Queue()
        self._places: asyncio.Queue[SharedWorker] = asyncio.Queue()
        for worker in self._workers:
            self._idle.put_nowait(worker)
        for shared in self._shared * max_concurrent:
            self._places.put_nowait(shared)
        self._closed = False

    async def start(self) -> None:
        errors = await asyncio.gather(*(worker.start() for worker in self._needed), return_exceptions=True)
        for error in filter(None, errors):
            raise error

    async def run(self, group: Group, calls: list[Call]) -> list[list[Result]]:
        # Shielded, or a cancelled caller would leave its answers for the worker's next group.
        return await asyncio.shield(self._run_all(group, calls))

    async def _run_all(self, group: Group, calls: list[Call]) -> list[list[Result]]:
        shared = [await self._run_shared(group, call) for call in calls]
        rest = [call for call, outcomes in zip(calls, shared, strict=True) if outcomes is None]
        alone = iter(await self._run(group, rest) if rest else [])
        return [next(alone) if outcomes is None else outcomes for outcomes in shared]

    async def _run_shared(self, group: Group, call: Call) -> list[Result] | None:
        """None if the call needs a worker to itself. So does one that ran out of time, perhaps for another's sake."""
        if not (self._shared and call[0].is_async):
            return None
        worker = await self._places.get()
        try:
            outcomes = None if self._closed else await worker.ask(group, call)
        finally:
            self._places.put_nowait(worker)
        return (
            None if any(isinstance(each, Failure) and each.kind == "timeout" for each in outcomes or ()) else outcomes
        )

    async def _run(self, group: Group, calls: list[Call]) -> list[list[Result]]:
        worker = await self._idle.get()
        results: list[list[Result]] = []
        try:
            while len(results) < len(calls):
                if self._closed:
                    raise RunError("The reward actor was closed while it was scoring.")
                if not worker.alive:
                    await worker.start()
                results += await worker.run(group, calls[len(results) :])
        finally:
            self._idle.put_nowait(worker)
        return results

    def close(self) -> None:
        self._closed = True
        for worker in (*self._workers, *self._shared):
            worker.kill()
