"""The `checkpoints/` folder. docs/checkpoints.md describes the format."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from rayrl import notices
from rayrl.data import json_codec
from rayrl.errors import RunError, UserError
from rayrl.records import ScoredGroup
from rayrl.storage import files_in, reaching

from .atomic import remove_folder, writing_folder
from .group_file import read_groups, write_groups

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
        return sorted(self._folders(), reverse=True)

    @contextmanager
    def saving(self, step: int, state: dict[str, Any], groups: Groups, log_sizes: dict[str, int]) -> Iterator[Draft]:
        """`state` and `groups` are read as the block ends."""
        with self._writing(step) as folder:
            yield (draft := Draft(folder / "learner", {}))
            with reaching(folder):
                write_groups(folder / GROUPS, groups)
                (folder / "state.json").write_text(json.dumps(json_codec.encode(state)))
                (folder / "logs.json").write_text(json.dumps(log_sizes))
                known = {f"learner/{name}": checksum for name, checksum in draft.checksums.items()}
                checksums = dict(sorted((known | _checksums(folder, files_in(folder).keys() - known.keys())).items()))
                manifest = {"format_version": FORMAT_VERSION, "step": step, "sha256": checksums}
                (folder / "manifest.json").write_text(json.dumps(manifest, indent=2) + "\n")
        try:
            with reaching(self.path):
                self._prune(step)
        except OSError as error:
            notices.PRUNE_FAILED(step=step, error=error)

    def folder_of(self, step: int) -> Path:
        return self._folders()[step]

    def newest(self) -> Checkpoint | None:
        """The newest whole checkpoint. Damaged ones after it are reported and set aside."""
        damaged: dict[Path, str] = {}
        for step, folder in sorted(self._folders().items(), reverse=True):
            if damage := _find_damage(folder, step):
                damaged[folder] = damage
                continue
            for bad, damage in damaged.items():
                notices.CHECKPOINT_DAMAGED(folder=bad, damage=damage, fate=self._set_aside(bad), step=step)
            return _open(folder, step)
        if damaged:
            # They stay where they are, so that the next attempt fails too and does not start from nothing.
            reasons = "; ".join(f"{folder.name}: {damage}" for folder, damage in damaged.items())
            raise RunError(
                f"Every checkpoint in {self.path} is damaged ({reasons}). "
                "Restore one from a copy, or delete that folder to train from the start."
            )
        return None

    def _folders(self) -> dict[int, Path]:
        matches = ((re.fullmatch(r"step-(0|[1-9][0-9]*)", folder.name), folder) for folder in self.path.glob("step-*"))
        return {int(match[1]): folder for match, folder in matches if match}

    @contextmanager
    def _writing(self, step: int) -> Iterator[Path]:
        with writing_folder(self.path / f"step-{step}") as folder:
            (folder / "learner").mkdir()
            yield folder

    def _prune(self, step: int) -> None:
        folders = self._folders()
        for old in sorted((other for other in folders if other <= step), reverse=True)[self._keep :]:
            self._remove(folders[old])

    def _remove(self, folder: Path) -> None:
        remove_folder(folder)

    def _set_aside(self, folder: Path) -> str:
        aside = folder.with_name(f"{folder.name}.damaged")
        if aside.exists():
            remove_folder(aside)
        folder.rename(aside)
        return f"It is now {aside.name}"


class ObjectCheckpointStore(CheckpointStore):
    """An object store cannot rename a folder. There a checkpoint exists from the moment that its manifest does,
    and a step that is saved again gets a new folder, `step-N.2`."""

    def _all(self) -> list[tuple[int, int, Path]]:
        """Each folder, whole or not, with its step and its serial number."""
        folders = self.path.iterdir() if self.path.exists() else ()
        matches = ((re.fullmatch(r"step-([0-9]+)(?:\.([0-9]+))?", folder.name), folder) for folder in folders)
        return sorted((int(match[1]), int(match[2] or 1), folder) for match, folder in matches if match)

    def _folders(self) -> dict[int, Path]:
        return {step: folder for step, _, folder in self._all() if (folder / "manifest.json").exists()}

    @contextmanager
    def _writing(self, step: int) -> Iterator[Path]:
        with reaching(self.path):
            last = max((serial for other, serial, _ in self._all() if other == step), default=0)
        yield self.path / (f"step-{step}.{last + 1}" if last else f"step-{step}")

    def _prune(self, step: int) -> None:
        super()._prune(step)
        whole = list(self._folders().values())
        for other, _, folder in self._all():
            if other <= step and folder not in whole:
                self._remove(folder)

    def _remove(self, folder: Path) -> None:
        (folder / "manifest.json").unlink(missing_ok=True)
        remove_folder(folder)

    def _set_aside(self, folder: Path) -> str:
        (folder / "manifest.json").unlink()
        return "It no longer counts"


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
