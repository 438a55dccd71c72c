"""The schema as a flat list of options, for the flags, the help, the options page and the loader."""

import difflib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from rayrl.errors import UserError
from rayrl.section import Section

from .foreign import our_name
from .schema import Config


@dataclass(frozen=True)
class Option:
    key: str  # dotted
    annotation: Any  # without `| None` and without bounds
    nullable: bool
    default: Any
    help: str

    @property
    def is_list(self) -> bool:
        return get_origin(self.annotation) is tuple

    @property
    def is_dict(self) -> bool:
        return get_origin(self.annotation) in (dict, Mapping)

    @property
    def type_name(self) -> str:
        if self.is_dict:
            return "NAME: VALUE"
        if self.is_list:
            return " ".join("..." if item is ... else _type_name(item) for item in get_args(self.annotation))
        return _type_name(self.annotation)


@cache
def all_options() -> dict[str, Option]:
    return {option.key: option for option in _options_of(Config, "")}


def is_section(key: str) -> bool:
    return any(known.startswith(f"{key}.") for known in all_options())


def option_at(key: str) -> Option | None:
    """The option that a dotted key names or, for `rollout.engine_kwargs.NAME`, lies within."""
    for option in all_options().values():
        if key == option.key or (option.is_dict and key.startswith(f"{option.key}.")):
            return option
    return None


def find_option(key: str) -> Option:
    if option := option_at(key):
        return option
    if is_section(key):
        inside = ", ".join(known for known in all_options() if known.startswith(f"{key}."))
        raise UserError(f"`{key}` is a section and takes no value. Its options are {inside}.")
    raise UserError(f"Unknown option `{key}`. {suggest(key)}")


def value_text(value: Any) -> str:
    if isinstance(value, tuple):
        return " ".join(map(value_text, value))
    return str(value).lower() if isinstance(value, bool) else str(value).replace("\n", "\\n")


def suggest(key: str) -> str:
    key = key.lower().replace("-", "_")
    name = key.rpartition(".")[2]
    if key not in all_options() and (ours := our_name(key)):
        also = " Under DPO it is `loss.dpo_beta`." if name == "beta" else ""
        return f"Did you mean `{ours}`? That is the nearest in rayrl; docs/migration.md says how they differ.{also}"
    close = (
        [known for known in all_options() if known == key]
        or [known for known in all_options() if known.rpartition(".")[2] == name]
        or difflib.get_close_matches(key, all_options(), n=1, cutoff=0.7)
    )
    return f"Did you mean `{'` or `'.join(close)}`?" if close else "`rayrl train --help` lists the options."


def _options_of(section: type[Section], prefix: str) -> Iterator[Option]:
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from _options_of(type(field.default), f"{prefix}{name}.")
            continue
        is_union = get_origin(field.annotation) in (Union, UnionType)
        members = get_args(field.annotation) if is_union else (field.annotation,)
        yield Option(
            key=prefix + name,
            annotation=_without_bounds(members[0]),
            nullable=NoneType in members,
            default=field.get_default(call_default_factory=True),
            help=" ".join((field.description or "").split()),
        )


def _without_bounds(annotation: Any) -> Any:
    return get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation


def _type_name(annotation: Any) -> str:
    if get_origin(annotation) is Literal:
        return "|".join(map(str, get_args(annotation)))
    return {bool: "BOOL", int: "INT", float: "NUMBER"}.get(_without_bounds(annotation), "TEXT")
