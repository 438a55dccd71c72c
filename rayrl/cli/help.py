"""The text of `--help`, from the schema."""

import shutil
import textwrap
from collections.abc import Iterable

from rayrl.algorithms import ALGORITHMS
from rayrl.config.loading import recipes
from rayrl.config.options import Option, all_options, value_text

from .base_rl import ALIASES

SYNTAX = (
    "Flags override the config. Write `--key VALUE` or `--key=VALUE`. Lists are space-separated, a bare BOOL flag "
    "is true, and `null` clears an option."
)


def describe_options(prefix: str = "") -> str:
    """Every option whose key starts with `prefix`, a paragraph for each section."""
    sections: dict[str, list[tuple[str, str]]] = {}
    for key, option in all_options().items():
        if key.startswith(prefix):
            flag = f"--{key}.NAME VALUE" if option.is_dict else f"--{key} {option.type_name}"
            default = f" [{text}]" if (text := default_text(option)) else ""
            sections.setdefault(key.rpartition(".")[0] or "run", []).append((flag, option.help + default))
    paragraphs = [_wrap(SYNTAX), *(f"{name}:\n{describe_entries(entries)}" for name, entries in sections.items())]
    if not prefix:
        paragraphs.append(f"algorithms:\n{_wrap(' '.join(ALGORITHMS), 2)}")
        paragraphs.append(f"recipes:\n{_wrap(' '.join(recipes()), 2)}")
        paragraphs.append(f"Base-RL's flags:\n{_wrap(' '.join(f'--{flag}' for flag in ALIASES), 2)}")
    return "\n\n".join(paragraphs)


def describe_entries(entries: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"  {name}\n{_wrap(text, 6)}" for name, text in entries)


def default_text(option: Option) -> str:
    """The default as one would type it; empty if there is none."""
    return "" if option.default is None or option.is_dict else value_text(option.default)


def _wrap(text: str, indent: int = 0) -> str:
    width, margin = min(shutil.get_terminal_size().columns, 120), " " * indent
    return textwrap.fill(text, max(width, 40), initial_indent=margin, subsequent_indent=margin, break_on_hyphens=False)
