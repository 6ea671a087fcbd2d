"""A Go picker's config under this image: its dashboards stay full, and nothing that was closed need open."""

import asyncio
import logging
from contextlib import AsyncExitStack

import pytest

from epp.app.wiring import Components
from epp.cli.flags import parse
from epp.core.errors import Code, Rejected, SetupError
from epp.core.types import Endpoint, Request, Route
from epp.extproc import timed
from epp.extproc.exchange import Processor
from epp.tools.testbed.wait import eventually
from tests.support.ext_proc import SSE, Stream, body, headers
from tests.support.flow import flow_config
from tests.support.pipeline import GIE, config
from tests.support.routing import Recorder
from tests.support.stack import ModelServer, Samples, free_port

LLM_DS, GIES = config("queue-scorer"), config("queue-scorer", api=GIE)
TOKEN = body("response", b'data: {"choices":[{"text":"a"}]}\n\n')
SATURATION = "inference_extension_flow_control_pool_saturation"


def start(text, *flags):
    settings = parse([*flags, *(["--config-text", text] if text else [])], {})
    picker = Components(settings, [recorder := Recorder()], lambda: None, AsyncExitStack())
    roles = [{"llm-d.ai/role": role} for role in ("prefill", "decode")]
    picker.store.set_endpoints(Endpoint(f"e{i}", "127.0.0.1", i + 1, labels=r) for i, r in enumerate(roles))
    picker.bookings, picker.page = recorder.bookings, lambda: Samples(picker.telemetry.render().decode())
    return picker


def ask(picker, extra=None, data=b'{"model": "m", "prompt": "hi"}'):
    first = headers("request", {":path": "/v1/completions", **(extra or {})})
    stream = Stream(picker.processor).feed(first, body("request", data, end=True))
    while picker.processor.arrivals.waiting:
        picker.backlog.take_turn()
    return stream


@pytest.mark.parametrize(
    ("text", "flags", "prefixes"),
    [
        (None, [], ["inference_objective"]),
        (config("cost-scorer"), [], ["inference_objective"]),
        (config("cost-split-handler"), [], ["inference_objective"]),
        (GIES, [], ["inference_objective"]),
        (LLM_DS, [], ["inference_objective", "llm_d_epp"]),
        (config("decode-filter", api=GIE), [], ["inference_objective", "llm_d_epp"]),
        (config("kv-cache-scorer", api=GIE), [], ["inference_model", "inference_objective"]),
        (LLM_DS, ["--metric-names=gie"], ["inference_objective"]),
        (None, ["--metric-names=llm-d"], ["llm_d_epp"]),
    ],
    ids=range(9),
)
async def test_the_config_chooses_the_metric_names_unless_the_flag_does(text, flags, prefixes):
    ask(picker := start(text, *flags)).close()
    counted = sorted(s.name for s in picker.page().samples if s.name.endswith("_request_total"))
    assert counted == [f"{prefix}_request_total" for prefix in prefixes]
    assert (type(picker.processor) is Processor) == ("llm_d_epp" not in prefixes), "only they pay for timing"


async def test_names_that_the_config_implies_leave_the_gie_series_as_they_were():
    text = config("queue-scorer", featureGates=["flowControl"])
    pages = []
    for flags in [], ["--metric-names=gie"], ["--metric-names=gie,llm-d"]:
        picker = start(text, *flags)
        for tenant in "ab":
            ask(picker, {"x-gateway-inference-fairness-id": tenant}).close()
        pages.append(picker.page())
    implied, plain, _ = (
        {
            (s.name, *s.labels.items())
            for s in page.samples
            if s.name.startswith("inference_")
            and "port" not in s.labels
            and s.labels.get("plugin_type") != "openai-parser"
        }
        for page in pages
    )
    assert implied == plain
    assert [len(page.find(SATURATION)) for page in pages] == [1, 1, 3]
    assert len(pages[0].find("llm_d_epp_flow_control_pool_saturation")) == 3


@pytest.mark.parametrize(
    ("text", "added"),
    [
        (None, {}),
        (config("prefix-cache-scorer", api=GIE), {("PreRequest", "approx-prefix-cache-producer"): 1}),
        (LLM_DS, {("RequestParsing", "openai-parser"): 1, ("ResponseParsing", "openai-parser"): 2}),
    ],
    ids=["built-in", "gie", "llm-d"],
)
async def test_only_upstreams_configs_time_bookings_and_parsing(text, added):
    ask(picker := start(text)).feed(headers("response", SSE), TOKEN, TOKEN).close()
    counts = picker.page().find("inference_extension_plugin_duration_seconds_count")
    timed = {(s.labels["extension_point"], s.labels["plugin_type"]): s.value for s in counts}
    assert {
        key: n for key, n in timed.items() if key[0] not in ("ProfilePicker", "Scorer", "Picker")
    } == added


