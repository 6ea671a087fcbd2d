"""The demo's sample traffic, and its explanation of each request."""

import asyncio
import json
import textwrap
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from random import Random
from urllib.parse import urlencode

import aiohttp
from rich.console import Console

from epp.admin.text import brief
from epp.core.booking import Booking
from epp.core.decision import Decision
from epp.core.errors import Rejected, SetupError
from epp.core.events import RouterObserver
from epp.core.types import Lease, Outcome, Request
from epp.tools.sim.text import Prompt
from epp.tools.testbed.replies import Json, output_text

MODEL = "demo"
_SAMPLE_HEADER = "x-demo-sample"
_BURST = 12
_CROWD = 12


@dataclass(frozen=True, slots=True)
class _Record:
    request: Request
    reasons: list[str]
    result: Lease | Rejected


class Recorder(RouterObserver):
    """Queues a record of each finished request: the tour's own in `samples`, and the user's in `visitors`."""

    def __init__(self) -> None:
        self.samples: asyncio.Queue[_Record] = asyncio.Queue(_BURST)
        self.visitors: asyncio.Queue[_Record] = asyncio.Queue(100)

    def routed(self, booking: Booking) -> None:
        # Summarise the decision now, because a booking drops it when the response begins.
        booking.request.state[self] = list(brief(booking.decision))

    def finished(self, booking: Booking) -> None:
        self._put(_Record(booking.request, booking.request.state.pop(self), booking.lease))

    def rejected(self, request: Request, error: Rejected, decision: Decision) -> None:
        self._put(_Record(request, list(brief(decision)), error))

    def _put(self, record: _Record) -> None:
        sender = record.request.headers.get(_SAMPLE_HEADER)
        queue = self.samples if sender else self.visitors
        if sender != "crowd" and not queue.full():
            queue.put_nowait(record)


@dataclass(slots=True)
class _Conversation:
    messages: list[Json] = field(default_factory=list)
    sender: str = "tour"
    answering: asyncio.Event = field(default_factory=asyncio.Event)


def _document(key: int, tokens: int) -> str:
    return Prompt().then([(key, 4.0, tokens)]).text().decode()


