"""A router with no I/O around it."""

from contextlib import contextmanager
from random import Random

from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.events import RouterObserver
from epp.core.types import Endpoint
from epp.plugin import Rejected, Ticket


class Recorder(RouterObserver):
    def __init__(self):
        self.bookings, self.errors, self.ended = [], [], []

    def routed(self, booking):
        self.bookings.append(booking)

    def rejected(self, request, error, decision):
        self.errors.append((error, decision))

    def finished(self, booking):
        self.ended.append(booking)


def config_of(*plugins):
    """A config with one profile that holds these plugins: each a type, or a type and its parameters."""
    declared = [
        f"{{type: {p}}}" if isinstance(p, str) else f"{{type: {p[0]}, parameters: {p[1]}}}" for p in plugins
    ]
    return f"apiVersion: llm-d.ai/v1alpha1\nkind: EndpointPickerConfig\nplugins: [{', '.join(declared)}]\n"


def make_router(*addresses, text=None):
    """The router, and a `Recorder` that listens to it."""
    store, recorder, rng = Datastore("pool"), Recorder(), Random(1)
    hosts = [address.rpartition(":") for address in addresses]
    store.set_endpoints(Endpoint(f"e{i}", host, int(port)) for i, (host, _, port) in enumerate(hosts))
    return build_router(store, lambda: 0.0, rng, text, observers=[recorder]).router, recorder


def route(router, request):
    """The booking of a request that does not have to wait. A refusal is raised."""
    result = router.submit(request, None)
    assert not isinstance(result, Ticket), "the request was queued"
    if isinstance(result, Rejected):
        raise result
    return result


def submit(router, request, done):
    """Gives `done` the result, whether it comes now or later. Returns the ticket if the request waits."""
    result = router.submit(request, done)
    if isinstance(result, Ticket):
        return result
    done(result)
    return None


@contextmanager
def completed(booking):
    """Ends the booking after the block, as a response that was seen to its end."""
    yield booking
    booking.release(complete=True)
