"""Session affinity, and where session ids come from."""

from base64 import b64encode

import pytest

from epp.core.errors import SetupError
from epp.plugin import Endpoint
from epp.plugins import sessions
from epp.testkit import Pool
from tests.support.pipeline import Pipeline, config, plugin, profile, request, resolve
from tests.support.routing import completed, route

SCORER, FILTER, TOKEN = "session-affinity-scorer", "session-affinity-filter", "x-session-token"
ID = {"x-session-id": "s"}
either = pytest.mark.parametrize("kind", [SCORER, FILTER])


def by_id(kind=FILTER, **options):
    return plugin(kind, strategy="session_id", sessionIdConfig=options)


def token(name):
    return b64encode(name.encode()).decode()


def turn(pipeline, headers, to=None, status=200, served=None):
    """The number of the endpoint that was picked, and the headers set on the response."""
    asked = request(b"hi", headers=headers)
    with completed(
        route(pipeline.router, asked) if to is None else pipeline.send(to, b"hi", headers=headers)
    ) as booking:
        return pipeline.endpoints.index(booking.route.targets[0]), booking.respond(status, served)


def kept(pipeline, headers=ID):
    return pipeline.kept(FILTER, headers=headers)


@either
def test_a_token_brings_the_client_back(kind):
    pipeline = Pipeline(config(kind), 8)
    pipeline.router.store.set_endpoints(())
    pipeline.endpoints[5].namespace = "ns"
    pipeline.router.store.set_endpoints(pipeline.endpoints)
    assert turn(pipeline, {}, to=5) == (5, {TOKEN: token("ns/e5")})
    assert {turn(pipeline, {TOKEN: token("ns/e5")})[0] for _ in range(10)} == {5}


@pytest.mark.parametrize(
    "value",
    ["", "e1", "!!!", "é", "/w==", token("other/e1"), token("127.0.0.2:8000"), "A" * 60000],
    ids=range(8),
)
def test_any_other_token_means_no_preference(value):
    pipeline = Pipeline(config(SCORER, FILTER))
    assert pipeline.scores(SCORER, headers={TOKEN: value}) == [0, 0, 0]
    assert pipeline.kept(FILTER, headers={TOKEN: value}) == [0, 1, 2]


@either
def test_a_token_selects_only_among_the_candidates(kind):
    pipeline = Pipeline(config("decode-filter", kind))
    assert turn(pipeline, {TOKEN: token("/e0")}, to=1) == (1, {TOKEN: token("/e1")})
    pipeline.endpoints[0].labels = {"llm-d.ai/role": "prefill"}
    assert {turn(pipeline, {TOKEN: token("/e0")})[0] for _ in range(20)} == {1, 2}


def test_a_session_follows_the_endpoint_that_served_and_not_one_that_failed():
    pipeline = Pipeline(config(by_id(), SCORER))
    assert turn(pipeline, ID, to=0, status=503)[1] == {}
    assert kept(pipeline) == [0, 1, 2]
    assert turn(pipeline, ID, to=0, served="127.0.0.3:8000")[1] == {TOKEN: token("/e2")}
    assert kept(pipeline) == [2]
    turn(pipeline, ID, status=503)
    assert kept(pipeline) == [2]


@either
def test_an_id_is_bound_at_the_pick_and_moves_when_its_endpoint_is_no_candidate(kind):
    pipeline = Pipeline(config(by_id(kind)), 8)
    assert len({route(pipeline.router, request(b"hi", headers=ID)).lease.endpoint for _ in range(10)}) == 1
    other = (turn(pipeline, ID)[0] + 1) % 8
    assert turn(pipeline, ID, to=other) == (other, {})
    assert {turn(pipeline, ID)[0] for _ in range(10)} == {other}


def test_a_session_that_is_outweighed_once_keeps_its_endpoint():
    listed = profile(SCORER, {"pluginRef": "queue-scorer", "weight": 2})
    pipeline = Pipeline(config(by_id(SCORER), "queue-scorer", schedulingProfiles=[listed]))
    turn(pipeline, ID, to=1)
    assert turn(pipeline.scraped(waiting=[0, 9, 9]), ID)[0] == 0
    assert turn(pipeline.scraped(waiting=[0, 0, 0]), ID)[0] == 1


def test_a_request_without_a_body_binds_nothing():
    pipeline = Pipeline(config(by_id()))
    route(pipeline.router, request(api="", headers=ID))
    assert kept(pipeline) == [0, 1, 2]


def test_a_pod_that_reuses_a_name_inherits_no_binding():
    pipeline = Pipeline(config(by_id()))
    turn(pipeline, ID, to=0)
    pipeline.store.set_endpoints([Endpoint("e0", "127.0.0.1", 8000, uid="new"), *pipeline.endpoints[1:]])
    pipeline.endpoints = pipeline.store.endpoints
    assert kept(pipeline) == [0, 1, 2]


def test_bindings_outlive_a_reload_and_expire_when_unused():
    text = config(by_id(evictionTtlSeconds=60))
    pipeline = Pipeline(text)
    turn(pipeline, ID, to=1)
    pipeline.configured.reload(text)
    for _ in range(3):
        pipeline.now += 59
        assert kept(pipeline) == [1]
        turn(pipeline, ID)
    pipeline.now += 61
    assert kept(pipeline) == [0, 1, 2]
    turn(pipeline, {"x-session-id": "next"})
    assert len(pipeline.context.plugins[FILTER]._strategy._table) == 1


