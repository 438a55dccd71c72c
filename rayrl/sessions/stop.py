"""Turns SIGTERM, SIGHUP and Ctrl-C into a request to save and stop."""

import asyncio
import signal
import threading
from collections.abc import Coroutine, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from rayrl import notices

T = TypeVar("T")
SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopRequest:
    """The first signal sets `is_requested`. A second, or one before there is anything to save, ends the run at once."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.can_save = self.is_requested = self.is_forced = False
        self._loop, self._requested = loop, asyncio.Event()

    def request(self) -> None:
        """Asks for a stop, from any thread."""
        self.is_requested = True
        self._loop.call_soon_threadsafe(self._requested.set)

    @contextmanager
    def listening(self, signals: Sequence[signal.Signals] = SIGNALS) -> Iterator[None]:
        """Handles these signals within the block, if this is the main thread."""
        on_main_thread = threading.current_thread() is threading.main_thread()
        under_nohup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN
        wanted = [number for number in signals if on_main_thread and not (number == signal.SIGHUP and under_nohup)]
        before = {number: signal.signal(number, self._on_signal) for number in wanted}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    async def unless_requested(self, work: Coroutine[Any, Any, T]) -> T | None:
        """Returns the result of `work`, or None as soon as a stop is requested."""
        task, request = asyncio.create_task(work), asyncio.create_task(self._requested.wait())
        try:
            await asyncio.wait([task, request], return_when=asyncio.FIRST_COMPLETED)
            return task.result() if task.done() else None
        finally:
            task.cancel()
            request.cancel()

    def _on_signal(self, number: int, _: object) -> None:
        if self.can_save and not self.is_requested:
            self._loop.call_soon_threadsafe(notices.STOPPING)  # the signal may have come in the middle of a write
            self.request()
        elif number != signal.SIGHUP or not self.is_requested:  # a closing terminal and its shell each send one
            self.is_forced = True
            raise KeyboardInterrupt
