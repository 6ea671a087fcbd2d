"""Pods coming and going, and clusters that lack a CRD or a permission."""

import asyncio
import contextlib
import logging
from dataclasses import replace

import pytest

from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.discovery.inference_pool import PoolDiscovery, SelectorDiscovery
from epp.discovery.kube import ApiError
from epp.discovery.selector import check_selector
from epp.tools.testbed.cluster import ALPHA, CRDS, LLM_D, PICKER_RULES, V1, load_yaml, rule
from epp.tools.testbed.wait import eventually
from tests.support.discovery import QUICK, Changes, addresses, becomes, connected, running

APP = {"app": "llm"}


@contextlib.asynccontextmanager
async def discovering(namespace, rules=PICKER_RULES, selector=None):
    namespace.service_account("epp", rules)
    store = Datastore("pool", namespace.name)
    async with connected(namespace.kubeconfig("epp")) as client:
        if selector:
            source = SelectorDiscovery(client, store, selector, [8000, 8001, 8000], QUICK)
        else:
            source = PoolDiscovery(client, store, None, QUICK)
        source.calls = client.calls
        async with running(source):
            yield store, source


def trouble(source):
    return {(s.kind, s.group): s.state for s in source.status() if s.state != "watching"}


async def test_a_pod_leaves_when_it_cannot_serve_and_returns_with_no_past(namespace):
    namespace.pool("pool", APP, [8000])
    namespace.pod("a", "127.0.0.2", APP)
    async with discovering(namespace) as (store, _):
        seen = []
        for leave in (
            lambda: namespace.set_pod_status("a", "127.0.0.2", ready=False),
            lambda: namespace.set_pod_status("a", None),
            lambda: namespace.pod("a", "127.0.0.2", {"app": "other"}),
            lambda: namespace.delete_pod("a"),
            lambda: namespace.drain_pod("a"),
        ):
            namespace.pod("a", "127.0.0.2", APP)
            await becomes(lambda: addresses(store), {"a-rank-0": "127.0.0.2:8000"})
            assert store.endpoints[0] not in seen
            seen.append(store.endpoints[0])
            leave()
            await becomes(lambda: store.endpoints, ())
            assert store.synced


async def test_a_reused_address_belongs_to_the_newcomer(namespace):
    namespace.pool("pool", APP, [8000])
    namespace.pod("a-lost", "127.0.0.2", APP)
    async with discovering(namespace) as (store, _):
        (lost,) = await eventually(lambda: store.endpoints)
        lost.inflight = 3
        namespace.pod("b-new", "127.0.0.2", APP)
        await becomes(lambda: addresses(store), {"b-new-rank-0": "127.0.0.2:8000"})
        changes, (new,) = Changes(store), store.endpoints
        namespace.delete_pod("a-lost")
        namespace.pod("b-new", "127.0.0.2", APP | {"role": "decode"})
        await becomes(lambda: new.labels, APP | {"role": "decode"})
        assert (store.endpoints, changes.seen, new.inflight) == ((new,), [], 0)


async def test_active_ports_apply_live_and_keep_their_ranks(namespace):
    gie, llm_d = f"{V1}/active-ports", f"{LLM_D}/active-ports"
    namespace.pool("pool", APP, [8000, 8001, 8002])
    async with discovering(namespace) as (store, _):
        for annotations, ranks in [
            ({gie: "8002, 8000"}, [0, 2]),
            ({gie: ""}, []),
            ({gie: "x,9999,,-1,\u00b2, 8001 ," + "9" * 5000}, [1]),
            ({gie: "8000", llm_d: "8002"}, [2]),
            ({gie: "8000", llm_d: ""}, []),
            ({}, [0, 1, 2]),
        ]:
            namespace.pod("a", "127.0.0.2", APP, annotations=annotations)
            await becomes(lambda: addresses(store), {f"a-rank-{i}": f"127.0.0.2:{8000 + i}" for i in ranks})


async def test_a_selector_needs_only_pods(namespace):
    selector = "app in (llm, vlm), tier!=cpu, ready, !canary"
    member = {"app": "vlm", "ready": ""}
    namespace.pod("a", "127.0.0.2", member)
    for i, labels in enumerate([{"app": "x"}, {"tier": "cpu"}, {"canary": "1"}]):
        namespace.pod(f"no-{i}", f"127.0.1.{i + 1}", member | labels)
    namespace.pod("no-key", "127.0.0.3", APP)
    async with discovering(namespace, [rule("", "pods")], selector) as (store, source):
        await becomes(lambda: addresses(store), {"a-rank-0": "127.0.0.2:8000", "a-rank-1": "127.0.0.2:8001"})
        assert store.synced
        await becomes(lambda: [(s.kind, s.state) for s in source.status()], [("Pod", "watching")])


