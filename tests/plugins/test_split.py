"""The profile handlers and deciders of split serving."""

from collections import Counter
from pathlib import Path

import pytest

from epp.config import read_file
from epp.core.errors import Rejected, SetupError
from epp.plugin.context import registry
from epp.plugin.metrics import MAX_SERIES, PluginMetric
from epp.plugins.cost.model import CostModel
from tests.support.pipeline import Pipeline, config, plugin, profile, request, resolve
from tests.support.routing import completed, route

PREFILLER, ENCODERS, RANK = "x-prefiller-host-port", "x-encoder-hosts-ports", "x-data-parallel-host-port"
ALWAYS, MEDIA, PREFIX = (
    "always-disagg-pd-decider",
    "always-disagg-multimodal-decider",
    "prefix-based-pd-decider",
)
STAGES = ("decode", "prefill", "encode")
D, P, E = (f"127.0.0.{i}:8000" for i in (1, 2, 3))


def split_config(*plugins, stages=STAGES, extra=()):
    profiles = [
        profile(f"{stage}-filter", *(extra if stage != "decode" else ()), name=stage) for stage in stages
    ]
    return config(*(f"{stage}-filter" for stage in stages), *plugins, schedulingProfiles=profiles)


def with_roles(text, roles=STAGES):
    pipeline = Pipeline(text, len(roles))
    for endpoint, role in zip(pipeline.endpoints, roles, strict=True):
        endpoint.labels = {"llm-d.ai/role": role}
    return pipeline


def decisions(pipeline, counter="disagg_decisions_total"):
    """The handler's counts, by decision type and model."""
    (metric,) = (named.plugin for named in pipeline.router.policy.with_role(PluginMetric))
    assert metric.name == counter
    return {key[-2:]: count for key, count in metric.values.items()}


def disagg(**parameters):
    return plugin("disagg-profile-handler", **parameters)


BOTH = (ALWAYS, MEDIA, disagg(deciders={"prefill": ALWAYS, "encode": MEDIA}))
FLAT = (ALWAYS, MEDIA, disagg(deciderPluginName=ALWAYS, encodeDeciderPluginName=MEDIA))
FIRST = (MEDIA, disagg(stageOrder="prefill-first", deciders={"encode": MEDIA}))


@pytest.mark.parametrize(
    ("plugins", "media", "runs", "headers", "kind"),
    [
        ((disagg(),), True, "decode", {}, "decode-only"),
        (BOTH, False, "decode prefill", {PREFILLER: P}, "prefill-decode"),
        (BOTH, True, "decode encode prefill", {PREFILLER: P, ENCODERS: E}, "encode-prefill-decode"),
        (FLAT, True, "decode encode prefill", {PREFILLER: P, ENCODERS: E}, "encode-prefill-decode"),
        ((*BOTH, "disagg-headers-handler"), False, "decode prefill", {PREFILLER: P}, "prefill-decode"),
        ((MEDIA, disagg(deciders={"encode": MEDIA})), True, "decode encode", {ENCODERS: E}, "encode-decode"),
        (FIRST, False, "prefill decode", {PREFILLER: P}, "prefill-decode"),
        (FIRST, True, "prefill decode encode", {PREFILLER: P, ENCODERS: E}, "encode-prefill-decode"),
    ],
)
def test_stages_run_when_their_deciders_agree(plugins, media, runs, headers, kind):
    pipeline = with_roles(split_config(*plugins))
    booking = route(pipeline.router, request(b"hello", has_media=media))
    assert [run.profile for run in booking.decision.runs] == runs.split()
    assert (booking.route.addresses(), booking.route.headers) == ([D], headers)
    assert decisions(pipeline) == {(kind, "m"): 1}
    assert [e.inflight for e in pipeline.endpoints] == [1, PREFILLER in headers, ENCODERS in headers]
    booking.first_token()
    assert [e.inflight for e in pipeline.endpoints] == [1, 0, 0]


def test_every_encoder_is_named_and_booked_but_only_the_first_prefiller():
    text = split_config(*BOTH, plugin("random-picker", maxNumOfEndpoints=2))
    pipeline = with_roles(text, ["decode", "prefill", "prefill", "encode", "encode"])
    headers = route(pipeline.router, request(b"hello", has_media=True)).route.headers
    booked = {e.address for e in pipeline.endpoints if e.inflight}
    assert len(booked) == 4
    assert booked == {D, headers[PREFILLER], *headers[ENCODERS].split(",")}


@pytest.mark.parametrize("plugins", [BOTH, FIRST])
def test_only_the_decode_stage_is_essential(plugins):
    pipeline = with_roles(split_config(*plugins), ["decode"])
    assert route(pipeline.router, request(b"hello", has_media=True)).route.headers == {}
    assert decisions(pipeline) == {("decode-only", "m"): 1}
    pipeline = with_roles(split_config(*plugins), ["prefill", "encode"])
    with pytest.raises(Rejected, match=r"ResourceExhausted.*decode-filter"):
        route(pipeline.router, request(b"hello"))
    assert [e.inflight for e in pipeline.endpoints] == [0, 0]


