"""The scrape loop against real sockets. Pacing runs on a loop whose clock skips every idle wait."""

import asyncio
import logging
import selectors
import ssl
from contextlib import asynccontextmanager, suppress
from datetime import datetime
from ipaddress import ip_address
from itertools import pairwise
from random import Random

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from epp.config import build_router
from epp.config.resolved import ScrapeSettings
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.types import Endpoint, Request
from epp.scrape import Scraper, scraper
from epp.scrape.client import ScrapeError
from epp.tools.testbed.wait import eventually
from tests.support.stack import free_port

PAGE = b"vllm:num_requests_waiting 0\nvllm:num_requests_running 0\nvllm:kv_cache_usage_perc 0.5\n"
BUSY = PAGE.replace(b"running 0", b"running 3")


@asynccontextmanager
async def scraping(endpoints, settings=None, **options):
    store = Datastore()
    store.set_endpoints(endpoints)
    it = Scraper(store, settings or ScrapeSettings(), asyncio.get_running_loop().time, Random(0), **options)
    task = asyncio.create_task(it.run())
    try:
        yield it, store
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task
        assert it not in store.events.own


class SkippingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        self.now += timeout
        return []


class Pod:
    """Stands in for `Client`. Notes when it was asked."""

    def __init__(self, number):
        self.endpoint = Endpoint(f"p{number}", "127.0.0.1", number)
        self.page, self.delay, self.asked, self.open, self.closed = PAGE, 0.001, [], False, False

    async def get(self, path):
        assert not self.open
        self.open = True
        self.asked.append(asyncio.get_running_loop().time())
        await asyncio.sleep(self.delay)
        self.open = False
        if self.page is None:
            raise ScrapeError("no answer")
        return 200, self.page

    async def close(self):
        self.closed = True

    def gaps(self, since=0):
        return [b - a for a, b in pairwise(self.asked) if a >= since]


@pytest.fixture
def simulate(monkeypatch):
    def run(count, story):
        pods = [Pod(number) for number in range(count)]
        monkeypatch.setattr(scraper, "Client", lambda host, port, *_: pods[port])
        selector = SkippingSelector()
        loop = asyncio.SelectorEventLoop(selector)
        loop.time = lambda: selector.now

        async def main():
            async with scraping([pod.endpoint for pod in pods]) as (it, store):
                await story(it, store, pods, loop.time)

        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(main())
        assert all(pod.closed for pod in pods)

    return run


def test_idle_pods_are_scraped_at_once_and_then_each_second_out_of_step(simulate):
    async def story(it, store, pods, now):
        await asyncio.sleep(10)
        assert all(pod.asked[0] < 0.11 and pod.endpoint.metrics.interval == 1 for pod in pods)
        gaps = [gap for pod in pods for gap in pod.gaps(since=0.2)]
        assert 0.75 < min(gaps) < 0.95 < 1.05 < max(gaps) < 1.25
        assert 20 < sum(2.25 <= at < 2.75 for pod in pods for at in pod.asked) < 80

    simulate(100, story)


def test_a_booking_or_other_clients_load_brings_the_busy_pace(simulate):
    async def story(it, store, pods, now):
        ours, theirs, idle = pods
        theirs.page = BUSY
        await asyncio.sleep(5)
        ours.endpoint.inflight = 1
        it.wake(ours.endpoint)
        await asyncio.sleep(0.06)
        assert ours.endpoint.metrics.at > 5
        await asyncio.sleep(1)
        assert max(ours.gaps(since=5) + theirs.gaps(since=1)) < 0.06
        assert [pod.endpoint.metrics.interval for pod in pods] == [0.05, 0.05, 1]
        assert len(idle.asked) < 10
        ours.endpoint.inflight = 0
        await asyncio.sleep(3)
        assert min(ours.gaps(since=6.2)) > 0.75

    simulate(3, story)


