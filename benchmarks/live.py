"""Real routers side by side, each in front of its own simulated servers, all sent the same requests.

The default policy runs twice. The gap between its two results shows how much of any other gap is chance.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, geometric_mean, median

import httpx
import psutil

from epp.cli import bench
from epp.core.errors import SetupError
from epp.tools.bench.local import ROUTERS, Starter, find_router
from epp.tools.bench.results import Json
from epp.tools.sim.report import Plot, Table, percent, print_table, seconds, write_html
from epp.tools.sim.workloads import PromptWriter
from epp.tools.testbed.process import LOOPBACK, free_port
from epp.tools.testbed.stack import Service, Stack

_TOOLS = Path(__file__).parents[1] / ".tools"
_PEERS = {"vllm-router": ("0.1.17", []), "smg": ("1.13.0", ["launch", "--disable-tokenizer-autoload"])}

# Requests a second that keep four servers busy, and the flags of `epp bench`.
_CASES = {
    "conversation": (1.5, "--trace={trace}"),
    "mixed-speeds": (0.8, "--trace={trace}", "--speed=1,1,0.5,0.5"),
    "prefill-heavy": (2.8, "--workload=prefill-heavy"),
    "agent-sessions": (4.0, "--workload=agent-sessions"),
    "shared-prompts": (6.5, "--workload=shared-prompts"),
    "hot-prefix": (6.5, "--workload=hot-prefix"),
    "decode-heavy": (11.0, "--workload=decode-heavy", "--stream-interval=64"),
}
_FIGURES = {
    "ttft_mean": ("Mean TTFT", seconds),
    "ttft_p90": ("p90 TTFT", seconds),
    "tpot_mean": ("Mean TPOT", seconds),
    "attainment": ("Requests within the strict limits", percent),
    "hit_ratio": ("Cache hits", percent),
    "late_p99": ("The client's p99 lateness", seconds),
}


def install(name: str, version: str, python: str = sys.executable) -> Path:
    """That package's program, in an environment of its own."""
    venv = _TOOLS / name
    if not (program := venv / "bin" / name).exists():
        print(f"Installing {name} in {venv}.", file=sys.stderr)
        subprocess.run([python, "-m", "venv", venv], check=True)
        subprocess.run([venv / "bin" / "pip", "install", "-q", f"{name}=={version}"], check=True)
    return program


def _peer(name: str) -> Starter:
    """That router with cache-aware routing and its own default thresholds."""
    version, flags = _PEERS[name]

    def start(stack: Stack, servers: Service) -> str:
        port = free_port()
        argv = [install(name, version), *flags, "--policy", "cache_aware", "--host", LOOPBACK, "--port", port]
        argv += ["--prometheus-host", LOOPBACK, "--prometheus-port", free_port()]
        argv += ["--worker-startup-check-interval", 1, "--worker-urls"]
        argv += [f"http://{address}" for address in servers.addresses]
        url = f"http://{LOOPBACK}:{port}"
        env = {"PATH": os.defpath, "HOME": str(stack.directory), "HF_HUB_OFFLINE": "1"}
        process = stack.run(name, argv, lambda: _healthy_workers(url) == len(servers.ports), env)
        for connection in psutil.Process(process.pid).net_connections():
            if connection.status == psutil.CONN_LISTEN and connection.laddr.ip != LOOPBACK:
                raise SetupError(f"{name} listens on {connection.laddr.ip}, and must keep to loopback")
        return url

    return start


def _healthy_workers(url: str) -> int:
    try:
        workers = httpx.get(f"{url}/workers", trust_env=False, verify=False).json()["workers"]
    except (httpx.HTTPError, ValueError):
        return 0
    return sum(worker["is_healthy"] for worker in workers)


def affinity(start: Starter, prefixes: int = 8, rounds: int = 5) -> tuple[float, int]:
    """The share of later questions that followed their prefix, and the servers that the prefixes went to."""
    writer = PromptWriter("affinity")
    openings = [writer.write(2048) for _ in range(prefixes)]
    with Stack() as stack, httpx.Client(trust_env=False, timeout=120) as client:
        url = start(stack, stack.servers(4, "--speed", 4))
        model = client.get(f"{url}/v1/models").json()["data"][0]["id"]

        def ask(text: bytes) -> str:
            body = {"model": model, "prompt": text.decode(), "max_tokens": 40}
            reply = client.post(f"{url}/v1/completions", json=body).raise_for_status()
            return str(reply.json()["id"].split("-")[1])

        # Together, so that they spread: a router that sends everything to one server proves nothing.
        with ThreadPoolExecutor(prefixes) as threads:
            homes = list(threads.map(ask, [opening.text() for opening in openings]))
        later = writer.rng.sample(range(prefixes), prefixes * rounds, counts=[rounds] * prefixes)
        stayed = [ask(writer.write(100, openings[i]).text()) == homes[i] for i in later]
    return fmean(stayed), len(set(homes))


