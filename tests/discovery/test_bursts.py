"""What a real API server will not do on demand: a thousand events at once, or watches that end at once."""

import asyncio
import contextlib
import time

from epp.core.datastore import Datastore
from epp.discovery.inference_pool import SelectorDiscovery
from epp.discovery.informer import WatchSettings
from epp.tools.testbed.wait import eventually
from tests.support.discovery import becomes, running


class Scripted:
    """Lists nothing. Each watch gives all the events without waiting, as a full socket buffer does."""

    def __init__(self, events, stays_open):
        self.events, self.stays_open = events, stays_open
        self.sent = self.watches = 0

    async def request(self, *_, **__):
        return {"metadata": {"resourceVersion": "1"}, "items": []}

    @contextlib.asynccontextmanager
    async def stream(self, *_):
        async def events():
            for event in self.events:
                self.sent += 1
                yield event
            if self.stays_open:
                await asyncio.Event().wait()

        self.watches += 1
        await asyncio.sleep(0)
        yield events()


def added(i):
    metadata = {"name": f"p{i}", "uid": str(i), "resourceVersion": str(i + 2), "creationTimestamp": ""}
    status = {"podIP": f"127.1.{i // 256}.{i % 256}", "conditions": [{"type": "Ready", "status": "True"}]}
    return {"type": "ADDED", "object": {"metadata": metadata, "status": status}}


async def test_a_burst_shares_its_passes_and_lets_other_work_run():
    cluster, store, passes = Scripted([added(i) for i in range(1000)], True), Datastore("p", "ns"), []
    fill = store.set_endpoints
    store.set_endpoints = lambda found: passes.append(fill(found))
    began = time.monotonic()
    async with running(SelectorDiscovery(cluster, store, "app", [8000, 8001])):
        while (sent := cluster.sent) < 1000:
            await asyncio.sleep(0)
            assert cluster.sent - sent <= 1
        await becomes(lambda: len(store.endpoints), 2000)
    assert len(passes) <= 1 + (time.monotonic() - began) / 0.05


async def test_watches_that_end_at_once_are_not_retried_at_once():
    cluster, began = Scripted([], False), time.monotonic()
    async with running(
        SelectorDiscovery(cluster, Datastore("p", "ns"), "app", [1], WatchSettings(first_retry_s=0.02))
    ):
        await eventually(lambda: cluster.watches >= 4)
    assert cluster.watches <= 1 + (time.monotonic() - began) / 0.015


async def test_an_event_of_an_unknown_form_is_reported_and_survived():
    cluster = Scripted([{"type": "ADDED", "object": {}}], True)
    source = SelectorDiscovery(cluster, Datastore("p", "ns"), "app", [1], WatchSettings(first_retry_s=0.02))
    async with running(source):
        await eventually(lambda: cluster.watches >= 2 and "unexpected form" in source.status()[0].detail)
