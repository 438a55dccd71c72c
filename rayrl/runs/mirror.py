"""A working copy of a run's small files, for a folder in an object store, where nothing can be appended to."""

import shutil
import tempfile
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from rayrl import notices
from rayrl.storage import files_in, reaching, upload

PUSH_SECONDS = 60


class Mirror:
    """Within its block, what changes in `local` reaches `remote` every minute, and at the end."""

    def __init__(self, remote: Path) -> None:
        self.remote, self.local = remote, Path(tempfile.mkdtemp(prefix="rayrl-run-"), remote.name or "run")
        self.local.mkdir()
        self._pushed: dict[str, tuple[int, int]] = {}  # by name: the size and time of the file as it was sent
        self._lock, self._closed = threading.Lock(), threading.Event()

    def __enter__(self) -> Self:
        threading.Thread(target=self._keep_pushing, name="rayrl-mirror", daemon=True).start()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._closed.set()
        if self._try_to_push():
            shutil.rmtree(self.local.parent, ignore_errors=True)

    def pull(self, names: Iterable[str]) -> None:
        """Of these files and folders, those that exist."""
        with self._lock, reaching(self.remote):
            for top in (name for name in names if (self.remote / name).exists()):
                for name in [f"{top}/{inner}" for inner in files_in(self.remote / top)] or [top]:
                    (self.local / name).parent.mkdir(parents=True, exist_ok=True)
                    partial = self.local / ".pulling"  # hidden, so that half a file is never pushed back
                    with (self.remote / name).open("rb") as source, partial.open("wb") as sink:
                        shutil.copyfileobj(source, sink, 1 << 24)
                    stat = partial.rename(self.local / name).stat()
                    self._pushed[name] = stat.st_size, stat.st_mtime_ns

    def push(self) -> None:
        with self._lock, reaching(self.remote):
            stamps = self._stamps()
            for name in self._pushed.keys() - stamps.keys():
                (self.remote / name).unlink(missing_ok=True)
                del self._pushed[name]
            # run.json first: without it, a folder is not a run's.
            for name in sorted(stamps, key=lambda name: name != "run.json"):
                if self._pushed.get(name) != stamps[name]:
                    upload(self.local / name, self.remote / name)
                    self._pushed[name] = stamps[name]

    def _stamps(self) -> dict[str, tuple[int, int]]:
        files = files_in(self.local).items()
        stats = {
            name: file.stat() for name, file in files if not (file.name.startswith(".") or name.startswith("logs/"))
        }
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}

    def _keep_pushing(self) -> None:
        while not self._closed.wait(PUSH_SECONDS):
            self._try_to_push()

    def _try_to_push(self) -> bool:
        try:
            self.push()
        except OSError as error:
            notices.LOGS_NOT_SENT(remote=self.remote, error=error, local=self.local)
            return False
        return True
