"""Who may serve a request: model lists, context lengths, sleep, and the order in which preferences give way."""

import pytest

from epp.apis.model_list import model_list
from epp.core.errors import Rejected
from epp.core.model_rules import Rule
from epp.core.stored_responses import StoredResponses
from epp.core.types import Endpoint, Metrics
from epp.telemetry.model_targets import targets_served
from tests.support.routing import completed, config_of
from tests.support.traffic import UPSTREAM, Pool, listed, refuse

either_policy = pytest.mark.parametrize("text", [None, UPSTREAM], ids=["default", "upstream"])
LIMITED = """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins: [{type: concurrency-detector, parameters: {maxConcurrency: 1}}, {type: decode-filter}]
schedulingProfiles: [{name: default, plugins: [{pluginRef: concurrency-detector}, {pluginRef: decode-filter}]}]
"""


@pytest.mark.parametrize("last_filter_empties", [False, True])
@pytest.mark.parametrize("reason", ["ejected", "model-not-served", "previous-response"])
def test_overflow_is_refused_rather_than_sent_to_the_wrong_pod(reason, last_filter_empties):
    pool, fields = Pool(2 + last_filter_empties, LIMITED), {"model": "m"}
    right, wrong, *others = pool.pods
    for other in others:
        other.labels = {"llm-d.ai/role": "prefill"}
    if reason == "ejected":
        pool.eject(wrong, right)
    elif reason == "model-not-served":
        right.models, wrong.models = listed("m"), listed("other")
    else:
        pool.router.responses.remember("r", right)
        fields["response_id"] = "r"
    assert pool.send(**fields).lease.endpoint is right
    with pytest.raises(Rejected) as refusal:
        pool.send(**fields)
    assert refusal.value.code.status == 429


def test_a_filter_overrules_one_preference_at_a_time():
    pool = Pool(6, config_of("decode-filter"))
    holder, good, sick, lacking, both, _ = pool.pods
    pool.router.responses.remember("r", holder)
    for pod in pool.pods:
        pod.models = listed("other" if pod in (lacking, both) else "m")
    for pod in sick, both:
        pool.eject(pod, good)
    pool.pods[5].labels = {"llm-d.ai/role": "prefill"}
    for expected in holder, good, sick, lacking, both:
        assert set(pool.reached(2, model="m", response_id="r")) == {expected}
        expected.labels = {"llm-d.ai/role": "prefill"}


def test_endpoints_that_list_the_model_are_preferred_and_all_are_used_if_none_does():
    pool = Pool()
    a, b, unknown = pool.pods
    a.models, b.models = listed("base", "adapter"), listed("base")
    assert set(pool.reached(10, model="adapter")) == {a, unknown}
    assert set(pool.reached(model="base")) == set(pool.reached(model="new")) == {a, b, unknown}
    pool.store.models.set_inference_models(
        [Rule("m", "chat", [("adapter", 1), ("v2", 1)]), Rule("n", "base")]
    )
    assert targets_served(pool.store) == {("chat", "adapter"): 1, ("chat", "v2"): 0, ("base", "base"): 2}


def test_a_list_behind_a_key_is_not_shown_to_a_client_that_met_no_check():
    pool = Pool()
    public, private, _ = pool.pods
    public.models, private.models, private.needs_key = listed("open"), listed("secret"), True
    pool.store.models.set_rewrites([Rule("r", "alias", [("open", None)])])
    assert [entry["id"] for entry in model_list(pool.store, [], public)] == ["open", "alias"]
    assert [entry["id"] for entry in model_list(pool.store, [], private)] == ["open", "secret", "alias"]


def test_stored_responses_are_bounded_and_die_with_their_pod():
    pool = Pool()
    responses, pod = StoredResponses(pool.store), pool.pods[0]
    for i in range(200_001):
        responses.remember(f"r{i}", pod)
    assert (responses.holder("r0"), responses.holder("r100000")) == (None, pod)
    pool.store.set_endpoints([Endpoint(pod.name, pod.host, pod.port, uid="new")])
    assert responses.holder("r100000") is None


