"""`epp demo`: Envoy as a child process, and the picker and simulated model servers in this one."""

import argparse
import asyncio
import signal
import tempfile
from collections.abc import Coroutine
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvloop
from rich.console import Console

from epp.cli import flags
from epp.config.options import Settings
from epp.core.errors import SetupError
from epp.tools.envoy.config import ProxyConfig
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES
from epp.tools.sim.selection import assign_labels
from epp.tools.testbed.envoy import start_envoy
from epp.tools.testbed.process import LOOPBACK, Process, answers, free_port
from epp.tools.testbed.stack import picker_flags, picker_health

_NAMES = ("sim-a", "sim-b", "sim-c")
_INTRODUCTION = """\
The model servers are SIMULATED. They batch, cache and take time like vLLM with
a 32B model, but there is no GPU and no model: answers just count 0 1 2 ...

  client --> Envoy --> sim-a, sim-b or sim-c
               |
             picker    chooses a server for each request, and says why
"""


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="epp demo",
        description="Runs the picker, a real Envoy and three simulated model servers on loopback, sends "
        "sample conversations, and shows where each went and why.",
    )
    parser.add_argument("--once", action="store_true", help="exit after the samples")
    parser.add_argument("--config-file", metavar="FILE", help="try this config in place of the default")
    parser.add_argument(
        "--labels",
        metavar="'NAME{KEY=VALUE,...}'",
        action="append",
        default=[],
        help="labels for the servers, as in 'sim-a{zone=west},sim-b{zone=east}'",
    )
    args = parser.parse_args(argv)

    labels = assign_labels(args.labels, _NAMES)
    names = {free_port(): name for name in _NAMES}
    endpoints = []
    for index, (port, name) in enumerate(names.items()):
        pairs = ",".join(f"{key}={value}" for key, value in labels.get(index, {}).items())
        endpoints.append(f"{name}={LOOPBACK}:{port}" + (f"{{{pairs}}}" if pairs else ""))
    picker = picker_flags(endpoints, free_port(), free_port(), free_port())
    picker += [f"--admin-port={free_port()}", "--pool-name=demo"]
    settings = flags.parse(
        [*picker, *([f"--config-file={args.config_file}"] if args.config_file else [])], {}
    )
    config = ProxyConfig(free_port(), [settings.grpc_port], free_port())

    # Whatever ends the demo, the directory and Envoy go with it.
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    with (
        tempfile.TemporaryDirectory(prefix="epp-demo-") as folder,
        start_envoy(config, Path(folder)) as envoy,
    ):
        console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        console.print("A real Envoy and the real picker, all on this machine.", style="bold")
        console.print(_INTRODUCTION)
        finished = uvloop.run(_run(names, settings, config, envoy, console, args.once))
    return 130 if args.once and not finished else 0


async def _run(
    names: dict[int, str],
    settings: Settings,
    config: ProxyConfig,
    envoy: Process,
    console: Console,
    once: bool,
) -> bool:
    """Runs the servers, the picker and the tour. Returns False if a signal ended them."""
    # These take a second to import, which passes while Envoy starts and the introduction is read.
    from epp.app import serve
    from epp.tools.testbed.demo import MODEL, Recorder, Tour
    from epp.tools.testbed.server import ServerSpec, serving

    stopping, recorder = asyncio.Event(), Recorder()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)

    def ready() -> bool:
        return picker_health(settings.grpc_health_port) == "SERVING" and answers(
            config.admin_port or 0, "/ready"
        )

    async def guide() -> None:
        while not await asyncio.to_thread(ready):  # noqa: ASYNC110 (neither program announces it)
            await asyncio.sleep(0.02)
        page = f"http://{LOOPBACK}:{settings.admin_port}/"
        tour = Tour(f"http://{LOOPBACK}:{config.port}", page, _NAMES, recorder, console)
        try:
            await tour.samples()
        except SetupError:
            # If Envoy has died, let its watcher report that, with the log.
            await asyncio.sleep(1)
            raise
        if not once:
            tour.invite()
            console.print("Simulated people now keep chatting. Watch them in a browser:\n", style="bold")
            console.print(f"  Status:  {page}")
            console.print(f"  Metrics: http://{LOOPBACK}:{settings.metrics_port}/metrics\n")
            console.print("Ctrl-C stops everything.\n")
            await _first(tour.follow(), tour.crowd())

    async def watch_envoy() -> None:
        while True:
            envoy.check()
            await asyncio.sleep(0.2)

    engine = replace(ENGINES[DEFAULT_ENGINE], block_tokens=16)
    specs = [
        ServerSpec(LOOPBACK, port, engine, name, [MODEL], kv_events=("*", 0)) for port, name in names.items()
    ]
    async with serving(specs):
        await _first(watch_envoy(), serve(settings, [recorder]), guide(), stopping.wait())
    return not stopping.is_set()


async def _first(*jobs: Coroutine[Any, Any, object]) -> None:
    """Runs until one job returns or raises, then cancels the others."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in reversed(tasks):
            task.cancel()
            await asyncio.gather(task, return_exceptions=True)
    next(task for task in tasks if task in done).result()
