"""The subscriber on real ZeroMQ sockets, with publishers that the tests script."""

import asyncio
import json
import logging
import time
from contextlib import asynccontextmanager
from functools import partial
from itertools import count
from random import Random

import pytest
import zmq

from epp.config import build_router
from epp.config.resolved import KvEventSettings
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.extproc.background import in_background
from epp.extproc.backlog import Backlog
from epp.kv_events import reader, subscriber, wire
from epp.kv_events.feed import session_key
from epp.kv_events.subscriber import Subscriber
from epp.plugin import Endpoint, Metrics, Observer, Request
from epp.scrape.event_port import port_in
from epp.tools.testbed.process import free_port
from tests.kv_events.messages import frames, payload, removed, stored
from tests.support.routing import route


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(subscriber, "_ROUND_INTERVAL_S", 0.005)
    monkeypatch.setattr(subscriber, "_SURVEY_INTERVAL_S", 0.005)


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Rig(Observer):
    def __init__(self, endpoints, ports, config, settings):
        self.heard, self.asked, self.ports, self.context = [], [], ports, zmq.Context()
        self.store = Datastore()
        self.router = build_router(self.store, time.monotonic, Random(0), config, observers=[self]).router
        self.store.set_endpoints(endpoints)
        backlog = Backlog(asyncio.get_running_loop().call_soon)
        self.subscriber = Subscriber(
            self.store, time.monotonic, settings, self.find_port, partial(in_background, backlog), "127.0.0.1"
        )
        self.totals = self.subscriber.totals

    async def find_port(self, endpoint):
        self.asked.append(endpoint.name)
        return self.ports.get(endpoint.name)

    def kv_events(self, endpoint, events):
        self.heard += [(endpoint.name, event.kind, *event.hashes) for event in events]

    async def publisher(self, port, connect=False):
        """Returns once the subscriber has joined."""
        socket = self.context.socket(zmq.XPUB)
        socket.sndhwm = 0
        (socket.connect if connect else socket.bind)(f"tcp://127.0.0.1:{port}")
        await until(lambda: socket.poll(0))
        socket.recv()
        return socket

    def cause(self, index=0):
        return self.subscriber.status(self.store.endpoints[index])["cause"]


@asynccontextmanager
async def running(*endpoints, ports=None, config=None, **settings):
    rig = Rig(endpoints, ports or {}, config, KvEventSettings(**settings))
    task = asyncio.create_task(rig.subscriber.run())
    try:
        yield rig
        assert not task.done() and not rig.router.guard.faults.total()
    finally:
        task.cancel()
        await asyncio.wait([task])
        rig.context.destroy(0)


def pod(name, port=8000, host="127.0.0.1", **fields):
    return Endpoint(name, host, port, metrics=Metrics(engine="vllm"), **fields)


def headers_set(rig, endpoint, **headers):
    request = Request(api="chat", prompts=[b"hi"], headers=headers, subset=frozenset([endpoint.address]))
    return dict(route(rig.router, request).route.headers), request.kv_session


async def test_only_requests_to_an_engine_that_publishes_get_a_session_and_a_clients_own_stays():
    a, b, port = pod("a"), pod("b", 8001), free_port()
    async with running(a, b, ports={"a": port}) as rig:
        socket = await rig.publisher(port)
        socket.send_multipart(frames(0, stored([1, 2]), removed(2)))
        await until(lambda: rig.heard)
        assert rig.heard == [("a", "stored", 1, 2), ("a", "removed", 2)]
        assert (rig.asked, rig.subscriber.status(b), headers_set(rig, b)) == (["a", "b"], None, ({}, 0))
        headers, session = headers_set(rig, a)
        assert session == session_key(headers["x-session-id"]) != headers_set(rig, a)[1]
        assert headers_set(rig, a, **{"x-session-id": "mine"}) == ({}, session_key("mine"))

        rig.store.set_endpoints([b])
        await until(lambda: socket.poll(0))
        assert socket.recv() == b"\0", "it hangs up on a pod that left"


async def test_a_restarted_engine_is_asked_for_its_port_again():
    a = pod("a")
    async with running(a, ports={"a": free_port()}) as rig:
        (await rig.publisher(rig.ports["a"])).send_multipart(frames(9, stored([1])))
        await until(lambda: rig.heard)
        rig.ports["a"], a.metrics.cache_resets = free_port(), 1
        (await rig.publisher(rig.ports["a"])).send_multipart(frames(0, stored([2])))
        await until(lambda: len(rig.heard) == 4)
        assert (rig.heard[1:], rig.cause()) == (
            [("a", "lost"), ("a", "cleared"), ("a", "stored", 2)],
            "restart",
        )


async def test_a_configured_port_is_dialled_plus_the_rank():
    port = free_port()
    async with running(pod("a-rank-2"), port=port - 2, topic="kv@") as rig:
        socket = await rig.publisher(port)
        socket.send_multipart(frames(0, stored([1]), topic=b"other"))
        socket.send_multipart(frames(0, stored([2]), topic=b"kv@anything"))
        await until(lambda: rig.heard)
        assert (rig.heard, rig.asked) == ([("a-rank-2", "stored", 2)], [])