def test_the_scraper_hears_of_a_routed_request_from_the_router(simulate):
    async def story(it, store, pods, now):
        router = build_router(store, now, Random(0)).router
        await asyncio.sleep(5)
        booking = router.submit(Request(api="chat", prompts=[b"x"], body_bytes=1), lambda result: None)
        await asyncio.sleep(0.06)
        chosen = booking.lease.endpoint
        assert (chosen.metrics.at > 5, chosen.metrics.interval) == (True, 0.05)

    simulate(3, story)


@pytest.mark.parametrize(
    ("count", "page"), [(100, BUSY), (100, PAGE), (1000, PAGE)], ids=["busy", "brief", "big"]
)
def test_the_pool_keeps_to_its_budget_and_stays_fresh(simulate, count, page):
    async def story(it, store, pods, now):
        for pod in pods:
            pod.page = page
        await asyncio.sleep(12)
        before, rng = it.scrapes, Random(1)
        for _ in range(1000):
            for pod in rng.sample(pods[:100], 20):
                it.wake(pod.endpoint)
            await asyncio.sleep(0.01)
        assert 100 < (it.scrapes - before) / 10 < 170
        assert all(pod.endpoint.metrics.fresh(now(), 0.2) for pod in pods)

    simulate(count, story)


def test_a_hung_pod_delays_no_other_goes_stale_and_comes_back(simulate, caplog):
    caplog.set_level(logging.INFO, "epp")

    async def story(it, store, pods, now):
        sick, well = pods
        sick.page = well.page = BUSY
        well.endpoint.inflight = 3
        await asyncio.sleep(1)
        sick.page, sick.delay = None, 5
        await asyncio.sleep(12)
        sick.delay = 0
        for _ in range(300):
            it.wake(sick.endpoint)
            await asyncio.sleep(0.1)
        assert max(well.gaps()) < 0.06
        assert all(2.5 < gap < 3.5 for gap in sick.gaps(since=25))
        assert (sick.endpoint.metrics.running, sick.endpoint.metrics.fresh(now(), 2)) == (3, False)
        assert (it.last_error(sick.endpoint), it.last_error(well.endpoint)) == ("no answer", None)
        assert 10 < it.errors < 20
        sick.page = PAGE
        await asyncio.sleep(3.5)
        assert sick.endpoint.metrics.fresh(now(), 2)
        assert it.last_error(sick.endpoint) is None

    simulate(2, story)
    assert caplog.messages == ["cannot scrape", "scraping works again"]


def test_slow_is_not_dead(simulate):
    async def story(it, store, pods, now):
        (pod,) = pods
        pod.page, pod.delay = BUSY, 3
        await asyncio.sleep(3.1)
        for _ in range(300):
            assert pod.endpoint.metrics.fresh(now(), 0.2)
            await asyncio.sleep(0.1)
        assert min(pod.gaps(since=1)) > 5

    simulate(1, story)


def test_pods_come_and_go(simulate):
    async def story(it, store, pods, now):
        (pod,) = pods
        await asyncio.sleep(2)
        store.set_endpoints([])
        it.wake(pod.endpoint)
        await asyncio.sleep(5)
        assert pod.closed
        assert pod.asked[-1] < 2
        pod.page = b"llamacpp:requests_processing 1"
        store.set_endpoints([newcomer := Endpoint("p0", "127.0.0.1", 0, uid="new")])
        await asyncio.sleep(0.01)
        assert (newcomer.metrics.engine, pod.endpoint.metrics.engine) == ("llama.cpp", "vllm")

    simulate(1, story)


def test_absent_series_are_reported_once_and_a_changed_engine_is_noticed(simulate, caplog):
    async def story(it, store, pods, now):
        (pod,) = pods
        pod.page = b"vllm:num_requests_waiting 0\nvllm:num_requests_running 0\n"
        await asyncio.sleep(130)
        assert pod.endpoint.metrics.kv_usage is None
        pod.page += b"vllm:gpu_cache_usage_perc 0.5"
        await asyncio.sleep(62)
        assert pod.endpoint.metrics.kv_usage == 0.5
        pod.page = b"llamacpp:requests_processing 0\nllamacpp:requests_deferred 0"
        await asyncio.sleep(1.5)
        assert (pod.endpoint.metrics.engine, it.errors) == ("llama.cpp", 0)

    simulate(1, story)
    assert [record.series for record in caplog.records] == [["vllm:kv_cache_usage_perc"]]


