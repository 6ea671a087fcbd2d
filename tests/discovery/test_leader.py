"""The election against a real API server, with short timings."""

import asyncio
import logging
from contextlib import AsyncExitStack
from dataclasses import replace
from uuid import uuid4

import pytest

from epp.core.errors import SetupError
from epp.discovery.kube import ApiError, connect
from epp.discovery.leader import Election, Timing, lease_name
from epp.tools.testbed.cluster import path_of, rule
from epp.tools.testbed.wait import eventually

# No test waits for this one to run out, so a loaded machine cannot make it run out either.
PATIENT = Timing(duration=600, renew=0.05, poll=0.02, handover=600)
BRIEF = Timing(duration=1, renew=0.05, poll=0.02, handover=0.1)
LEASES = "coordination.k8s.io/v1"
LABEL = "leader"


class Link:
    """One replica's connection to the API server, which a test can cut."""

    def __init__(self, cluster):
        self.cluster, self.up, self.hangs, self.calls = cluster, True, False, 0

    async def request(self, *args, **options):
        self.calls += 1
        if self.hangs:
            await asyncio.Event().wait()
        if not self.up:
            raise ApiError(0, "cut off")
        return await self.cluster.request(*args, **options)

    async def rounds(self, count=5):
        goal = self.calls + count
        await eventually(lambda: self.calls >= goal, "more rounds of the election")


class Fleet(AsyncExitStack):
    def __init__(self, namespace):
        super().__init__()
        self.namespace = namespace

    async def join(self, pod, timing=PATIENT, *, label=None, lease="lease", kubeconfig=None):
        cluster = await connect(str(kubeconfig or self.namespace.server.kubeconfig))
        self.push_async_callback(cluster.close)
        link, changes = Link(cluster), []
        election = Election(
            link,
            self.namespace.name,
            lease,
            f"{pod}_{uuid4()}",
            label=label,
            pod_name=pod,
            on_change=changes.append,
            timing=timing,
        )
        election.link, election.changes, election.task = link, changes, asyncio.create_task(election.run())
        self.push_async_callback(self.crash, election)
        return election

    async def leader(self, pod, *args, **options):
        election = await self.join(pod, *args, **options)
        await eventually(lambda: election.leading, f"{pod} to lead")
        return election

    async def crash(self, election):
        election.task.cancel()
        (ending,) = await asyncio.gather(election.task, return_exceptions=True)
        assert isinstance(ending, asyncio.CancelledError), ending

    def pods(self, *names, labels=None):
        for name in names:
            self.namespace.pod(name, None, labels or {})

    def lease(self):
        return self.namespace.server.request("GET", path_of(LEASES, "Lease", self.namespace.name, "lease"))[
            "spec"
        ]

    def labelled(self):
        path = path_of("v1", "Pod", self.namespace.name)
        found = self.namespace.server.request("GET", path, labelSelector=f"{LABEL}=true")
        return [pod["metadata"]["name"] for pod in found["items"]]

    def go_picker_holds(self, seconds, renewed):
        spec = {"holderIdentity": "go_1", "leaseDurationSeconds": seconds, "leaseTransitions": 4}
        self.namespace.apply(LEASES, "Lease", "lease", spec=spec | {"renewTime": renewed})


@pytest.fixture
async def fleet(namespace):
    async with Fleet(namespace) as fleet:
        yield fleet


def test_the_lease_is_the_go_pickers():
    assert lease_name("ns", "pool") == "epp-ns-pool.gateway-api-inference-extension.sigs.k8s.io"


def test_a_label_needs_a_pod():
    with pytest.raises(SetupError, match="POD_NAME"):
        Election(None, "ns", "lease", "me", label=LABEL, pod_name=None, on_change=print)


async def test_one_of_several_leads_until_all_have_resigned(fleet):
    standing = [await fleet.join(f"p{i}") for i in range(3)]
    for turn in range(3):
        await eventually(lambda: any(e.leading for e in standing), "a leader")
        for election in standing:
            await election.link.rounds()
        (leader,) = (e for e in standing if e.leading)
        assert fleet.lease()["leaseTransitions"] == turn
        await leader.resign()
        assert leader.changes == [True, False]
        standing.remove(leader)
    # client-go takes a Lease with no holder at once.
    assert fleet.lease()["holderIdentity"] == ""


