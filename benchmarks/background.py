"""What long lists of adapters, and a change to a long file of endpoints, cost a picker that has no traffic.

A stall is the CPU time that the picker spent while one health probe waited, so a busy machine does not lengthen it.
"""

import argparse
import asyncio
import json
import resource
import time
from functools import partial
from pathlib import Path

import uvloop
from aiohttp import web

from benchmarks.overhead.compare import find_command
from benchmarks.overhead.rig import cpu_seconds
from benchmarks.peers import configs
from epp.core.errors import SetupError
from epp.tools.sim.report import Table, print_table
from epp.tools.testbed.process import Process, free_port
from epp.tools.testbed.stack import EPP, Stack, picker_flags, picker_health

_PODS, _ADAPTERS, _ENDPOINTS = 200, 2000, 3000
_ALLOWED = ("create_engine", "sampling", "logprobs", "search_indices", "view", "fine_tuning")


def _models_page() -> str:
    """As vLLM's, with a mark where each reply has the time."""
    permission = {"id": "modelperm-@", "object": "model_permission", "created": "@", "organization": "*"}
    permission |= {f"allow_{what}": "false" for what in _ALLOWED}
    entry = {
        "object": "model",
        "created": "@",
        "owned_by": "vllm",
        "parent": "base",
        "permission": [permission],
    }
    entries = [{"id": f"adapter-{k}", "root": f"/adapters/{k}", **entry} for k in range(_ADAPTERS)]
    return json.dumps({"data": entries}).replace('"@"', "@")


def _hosts(count: int) -> list[str]:
    return [f"127.0.{1 + k // 250}.{1 + k % 250}" for k in range(count)]


def _start(stack: Stack, command: list[str], source: str) -> tuple[Process, int]:
    health = free_port()
    argv = [*command, source, *picker_flags([], free_port(), health, free_port())[1:]]
    return stack.run("the picker", argv, lambda: picker_health(health) == "SERVING"), health


def _watch(picker: Process, health: int, seconds: float) -> tuple[float, float]:
    """Its CPU seconds, and its longest stall."""
    began, until, stall_s = cpu_seconds(picker.pid), time.monotonic() + seconds, 0.0
    while time.monotonic() < until:
        before = cpu_seconds(picker.pid)
        picker_health(health)
        stall_s = max(stall_s, cpu_seconds(picker.pid) - before)
        time.sleep(0.1)
    return cpu_seconds(picker.pid) - began, stall_s


def _adapters(command: list[str], port: int) -> list[str]:
    with Stack() as stack:
        picker = _start(stack, command, f"--endpoints={','.join(f'{host}:{port}' for host in _hosts(_PODS))}")
        _, first_stall_s = _watch(*picker, 10)
        cpu_s, stall_s = _watch(*picker, 10)
    return [f"{cpu_s / 10:.2f}", f"{1e3 * max(first_stall_s, stall_s):.0f}"]


def _file(command: list[str], port: int) -> list[str]:
    def write(path: Path, label: str) -> None:
        entry = "- name: pod-{0}\n  address: {0}\n  port: {1}\n  labels: {{zone: {2}}}\n"
        path.write_text(
            "endpoints:\n" + "".join(entry.format(host, port, label) for host in _hosts(_ENDPOINTS))
        )

    with Stack() as stack:
        write(path := stack.directory / "endpoints.yaml", "a")
        config = configs.with_endpoints_file(configs.chart(), path)
        config["plugins"][-1]["parameters"]["watchFile"] = True
        picker = _start(stack, command, f"--config-text={json.dumps(config)}")
        _watch(*picker, 10)
        idle_s, _ = _watch(*picker, 5)
        write(path, "b")
        added_s = stall_s = 0.0
        for _ in range(60):
            cpu_s, longest_s = _watch(*picker, 1)
            added_s, stall_s = added_s + cpu_s - idle_s / 5, max(stall_s, longest_s)
            if f"Read {_ENDPOINTS} endpoints" in picker[0].log():
                return [f"{added_s:.2f}", f"{1e3 * stall_s:.0f}"]
    raise SetupError("the picker did not read the changed file within a minute")


async def _serve(page: str, pods: int) -> int:
    async def answer(request: web.BaseRequest) -> web.Response:
        text = page if request.path == "/v1/models" else "vllm:num_requests_waiting 0\n"
        return web.Response(text=text.replace("@", str(int(time.time()))))

    port = free_port()
    await asyncio.get_running_loop().create_server(web.Server(answer, access_log=None), _hosts(pods), port)
    return port


async def _measure(builds: dict[str, list[str]]) -> Table:
    work = [
        partial(_adapters, port=await _serve(_models_page(), _PODS)),
        partial(_file, port=await _serve('{"data": []}', _ENDPOINTS)),
    ]
    rows = [
        [name, *[cell for each in work for cell in await asyncio.to_thread(each, command)]]
        for name, command in builds.items()
    ]
    header = ["", f"{_PODS} pods of {_ADAPTERS:,} adapters (cores)", "stall (ms)"]
    return Table("Background work", [*header, f"{_ENDPOINTS:,} endpoints change (CPU s)", "stall (ms)"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.background", description=__doc__)
    parser.add_argument("--against", type=Path, metavar="PATH", help="another checkout or epp command")
    args = parser.parse_args()
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    other = {"other": [str(find_command(args.against))]} if args.against else {}
    print_table(uvloop.run(_measure({"ours": list(EPP), **other})))


if __name__ == "__main__":
    main()
