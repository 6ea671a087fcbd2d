"""Tunes the garbage collector, whose full collections pause every stream."""

import asyncio
import gc

_FULL_COLLECTION_INTERVAL_S = 3600


def tune_garbage_collector() -> None:
    """Makes full collections rare and short. Call it once, in the event loop, when all is imported."""
    # What start-up allocated lives as long as the process, so no collection needs to walk it.
    gc.freeze()
    gc.set_threshold(20_000, 20, 50)
    _schedule_full_collection()


def _schedule_full_collection() -> None:
    # Under steady load the threshold is never reached, so old reference cycles would never be freed.
    loop = asyncio.get_running_loop()
    loop.call_later(_FULL_COLLECTION_INTERVAL_S, gc.collect)
    loop.call_later(_FULL_COLLECTION_INTERVAL_S, _schedule_full_collection)
