"""Writes that are complete or absent, whenever the process or the machine dies.

Work in progress has a hidden name beside its target: `.NAME.RANDOM.partial` while it is written or deleted, and
`.NAME.old` while a folder is being replaced.
"""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rayrl.storage import files_in, is_url, reaching


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_file(target: Path, content: bytes) -> None:
    partial = _partial(target)
    try:
        partial.write_bytes(content)
        fsync(partial)
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    fsync(target.parent)


@contextmanager
def writing_folder(target: Path) -> Iterator[Path]:
    """Yield an empty folder that takes the place of `target` if the block succeeds."""
    partial, old = _partial(target), target.with_name(f".{target.name}.old")
    partial.mkdir(parents=True)
    try:
        yield partial
        mode = partial.stat().st_mode & 0o666
        for path in [*partial.rglob("*"), partial]:
            if path.is_file():  # safetensors makes its files private, whatever the umask
                with suppress(OSError):  # not every shared file system has modes
                    path.chmod(mode)
            fsync(path)
        if target.exists():
            target.rename(old)
        partial.rename(target)
        fsync(target.parent)
    finally:
        # A failure to clean up must not hide the error that led here; `recover` gets another try.
        shutil.rmtree(partial, ignore_errors=True)
        if old.exists():
            _settle(old)


def remove_folder(folder: Path) -> None:
    """Delete a folder without ever leaving half of it under its name. An object store cannot promise that."""
    if is_url(folder):
        remote: Any = folder
        with reaching(folder), suppress(FileNotFoundError):
            remote.fs.rm(remote.path, recursive=True)
        return
    # NFS refuses to delete files that another process has open; `recover` gets another try.
    shutil.rmtree(folder.rename(_partial(folder)), ignore_errors=True)


def move(source: Path, target: Path) -> None:
    if is_url(source):
        remote: Any = source
        for name, file in (files_in(source) or {"": source}).items():
            remote.fs.mv(str(file), str(target / name if name else target))
    else:
        source.rename(target)


def recover(parent: Path) -> None:
    """Clear away the writes in `parent` that a crash cut short."""
    for old in list(parent.glob(".*.old")):
        _settle(old)
    for partial in list(parent.glob(".*.partial")):
        if partial.is_dir():
            shutil.rmtree(partial, ignore_errors=True)
        else:
            partial.unlink()


def _settle(old: Path) -> None:
    target = old.with_name(old.name.removeprefix(".").removesuffix(".old"))
    if target.exists():
        remove_folder(old)
    else:
        old.rename(target)


def _partial(target: Path) -> Path:
    # The random part keeps a learner that outlived a failed save from writing into the next one.
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
