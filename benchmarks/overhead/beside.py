"""Our picker beside the real Go pickers, on the same work.

All watch one InferencePool on a real API server, and each has its chart's config. They scrape small pages
every two seconds, so that the figures are for requests and tokens, and not for scraping.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from itertools import count
from multiprocessing import get_context
from pathlib import Path

import uvloop

from benchmarks.overhead.backend import SMALL_PAGE, TOKEN_SECONDS
from benchmarks.overhead.compare import cpu_in_turns
from benchmarks.overhead.direct import Direct
from benchmarks.overhead.measures import LARGE, SMALL, Results, in_turns, measure_window, time_picks
from benchmarks.overhead.prompts import Prompts
from benchmarks.overhead.rig import NO_PICKER, Contender, cpu_seconds, serve_pods, start_gateway
from benchmarks.overhead.traffic import Shape, Traffic
from benchmarks.peers import configs
from benchmarks.peers.launch import POOL, Launch, write
from epp.tools.testbed.cluster import ApiServer
from epp.tools.testbed.process import Process
from epp.tools.testbed.stack import EPP, Stack
from epp.tools.testbed.valkey import Valkey

OURS, REPLICAS, GIE, LLM_D = "epp", "epp, 2 replicas", "GIE", "llm-d"
NAMES = ("chunk", "small", "large", "burst", "start", "ceiling", "pick")

_RARE_SCRAPES = ("--refresh-metrics-interval=2s", "--metrics-staleness-threshold=1m")
_CONFIGS = {GIE: configs.gie, LLM_D: configs.chart}
_SMALL, _LARGE = Shape(SMALL, 0, rate=400), Shape(LARGE, 0, rate=40)
_BURST, _STREAMS_IN_BURST = 1000, 20
_BURSTS_IN_A_ROUND = 5
"""A longest gap varies far more than a mean does."""
_CLIENTS = 2
"""The processes that stand in for Envoy at a ceiling: one for each core, or for each replica."""


@dataclass(frozen=True, slots=True)
class Peers:
    programs: Mapping[str, Path]
    cluster: ApiServer
    certificates: Path | None
    picker_flags: Sequence[str]


class Beside:
    def __init__(self, peers: Peers, plain_prompts: bool, rounds: int, seconds: float) -> None:
        self.results = Results()
        self._peers = peers
        self._plain_prompts = plain_prompts
        self._rounds = rounds
        self._seconds = seconds
        self._seeds = count()
        self._namespace = ""

    async def run(self, names: Sequence[str], announce: Callable[[str], None]) -> None:
        for pods, group in ((8, ("start", "chunk", "small", "large", "burst", "ceiling")), (100, ("small",))):
            if chosen := [name for name in group if name in names]:
                async with self._pool(pods) as contenders:
                    for name in chosen:
                        announce(f"{name}, {pods} pods")
                        await getattr(self, f"_{name}")(contenders, pods)
        if "pick" in names:
            announce("pick")
            time_picks(self.results, self._rounds)

    @asynccontextmanager
    async def _pool(self, pods: int) -> AsyncIterator[list[Contender]]:
        """Gives the pickers, ours first, and then an Envoy with none."""
        async with AsyncExitStack() as exits:
            addresses = await serve_pods(exits, SMALL_PAGE, pods)
            stack = exits.enter_context(Stack())
            yield await asyncio.to_thread(self._start_all, stack, addresses)
            stack.check()

    def _start_all(self, stack: Stack, addresses: list[str]) -> list[Contender]:
        namespace, labels, tls = self._peers.cluster.namespace(), {"app": "m"}, bool(self._peers.certificates)
        for number, address in enumerate(addresses):
            namespace.pod(f"pod-{number}", address.partition(":")[0], labels)
        namespace.pool(POOL, labels, [int(addresses[0].partition(":")[2])])
        self._namespace, contenders = namespace.name, []
        for name in (OURS, *self._peers.programs):
            picker = self._launch(stack, name, tls).start(stack)
            gateway = start_gateway(stack, picker.ports[0], tls=tls)
            contenders.append(
                Contender(name, *gateway, picker.ports[0], picker.process.pid, keeps_bytes=name == OURS)
            )
        return [*contenders, Contender(NO_PICKER, *start_gateway(stack, hosts=addresses))]

    def _launch(self, stack: Stack, name: str, tls: bool, *flags: str) -> Launch:
        peers = self._peers
        if name == OURS:
            command = [*EPP, *peers.picker_flags]
        else:
            config = write(stack, f"{name}.yaml", _CONFIGS[name]())
            command = [str(peers.programs[name]), f"--config-file={config}"]
        secure = ["--secure-serving=true", f"--cert-path={peers.certificates}"] if tls else []
        env = {"KUBECONFIG": str(peers.cluster.kubeconfig)}
        return Launch(name, [*command, *_RARE_SCRAPES, *secure, *flags], self._namespace, env)

    def _traffic(self, contenders: Sequence[Contender]) -> dict[Contender, Traffic]:
        """Each gets the same prompts, which none has seen before."""
        seed = next(self._seeds)
        return {c: Traffic(c.gateway, Prompts(self._plain_prompts, seed), c.keeps_bytes) for c in contenders}

    async def _chunk(self, contenders: list[Contender], pods: int) -> None:
        """100 streams of 50 tokens a second, measured while all are open."""
        shape = Shape(SMALL, round((self._seconds + 1.2) / TOKEN_SECONDS), rate=200)
        traffic = self._traffic(contenders)
        for picker in in_turns(contenders[:-1], self._rounds):
            cpu_s, _, chunks = await measure_window(
                picker, traffic[picker], shape, 100, 1.0, self._seconds, finish=False
            )
            self.results.check_pace("chunk", picker.name, len(chunks), self._seconds * 100 / TOKEN_SECONDS)
            self.results.add("chunk cpu", picker.name, cpu_s / len(chunks))

    async def _small(self, contenders: list[Contender], pods: int) -> None:
        await self._requests(f"small {pods}", contenders[:-1], _SMALL)

    async def _large(self, contenders: list[Contender], pods: int) -> None:
        await self._requests("large", contenders[:-1], _LARGE)

    async def _requests(self, name: str, pickers: list[Contender], shape: Shape) -> None:
        traffic = self._traffic(pickers)
        for each in traffic.values():
            await each.run(shape, round(self._seconds * shape.rate))
        for _ in range(self._rounds):
            for picker, cpu_s in (await cpu_in_turns(traffic, shape, self._seconds)).items():
                self.results.add(f"{name} cpu", picker.name, cpu_s)

    async def _burst(self, contenders: list[Contender], pods: int) -> None:
        """The longest wait between two tokens of an open stream, while requests that came at once are answered.

        The burst comes from another process. This one writes and reads the tokens, and would itself make a gap.
        """
        loop, streams = asyncio.get_running_loop(), self._traffic(contenders)
        with ProcessPoolExecutor(1, get_context("spawn")) as sender:
            await loop.run_in_executor(sender, _send_burst, contenders[-1], Prompts(), 0)
            for each in in_turns(contenders, _BURSTS_IN_A_ROUND * self._rounds):
                streaming = asyncio.create_task(streams[each].run(Shape(SMALL, 3000, 200), _STREAMS_IN_BURST))
                prompts, begin_at = Prompts(self._plain_prompts, next(self._seeds)), time.monotonic() + 1
                burst = loop.run_in_executor(sender, _send_burst, each, prompts, begin_at)
                await asyncio.sleep(begin_at - time.monotonic() - 2 * TOKEN_SECONDS)
                streams[each].longest_gap_s = 0.0
                answered_s, refused = await burst
                await asyncio.sleep(10 * TOKEN_SECONDS)
                self.results.add("burst answered", each.name, answered_s)
                self.results.add("burst gap", each.name, streams[each].longest_gap_s)
                self.results.add("burst refused", each.name, refused)
                if streaming.done():
                    streaming.result()
                streaming.cancel()
                await asyncio.wait([streaming])

    async def _start(self, contenders: list[Contender], pods: int) -> None:
        def time_start(picker: Contender) -> None:
            with Stack() as stack:
                launch = self._launch(stack, picker.name, tls=False)
                argv, log, began = launch.argv(), stack.directory / "log", time.monotonic()
                process = Process(picker.name, argv, log, env=launch.environment())
                stack.callback(process.stop, 0)
                process.wait_until(launch.ready, poll_s=0.005)
                self.results.add("start", picker.name, time.monotonic() - began)
                self.results.add("start cpu", picker.name, cpu_seconds(process.pid))

        for picker in in_turns(contenders[:-1], self._rounds):
            await asyncio.to_thread(time_start, picker)

    async def _ceiling(self, contenders: list[Contender], pods: int) -> None:
        """Nothing is pinned: the pickers, the clients and Valkey share the machine's cores."""
        loop, tls = asyncio.get_running_loop(), bool(self._peers.certificates)
        ports = {picker.name: [picker.port] * _CLIENTS for picker in contenders[:-1]}
        with Stack() as stack, ProcessPoolExecutor(_CLIENTS, get_context("spawn")) as clients:
            sharing = f"--shared-state-url={stack.enter_context(Valkey()).url}"
            launches = [self._launch(stack, OURS, tls, sharing) for _ in range(_CLIENTS)]
            ports[REPLICAS] = [(await asyncio.to_thread(each.start, stack)).ports[0] for each in launches]
            for name in in_turns(list(ports), self._rounds):
                for kind in ("chunk", "small"):
                    # The clients begin together, once the slower to start is ready.
                    work = (
                        kind,
                        tls,
                        time.monotonic() + (0.2 if self.results.value("chunk ceiling", OURS) else 1),
                    )
                    rates = [
                        loop.run_in_executor(
                            clients, _rate, port, next(self._seeds), *work, self._seconds / 2
                        )
                        for port in ports[name]
                    ]
                    self.results.add(f"{kind} ceiling", name, sum(await asyncio.gather(*rates)))


def _send_burst(to: Contender, prompts: Prompts, begin_at: float) -> tuple[float, int]:
    """Returns how long the answers took, and how many were refusals."""

    async def send() -> tuple[float, int]:
        traffic = Traffic(to.gateway, prompts, to.keeps_bytes)
        await traffic.connect(_BURST)
        await asyncio.sleep(begin_at - time.monotonic())
        began = time.monotonic()
        refused = await traffic.burst(_SMALL, _BURST)
        return time.monotonic() - began, refused

    return uvloop.run(send())


def _rate(port: int, seed: int, kind: str, tls: bool, begin_at: float, seconds: float) -> float:
    with closing(Direct(port, Prompts(seed=seed), tls)) as direct:
        time.sleep(max(0.0, begin_at - time.monotonic()))
        return direct.chunk_rate(500, seconds) if kind == "chunk" else direct.request_rate(32, seconds)
