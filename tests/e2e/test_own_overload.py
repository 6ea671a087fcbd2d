"""The picker short of CPU, or stopped, behind real Envoy."""

import asyncio
import json
import signal
import socket
import sys
from contextlib import ExitStack

import grpc

from epp.tools.testbed.envoy import EnvoyConfig
from epp.tools.testbed.wait import until
from tests.support.grpc_models import VLLM
from tests.support.stack import Envoy, ModelServer, Picker

PATH, BODY = "/v1/completions", {"model": "m", "prompt": "hi"}
SLOW_PICKS = """
import time
from epp.core.router import Router
place = Router.place
Router.place = lambda *args: time.sleep(0.05) or place(*args)
"""


def patched_picker(patch, server, *flags, **options):
    """A picker for one server, in whose process the Python code `patch` runs first."""
    program = patch + 'import runpy; runpy.run_module("epp", run_name="__main__")'
    return Picker(*flags, "--endpoints", server.address, command=[sys.executable, "-c", program], **options)


async def test_requests_past_its_capacity_get_503_and_are_counted(transport):
    flags = [*transport.flags, "--max-loop-lag=900ms"]
    async with (
        ModelServer() as server,
        patched_picker(SLOW_PICKS, server, *flags, env=transport.env) as picker,
        Envoy(picker) as envoy,
        envoy.async_client() as client,
    ):
        sent = []
        while len(sent) < 300 and not any(each.done() and each.result().is_error for each in sent):
            sent.append(asyncio.create_task(client.post(PATH, json=BODY)))
            await asyncio.sleep(0.015)
        responses = await asyncio.gather(*sent)
        refused = [response for response in responses if response.is_error]
        assert {(each.status_code, each.headers["retry-after"]) for each in refused} == {(503, "1")}
        assert "--max-loop-lag" in refused[0].json()["error"]["message"]
        assert len(server.requests) == len(responses) - len(refused)

        metrics = picker.metrics()
        assert metrics.value("epp_shed_requests_total", priority="0") == len(refused)
        errors = metrics.value("inference_objective_request_error_total", error_code="ServiceUnavailable")
        assert errors == len(refused)
        assert metrics.value("epp_loop_lag_seconds_sum") > 0.1
        assert (await client.post(PATH, json=BODY)).status_code == 200


ALWAYS_OVERLOADED = """
from epp.extproc.arrivals import Arrivals
from epp.extproc.exchange import Processor
from epp.extproc.overload import Overload
Overload.active = property(lambda self: True, lambda self, value: None)
Arrivals._refuses = lambda self, priority: True
begin = Processor.__call__
Processor.__call__ = lambda *args: print("an exchange began", flush=True) or begin(*args)
"""


def test_envoys_calls_are_refused_without_an_exchange(transport):
    """On nghttp2 this depends on how Envoy frames a call. The first few on a connection are read in full."""
    with (
        ModelServer() as server,
        patched_picker(ALWAYS_OVERLOADED, server, *transport.flags, env=transport.env) as picker,
        Envoy(picker) as envoy,
    ):
        responses = [envoy.client.post(PATH, json=BODY) for _ in range(100)]
        assert {(each.status_code, each.headers["retry-after"]) for each in responses} == {(503, "1")}
        assert picker.log().count("an exchange began") < 20


SHARED_CORE = """
import time
cpu_time = time.process_time
time.process_time = lambda: cpu_time() / 10
"""
"""Its CPU clock reads as if it had a tenth of a core."""


def test_on_grpcio_cheap_requests_that_pile_up_inside_the_library_are_refused():
    request = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: %d\r\n\r\n%b"
    body = json.dumps(BODY).encode()
    with ExitStack() as exits:
        server = exits.enter_context(ModelServer())
        flags = ["--transport=grpcio", "--max-loop-lag=45ms"]
        picker = exits.enter_context(patched_picker(SHARED_CORE, server, *flags))
        envoy = exits.enter_context(Envoy(picker))
        channel = grpc.insecure_channel(f"127.0.0.1:{envoy.port}", [("grpc.enable_http_proxy", 0)])
        exits.enter_context(channel)
        with server.hold():
            stream = exits.enter_context(envoy.client.stream("POST", PATH, json=BODY | {"stream": True}))
            picker.signal(signal.SIGSTOP)
            clients = [
                exits.enter_context(socket.create_connection(("127.0.0.1", envoy.port), 30))
                for _ in range(800)
            ]
            for client in clients:
                client.sendall(request % (len(body), body))
            until(lambda: envoy.stats()["http.gateway.downstream_rq_active"] > len(clients))
            calls = [channel.unary_unary(f"{VLLM}/HealthCheck").future(b"", timeout=30) for _ in range(30)]
            until(lambda: envoy.stats()["http.gateway.downstream_rq_active"] > len(clients) + len(calls))
            picker.signal(signal.SIGCONT)
        assert stream.read().endswith(b"data: [DONE]\n\n")

        answers = [client.recv(4096) for client in clients]
        refused = [answer for answer in answers if not answer.startswith(b"HTTP/1.1 200")]
        assert 100 < len(refused) < len(answers)
        assert all(each.startswith(b"HTTP/1.1 503") and b"retry-after: 1" in each for each in refused)
        refused_calls = [call for call in calls if "--max-loop-lag" in call.details()]
        assert {(call.code(), dict(call.trailing_metadata())["retry-after"]) for call in refused_calls} == {
            (grpc.StatusCode.UNAVAILABLE, "1")
        }
        shed = picker.metrics().value("epp_shed_requests_total", priority="0")
        assert shed == len(refused) + len(refused_calls)


class WithDefaultLimits(EnvoyConfig):
    def picker_cluster(self, name, ports):
        cluster = EnvoyConfig.picker_cluster(self, name, ports)
        (options,) = cluster["typed_extension_protocol_options"].values()
        options["explicit_http_config"]["http2_protocol_options"] = {}
        return cluster


def give_up(envoy, clients):
    """Clients send a request each, and leave once Envoy has it."""
    request = b"POST /v1/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 32000\r\n\r\n" + bytes(32_000)
    received = "http.gateway.downstream_cx_rx_bytes_total"
    expected = envoy.stats()[received] + clients * len(request)
    with ExitStack() as sockets:
        for _ in range(clients):
            sockets.enter_context(socket.create_connection(("127.0.0.1", envoy.port))).sendall(request)
        until(lambda: envoy.stats()[received] >= expected)
    until(lambda: envoy.stats()["http.gateway.downstream_rq_active"] <= 1)


def test_an_open_stream_outlives_a_stall_in_which_many_clients_give_up():
    """Envoy closes a connection on which 1,000 resets wait for room in the socket."""
    with ExitStack() as exits:
        server = exits.enter_context(ModelServer())
        picker = exits.enter_context(Picker("--endpoints", server.address))
        envoy = Envoy(picker)
        envoy.config = WithDefaultLimits(envoy.port, [picker.port], envoy.admin_port)
        exits.enter_context(envoy)
        with server.hold():
            stream = exits.enter_context(envoy.client.stream("POST", PATH, json=BODY | {"stream": True}))
            picker.signal(signal.SIGSTOP)
            # A few at a time: 1,000 resets in one pass of Envoy's own loop are a flood whatever the picker does.
            for _ in range(8):
                give_up(envoy, 200)
            picker.signal(signal.SIGCONT)
        assert stream.read().endswith(b"data: [DONE]\n\n")
        assert envoy.stats()["cluster.picker.http2.outbound_control_flood"] == 0