def test_a_load_that_never_moves_is_taken_for_none_until_the_next_request(simulate):
    async def story(it, store, pods, now):
        def running():
            return [pod.endpoint.metrics.running for pod in pods]

        frozen, ours, theirs = pods
        frozen.page = ours.page = BUSY
        ours.endpoint.inflight = 1
        for second in range(14):
            theirs.page = BUSY.replace(b"0.5", b"0.%d" % second)
            await asyncio.sleep(1)
            assert second in (9, 10) or running() == [3 * (second < 9), 3, 3]
        assert (running(), frozen.endpoint.metrics.kv_usage) == ([0, 3, 3], 0)
        it.wake(frozen.endpoint)
        await asyncio.sleep(1)
        assert running() == [3, 3, 3]
        ours.endpoint.inflight = 3
        await asyncio.sleep(1)
        ours.endpoint.inflight = 0
        await asyncio.sleep(2.2)
        assert running() == [3, 0, 3]

    simulate(3, story)


@pytest.mark.parametrize(
    "page",
    [
        BUSY + b"vllm:generation_tokens_total %d\n",
        b"llamacpp:requests_processing 3\nllamacpp:n_decode_total %d\n",
    ],
    ids=["tokens are made", "no KV gauge"],
)
def test_a_steady_load_is_not_taken_for_a_frozen_one(simulate, page):
    async def story(it, store, pods, now):
        for second in range(30):
            pods[0].page = page % second
            await asyncio.sleep(1)
            assert pods[0].endpoint.metrics.running == 3

    simulate(1, story)


@pytest.mark.parametrize(
    ("series", "values", "resets"),
    [
        (b'vllm:engine_sleep_state{sleep_state="awake"}', [1, 0, 0, 1, 0], [0, 1, 1, 1, 2]),
        (b"process_start_time_seconds", [100, 100, None, 100, 200, 200], [0, 0, 0, 0, 1, 1]),
        (b"vllm:generation_tokens_total", [5, 9, None, 9, 0, 0, 3, None, 1], [0, 0, 0, 0, 1, 1, 1, 1, 2]),
        (b"vllm:prefix_cache_hits_total 0\nvllm:prefix_cache_queries_total", [5, 9, 2, 2], [0, 0, 1, 1]),
    ],
    ids=["sleep", "start time", "output counter", "prompt counter"],
)
def test_each_restart_and_each_sleep_is_one_cache_reset(simulate, series, values, resets):
    async def story(it, store, pods, now):
        seen = []
        for value in values:
            pods[0].page = PAGE if value is None else PAGE + b"%b %d\n" % (series, value)
            await asyncio.sleep(2)
            seen.append(pods[0].endpoint.metrics.cache_resets)
        assert seen == resets

    simulate(1, story)


def test_a_page_with_no_known_series_is_told_from_a_pod_that_does_not_answer(simulate):
    async def story(it, store, pods, now):
        (pod,) = pods
        for page, blank in (b"", True), (None, False), (b"other 1", True), (PAGE, False):
            pod.page = page
            await asyncio.sleep(4)
            assert pod.endpoint.blank is blank

    simulate(1, story)


@asynccontextmanager
async def web_server(pages, ssl_context=None):
    """Serves `pages`, a dict of paths and functions. Yields an endpoint and the requests that it got."""
    seen = []

    async def handle(request):
        seen.append((request.path, request.transport))
        return pages.get(request.path, lambda: web.Response(status=404))()

    runner = web.ServerRunner(web.Server(handle))
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=ssl_context).start()
    try:
        yield Endpoint("pod", *runner.addresses[0]), seen
    finally:
        await runner.cleanup()


