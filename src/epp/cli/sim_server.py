"""`epp sim-server`: simulated vLLM servers, one for each port."""

import argparse
import asyncio
import math
import os
import re
import signal
import socket
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

import uvloop

from epp.core.addresses import join_address
from epp.core.errors import SetupError
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES
from epp.tools.sim.engine_file import find_engine
from epp.tools.testbed.server import ServerSpec, serving

T = TypeVar("T", int, float)


def positive(kind: Callable[[str], T], what: str, most: float = math.inf) -> Callable[[str], T]:
    def parse(text: str) -> T:
        try:
            if 0 < (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"{text!r} is not {what}")

    return parse


def list_of(parse: Callable[[str], object]) -> Callable[[str], list[object]]:
    return lambda text: [parse(item.strip()) for item in text.split(",") if item.strip()]


def _publisher(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"tcp://(\*|[\w.-]+|\[[0-9a-fA-F:]+\]):([0-9]{1,5})", text, re.ASCII)
    if not match or int(match[2]) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not tcp://*:PORT or tcp://HOST:PORT")
    return match[1].strip("[]"), int(match[2])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="epp sim-server",
        description="Simulated vLLM servers, with batching and a prefix cache but no GPU and no model. "
        "Each port is an engine of its own. Answers count: 0 1 2 ...",
    )
    add, count = parser.add_argument, positive(int, "a whole number above 0")
    ports, speeds = positive(int, "a port from 1 to 65535", 65535), positive(float, "a number above 0")
    add("--host", default="127.0.0.1", help="the address to listen on (default: %(default)s)")
    add("--port", type=list_of(ports), action="extend", metavar="PORT,...", help="(default: 8000)")
    add("--model", type=list_of(str), action="extend", metavar="NAME,...", help="(default: serve any name)")
    add("--lora", type=list_of(str), action="extend", metavar="NAME,...", help="LoRA adapters to serve")
    engine = parser.add_mutually_exclusive_group().add_argument
    engine(
        "--engine",
        default=DEFAULT_ENGINE,
        metavar=f"{{{','.join(ENGINES)},FILE}}",
        help="what to imitate, by name or as a YAML file (default: %(default)s)",
    )
    engine("--engine-file", metavar="FILE", help="the same as --engine FILE")
    add(
        "--speed",
        type=list_of(speeds),
        default=[1.0],
        metavar="FACTOR,...",
        help="how many times faster than that engine to run, for all ports or each; inf is no delay",
    )
    add("--kv-tokens", type=count, metavar="N", help="the KV cache's size (default: the engine's)")
    add(
        "--host-tokens",
        type=count,
        metavar="N",
        help="the size of a cache tier in host memory (default: none)",
    )
    add(
        "--data-parallel-size",
        type=positive(int, "a whole number from 1 to 256", 256),
        default=1,
        metavar="N",
        help="engines behind each port, chosen with X-data-parallel-rank (default: 1)",
    )
    add("--block-tokens", type=count, default=16, metavar="N", help="a cache block's size (default: 16)")
    add(
        "--max-running",
        type=count,
        metavar="N",
        help="requests in a batch; the rest wait (default: the engine's)",
    )
    add("--stream-interval", type=count, metavar="N", help="tokens in each event after the first")
    add(
        "--kv-events",
        type=_publisher,
        nargs="?",
        const=("*", 0),
        metavar="ENDPOINT",
        help="publish KV events: on free ports, from tcp://*:PORT upwards, or to a subscriber at tcp://HOST:PORT",
    )
    add("--pad-metrics", action="store_true", help="make /metrics as long as a real page, 61 KB")
    add("--name", help="the x-inference-pod response header (default: $POD_NAME or the host name)")
    add("--seed", type=int, default=0, help="for the noise in step times")
    return parser


def parse(argv: list[str]) -> list[ServerSpec]:
    args = _parser().parse_args(argv)
    ports = args.port or [8000]
    if len(args.speed) not in (1, len(ports)):
        raise SetupError(
            f"--speed has {len(args.speed)} values; give one, or as many as --port ({len(ports)})"
        )
    sizes = {
        name: n
        for name in ("kv_tokens", "host_tokens", "block_tokens", "max_running")
        if (n := getattr(args, name))
    }
    engine = replace(find_engine(args.engine_file or args.engine), **sizes)
    if engine.block_tokens > engine.kv_tokens:
        raise SetupError(f"--block-tokens must be no more than --kv-tokens, which is {engine.kv_tokens}")
    host, first = args.kv_events or ("", 0)
    return [
        ServerSpec(
            args.host.strip("[]"),
            port,
            engine.slowed(1 / args.speed[index % len(args.speed)]),
            pod=args.name or os.environ.get("POD_NAME") or socket.gethostname(),
            models=args.model or (),
            adapters=args.lora or (),
            stream_interval=args.stream_interval or max(engine.chunk_tokens, round(engine.speculation)),
            padded_metrics=args.pad_metrics,
            seed=args.seed + index,
            ranks=args.data_parallel_size,
            kv_events=args.kv_events
            and (host, first + index * args.data_parallel_size if host == "*" and first else first),
        )
        for index, port in enumerate(ports)
    ]


async def _serve(specs: list[ServerSpec]) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with serving(specs):
        addresses = ",".join(join_address(spec.host, spec.port) for spec in specs)
        print(f"Simulated model servers are listening on {addresses}", flush=True)
        await stopping.wait()


def main(argv: list[str]) -> int:
    uvloop.run(_serve(parse(argv)))
    return 0
