"""Where rows come from: paths, hub ids and Python objects."""

import glob
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rayrl.config.data import DataConfig
from rayrl.errors import UserError

from .arithmetic import SIZES, arithmetic_rows
from .files import DATA_SUFFIXES, Rows, read_file, too_long, uncompressed
from .shapes import Example, Kind, ShapeReader

logger = logging.getLogger("rayrl")

_SPLIT_WORDS = {"train": "train", "test": "test", **dict.fromkeys(["validation", "valid", "val", "dev"], "validation")}
_SLICE = re.compile(r"\[[-\d_% ]*:[-\d_% ]*\]")
_METADATA_FILES = ("dataset_info.json", "dataset_infos.json")


@dataclass
class Source:
    name: str
    label: str  # what messages call it
    rows: Callable[[], Rows]  # starts again at each call
    reader: ShapeReader
    is_stream: bool = False
    may_be_endless: bool = False
    is_user_code: bool = False  # so it may give other rows each time
    num_bytes: int = 0

    def examples(self) -> Iterator[Example]:
        number = -1
        for number, (where, row) in enumerate(self.rows()):
            example = self.reader.read(row, number, where)
            if example.num_chars > self.reader.config.max_row_chars:
                raise too_long(where, self.reader.config)
            yield example
        if number < 0:
            raise UserError(f"{self.label} has no rows.")


def find_sources(paths: Iterable[str], dataset: Any, config: DataConfig, kind: Kind | None, split: str) -> list[Source]:
    """The sources of a Python `dataset` if there is one, else of `paths`. `split` is for those that name none."""
    if dataset is None:
        return [_from_path(path, config, kind, split) for path in paths]
    label = "dataset" if split == "train" else "eval_dataset"
    if not isinstance(dataset, Mapping):
        return [_from_object("train" if split == "train" else "eval", label, dataset, config, kind)]
    if split == "train" and "train" in dataset and len(dataset) > 1:
        raise UserError(f"dataset holds the splits {', '.join(map(str, dataset))}; pass dataset['train'].")
    return [_from_object(str(name), f"{label}[{name!r}]", rows, config, kind) for name, rows in dataset.items()]


def _from_object(name: str, label: str, dataset: Any, config: DataConfig, kind: Kind | None) -> Source:
    if isinstance(dataset, Iterator):
        raise UserError(f"{label} can be read only once. Pass the generator function without calling it, or a list.")
    if isinstance(dataset, str | os.PathLike):
        raise UserError(f"{label} takes rows; give a path as data.path or data.eval_path.")
    if not (callable(dataset) or isinstance(dataset, Iterable)):
        raise UserError(f"{label} must be a list, Dataset or generator function, not {type(dataset).__name__}.")

    def rows() -> Rows:
        for number, row in enumerate(dataset() if callable(dataset) else dataset, 1):
            yield f"{label}, row {number}", row

    is_stream = not isinstance(dataset, Sized)
    return Source(name, label, rows, ShapeReader(config, kind), is_stream, is_stream, is_user_code=is_stream)


