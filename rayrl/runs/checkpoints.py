"""The `checkpoints/` folder. docs/checkpoints.md describes the format."""

import hashlib
import json
import logging
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rayrl.data import json_codec
from rayrl.errors import RunError, UserError
from rayrl.records import ScoredGroup

from .atomic import remove_folder, writing_folder
from .group_file import read_groups, write_groups

logger = logging.getLogger("rayrl")

FORMAT_VERSION = 2
GROUPS = "groups.msgpack"

Groups = Iterable[tuple[int, ScoredGroup]]  # each with its key


@dataclass(frozen=True)
class Checkpoint:
    step: int
    learner_dir: Path  # what the learners wrote
    state: dict[str, Any]  # what the controller saved
    groups: Groups  # those that had finished and were still to be trained on
    log_sizes: dict[str, int]  # bytes in each log at that moment, by path in the run's folder


class Draft(NamedTuple):
    learner_dir: Path
    checksums: dict[str, str]  # add those that the writers took of their files there, which are then not read again


class CheckpointStore:
    def __init__(self, path: Path, keep: int) -> None:
        self.path = path
        self._keep = keep

    def steps(self) -> list[int]:
        """The steps that have a checkpoint, newest first."""
        matches = (re.fullmatch(r"step-(0|[1-9][0-9]*)", folder.name) for folder in self.path.glob("step-*"))
        return sorted((int(match[1]) for match in matches if match), reverse=True)

    @contextmanager
    def saving(self, step: int, state: dict[str, Any], groups: Groups, log_sizes: dict[str, int]) -> Iterator[Draft]:
        """`state` and `groups` are read as the block ends."""
        with writing_folder(self._folder(step)) as folder:
            (folder / "learner").mkdir()
            yield (draft := Draft(folder / "learner", {}))
            write_groups(folder / GROUPS, groups)
            (folder / "state.json").write_text(json.dumps(json_codec.encode(state)))
            (folder / "logs.json").write_text(json.dumps(log_sizes))
            known = {f"learner/{name}": checksum for name, checksum in draft.checksums.items()}
            names = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
            checksums = dict(sorted((known | _checksums(folder, names - known.keys())).items()))
            manifest = {"format_version": FORMAT_VERSION, "step": step, "sha256": checksums}
            (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
        for old in [other for other in self.steps() if other <= step][self._keep :]:
            remove_folder(self._folder(old))

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are reported and set aside."""
        damaged: dict[Path, str] = {}
        for step in self.steps():
            folder = self._folder(step)
            if damage := _find_damage(folder, step):
                damaged[folder] = damage
                continue
            for bad, damage in damaged.items():
                aside = bad.with_name(f"{bad.name}.damaged")
                if aside.exists():
                    remove_folder(aside)
                bad.rename(aside)
                logger.warning(f"{bad} is damaged ({damage}). It is now {aside.name}; going back to step {step}.")
            return _open(folder, step)
        if damaged:
            # They stay where they are, so that the next attempt fails too and does not start from nothing.
            reasons = "; ".join(f"{folder.name}: {damage}" for folder, damage in damaged.items())
            raise RunError(
                f"Every checkpoint in {self.path} is damaged ({reasons}). "
                "Restore one from a copy, or delete that folder to train from the start."
            )
        return None

    def _folder(self, step: int) -> Path:
        return self.path / f"step-{step}"


def _open(folder: Path, step: int) -> Checkpoint:
    state = json_codec.decode(json.loads((folder / "state.json").read_bytes()))
    groups: Groups = read_groups(folder / GROUPS)
    if flow := state.pop("flow", None):  # format 1
        state["policy"], groups = flow["policy"] | {"held": []}, flow["groups"].items()
    return Checkpoint(step, folder / "learner", state, groups, json.loads((folder / "logs.json").read_bytes()))


def _find_damage(folder: Path, step: int) -> str | None:
    try:
        manifest = json.loads((folder / "manifest.json").read_bytes())
        is_newer = manifest["format_version"] > FORMAT_VERSION
        expected = {} if is_newer else dict(manifest["sha256"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return "manifest.json is missing or unreadable"
    if is_newer:
        raise UserError(
            f"{folder} has format version {manifest['format_version']}, and this rayrl reads up to version "
            f"{FORMAT_VERSION}. Upgrade rayrl to resume this run."
        )
    if manifest.get("step") != step or not {"state.json", "logs.json"} <= expected.keys():
        return "manifest.json does not describe it"
    if missing := [name for name in expected if not (folder / name).is_file()]:
        return f"{missing[0]} is missing"
    if changed := [name for name, checksum in _checksums(folder, expected).items() if checksum != expected[name]]:
        return f"{changed[0]} does not match its checksum"
    return None


def _checksums(folder: Path, names: Iterable[str]) -> dict[str, str]:
    def checksum(name: str) -> tuple[str, str]:
        with (folder / name).open("rb") as file:
            return name, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor() as pool:  # hashing releases the GIL
        return dict(pool.map(checksum, names))
