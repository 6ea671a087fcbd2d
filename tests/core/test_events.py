"""Who hears what, and in which order."""

from random import Random

import pytest

from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.events import RouterObserver
from epp.plugin import Endpoint, Observer, Request, Route, register
from epp.testkit import Pool, config
from tests.support.routing import route


@register("test-diary")
class Diary(Observer):
    def __init__(self):
        self.heard = []

    def endpoint_added(self, endpoint):
        self.heard.append("added")

    def endpoint_removed(self, endpoint):
        self.heard.append("removed")

    def arrived(self, request):
        self.heard.append("arrived")

    def route_chosen(self, request, picks, route):
        self.heard.append("chosen")

    def booked(self, lease):
        self.heard.append("booked")

    def responded(self, lease, served, headers):
        self.heard.append("responded")

    def first_token(self, lease):
        self.heard.append("first token")

    def released(self, lease):
        self.heard.append(("released", lease.request.prompt_bytes))

    def finished(self, booking):
        """A plugin's own method, which happens to have the name of one of the router's private hooks."""
        self.heard.append("finished")


def test_a_plugin_hears_each_event_once_and_in_order():
    pool = Pool(config("test-diary", "queue-scorer"), endpoints=1)
    sent = pool.send("x" * 100)
    size = sent.request.prompt_bytes
    for step in (sent.first_token, sent.first_token, sent.finish, sent.abort):
        step()
    pool.remove_endpoint(sent.endpoint)
    assert size >= 100 and not sent.request.prompts
    expected = [
        "added",
        "arrived",
        "chosen",
        "booked",
        "responded",
        "first token",
        ("released", size),
        "removed",
    ]
    assert pool.plugin("test-diary").heard == expected


def test_a_request_is_released_to_the_plugins_that_saw_it_booked():
    text = config("test-diary", "queue-scorer")
    pool = Pool(text, endpoints=2)
    old, sent = pool.plugin("test-diary"), pool.send()
    pool.reload(text)
    sent.abort()
    assert old.heard[-1][0] == "released"
    assert pool.plugin("test-diary").heard == ["added", "added"]


class Own(RouterObserver):
    def __init__(self):
        self.heard = []

    def booked(self, lease):
        self.heard.append(("booked", lease.request.id))

    def released(self, lease):
        self.heard.append(("released", lease.request.id))

    def finished(self, booking):
        self.heard.append(("finished", booking.request.id))

    def scraped(self, endpoint):
        self.heard.append(("scraped", endpoint.name))


QUEUE = config(
    "test-diary",
    "queue-scorer",
    {"type": "concurrency-detector", "parameters": {"maxConcurrency": 1}},
    featureGates=["flowControl"],
    flowControl={"saturationDetector": {"pluginRef": "concurrency-detector"}},
)


@pytest.fixture
def queueing():
    """A router whose one endpoint takes one request at a time, and an observer that subscribed after it was built."""
    store, own = Datastore(), Own()
    configured = build_router(store, lambda: 0.0, Random(0), QUEUE)
    store.subscribe(own)
    store.set_endpoints([Endpoint("pod", "127.0.0.1", 1)])
    return configured, own


def test_the_queue_moves_only_when_every_observer_has_heard_of_the_room(queueing):
    configured, own = queueing
    first = route(configured.router, Request("first", body_bytes=1))
    configured.router.submit(Request("second", body_bytes=1), lambda result: None)
    first.release(complete=True)
    assert own.heard == [
        ("booked", "first"),
        ("released", "first"),
        ("finished", "first"),
        ("booked", "second"),
    ]


def test_another_replicas_request_reaches_plugins_but_not_metrics_or_logs(queueing):
    configured, own = queueing
    router = configured.router
    router.book_remote(Request(remote_bytes=9), Route(router.store.endpoints)).release(complete=True)
    assert configured.context.plugins["test-diary"].heard == ["added", "booked", ("released", 9)]
    assert own.heard == []


def test_an_observer_that_unsubscribes_hears_no_more(queueing):
    configured, own = queueing
    store = configured.router.store
    (pod,) = store.endpoints
    store.set_metrics(pod, pod.metrics)
    store.unsubscribe(own)
    store.set_metrics(pod, pod.metrics)
    assert own.heard == [("scraped", "pod")]
