"""Reads and tokenises the training rows on a thread of its own, ahead of need."""

import asyncio
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self

from rayrl.data import DataLoader
from rayrl.errors import RunError


class ReadAhead:
    """Gives the loader's records, or None when the next is not ready. An error is raised where the loader met it."""

    def __init__(self, loader: DataLoader, depth: int) -> None:
        self.loader = loader
        self.position = loader.state_dict()  # after the last record that was taken
        self.on_ready: Callable[[], None] = lambda: None  # called when a None would no longer be one
        self._ready: queue.Queue[tuple[Any, dict[str, Any]]] = queue.Queue(depth)
        self._end: Exception | None = None
        self._closed = False

    async def start(self, position: dict[str, Any] | None, saved: Any = None) -> None:
        """Starts the thread, which also finds the position, since a user's generator may be bound to the
        thread that began it. `saved` is what the loader will be asked to restore."""
        found: Future[None] = Future()
        arguments = (asyncio.get_running_loop(), position, saved, found)
        threading.Thread(target=self._read, args=arguments, name="rayrl-data", daemon=True).start()
        await asyncio.shield(asyncio.wrap_future(found))

    def close(self) -> None:
        self._closed = True
        with suppress(queue.Empty):
            self._ready.get_nowait()  # frees a thread that waits for room

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._end is None:
            if self._ready.empty():
                return None
            record, self.position = self._ready.get()
            if not isinstance(record, Exception):
                return record
            self._end = record
        raise self._end

    async def take(self, count: int) -> list[Any]:
        """Waits for so many records. There are fewer only where the data ends."""
        records, ready = [], asyncio.Event()
        self.on_ready = ready.set
        for record in self:
            if record is None:
                await ready.wait()
                ready.clear()
                continue
            records.append(record)
            if len(records) == count:
                break
        return records

    def _read(
        self, loop: asyncio.AbstractEventLoop, position: dict[str, Any] | None, saved: Any, found: Future[None]
    ) -> None:
        try:
            if position:
                self.loader.load_state_dict(position, saved)
        except Exception as error:
            return found.set_exception(error)
        self.position = position = self.loader.state_dict()
        found.set_result(None)
        record = None
        while not (self._closed or isinstance(record, Exception)):
            try:
                record, position = next(self.loader, StopIteration()), self.loader.state_dict()
            except Exception as error:
                record = error
            except SystemExit as error:
                record = RunError(f"The data's generator called exit({error.code!r}).")
            self._ready.put((record, position))
            if self._ready.qsize() <= 1:
                with suppress(RuntimeError):  # the loop has closed
                    loop.call_soon_threadsafe(lambda: self.on_ready())
