"""Keeping a process's memory near what it is using."""

import ctypes
import sys

_M_ARENA_MAX = -8  # of glibc's mallopt(3)


def share_one_heap() -> None:
    """Or each thread would keep the memory of the largest work that it ever did."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_ARENA_MAX, 1)


def give_back() -> None:
    """Arrow's pool and glibc's heaps keep what was freed, and none can use another's."""
    if arrow := sys.modules.get("pyarrow"):
        arrow.default_memory_pool().release_unused()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
