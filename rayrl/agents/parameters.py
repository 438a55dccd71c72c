"""A tool's parameters of types that JSON lacks, such as `Path` or an `Enum`: their schemas and their values."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from pydantic import PydanticUserError, TypeAdapter

from .protocol import Schema

_JSON_TYPES = (str, int, float, bool, list, tuple, dict, NoneType, Any, object)


def type_hints(function: Callable[..., Any]) -> dict[str, Any]:
    inner = function.func if isinstance(function, functools.partial) else function
    return get_type_hints(inner if inspect.isroutine(inner) else type(inner).__call__)


def rich_schemas(function: Callable[..., Any]) -> dict[str, Schema]:
    """Returns, by name, the schemas of the parameters that transformers would describe only as an object."""
    schemas = {name: adapter.json_schema() for name, adapter in _adapters(function).items()}
    return {name: _inlined(schema, schema.get("$defs", {})) for name, schema in schemas.items()}


def converted(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Converts arguments to the types that the function declares. Raises pydantic's ValidationError."""
    adapters = _adapters(function)
    return {key: adapters[key].validate_python(value) if key in adapters else value for key, value in arguments.items()}


def _adapters(function: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    hints, adapters = {}, {}
    with suppress(NameError):  # a tool that brings its own schema needs no hints
        hints = type_hints(function)
    for name, hint in hints.items():
        if name != "return" and _is_rich(hint):
            with suppress(PydanticUserError):  # a class that pydantic does not know gets the JSON value
                (adapter := TypeAdapter(hint)).json_schema()
                adapters[name] = adapter
    return adapters


def _is_rich(hint: Any) -> bool:
    origin = get_origin(hint)
    if origin is None:
        return isinstance(hint, type) and hint not in _JSON_TYPES
    return origin in (set, frozenset) or (origin not in (Literal, Annotated) and any(map(_is_rich, get_args(hint))))


def _inlined(schema: Any, definitions: dict[str, Schema]) -> Any:
    """Returns a schema without references, which chat templates do not follow, and without pydantic's titles."""
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        others = dict(definitions)  # a type that holds itself is described once
        return _inlined(others.pop(reference.rpartition("/")[2], {"type": "object"}), others)
    choices = [each for each in schema.get("anyOf", ()) if each != {"type": "null"}]
    if len(choices) == 1:  # as transformers writes an optional type
        return _inlined(choices[0], definitions) | {"nullable": True}
    kept = (key for key, value in schema.items() if key != "$defs" and not (key == "title" and isinstance(value, str)))
    return {key: _inlined(schema[key], definitions) for key in kept}
