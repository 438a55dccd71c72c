"""Draws tokens with a few hundred random numbers each, however large the vocabulary."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

WIDTH = 256  # tokens in a block


def draw(logprobs: Tensor, generators: Mapping[int, torch.Generator]) -> Tensor:
    """A token for each row of [B, V]. A row with a generator depends on no other row.

    One exponential race picks a block of tokens by its mass, and a second a token in it. Inverting the cumulative sum
    would be cheaper still, but there a rounding error moves every later token's interval, so seeds would repeat badly.
    """
    probs = logprobs.exp()
    if missing := -probs.shape[1] % WIDTH:
        probs = pad(probs, (0, missing))
    blocks = probs.unflatten(1, (-1, WIDTH))
    noise = torch.empty(len(blocks), blocks.shape[1] + WIDTH, dtype=torch.float64)
    for row, numbers in enumerate(noise):
        numbers.exponential_(generator=generators.get(row))
    block = (blocks.sum(dim=2) / noise[:, WIDTH:]).argmax(dim=1)
    return block * WIDTH + (blocks[torch.arange(len(blocks)), block] / noise[:, :WIDTH]).argmax(dim=1)
