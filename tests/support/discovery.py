"""Running discovery inside a test's event loop."""

import asyncio
import contextlib

from epp.discovery.informer import WatchSettings
from epp.discovery.kube import connect
from epp.plugin import Observer
from epp.tools.testbed.wait import eventually

QUICK = WatchSettings(first_retry_s=0.02, max_retry_s=0.2, optional_wait_s=120)


@contextlib.asynccontextmanager
async def connected(kubeconfig):
    """A `Cluster` that notes each call's path and parameters in `calls`."""
    client = await connect(kubeconfig and str(kubeconfig))
    client.calls = []
    call = client._call

    def noting(method, path, body, params, *rest):
        client.calls.append((path, dict(params or {})))
        return call(method, path, body, params, *rest)

    client._call = noting
    try:
        yield client
    finally:
        await client.close()


@contextlib.asynccontextmanager
async def running(source):
    """Fails if the source ends by itself."""
    task = asyncio.create_task(source.run())
    try:
        yield source
    finally:
        if task.done():
            task.result()
            raise AssertionError("the source ended")
        task.cancel()
        await asyncio.wait([task])


def addresses(store):
    return {endpoint.name: endpoint.address for endpoint in store.endpoints}


async def becomes(read, expected):
    """Waits for a value, and shows the difference if it never comes."""
    with contextlib.suppress(AssertionError):
        await eventually(lambda: read() == expected)
    assert read() == expected


class Changes(Observer):
    """Each endpoint that joins or leaves a datastore, as `+address` or `-address`."""

    def __init__(self, store):
        self.seen = []
        store.subscribe(self)

    def endpoint_added(self, endpoint):
        self.seen.append(f"+{endpoint.address}")

    def endpoint_removed(self, endpoint):
        self.seen.append(f"-{endpoint.address}")
