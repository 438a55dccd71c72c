"""Fills `data.prompt_template`."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from rayrl.errors import Unusable
from rayrl.images import PLACE, TAG

_BRACES = re.compile(r"\{([^{}]+)\}")
_COMMAND = r"\\[a-zA-Z]{2,}"  # of LaTeX
_NAME = re.compile(r"[^\W\d][\w.\[\]-]*")


@functools.cache
def fields_of(template: str | None) -> frozenset[str]:
    """Returns the names in braces that a column would fill."""
    return frozenset(match[1] for match in _BRACES.finditer(template or "") if not _is_argument(match))


def filled_template(template: str, prompt: str, columns: Mapping[str, Any]) -> str:
    """Fills a template from the row. LaTeX's braces stay, as do those around anything but a name.
    `{{name}}` is `{name}` if no column has that name. Raises Unusable."""
    values = {name: "" if value is None else value for name, value in columns.items()} | {"prompt": prompt}

    def filled(match: re.Match[str]) -> str:
        name, before = match[1], template[: match.start()]
        if name in values and not _is_argument(match):
            return str(values[name])
        if not _NAME.fullmatch(name) or re.search(rf"({_COMMAND}(\{{[^{{}}]*\}})*|[\^_\\])\Z", before):
            return match[0]
        if before.endswith("{") and template.startswith("}", match.end()):
            return name
        raise Unusable(
            f"data.prompt_template has {match[0]}, and the row's columns are {list(columns)!r:.200}. "
            f"For the braces themselves, write {{{match[0]}}}"
        )

    text = _BRACES.sub(filled, template)
    if not fields_of(template) & values.keys():
        raise Unusable("data.prompt_template has no {prompt}, nor any column of the row")
    if PLACE in prompt and PLACE not in text:  # the images go to the tags of the columns used, or else first
        count = prompt.count(PLACE)
        return text.replace(TAG, PLACE) if text.count(TAG) == count else PLACE * count + text.replace(TAG, "")
    return text


def _is_argument(match: re.Match[str]) -> bool:
    r"""Tells whether braces are a LaTeX command's, as in `\boxed{answer}`, which must not give the answer away."""
    return bool(re.search(_COMMAND + r"\Z", match.string[: match.start()]))