async def test_engines_that_connect_are_known_by_their_topic():
    port = free_port()
    pool = pod("a-rank-0", pod="a"), pod("a-rank-1", 8001, pod="a"), pod("b", host="127.0.0.2", pod="b")
    async with running(*pool, listen_port=port) as rig:
        socket = await rig.publisher(port, connect=True)
        await until(lambda: rig.subscriber.status(pool[0]))
        names = ("127.0.0.1:8001", 0), ("127.0.0.1", 0), ("127.0.0.9", 0), ("127.0.0.2", 0), ("a", 1)
        for number, (name, rank) in enumerate(names):
            socket.send_multipart(
                frames(number // 4, stored([number]), topic=f"kv@{name}@m".encode(), rank=rank)
            )
        await until(lambda: len(rig.heard) == 4)
        assert [(name, number) for name, _, number in sorted(rig.heard, key=lambda row: row[2])] == [
            ("a-rank-1", 0),
            ("a-rank-0", 1),
            ("b", 3),
            ("a-rank-1", 4),
        ]
        assert (+rig.totals.dropped, rig.asked) == ({"unknown_endpoint": 1}, [])
        with pytest.raises(SetupError, match=f"127.0.0.1:{port}: Address already in use"):
            Rig([], {}, None, KvEventSettings(listen_port=port))


async def test_bad_messages_are_counted_and_never_logged(caplog):
    caplog.set_level(logging.DEBUG)
    secret, number = stored([1], extra_keys=[["s3cret"]], session_id="s3cret"), bytes(8)
    bad = [
        # It has too few frames, and takes the next with it.
        [b"s3cret"],
        frames(0, secret),
        [b"", b"s3cret", payload(secret)],
        [b"", number, payload(secret), *frames(1, secret)],
        [b"", number, payload(secret)[:-2]],
        [b"", number, payload(secret | {"padding": bytes(wire.MAX_BYTES)})],
    ]
    port = free_port()
    async with running(pod("a"), port=port) as rig:
        socket = await rig.publisher(port)
        for message in (*bad, frames(7, stored([5]))):
            socket.send_multipart(message)
        await until(lambda: len(rig.heard) == 2)
        assert rig.heard == [("a", "lost"), ("a", "stored", 5)]
        assert rig.totals.dropped["malformed"] >= 5
        assert (rig.totals.dropped["oversized"], rig.cause()) == (1, "oversized")
    assert "KV events were missed" in caplog.text
    assert "s3cret" not in str([vars(record) for record in caplog.records])


async def test_a_flood_loses_its_own_events_and_no_other_pods(monkeypatch):
    monkeypatch.setattr(reader, "_MAX_BEHIND_S", 0.02)
    monkeypatch.setattr(reader, "QUEUED_MESSAGES", 8)
    ports = {"loud": free_port(), "quiet": free_port()}
    async with running(pod("loud"), pod("quiet", 8001), ports=ports) as rig:
        loud, quiet = [await rig.publisher(port) for port in ports.values()]
        for number in range(400):
            loud.send_multipart(frames(number, removed(number)))
        await until(lambda: rig.totals.dropped["flood"])
        quiet.send_multipart(frames(0, stored([1])))
        await until(lambda: rig.totals.messages + rig.totals.dropped["flood"] == 401)
        assert (rig.cause(0), rig.cause(1)) == ("flood", None) and ("quiet", "stored", 1) in rig.heard
        for number in count(400):
            loud.send_multipart(frames(number, stored([2])))
            await until(lambda n=number: rig.totals.messages + rig.totals.dropped["flood"] == n + 2)
            if ("loud", "stored", 2) in rig.heard:
                break


async def test_a_config_that_reads_no_events_subscribes_to_none(caplog):
    config = json.dumps(
        {
            "apiVersion": "inference.networking.x-k8s.io/v1alpha1",
            "kind": "EndpointPickerConfig",
            "plugins": [{"type": "queue-scorer"}],
        }
    )
    async with running(pod("a"), config=config, port=free_port()) as rig:
        await asyncio.sleep(0)
        assert not rig.subscriber.wanted and rig.subscriber.status(rig.store.endpoints[0]) is None
    assert "has no effect" in caplog.text


def vllm(*ports):
    return {str(rank): {"endpoint": f"tcp://127.0.0.9:{port}"} for rank, port in ports}


@pytest.mark.parametrize(
    ("engine", "answer", "rank", "port"),
    [
        ("vllm", vllm((3, 5560)), None, 5560),
        ("vllm", vllm((1, 5568), (0, 5567)), 1, 5568),
        ("vllm", vllm((1, 5568), (0, 5567)), None, None),
        ("vllm", vllm((0, 5567)), 1, None),
        ("vllm", vllm((4, 5561), (5, 5562)), 1, 5562),
        ("vllm", vllm((0, 70000)), None, None),
        ("vllm", {"0": {"endpoint": "ipc:///tmp/events"}}, None, None),
        ("vllm", {}, None, None),
        ("vllm", {"0": {"endpoint": "tcp://localhost:5557"}}, None, None),
        ("vllm", {"0": {"endpoint": "tcp://[::1]:5557"}}, None, 5557),
        ("vllm", "Hello", None, None),
        ("sglang", {"kv_events": {"endpoint_host": "*", "endpoint_port_base": 5557}}, 2, 5559),
        ("sglang", {"kv_events": None}, None, None),
    ],
)
def test_the_port_in_an_engines_answer(engine, answer, rank, port):
    assert port_in(json.dumps(answer).encode(), engine, rank) == port
