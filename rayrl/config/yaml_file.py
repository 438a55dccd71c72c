"""Reads YAML without guessing types: to plain YAML, `1e-5` is text, `off` is false and `010` is eight."""

from pathlib import Path
from typing import Any

import yaml

from rayrl.errors import UserError

MAX_BYTES, MAX_DEPTH, MAX_VALUES = 1 << 20, 50, 20_000


class Unquoted(str):
    """A value from a flag, or written without quotes in YAML. The option that it is for decides its type."""


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._depth = self._count = 0
        self._sizes: dict[int, int] = {}  # by a node's id: its values, with every alias written out

    def compose_node(self, parent: Any, index: Any) -> Any:
        mark, before, is_alias = self.peek_event().start_mark, self._count, self.check_event(yaml.AliasEvent)
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise yaml.MarkedYAMLError(
                problem=f"it is nested over {MAX_DEPTH} deep, which is the limit", problem_mark=mark
            )
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._count += self._sizes.get(id(node), 1) if is_alias else 1
        self._sizes.setdefault(id(node), self._count - before)
        if self._count > MAX_VALUES:
            raise yaml.MarkedYAMLError(
                problem=f"it has over {MAX_VALUES:,} values, which is the limit", problem_mark=mark
            )
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        if not isinstance(node, yaml.ScalarNode):
            return super().construct_object(node, deep=True)
        if node.style is not None:
            return node.value
        return None if node.tag == "tag:yaml.org,2002:null" else Unquoted(node.value)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in names:
                raise yaml.MarkedYAMLError(problem=f"`{key.value}` is given twice", problem_mark=key.start_mark)
            names.add(key.value)
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            if len(text := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise UserError(f"{path} is larger than 1 MiB, which is the limit for a config.")
        content = yaml.load(text, _Loader)  # from bytes, it knows UTF-16 and byte-order marks
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{path}{line}: {', '.join(filter(None, [error.context, error.problem]))}.") from None
    except yaml.reader.ReaderError as error:
        raise UserError(f"{path} is not UTF-8 text: {error.reason} at position {error.position}.") from None
    if not isinstance(content, dict):
        raise UserError(f"{path} must hold options as `key: value` lines.")
    return content