async def test_a_standby_that_resigns_leaves_the_lease_alone(fleet):
    await fleet.leader("a")
    await (await fleet.join("b")).resign()
    assert fleet.lease()["holderIdentity"].startswith("a_")


async def test_the_holders_clock_is_not_trusted(fleet):
    fleet.go_picker_holds(600, "2001-01-01T00:00:00.000000Z")
    election = await fleet.join("a", BRIEF)
    await election.link.rounds(60)
    assert not election.changes

    fleet.go_picker_holds(1, "2099-01-01T00:00:00.000000Z")
    await eventually(lambda: election.leading, "the silent holder to be replaced")
    lease = fleet.lease()
    assert (lease["leaseTransitions"], lease["leaseDurationSeconds"]) == (5, 1)
    assert lease["acquireTime"] <= lease["renewTime"] < "2099"


async def test_a_leader_that_loses_the_lease_stands_again(fleet):
    election = await fleet.leader("a")
    fleet.go_picker_holds(600, "2001-01-01T00:00:00.000000Z")
    await eventually(lambda: not election.leading, "the leader to notice")
    fleet.namespace.server.request("DELETE", path_of(LEASES, "Lease", fleet.namespace.name, "lease"))
    await eventually(lambda: election.changes == [True, False, True], "it to lead again")


async def test_a_leader_whose_calls_hang_steps_down(fleet):
    election = await fleet.leader("a", BRIEF)
    election.link.hangs = True
    await eventually(lambda: not election.leading, "it to step down")


async def test_an_outage_keeps_the_label_and_does_not_count_against_the_leader(fleet):
    fleet.pods("a", "b")
    leader = await fleet.leader("a", BRIEF, label=LABEL)
    leader.link.up = False
    standby = await fleet.join("b", label=LABEL)
    await standby.link.rounds(2)
    standby.link.up = False
    await eventually(lambda: not leader.leading, "the leader to step down")
    await standby.link.rounds(60)
    assert fleet.labelled() == ["a"]

    # The Lease is now overdue, but the standby's first sight of it must start the wait afresh.
    standby.link.up = True
    await standby.link.rounds(2)
    assert fleet.lease()["holderIdentity"].startswith("a_")
    await eventually(lambda: standby.leading, "the standby to give up on the leader")
    assert fleet.labelled() == ["b"]


async def test_a_restarted_container_takes_its_lease_back_at_once(fleet):
    fleet.pods("a", "a-2")
    await fleet.crash(await fleet.leader("a", label=LABEL))
    other = await fleet.join("a-2", label=LABEL)
    await other.link.rounds()
    await fleet.leader("a", label=LABEL)
    assert (fleet.labelled(), other.changes) == (["a"], [])


async def test_a_leaving_leader_waits_for_a_successor(fleet):
    fleet.pods("a", "b")
    leader = await fleet.leader("a", label=LABEL)
    leaving = asyncio.create_task(leader.resign())
    await leader.link.rounds(10)
    assert (leaving.done(), fleet.labelled(), fleet.lease()["holderIdentity"]) == (False, ["a"], "")
    await fleet.join("b", label=LABEL)
    await leaving
    assert fleet.labelled() == ["b"]


async def test_but_not_for_ever(fleet, caplog):
    fleet.pods("a")
    leader = await fleet.leader("a", BRIEF, label=LABEL)
    leader.link.up = False
    await leader.resign()
    assert fleet.labelled() == ["a"]
    assert "Cannot release the Lease" in caplog.text and "No replica took over" in caplog.text


async def test_nor_once_no_replica_may_move_the_label(fleet):
    fleet.pods("a")
    reading = [rule("coordination.k8s.io", "leases", verbs=["get", "create", "update"]), rule("", "pods")]
    fleet.namespace.service_account("picker", [rule("", "pods", verbs=["patch"]), *reading])
    leader = await fleet.leader("a", label=LABEL, kubeconfig=fleet.namespace.kubeconfig("picker"))
    leaving = asyncio.create_task(leader.resign())
    await leader.link.rounds(10)
    assert not leaving.done()
    fleet.namespace.service_account("picker", reading)
    await eventually(leaving.done, "the leader to leave")


