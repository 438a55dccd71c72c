"""Paths that may be fsspec URLs, such as s3://bucket/key."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, cast

from rayrl.errors import UserError


def is_url(path: object) -> bool:
    return bool(re.match(r"[a-zA-Z][\w+.-]+://", str(path)))


def path_of(text: str) -> Path:
    """For a URL, an object that is used as a Path is, but is none."""
    if not is_url(text := text.removeprefix("file://")):
        return Path(text).expanduser()
    from upath import UPath

    try:
        path = UPath(text, use_listings_cache=False)  # other processes write there too
        _ = path.fs
    except (ImportError, ValueError) as error:
        raise UserError(f"{text} cannot be opened: {error}") from None
    return cast(Path, path)


@contextmanager
def reaching(path: object) -> Iterator[None]:
    """Each storage library has errors of its own, as for a missing login. Here they become OSError."""
    try:
        yield
    except Exception as error:
        if not is_url(path) or isinstance(error, OSError) or type(error).__module__.startswith("rayrl."):
            raise
        raise OSError(f"{type(error).__name__}: {error}") from error


def files_in(folder: Path) -> dict[str, Path]:
    """At any depth, by their names within it."""
    return {"/".join(file.parts[len(folder.parts) :]): file for file in folder.rglob("*") if file.is_file()}


def upload(file: Path, target: Path, on_progress: Callable[[], None] = lambda: None) -> None:
    """An object store shows the file only once all of it is there."""
    with file.open("rb") as source, writing(target) as sink:
        while part := source.read(1 << 24):
            sink.write(part)
            on_progress()


@contextmanager
def writing(target: Path) -> Iterator[IO[bytes]]:
    """The file is on its disk, or in its store, when the block ends."""
    with reaching(target), target.open("wb") as file:
        yield file
        if not is_url(target):
            file.flush()
            os.fsync(file.fileno())


def open_for_seeking(path: Path) -> IO[bytes]:
    """From a store, only the bytes that are read are fetched."""
    remote: Any = path
    return remote.fs.open(remote.path, "rb", cache_type="none") if is_url(path) else path.open("rb")
