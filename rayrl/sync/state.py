"""How a weight sync that failed has left an engine, and so whether it is restarted and blamed."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum


class SyncState(IntEnum):
    """An engine's state after a failed sync. One failure stalls all, so only those in the worst state are blamed."""

    WHOLE = 0  # it holds one version, and can take another
    CUT_OFF = 1  # it holds a mixture of two versions, or waited in vain
    STUCK = 2  # it is frozen, or still waits in the collective
    RAISED = 3
    DEAD = 4


class SyncRecord:
    """What an engine knows of its own part in a sync."""

    def __init__(self) -> None:
        self._is_mixed = False
        self._idle = asyncio.Event()
        self._idle.set()
        self._error: tuple[str, float] | None = None  # with the seconds after which it came

    @contextmanager
    def step(self, *, leaves_mixed: bool = False) -> Iterator[None]:
        """Records one of the learner's calls: that it runs, and its error or whether it leaves the weights mixed."""
        started = time.monotonic()
        self._idle.clear()
        try:
            yield
            self._is_mixed = leaves_mixed
        except Exception as error:
            self._error = f"{type(error).__name__}: {error}", time.monotonic() - started
            raise
        finally:
            self._idle.set()

    async def state(
        self, ping: Callable[[], Awaitable[None]], patience: float, timeout: float
    ) -> tuple[SyncState, str]:
        """Returns the engine's state and the reason for it, after waiting up to `patience` seconds for its call to end.
        `ping` raises if the engine's process has died; `timeout` is that of the collective."""
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                await self._idle.wait()
                await ping()
                if self._error and self._error[1] < timeout / 2:
                    return SyncState.RAISED, self._error[0]
                return SyncState.CUT_OFF if self._error or self._is_mixed else SyncState.WHOLE, ""
        return SyncState.STUCK, "it hung"
