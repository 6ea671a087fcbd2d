"""What has gone is freed at once. A steady picker may never run a full collection, so a cycle is a leak."""

import asyncio
import ssl
import time
from contextlib import AsyncExitStack
from random import Random

import pytest

from epp.app.wiring import Components
from epp.cli.flags import parse
from epp.config.resolved import ScrapeSettings
from epp.core.datastore import Datastore
from epp.core.types import Endpoint, Request
from epp.extproc.transport import nghttp2
from epp.extproc.transport.interface import Tls
from epp.extproc.transport.nghttp2.library import PATH_VARIABLE
from epp.extproc.transport.tls import self_signed
from epp.scrape import Scraper
from epp.tools.testbed.fetch import tool
from epp.tools.testbed.wait import eventually, until
from tests.support.garbage import alive
from tests.support.grpc_wire import Client, Served
from tests.support.routing import config_of, route
from tests.support.stack import ModelServer

pytestmark = pytest.mark.usefixtures("no_collections")


def test_a_closed_connection_frees_its_tls_buffers(monkeypatch):
    if not nghttp2.available():
        monkeypatch.setenv(PATH_VARIABLE, str(tool("libnghttp2")))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    pair, before = self_signed(), alive("SSLProtocol")
    with Served(nghttp2.start, tls=Tls(lambda: pair)) as served:
        with Client(served.port, tls=context) as client:
            client.call(b"hello")
            assert alive("SSLProtocol") == before + 1
        until(lambda: alive("SSLProtocol") == before, "the connection to be freed")


async def test_a_departed_endpoint_frees_its_scraper():
    store, before = Datastore(), alive("_Target")
    scraper = Scraper(store, ScrapeSettings(), time.monotonic, Random(0))
    with ModelServer() as server:
        scraping = asyncio.create_task(scraper.run())
        store.set_endpoints([Endpoint("pod", server.host, server.port)])
        await eventually(lambda: scraper.scrapes, "a scrape")
        assert alive("_Target") == before + 1
        store.set_endpoints([])
        await eventually(lambda: alive("_Target") == before, "the target to be freed")
        scraping.cancel()
        await asyncio.wait([scraping])


@pytest.mark.parametrize(
    ("plugins", "state"),
    [
        (["cost-scorer"], "CacheModel"),
        (["prefix-cache-scorer", "no-hit-lru-scorer", "token-load-scorer"], "PrefixIndex"),
    ],
)
async def test_a_replaced_config_frees_its_state_when_its_last_request_ends(tmp_path, plugins, state):
    (path := tmp_path / "c.yaml").write_text(config_of(*plugins))
    before = alive(state)
    components = Components(parse(["--config-file", str(path)], {}), (), lambda: None, AsyncExitStack())
    components.store.set_endpoints([Endpoint("pod", "127.0.0.1", 1)])
    booking = route(components.router, Request(api="chat", prompts=[b"x" * 4096], body_bytes=4096))
    following = asyncio.create_task(components.config.follow(components._prepare_reload))
    path.write_text(config_of("random-picker"))
    await eventually(lambda: components.config.generation == 2, "the reload")
    assert alive(state) == before + 1
    booking.release(complete=True)
    del booking
    assert alive(state) == before
    following.cancel()