class Tour:
    """Sends the sample conversations, and prints where each request went and why."""

    def __init__(
        self, url: str, page: str, names: Sequence[str], recorder: Recorder, console: Console
    ) -> None:
        """`url` is Envoy's, `page` is the status page's, and `names` are the names of the servers."""
        self._page = page
        self._url = f"{url}/v1/chat/completions"
        self._names = names
        self._recorder = recorder
        self._console = console

    async def samples(self) -> None:
        ana, ben = _Conversation(), _Conversation()
        async with aiohttp.ClientSession() as http:

            async def ben_interrupts() -> None:
                await ana.answering.wait()
                await self._say(http, ben, f"Log:{_document(2, 3000)} What went wrong?", 8)

            opening = self._say(http, ana, f"Contract:{_document(1, 4000)} Summarise it.", 40)
            await asyncio.gather(opening, ben_interrupts())
            await self._tell(
                "1. Ana pastes a long contract", "2. Ben pastes a log while Ana is being answered"
            )
            await self._say(http, ana, "When can I cancel?", 8)
            await self._tell("3. Ana asks a follow-up")
            await self._say(http, ben, "How do I fix it?", 8)
            await self._tell("4. Ben asks a follow-up")
            crowd = (self._say(http, _Conversation(), _document(10 + i, 200), 16) for i in range(_BURST))
            await asyncio.gather(*crowd)
        results = [record.result for record in await self._next(_BURST)]
        shares = Counter(r.endpoint.name for r in results if isinstance(r, Lease))
        self._console.print(f"5. {_BURST} new people ask at the same moment", style="bold")
        self._lines(", ".join(f"{name} took {shares[name]}" for name in self._names) + ".")
        await self._show_kv_events()

    async def _show_kv_events(self) -> None:
        async with aiohttp.ClientSession() as http, http.get(f"{self._page}api/pool") as response:
            feeds = {e["name"]: e["kv_events"] for e in (await response.json())["endpoints"]}
        # A config whose plugins read no events subscribes to none.
        if counts := [f"{feed['messages']} from {name}" for name, feed in feeds.items() if feed]:
            self._console.print("The servers publish what they cache and evict, as KV events", style="bold")
            self._lines(f"Messages that the picker has read: {', '.join(counts)}.")

    def invite(self) -> None:
        body = json.dumps({"model": MODEL, "messages": [{"role": "user", "content": "Hello!"}]})
        self._console.print("Try it from another terminal, and see the decision here:\n", style="bold")
        self._console.print(f"  curl {self._url} \\\n    -H 'content-type: application/json' \\")
        self._console.print(f"    -d '{body}'\n")

    async def follow(self) -> None:
        """Explains other clients' requests, for ever."""
        while True:
            record = await self._recorder.visitors.get()
            self._show(f"Your request to {ascii(record.request.path)[1:-1][:50]}", record)
            self._console.print(f"   {self._page}#{urlencode({'id': record.request.id})}\n")

    async def crowd(self) -> None:
        """Simulates people who chat with one of eight assistants, for ever, so that the status page has traffic."""
        rng = Random(0)

        async def person(http: aiohttp.ClientSession) -> None:
            while True:
                chat = _Conversation(
                    [{"role": "system", "content": _document(100 + rng.randrange(8), 1500)}], "crowd"
                )
                for _ in range(rng.randint(2, 6)):
                    await asyncio.sleep(rng.uniform(0.2, 3))
                    text = _document(rng.getrandbits(40), rng.choice((30, 100, 400, 2000)))
                    # A user's config may well refuse some, and the page shows that.
                    with suppress(SetupError):
                        await self._say(http, chat, text, rng.randint(30, 150))

        async with aiohttp.ClientSession() as http:
            await asyncio.gather(*(person(http) for _ in range(_CROWD)))

    async def _say(self, http: aiohttp.ClientSession, chat: _Conversation, text: str, tokens: int) -> None:
        chat.messages.append({"role": "user", "content": text})
        body = {"model": MODEL, "messages": chat.messages, "max_tokens": tokens, "stream": True}
        body["stream_options"] = {"include_usage": True}
        answer = ""
        try:
            async with http.post(self._url, json=body, headers={_SAMPLE_HEADER: chat.sender}) as response:
                if response.status != 200:
                    raise SetupError(
                        f"a sample request got status {response.status}: {await response.text()}"
                    )
                async for line in response.content:
                    chat.answering.set()
                    if line.startswith(b"data: {"):
                        answer += "".join(c["delta"]["content"] for c in json.loads(line[6:])["choices"])
        except (aiohttp.ClientError, TimeoutError) as error:
            raise SetupError(f"a sample request failed: {error!r}") from None
        if answer != output_text(tokens):
            raise SetupError(f"a sample's answer was damaged on its way: {answer!r}")
        chat.messages.append({"role": "assistant", "content": answer})

    async def _next(self, count: int) -> list[_Record]:
        records = [await self._recorder.samples.get() for _ in range(count)]
        return sorted(records, key=lambda record: record.request.arrived)

    async def _tell(self, *titles: str) -> None:
        for title, record in zip(titles, await self._next(len(titles)), strict=True):
            self._show(title, record)

    def _show(self, title: str, record: _Record) -> None:
        result = record.result
        if isinstance(result, Rejected):
            where, ending = "refused", f"The picker answered {result.code.status}: {ascii(str(result))[1:-1]}"
        else:
            where, ending = result.endpoint.name, _outcome(result)
        self._console.print(f"{title} -> {where}", style="bold")
        self._lines(*record.reasons, ending)

    def _lines(self, *lines: str) -> None:
        for line in lines:
            text = textwrap.fill(line, 79, initial_indent="   ", subsequent_indent="     ")
            self._console.print(text, style="cyan" if line.startswith("Why") else None)
        self._console.print()


def _outcome(lease: Lease) -> str:
    usage = lease.usage
    if lease.outcome is Outcome.ABORTED:
        return "The client left before the end."
    if usage.prompt_tokens is None:
        return f"The server answered {lease.status}."
    text = f"The server had {usage.cached_tokens or 0:,} of {usage.prompt_tokens:,} prompt tokens cached"
    if lease.first_token_at is not None:
        text += f"; first token in {(lease.first_token_at - lease.started) * 1000:,.0f} ms"
    return text + "."
