"""The picker short of CPU, or stopped, behind real Envoy."""

import asyncio
import signal
import socket
import sys
from contextlib import ExitStack

from epp.tools.testbed.envoy import EnvoyConfig
from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServer, Picker

PATH, BODY = "/v1/completions", {"model": "m", "prompt": "hi"}
SLOW_PICKS = """
import runpy, time
from epp.core.router import Router
place = Router.place
Router.place = lambda *args: time.sleep(0.05) or place(*args)
runpy.run_module("epp", run_name="__main__")
"""


async def test_requests_past_its_capacity_get_503_and_are_counted(transport):
    flags = [*transport.flags, "--max-loop-lag=900ms"]
    async with (
        ModelServer() as server,
        Picker(
            *flags,
            "--endpoints",
            server.address,
            env=transport.env,
            command=[sys.executable, "-c", SLOW_PICKS],
        ) as picker,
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
