"""Runs a call to a disk or a store on a thread of its own, so that one that never returns can be given up."""

import asyncio
import os
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager, asynccontextmanager
from typing import Any, TypeVar

from .paths import is_url

T = TypeVar("T")

TIMEOUT_VARIABLE = "RAYRL_STORAGE_TIMEOUT"
TIMEOUT_SECONDS = 60.0  # for one call, which moves at most some tens of megabytes
RETRY_WAITS: tuple[float, ...] = (0.5, 1, 2, 4, 8)


class NoAnswer(OSError):
    """Raised when a call passes its deadline. The call may still be under way, so it is not made again."""


_FINAL = (NoAnswer, FileNotFoundError, FileExistsError, NotADirectoryError, IsADirectoryError, PermissionError)


def call(path: object, function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function` with a deadline and retries. It must work on `path`, and be safe to repeat."""
    return retrying(path, lambda: call_once(path, function, *arguments))


def call_once(path: object, function: Callable[..., T], *arguments: Any, patience: int = 1) -> T:
    """Calls `function` with a deadline. The errors of a store's library, as for a missing login, become OSError.

    `patience` multiplies the deadline.
    """
    seconds = patience * float(os.environ.get(TIMEOUT_VARIABLE, TIMEOUT_SECONDS))
    future = in_thread(function, *arguments)
    if not wait([future], seconds).done:
        raise NoAnswer(f"{path} gave no answer for {seconds:g} s ({TIMEOUT_VARIABLE})")
    try:
        return future.result()
    except FileNotFoundError as error:  # fsspec raises it for any failure of a web server
        if not (cause := error.__cause__) or not str(path).startswith(("http://", "https://")):
            raise
        if getattr(cause, "status", None) in (404, 410):
            raise
        raise _as_os_error(cause) from cause
    except Exception as error:
        if isinstance(error, OSError) or not is_url(path):
            raise
        raise _as_os_error(error) from error


def _as_os_error(error: BaseException) -> OSError:
    is_refused = "Credential" in type(error).__name__ or getattr(error, "status", None) in (401, 403)
    return (PermissionError if is_refused else OSError)(f"{type(error).__name__}: {error}")


def retrying(path: object, attempt: Callable[[], T]) -> T:
    """Calls `attempt`, and retries it for a store, whose errors mostly pass within seconds. A disk's do not."""
    for seconds in RETRY_WAITS if is_url(path) else ():
        try:
            return attempt()
        except _FINAL:
            raise
        except OSError:
            time.sleep(seconds)
    return attempt()


def in_thread(function: Callable[..., T], *arguments: Any) -> Future[T]:
    """Runs a function on a new thread which, unlike an executor's, does not keep the process from ending."""
    future = Future[T]()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(function(*arguments))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="rayrl-storage", daemon=True).start()
    return future


async def off_loop(function: Callable[..., T], *arguments: Any) -> T:
    """Awaits work that makes storage calls, on a thread: the event loop goes on meanwhile,
    and a cancelled task does not wait for it."""
    return await asyncio.wrap_future(in_thread(function, *arguments))


@asynccontextmanager
async def off_loop_context(manager: AbstractContextManager[T]) -> AsyncIterator[T]:
    """Enters and leaves a context by `off_loop`. A cancelled task leaves it as a crash would."""
    value = await off_loop(manager.__enter__)
    try:
        yield value
    except Exception as error:
        await off_loop(manager.__exit__, type(error), error, error.__traceback__)
        raise
    await off_loop(manager.__exit__, None, None, None)