def _confirm_affinity(name: str, start: Starter) -> str:
    share, servers = affinity(start)
    finding = f"{name}: {share:.0%} of requests followed their prefix, on {servers} of 4 servers."
    if share < 0.95 or servers < 2:
        raise SetupError(
            f"{finding} Its cache-aware routing is not working, so a comparison would be unfair."
        )
    return finding


def _own_delay(name: str, start: Starter, tokens: int = 7000) -> str:
    """What a router costs on this machine, apart from where it sends requests."""
    writer, times = PromptWriter("delay"), []
    with Stack() as stack, httpx.Client(trust_env=False, timeout=120) as client:
        url = start(stack, stack.servers(4, "--speed", "inf", "--block-tokens", 512))
        model = client.get(f"{url}/v1/models").json()["data"][0]["id"]
        for _ in range(50):
            body = {"model": model, "prompt": writer.write(tokens).text().decode(), "max_tokens": 1}
            times.append(client.post(f"{url}/v1/completions", json=body).raise_for_status().elapsed)
    delay = seconds(median(time.total_seconds() for time in times))
    return f"{name}: {delay} for a prompt of {tokens:,} tokens when the servers answer at once."


def _tables(runs: Mapping[str, Sequence[Json]], names: Sequence[str]) -> list[Table]:
    """Means over the seeds, of the stage after the warm-up."""

    def mean(case: str, name: str, key: str) -> float | None:
        values = [run["targets"][name]["stages"][-1][key] for run in runs[case]]
        return None if None in values else fmean(values)

    tables = []
    for key, (title, show) in _FIGURES.items():
        rows = [[case, *(show(mean(case, name, key)) for name in names)] for case in runs]
        if key.startswith(("ttft", "tpot")) and all(mean(case, name, key) for case in runs for name in names):
            means = [geometric_mean(mean(case, name, key) for case in runs) for name in names]
            rows.append([f"geometric mean / {names[0]}'s", *(f"{m / means[0]:.2f}" for m in means)])
        tables.append(Table(title, ["Workload", *names], rows))
    return tables


def _plot(case: str, run: Json) -> Plot:
    curves = {name: target["ttft_percentiles"] for name, target in run["targets"].items()}
    lines = {name: (ttfts, range(len(ttfts))) for name, ttfts in curves.items()}
    return Plot(f"{case}, first seed", "TTFT, s", "% of requests as fast or faster", lines, log_x=True)


def main() -> int:
    routers = ROUTERS | {"default-again": ROUTERS["default"]} | {name: _peer(name) for name in _PEERS}
    parser = argparse.ArgumentParser(prog="make bench-live", description=__doc__)
    add = parser.add_argument
    add("--cases", nargs="*", choices=_CASES, default=list(_CASES), help="none: only check the routers")
    add("--routers", nargs="+", default=["default", "default-again", "gie", "least-request", *_PEERS])
    add("--seeds", nargs="+", type=int, default=[101])
    add("--seconds", type=float, default=180, help="of each run, after a warm-up a third as long")
    add("--trace", type=Path, default=Path("../shared/traces/mooncake-conversation.jsonl"))
    add("--out", type=Path, default=Path("reports/live"))
    args = parser.parse_args()

    notes = [_confirm_affinity(name, routers[name]) for name in args.routers if name in _PEERS]
    notes += [_own_delay(name, find_router(name, routers)) for name in args.routers]
    print(*notes, sep="\n", flush=True)
    if not args.cases:
        return 0
    runs: dict[str, list[Json]] = {}
    status = 0
    for seed in args.seeds:
        for case in args.cases:
            rate, *flags = _CASES[case]
            if "--trace={trace}" in flags and not args.trace.is_file():
                notes.append(f"{case} was left out: give --trace with Mooncake's conversation trace.")
                continue
            argv = ["--stream-interval=32", *(flag.format(trace=args.trace) for flag in flags)]
            argv += [f"--rate={rate * 2 / 3},{rate}", f"--duration={args.seconds / 3},{args.seconds}"]
            argv += [f"--policies={','.join(args.routers)}", f"--seed={seed}"]
            settings = bench.parser().parse_args([*argv, f"--out={args.out / f'{case}-{seed}'}"])
            results = bench.measure(settings, routers)
            status |= bench.publish(results, settings)
            if results["warnings"]:
                status = 1
                notes.append(
                    f"{case}, seed {seed}, was left out: the machine was too busy to keep the schedule."
                )
                continue
            runs.setdefault(case, []).append(results)
            notes += [f"{case}, seed {seed}: {note}." for note in results["failures"]]

    tables = _tables(runs, args.routers) if runs else []
    for table in tables:
        print_table(table)
    print(*notes, sep="\n")
    plots = [_plot(case, results[0]) for case, results in runs.items()]
    write_html(args.out / "report.html", "Real routers, simulated servers", notes, tables, plots)
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(str(error))
