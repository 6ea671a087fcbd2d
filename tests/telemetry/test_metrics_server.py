import asyncio
import socket

import httpx
import pytest

from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.types import Endpoint
from epp.telemetry.metrics import Telemetry
from epp.telemetry.server import TokenChecker, serve_metrics
from epp.tools.testbed.wait import eventually
from tests.support.stack import Samples


class Reviewer:
    """A token's first word is its verdict."""

    def __init__(self):
        self.now, self.asked, self.down, self.answering = 0, [], False, asyncio.Event()
        self.answering.set()
        self.checker = TokenChecker(self, lambda: self.now)

    async def __call__(self, token):
        self.asked.append(token)
        await self.answering.wait()
        if self.down:
            raise ConnectionError(f"could not review {token}")
        return int(token.split("-")[0])

    def check(self, token):
        return self.checker.check(f"Bearer {token}")


@pytest.mark.parametrize(
    "header", ["", "Bearer", "Bearer  ", "Basic 200", "200", "Bearer 200-\udcff"], ids=range(6)
)
async def test_a_header_with_no_token_costs_no_review(header):
    reviewer = Reviewer()
    assert await reviewer.checker.check(header) == 401
    assert not reviewer.asked


async def test_verdicts_are_kept_briefly_and_never_past_their_time(caplog):
    reviewer = Reviewer()
    for reviewer.now in (0, 4, 6):
        assert [await reviewer.check(token) for token in ("200-secret", "401", "403")] == [200, 401, 403]
    assert reviewer.asked == ["200-secret", "401", "403", "401", "403"]
    reviewer.now, reviewer.down = 61, True
    assert await reviewer.check("200-secret") == 503
    assert caplog.records[0].error == "could not review <token>"
    reviewer.down = False
    assert await reviewer.check("200-secret") == 200
    assert await reviewer.check("204") == 503


async def test_a_flood_of_tokens_is_bounded_and_does_not_lock_prometheus_out():
    reviewer = Reviewer()
    await reviewer.check("200")
    for i in range(1000):
        await reviewer.check(f"401-{i}")
    reviewer.asked.clear()
    assert [await reviewer.check(token) for token in ("200", "401-999", "401-0")] == [200, 401, 401]
    assert reviewer.asked == ["401-0"]

    reviewer.now, reviewer.asked = 100, []
    reviewer.answering.clear()
    checks = asyncio.gather(*map(reviewer.check, [*(f"401-new{i}" for i in range(50)), "200", "200"]))
    await eventually(lambda: "200" in reviewer.asked)
    reviewer.answering.set()
    assert await checks == [401] * 8 + [503] * 42 + [200] * 2
    assert len(reviewer.asked) == 9


@pytest.fixture
def telemetry():
    store = Datastore("pool")
    store.set_endpoints(Endpoint(f"p{i}", "127.0.0.1", i) for i in range(3000))
    return Telemetry(store, lambda: 0, schemes=["gie"], staleness=2)


async def test_the_page_over_http(telemetry):
    server = await serve_metrics(telemetry, "127.0.0.1", 0, Reviewer())
    async with httpx.AsyncClient(
        base_url=f"http://127.0.0.1:{server.port}", trust_env=False, verify=False
    ) as client:
        missing = await client.get("/metrics")
        denied = await client.get("/metrics", headers={"authorization": "Bearer 403"})
        allowed = await client.get("/metrics", headers={"authorization": "bearer 200"})
        assert (await client.get("/debug/pprof/")).status_code == 404
    await server.close()
    assert (missing.status_code, missing.headers["www-authenticate"], denied.status_code) == (
        401,
        "Bearer",
        403,
    )
    assert "epp_" not in missing.text + denied.text
    assert allowed.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert len(Samples(allowed.text).find("epp_endpoint_inflight_requests")) == 3000


async def test_a_port_in_use_names_the_flag(telemetry):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(SetupError, match="--metrics-port"):
        await serve_metrics(telemetry, *taken.getsockname(), None)
