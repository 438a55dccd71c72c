"""Newer transformers downloads kernels for a model that it loads onto a GPU, unless it is told not to."""

import ast
from pathlib import Path

from rayrl.models.source import OWN_KERNELS

ROOT = Path(__file__).parents[3]
NOT_MODELS = ("Config", "Tokenizer", "Processor", "PeftModel")


def model_loads(function):
    for node in ast.walk(function):
        is_load = isinstance(node, ast.Attribute) and node.attr == "from_pretrained"
        if is_load and not ast.unparse(node.value).endswith(NOT_MODELS):
            yield node


def test_every_function_that_loads_a_model_keeps_its_own_kernels():
    loaders = [
        (f"{path.name}: {node.name}", ast.unparse(node))
        for folder in ("rayrl", "actors", "learners")
        for path in (ROOT / folder).rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and any(model_loads(node))
    ]
    assert len(loaders) >= 4 and [name for name, source in loaders if "**OWN_KERNELS" not in source] == []
    assert OWN_KERNELS == {"use_kernels": False}
