"""An open-loop client: each request leaves at its time, however many earlier ones are unanswered."""

import asyncio
import errno
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter

import aiohttp
import msgspec

from epp.core.errors import SetupError
from epp.tools.bench.plan import PlannedRequest
from epp.tools.bench.stream import Damaged, Stream
from epp.tools.sim.stats import Sample
from epp.tools.sim.text import STYLES, Prompt
from epp.tools.sim.workloads import PromptWriter

_MAX_OPEN = 20_000
_PROBE_WORDS = 60
_PATH = "/v1/completions"


@dataclass(frozen=True, slots=True)
class Target:
    name: str
    url: str
    """The base URL, without `/v1/completions`."""
    model: str = ""
    simulated: bool = False
    headers: Mapping[str, str] = field(default_factory=dict)
    salt: bytes = b""
    """Opens every prompt, so that what another run left in the servers' caches is of no use."""


@dataclass(slots=True)
class Result:
    stage: int
    sample: Sample
    late: float
    """Seconds by which the request was sent later than planned."""
    error: str | None = None
    reports_cache: bool = False


def _body(target: Target, prompt: Prompt, output_tokens: int) -> bytes:
    return msgspec.json.encode(
        {
            "model": target.model,
            "prompt": (target.salt + prompt.text()).decode(),
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
    )


class Client:
    def __init__(self, target: Target, timeout: float) -> None:
        self._target = target
        self._open = 0
        self._session = aiohttp.ClientSession(
            # Servers commonly close a connection after 5 idle seconds; a request must not race with that.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=timeout),
            headers={"content-type": "application/json", "accept-encoding": "identity", **target.headers},
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> "Client":
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def play(
        self, requests: Sequence[PlannedRequest], start: float, ended: Callable[[Result], None]
    ) -> None:
        """`start` is a reading of `perf_counter`."""

        async def fire(planned: PlannedRequest) -> None:
            ended(await self.send(planned, start + planned.at))

        async with asyncio.TaskGroup() as group:
            for planned in requests:
                # Yielding for an overdue request would cap the rate at one for each turn of the loop.
                if (delay := start + planned.at - perf_counter()) > 0:
                    await asyncio.sleep(delay)
                group.create_task(fire(planned))

    async def send(self, planned: PlannedRequest, due: float) -> Result:
        body = _body(self._target, planned.prompt, planned.output_tokens)
        sample = Sample(0, planned.prompt.tokens, planned.output_tokens)
        stream = Stream(sample, self._target.simulated)
        sample.sent = perf_counter()
        error = await self._exchange(body, stream) if self._open < _MAX_OPEN else "client full"
        return Result(planned.stage, sample, max(0, sample.sent - due), error, stream.reports_cache)

    async def _exchange(self, body: bytes, stream: Stream) -> str | None:
        self._open += 1
        try:
            async with self._post(body) as response:
                if response.status != 200:
                    return f"HTTP {response.status}"
                async for data in response.content.iter_any():
                    stream.feed(data, perf_counter())
            stream.close()
        except Damaged as damage:
            return str(damage)
        except TimeoutError:
            return "timeout"
        except aiohttp.ClientConnectorError as error:
            return "client out of files" if error.errno == errno.EMFILE else "cannot connect"
        except aiohttp.ClientError:
            return "connection lost"
        finally:
            self._open -= 1
        return None

    def _post(self, body: bytes) -> "aiohttp.client._RequestContextManager":
        return self._session.post(self._target.url + _PATH, data=body, allow_redirects=False)

    async def first_model(self) -> str:
        url = f"{self._target.url}/v1/models"
        try:
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status != 200:
                    raise SetupError(f"{url} answered {response.status}; check the URL, or give --model")
                return str((await response.json(content_type=None))["data"][0]["id"])
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _unreachable(url, error) from None
        except (ValueError, LookupError, TypeError):
            raise SetupError(f"{url} lists no model; check the URL, or give --model") from None

    async def probe(self) -> float:
        """Sends one request, which must succeed, and returns the server's tokens for each of our words."""
        writer, prompt = PromptWriter("probe"), Prompt()
        for style in STYLES:
            prompt = writer.write(_PROBE_WORDS, prompt, style)
        url, sample = self._target.url + _PATH, Sample(0, 0, 2)
        stream = Stream(sample, self._target.simulated)
        try:
            async with self._post(_body(self._target, prompt, sample.output_tokens)) as response:
                if response.status != 200:
                    reason = (await response.content.read(300)).decode(errors="replace")
                    raise SetupError(f"{url} answered a trial request with {response.status}: {reason!r}")
                async for data in response.content.iter_any():
                    stream.feed(data, 0)
            stream.close()
        except Damaged as damage:
            needs = "the server must stream, report usage and honour max_tokens with ignore_eos"
            raise SetupError(f"a trial request to {url} failed ({damage}); {needs}") from None
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _unreachable(url, error) from None
        return max(0.1, round(sample.prompt_tokens / prompt.tokens, 1))


def _unreachable(url: str, error: Exception) -> SetupError:
    return SetupError(f"no answer from {url}: {str(error) or 'timed out'}; check the URL and the server")
