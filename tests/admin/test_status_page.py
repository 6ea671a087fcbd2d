"""The status page in headless Chromium."""

import re
from types import SimpleNamespace

import pytest

from epp.core.errors import Code, Rejected
from epp.core.model_rules import Rule
from tests.support.admin import Rig
from tests.support.browser import Browser
from tests.support.routing import submit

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
        assert {found.partition(f"{url}/")[0] for found in page.urls} == {""}
        await rig.stop()
        await page.shows("#offline", "does not answer")


async def test_names_stay_text_and_every_trouble_is_shown(browser):
    rig = Rig([MARKUP, "<script>", "c"], QUEUEING)
    first, second, third = rig.endpoints
    rig.store.name = rig.config.source = rig.config.error = rig.scrape_errors[second] = MARKUP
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
        assert f"old one is in force. {MARKUP}" in banners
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
            submit(rig.router, rig.request(fairness_id="SECRET"), lambda _: None)
        await page.shows("#queues", "The oldest has waited")
        assert (await page.each("#queues td"))[1].startswith(f"{len(rig.router.flow.waiting)} of")
        await page.shows("#endpoints .pill", "failing")
        assert await page.each("body :is(img, script, u, s)", "e.getAttribute('src')") == ["icon.svg"]
        assert "SECRET" not in await page.js("document.body.innerHTML")


async def test_it_says_whose_kv_events_were_missed(browser):
    rig, detail = Rig(), "the engine restarted"
    rig.kv_events[rig.endpoints[0]] = {"state": "live", "detail": None, "age_seconds": 2}
    rig.kv_events[rig.endpoints[1]] = {"state": "fallback", "detail": detail, "age_seconds": None}
    async with rig.serving() as url, browser.page(url) as page:
        await page.shows(".banner", f"the cache is estimated on 1 endpoint. b: {detail}.")
        assert await page.each("#endpoints .pill") == ["ok", "cache estimated", "ok"]
        assert {"live", "fallback"} < set(await page.each("#sources .pill"))


async def test_500_endpoints_can_be_searched_sorted_and_read_in_light_and_dark(browser):
    rig = Rig(f"vllm-qwen3-32b-7d9c6b5f48-{i}" for i in range(500))
    rig.scraped(rig.endpoints[321], waiting=9)
    rig.endpoints[77].metrics.at, rig.scrape_errors[rig.endpoints[77]] = -1e9, "cannot connect"
    rig.send()
    async with rig.serving() as url, browser.page(url, width=1280) as page:
        await page.wait("#map i", lambda squares: len(squares) == 500)
        assert await page.each("html, #endpoints", "e.scrollWidth <= e.clientWidth") == [True, True]
        await page.click("[data-sort=Waiting]")
        assert await page.each("#endpoints tr:first-child .code") == [rig.endpoints[321].address]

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

        await page.type("#filter", "no metrics")
        assert await page.each("#endpoints td.code") == [rig.endpoints[77].address]
        await page.js("document.querySelectorAll('#map i')[400].click()")
        assert await page.each("#endpoints td.code") == [rig.endpoints[400].address]
        await page.click("#decisions a")
        await page.wait(".framed .stack", lambda bars: len(bars) == 500)
