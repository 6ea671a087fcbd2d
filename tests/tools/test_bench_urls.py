"""`epp bench --url`, against servers that do as they are told."""

import asyncio
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import pytest

from epp.cli import main
from epp.tools.bench.client import Client, Target
from epp.tools.bench.plan import PlannedRequest
from epp.tools.sim.text import Prompt
from epp.tools.testbed.replies import Completion
from epp.tools.testbed.wait import until
from tests.support.stack import ModelServer, free_port

PROBE = Completion("id", "m", prompt_tokens=1080, output_tokens=2, include_usage=True)


@pytest.fixture
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture
def bench(tmp_path):
    """Replays so many requests for two tokens each. Returns the exit status and the results."""

    def run(count, *flags):
        trace = tmp_path / "trace.jsonl"
        line = '{"timestamp": %d, "input_length": 100, "output_length": 2, "hash_ids": [0]}\n'
        trace.write_text("".join(line % i for i in range(count)))
        status = main(["bench", f"--trace={trace}", "--rate=100", "--model=m", f"--out={tmp_path}", *flags])
        return status, json.loads((tmp_path / "results.json").read_text())

    return run


@pytest.fixture(autouse=True)
def no_matplotlib(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)


def answer_probe(server):
    server.reply([PROBE.token(0), PROBE.token(1), PROBE.closing()])


def test_json_and_report(server, bench, capsys, tmp_path):
    answer_probe(server)
    server.cached_tokens = 10
    status, results = bench(5, f"--url=a<b={server.url}/v1/", "--json", "--header=X-Team: blue")
    assert (status, results["version"], results["simulated"]) == (0, 1, None)
    assert json.loads(capsys.readouterr().out) == results
    target = results["targets"]["a<b"]
    assert (target["overall"]["requests"], target["overall"]["errors"]) == (5, 0)
    assert target["overall"]["hit_ratio"] == 50 / sum(len(r.body) // 4 for r in server.requests[1:])
    assert {(r.path, r.headers["x-team"]) for r in server.requests} == {("/v1/completions", "blue")}
    # The trial found two tokens to a word. One more word is the salt.
    assert (target["tokens_per_word"], len(server.requests[-1].json()["prompt"].split())) == (2, 51)
    page = (tmp_path / "report.html").read_text()
    assert "<td>a&lt;b</td>" in page
    assert "matplotlib is missing" in page
    assert "blue" not in page + json.dumps(results)


def test_requests_leave_while_earlier_ones_are_unanswered(server, bench):
    answer_probe(server)
    release = Event()
    for _ in range(120):
        server.reply([PROBE.token(0), release, PROBE.token(1), PROBE.closing()])
    with ThreadPoolExecutor() as threads:
        running = threads.submit(bench, 120, f"--url={server.url}", "--rate=1000")
        try:
            until(lambda: server.open == 120, "all the requests to be open together")
        finally:
            release.set()
    assert running.result()[0] == 0


async def test_a_client_that_fell_behind_catches_up_at_once(server):
    results = []
    async with Client(Target("a", server.url, "m"), timeout=60) as client:
        requests = [PlannedRequest(at, 0, Prompt(), 2) for at in range(20)]
        playing = asyncio.create_task(client.play(requests, time.perf_counter() - 100, results.append))
        for _ in range(3):
            await asyncio.sleep(0)
        three_turns_later = time.perf_counter()
        await playing
    assert len(results) == 20
    assert all(result.sample.sent < three_turns_later and result.late > 80 for result in results)


def test_each_kind_of_failure_is_counted_and_fails_the_run(server, bench, capsys):
    answer_probe(server)
    server.reply({}, status=503)
    server.reply([PROBE.token(0)], cut=True)
    server.reply([PROBE.token(0)])
    status, results = bench(4, f"--url=a={server.url}")
    kinds = {"HTTP 503": 1, "connection lost": 1, "stream ended early": 1}
    assert (status, results["targets"]["a"]["overall"]["error_kinds"]) == (1, kinds)
    assert "FAILED: a: 3 of 4 requests failed" in capsys.readouterr().out


def test_a_regression_against_the_baseline_exits_with_1(server, bench, capsys):
    for _ in range(3):
        answer_probe(server)
    server.reply([release := Event(), PROBE.token(0), PROBE.token(1), PROBE.closing()])
    with ThreadPoolExecutor() as threads:
        began = time.monotonic()
        running = threads.submit(
            bench, 1, f"--url=old={server.url}", f"--url=new={server.url}", "--baseline=old"
        )
        try:
            until(lambda: len(server.requests) == 4, "the second target's request")
            # The baseline's request took less than all the time so far, however busy the machine is.
            time.sleep(1.2 * (time.monotonic() - began))
        finally:
            release.set()
    assert running.result()[0] == 1
    assert "FAILED: new: mean TTFT is" in capsys.readouterr().out
    old, new = (request.json()["prompt"].split() for request in server.requests[2:])
    assert (old[0] != new[0], old[1:]) == (True, new[1:])


def test_an_unusable_server_is_explained_before_any_load(server, capsys):
    def complaint(*flags):
        assert main(["bench", f"--url={server.url}", *flags]) == 2
        return capsys.readouterr().err

    assert "lists no model" in complaint()
    server.reply({"error": "no such model"}, status=404)
    assert "no such model" in complaint("--model=m")
    server.reply({"choices": []})
    assert "must stream" in complaint("--model=m")
    server.reply([Event()])
    assert "timed out" in complaint("--model=m", "--timeout=50ms")
    assert main(["bench", f"--url=http://127.0.0.1:{free_port()}"]) == 2
    assert "no answer from" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--url=127.0.0.1:1", "write it as http://HOST:PORT"),
        ("--url=http://127.0.0.1:port", "write it as http://HOST:PORT"),
        ("--url=http://me:secret@127.0.0.1:1", "may not hold a password"),
        ("--url=http://127.0.0.1:1 --header=secret", "'Name: value'"),
        ("--url=http://127.0.0.1:1 --speed=2", "--speed does nothing with --url"),
        ("--model=m", "--model does nothing without --url"),
        ("--policies=defualt", "try default"),
        ("--policies=./absent.yaml", "cannot read the config"),
        ("--policies=gie,gie", "two targets are called 'gie'"),
        ("--baseline=smg", "they are default, gie, least-request"),
        ("--policies=gie --baseline=gie", "two or more targets"),
        ("--tolerance=5", "without --baseline"),
        ("--speed=1,2", "one for each of the --replicas"),
        ("--rate=1,2,3 --duration=1,2", "one for each --rate"),
        ("--profile=prefill-heavy --rate=1,2", "has its own stages"),
        ("--rate=1000 --duration=1h", "lower --rate or --duration"),
        (f"--out={__file__}/below", "choose another --out"),
    ],
)
def test_mistakes_are_explained(flags, advice, capsys):
    assert main(["bench", *flags.split()]) == 2
    error = capsys.readouterr().err
    assert advice in error
    assert "secret" not in error
