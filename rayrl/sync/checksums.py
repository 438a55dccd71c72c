"""Checksums by which a learner and an engine see that they hold the same weights, bit for bit."""

import functools
import random
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

ROW_WORDS = 1021  # a prime, so that a matrix's columns do not line up with ours
ROW_BYTES = 8 * ROW_WORDS


class WeightChecksums:
    """Takes the checksum of each tensor that goes through `passing`. Only `result` waits for the tensors' device."""

    def __init__(self) -> None:
        self._sums: dict[str, Tensor] = {}

    def passing(self, weights: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in weights:
            self._sums[name] = checksum(tensor)
            yield name, tensor

    def result(self) -> dict[str, int]:
        return {name: int(value) for name, value in self._sums.items()}


def checksum(tensor: Tensor) -> Tensor:
    """Returns a weighted sum of the tensor's 64-bit words. Integers wrap around exactly, so all devices agree."""
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if data.storage_offset() % 8:
        data = data.clone()
    whole = len(data) - len(data) % ROW_BYTES
    columns = pad(data[whole:], (0, whole + ROW_BYTES - len(data))).view(torch.int64)
    if whole:
        rows = data[:whole].view(torch.int64).view(-1, ROW_WORDS)
        # NumPy takes one thread. torch's would wait for each other, since the sync's other end has cores busy too.
        columns += torch.from_numpy(rows.numpy().sum(axis=0)) if rows.is_cpu else rows.sum(dim=0)
    return (columns * _factors(data.device)).sum()


@functools.cache
def _factors(device: torch.device) -> Tensor:
    """Returns each column's factor. All are odd, so that no change to a single word is multiplied away."""
    generator = random.Random(0)
    return torch.tensor([generator.getrandbits(63) | 1 for _ in range(ROW_WORDS)], device=device)
