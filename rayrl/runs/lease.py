"""Keeps a run's folder to one run at a time."""

import fcntl
import json
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import psutil

from rayrl import notices, storage
from rayrl.errors import RunError, UserError

RENEW_SECONDS = 5.0
EXPIRY_SECONDS = 30.0  # without a renewal, as a newcomer counts them: no two clocks are compared


@contextmanager
def owning(home: Path) -> Iterator[Callable[[], None]]:
    """Refuses a folder that a live run has. Yields a check to make before changing anything there.

    A disk's `flock` ends with its process. A store has none, and nor have Lustre without its flock option and some
    FUSE mounts, so those get a lease.
    """
    if not storage.is_url(home):
        storage.make_folder(home)
        with storage.call(home, (home / ".lock").open, "a") as file:
            if _lock(file, home):
                try:
                    yield lambda: None
                finally:
                    fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a forked child lives
                return
    lease = Lease(home)
    lease.take()
    try:
        yield lease.require
    finally:
        lease.release()


def _lock(file: Any, home: Path) -> bool:
    """Takes the folder's lock, or refuses the folder. Returns False if the file system has no locks."""

    def lock() -> bool:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(home) from None
        except OSError:
            return False
        return True

    return storage.call(home, lock)


class Lease:
    """A lock made of the files `.lock.N`. The highest counts; its owner rewrites it every few seconds.
    To take it over, a run creates the next, which only one can."""

    def __init__(self, home: Path) -> None:
        self._home, self._number, self._released = home, 0, threading.Event()
        self._renewing = threading.Lock()
        own = {"host": socket.gethostname(), "machine": _machine(), "pid": os.getpid(), "token": secrets.token_hex(8)}
        self._own: dict[str, Any] = own | {"started": psutil.Process().create_time(), "renewals": 0}

    def take(self) -> None:
        number, held = self._newest()
        if number and not _has_died(held):
            number = self._wait_for_expiry(number, held)
        self._number = number + 1
        file: Any = self._file(self._number)

        def create() -> None:
            if storage.is_url(file):
                file.fs.pipe_file(file.path, json.dumps(self._own).encode(), mode="create")
            else:
                with file.open("x") as sink:
                    json.dump(self._own, sink)

        try:
            storage.call(file, create)
        except OSError:  # stores differ in what they raise for a file that exists
            if not storage.exists(file):
                raise
        if not self._is_ours():
            raise _in_use(self._home)
        threading.Thread(target=self._keep_renewing, name="rayrl-lease", daemon=True).start()
        with suppress(OSError):
            for earlier in self._numbers()[:-1]:
                storage.remove(self._file(earlier))

    def require(self) -> None:
        if not self._is_ours():
            raise RunError(f"Another run has taken over {self._home}, since this one could not renew its lease.")

    def release(self) -> None:
        self._released.set()
        with self._renewing, suppress(OSError):  # then it expires
            if self._is_ours():
                storage.remove(self._file(self._number))

    def _wait_for_expiry(self, number: int, held: dict[str, Any]) -> int:
        notices.LEASE_HELD(folder=self._home, host=held.get("host"), seconds=EXPIRY_SECONDS)
        deadline = time.monotonic() + EXPIRY_SECONDS
        while time.monotonic() < deadline:
            time.sleep(EXPIRY_SECONDS / 30)
            if not (now := self._newest())[0]:
                return 0
            if now != (number, held):
                raise _in_use(self._home, f" (process {now[1].get('pid')} on {now[1].get('host')})")
        return number

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            with self._renewing, suppress(OSError):  # the next may get through
                if self._released.is_set() or not self._is_ours():
                    return
                self._own["renewals"] += 1
                storage.write(self._file(self._number), json.dumps(self._own).encode())

    def _is_ours(self) -> bool:
        number, held = self._newest()
        return number == self._number and held.get("token") == self._own["token"]

    def _newest(self) -> tuple[int, dict[str, Any]]:
        """Returns the newest lease's number and content; 0 if there is no lease."""
        if not (numbers := self._numbers()):
            return 0, {}
        file: Any = self._file(numbers[-1])
        read = partial(file.fs.cat_file, file.path, start=0, end=4096) if storage.is_url(file) else file.read_bytes
        try:  # in one request, since its owner may rewrite it at any moment
            return numbers[-1], json.loads(storage.call(file, read))
        except (FileNotFoundError, ValueError):  # just released, or not yet filled
            return numbers[-1], {}

    def _numbers(self) -> list[int]:
        names = storage.listing(self._home)
        return sorted(int(match[1]) for name in names if (match := re.fullmatch(r"\.lock\.(\d+)", name)))

    def _file(self, number: int) -> Path:
        return self._home / f".lock.{number}"


def _machine() -> str:
    """Returns an id that is the same for processes that see each other's process ids."""
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/pid")


def _has_died(held: dict[str, Any]) -> bool:
    """Tells whether the owner is known to be dead, as only a process on its machine can know."""
    if held.get("machine") != _machine():
        return False
    try:
        process = psutil.Process(held["pid"])
        return process.status() == psutil.STATUS_ZOMBIE or abs(process.create_time() - held["started"]) > 60
    except psutil.NoSuchProcess:
        return True


def _in_use(home: Path, owner: str = "") -> UserError:
    return UserError(f"Another run is writing to {home}{owner}. Stop it, or use another output_dir.")