SELECTORS = [
    *("a=b", "a==b", "a!=b", "a=", "a=,b", " a = b , c ", "a", "!a", "! a", "a>1", "a < 2", "A_b.c=D-e"),
    *("a in (b)", "a in(b,c),d notin (e)", "a in ()", "a in (b,)", "x.y/z=1", "a=" + "b" * 63),
    *("a=b,", ",a", "a,,b", "a:b", "a=b c", "a=b=c", "=b", "!a=b", "a in b", "a in (b", "a in (b c)", "a>b"),
    *(
        "a=-b",
        "a=b_",
        "X.y/z=1",
        "a/b/c",
        "/a",
        "a=" + "b" * 64,
        "a=\u00e9",
        'a="b"',
        "a in ((b))",
        "a=(b,c)",
        "a\f=b",
        "a\t=\nb",
    ),
]


@pytest.mark.parametrize("selector", SELECTORS)
def test_selectors_are_judged_as_the_api_server_judges_them(cluster, selector):
    status = cluster.http.get(
        "/api/v1/namespaces/default/pods", params={"labelSelector": selector}
    ).status_code
    with contextlib.nullcontext() if status == 200 else pytest.raises(ValueError, match="not a label"):
        check_selector(selector)


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: SelectorDiscovery(None, Datastore("p", "ns"), "a=b,c:d", [1]), "--endpoint-selector: 'c:d'"),
        (lambda: SelectorDiscovery(None, Datastore("p", "ns"), "", [1]), "--endpoint-selector"),
        (lambda: PoolDiscovery(None, Datastore("p", "ns"), "llm-d.ai"), "--pool-group"),
        (lambda: PoolDiscovery(None, Datastore("My Pool", "ns"), None), "--pool-name"),
        (lambda: PoolDiscovery(None, Datastore("p", "a/b"), None), "--pool-namespace"),
    ],
)
def test_a_bad_flag_stops_start_up(make, complaint):
    with pytest.raises(SetupError, match=complaint):
        make()


async def test_the_role_of_0_5_is_enough_and_a_later_grant_is_noticed(namespace, caplog):
    namespace.pool("pool", APP, [8000], ALPHA)
    namespace.pod("a", "127.0.0.2", APP)
    namespace.model("m", "pool", "chat")
    old_role = [rule("", "pods"), rule(ALPHA, "inferencepools", "inferencemodels")]
    async with discovering(namespace, old_role) as (store, source):
        await eventually(lambda: store.synced)
        assert (addresses(store), store.models.names()) == ({"a-rank-0": "127.0.0.2:8000"}, {"chat"})
        optional = [(k, g) for k in ("InferenceObjective", "InferenceModelRewrite") for g in (ALPHA, LLM_D)]
        await becomes(lambda: trouble(source), dict.fromkeys([("InferencePool", V1), *optional], "forbidden"))
        path = f"/apis/{LLM_D}/v1alpha2/namespaces/{namespace.name}/inferenceobjectives"
        await eventually(lambda: sum(called == path for called, _ in source.calls) >= 3, "retries")
        assert caplog.text.count(f"grant list and watch on inferenceobjectives.{LLM_D}") == 1

        namespace.pool("pool", APP, [9000])
        namespace.objective("batch", "pool", -1)
        namespace.service_account("epp", PICKER_RULES)
        await becomes(lambda: (trouble(source), store.models.objectives), ({}, {"batch": -1}))
        assert addresses(store) == {"a-rank-0": "127.0.0.2:9000"}


async def test_without_leave_to_read_pods_it_is_not_ready_and_says_why(namespace):
    namespace.pool("pool", APP, [8000])
    async with discovering(namespace, PICKER_RULES[1:]) as (store, source):
        await becomes(lambda: trouble(source), {("Pod", ""): "forbidden"})
        assert source.status()[-1].detail == f"grant list and watch on pods in namespace {namespace.name}"
        assert not store.synced