def test_a_broken_plugin_in_the_prefill_profile_fails_no_request(monkeypatch):
    class Broken:
        def filter(self, request, endpoints):
            raise KeyError

    monkeypatch.setitem(registry, "broken", Broken)
    booking = route(with_roles(split_config(*BOTH, "broken", extra=["broken"])).router, request(b"hello"))
    assert (booking.route.addresses(), booking.route.headers) == ([D], {})
    assert booking.decision.faults == ["broken"]


@pytest.mark.parametrize("plugins", [BOTH, FIRST])
def test_a_request_without_a_body_is_not_split(plugins):
    pipeline = with_roles(split_config(*plugins))
    booking = route(pipeline.router, request(api=""))
    assert (booking.route.addresses(), booking.route.headers) == ([D], {})
    assert not decisions(pipeline)


@pytest.mark.parametrize(
    ("parameters", "cached", "tokens", "splits"),
    [
        ({}, 0, 9999, False),
        ({"nonCachedTokens": 100}, 0, 99, False),
        ({"nonCachedTokens": 100}, 0, 100, True),
        ({"nonCachedTokens": 100}, 640, 739, False),
        ({"nonCachedTokens": 100}, 640, 740, True),
        ({"nonCachedTokens": 100, "promptTokens": 500}, 0, 499, False),
        ({"nonCachedTokens": 100, "promptTokens": 500}, 0, 500, True),
    ],
)
def test_the_prefix_decider_counts_what_the_decode_pod_lacks(parameters, cached, tokens, splits):
    pipeline = with_roles(split_config(plugin(PREFIX, **parameters), disagg(deciders={"prefill": PREFIX})))
    pipeline.send(0, b"word" * cached).release(complete=True)
    assert (PREFILLER in route(pipeline.router, request(b"word" * tokens)).route.headers) == splits


def test_the_pd_handler_leaves_the_header_to_a_header_handler():
    plugins = plugin(PREFIX, nonCachedTokens=1), plugin("pd-profile-handler", primaryPort=7000)
    pipeline = with_roles(split_config(*plugins, "prefill-header-handler", stages=STAGES[:2]))
    assert not pipeline.resolved.notes
    chosen = route(pipeline.router, request(b"hello")).route
    assert (chosen.addresses(), chosen.headers) == (["127.0.0.1:7000"], {PREFILLER: P, RANK: D})
    assert chosen.stages == {"prefill": pipeline.endpoints[1]}

    pipeline = with_roles(split_config(*plugins, stages=STAGES[:2]))
    assert "add a prefill-header-handler" in pipeline.resolved.notes[0]
    chosen = route(pipeline.router, request(b"hello")).route
    assert (chosen.headers, chosen.stages) == ({RANK: D}, {})


def test_the_data_parallel_handler_books_the_rank():
    pipeline = Pipeline(config(plugin("data-parallel-profile-handler", primaryPort=7000), "queue-scorer"))
    booking = pipeline.send(1, b"hello")
    assert (booking.route.addresses(), booking.route.headers) == (["127.0.0.2:7000"], {RANK: P})
    booking.respond(200, "127.0.0.2:7000")
    assert [e.inflight for e in pipeline.endpoints] == [0, 1, 0]


@pytest.mark.parametrize(
    ("parameters", "headers", "address"),
    [
        ({}, {}, D),
        ({}, {"epp-profile": " "}, D),
        ({}, {"epp-profile": "prefill"}, P),
        ({"defaultProfile": "encode"}, {}, E),
        ({"headerName": "X-Stage"}, {"x-stage": "encode", "epp-profile": "prefill"}, E),
    ],
)
def test_a_header_chooses_the_profile(parameters, headers, address):
    pipeline = with_roles(
        split_config(plugin("header-profile-handler", **parameters), "disagg-headers-handler")
    )
    chosen = route(pipeline.router, request(b"hello", headers=headers)).route
    assert (chosen.addresses(), chosen.headers, chosen.stages) == ([address], {}, {})


def test_an_unknown_profile_fails_unless_there_is_only_one():
    asked = {"headers": {"epp-profile": "other"}}
    with pytest.raises(Rejected, match=r"ResourceExhausted.*one of decode, prefill, encode"):
        route(with_roles(split_config("header-profile-handler")).router, request(b"hello", **asked))
    pipeline = with_roles(split_config("header-profile-handler", stages=["prefill"]))
    assert route(pipeline.router, request(b"hello", **asked)).route.addresses() == [P]


