"""Ties a poller's life to the pool's endpoints."""

import asyncio

from epp.core.datastore import Datastore
from epp.core.events import Observer


async def follow_pool(store: Datastore, poller: Observer) -> None:
    """Tells the poller of every endpoint, present and future. Once cancelled, tells it that all have left."""
    store.subscribe(poller)
    try:
        for endpoint in store.endpoints:
            poller.endpoint_added(endpoint)
        await asyncio.Event().wait()
    finally:
        store.unsubscribe(poller)
        for endpoint in store.endpoints:
            poller.endpoint_removed(endpoint)
