"""vLLM's gRPC API through real Envoy, between grpcio's client and server with vLLM's own stubs."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace

import grpc
import pytest
from smg_grpc_proto.generated import vllm_engine_pb2_grpc as stubs

from epp.tools.envoy.parts import extension
from epp.tools.testbed.envoy import EnvoyConfig
from epp.tools.testbed.wait import until
from tests.support.grpc_models import VLLM, generate, vllm, vllm_stream
from tests.support.pipeline import config, plugin
from tests.support.stack import Envoy, Picker, subset_hint

COST = {"key": {"name": "cost"}, "expression": "usage.prompt_tokens + 2.0 * usage.completion_tokens"}
CONFIG = config("prefix-cache-scorer", plugin("request-attribute-reporter", attributes=[COST]))


class Engine(stubs.VllmEngineServicer):
    def __init__(self):
        self.failure = None
        """A status, and how many tokens come before it."""
        self.server = grpc.server(ThreadPoolExecutor(4))
        stubs.add_VllmEngineServicer_to_server(self, self.server)
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()

    def Generate(self, request, context):
        context.set_trailing_metadata([("engine", self.address)])
        for sent, message in enumerate(vllm_stream(5, len(request.tokenized.input_ids))):
            if self.failure and sent == self.failure[1]:
                context.abort(self.failure[0], "the engine's words")
            yield message

    def HealthCheck(self, request, context):
        return vllm.HealthCheckResponse(healthy=True)


@dataclass(frozen=True)
class LoggingCost(EnvoyConfig):
    def manager_settings(self):
        line = {"id": "%REQ(X-REQUEST-ID)%", "cost": "%DYNAMIC_METADATA(envoy.lb:cost)%"}
        log = extension("access_loggers.stream", "StdoutAccessLog", log_format={"json_format": line})
        return super().manager_settings() | {"access_log": [log | {"name": "envoy.access_loggers.stdout"}]}


@pytest.fixture(scope="module")
def pool():
    with ExitStack() as stack:
        engines = [Engine() for _ in range(4)]
        for engine in engines:
            stack.callback(engine.server.stop, 0)
        addresses = ",".join(engine.address for engine in engines)
        picker = stack.enter_context(Picker("--endpoints", addresses, "--config-text", CONFIG))
        envoy = Envoy(picker)
        envoy.config = LoggingCost(
            envoy.port, [picker.port], envoy.admin_port, h2c=True, subset_header=envoy.config.subset_header
        )
        stack.enter_context(envoy)
        channel = grpc.insecure_channel(f"127.0.0.1:{envoy.port}", [("grpc.enable_http_proxy", 0)])
        stack.enter_context(channel)
        client = stubs.VllmEngineStub(channel)
        yield SimpleNamespace(engines=engines, picker=picker, envoy=envoy, channel=channel, client=client)


def only(*addresses):
    return list(subset_hint(list(addresses)).items())


def served_by(call):
    list(call)
    return dict(call.trailing_metadata())["engine"]


def test_a_stream_passes_whole_and_its_cost_reaches_envoy_s_metadata(pool):
    call = pool.client.Generate(generate(range(100)), metadata=[("x-request-id", "priced")], timeout=30)
    assert list(call) == list(vllm_stream(5, 100))
    line = until(lambda: [line for line in pool.envoy.log().splitlines() if "priced" in line])[0]
    assert json.loads(line)["cost"] == 110


def test_a_longer_prompt_follows_its_prefix(pool):
    for first in range(0, 60_000, 10_000):
        turns = (generate(range(first, first + size)) for size in (4000, 4100, 4200))
        assert len({served_by(pool.client.Generate(turn, timeout=30)) for turn in turns}) == 1


def test_compressed_requests_and_other_methods_are_routed(pool):
    call = pool.client.Generate(generate([7] * 1000), compression=grpc.Compression.Gzip, timeout=30)
    assert list(call) == list(vllm_stream(5, 1000))
    assert pool.client.HealthCheck(vllm.HealthCheckRequest(), timeout=30).healthy


@pytest.mark.parametrize(
    ("message", "metadata", "code", "words"),
    [
        (b"\x12\x05", [], grpc.StatusCode.INVALID_ARGUMENT, "not of the method's type"),
        (generate().SerializeToString(), only("127.0.0.9:1"), grpc.StatusCode.UNAVAILABLE, "failed to find"),
    ],
    ids=["malformed", "no endpoint"],
)
def test_a_refusal_is_a_grpc_status(pool, message, metadata, code, words):
    with pytest.raises(grpc.RpcError) as refusal:
        list(pool.channel.unary_stream(f"{VLLM}/Generate")(message, metadata=metadata, timeout=30))
    assert refusal.value.code() is code and words in refusal.value.details()


@pytest.mark.parametrize(("number", "tokens"), [(0, 0), (1, 2)], ids=["in headers", "in trailers"])
def test_an_engine_that_fails_calls_is_ejected(pool, number, tokens):
    sick, well = pool.engines[number], pool.engines[2]
    sick.failure = grpc.StatusCode.INTERNAL, tokens
    for n in range(2):
        for prompt in range(4):
            with pytest.raises(grpc.RpcError, match="the engine's words"):
                list(
                    pool.client.Generate(
                        generate([number, n, prompt, 0]), metadata=only(sick.address), timeout=30
                    )
                )
        for prompt in range(12):
            served_by(
                pool.client.Generate(generate([prompt, n, number]), metadata=only(well.address), timeout=30)
            )
    health = {each["address"]: each["health"] for each in pool.picker.pool()["endpoints"]}
    assert (health[sick.address]["cause"], health[sick.address]["ejections"] > 0) == ("status 500", True)
    sick.failure = None
