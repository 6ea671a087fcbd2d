import contextlib
import json
import socket

import httpx
import openai
import pytest

from epp.cli import main, sim_server
from epp.core.errors import SetupError
from epp.tools.testbed.process import LOOPBACK, free_port
from epp.tools.testbed.replies import output_text
from epp.tools.testbed.server import serving
from epp.tools.testbed.stack import Stack
from epp.tools.testbed.wait import until
from tests.support.stack import Samples

MODEL = 'base "%s"'


@pytest.fixture(scope="module")
def servers():
    """One with no delay, one that streams over many steps, and one that takes minutes for a long answer."""
    flags = ["--model", MODEL, "--lora", "a,b", "--speed", "inf,10,1", "--max-running", 2, "--name", "pod"]
    with Stack() as stack:
        yield stack.servers(3, *flags, "--pad-metrics")


@pytest.fixture(scope="module")
def clients(servers):
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(httpx.Client(base_url=f"http://{a}", timeout=60, trust_env=False))
            for a in servers.addresses
        ]


@pytest.fixture(scope="module")
def client(clients):
    return clients[0]


@pytest.fixture(scope="module", params=[0, 1], ids=["at-once", "in-steps"])
def sdk(request, servers):
    with openai.OpenAI(base_url=f"http://{servers.addresses[request.param]}/v1", api_key="none") as sdk:
        yield sdk


def words(tag, count):
    return "".join(f" {tag}{i}" for i in range(count))


def usage(client, prompt, **fields):
    return client.post("/v1/completions", json={"prompt": prompt, **fields}).json()["usage"]


def cached(client, prompt, **fields):
    return usage(client, prompt, **fields)["prompt_tokens_details"]["cached_tokens"]


def test_output_is_numbered():
    assert output_text(3) == "0 1 2 "


@pytest.mark.filterwarnings("ignore:deprecated")
def test_completions(sdk):
    ask = {"model": MODEL, "prompt": "one two three", "max_tokens": 30}
    whole = sdk.completions.create(**ask)
    *chunks, last = sdk.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert whole.choices[0].text == "".join(c.choices[0].text for c in chunks) == output_text(30)
    assert {whole.model, *(chunk.model for chunk in chunks)} == {MODEL}
    assert whole.usage == last.usage
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (3, 30)


def test_chat(sdk):
    messages = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
    ask = {"model": MODEL, "messages": messages, "max_completion_tokens": 30}
    with sdk.chat.completions.stream(**ask) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    assert text == sdk.chat.completions.create(**ask).choices[0].message.content == output_text(30)


def test_responses(sdk):
    ask = {"model": MODEL, "input": "hi", "max_output_tokens": 30}
    with sdk.responses.stream(**ask) as stream:
        events = list(stream)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert text == events[-1].response.output_text == sdk.responses.create(**ask).output_text
    assert text == output_text(30)


def test_embeddings(sdk):
    reply = sdk.embeddings.create(model=MODEL, input=["a b", "c d e"])
    assert [item.embedding[0] for item in reply.data] == [2, 3]
    assert reply.usage.prompt_tokens == 5


def test_anthropic_messages_count_cached_tokens_apart(client):
    ask = {"system": words("m", 32), "messages": [{"role": "user", "content": "hi"}], "max_tokens": 5}
    whole = client.post("/v1/messages", json=ask).json()
    lines = client.post("/v1/messages", json=ask | {"stream": True}).text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    text = "".join(event["delta"]["text"] for event in events if event["type"] == "content_block_delta")
    assert text == whole["content"][0]["text"] == output_text(5)
    again = events[0]["message"]["usage"]
    assert again["cache_read_input_tokens"] == 32
    assert again["input_tokens"] == whole["usage"]["input_tokens"] - 32


def test_each_port_adapter_and_salt_has_its_own_cache(clients):
    first, prompt = clients[0], words("p", 100)
    assert cached(first, prompt) == 0
    assert cached(first, prompt + " more") == 96
    assert cached(first, words("p", 40) + words("q", 60)) == 32
    assert cached(clients[1], prompt) == 0
    assert [cached(first, prompt, model="a") for _ in range(2)] == [0, 96]
    assert cached(first, prompt, cache_salt="tenant") == 0
    assert [cached(first, list(range(40))) for _ in range(2)] == [0, 32]


def test_replies_name_their_server(servers, clients):
    for port, client in zip(servers.ports, clients, strict=True):
        response = client.post("/v1/completions", json={"prompt": "hi", "max_tokens": 1})
        assert response.headers["x-inference-port"] == str(port)
        assert response.headers["x-inference-pod"] == "pod"
        assert response.json()["id"].startswith(f"cmpl-{port}-")


def test_metrics_show_the_queue_and_a_disconnect_empties_it(clients):
    client = clients[2]

    def load():
        page = Samples(client.get("/metrics").text)
        lora = page.find("vllm:lora_requests_info")[0].labels
        counts = page.value("vllm:num_requests_running"), page.value("vllm:num_requests_waiting")
        return *counts, lora["running_lora_adapters"], lora["waiting_lora_adapters"]

    with contextlib.ExitStack() as streams:
        for model in ("a", MODEL, "b"):
            ask = {"model": model, "prompt": "hi", "max_tokens": 50_000, "stream": True}
            streams.enter_context(client.stream("POST", "/v1/completions", json=ask))
        until(lambda: load() == (2, 1, "a", "b"))
        assert Samples(client.get("/metrics").text).value("vllm:kv_cache_usage_perc") > 0
    until(lambda: load() == (0, 0, "", ""))
    page = Samples(client.get("/metrics").text)
    assert page.value("vllm:request_success_total", finished_reason="abort", model_name=MODEL) == 3
    assert page.value("vllm:kv_cache_usage_perc") == 0
    assert 59_000 < len(page.text) < 63_000