def test_the_least_recent_session_makes_room(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 3)
    pipeline = Pipeline(config(by_id()))
    for name in "abcade":
        turn(pipeline, {"x-session-id": name}, to=0)
    assert [name for name in "abcde" if kept(pipeline, {"x-session-id": name}) == [0]] == ["a", "d", "e"]


def test_each_stage_has_its_own_token():
    sticky = plugin(
        FILTER, "sticky", profileName="prefill", encodedEndpointHeaderConfig={"header": "X-Prefill"}
    )
    decider = plugin("prefix-based-pd-decider", "long", nonCachedTokens=100)
    handler = plugin("disagg-profile-handler", deciders={"prefill": "long"})
    profiles = [
        profile("decode-filter", FILTER, name="decode"),
        profile("prefill-filter", "sticky", name="prefill"),
    ]
    plugins = "decode-filter", "prefill-filter", FILTER, sticky, decider, handler
    pipeline = Pipeline(config(*plugins, schedulingProfiles=profiles), 8)
    for endpoint in pipeline.endpoints[1:]:
        endpoint.labels = {"llm-d.ai/role": "prefill"}
    tokens = route(pipeline.router, request(b"a" * 999)).respond(200)
    assert tokens.keys() == {TOKEN, "x-prefill"}
    assert tokens[TOKEN] == token("/e0") != tokens["x-prefill"]
    for i in range(10):
        assert route(pipeline.router, request(b"%d" % i * 999, headers=tokens)).respond(200) == tokens
    assert turn(pipeline, tokens)[1] == {TOKEN: token("/e0")}


@pytest.mark.parametrize(
    ("headers", "bound"),
    [
        ({"x-mine": "s"}, True),
        ({"x-mine": "other", "session-id": "s"}, False),
        ({"x-mine": "", "session-id": "s"}, True),
        ({"cookie": 'broken cookie; xchat=no; chat="s"; z=1'}, True),
        ({"cookie": "xchat=s"}, False),
        (ID, False),
    ],
)
def test_the_first_source_with_an_id_wins(headers, bound):
    sources = [{"header": "X-Mine"}, {"attribute": "agent-identity"}, {"attribute": "SessionIDDataKey/jar"}]
    producers = plugin("agent-identity", "agents"), plugin("session-id-producer", "jar", cookieName="chat")
    pipeline = Pipeline(config(by_id(sources=sources), *producers))
    assert not pipeline.resolved.notes
    turn(pipeline, {"x-mine": "s"}, to=1)
    assert kept(pipeline, headers) == ([1] if bound else [0, 1, 2])


@pytest.mark.parametrize(
    ("headers", "given", "flow"),
    [
        ({}, "default-flow", "default-flow"),
        ({"session_id": "a"}, "default-flow", "a"),
        ({"session_id": "a", "x-claude-code-session-id": "b"}, "default-flow", "b"),
        ({"x-agent": "c", "x-claude-code-session-id": "b"}, "default-flow", "c"),
        ({"x-agent": "c"}, "tenant", "tenant"),
    ],
)
def test_an_agents_session_is_its_fairness_id_unless_it_has_one(headers, given, flow):
    pool = Pool(config(plugin("agent-identity", additionalSessionHeaders=["X-Agent"])))
    assert pool.send(headers=headers, fairness_id=given).request.fairness_id == flow


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        (plugin(FILTER, profileName="prefill"), "profileName is 'prefill'"),
        (plugin(FILTER, encodedEndpointHeaderConfig={"header": ":status"}), "not a header name"),
        (by_id(sources=[{}]), "either header or attribute"),
        (by_id(sources=[{"attribute": "agent-identity"}]), "add - type: agent-identity"),
        (plugin("session-id-producer", headerName="a", cookieName="b"), "not both"),
    ],
)
def test_mistakes_are_refused(declared, message):
    with pytest.raises(SetupError, match=message):
        resolve(config(declared))


@pytest.mark.parametrize(
    ("declared", "note"),
    [
        (plugin(FILTER, sessionIdConfig={"evictionTtlSeconds": 5}), "unless strategy is session_id"),
        (by_id(evictionSweepSeconds=5), "evictionSweepSeconds has no effect"),
        (
            plugin(FILTER, strategy="session_id", encodedEndpointHeaderConfig={}),
            "because strategy is session_id",
        ),
        ("session-id-producer", "no session-affinity plugin names it"),
    ],
)
def test_settings_with_no_effect_get_a_note(declared, note):
    (only,) = resolve(config("queue-scorer", declared)).notes
    assert note in only


@pytest.mark.parametrize("kind", [FILTER, by_id()], ids=["token", "id"])
@pytest.mark.parametrize("second_has", [("b",), ("a", "b")])
def test_a_session_that_alternates_models_keeps_a_pod_for_each(kind, second_has):
    pipeline, headers, picks = Pipeline(config(kind), 8), dict(ID), {"a": set(), "b": set()}
    for number, endpoint in enumerate(pipeline.endpoints):
        endpoint.models = {name: {} for name in (("a",) if number < 4 else second_has)}
    for at, model in enumerate("a" + "ab" * 20):
        asked = request(b"hi", headers=dict(headers))
        asked.model = asked.target_model = model
        asked.subset = None if at else frozenset({pipeline.endpoints[2].address})
        with completed(route(pipeline.router, asked)) as booking:
            picks[model].add(pipeline.endpoints.index(booking.route.targets[0]))
            headers |= booking.respond(200)
    assert (picks["a"], len(picks["b"])) == ({2}, 1)
