"""The status page in headless Chromium."""

import re
from types import SimpleNamespace

import pytest

from epp.core.errors import Code, Rejected
from epp.core.model_rules import Rule
from epp.core.types import Endpoint
from tests.support.admin import ONE_AT_A_TIME, Rig
from tests.support.browser import Browser
from tests.support.routing import route, submit

MARKUP = '<img src=x onerror="document.title=1">&amp;'
QUEUEING = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
plugins:
- {type: queue-scorer, name: '<b>queue</b>'}
- {type: decode-filter, name: '<b>role</b>'}
- {type: concurrency-detector, parameters: {maxConcurrency: 1}}
schedulingProfiles:
- {name: default, plugins: [{pluginRef: '<b>role</b>'}, {pluginRef: '<b>queue</b>', weight: 3}]}
flowControl: {saturationDetector: {pluginRef: concurrency-detector}}
"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("chromium")) as browser:
        yield browser


def contrast(first, second):
    """As WCAG defines it, of two `rgb(...)` colours."""

    def luminance(colour):
        parts = [int(part) / 255 for part in re.findall(r"\d+", colour)]
        linear = [c / 12.92 if c <= 0.04045 else ((c + 0.055) / 1.055) ** 2.4 for c in parts]
        return 0.2126 * linear[0] + 0.7152 * linear[1] + 0.0722 * linear[2] + 0.05

    return max(luminance(first), luminance(second)) / min(luminance(first), luminance(second))


async def test_it_is_live_and_a_decision_opens_into_bars(browser):
    rig = Rig()
    rig.store.models.set_inference_models([Rule("split", "chat", [("v1", 3), ("v2", 1)])])
    rig.endpoints[0].models = {"v1": {}}
    async with rig.serving() as url, browser.page(url) as page:
        await page.shows("#decisions", "No requests yet")
        assert await page.each("#models tbody td:nth-child(n+2):nth-child(-n+4)") == [
            *("v1", "on 1", "75%"),
            *("v2", "not served", "25%"),
        ]
        home = rig.send("first").lease.endpoint
        rig.send("second", cached=992)
        rig.scraped(home, waiting=7, kv_usage=0.42)
        await page.shows("#endpoints tbody tr", "42%")
        await page.shows("#decisions a", "second")

        await page.click("#decisions tbody td")
        await page.shows("#decision .reason", f"Why {home.name}: beats")
        found = rig.latest()
        predicted = (
            f"{found['ttft_seconds']['predicted'] * 1000:.0f} ms",
            f"{found['cached_tokens']['predicted']:,.0f}",
        )
        assert await page.each(".forecast b") == [predicted[0], "250 ms", predicted[1], "992"]
        candidates = found["profiles"][0]["candidates"]
        assert await page.each(".framed td.code") == [c["address"] for c in candidates]
        bars = dict(
            await page.each(".framed tr:last-child .stack i", "[e.title.split(':')[0], e.offsetWidth]")
        )
        for term in ("prefill", "lost_hit"):
            share = candidates[-1]["terms"][term] / candidates[-1]["cost_seconds"]
            assert bars[term] / sum(bars.values()) == pytest.approx(share, abs=0.02)

        await page.click("#close")
        await page.wait("html", lambda hashes: hashes == [""], "location.hash")
        await page.type("#lookup input", "never")
        await page.shows("#decision", "no such x-request-id")
        # The browser's own date picker has an icon in a data URL.
        assert [found for found in page.urls if not found.startswith((f"{url}/", "data:"))] == []


