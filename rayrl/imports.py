"""Importing torch, transformers and vLLM is most of the time that a process takes to start."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def quick_imports(*, for_good: bool = False) -> Iterator[None]:
    """Holds off the garbage collector, which would go through the growing heap again and again.

    `for_good` keeps it from all that exists by the end. That is for rayrl's own processes, before they load a model.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if for_good:
            gc.freeze()
        if was_enabled:
            gc.enable()


@contextmanager
def frozen_heap() -> Iterator[None]:
    """Within it the collector passes over what those imports left, which would stall a process for half a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()
