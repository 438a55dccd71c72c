"""The built-in loops and the examples are programs that any user could have written."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
BUILT_IN = sorted(path for path in (ROOT / "rayrl/loops").glob("*.py") if path.stem != "__init__")
EXAMPLES = sorted((ROOT / "examples").glob("loop_*.py"))
DOCUMENTED = set(re.findall(r"^\| `run\.(\w+)", (ROOT / "docs/loops.md").read_text(), re.MULTILINE))


@pytest.mark.parametrize("path", BUILT_IN + EXAMPLES, ids=lambda path: path.stem)
def test_a_loop_is_short_has_no_try_and_uses_only_documented_names(path):
    nodes = list(ast.walk(ast.parse(path.read_text())))
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    on_the_session = {node.attr for node in attributes if getattr(node.value, "id", None) == "run"}
    assert {"load", "forward_backward", "optim_step", "end_step"} <= on_the_session <= DOCUMENTED
    assert not [node.attr for node in attributes if node.attr.startswith("_")]
    assert not any(isinstance(node, ast.Try) for node in nodes) and len(path.read_text().splitlines()) < 60
    imported = {alias.name for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names}
    assert imported <= {"Session", "ppo_loss"}