async def test_llm_ds_gauges_of_what_is_in_flight():
    def load(**labels):
        return [
            picker.page().value(f"llm_d_epp_inflight_{what}", **labels) for what in ("requests", "tokens")
        ]

    picker = start(text := config("token-load-scorer"))
    assert [s.value for s in picker.page().find("llm_d_epp_inflight_tokens")] == [0, 0]
    data = b'{"model": "m", "prompt": "%s"}' % (b"x" * 400)
    first, second = (ask(picker, {"x-llm-d-inference-fairness-id": tenant}, data) for tenant in "ab")
    picker.router.book_remote(Request(api="chat", remote_bytes=4000), Route(picker.store.endpoints[:1]))
    picker.configured.reload(text)
    assert load() == [2, 200]
    where = picker.bookings[0].lease.endpoint.name
    assert load(fairness_id="a", endpoint_name=where, producer_name="inflight-load-producer") == [1, 100]
    first.feed(headers("response", SSE), TOKEN)
    assert load() == [2, 100]
    first.close()
    second.close()
    assert load() == [0, 0]


async def test_requests_in_flight_are_counted_with_no_producer():
    ask(picker := start(config("active-request-scorer")))
    assert picker.page().value("llm_d_epp_inflight_requests") == 1


async def test_llm_ds_two_kinds_of_failed_scrape():
    with ModelServer() as server:
        server.metrics_page = "something_else 1\n"
        picker = start(LLM_DS)
        picker.store.set_endpoints([Endpoint("blank", server.host, server.port)])

        def errors(kind):
            return picker.page().value(f"llm_d_epp_datalayer_{kind}_errors_total")

        polling = asyncio.create_task(picker.polling.run())
        await eventually(lambda: errors("extract"), "a page that cannot be read")
        assert errors("poll") == 0
        picker.store.set_endpoints([Endpoint("gone", server.host, free_port())])
        await eventually(lambda: errors("poll"), "a scrape that gets no page")
        polling.cancel()
        await asyncio.wait([polling])


async def test_llm_ds_timings_of_a_stream(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timed, "perf_counter", lambda: now[0])
    picker = start(LLM_DS)
    stream = ask(picker).feed(headers("response", SSE))
    for now[0], message in (5, TOKEN), (5.03, TOKEN), (5.5, TOKEN), (9, body("response", b"", end=True)):
        stream.feed(message)
    stream.close()
    whole = headers("response", {":status": "200"}), body("response", b"{"), body("response", b"}", end=True)
    ask(picker).feed(*whole).close()
    ask(picker, data=b"{").close()
    Stream(picker.processor).feed(b"\xff").close()

    page, itl = picker.page(), "llm_d_epp_request_streaming_itl_seconds"
    assert (page.value(f"{itl}_count"), page.value(f"{itl}_sum")) == (2, pytest.approx(0.5))
    assert page.value(f"{itl}_bucket", le="0.04", model_name="m", fairness_id="default-flow") == 1
    assert page.value("llm_d_epp_request_processing_duration_seconds_count") == 3
    assert page.value("llm_d_epp_extproc_stream_duration_seconds_sum") == 9
    codes = {s.labels["code"]: s.value for s in page.find("llm_d_epp_extproc_streams_total")}
    assert codes == {"Canceled": 2, "OK": 1, "InvalidArgument": 1}
    assert page.value("llm_d_epp_flow_control_stale_endpoints", detector="utilization-detector") == 2


@pytest.mark.parametrize(
    ("flags", "obeyed"),
    [
        ([], "llm-d"),
        (["--control-headers=gie"], "gateway"),
        (["--control-headers=llm-d"], "llm-d"),
        (["--control-headers=none"], ""),
    ],
)
async def test_only_the_chosen_control_headers_are_obeyed(flags, obeyed):
    endings = "inference-objective", "inference-fairness-id", "model-name-rewrite"
    sent = {f"x-{spelling}-{ending}": spelling for spelling in ("llm-d", "gateway") for ending in endings}
    sent |= {"x-llm-d-slo-ttft-ms": "llm-d", "x-slo-ttft-ms": "gateway"}
    ask(picker := start(GIES, *flags), sent)
    request = picker.bookings[0].request
    assert (request.objective, request.fairness_id) == (obeyed, obeyed or "default-flow")
    assert request.target_model == (obeyed or "m")
    assert (request.headers.get("x-llm-d-slo-ttft-ms") or request.headers.get("x-slo-ttft-ms", "")) == obeyed


@pytest.mark.parametrize(
    ("text", "flags", "noted"),
    [
        (GIES, [], True),
        (GIES, ["--control-headers=gie,llm-d"], False),
        (LLM_DS, [], False),
        (None, [], False),
    ],
    ids=range(4),
)
async def test_under_gies_config_the_extra_headers_are_announced(caplog, text, flags, noted):
    caplog.set_level(logging.INFO, "epp")
    start(text, *flags)
    assert ("--control-headers=gie" in caplog.text) == noted


@pytest.mark.parametrize("value", ["", "both", "none,gie"])
def test_a_wrong_list_of_control_headers_is_refused(value):
    with pytest.raises(SetupError, match="--control-headers: "):
        parse([f"--control-headers={value}"], {})


async def test_an_evicted_request_is_timed_once():
    picker = start(flow_config(enableEviction=True))
    picker.store.models.set_objectives({"low": -1})
    ask(picker, {"x-llm-d-inference-objective": "low"})
    assert picker.bookings[0].evict(Rejected(Code.RESOURCE_EXHAUSTED, "evicted"))
    picker.backlog.take_turn()
    assert picker.bookings[0].request.evicted
    assert picker.page().value("llm_d_epp_request_processing_duration_seconds_count") == 1
