"""A router with no I/O around it."""

from random import Random

from epp import config
from epp.core.booking import Listener
from epp.core.datastore import Datastore
from epp.core.router import Router
from epp.core.types import Endpoint
from epp.plugin import Context


class Recorder(Listener):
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
    policy = config.build(text, "test", Context(lambda: 0.0, rng)).policy
    return Router(store, policy, lambda: 0.0, rng, [recorder]), recorder
