"""Computes the log-probs of given tokens from logits, without a float32 copy of all the logits.

Shapes: R rows of V logits, and T targets. Where samples share a prefix, several targets read one row.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rayrl.records import Distribution

from .packing import Indices

# Logits that are in float32 at a time. On a CPU they should stay in its cache.
BLOCK_LOGITS = {"cpu": 1 << 19, "cuda": 1 << 25}


def target_logprobs(
    logits: Tensor, rows: Indices, targets: Tensor, distribution: Distribution
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns for each target its log-prob, its row's entropy, and its log-prob after top-k and top-p (no gradient).

    `rows` is sorted. The backward pass overwrites `logits` with their gradient.
    """
    return _TargetLogprobs.apply(logits, rows, targets, distribution)


class _TargetLogprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, rows: Indices, targets: Tensor, distribution: Distribution
    ) -> tuple[Tensor, Tensor, Tensor]:
        row_of = torch.as_tensor(rows, device=logits.device)
        peak, log_total, entropy, cutoff, log_kept = logits.new_empty((5, len(logits)), dtype=torch.float32)
        truncates = distribution.top_k > 0 or distribution.top_p < 1
        for block, _ in _blocks(logits, rows):
            z = logits[block].to(torch.float32, copy=True)
            peak[block] = z.amax(dim=1)
            _shift(z, peak[block], distribution)
            weights = z.exp()
            total = weights.sum(dim=1)
            log_total[block] = total.log()
            if truncates:
                cutoff[block], log_kept[block] = _kept_set(z, distribution)
            entropy[block] = log_total[block] - weights.mul_(z).sum(dim=1) / total
        picked = _shift(logits[row_of, targets].float()[:, None], peak[row_of], distribution)[:, 0]
        logprobs = picked - log_total[row_of]
        truncated = logprobs.clone()
        if truncates:  # the sampler kept the token, even if other numerics or newer weights would not
            kept = log_kept[row_of]
            truncated = picked - kept.where(picked >= cutoff[row_of], kept.logaddexp(picked))
        ctx.save_for_backward(logits, row_of, targets, peak, log_total, entropy)
        ctx.rows, ctx.distribution = rows, distribution
        ctx.mark_non_differentiable(truncated)
        return logprobs, entropy[row_of], truncated

    @staticmethod
    def backward(ctx: Any, logprob_grad: Tensor, entropy_grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        """Computes the logits' gradient: d log p(y) / dz = onehot(y) - p,
        and dH / dz = -p (log p + H), both over the temperature."""
        logits, row_of, targets, peak, log_total, entropy = ctx.saved_tensors
        logits, temperature = logits.detach(), ctx.distribution.temperature
        logprob_grad = logprob_grad / temperature
        row_grad = torch.zeros_like(peak).index_add_(0, row_of, logprob_grad)[:, None]
        entropy_grad = torch.zeros_like(peak).index_add_(0, row_of, entropy_grad / temperature)[:, None]
        has_bonus = bool(entropy_grad.any())
        for block, span in _blocks(logits, ctx.rows):
            z = _shift(logits[block].float(), peak[block], ctx.distribution)
            factor = row_grad[block]
            if has_bonus:
                factor = factor + entropy_grad[block] * (z + (entropy[block] - log_total[block])[:, None])
            grad = z.exp_().mul_(factor * -(-log_total[block, None]).exp())
            grad.index_put_((row_of[span] - block.start, targets[span]), logprob_grad[span], accumulate=True)
            logits[block] = grad
        return logits, None, None, None


def _blocks(logits: Tensor, rows: Indices) -> Iterator[tuple[slice, slice]]:
    """Yields slices of rows, each with the slice of targets that read them."""
    size = max(1, BLOCK_LOGITS[logits.device.type] // logits.shape[1])
    for start in range(0, len(logits), size):
        yield slice(start, start + size), slice(*np.searchsorted(rows, [start, start + size]).tolist())


def _shift(logits: Tensor, peak: Tensor, distribution: Distribution) -> Tensor:
    """Computes (logits - peak) / temperature, in place."""
    logits.sub_(peak[:, None])
    return logits if distribution.temperature == 1 else logits.div_(distribution.temperature)


def _kept_set(z: Tensor, distribution: Distribution) -> tuple[Tensor, Tensor]:
    """Returns the lowest logit that top-k and then top-p keep in each row, and the log-sum-exp of all they keep."""
    vocabulary = z.shape[1]
    if 0 < distribution.top_k < vocabulary:
        cutoff = z.topk(distribution.top_k).values[:, -1]
        z = z.masked_fill(z < cutoff[:, None], -torch.inf)
    else:
        cutoff = z.amin(dim=1)
    log_total = z.logsumexp(dim=1)
    if distribution.top_p == 1:
        return cutoff, log_total
    for count in (min(512, vocabulary), vocabulary):  # most nuclei are small, and a whole sort is slow
        top = z.topk(count).values
        probs = (top - log_total[:, None]).exp()
        mass = probs.cumsum(dim=1)
        if (mass[:, -1] >= distribution.top_p).all():
            break
    dropped = mass - probs >= distribution.top_p
    return top.masked_fill(dropped, torch.inf).amin(dim=1), top.masked_fill(dropped, -torch.inf).logsumexp(dim=1)