def test_a_reader_that_stalls_loses_nothing(servers, client):
    body = json.dumps({"prompt": "hi", "max_tokens": 60_000, "stream": True}).encode()

    def finished():
        return Samples(client.get("/metrics").text).value("vllm:num_requests_running") == 0

    with socket.create_connection((LOOPBACK, servers.ports[0])) as connection:
        connection.sendall(
            b"POST /v1/completions HTTP/1.0\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)
        )
        with connection.makefile("rb") as reader:
            assert b"200" in reader.readline()
            until(finished)
            events = [json.loads(line[6:]) for line in reader if line.startswith(b"data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == output_text(60_000)


@pytest.mark.parametrize(("tokens", "sizes"), [(1, [1]), (9, [1, 4, 4]), (11, [1, 4, 4, 2])])
async def test_a_stream_interval_groups_tokens(tokens, sizes):
    port = free_port()
    specs = sim_server.parse([f"--port={port}", "--speed=10", "--stream-interval=4"])
    async with serving(specs), httpx.AsyncClient(trust_env=False, verify=False, timeout=60) as client:
        ask = {"prompt": "hi", "max_tokens": tokens, "stream": True}
        lines = (await client.post(f"http://{LOOPBACK}:{port}/v1/completions", json=ask)).text.splitlines()
    *texts, last = [
        json.loads(line[6:])["choices"][0]["text"] for line in lines if line.startswith("data: {")
    ]
    assert [len(text.split()) for text in texts] == sizes
    assert "".join(texts) + last == output_text(tokens)


def test_what_other_routers_ask_for(client):
    cards = client.get("/v1/models").json()["data"]
    assert [(card["id"], card["owned_by"]) for card in cards] == [(n, "vllm") for n in (MODEL, "a", "b")]
    short, long = (client.post("/tokenize", json={"prompt": words("t", n)}).json() for n in (5, 9))
    assert long["tokens"][:5] == short["tokens"]
    assert len(set(long["tokens"])) == long["count"] == usage(client, words("t", 9))["prompt_tokens"] == 9
    assert client.post("/v1/completions/render", json={}).status_code == 404


@pytest.mark.parametrize(
    ("body", "status", "says"),
    [
        (b"invalid input", 400, "malformed"),
        (b"[]", 400, "object"),
        (b'{"prompt": "\xff"}', 400, "UTF-8"),
        ({}, 400, "`prompt`"),
        ({"prompt": [1, "a"]}, 400, "token ids"),
        ({"messages": ["hi"]}, 400, "`messages`"),
        ({"prompt": "a", "model": 1}, 400, "`model`"),
        ({"prompt": "a", "model": "other"}, 404, "`other` does not exist"),
        ({"prompt": "a", "max_tokens": "9"}, 400, "`max_tokens`"),
        ({"prompt": "a", "max_tokens": 10**9, "stream": True}, 400, "the engine holds"),
        ({"prompt": ["a", "b"]}, 400, "one prompt"),
    ],
)
def test_bad_requests(client, body, status, says):
    response = client.post("/v1/completions", content=body if isinstance(body, bytes) else json.dumps(body))
    assert response.status_code == status
    assert says in response.json()["error"]["message"]


def test_speeds_apply_to_their_ports():
    normal, fast = sim_server.parse(["--port", "8000", "--port", "8001", "--speed", "1,4"])
    assert (normal.port, fast.port) == (8000, 8001)
    assert normal.engine.prefill == 4 * fast.engine.prefill
    with pytest.raises(SetupError, match="--speed has 2 values"):
        sim_server.parse(["--speed", "1,4"])


@pytest.mark.parametrize("flag", ["--port=70000", "--port=x", "--speed=0", "--speed=nan", "--kv-tokens=-1"])
def test_bad_flags(flag, capsys):
    with pytest.raises(SystemExit):
        sim_server.parse([flag])
    assert f"{flag.split('=')[1]!r} is not a" in capsys.readouterr().err


def test_a_port_in_use_is_explained(capsys):
    with socket.create_server((LOOPBACK, port := free_port())):
        assert main(["sim-server", "--port", str(port)]) == 2
    assert f"cannot listen on 127.0.0.1:{port}: Address already in use" in capsys.readouterr().err


def test_a_parallel_engine_streams_a_short_answer_during_a_long_prefill():
    with Stack() as stack:
        (address,) = stack.servers(1, "--engine", "inference-sim").addresses
        with httpx.Client(base_url=f"http://{address}", timeout=60, trust_env=False) as client:
            body = {"prompt": words("w", 8000), "max_tokens": 1, "stream": True}
            with client.stream("POST", "/v1/completions", json=body):
                short = client.post("/v1/completions", json=body | {"prompt": "a", "max_tokens": 3})
                assert short.text.count('"text"') >= 3
                assert (
                    'num_requests_running{engine="0",model_name="simulated"} 1.0'
                    in client.get("/metrics").text
                )
