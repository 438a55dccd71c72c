"""Makes vLLM's CPU backend compute only once what several requests have in common.

Twins are the requests of one engine step that hold the same tokens and are equally far along: a group's completions
as they read their prompt, and for as long as they write the same. Only the first goes through the model's matrices.
Each twin still has its own cache, attention and random numbers, so what it samples is unchanged.
"""

from collections.abc import Callable, Hashable, Iterable
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor


class Rows(NamedTuple):
    """`x[distinct]` has each twin's rows once, and `x[distinct][copies]` is `x` again."""

    distinct: Tensor
    copies: Tensor


def find_twins(keys: Iterable[Hashable], sizes: Iterable[int]) -> Rows | None:
    """For runs of rows, which are equal where their keys are. None if all differ."""
    firsts: dict[Hashable, int] = {}
    sources, start = [], 0
    for key, size in zip(keys, sizes, strict=True):
        sources.append(firsts.setdefault(key, start) + np.arange(size))
        start += size
    if len(firsts) == len(sources):
        return None
    return Rows(*map(torch.as_tensor, np.unique(np.concatenate(sources), return_inverse=True)))


def sharing_methods() -> list[tuple[type, str, Callable[..., Any]]]:
    """Each with its class, and the name of the method that it replaces."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.v1.worker.cpu_model_runner import CPUModelRunner

    run_model, attend, project = CPUModelRunner._model_forward, Attention.forward, LogitsProcessor.forward
    rows: Rows | None = None  # while the model runs

    def run_distinct(runner: Any, input_ids: Tensor | None, positions: Tensor, **options: Any) -> Any:
        nonlocal rows
        # Any other kind of layer that is listed there, such as a state-space one, reads the whole batch's layout.
        layers = runner.compilation_config.static_forward_context.values()
        fits = runner.model_config.enforce_eager and all(type(layer) is Attention for layer in layers)
        has_ids_alone = input_ids is not None and all(value is None for value in options.values())
        if not (fits and has_ids_alone) or runner.speculative_config or not (found := _twins_of(runner)):
            return run_model(runner, input_ids, positions, **options)
        assert input_ids is not None
        try:
            rows = found
            return run_model(runner, input_ids[rows.distinct], positions[..., rows.distinct], **options)[rows.copies]
        finally:
            rows = None

    def attend_for_all(layer: Any, query: Any, key: Any, value: Any, output_shape: Any = None, **options: Any) -> Any:
        if rows is None:
            return attend(layer, query, key, value, output_shape, **options)
        query, key, value = (x if x is None else x.index_select(0, rows.copies) for x in (query, key, value))
        output_shape = output_shape and (len(query), *output_shape[1:])
        return attend(layer, query, key, value, output_shape, **options).index_select(0, rows.distinct)

    def project_distinct(processor: Any, head: Any, hidden: Tensor, *args: Any, **options: Any) -> Tensor | None:
        found = find_twins(map(bytes, hidden.contiguous().view(torch.uint8).numpy()), [1] * len(hidden))
        logits = project(processor, head, hidden[found.distinct] if found else hidden, *args, **options)
        return logits.index_select(0, found.copies) if found and logits is not None else logits

    return [
        (Attention, "forward", attend_for_all),
        (CPUModelRunner, "_model_forward", run_distinct),
        (LogitsProcessor, "forward", project_distinct),
    ]


def _twins_of(runner: Any) -> Rows | None:
    batch = runner.input_batch
    sizes = [end - start for start, end in pairwise(runner.query_start_loc.np[: batch.num_reqs + 1].tolist())]
    ends = batch.num_computed_tokens_cpu[: batch.num_reqs] + sizes
    return find_twins(((size, batch.token_ids_cpu[i, : ends[i]].tobytes()) for i, size in enumerate(sizes)), sizes)
