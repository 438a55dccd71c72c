"""Chooses the files of a folder that make a split, and the rows of a split that make a slice."""

import itertools
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from rayrl import notices
from rayrl.errors import UserError
from rayrl.storage import files_in

from .files import DATA_SUFFIXES, OTHER_SUFFIXES, uncompressed
from .text_files import Rows

SLICE = re.compile(r"\[ *(-?\d[\d_]*%?)? *: *(-?\d[\d_]*%?)? *\]")
_SPLITS = {
    "train": re.compile(r"(?!(con|re|di)?strain).*train(ing)?(set|data)?\d*"),
    "test": re.compile(r"(?!(con|la|grea|shor|fas|pro|at|smar|brigh|hot|stric)test).*test(s|ing|mini)?(set|data)?\d*"),
    "validation": re.compile(r"(val(id(ation|ate)?)?|dev|eval(uation)?|holdout|heldout)(set|data)?\d*"),
}
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json")


def files_of_split(folder: Path, asked: str | None, default: str) -> list[Path]:
    """Returns a folder's data files.
    If their names tell of several splits, it returns only one: test rows must not be trained on."""
    found = {
        file: name
        for name, file in sorted(files_in(folder, hidden=False).items(), key=lambda pair: pair[1].parts)
        if file.name not in _METADATA_FILES and not any(part.startswith("~$") for part in name.split("/"))
    }
    files = _with_suffix(found, DATA_SUFFIXES) or _with_suffix(found, OTHER_SUFFIXES)
    if not files:
        raise UserError(f"{folder} holds no data files ({', '.join(DATA_SUFFIXES + OTHER_SUFFIXES)}).")
    splits = {file: _splits_of(found[file]) for file in files}
    split = asked or default
    if not asked and (
        len(set(splits.values())) == 1 or (split == "train" and set().union(*splits.values()) == {split})
    ):
        return files
    chosen = [file for file in files if _words(split) <= (_words(found[file]) - _SPLITS.keys()) | splits[file]]
    if not asked and not chosen:
        chosen = [file for file in files if splits[file] == ({"validation"} if split == "test" else set())]
    if not chosen:
        raise UserError(f"No file in {folder} is named for the split {split!r}. Choose one with {folder}:SPLIT.")
    notices.SPLIT(folder=folder, split=split, count=len(chosen), total=len(files))
    return chosen


def refuse_mixed_splits(pattern: str, files: Iterable[Path], split: str) -> None:
    """Refuses a glob for training that matches test files beside others,
    and one for evaluation that so matches training files."""
    names = [str(file) for file in files]
    shared = set.intersection(*(set(name.split("/")[:-1]) for name in names)) if names else set()  # folders
    by_splits = {_splits_of("/".join(part for part in name.split("/") if part not in shared)): name for name in names}
    unwanted = {"test", "validation"} if split == "train" else {"train"}
    if len(by_splits) > 1 and any(splits & unwanted for splits in by_splits):
        raise UserError(
            f"{pattern} matches files of different splits ({', '.join(sorted(by_splits.values()))}), so test rows and "
            "training rows would be mixed. Narrow it, give the folder, or list the files that you mean."
        )


def sliced(rows: Callable[[], Rows], bounds: tuple[str | None, ...], label: str, can_count: bool) -> Callable[[], Rows]:
    """Slices rows as `datasets` does: a bound is a row's number or a percentage,
    and counts from the end if it is negative."""
    is_relative = any(bound and (bound.startswith("-") or bound.endswith("%")) for bound in bounds)
    if is_relative and not can_count:
        raise UserError(f"{label}: a stream's length is unknown, so its slice must count rows from the start.")
    count = sum(1 for _ in rows()) if is_relative else 0
    start, stop = (
        bound and (round(int(bound[:-1]) * count / 100) if bound.endswith("%") else int(bound)) for bound in bounds
    )
    if is_relative:
        start, stop, _ = slice(start, stop).indices(count)
    return lambda: itertools.islice(rows(), start, stop)  # type: ignore[arg-type]


def _with_suffix(files: Iterable[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [file for file in files if uncompressed(file).suffix.lower() in suffixes]


def _splits_of(name: str) -> frozenset[str]:
    """Returns the splits named by the innermost part of a path that names any."""
    named = (_words(part) & _SPLITS.keys() for part in reversed(name.split("/")))
    return frozenset(next(filter(None, named), ()))


def _words(name: str) -> set[str]:
    """Returns the words of a name, with each split's many spellings as one."""
    words = re.split(r"[\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower().replace("d_out", "dout"))
    return {next((split for split, names in _SPLITS.items() if names.fullmatch(word)), word) for word in words}
