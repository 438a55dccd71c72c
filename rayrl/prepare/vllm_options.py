"""Refuses options that vLLM would refuse once the GPUs are taken. It does not import vLLM, which takes seconds."""

import ast
import difflib
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rayrl.errors import UserError


def check_tensor_parallel(option: str, size: int, model_config: Any) -> None:
    """vLLM deals out the attention heads evenly. It deals out the key-value heads too, or else copies them evenly."""
    if size == 1:
        return
    text = model_config.get_text_config()
    heads = getattr(text, "num_attention_heads", None)
    kv_heads = getattr(text, "num_key_value_heads", None) or heads
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):  # it has no attention, or its layers differ
        return
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if size not in sizes:
        raise UserError(
            f"{option} is {size}, but vLLM cannot split {heads} attention heads and {kv_heads} key-value heads over "
            f"that many GPUs. Use one of {', '.join(map(str, sizes))}."
        )


def check_engine_kwargs(names: Collection[str]) -> None:
    """Refuses a name that the installed vLLM does not take. A run may also be planned where there is none."""
    if not (names and (known := engine_argument_names())):
        return
    if unknown := sorted(set(names) - known):
        hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(unknown[0], known, n=1))
        raise UserError(f"rollout.engine_kwargs.{unknown[0]} is not an argument of vLLM's engine.{hint}")


def engine_argument_names() -> set[str]:
    """Reads the fields of vLLM's `AsyncEngineArgs` from its source."""
    spec = find_spec("vllm")
    if not (spec and spec.origin):
        return set()
    module = ast.parse((Path(spec.origin).parent / "engine" / "arg_utils.py").read_bytes())
    classes = [node for node in module.body if isinstance(node, ast.ClassDef) and node.name.endswith("EngineArgs")]
    return {ast.unparse(field.target) for node in classes for field in node.body if isinstance(field, ast.AnnAssign)}
