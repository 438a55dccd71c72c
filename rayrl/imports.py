"""Tunes the garbage collector and the heap.
Importing torch, transformers and vLLM is most of the time that a process takes to start, and most of its heap."""

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # of malloc.h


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
    """Makes the collector skip existing objects during the block.
    Scanning what those imports left would stall a process for half a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def release_freed_memory() -> None:
    """Returns freed memory to the system, which glibc would otherwise keep."""
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)


def keep_heap_small() -> None:
    """Fixes malloc's thresholds.
    Left to adapt them, glibc lets each thread's heap keep the largest buffers that it has ever held."""
    for parameter in (M_TRIM_THRESHOLD, M_MMAP_THRESHOLD):
        getattr(ctypes.CDLL(None), "mallopt", max)(parameter, 1 << 18)
