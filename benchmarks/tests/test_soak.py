"""The soak must be able to fail: its verdict on each condition, and its clients' eye for damage."""

import asyncio
from collections import Counter
from dataclasses import replace
from random import Random
from unittest.mock import Mock

import pytest

from benchmarks.soak.traffic import MODEL, Pod, Script, Traffic
from benchmarks.soak.verdict import FAULTS, Record, Sample, Surge, judge
from epp.tools.testbed.process import LOOPBACK, free_port
from epp.tools.testbed.wait import eventually


def samples(streams=2000, leak=0, files=0):
    return [Sample(n / 100, streams, 1000 + leak * n, 50 + files * n) for n in range(100)]


GOOD = Record(
    minutes=20,
    streams=2000,
    samples=samples(),
    surges=[Surge(14_000, [900, 1000, 1000])],
    tokens=1_000_000,
    outcomes=Counter(complete=80, disconnected=20),
    lags={fault: [1.0] for fault in FAULTS},
    counts={"open streams": 0},
)


@pytest.mark.parametrize(
    ("change", "condition"),
    [
        ({"samples": samples(streams=1999)}, "open streams"),
        ({"samples": samples(leak=1)}, "Memory"),
        ({"samples": samples(files=2)}, "open files"),
        ({"surges": [Surge(13_000, [900, 1000, 1100])]}, "ten times"),
        ({"surges": []}, "ten times"),
        ({"tokens": 999_999}, "tokens"),
        ({"outcomes": Counter(complete=90, disconnected=10)}, "disconnect"),
        ({"lags": GOOD.lags | {"watch silenced": []}}, "watch silenced"),
        ({"missed": ["x"]}, "in time"),
        ({"damage": ["x"]}, "damaged"),
        ({"failures": ["x"]}, "request fails"),
        ({"logged": ["x"]}, "logs"),
        ({"counts": {"open streams": 1}}, "zero"),
        ({"counts": {"open streams": None}}, "zero"),
    ],
)
def test_each_condition_fails_alone(change, condition):
    (failed,) = [name for name, _, met in judge(replace(GOOD, **change)) if not met]
    assert condition in failed


def test_a_flat_surge_under_ten_times_the_load_is_not_judged():
    checks = judge(replace(GOOD, surges=[Surge(13_000, [900, 1000, 1000])]))
    assert [(name, met) for name, _, met in checks if not met] == [
        ("Memory is flat at ten times the load", None)
    ]


async def test_a_gateway_that_does_not_rewrite_the_model_is_caught_at_both_ends(monkeypatch):
    monkeypatch.setattr("benchmarks.soak.traffic.STEP_SECONDS", 0.001)
    traffic, port = Traffic(Random(0)), free_port()
    pod = Pod(traffic, "pod", LOOPBACK)
    await pod.start(port)
    client = asyncio.create_task(traffic.client(port, 0))
    await eventually(lambda: traffic.outcomes["complete"] and traffic.outcomes["failed"], "both outcomes")
    traffic.ending = True
    await client
    pod.kill()
    assert {line.split()[0] for line in traffic.damage} == {"request", "response"}


async def test_a_stream_that_ends_cleanly_without_its_last_event_is_damaged():
    traffic, script = Traffic(Random(0)), Script(1, MODEL, b"[]", 3)
    sent, reader = b"".join(script.events(MODEL)[:-1]), asyncio.StreamReader()
    reader.feed_data(b"HTTP/1.1 200 OK\r\n\r\n%x\r\n%b\r\n0\r\n\r\n" % (len(sent), sent))
    assert await traffic._play(script, reader, Mock()) == "failed"
    assert (traffic.tokens, len(traffic.damage)) == (3, 1)