async def test_names_stay_text_and_every_trouble_is_shown(browser):
    rig = Rig([MARKUP, "<script>", "c"], QUEUEING)
    first, second, third = rig.endpoints
    rig.store.name = rig.config.source = rig.config.error = rig.scrape_errors[second] = MARKUP
    rig.discovery_error = MARKUP
    trial = {"source": MARKUP, "error": MARKUP, "plugin_faults": 0}
    rig.trials = {
        "shadow": trial | {"sample": 1, "results": {"same": 3, "different": 1}, "ttft_seconds": {}},
        "canary": trial
        | {"share": 0.1, "outcomes": {"main": {"completed": 9}, "canary": {"completed": 1, "failed": 1}}}
        | {"ttft_seconds": {"main": 0.1, "canary": 0.2}, "duration_seconds": {}},
    }
    rig.store.models.set_rewrites([Rule(MARKUP, "<i>m</i>", [("<u>t</u>", None)])])
    rig.watches = [SimpleNamespace(kind=MARKUP, group="", state="failing", detail=MARKUP, last_contact=1)]
    first.labels, first.models, third.labels = (
        {MARKUP: MARKUP},
        {"<u>t</u>": {}},
        {"llm-d.ai/role": "prefill"},
    )
    second.metrics.at = -1e9
    rig.sharing = {"state": "alone", "store": MARKUP, "error": MARKUP, "peers": 0, "lag_seconds": None}
    rig.router.refused(rig.request("refused"), Rejected(Code.BAD_REQUEST, MARKUP))
    rig.send(MARKUP, model="<i>m</i>", path=MARKUP, served="<s>:1")
    for _ in range(70):
        rig.now += 0.5
        rig.scraped(first, running=1)
    async with rig.serving() as url, browser.page(url) as page:
        await page.shows("#banners", "going round the picker")
        banners = "\n".join(await page.each("#banners .banner"))
        for config in ("config", "shadow config", "canary config"):
            assert f"new {config} was refused, and the old one is in force. {MARKUP}" in banners
        assert f"the last good one is in force. {MARKUP}" in banners
        assert "picked another\t1\t25%" in await page.each("#shadow tr")
        assert {"Errors\t0%\t50%", "Mean first token\t100 ms\t200 ms"} < set(await page.each("#canary tr"))
        assert f"own requests and scrapes. {MARKUP}" in banners
        assert "<s>:1 (not in the pool)" in banners
        assert f"not answering about {MARKUP}" in banners
        assert await page.each("h1") == [f"default / {MARKUP}"]
        assert await page.each("#endpoints .why") == [MARKUP]

        await page.click("#decisions a")
        await page.shows("#decision", "ruled out by <b>role</b>")
        assert await page.each("#decision > p") == [MARKUP]
        assert await page.each(".breakdown td:first-child") == ["<b>queue</b> \u00d73"]
        assert "<i>m</i> \u2192 <u>t</u>" in (await page.each("#decision dl"))[0]
        await page.js("location.hash = 'id=refused'")
        await page.shows("#decision .banner", MARKUP)

        for _ in range(3):
            rig.send(to=[first], status=500)
        for _ in range(5):
            submit(rig.router, rig.request(fairness_id=MARKUP), lambda _: None)
        await page.shows("#queues", "The oldest has waited")
        assert (await page.each("#queues td"))[1].startswith(f"{len(rig.router.flow.waiting)} of")
        await page.shows("#endpoints .pill", "failing")
        await page.wait("#waiting a")
        assert await page.each("body :is(img, script, u, s)", "e.getAttribute('src')") == ["icon.svg"]
        assert MARKUP in await page.each("#tenants button")
        assert MARKUP in await page.each("#waiting td span", "e.title")


async def test_it_says_whose_kv_events_were_missed(browser):
    rig, detail = Rig(), "the engine restarted"
    rig.kv_events[rig.endpoints[0]] = {"state": "live", "detail": None, "age_seconds": 2}
    rig.kv_events[rig.endpoints[1]] = {"state": "fallback", "detail": detail, "age_seconds": None}
    async with rig.serving() as url, browser.page(url) as page:
        await page.shows(".banner", f"the cache is estimated on 1 endpoint. b: {detail}.")
        assert await page.each("#endpoints .pill") == ["cache estimated", "ok", "ok"]
        assert {"live", "fallback"} < set(await page.each("#sources .pill"))


async def test_1000_endpoints_can_be_searched_sorted_and_read_in_light_and_dark(browser):
    rig = Rig(f"vllm-qwen3-32b-decode-{i}-worker-of-a-very-long-group-0" for i in range(1000))
    rig.endpoints[1].labels, rig.endpoints[10].labels = {"rack": "r1"}, {"rack": "r10"}
    rig.scraped(rig.endpoints[321], waiting=9)
    rig.endpoints[777].metrics.at, rig.scrape_errors[rig.endpoints[777]] = -1e9, "cannot connect"
    rig.send()
    async with rig.serving() as url, browser.page(url, width=1280) as page:

        async def listed():
            return [int(name.split("-")[4]) for name in await page.each("#endpoints td .name", "e.title")]

        await page.wait("#map i", lambda squares: len(squares) == 1000, "0")
        assert await page.each("html, #endpoints", "e.scrollWidth <= e.clientWidth") == [True, True]
        assert await listed() == [777, *range(99)]
        assert len(set(await page.each("#endpoints td .name"))) == 100
        await page.click("#endpoint-pages button:last-child")
        assert await listed() == [*range(99, 199)]

        grounds = set()
        for scheme in ("light", "dark"):
            await page.use_scheme(scheme)
            (ground,) = set(await page.each("section", "getComputedStyle(e).backgroundColor"))
            inks = set(
                await page.each("section :is(td, th, a, small, .pill, .warn)", "getComputedStyle(e).color")
            )
            assert len(inks) >= 5
            assert min(contrast(ink, ground) for ink in inks) >= 4.5
            grounds.add(ground)
        assert contrast(*grounds) > 10

        for text, found in {"no metrics": [777], "rack=r1": [1], "127.1.0.2": [1], "rack=": [1, 10]}.items():
            await page.type("#filter", text)
            assert await listed() == found
        await page.js("document.querySelectorAll('#map i')[400].click()")
        assert await listed() == [400]

        await page.type("#filter", "decode-32")
        await page.click("[data-sort=Waiting]")
        await page.reload()
        assert await listed() == [321, 32, 320, *range(322, 330)]
        assert await page.each("#filter", "e.value") == ["decode-32"]

        await page.click("#decisions a")
        scored = len(await page.wait(".framed .stack"))
        assert scored < 20
        await page.shows("#decision", f"{scored} were scored, and {1000 - scored} were not")