@pytest.mark.parametrize(
    ("plugins", "message"),
    [
        ([disagg(profiles={"decode": "decod"})], "no profile has that name; choose from decode, prefill"),
        ([disagg(deciders={"prefill": ALWAYS})], f"add - type: {ALWAYS}"),
        ([disagg(deciders={"prefill": "decode-filter"})], "'decode-filter' is not a decider"),
        ([ALWAYS, disagg(deciders={"prefill": ALWAYS}, decodeProfile="decode")], "keep one form"),
        (
            [ALWAYS, disagg(deciderPluginName=ALWAYS, stageOrder="prefill-first")],
            "remove the prefill decider",
        ),
        ([disagg(), plugin(PREFIX, nonCachedTokens=-1)], "nonCachedTokens"),
        (["data-parallel-profile-handler"], "it runs one profile, and there are 3"),
        ([plugin("header-profile-handler", defaultProfile="x")], "defaultProfile is 'x'"),
        ([plugin("header-profile-handler", headerName="a b")], "not a header name"),
    ],
)
def test_mistakes_are_refused(plugins, message):
    with pytest.raises(SetupError, match=message):
        resolve(split_config(*plugins))


@pytest.mark.parametrize(
    ("plugins", "stages", "note"),
    [
        ([disagg()], STAGES[:2], "'prefill' never runs"),
        ([ALWAYS, disagg()], STAGES[:1], "no profile handler names it"),
        ([ALWAYS, disagg(deciders={"prefill": ALWAYS})], STAGES[:1], "decode pods do the prefill stage"),
        ([PREFIX, disagg(deciders={"prefill": PREFIX})], STAGES[:2], "no request is split"),
        (["disagg-headers-handler"], STAGES[:1], "no profile is named 'prefill' or 'encode'"),
        (["header-profile-handler"], STAGES[1:], "need the epp-profile header"),
    ],
)
def test_what_will_never_happen_gets_a_note(plugins, stages, note):
    (only,) = resolve(split_config(*plugins, stages=stages)).notes
    assert note in only


def test_decisions_are_counted_under_bounded_labels():
    pipeline = with_roles(split_config(ALWAYS, plugin("pd-profile-handler", "pd", deciderPluginName=ALWAYS)))
    for model in ["", *map(str, range(MAX_SERIES + 9))]:
        route(pipeline.router, request(b"hello", model=model)).release(complete=True)
    counts = decisions(pipeline, "pd_decisions_total")
    assert len(counts) == MAX_SERIES + 1
    assert (counts["prefill-decode", "unknown"], counts["prefill-decode", "other"]) == (1, 10)


class TestWithTheCostScorer:
    @pytest.fixture
    def pipeline(self):
        text = read_file(Path(__file__).parents[2] / "config/examples/prefill-decode.yaml")
        return with_roles(text, ["decode"] * 3 + ["prefill"] * 2)

    def test_a_burst_spreads_over_both_stages_and_prefill_work_is_booked_where_it_is_done(self, pipeline):
        bookings = [route(pipeline.router, request(b"%04d" % i * 4000)) for i in range(12)]
        assert not any(booking.decision.faults for booking in bookings)
        assert [e.inflight for e in pipeline.endpoints] == [4, 4, 4, 6, 6]
        loads, now = pipeline.context.shared(CostModel, None).loads, pipeline.context.clock()
        assert [loads[e].prefills.finish_at > now for e in pipeline.endpoints] == [False] * 3 + [True] * 2
        for booking in bookings:
            booking.first_token()
        assert [loads[e].sequences for e in pipeline.endpoints] == [4, 4, 4, 0, 0]
        assert not any(load.prefills.finish_at > now for load in loads.values())

    def test_a_conversation_keeps_its_pods_and_only_long_turns_are_split(self, pipeline):
        prompt, pods = b"", Counter()
        for tokens in [4000, 100, 2000, 100, 600]:
            prompt += b"%04d" % len(pods) * tokens
            with completed(route(pipeline.router, request(prompt))) as booking:
                assert bool(booking.route.stages) == (tokens > 512)
                pods.update([*booking.route.targets, *booking.route.stages.values()])
        assert sorted(pods.values()) == [3, 5]

    @pytest.mark.parametrize("status", [200, 503])
    def test_a_pod_with_both_roles_is_left_with_clean_books(self, pipeline, status):
        pod = pipeline.endpoints[0]
        pod.labels = {"llm-d.ai/role": "both"}
        with completed(pipeline.send(0, b"word" * 4000)) as booking:
            assert (booking.route.headers, pod.inflight) == ({PREFILLER: pod.address}, 2)
            booking.respond(status)
        load = pipeline.context.shared(CostModel, None).loads[pod]
        assert (pod.inflight, load.sequences, load.memory.cache.pinned_bytes) == (0, 0, 0)
        assert load.prefills.finish_at <= pipeline.context.clock()
