"""The learner's ranks: which this one is, and what all must learn of. But for `rank` and `size`, all is collective."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from safetensors import SafetensorError

from rayrl.errors import UserError

T = TypeVar("T")


def rank() -> int:
    return dist.get_rank()


def size() -> int:
    return dist.get_world_size()


def from_all_ranks(value: T) -> list[T]:
    values: list[Any] = [None] * size()
    dist.all_gather_object(values, value)
    return values


def total(value: Any) -> Any:
    return sum(from_all_ranks(value))


def on_all_ranks(action: Callable[[], object]) -> None:
    """Runs `action`, which must not communicate. If it fails on the files on any rank, every rank raises."""
    failure: Exception | None = None
    try:
        action()
    except UserError as error:
        failure = error
    except (OSError, SafetensorError) as error:
        failure = OSError(f"learner rank {rank()}: {error}")
    for found in from_all_ranks(failure):
        if found is not None:
            raise found


def on_first_rank(action: Callable[[], object]) -> None:
    on_all_ranks(action if rank() == 0 else lambda: None)