async def test_a_crd_that_comes_late_or_goes_is_followed(cluster, namespace, caplog):
    caplog.set_level(logging.INFO, "epp.discovery")
    crds = [crd for crd in load_yaml(*CRDS) if crd["spec"]["group"] == LLM_D]
    namespace.pool("pool", APP, [8000])
    # The Role grants one of the two kinds. Both are reported as missing, which is the thing to put right.
    rules = [*PICKER_RULES[:-1], rule(LLM_D, "inferenceobjectives")]
    missing = {("InferenceObjective", LLM_D): "missing", ("InferenceModelRewrite", LLM_D): "missing"}
    cluster.remove_crds(crds)
    try:
        async with discovering(namespace, rules) as (store, source):
            await becomes(lambda: (store.synced, trouble(source)), (True, missing))
            await eventually(lambda: source.calls.count((f"/apis/{LLM_D}/v1alpha2", {})) >= 6, "retries")
            assert caplog.text.count(f"Not watching inferenceobjectives.{LLM_D} (missing)") == 1

            cluster.install_crds(crds)
            namespace.objective("batch", "pool", -1, LLM_D)
            await becomes(lambda: store.models.objectives, {"batch": -1})
            await becomes(lambda: trouble(source), {("InferenceModelRewrite", LLM_D): "forbidden"})

            cluster.remove_crds(crds)
            await becomes(lambda: (store.models.objectives, trouble(source)), ({}, missing))
    finally:
        cluster.install_crds(crds)


async def test_one_senseless_object_does_not_hide_the_others(namespace, caplog):
    namespace.pool("pool", APP, [8000])
    namespace.objective("bad", "pool", "high")
    namespace.apply(f"{ALPHA}/v1alpha2", "InferenceModelRewrite", "empty")
    namespace.objective("good", "pool", 2)
    async with discovering(namespace) as (store, _):
        await eventually(lambda: store.synced)
        assert store.models.objectives == {"good": 2}
        assert "Ignoring InferenceObjective bad: Expected `int`, got `str` - at `$.priority`" in caplog.text


@pytest.mark.parametrize("recovers", [True, False])
async def test_the_first_sync_waits_for_the_rules_but_not_for_ever(cluster, namespace, recovers):
    namespace.pool("pool", APP, [8000])
    namespace.model("m", "pool", "chat")
    store = Datastore("pool", namespace.name)
    async with connected(cluster.kubeconfig) as client:
        request = client.request

        async def failing(method, path, **options):
            if path.endswith("/inferencemodels"):
                raise ApiError(500, "the conversion webhook is down")
            return await request(method, path, **options)

        client.request = failing
        limits = QUICK if recovers else replace(QUICK, optional_wait_s=0.1)
        async with running(PoolDiscovery(client, store, V1, limits)) as source:
            await eventually(lambda: source.status()[-1].kind == "Pod")
            await becomes(lambda: trouble(source), {("InferenceModel", ALPHA): "failing"})
            if recovers:
                await asyncio.sleep(0.2)
                assert not store.synced
                client.request = request
            await eventually(lambda: store.synced)
            assert store.models.names() == ({"chat"} if recovers else set())


async def test_a_restart_of_the_api_server_disturbs_nothing(cluster, namespace):
    namespace.pool("pool", APP, [8000])
    namespace.pod("a", "127.0.0.2", APP)
    namespace.model("m", "pool", "chat")
    async with discovering(namespace) as (store, source):
        await becomes(lambda: (store.synced, trouble(source)), (True, {}))
        changes, models = Changes(store), set()
        cluster.stop()
        try:
            await becomes(lambda: {status.state for status in source.status()}, {"failing"})
        finally:
            starting = asyncio.create_task(asyncio.to_thread(cluster.start))
            await eventually(
                lambda: models.add((store.synced, *store.models.names())) or starting.done(), timeout=160
            )
            await starting
        namespace.pod("b", "127.0.0.3", APP)
        await becomes(lambda: (changes.seen, trouble(source)), (["+127.0.0.3:8000"], {}))
        assert models == {(True, "chat")}


async def test_a_pod_with_the_largest_annotations_does_not_break_the_watch(namespace):
    async with discovering(namespace, selector="app=llm") as (store, source):
        await eventually(lambda: store.synced and not trouble(source), "the watch")
        lists = len(source.calls)
        # Each "<" takes six bytes of the event's one line.
        namespace.pod("a", "127.0.0.2", APP, annotations={"note": "<" * 250_000})
        await becomes(lambda: len(store.endpoints), 2)
        assert (trouble(source), source.calls[lists:]) == ({}, [])