@either_policy
@pytest.mark.parametrize("model", ["base", "adapter"])
@pytest.mark.parametrize(
    ("prompt_tokens", "fields", "expected"),
    [
        (1000, {}, {0, 1, 2}),
        (1000, {"max_tokens": 3500}, {1, 2}),
        (4000, {}, {1, 2}),
        (4000, {"tokenized": True}, {0, 1, 2}),
        (16_000, {}, {2}),
        (16_000, {"prefills": False}, {0, 1, 2}),
        (90_000, {}, {2}),
    ],
    ids=["fits", "long-answer", "close", "exact-size", "long", "only-counted", "fits-nowhere"],
)
def test_a_request_goes_where_it_fits_and_is_never_refused(text, model, prompt_tokens, fields, expected):
    pool = Pool(3, text)
    for pod, limit in zip(pool.pods, (4096, 8192, 32_768), strict=True):
        pod.models = listed("base", max_model_len=limit) | listed(
            "adapter", parent="base", max_model_len=None
        )
    booking = pool.send(model=model, prompts=[bytes(4 * prompt_tokens)] * 2, **fields)
    assert set(booking.decision.runs[0].scored) == {pool.pods[i] for i in expected}
    assert {reason for reason, _ in booking.decision.excluded} <= {"context-too-short"}


@pytest.mark.parametrize("limit", [None, "4096", True, -1, 0])
def test_a_context_length_that_is_unknown_or_no_number_is_no_limit(limit):
    pool = Pool(2)
    odd, short = pool.pods
    odd.models, short.models = listed("m", max_model_len=limit), listed("m", max_model_len=4096)
    assert set(pool.reached(model="m", prompts=[bytes(64_000)])) == {odd}


@either_policy
def test_a_sleeping_engine_gets_nothing_while_another_is_awake(text):
    pool = Pool(2, text)
    first, second = pool.pods
    pool.store.set_metrics(first, Metrics(0, asleep=True))
    assert pool.send().decision.excluded == [("asleep", [first])]
    assert pool.router.candidates.usable() == [second]
    pool.store.set_metrics(second, Metrics(0, asleep=True))
    assert pool.send().decision.excluded == []
    pool.store.set_metrics(first, Metrics(0))
    assert set(pool.reached()) == {first}


def with_an_adapter(text=None, **fields):
    pool = Pool(5, text)
    for pod in pool.pods:
        pod.models = listed("base")
    pool.pods[0].models = listed("base") | listed("sql", "chat", **fields)
    pool.pods[4].models = listed("another-base")
    return pool


@either_policy
@pytest.mark.parametrize("fields", [{}, {"parent": "base"}], ids=["no-parent", "parent"])
def test_an_adapter_spills_under_load_to_pods_with_its_base_model(text, fields):
    pool = with_an_adapter(text, **fields)
    assert set(pool.reached(10, model="sql")) == {pool.pods[0]}
    reached = pool.reached(80, model="sql")
    assert set(reached) == set(pool.pods[:4]) and reached[pool.pods[0]] < 55


def test_a_base_model_never_spills():
    pool = with_an_adapter()
    assert set(pool.reached(80, model="another-base")) == {pool.pods[4]}


def test_an_adapter_spills_when_its_holder_fails():
    pool = with_an_adapter()
    pool.answer(pool.pods[0], 429, times=3, model="sql")
    assert set(pool.reached(3, model="sql")) <= set(pool.pods[1:4])


def test_a_pod_that_will_not_load_an_adapter_is_asked_ever_more_rarely_and_keeps_its_other_traffic():
    pool = with_an_adapter()
    fixed = pool.pods[1]
    for wait_s in (60, 120, 240):
        for booking in [pool.send(fixed, model="sql") for _ in range(5)]:
            pool.now += 0.01
            refuse(booking, 404)
        pool.now += wait_s - 1
        assert (pool.reached(80, model="sql")[fixed], pool.reached(80, model="chat")[fixed]) == (0, 0)
        assert pool.reached(model="base")[fixed] > 0
        pool.now += 2
        assert pool.reached(80, model="sql")[fixed] > 0


def test_a_model_that_nobody_lists_goes_to_the_pods_that_have_not_refused_it():
    pool = with_an_adapter()
    for pod in pool.pods[1:]:
        pool.answer(pod, 404, model="new")
    assert set(pool.reached(model="new")) == {pool.pods[0]}
    for i in range(300):
        with completed(pool.send(pool.pods[0], model=f"typo-{i}")) as booking:
            booking.respond(404)
    assert pool.send(model="base").decision.excluded == [("model-not-served", [pool.pods[4]])]
