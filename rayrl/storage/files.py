"""Looking for, reading, writing and deleting files."""

import hashlib
import io
import itertools
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import has_magic
from pathlib import Path
from typing import IO, Any

from .calls import call, call_once, in_thread, retrying
from .paths import is_url

PART_BYTES = 16 << 20  # the most that one call reads or writes
DISK_READ_BYTES = 1 << 18
PARTS_PER_SYNC = 16  # or the last fsync of a large file could outlast the deadline

Bytes = bytes | memoryview
Content = bytes | Callable[[], Iterable[Bytes]]  # a function gives the parts, anew for each try
Progress = Callable[[], None]

_ABSENT = (FileNotFoundError, NotADirectoryError)


def _info(path: Any) -> dict[str, Any]:
    """Returns `type` and `size`, as fsspec gives them; nothing if there is no such path."""
    with suppress(*_ABSENT):
        if is_url(path):
            return call(path, path.fs.info, path.path)
        found = call(path, os.stat, path)
        kind = {stat.S_IFDIR: "directory", stat.S_IFREG: "file"}.get(stat.S_IFMT(found.st_mode), "other")
        return {"type": kind, "size": found.st_size}
    return {}


def exists(path: Path) -> bool:
    return bool(_info(path))


def is_file(path: Path) -> bool:
    return _info(path).get("type") == "file"


def is_folder(path: Path) -> bool:
    return _info(path).get("type") == "directory"


def size_of(path: Path) -> int | None:
    """Returns a file's size in bytes; None if it is absent."""
    return (info.get("size") or 0) if (info := _info(path)) else None


def version_of(file: Any) -> str:
    """Returns a text that changes when the file is replaced."""
    return call(file, file.fs.ukey, file.path) if is_url(file) else str(call(file, file.stat).st_mtime_ns)


def listing(folder: Any) -> dict[str, bool]:
    """Returns the names in a folder, each with whether it is a folder itself. One that is absent has none."""

    def names() -> dict[str, bool]:
        if not is_url(folder):
            with os.scandir(folder) as entries:
                return {entry.name: entry.is_dir() for entry in entries}
        found = {
            info["name"].rstrip("/"): info["type"] == "directory" for info in folder.fs.ls(folder.path, detail=True)
        }
        own = folder.path.strip("/")  # a store may list a file, or a folder's marker, under the folder's own name
        return {name.rpartition("/")[2]: kind for name, kind in found.items() if name.strip("/") != own}

    with suppress(*_ABSENT):
        return dict(sorted(call(folder, names).items()))
    return {}


def files_in(folder: Path, hidden: bool = True) -> dict[str, Path]:
    """Returns a folder's files at any depth, by their names within it.
    A link to a folder, such as `latest`, is not followed."""
    files: dict[str, Path] = {}
    for name, is_inner in (listing if hidden else _visible)(folder).items():
        path = folder / name
        if not is_inner:
            files[name] = path
        elif not _is_link(path):
            files |= {f"{name}/{rest}": file for rest, file in files_in(path, hidden).items()}
    return files


def _visible(folder: Path) -> dict[str, bool]:
    """Lists a folder without what systems keep in it, which often only they may read."""
    return {name: kind for name, kind in listing(folder).items() if name[0] != "." and name != "lost+found"}


def _is_link(path: Path) -> bool:
    return not is_url(path) and call(path, path.is_symlink)


def matching(folder: Path, pattern: str) -> list[Path]:
    """Returns the files that a glob matches from a folder on.
    As in a shell, a wildcard does not match a leading dot."""
    first, _, rest = pattern.partition("/")
    if not has_magic(first):
        return matching(folder / first, rest) if rest else [folder / first] * is_file(folder / first)
    names = (listing if first.startswith(".") else _visible)(folder)
    if first == "**":
        below = (file for name, kind in names.items() if kind for file in matching(folder / name, pattern))
        return sorted({*matching(folder, rest or "*"), *below}, key=str)
    found = [folder / name for name, kind in names.items() if fnmatchcase(name, first) and kind == bool(rest)]
    return [file for inner in found for file in matching(inner, rest)] if rest else found


