"""The informer against a real API server, with the network broken in each way that matters."""

import asyncio
import contextlib
import logging
import time
from dataclasses import replace

from epp.discovery.informer import Informer, WatchSettings
from epp.discovery.resources import POD, parse_pod
from epp.tools.testbed.relay import Relay
from epp.tools.testbed.wait import eventually
from tests.support.discovery import QUICK, becomes, connected, running


@contextlib.asynccontextmanager
async def watching(namespace, settings=QUICK):
    server = namespace.server
    async with Relay(server.port) as relay:
        kubeconfig = server.write_kubeconfig(server.token, server=f"https://127.0.0.1:{relay.port}")
        async with connected(kubeconfig) as client:
            pods = Informer(
                client, POD, namespace.name, parse_pod, lambda: pods.sets.append(names(pods)), settings
            )
            pods.sets, pods.calls, pods.relay = [], client.calls, relay
            async with running(pods):
                await becomes(lambda: pods.status().state, "watching")
                yield pods


def names(pods):
    return sorted(pod.name for pod in pods.items.values())


def lists(pods):
    return [params for _, params in pods.calls if "watch" not in params]


def watched_from(pods):
    return [int(params["resourceVersion"]) for _, params in pods.calls if "watch" in params]


async def test_a_list_comes_in_pages_and_is_announced_whole(namespace):
    for i in range(5):
        namespace.pod(f"p{i}", f"127.0.0.{i + 2}", {})
    async with watching(namespace, replace(QUICK, page_size=2)) as pods:
        assert pods.sets == [["p0", "p1", "p2", "p3", "p4"]]
        assert ["continue" in params for params in lists(pods)] == [False, True, True]


async def test_changes_to_fields_that_are_not_used_are_not_announced(namespace):
    pod = namespace.pod("a", "127.0.0.2", {})
    async with watching(namespace) as pods:
        namespace.server.patch(namespace.path(pod), {"metadata": {"annotations": {"note": "x"}}})
        namespace.pod("unready", "127.0.0.3", {}, ready=False)
        namespace.delete_pod("unready")
        namespace.pod("b", "127.0.0.4", {})
        await becomes(lambda: pods.sets, [["a"], ["a", "b"]])


async def test_bookmarks_keep_a_quiet_watch_current(cluster, namespace):
    # The server sends a bookmark two seconds before it ends a watch.
    async with watching(namespace, replace(QUICK, watch_s=4, watch_grace_s=60)) as pods:
        began = time.monotonic()
        elsewhere = cluster.namespace().pod("other", "127.0.0.2", {})
        version = int(elsewhere["metadata"]["resourceVersion"])
        await eventually(lambda: watched_from(pods)[-1] >= version, "a watch from a later version")
        assert len(lists(pods)) == 1
        assert pods.sets == [[]]
        assert pods.status().last_contact > began


async def test_a_version_from_before_a_restore_of_etcd_is_given_up(namespace):
    async with watching(namespace, replace(QUICK, watch_s=1, watch_grace_s=60, max_quiet_watches=2)) as pods:
        pods.relay.cut()
        await becomes(lambda: pods.status().state, "failing")
        pods._version = str(10**9)
        await eventually(lambda: 10**9 in watched_from(pods))
        namespace.pod("a", "127.0.0.2", {})
        pods.relay.up = True
        await becomes(lambda: names(pods), ["a"])


async def test_a_dropped_watch_resumes_without_a_list(namespace):
    async with watching(namespace) as pods:
        pods.relay.cut()
        await becomes(lambda: pods.status().state, "failing")
        namespace.pod("a", "127.0.0.2", {})
        pods.relay.up = True
        await becomes(lambda: (names(pods), pods.status().state), (["a"], "watching"))
        assert len(lists(pods)) == 1


async def test_a_silent_watch_is_given_up(namespace, caplog):
    async with watching(namespace, replace(QUICK, watch_s=1, watch_grace_s=0.5)) as pods:
        pods.relay.freeze()
        namespace.pod("a", "127.0.0.2", {})
        await becomes(lambda: names(pods), ["a"])
        assert "no answer from the API server" in caplog.text


async def test_an_outage_is_retried_ever_more_slowly_and_logged_once(namespace, caplog, monkeypatch):
    waits, sleep = [], asyncio.sleep

    def note(seconds):
        if seconds > 0.1:
            waits.append(seconds)
        return sleep(min(seconds, 0.01))

    namespace.pod("a", "127.0.0.2", {})
    async with watching(namespace, WatchSettings()) as pods:
        monkeypatch.setattr(asyncio, "sleep", note)
        contact = pods.status().last_contact
        pods.relay.cut()
        await eventually(lambda: len(waits) >= 8)
        for wait, planned in zip(waits, [0.2, 0.4, 0.8, 1.6, 3.2, 6, 6, 6], strict=False):
            assert 0.75 * planned <= wait <= 1.25 * planned
        # aiohttp may try a second connection when the first is reset.
        assert 0 < pods.relay.dropped <= 2 * (len(waits) + 1)
        status = pods.status()
        assert (status.state, status.last_contact, names(pods)) == ("failing", contact, ["a"])
        assert "cannot reach the API server at https://127.0.0.1:" in status.detail
        assert len([r for r in caplog.records if r.levelno >= logging.WARNING]) == 1


async def test_an_expired_version_replaces_the_whole_set_in_one_step(cluster, namespace, caplog):
    caplog.set_level(logging.DEBUG, "epp.discovery")
    for name in "kept", "gone", "reborn":
        namespace.pod(name, "127.0.0.2", {})
    async with watching(namespace) as pods:
        uids = set(pods.items)
        pods.relay.cut()
        namespace.delete_pod("gone")
        namespace.delete_pod("reborn")
        namespace.pod("reborn", "127.0.0.2", {})
        namespace.pod("new", "127.0.0.3", {})
        await asyncio.to_thread(cluster.restart)
        pods.relay.up = True
        await becomes(lambda: pods.sets, [["gone", "kept", "reborn"], ["kept", "new", "reborn"]])
        assert [pod.name for uid, pod in pods.items.items() if uid in uids] == ["kept"]
        assert "(HTTP 410)" in caplog.text