async def test_with_an_overlap_both_keep_the_label_for_a_while(fleet):
    fleet.pods("a", "b", "c")
    first = await fleet.leader("a", label=LABEL)
    leaving = asyncio.create_task(first.resign())
    second = await fleet.leader("b", replace(PATIENT, overlap=600), label=LABEL)
    await second.link.rounds(10)
    assert (fleet.labelled(), leaving.done()) == (["a", "b"], False)
    await fleet.join("c", replace(PATIENT, overlap=0.1), label=LABEL)
    await asyncio.gather(leaving, second.resign())
    assert fleet.labelled() == ["c"]


async def test_a_leader_whose_sidecar_breaks_hands_over_until_it_mends(fleet, caplog):
    def set_envoy(pod, ready):
        status = {"name": "envoy", "ready": ready, "restartCount": 0, "image": "envoy", "imageID": ""}
        path = path_of("v1", "Pod", fleet.namespace.name, pod) + "/status"
        fleet.namespace.server.patch(path, {"status": {"initContainerStatuses": [status]}})

    fleet.pods("a", "b")
    first = await fleet.leader("a", label=LABEL)
    second = await fleet.join("b", label=LABEL)
    set_envoy("a", False)
    await eventually(lambda: fleet.labelled() == ["b"], "the standby to take over")
    assert not first.leading and "sidecar envoy is not ready" in caplog.text

    set_envoy("b", False)
    await eventually(lambda: not second.leading, "the second leader to step down")
    await first.link.rounds(10)
    assert (fleet.labelled(), first.leading) == (["b"], False)
    set_envoy("a", True)
    await eventually(lambda: fleet.labelled() == ["a"], "the mended replica to lead")


async def test_a_cluster_that_refuses_the_lease_an_owner_still_has_a_leader(fleet, caplog):
    fleet.pods("a")
    owner = {"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "pickers", "uid": "1"}
    path = path_of("v1", "Pod", fleet.namespace.name, "a")
    fleet.namespace.server.patch(path, {"metadata": {"ownerReferences": [owner]}})
    leader = await fleet.join("a", label=LABEL)
    request = leader.link.request

    async def guarded(method, path, body, **options):
        if method == "PUT" and "ownerReferences" in body["metadata"]:
            raise ApiError(403, "cannot set an ownerRef on a resource you can't delete")
        return await request(method, path, body, **options)

    leader.link.request = guarded
    await leader.link.rounds(20)
    assert leader.changes == [True] and caplog.text.count("will outlast this Deployment") == 1


async def test_the_leader_repairs_labels_but_spares_another_pools(fleet):
    fleet.pods("a", "other-pool")
    await fleet.leader("other-pool", label=LABEL, lease="other")
    await fleet.leader("a", label=LABEL)
    fleet.pods("by-hand", labels={LABEL: "true"})
    path = path_of("v1", "Pod", fleet.namespace.name, "a")
    fleet.namespace.server.patch(path, {"metadata": {"labels": {LABEL: None}}})
    await eventually(lambda: fleet.labelled() == ["a", "other-pool"], "the labels to be put right")


async def test_a_replica_that_may_not_label_its_pod_gives_way(fleet, caplog):
    fleet.pods("a", "b")
    leases = rule("coordination.k8s.io", "leases", verbs=["get", "create", "update"])
    fleet.namespace.service_account("reader", [leases, rule("", "pods")])
    unfit = await fleet.join("a", label=LABEL, kubeconfig=fleet.namespace.kubeconfig("reader"))
    await eventually(lambda: "cannot be labelled" in caplog.text, "the complaint")
    await fleet.leader("b", label=LABEL)
    assert (fleet.labelled(), unfit.changes) == (["b"], [])


async def test_a_missing_permission_is_logged_once(fleet, caplog):
    fleet.namespace.service_account("nobody")
    election = await fleet.join("a", kubeconfig=fleet.namespace.kubeconfig("nobody"))
    await election.link.rounds()
    (record,) = (r for r in caplog.records if r.levelno == logging.ERROR)
    assert "forbidden" in record.message and not election.changes