async def test_trtllm_serve_is_found_on_its_own_path_over_one_connection(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")

    def chunked():
        response = web.Response(text="trtllm_num_requests_running 2\n")
        response.enable_chunked_encoding()
        return response

    pages = {"/metrics": lambda: web.json_response([]), "/prometheus/metrics": chunked}
    async with web_server(pages) as (endpoint, seen), scraping([endpoint]) as (it, _):
        await eventually(lambda: it.scrapes >= 3)
    assert (endpoint.metrics.engine, endpoint.metrics.running) == ("trtllm-serve", 2)
    assert [path for path, _ in seen[:4]] == ["/metrics", *["/prometheus/metrics"] * 3]
    assert len({transport for _, transport in seen}) == 1


async def test_redirects_are_not_followed_and_the_metrics_port_is_used():
    pages = {"/a b": lambda: web.Response(status=307, headers={"location": "/c"})}
    async with web_server(pages) as (server, seen):
        endpoint = Endpoint("pod", "127.0.0.1", free_port())
        async with scraping([endpoint], ScrapeSettings(path="a b", port=server.port)) as (it, _):
            error = await eventually(lambda: it.last_error(endpoint))
    assert error == "a b answered 307 (redirects are not followed)"
    assert {path for path, _ in seen} == {"/a b"}


async def test_the_api_key_goes_only_to_a_page_that_asks_for_it():
    keys = {"/open": [], "/closed": []}

    async def handle(request):
        keys[request.path].append(key := request.headers.get("authorization"))
        return web.Response(body=PAGE, status=200 if request.path == "/open" or key == "Bearer k" else 401)

    async with RawTestServer(handle, host="127.0.0.1") as server:
        for path in keys:
            endpoint = Endpoint("pod", "127.0.0.1", server.port)
            async with scraping([endpoint], ScrapeSettings(path=path), api_key="k"):
                await eventually(lambda endpoint=endpoint: endpoint.metrics.engine)
    assert (set(keys["/open"]), keys["/closed"][:2]) == ({None}, [None, "Bearer k"])


async def test_a_closed_port_is_named():
    endpoint = Endpoint("pod", "127.0.0.1", free_port())
    async with scraping([endpoint]) as (it, _):
        assert "cannot connect" in await eventually(lambda: it.last_error(endpoint))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A certificate for 127.0.0.1 that is its own issuer, and its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=pod")
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, datetime(2020, 1, 1), datetime(2120, 1, 1)
    )
    builder = builder.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), False
    )
    directory = tmp_path_factory.mktemp("pair")
    (directory / "tls.crt").write_bytes(builder.sign(key, SHA256()).public_bytes(Encoding.PEM))
    (directory / "tls.key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return directory / "tls.crt", directory / "tls.key"


@pytest.mark.parametrize("case", ["unverified", "verified", "unknown issuer", "no client certificate"])
async def test_https(pair, case):
    cert, key = pair
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cert, key)
    context.load_verify_locations(cert)
    context.verify_mode = ssl.CERT_REQUIRED
    settings = ScrapeSettings(
        scheme="https",
        insecure_skip_verify=case == "unverified",
        ca_cert=None if case in ("unverified", "unknown issuer") else cert,
        **({} if case == "no client certificate" else {"client_cert": cert, "client_key": key}),
    )
    pages = {"/metrics": lambda: web.Response(body=PAGE)}
    async with web_server(pages, context) as (endpoint, _), scraping([endpoint], settings) as (it, _):
        await eventually(lambda: it.scrapes)
        assert endpoint.metrics.kv_usage == (0.5 if case.endswith("verified") else None)
        assert ("CERTIFICATE_VERIFY_FAILED" in str(it.last_error(endpoint))) == (case == "unknown issuer")


def test_bad_certificate_files_stop_start_up(pair, tmp_path):
    cert, key = pair
    for files, message in (
        ({"ca_cert": tmp_path / "absent.crt"}, r"absent\.crt \(No such file.*caCertPath"),
        ({"ca_cert": key}, "caCertPath must name a PEM certificate"),
        ({"client_cert": cert}, "no key file.*clientKeyPath"),
        ({"client_key": key}, "has no certificate"),
        ({"client_cert": key, "client_key": cert}, "clientCertPath"),
    ):
        with pytest.raises(SetupError, match=message):
            Scraper(Datastore(), ScrapeSettings(scheme="https", **files), lambda: 0, Random(0))
