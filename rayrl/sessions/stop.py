"""Turns SIGTERM, SIGHUP and Ctrl-C into a request to save and stop."""

import asyncio
import signal
import threading
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from rayrl import notices

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopRequest:
    """The first signal sets `requested`. A second, or one before there is anything to save, ends the run at once."""

    def __init__(self) -> None:
        self.requested = asyncio.Event()
        self.can_save = False

    def run(self, main: Coroutine[Any, Any, T]) -> T:
        """Runs `main` on a thread of its own, since in a notebook this one already runs an event loop."""
        loop = asyncio.new_event_loop()
        task = loop.create_task(main)

        def drive() -> T:
            with asyncio.Runner(loop_factory=lambda: loop) as runner:
                return runner.get_loop().run_until_complete(task)

        def on_signal(number: int, _: object) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(self._stop, task, number)

        on_main_thread = threading.current_thread() is threading.main_thread()
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        wanted = [number for number in SIGNALS if on_main_thread and not (number == signal.SIGHUP and under_nohup)]
        before = {number: signal.signal(number, on_signal) for number in wanted}
        try:
            with ThreadPoolExecutor(1, "controller") as thread:
                result = thread.submit(drive)
                while not result.done():  # a signal that lands on another thread does not end an endless wait
                    time.sleep(0.05)
                return result.result()
        except asyncio.CancelledError:
            raise KeyboardInterrupt from None
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    async def unless_requested(self, work: Coroutine[Any, Any, T]) -> T | None:
        """The result of `work`, or None as soon as a stop is requested."""
        task, request = asyncio.create_task(work), asyncio.create_task(self.requested.wait())
        try:
            await asyncio.wait([task, request], return_when=asyncio.FIRST_COMPLETED)
            return task.result() if task.done() else None
        finally:
            task.cancel()
            request.cancel()

    def _stop(self, task: asyncio.Task[Any], number: int) -> None:
        if self.can_save and not self.requested.is_set():
            notices.STOPPING()
            self.requested.set()
        elif number != signal.SIGHUP or not self.requested.is_set():  # a closing terminal and its shell each send one
            task.cancel()
