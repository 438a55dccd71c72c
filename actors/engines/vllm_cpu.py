"""Shortcuts through vLLM's CPU backend, for work that rayrl does not need. Results are the same without them."""

import multiprocessing
import os
from collections.abc import Sequence
from typing import Any

import ray
import torch
import vllm
from torch import Tensor

from rayrl import notices

from .categorical import draw
from .vllm_twins import sharing_methods

WRITTEN_FOR = "0.32.0"  # they replace internals, whose meaning may change in any other version


def shortcuts_fit() -> bool:
    return vllm.__version__.partition("+")[0] == WRITTEN_FOR


def take_shortcuts() -> list[str]:
    """Returns a notice for what had to be skipped."""
    if not shortcuts_fit():
        return [notices.NO_CPU_SHORTCUTS.format(fitting=WRITTEN_FOR, version=vllm.__version__)]
    skipped = []
    for shortcut in (_skip_ranks, _draw_by_blocks, _fuse_norms, _share_the_adapter, _share_between_twins):
        try:
            shortcut()
        except (ImportError, AttributeError, KeyError) as error:  # a build that was patched
            skipped.append(notices.CPU_SHORTCUT_UNFIT.format(error=error))
    return skipped


def fork_the_engine() -> None:
    """In the actor. vLLM would spawn its engine's process, which then imports all that the actor has just imported.

    It spawns so that the process may use Ray, and OpenMP after its parent has. Neither happens here.
    """
    from vllm.v1.engine import utils

    # Without a title of its own it would show as the actor.
    os.register_at_fork(after_in_child=lambda: ray._raylet.setproctitle("VLLM::EngineCore"))
    torch._dynamo.config.disable = os.environ.get("TORCH_COMPILE_DISABLE") == "1"  # torch read it before it was set
    _replace(utils, "get_mp_context", lambda: multiprocessing.get_context("fork"))


def _skip_ranks() -> None:
    """Nothing here reads a token's rank, and finding it takes a pass over all the logits."""
    from vllm.v1.sample import sampler

    _replace(sampler, "batched_count_greater_than", lambda logprobs, chosen: torch.ones(len(chosen), dtype=torch.long))


def _draw_by_blocks() -> None:
    """vLLM's sampler makes a random number for each logit, which takes an eighth of a small model's time."""
    from vllm.v1.sample.ops.topk_topp_sampler import TopKTopPSampler, apply_top_k_top_p

    def sample(
        _: Any, logits: Tensor, generators: dict[int, torch.Generator], k: Tensor | None, p: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        logprobs = apply_top_k_top_p(logits, k, p).log_softmax(dim=-1, dtype=torch.float32)
        return draw(logprobs, generators), logprobs

    _replace(TopKTopPSampler, "forward_cpu", sample)


def _fuse_norms() -> None:
    """vLLM has this kernel for CPUs too, but lists it for GPUs alone. The engine's `ir_op_priority` then picks it."""
    from vllm import ir

    _replace(ir.ops.fused_add_rms_norm.impls["vllm_c"], "supported", True)


def _share_the_adapter() -> None:
    """vLLM copies an adapter's matrices for each token, which costs many times the model. Here all tokens share one."""
    from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU

    def add_to_logits(self: Any, y: Tensor, x: Tensor, a: Tensor, b: Tensor, scale: float, **_: Any) -> None:
        _add_lora(self, y, x, [a], [b], scale, [min(y.shape[-1], b.shape[-2])])

    def add_to_embeddings(_: Any, y: Tensor, x: Tensor, b: Tensor, **__: Any) -> None:
        y.add_(x @ b[0, 0].T)

    _replace(PunicaWrapperCPU, "add_lora_linear", _add_lora)
    _replace(PunicaWrapperCPU, "add_lora_embedding", add_to_embeddings)
    _replace(PunicaWrapperCPU, "add_lora_logits", add_to_logits)


def _share_between_twins() -> None:
    for replacement in sharing_methods():
        _replace(*replacement)


def _replace(owner: Any, name: str, value: Any) -> None:
    getattr(owner, name)  # setting what is no longer there would go unnoticed
    setattr(owner, name, value)


def _add_lora(
    _: Any,
    y: Tensor,
    x: Tensor,
    a: Sequence[Tensor],
    b: Sequence[Tensor],
    scale: float,
    widths: Sequence[int],
    **__: Any,
) -> None:
    """y += scale x A^T B^T, for each of the projections that lie side by side in y. A and B are [1, 1, out, in]."""
    x, y, start = x.reshape(-1, x.shape[-1]), y.view(-1, y.shape[-1]), 0
    for down, up, width in zip(a, b, widths, strict=True):
        y[:, start : start + width].add_((x @ down[0, 0].T) @ up[0, 0, :width].T, alpha=scale)
        start += width
