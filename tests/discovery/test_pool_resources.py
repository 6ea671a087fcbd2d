"""What each resource means, on our CRDs and on upstream's."""

import contextlib
import time
from collections import Counter
from functools import partial
from random import Random

import pytest

from epp.core.datastore import Datastore
from epp.core.types import Request
from epp.discovery.inference_pool import PoolDiscovery
from epp.tools.testbed.cluster import ALPHA, CRDS, LLM_D, V1, load_yaml
from epp.tools.testbed.wait import eventually
from tests.support.discovery import QUICK, Changes, addresses, becomes, connected, running

APP = {"app": "llm"}
UPSTREAM = {
    "gie-1.5": ["gie-v0.5.1", "gie-v1.5.0"],
    "gie-1.2": ["gie-v1.2.1"],
    "gie-main": ["gie-v1.5.0", "gie-main"],
}


@pytest.fixture(scope="module", autouse=True, params=["ours", *UPSTREAM])
def crds(request, cluster):
    if request.param == "ours":
        yield request.param
        return
    root = request.getfixturevalue("shared") / "upstream" / "crds"
    releases = [*UPSTREAM[request.param], "llm-d-router"]
    cluster.install_crds(load_yaml(*(path for release in releases for path in (root / release).iterdir())))
    yield request.param
    cluster.install_crds(load_yaml(*CRDS))


@pytest.fixture
def old_rewrite(crds, namespace):
    """Makes a rewrite in GIE's group, where a field was renamed after 1.2."""
    return partial(namespace.rewrite, group=ALPHA, field="split" if crds == "gie-1.2" else "targets")


@contextlib.asynccontextmanager
async def discovering(namespace, group=None):
    store = Datastore("pool", namespace.name)
    async with (
        connected(namespace.server.kubeconfig) as client,
        running(PoolDiscovery(client, store, group, QUICK)) as source,
    ):
        await eventually(lambda: store.synced, "the first sync")
        yield store, lambda: " ".join([*(s.detail for s in source.status()), f"error: {source.error()}"])


def resolve(store, model, objective="", rng=None):
    request = Request(api="completions", model=model, objective=objective)
    store.models.resolve(request, rng or Random(0))
    return request.target_model, request.priority


def next_second():
    """Creation times are in whole seconds."""
    time.sleep(1.01 - time.time() % 1)


async def test_each_ready_pod_gives_an_endpoint_for_each_port(cluster, namespace):
    namespace.pool("pool", APP | {"tier": "gpu"}, [8001, 8000])
    namespace.pool("another", {"app": "other"}, [9000])
    labels = APP | {"tier": "gpu", "llm-d.ai/role": "decode"}
    pod = namespace.pod("a", "127.0.0.2", labels)
    namespace.pod("six", "::1", labels)
    namespace.pod("half-match", "127.0.0.3", APP)
    namespace.pod("unready", "127.0.0.4", labels, ready=False)
    namespace.pod("no-address", None, labels)
    namespace.pod("terminating", "127.0.0.5", labels)
    namespace.drain_pod("terminating")
    cluster.namespace().pod("elsewhere", "127.0.0.6", labels)
    async with discovering(namespace) as (store, _):
        assert addresses(store) == {
            "a-rank-0": "127.0.0.2:8001",
            "a-rank-1": "127.0.0.2:8000",
            "six-rank-0": "[::1]:8001",
            "six-rank-1": "[::1]:8000",
        }
        found = store.find("127.0.0.2:8000")
        assert (found.pod, found.namespace, found.labels) == ("a", namespace.name, labels)
        assert found.uid == pod["metadata"]["uid"]


async def test_a_new_selector_and_ports_take_effect_together(namespace):
    namespace.pool("pool", APP, [8000])
    namespace.pod("old", "127.0.0.2", APP)
    namespace.pod("both", "127.0.0.3", APP | {"v": "2"})
    namespace.pod("new", "127.0.0.4", {"v": "2"})
    async with discovering(namespace) as (store, _):
        changes, kept = Changes(store), store.find("127.0.0.3:8000")
        namespace.pool("pool", {"v": "2"}, [9000, 8000])
        await becomes(lambda: len(store.endpoints), 4)
        assert sorted(changes.seen) == [
            "+127.0.0.3:9000",
            "+127.0.0.4:8000",
            "+127.0.0.4:9000",
            "-127.0.0.2:8000",
        ]
        assert store.find("127.0.0.3:8000") is kept
        assert kept.name == "both-rank-1"
        namespace.pool("pool", {"v": "2"}, [7000])
        await becomes(
            lambda: addresses(store), {"both-rank-0": "127.0.0.3:7000", "new-rank-0": "127.0.0.4:7000"}
        )


async def test_a_v1_pool_is_preferred_unless_the_group_is_given(namespace):
    namespace.pod("a", "127.0.0.2", APP)
    namespace.pool("pool", APP, [7000], ALPHA)
    pool = namespace.pool("pool", APP, [8000])
    async with discovering(namespace, ALPHA) as (store, _):
        assert addresses(store) == {"a-rank-0": "127.0.0.2:7000"}
    async with discovering(namespace) as (either, _), discovering(namespace, V1) as (only_v1, details):
        assert addresses(either) == {"a-rank-0": "127.0.0.2:8000"}
        namespace.delete(pool)
        await becomes(lambda: addresses(either), {"a-rank-0": "127.0.0.2:7000"})
        await becomes(lambda: (only_v1.synced, only_v1.endpoints), (False, ()))
        waiting = f"Waiting for InferencePool {namespace.name}/pool: there is none in {V1}"
        assert f"; {waiting}" in details() and f"error: {waiting}" in details()
        namespace.pool("pool", APP, [9000])
        await becomes(lambda: (only_v1.synced, addresses(only_v1)), (True, {"a-rank-0": "127.0.0.2:9000"}))
        assert "Waiting" not in details()


