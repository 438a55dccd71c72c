"""code.json: the user's functions with which each stretch of a run was trained."""

import json
from collections.abc import Callable, Mapping
from pathlib import Path

from rayrl import notices

from .atomic import write_file

CODE_FILE = "code.json"

Codes = Mapping[str, Mapping[str, str]]  # by what it is, such as "the loss": the text of each of its parts


def record_code(folder: Path, codes: Codes, redact: Callable[[str], str], step: int | None) -> None:
    """`step` is the one that the run resumes from, if it does. What has changed since is then named."""
    path, codes = folder / CODE_FILE, {what: {k: redact(v) for k, v in parts.items()} for what, parts in codes.items()}
    stretches = json.loads(path.read_bytes()) if step is not None and path.exists() else []
    before = stretches[-1]["code"] if stretches else codes
    for what in sorted(before.keys() | codes.keys()):
        old, new = before.get(what), codes.get(what)
        if old is None or new is None:
            notices.CODE_ADDED_OR_REMOVED(step=step, with_or_without="without" if old is None else "with", what=what)
        elif changed := sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name)):
            notices.CODE_CHANGED(what=what, step=step, parts=", ".join(changed), file=CODE_FILE)
    if not stretches or before != codes:
        write_file(path, json.dumps([*stretches, {"from_step": step or 0, "code": codes}], indent=2).encode())
