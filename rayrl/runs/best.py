"""`best/`, and beside it `best.json`: the score that it had, and a fingerprint of how that was measured."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rayrl import notices, storage

from .model_upload import CONFIGS, WEIGHTS

RECORD = "best.json"


class Best:
    """Keeps the record of the best model.
    The record is not part of a checkpoint, since `best/` does not go back when the run does."""

    def __init__(self, home: Path, measure: str) -> None:
        self._file, self._folder, self._measure = home / RECORD, home / "best", measure

    def begin(self, step: int, unrecorded: float | None) -> None:
        """Moves aside a model whose score cannot be compared with those to come, so that it is not replaced.

        `unrecorded` is the score in the checkpoint of `step`, for a run from before there was a record.
        """
        if unrecorded is not None and not storage.exists(self._file):
            self._write({"step": step, "score": unrecorded, "measure": self._measure})
        if self._version() and (record := self._record()).get("measure") != self._measure:
            name = f"best-step-{record.get('step', step)}-{record.get('measure', 'earlier')[:7]}"
            while storage.exists(aside := self._folder.with_name(name)):
                name += "+"
            storage.rename(self._folder, aside)
            notices.BEST_SET_ASIDE(folder=aside)

    def clear(self) -> None:
        storage.remove(self._file)
        storage.remove_tree(self._folder)

    def is_beaten_by(self, score: float) -> bool:
        return not (record := self._record()) or score > record["score"]

    @contextmanager
    def replacing(self, step: int, score: float) -> Iterator[None]:
        """Updates the record around the block that writes `best/`.
        If that is cut short it may hold either model, so the record names both."""
        new = {"step": step, "score": score, "measure": self._measure}
        self._write({"old": self._record(), "old_version": self._version(), "new": new})
        yield
        self._write(new)

    def _record(self) -> dict[str, Any]:
        """Returns the record of the model in `best/`; empty if there is none."""
        if not ((version := self._version()) and storage.exists(self._file)):
            return {}
        record = json.loads(storage.read(self._file))
        return record["old" if record["old_version"] == version else "new"] if "new" in record else record

    def _version(self) -> str | None:
        """Returns the version of the file that decides which weights load; None if the folder does not load."""
        found = storage.listing(self._folder)
        weights = next((name for name in WEIGHTS if name in found), None)
        return storage.version_of(self._folder / weights) if weights and found.keys() & CONFIGS else None

    def _write(self, record: dict[str, Any]) -> None:
        storage.write(self._file, (json.dumps(record, indent=2) + "\n").encode())
