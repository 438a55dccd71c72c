"""Folders on a disk that are complete or absent, whenever the process or the machine dies.

Work in progress has a hidden name beside its target: `.NAME.RANDOM.partial` while it is written or deleted, and
`.NAME.old` while a folder is being replaced.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rayrl import storage


@contextmanager
def writing_folder(target: Path) -> Iterator[Path]:
    """Yields an empty folder that takes the place of `target` if the block succeeds."""
    partial, old = storage.partial_of(target), target.with_name(f".{target.name}.old")
    _settle(old)
    storage.make_folder(partial)
    try:
        yield partial
        files, mode = storage.files_in(partial).values(), storage.call(partial, partial.stat).st_mode & 0o666
        for file in files:  # safetensors makes its files private, whatever the umask
            with suppress(OSError):  # not every shared file system has modes
                storage.call(file, file.chmod, mode)
        for path in {*files, *(file.parent for file in files), partial}:
            storage.sync(path, storage.size_of(path) or 0)
        if storage.exists(target):
            storage.rename(target, old)
        storage.rename(partial, target)
    except GeneratorExit:  # given up, as by a crash
        raise
    except BaseException:
        # A failure to clean up must not hide the error that led here; `recover` gets another try.
        with suppress(OSError):
            _settle(old)
            storage.remove_tree(partial)
        raise
    with suppress(OSError):
        _settle(old)


def remove_folder(folder: Path) -> None:
    """Deletes a folder without ever leaving half of it under its name."""
    storage.rename(folder, partial := storage.partial_of(folder))
    with suppress(OSError):  # NFS refuses to delete files that another process has open; `recover` gets another try
        storage.remove_tree(partial)


def recover(parent: Path) -> None:
    """Clears away the writes in `parent` that a crash cut short."""
    for name in storage.listing(parent):
        if name.startswith(".") and name.endswith(".old"):
            _settle(parent / name)
        elif name.startswith(".") and name.endswith(".partial"):
            with suppress(OSError):
                storage.remove_tree(parent / name)


def _settle(old: Path) -> None:
    target = old.with_name(old.name.removeprefix(".").removesuffix(".old"))
    if not storage.exists(old):
        return
    if storage.exists(target):
        remove_folder(old)
    else:
        storage.rename(old, target)
