"""The overhead benchmark runs, and its own checks can fail. Nothing here judges speed."""

import asyncio
import json
import socket
import sys

import pytest

from benchmarks.overhead import backend, beside_table, compare
from benchmarks.overhead.__main__ import main, tables
from benchmarks.overhead.direct import Direct
from benchmarks.overhead.measures import Results
from benchmarks.overhead.prompts import Prompts
from benchmarks.overhead.rig import GO, Setup, other_build, rig
from benchmarks.overhead.traffic import Shape, Traffic
from epp.core.errors import SetupError

PAGE = b'vllm:num_requests_running{engine="0"} 9.0\nvllm:num_requests_waiting{engine="0"} 9.0\n'


@pytest.mark.parametrize("size", [4096, 400_000])
def test_prompts_are_json_of_the_exact_size_and_all_different(size):
    prompts = Prompts()
    bodies = [prompts.body(size, tokens) for tokens in (0, 5) * 10]
    assert {len(body) for body in bodies} == {size}
    assert len({json.loads(body)["messages"][1]["content"][:64] for body in bodies}) == len(bodies)


def test_a_target_is_judged_by_ratios_within_rounds():
    results = Results()
    for ours, go in ((1, 2), (8, 10), (9, 10)):
        results.add("chunk cpu", "nghttp2", ours)
        results.add("chunk cpu", GO, go)
    assert [row[1:] for row in tables(results, ["nghttp2"])[-1].rows] == [
        ["0.8", "0.5 to 0.9", "0.7", "MISSED"]
    ]


def test_we_are_compared_with_the_better_go_picker_of_each_row():
    results = Results()
    for figure in ("chunk cpu", "chunk ceiling"):
        for name, value in (("epp", 6), ("GIE", 12), ("llm-d", 3)):
            results.add(figure, name, value)
    (table,) = beside_table.tables(results)
    assert [row[-2] for row in table.rows] == ["2.00", "0.50"]


def test_go_pickers_are_not_started_where_they_could_be_reached(monkeypatch, capsys):
    monkeypatch.setattr(socket, "if_nameindex", lambda: [(1, "lo"), (2, "eth0")])
    assert main(["--gie", "true", "--isolated"]) == 2
    assert "found eth0" in capsys.readouterr().err


def test_a_missing_input_is_named_with_its_flag(tmp_path, capsys):
    assert main(["--metrics-page", str(tmp_path / "page")]) == 2
    assert "--metrics-page" in capsys.readouterr().err
    (tmp_path / "page").write_bytes(PAGE)
    assert main(["--metrics-page", str(tmp_path / "page"), "--baseline", str(tmp_path)]) == 2
    assert "--no-go" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("ratios", "cells"),
    [
        ([0.99, 1.0, 1.01], ["1.000", "0.990 to 1.010", "0.975 to 1.025", "yes"]),
        ([1.09, 1.1, 1.11], ["1.100", "1.090 to 1.110", "1.075 to 1.125", "NO"]),
        ([0.9, 1.0, 1.1], ["0.997", "0.900 to 1.100", "0.777 to 1.279", "unsure"]),
        ([0.5], ["0.500", "0.500 to 0.500", "0.000 to inf", "unsure"]),
    ],
)
def test_another_build_is_judged_only_when_the_rounds_agree(ratios, cells):
    results = Results()
    for machine_speed, ratio in enumerate(ratios, 1):
        results.add("small cpu", "grpcio", ratio / machine_speed)
        results.add("small cpu", other_build("grpcio"), 1 / machine_speed)
    assert [row[3:] for row in compare.table(results, "grpcio").rows] == [cells]


async def test_the_other_build_is_the_command_that_was_named(tmp_path):
    with pytest.raises(SetupError, match=r"no program at .*\.venv/bin/epp"):
        compare.find_command(tmp_path)
    (command := tmp_path / ".venv/bin/epp").parent.mkdir(parents=True)
    command.write_text(f'#!/bin/sh\ntouch "$0.ran"\nexec "{sys.executable}" -m epp "$@"\n')
    command.chmod(0o755)
    setup = Setup(None, PAGE, ["auto"], other=compare.find_command(tmp_path))
    comparison = compare.Comparison(setup, plain_prompts=False, rounds=1, seconds=0.5)
    await comparison.run(["chunk", "small"], print)
    assert command.with_suffix(".ran").exists()
    for figure in ("chunk cpu", "small cpu"):
        assert comparison.results.paired(figure, "auto", other_build("auto"), min)[0] > 0


async def test_load_goes_through_the_picker_and_a_lost_token_is_noticed(monkeypatch):
    async with rig(Setup(None, PAGE, ["auto"]), pods=2) as (_, picker):
        cpu, traffic = picker.cpu(), Traffic(picker.gateway, Prompts())
        await traffic.run(Shape(400_000, 3, rate=100), 4)
        await traffic.run(Shape(4096, 0, rate=100), 4)
        assert (len(traffic.requests), len(traffic.chunks)) == (8, 12)
        assert traffic.longest_gap_s > 0
        assert (await traffic.burst(Shape(4096, 0, rate=1), 5), len(traffic.requests)) == (0, 13)
        assert picker.cpu() > cpu
        assert picker.memory() > 10 << 20

        direct = Direct(picker.port, Prompts(), tls=False)
        assert len(set(await asyncio.to_thread(direct.open_streams, 100))) == 100
        direct.close()

        token = backend.token
        monkeypatch.setattr(backend, "token", lambda number: token(number + (number > 0)))
        with pytest.raises(SetupError, match="token 1 of a stream was lost"):
            await traffic.run(Shape(4096, 3, rate=100), 1)
