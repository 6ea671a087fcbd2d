"""All that the router is shown of a simulation, which is what a real picker would see and no more.

Requests are JSON bodies, read by the picker's own parser. Scrapes and responses skip their parsers for speed, so a
field that those parsers fill must be filled here too.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec

from epp.apis.parse import read_body
from epp.core.booking import Booking
from epp.core.types import BYTES_PER_TOKEN, Metrics, Request, Usage
from epp.tools.sim.engine import EngineModel, Gauges
from epp.tools.sim.setup import Responses, UsageReport
from epp.tools.sim.workloads import Job

MODEL = "simulated"
_REPORTED_BLOCK_TOKENS = 16
_EVENT_BYTES = 200
"""A chunk of a stream, without its text."""


def read_job(request: Request, job: Job, serial: int, *, stream: bool) -> None:
    """Fills in the request from the body that the job's client would send."""
    text = job.prompt.text().decode()
    body: dict[str, Any] = {"model": job.adapter or MODEL}
    if job.call == "suffixed-adapter":
        body["model"] = f"{MODEL}:{job.adapter}"
    if job.call == "count-tokens":
        request.path, body["messages"] = "/v1/messages/count_tokens", [{"role": "user", "content": text}]
    elif job.call == "rerank":
        request.path, body["query"], body["documents"] = "/v1/rerank", "", [text]
    elif job.call == "billed-message":
        request.path, body["messages"] = "/v1/messages", [{"role": "user", "content": text}]
        line = f"x-anthropic-billing-header: cc_version=2.1; cch={serial:05x};"
        body["system"] = [{"type": "text", "text": line}]
    elif job.images:
        urls = [f"http://127.0.0.1/{serial}/{i}.png" for i in range(job.images)]
        parts = [
            {"type": "text", "text": text},
            *({"type": "image_url", "image_url": {"url": u}} for u in urls),
        ]
        request.path, body["messages"] = "/v1/chat/completions", [{"role": "user", "content": parts}]
    else:
        request.path, body["prompt"] = "/v1/completions", text
    if job.sequences > 1:
        body["n"] = job.sequences
    if stream and _generates(job):
        body["stream"] = True
    read_body(request, msgspec.json.encode(body))


def _generates(job: Job) -> bool:
    return job.call not in ("count-tokens", "rerank")


def model_list(engine: EngineModel, adapters: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The entries of a server's `/v1/models`. As in vLLM, only the base model's gives a length."""
    base = {"id": MODEL, "parent": None, "max_model_len": engine.context_tokens}
    return {MODEL: base} | {name: {"id": name, "parent": MODEL, "max_model_len": None} for name in adapters}


class Page(NamedTuple):
    """What a server's metrics page showed at one moment."""

    at: float
    interval_s: float
    gauges: Gauges
    adapters: tuple[frozenset[str], frozenset[str]]
    made_tokens: int
    asleep: bool
    cache_resets: int
    queried_tokens: int
    hit_tokens: int
    """The prefix cache's two counters. A restart sets them and `made_tokens` to zero."""


def metrics_of(page: Page, engine: EngineModel, *, reports_capacity: bool) -> Metrics:
    """vLLM does not give its limit on sequences, so `max_running` stays unknown."""
    metrics = Metrics(page.at, page.interval_s, "vllm", *page.gauges)
    metrics.max_lora = engine.max_adapters
    metrics.running_lora, metrics.waiting_lora = page.adapters
    metrics.asleep, metrics.cache_resets = page.asleep, page.cache_resets
    metrics.generated_tokens = page.made_tokens
    metrics.cache_queries, metrics.cache_hits = page.queried_tokens, page.hit_tokens
    if engine.host_tokens:
        metrics.offloads, metrics.offload_s_per_token = True, engine.host_load
        metrics.offload_tokens = engine.host_tokens if engine.shows_host_tokens else None
    if reports_capacity:
        metrics.block_size = _REPORTED_BLOCK_TOKENS
        metrics.num_blocks = engine.kv_tokens // _REPORTED_BLOCK_TOKENS
    return metrics


class SimulatedResponse:
    """Tells a booking what Envoy would show the picker of its response."""

    __slots__ = ("_booking", "_engine", "_job", "_mode", "_usage")

    def __init__(
        self, booking: Booking, job: Job, engine: EngineModel, mode: Responses, usage: UsageReport
    ) -> None:
        self._booking = booking
        self._job = job
        self._engine = engine
        self._mode = mode if _generates(job) else "whole"
        self._usage = "none" if mode == "hidden" else usage
        if mode != "hidden" and self._mode == "whole" and usage == "none":
            # Only a stream can leave its usage out.
            self._usage = "tokens"

    def accepted(self) -> None:
        """The destination has the request. A stream's headers come now, before any token."""
        if self._mode != "whole":
            self._headers()

    def generated(self, tokens: int) -> None:
        """The engine has made this many tokens of each answer so far, which is at least one."""
        if self._mode == "streamed":
            # A call to `count_chunk` for each chunk would take longer than all the rest.
            booking, lease, sequences = self._booking, self._booking.lease, self._job.sequences
            lease.chunks = lease.output_events = chunks = sequences * self._engine.chunks(tokens)
            lease.output_bytes = sequences * tokens * BYTES_PER_TOKEN
            booking.response_bytes = chunks * _EVENT_BYTES + lease.output_bytes
            booking.first_token()

    def pinged(self) -> None:
        """The server sent a comment, which carries no token."""
        if self._mode == "streamed":
            self._booking.count_chunk(len(b": ping\n\n"))

    def completed(self, cached_tokens: int) -> None:
        job, usage = self._job, None
        if self._mode == "whole":
            self._headers()
        if self._usage != "none" and job.call != "count-tokens":
            output_tokens = job.sequences * job.output_tokens if _generates(job) else None
            usage = Usage(
                job.prompt.tokens, output_tokens, cached_tokens if self._usage == "cached" else None
            )
        self._booking.release(complete=True, usage=usage)

    def failed(self, status: int) -> None:
        """The server gave an error: as its status, or as an event if its headers have gone."""
        if not self._booking.lease.status:
            self._booking.respond(status)
        elif self._mode == "streamed":
            self._booking.stream_failed(status)
        self._booking.release(complete=True)

    def cut(self) -> None:
        """The server's connection broke. Envoy answers 503 if it has sent no headers yet."""
        if self._booking.lease.status:
            self.abandoned()
        else:
            self.failed(503)

    def abandoned(self) -> None:
        """The exchange stopped early. Without bodies, that looks like any other end of a response."""
        self._booking.release(complete=self._mode == "hidden" and bool(self._booking.lease.status))

    def _headers(self) -> None:
        self._booking.respond(200)
        if self._mode == "streamed":
            self._booking.stream_began()
        else:
            self._booking.prefilled()
