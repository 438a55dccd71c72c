"""Fills the report's template and writes it."""

import base64
import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2

from rayrl import storage
from rayrl.errors import UserError

from . import charts, panels
from .reading import read_run

_HERE = Path(__file__).parent
_MAX_GROUPS = 120  # sampled groups on the page, over all runs
_MAX_CHARACTERS = 3000  # of a prompt or completion


def write_report(run_dirs: Sequence[Path]) -> Path:
    """Writes `report.html`, about all these runs, into the first of them."""
    if url := next((path for path in run_dirs if re.match(r"\w[\w+.-]+:/", str(path))), None):
        raise UserError(
            f"{url} is not on this machine. A run there has its own report.html; to compare runs, copy them."
        )
    paths = list(dict.fromkeys(Path(os.path.abspath(path.expanduser())) for path in run_dirs))
    if not paths:
        raise UserError("A report needs the folder of at least one run.")
    root = os.path.commonpath([path.parent for path in paths])
    runs = [read_run(path, str(path.relative_to(root)), max(2, _MAX_GROUPS // len(paths))) for path in paths]

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["shorten"] = _shorten
    script = (_HERE / "page.js").read_text(encoding="utf-8")
    html = environment.get_template("page.html").render(
        runs=runs,
        panels=panels,
        charts=charts,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    target = paths[0] / "report.html"
    try:
        storage.write(target, html.encode(errors="replace"))
    except OSError as error:
        raise UserError(f"{target} cannot be written: {error.strerror or error}") from None
    return target


def _shorten(value: object) -> str:
    """Cuts the middle out of a long text, and keeps both ends: the answer is usually last."""
    text, half = str(value), _MAX_CHARACTERS // 2
    if len(text) <= _MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} more characters in samples.jsonl …]\n{text[-half:]}"