async def test_inference_models_give_targets_and_priorities(namespace):
    namespace.pool("pool", APP, [8000])
    namespace.model("split", "pool", "chat", {"v1": 3, "v2": 1}, "Critical")
    namespace.model("even", "pool", "batch", {"x": None, "y": None}, "Sheddable")
    namespace.model("plain", "pool", "base")
    namespace.model("standard", "pool", "standard", None, "Standard")
    namespace.model("foreign", "another", "foreign", {"z": 1})
    async with discovering(namespace) as (store, _):

        def draws(model):
            rng = Random(1)
            return Counter(resolve(store, model, rng=rng) for _ in range(2000))

        assert store.models.names() == {"chat", "batch", "base", "standard"}
        assert draws("chat") == pytest.approx({("v1", 1): 1500, ("v2", 1): 500}, abs=80)
        assert draws("batch") == pytest.approx({("x", -1): 1000, ("y", -1): 1000}, abs=80)
        for name in "base", "standard", "foreign":
            assert resolve(store, name) == (name, 0)
        namespace.model("split", "pool", "chat", {"v2": 1}, "Sheddable")
        namespace.model("plain", "another", "base")
        await becomes(store.models.names, {"chat", "batch", "standard"})
        assert draws("chat") == {("v2", -1): 2000}


async def test_the_oldest_claim_to_a_name_wins(cluster, namespace, old_rewrite, caplog):
    namespace.pool("pool", APP, [8000])
    model = namespace.model("z-old", "pool", "chat", {"old": 1})
    old_rewrite("z-any", "pool", {None: {"fallback": None}})
    rewrite = old_rewrite("z-old", "pool", {"code": {"old": None}})
    next_second()
    namespace.model("a-young", "pool", "chat", {"young": 1})
    old_rewrite("a-young", "pool", {"code": {"young": 1}, None: {"unused": 1}})
    async with discovering(namespace) as (store, details):

        def targets():
            return [resolve(store, name)[0] for name in ("chat", "code", "other")]

        assert targets() == ["old", "old", "fallback"]
        conflict = "InferenceModel a-young is unused: z-old claimed 'chat' first"
        assert conflict in details()
        # An object that is held by a finalizer counts as deleted.
        cluster.patch(namespace.path(rewrite), {"metadata": {"finalizers": ["test.example/hold"]}})
        namespace.delete(rewrite)
        await becomes(targets, ["old", "young", "fallback"])
        cluster.patch(namespace.path(rewrite), {"metadata": {"finalizers": None}})
        namespace.delete(model)
        await becomes(targets, ["young", "young", "fallback"])
        assert conflict not in details()
        assert caplog.text.count(conflict) == 1


async def test_objectives_and_rewrites_come_from_both_groups(namespace, old_rewrite):
    namespace.pool("pool", APP, [8000])
    namespace.objective("batch", "pool", -1, ALPHA)
    namespace.objective("both", "pool", 1, ALPHA)
    preferred = namespace.objective("both", "pool", 5, LLM_D)
    namespace.objective("foreign", "another", 9)
    for name, reference in ("unset", {}), ("wrong-group", {"group": ALPHA}):
        spec = {"poolRef": {"name": "pool", **reference}}
        namespace.apply(f"{ALPHA}/v1alpha2", "InferenceObjective", name, spec=spec)
    old_rewrite("old", "pool", {"a": {"a-old": 1}, "b": {"b-old": 1}})
    namespace.rewrite("new", "pool", {"a": {"a-new": 1}}, LLM_D)
    either = {"matches": [{"model": {"value": name}} for name in "cd"], "targets": [{"modelRewrite": "cd"}]}
    spec = {"poolRef": {"name": "pool"}, "rules": [either]}
    namespace.apply(f"{LLM_D}/v1alpha2", "InferenceModelRewrite", "either", spec=spec)
    async with discovering(namespace) as (store, details):
        assert store.models.objectives == {"batch": -1, "both": 5, "unset": 0}
        assert f"InferenceObjective wrong-group is unused: set its poolRef.group to {V1}" in details()
        assert [resolve(store, name)[0] for name in "abcde"] == ["a-new", "b-old", "cd", "cd", "e"]
        namespace.delete(preferred)
        await becomes(lambda: resolve(store, "e", "both"), ("e", 1))


@pytest.mark.parametrize(
    ("change", "field"),
    [
        ({"modelName": "renamed"}, "modelName"),
        ({"criticality": "Urgent"}, "criticality"),
        ({"poolRef": None}, "poolRef"),
        ({"targetModels": [{"name": "a", "weight": 1}, {"name": "b"}]}, "targetModels"),
        ({"targetModels": [{"name": "a", "weight": -1}]}, "weight"),
        ({"targetModels": [{"name": str(i)} for i in range(11)]}, "targetModels"),
    ],
)
def test_the_inference_model_crd_refuses_what_upstreams_did(namespace, change, field):
    model = namespace.model("m", "pool", "chat", {"a": 1_000_000})
    assert model["spec"]["poolRef"] == {"name": "pool", "group": ALPHA, "kind": "InferencePool"}
    with pytest.raises(AssertionError, match=f"422 .*{field}"):
        namespace.server.patch(namespace.path(model), {"spec": change})
