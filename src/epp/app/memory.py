"""Keeps the process's memory in step with what it uses, without long pauses in every stream."""

import asyncio
import ctypes
import gc
from collections.abc import Callable

_FULL_COLLECTION_INTERVAL_S = 3600
_TRIM_INTERVAL_S = 1
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def manage_memory() -> None:
    """Makes full collections rare and short, and returns free heap. Call it once, when all is imported."""
    # What start-up allocated lives as long as the process, so no collection needs to walk it.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    gc.enable()
    # Under steady load the threshold is never reached, so old reference cycles would never be freed.
    _repeat(_FULL_COLLECTION_INTERVAL_S, gc.collect)
    # Large bodies leave holes in glibc's heap, which it keeps resident unless it is asked.
    if trim := getattr(libc := ctypes.CDLL(None), "malloc_trim", None):
        # In between it keeps what is freed. Otherwise each long prompt's copies would fault in new pages.
        libc.mallopt(_M_MMAP_THRESHOLD, 4 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 32 << 20)
        _repeat(_TRIM_INTERVAL_S, lambda: trim(ctypes.c_size_t(0)))


def _repeat(interval_s: float, action: Callable[[], object]) -> None:
    loop = asyncio.get_running_loop()
    loop.call_later(interval_s, action)
    loop.call_later(interval_s, _repeat, interval_s, action)
