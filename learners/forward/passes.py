"""The forward pass: a micro-batch's log-probs, or its values, under one of the learner's models."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedConfig, PreTrainedModel

from rayrl.models.vision import has_tower
from rayrl.records import Distribution

from .. import mesh
from ..backends import Model
from ..mesh import SequenceRanks
from ..sample import Sample
from .attention import TREE_ATTENTION
from .images import Towers
from .logprobs import target_logprobs
from .micro_batch import MicroBatch
from .packing import Indices
from .recurrence import divert_to_tree

# Logits that exist at a time. Of a micro-batch with more, all chunks but the last are recomputed going backward.
CHUNK_LOGITS = 1 << 27


class TokenLogprobs(NamedTuple):
    """The outputs for each token, [B, T] each: a row holds a sample's trained tokens and then zeros."""

    logprobs: Tensor
    entropy: Tensor
    truncated_logprobs: Tensor  # after top-k and top-p, as a sampler would report them


class ForwardPass:
    """Runs models on micro-batches.
    It packs these only if that gives, for every model, what its own forward pass gives. Every call is collective."""

    def __init__(
        self, models: Sequence[Model], device: torch.device, ranks: SequenceRanks, towers: Towers | None, bfloat16: bool
    ) -> None:
        self._device, self.ranks, self._towers = device, ranks, towers
        distinct = {model.module: model for model in reversed(models)}  # under LoRA the reference is the policy's
        plain = {module: _own_attention(module) for module in distinct}
        fits = []
        for module, model in distinct.items():
            _set_attention(module, plain[module])
            fits.append(self._try_packing(model, tolerance=0.1 if bfloat16 else 1e-3))
        self.packed = all(mesh.from_all_ranks(all(fits)))
        self.ranks = ranks if self.packed else SequenceRanks()
        for module in distinct:
            _set_attention(module, TREE_ATTENTION if self.packed else plain[module])

    def add_copy(self, model: Model, of: Model) -> None:
        """Readies a model that was loaded later, and has the same layers as one that was tried."""
        if model.module is not of.module:
            if self.packed:
                divert_to_tree(model.module, getattr(model.module.config.get_text_config(), "layer_types", None) or ())
            _set_attention(model.module, TREE_ATTENTION if self.packed else _own_attention(model.module))

    def prepare(self, samples: Sequence[Sample]) -> MicroBatch:
        return MicroBatch(samples, self._device, self.packed, self.ranks, self._towers)

    def __call__(self, model: Model, batch: MicroBatch, distribution: Distribution) -> TokenLogprobs:
        forward = _packed if batch.packed else _padded
        return TokenLogprobs(*map(batch.unsort, model.run(lambda module: forward(module, batch, distribution))))

    def output(self, model: Model, batch: MicroBatch, distribution: Distribution) -> Tensor:
        """Returns [B, T]: the log-probs, or the values of a model with a value head."""
        if model.head == "tokens":
            return self(model, batch, distribution).logprobs
        return batch.unsort(model.run(lambda module: _values(module, batch)))

    @torch.no_grad()
    def _try_packing(self, model: Model, tolerance: float) -> bool:
        """Switches to tree attention, and tells whether it matches the model's own.
        `tolerance` is a share of the log-probs' spread."""
        config = model.module.config.get_text_config()
        kinds = getattr(config, "layer_types", None) or ()
        needs = divert_to_tree(model.module, kinds)
        if needs is None or not (needs or model.module.is_backend_compatible()):
            return False
        a, b, c, d = np.random.default_rng(0).integers(config.vocab_size, size=(4, 8)).tolist()
        samples = [Sample.of_tokens(token_ids) for token_ids in (a + b, a + c, d + b)]
        plain, packed = (MicroBatch(samples, self._device, packed, self.ranks) for packed in (False, True))
        expected = self.output(model, plain, Distribution())
        _set_attention(model.module, TREE_ATTENTION)
        error = (self.output(model, packed, Distribution()) - expected).abs().mean()
        # These samples are shorter than a real window, so see that the layers name theirs.
        has_window = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
        attention, recurrence = packed.layers["tree_attention"], packed.layers["tree_recurrence"]
        all_served = has_window == any(attention.windows) and recurrence.served == needs
        return bool(error <= tolerance * expected.std() + 1e-5) and all_served


def _set_attention(model: PreTrainedModel, name: str) -> None:
    """Sets the language model's attention implementation. A vision tower keeps its own."""
    (model.get_decoder() if has_tower(model.config) else model).set_attn_implementation(name)


def _own_attention(model: PreTrainedModel) -> str:
    """Returns the attention implementation for unpacked batches:
    eager with a soft cap, which transformers' SDPA silently leaves out."""
    config = model.config.get_text_config()
    return "eager" if getattr(config, "attn_logit_softcapping", None) else config._attn_implementation


def _padded(model: PreTrainedModel, batch: MicroBatch, distribution: Distribution) -> tuple[Tensor, ...]:
    logits = model(**batch.inputs(model)).logits.flatten(0, 1)
    nodes = torch.as_tensor(batch.nodes, device=logits.device)
    return target_logprobs(logits[nodes], batch.rows, batch.targets, distribution)


def _packed(model: PreTrainedModel, batch: MicroBatch, distribution: Distribution) -> tuple[Tensor, ...]:
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    project = head.forward

    def one_chunk(hidden: Tensor, rows: Indices, targets: Tensor) -> tuple[Tensor, ...]:
        return target_logprobs(_after_the_head(project(hidden), config), rows, targets, distribution)

    def all_chunks(hidden: Tensor) -> tuple[Tensor, ...]:
        chunks, count = [], max(1, -(-len(hidden) // max(1, CHUNK_LOGITS // config.vocab_size)))
        for start, end in pairwise(len(hidden) * i // count for i in range(count + 1)):
            span = slice(*np.searchsorted(batch.rows, [start, end]).tolist())
            arguments = (hidden[start:end], batch.rows[span] - start, batch.targets[span])
            recompute = end < len(hidden) and torch.is_grad_enabled()
            chunks.append(
                checkpoint(one_chunk, *arguments, use_reentrant=False) if recompute else one_chunk(*arguments)
            )
        return tuple(torch.cat(parts) for parts in zip(*chunks, strict=True))

    output = model.base_model(**batch.inputs(model))
    hidden = output.last_hidden_state.squeeze(0).index_select(0, torch.as_tensor(batch.nodes).to(batch.mask.device))
    # ZeRO-3 gathers the head for each call of it, and again going backward. So all chunks lie within one call.
    head.forward = all_chunks
    try:
        return head(hidden)
    finally:
        head.forward = project


def _values(model: PreTrainedModel, batch: MicroBatch) -> Tensor:
    hidden = model.base_model(**batch.inputs(model)).last_hidden_state.flatten(0, 1)
    nodes, rows = (torch.as_tensor(indices, device=hidden.device) for indices in (batch.nodes, batch.rows))
    return model.score(hidden.index_select(0, nodes)).float()[rows, 0]


def _after_the_head(logits: Tensor, config: PreTrainedConfig) -> Tensor:
    """Scales and soft-caps the logits, as Cohere, Granite and Gemma do after the head."""
    scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
    if scale != 1:
        logits = logits * scale
    if cap := getattr(config, "final_logit_softcapping", None):
        logits = (logits / cap).tanh() * cap
    return logits
