"""Takes a user's function from the controller to a worker, which may be on another node."""

import hashlib
import importlib
import importlib.util
import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from rayrl.errors import UserError

from .calling import Configured
from .results import failed


class _Pickler(cloudpickle.Pickler):
    """Keeps the file names of code, which cloudpickle drops and a traceback needs."""

    def reducer_override(self, obj: Any) -> Any:
        return (marshal.loads, (marshal.dumps(obj),)) if isinstance(obj, CodeType) else super().reducer_override(obj)


def pack(function: Callable[..., Any], name: str, what: str = "reward") -> bytes:
    try:
        _Pickler(packed := io.BytesIO()).dump(function)
        return packed.getvalue()
    except Exception as error:
        raise UserError(
            f"The {what} {name} cannot be sent to its workers: {error}. "
            "Put it in a file and name it as `file.py:name`, so that each worker builds what it needs."
        ) from None


def load(source: str | bytes, home: str, what: str = "reward") -> Any:
    """The function that was packed, or that `file.py:name` or `module:name` means. `home` is where the run began."""
    if isinstance(source, bytes):
        return pickle.loads(source)
    where, _, name = source.rpartition(":")
    try:
        module = _import_file(where, home, what) if where.endswith(".py") else _import_module(where)
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"The {what} {source} could not be imported:\n{failed(error).detail}") from None
    function: Any = module
    for key in name.split("."):
        function = getattr(function, key, None)
    if not callable(function) and (what == "reward" or not isinstance(function, list | tuple | dict)):
        own = [key for key, each in vars(module).items() if getattr(each, "__module__", None) == module.__name__]
        raise UserError(f"{where} has no function `{name}`. It defines: {', '.join(own) or 'nothing'}.")
    return function


def is_reward_class(given: Any) -> bool:
    return isinstance(given, type) and any("__call__" in vars(cls) for cls in given.__mro__)


def configured(given: Callable[..., Any], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """`kwargs` make an instance of a class, and are bound to a function."""
    if is_reward_class(given):
        return given(**kwargs)
    return Configured(given, **kwargs) if kwargs else given


def import_paths() -> tuple[str, ...]:
    """Where the controller finds modules. Under `ray job submit`, each node has its own copy of the working
    directory, so folders inside it are also given relative to it."""
    folders = [Path(entry).absolute() for entry in sys.path]
    inside = [folder.relative_to(Path.cwd()) for folder in folders if folder.is_relative_to(Path.cwd())]
    return tuple(map(str, inside + folders))


def extend_path(paths: tuple[str, ...]) -> None:
    sys.path += [path for path in map(os.path.abspath, paths) if path not in sys.path]


def _import_module(name: str) -> ModuleType:
    if os.getcwd() not in sys.path:  # the `rayrl` command, unlike `python -m rayrl`, does not look there
        sys.path.append(os.getcwd())
    return importlib.import_module(name)


def _import_file(where: str, home: str, what: str) -> ModuleType:
    given = Path(where).expanduser()
    path = (given if given.is_file() else home / given).resolve()
    if not path.is_file():
        raise UserError(f"The {what} file {where} does not exist (looked in {Path.cwd()}).")
    name = f"{path.stem}_{hashlib.sha256(bytes(path)).hexdigest()[:8]}"  # a `math.py` must not replace `math`
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    # Its siblings come first while it loads, as for a script. Afterwards they must not hide what rayrl imports.
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))
        sys.path.append(str(path.parent))
    return module