async def test_failures_that_eject_nobody_are_shown_and_can_all_be_reached(browser):
    rig = Rig()
    rig.store.models.set_inference_models(
        [Rule("split", "chat", [("v1", 1)]), Rule("old", "sql", [("gone", 1)])]
    )
    for endpoint in rig.endpoints:
        endpoint.models = {"v1": {}}
    rig.send(model="sql", status=404)
    await rig.view.end_step()
    for i in range(72):
        model, tenant = ("v1", "acme") if i % 4 else ("chat", "other")
        rig.send(f"r{i}", model=model, fairness_id=tenant, status=400, to=[rig.endpoints[i % 3]])
    await rig.view.end_step()
    async with rig.serving() as url, browser.page(url, width=400) as page:

        async def lists(numbers):
            await page.wait("#decisions a", lambda ids: ids[: len(numbers) + 1] == [f"r{i}" for i in numbers])

        await page.shows("#banners", "100% of requests failed in the last minute. Of 73, 73 got a 4xx.")
        await page.shows("#banners", "Failing: 3 of 3 endpoints. a (status 400)")
        await page.shows("#banners", "no pod serves a rule's target. old sends sql to gone.")
        assert (await page.each(".tile b"))[:3:2] == ["0", "100%"]
        # The picker keeps the chart: the first step had three healthy endpoints, and the second none.
        assert re.fullmatch(
            r"M[\d.]+,0.00h0L100.00,30.00", (await page.each("path", "e.getAttribute('d')"))[0]
        )
        assert await page.each("#models tbody :is(td:first-child, td:last-child)") == [
            *("chat", "25%", "sql", "1%", "v1", "74%")
        ]
        assert await page.each("html", "e.scrollWidth <= e.clientWidth") == [True]

        await lists(range(71, 21, -1))
        assert re.fullmatch(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", (await page.each("#decisions td"))[0])
        assert (await page.each("#decisions th"))[0].startswith("Time (UTC")
        await page.click("#decision-pages button:last-child")
        await page.shows("#decision-pages", "23 of 73")
        await page.click("#tenants tr:nth-child(2) button")
        await lists(range(68, -1, -4))
        await page.click("#endpoints td button")
        await page.reload()
        await lists(range(60, -1, -12))
        await page.each(
            "[name=until]",
            "(e.value = '2020-01-01T00:00', e.dispatchEvent(new Event('input', {bubbles: true})))",
        )
        await page.shows("#decisions", "No such request")
        await page.click("#clear")
        await lists(range(71, 21, -1))


async def test_a_request_is_followed_from_the_queue_through_a_restart(browser):
    rig, booked = Rig("a", ONE_AT_A_TIME), []
    rig.store.models.set_objectives({"gold": 7})
    busy = route(rig.router, rig.request("busy"))
    rig.store.set_endpoints([Endpoint(name, "127.0.0.1", 1, drain=True) for name in "az"])
    submit(rig.router, rig.request("plain"), booked.append)
    submit(rig.router, rig.request("urgent", objective="gold", ttft_target_s=0.5), booked.append)
    async with browser.page("about:blank", height=500) as page:
        async with rig.serving() as url:
            await page.call("Page.navigate", url=url)
            await page.shows("#banners", "Every pod is draining. Requests wait in the queue for an endpoint")
            assert await page.each("#draining p") == ["a draining, 1 open", "z drained, safe to stop"]
            rows = await page.wait("#waiting tbody :is(td:nth-child(1), td:nth-child(4))")
            assert rows == ["urgent", "7", "plain", "0"]

            await page.mouse("#waiting tbody tr:first-child a", "mouseMoved")
            await page.wait("#held:not([hidden])")
            await page.mouse("#waiting tbody tr:first-child a", "mousePressed", "mouseReleased")
            await page.shows("#decision", "first token in 500 ms")
            assert "In the queue" in (await page.each("#decision h2"))[0]
            await page.press("Escape", 27)
            busy.release(complete=True)
            await page.shows("#decisions .pill", "completed")

            await page.click("#waiting a")
            await page.wait("#sheet[open]")
            rig.store.set_endpoints([Endpoint("b", "127.0.0.1", 2)])
            await page.shows("#decision h2", "Sent to b")
            await page.js("scrollTo(0, 1e6)")
        await page.shows("#stale", "does not answer")
        assert await page.each("#pause, #decision h2 .pill") == ["Offline", "unknown"]
        assert "open" not in await page.each("#decisions .pill")
        assert await page.each("#offline", "scrollY > 0 && e.getBoundingClientRect().top > 0") == [True]

        again = Rig("a")
        again.store.synced, again.discovery_error = False, "Waiting for InferencePool default/pool"
        async with again.serving(rig.port):
            await page.shows("#decision .banner", "The picker restarted at 2")
            await page.reload()
            await page.shows("#banners", "The picker restarted at 2")
            await page.shows(
                "#banners", "no pool. Waiting for InferencePool default/pool. Every request gets 503."
            )
            await page.shows("#decisions", "No requests yet since the picker started, at 2")