def _from_path(text: str, config: DataConfig, kind: Kind | None, split: str) -> Source:
    name, text = "", os.path.expanduser(text)
    if not os.path.exists(text) and (named := re.fullmatch(r"([\w.-]+)=(.+)", text)):
        name, text = named[1], os.path.expanduser(named[2])
    base, *parts = [text] if os.path.exists(text) else re.split(r":(?![^\[]*\])", text)  # not within brackets
    if _SLICE.search(text) and not os.path.exists(text) and not glob.glob(text, recursive=True):
        _check_slice(text, base, config)
    if base == "builtin" and parts:
        split = parts[1] if len(parts) > 1 else split
        if parts[0] != "arithmetic" or split not in SIZES or len(parts) > 2:
            raise UserError(f"{text} is unknown; there are builtin:arithmetic and builtin:arithmetic:test.")
        # The column options describe the user's files, not these rows.
        return _from_object(name or parts[0], text, arithmetic_rows(split), DataConfig(), kind)

    path, reader = Path(base), ShapeReader(config, kind)
    name = name or re.sub(r"[^\w.-]+", "_", uncompressed(path.absolute()).stem).strip("_") or "data"
    if (path / "state.json").exists() or (path / "dataset_dict.json").exists():
        return _from_datasets(name, text, base, parts, split, config, kind)
    if base and path.is_dir():
        files = _files_of_split(path, parts[-1] if parts else None, split)
    elif os.path.exists(text):
        if not path.is_file():
            raise UserError(f"{text} is not a regular file; rayrl needs to read it more than once.")
        files = [path]
    elif _is_hub_id(base) and len(parts) <= 2:
        return _from_datasets(name, text, base, parts, split, config, kind)
    else:
        files = sorted(Path(match) for match in glob.glob(text, recursive=True) if os.path.isfile(match))
    if not files:
        raise UserError(f"No file matches {text!r} (looking from {Path.cwd()}).")

    def rows() -> Rows:
        for file in files:
            yield from read_file(file, config)

    return Source(name, text, rows, reader, config.streaming, num_bytes=sum(file.stat().st_size for file in files))


def _check_slice(text: str, base: str, config: DataConfig) -> None:
    if os.path.exists(base) or not _is_hub_id(base):
        raise UserError(
            f"{text}: only a split of a hub id takes a slice, as in owner/name:train[:100]. "
            "To use fewer rows, set max_steps or eval.max_prompts."
        )
    if config.streaming:
        raise UserError(f"{text}: a stream cannot be sliced. Remove the slice, or set data.streaming false.")


def _is_hub_id(text: str) -> bool:
    is_file_name = uncompressed(Path(text)).suffix.lower() in (*DATA_SUFFIXES, ".txt")
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text)) and not is_file_name


def _files_of_split(folder: Path, asked: str | None, default: str) -> list[Path]:
    """A folder's data files. If their names tell of several splits, only one: test rows must not be trained on."""
    words = {
        file: {_SPLIT_WORDS.get(word, word) for word in re.split(r"[\W_]+", str(file.relative_to(folder)).lower())}
        for file in sorted(folder.rglob("*"))
        if file.is_file()
        and uncompressed(file).suffix.lower() in DATA_SUFFIXES
        and file.name not in _METADATA_FILES
        and not any(part.startswith(".") for part in file.relative_to(folder).parts)
    }
    if not words:
        raise UserError(f"{folder} holds no data files ({', '.join(DATA_SUFFIXES)}).")
    splits = sorted(set().union(*words.values()) & set(_SPLIT_WORDS.values()))
    if not asked and len(splits) < 2:
        return list(words)
    split = asked or default
    files = [file for file in words if _SPLIT_WORDS.get(split, split) in words[file]]
    if not files:
        raise UserError(f"No file in {folder} is named for the split {split!r}. Choose one with {folder}:SPLIT.")
    logger.info("%s: reading the split %r, %d of its %d files.", folder, split, len(files), len(words))
    return files


def _from_datasets(
    name: str, label: str, base: str, parts: list[str], split: str, config: DataConfig, kind: Kind | None
) -> Source:
    """A hub id, or a folder written by `save_to_disk`."""
    import datasets

    split = parts[-1] if parts else split
    try:
        if os.path.isdir(base):
            dataset = datasets.load_from_disk(base)
        else:
            subset = parts[0] if len(parts) == 2 else None
            dataset = datasets.load_dataset(base, subset, split=split, streaming=config.streaming)
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise UserError(
            f"{label} is no data file, and `datasets` cannot load it (write ID:SPLIT or ID:CONFIG:SPLIT): {error}"
        ) from None
    if isinstance(dataset, Mapping):
        if split not in dataset:
            raise UserError(f"{label} has no split {split!r}, only {', '.join(dataset)}. Write {base}:SPLIT.")
        dataset = dataset[split]
    source = _from_object(name, label, dataset, config, kind)
    source.is_stream, source.is_user_code = config.streaming, False
    return source