class _Reader(io.RawIOBase):
    """Reads a file with deadlines, and reads ahead itself: `BufferedReader` passes text's small reads straight on,
    and each would be a request."""

    def __init__(self, path: Any, read_ahead: int) -> None:
        self._path, self._position, self._read_ahead = path, 0, read_ahead
        self._start, self._held = 0, b""
        self._file: IO[bytes] = call(
            path, lambda: path.fs.open(path.path, "rb", cache_type="none") if is_url(path) else path.open("rb", 0)
        )

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            self._position = call(self._path, self._file.seek, offset, whence)
        else:
            self._position = offset + self._position * (whence == os.SEEK_CUR)
        return self._position

    def readinto(self, buffer: Any) -> int:
        def fetch() -> bytes:
            self._file.seek(self._position)
            return self._file.read(min(max(len(buffer), self._read_ahead), PART_BYTES))

        if not 0 <= self._position - self._start < len(self._held):
            self._start, self._held = self._position, call(self._path, fetch)
        part = memoryview(self._held)[self._position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
        super().close()


def reading(path: Path, read_ahead: int | None = None) -> IO[bytes]:
    """Opens a file for reading and seeking. From a store it fetches only what is read, and `read_ahead` bytes."""
    return io.BufferedReader(_Reader(path, read_ahead or (PART_BYTES // 2 if is_url(path) else DISK_READ_BYTES)))


def _parts_of(path: Path) -> Iterator[bytes]:
    with reading(path, 1) as file:
        while len(part := file.read(PART_BYTES)) == PART_BYTES:  # a web server need not tell the size
            yield part
        yield part


def read(path: Path) -> bytes:
    return b"".join(_parts_of(path))


def checksum(path: Path, on_progress: Progress = lambda: None) -> str:
    """Returns a file's SHA-256."""
    digest = hashlib.sha256()
    for part in _parts_of(path):
        digest.update(part)
        on_progress()
    return digest.hexdigest()


def copy(source: Path, target: Path, on_progress: Progress = lambda: None) -> str:
    make_folder(target.parent)
    return write(target, lambda: _parts_of(source), on_progress)


def write(target: Path, content: Content, on_progress: Progress = lambda: None) -> str:
    """Writes a file whole, and returns its SHA-256. If it fails, what was there stays."""

    def attempt() -> str:
        digest = hashlib.sha256()

        def parts() -> Iterator[Bytes]:
            for part in _in_parts([content] if isinstance(content, bytes) else content()):
                digest.update(part)
                yield part
                on_progress()

        def verify(path: Path) -> None:
            if checksum(path, on_progress) != digest.hexdigest():
                raise OSError(f"{target} does not read back as it was written")

        (_upload if is_url(target) else _write_to_disk)(target, parts(), verify)
        return digest.hexdigest()

    return retrying(target, attempt)


def _in_parts(pieces: Iterable[Bytes]) -> Iterator[Bytes]:
    """Regroups bytes into parts, of which all but the last have PART_BYTES."""
    held = bytearray()
    for piece in (memoryview(each) for each in pieces):
        while len(held) + len(piece) >= PART_BYTES:
            size = PART_BYTES - len(held)
            yield bytes(held) + piece[:size] if held else piece[:size]
            held, piece = bytearray(), piece[size:]
        held += piece
    yield bytes(held)


def _write_to_disk(target: Path, parts: Iterator[Bytes], verify: Callable[[Path], None]) -> None:
    partial = partial_of(target)

    def append(part: Bytes, syncs: bool) -> None:
        with partial.open("ab") as file:
            file.write(part)
            file.flush()
            if syncs:  # on a network file system, only the writer can
                os.fsync(file.fileno())

    try:
        for number, part in enumerate(parts, 1):
            call(partial, append, part, len(part) < PART_BYTES or number % PARTS_PER_SYNC == 0)
        verify(partial)
        rename(partial, target)
    except Exception:
        with suppress(OSError):
            remove(partial)
        raise


def _upload(target: Any, parts: Iterator[Bytes], verify: Callable[[Path], None]) -> None:
    first = next(parts)
    if len(first) < PART_BYTES:
        call_once(target, target.fs.pipe_file, target.path, bytes(first))
        return verify(target)
    # Otherwise closing the file would publish it, even after an error.
    file = call_once(target, lambda: target.fs.open(target.path, "wb", autocommit=False))
    try:
        for part in itertools.chain([first], parts):
            call_once(target, file.write, part)
        call_once(target, file.close)
        call_once(target, file.commit)
    except Exception:
        with suppress(AttributeError):
            file.closed = True  # or it is flushed when it is collected
        in_thread(file.discard)  # which frees the parts, if the store answers
        raise
    return verify(target)


def partial_of(target: Path) -> Path:
    """Returns a hidden name on a disk, for what is being written or deleted."""
    # The random part keeps a learner that outlived a failed save from writing into the next one.
    return target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")


def make_folder(folder: Path) -> None:
    if not is_url(folder):
        call(folder, lambda: folder.mkdir(parents=True, exist_ok=True))


def sync(path: Path, size: int = 0) -> None:
    """Flushes a file, or a folder's names, to the disk, so that it survives a crash of the machine.
    `size` bytes may be unwritten."""

    def fsync() -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    call_once(path, fsync, patience=1 + size // (PARTS_PER_SYNC * PART_BYTES))


def rename(source: Path, target: Path) -> None:
    """Renames a file or a folder. A store copies each file, and deletes the originals once all have been read back."""
    if not is_url(source):
        call(source, source.rename, target)
        return sync(target.parent)
    files = files_in(source) or {"": source}
    for name, file in files.items():
        copy(file, target / name if name else target)
    for file in files.values():
        remove(file)


def remove(file: Any) -> None:
    with suppress(FileNotFoundError):
        call(file, *((file.fs.rm_file, file.path) if is_url(file) else (os.unlink, file)))


def remove_tree(path: Path) -> None:
    """Deletes a file, or a folder with all in it. A link is not followed."""
    if _is_link(path) or not (is_url(path) or is_folder(path)):
        return remove(path)
    for name, is_inner in listing(path).items():
        (remove_tree if is_inner else remove)(path / name)
    if not is_url(path):
        call(path, path.rmdir)
